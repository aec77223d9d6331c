//! Writes the vocabulary of a GGUF file as the `tokenizer.json` that it was converted from.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::Parsed;

/// The kinds of token that are matched whole. Those for control are special.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
/// Finding a token's merges takes time that grows with the square of its length.
const MOST_TOKEN_BYTES: usize = 1024;

pub(super) struct Vocabulary<'a> {
    metadata: &'a Map<String, Value>,
    tokens: Vec<&'a str>,
    is_sentencepiece: bool,
}

impl<'a> Vocabulary<'a> {
    pub fn new(metadata: &'a Map<String, Value>) -> Parsed<Vocabulary<'a>> {
        let mut vocabulary = Vocabulary { metadata, tokens: Vec::new(), is_sentencepiece: false };
        vocabulary.tokens = vocabulary.list("tokens", Value::as_str)?;
        vocabulary.is_sentencepiece = match vocabulary.get("model") {
            model if model == "llama" => true,
            model if model == "gpt2" => false,
            model => return Err(format!("the tokenizer {model} is not supported")),
        };
        Ok(vocabulary)
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The tokens that end a text or a turn.
    pub fn end_tokens(&self) -> Vec<u64> {
        ["eos_token_id", "eot_token_id", "eom_token_id"]
            .iter()
            .filter_map(|key| self.get(key).as_u64())
            .collect()
    }

    pub fn tokenizer(&self) -> Parsed<Value> {
        let ids: Map<String, Value> =
            self.tokens.iter().enumerate().map(|(id, &token)| (token.to_owned(), id.into())).collect();
        let mut tokenizer = if self.is_sentencepiece { self.sentencepiece()? } else { self.byte_level()? };
        tokenizer["model"]["vocab"] = ids.into();
        tokenizer["added_tokens"] = self.added_tokens()?.into();
        let starts = self.get("add_bos_token").as_bool().unwrap_or(self.is_sentencepiece || self.is_llama3());
        if let Some((id, token)) = self.special("bos_token_id").filter(|_| starts) {
            let text = json!([{ "SpecialToken": { "id": token, "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
            let special = json!({ token: { "id": token, "ids": [id], "tokens": [token] } });
            tokenizer["post_processor"] = json!({ "type": "TemplateProcessing", "single": text, "pair": text, "special_tokens": special });
        }
        Ok(tokenizer)
    }

    /// What `tokenizer_config.json` would hold.
    pub fn setup(&self) -> Value {
        let named = |key: &str| self.special(key).map(|(_, token)| token);
        json!({
            "tokenizer_class": if self.is_sentencepiece { "LlamaTokenizer" } else { "PreTrainedTokenizer" },
            "bos_token": named("bos_token_id"),
            "eos_token": named("eos_token_id"),
            "unk_token": named("unknown_token_id"),
            "pad_token": named("padding_token_id"),
            "add_prefix_space": self.get("add_space_prefix"),
            // As in llama.cpp, a space follows each special token.
            "legacy": true,
            "chat_template": self.metadata.get("tokenizer.chat_template"),
        })
    }

    fn is_llama3(&self) -> bool {
        matches!(self.get("pre").as_str(), Some("llama-bpe" | "llama3" | "llama-v3"))
    }

    fn byte_level(&self) -> Parsed<Value> {
        let bytes = |splits: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": splits });
        let words = |digits: &str| {
            let contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
            let others = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
            let pattern = [contractions, r"[^\r\n\p{L}\p{N}]?\p{L}+", digits, others].join("|");
            json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
        };
        let (normalizer, stages) = match self.get("pre").as_str() {
            _ if self.is_llama3() => (Value::Null, vec![words(r"\p{N}{1,3}"), bytes(false)]),
            Some("qwen2" | "deepseek-r1-qwen") => {
                (json!({ "type": "NFC" }), vec![words(r"\p{N}"), bytes(false)])
            }
            Some("smollm") => {
                (Value::Null, vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)])
            }
            Some("gpt-2") => (Value::Null, vec![bytes(true)]),
            _ => {
                return Err(format!(
                    "the way to split text, `tokenizer.ggml.pre` = {}, is not supported",
                    self.get("pre")
                ));
            }
        };
        let merges = self.list("merges", |merge| merge.as_str()?.split_once(' '))?;
        Ok(json!({
            "model": { "type": "BPE", "merges": merges, "ignore_merges": self.is_llama3() },
            "normalizer": normalizer,
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": stages },
            "decoder": bytes(true),
        }))
    }

    /// SentencePiece joins whichever two neighbours make the token with the highest score.
    fn sentencepiece(&self) -> Parsed<Value> {
        let scores = self.list("scores", Value::as_f64)?;
        let ids: HashMap<&str, usize> = self.tokens.iter().copied().zip(0..).collect();
        let longest = ids.keys().map(|token| token.len()).max().unwrap_or(0);
        if longest > MOST_TOKEN_BYTES {
            return Err(format!("it has a token of {longest} bytes"));
        }
        let mut merges: Vec<(f64, (&str, &str))> = Vec::new();
        for (token, &score) in self.tokens.iter().zip(&scores) {
            let halves = token.char_indices().skip(1).map(|(border, _)| token.split_at(border));
            let known = halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
            merges.extend(known.map(|pair| (score, pair)));
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0));
        let merges: Vec<(&str, &str)> = merges.into_iter().map(|(_, pair)| pair).collect();
        let unknown = self.special("unknown_token_id").map(|(_, token)| token);
        Ok(json!({
            "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown, "fuse_unk": true },
        }))
    }

    fn added_tokens(&self) -> Parsed<Vec<Value>> {
        let kinds = self.list("token_type", Value::as_u64)?;
        let added = self
            .tokens
            .iter()
            .zip(kinds)
            .enumerate()
            .filter(|(_, (_, kind))| (UNKNOWN..=USER_DEFINED).contains(kind));
        let describe = |(id, (content, kind)): (usize, (&&str, u64))| {
            json!({
                "id": id, "content": content, "special": kind <= CONTROL,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        };
        Ok(added.map(describe).collect())
    }

    fn special(&self, key: &str) -> Option<(usize, &'a str)> {
        let id = self.get(key).as_u64()? as usize;
        Some((id, self.tokens.get(id)?))
    }

    fn get(&self, key: &str) -> &'a Value {
        self.metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null)
    }

    fn list<T>(&self, key: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Parsed<Vec<T>> {
        let list = self.get(key).as_array().and_then(|list| list.iter().map(convert).collect());
        list.ok_or_else(|| format!("its `tokenizer.ggml.{key}` is missing or malformed"))
    }
}
