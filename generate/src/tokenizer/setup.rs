//! What `tokenizer_config.json` and `special_tokens_map.json` add to `tokenizer.json`, as transformers reads them.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::sequence::Sequence;
use tokenizers::decoders::strip::Strip;
use tokenizers::normalizers::Replace;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper};

use crate::Result;
use crate::source::Source;

const ADDED_TOKENS: &str = "added_tokens_decoder";
/// The first of these that has any lists the special tokens with no name of their own.
const EXTRA_TOKENS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
/// New tokens get their ids in this order.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const END_OF_TEXT: &str = "<|endoftext|>";
/// SentencePiece writes a space so.
const SPACE: char = '▁';

pub(super) struct Setup {
    options: Map<String, Value>,
    class: Class,
}

/// The classes of transformers that have ways of their own.
#[derive(Clone, Copy, PartialEq)]
enum Class {
    Llama,
    Gpt2,
    Qwen2,
    Plain,
}

impl Setup {
    pub fn read(source: &Source, model_type: &str, tokenizer: &tokenizers::Tokenizer) -> Result<Setup> {
        let mut options = source.json("tokenizer_config.json")?.unwrap_or_default();
        // The newer list replaces the older file.
        if !options.contains_key(ADDED_TOKENS) {
            options.extend(source.json("special_tokens_map.json")?.unwrap_or_default());
        }
        let named = options.get("tokenizer_class").and_then(Value::as_str);
        let class = match (model_type, named.map(|name| name.trim_end_matches("Fast"))) {
            ("mistral" | "phi3", _) => Class::Plain,
            ("qwen2", _) | ("qwen3", None) | (_, Some("Qwen2Tokenizer")) => Class::Qwen2,
            ("gpt2", None) | (_, Some("GPT2Tokenizer")) => Class::Gpt2,
            (_, Some("LlamaTokenizer")) if is_sentencepiece(tokenizer) => Class::Llama,
            _ => Class::Plain,
        };
        let defaults: &[(&str, &str)] = match class {
            Class::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Class::Gpt2 => {
                &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)]
            }
            Class::Qwen2 => {
                &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
            }
            Class::Plain => &[],
        };
        for &(name, token) in defaults {
            options.entry(name).or_insert(token.into());
        }
        Ok(Setup { options, class })
    }

    pub fn template(&self) -> Option<&str> {
        match self.options.get("chat_template")? {
            Value::Array(named) => {
                named.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
            }
            Value::Object(named) => named.get("default")?.as_str(),
            only => only.as_str(),
        }
    }

    /// The text of each special token that has a name, such as `bos_token`.
    pub fn special_tokens(&self) -> BTreeMap<String, String> {
        self.named_tokens().map(|(name, token)| (name.to_owned(), token.content)).collect()
    }

    pub fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        if self.class == Class::Llama {
            self.set_spaces(tokenizer)?;
        }
        let listed = self.options.get(ADDED_TOKENS).and_then(Value::as_object).into_iter().flatten();
        let mut by_id: BTreeMap<u32, AddedToken> = BTreeMap::new();
        // `collect` would compile a sort as well.
        by_id.extend(listed.filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token, false)?))));
        // This also fits the tokens that were there to the normalizer.
        tokenizer.add_tokens(&Vec::from_iter(by_id.into_values()));

        let extra = EXTRA_TOKENS
            .iter()
            .find_map(|key| self.options.get(*key)?.as_array().filter(|list| !list.is_empty()));
        let extra = extra.into_iter().flatten().filter_map(|token| added_token(token, true));
        let mut special: Vec<AddedToken> = self.named_tokens().map(|(_, token)| token).chain(extra).collect();
        special.retain(|token| !tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content));
        if !special.is_empty() {
            tokenizer.add_tokens(&special);
        }
        tokenizer.set_encode_special_tokens(self.flag("split_special_tokens").unwrap_or(false));
        Ok(())
    }

    /// Older files put a space after every special token, which only `legacy` still asks for.
    fn set_spaces(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let scheme = match (self.flag("add_prefix_space"), self.flag("legacy")) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        let mut decoders: Vec<DecoderWrapper> = vec![
            Replace::new(SPACE.to_string(), " ")?.into(),
            ByteFallback::new().into(),
            Fuse::new().into(),
        ];
        if scheme != PrependScheme::Never {
            decoders.push(Strip::new(' ', 1, 0).into());
        }
        tokenizer.with_normalizer(None::<NormalizerWrapper>);
        tokenizer.with_pre_tokenizer(Some(Metaspace::new(SPACE, scheme, false)));
        tokenizer.with_decoder(Some(Sequence::new(decoders)));
        Ok(())
    }

    fn named_tokens(&self) -> impl Iterator<Item = (&str, AddedToken)> {
        let standard = STANDARD_NAMES.iter().filter_map(|name| self.options.get_key_value(*name));
        let is_custom = |name: &str| name.ends_with("_token") && !STANDARD_NAMES.contains(&name);
        let custom = self.options.iter().filter(move |(name, _)| is_custom(name));
        let extra = self.options.get(EXTRA_TOKENS[0]).and_then(Value::as_object).into_iter().flatten();
        let all = standard.chain(custom).chain(extra);
        all.filter_map(|(name, token)| Some((name.as_str(), added_token(token, true)?)))
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.options.get(name)?.as_bool()
    }
}

/// Some models name Llama's class for a tokenizer of another kind.
fn is_sentencepiece(tokenizer: &tokenizers::Tokenizer) -> bool {
    matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback)
        && tokenizer.token_to_id(&SPACE.to_string()).is_some()
}

/// From a string, or from an object with its `content` and flags.
fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let content = token.get("content").unwrap_or(token).as_str()?;
    let flag = |name: &str| token[name] == true;
    let is_special = is_special || flag("special");
    let added = AddedToken::from(content, is_special)
        .normalized(token["normalized"].as_bool().unwrap_or(!is_special));
    Some(added.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip")))
}
