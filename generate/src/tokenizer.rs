//! Text to tokens and back, with the model's chat template.

use std::path::PathBuf;

use minijinja::{Environment, ErrorKind, context};
use serde_json::{Map, Value};

use crate::config::{Config, token_ids};
use crate::source::Source;
use crate::{Error, Result};

const FILE: &str = "tokenizer.json";
/// A template that takes more steps than this is taken to be endless.
const TEMPLATE_STEPS: u64 = 1_000_000;

/// A model's tokenizer, chat template and end tokens.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    template: Option<String>,
    /// The `bos_token` and the `eos_token`, which templates refer to.
    markers: [String; 2],
    pub(crate) end_tokens: Vec<u32>,
    /// One more than the greatest token. A model may have further rows, as padding.
    pub(crate) size: usize,
}

impl Tokenizer {
    pub(crate) fn open(source: &Source, config: &Config) -> Result<Tokenizer> {
        let path = source.require(FILE)?;
        let mut inner =
            tokenizers::Tokenizer::from_file(&path).map_err(|cause| source.malformed(FILE, cause))?;
        inner.with_padding(None).with_truncation(None).map_err(|cause| source.malformed(FILE, cause))?;
        let options = source.json("tokenizer_config.json")?.unwrap_or_default();
        let generation = source.json("generation_config.json")?.unwrap_or_default();
        let marker = |name: &str| {
            let token = options.get(name).map(|token| token.get("content").unwrap_or(token));
            token.and_then(Value::as_str).unwrap_or_default().to_owned()
        };
        let is_token = |&id: &usize| inner.id_to_token(id as u32).is_some();
        Ok(Tokenizer {
            template: source.text("chat_template.jinja")?.or_else(|| template_in(&options)),
            markers: ["bos_token", "eos_token"].map(marker),
            end_tokens: [config.end_tokens.clone(), token_ids(generation.get("eos_token_id"))].concat(),
            size: (0..config.vocabulary).rfind(is_token).map_or(config.vocabulary, |last| last + 1),
            inner,
            path,
        })
    }

    /// Fails unless the draft's tokens mean what these do.
    pub(crate) fn check_draft(&self, draft: &Source) -> Result<()> {
        let path = draft.require(FILE)?;
        if std::fs::read(&path).is_ok_and(|bytes| std::fs::read(&self.path).is_ok_and(|own| own == bytes)) {
            return Ok(());
        }
        let other = tokenizers::Tokenizer::from_file(path).map_err(|cause| draft.malformed(FILE, cause))?;
        let differs = |&id: &u32| other.id_to_token(id) != self.inner.id_to_token(id);
        let Some(id) = (0..self.size as u32).find(differs) else { return Ok(()) };
        Err(Error::Settings(format!(
            "the draft `{}` has another vocabulary, from token {id} on\nhelp: use a smaller model of the same family",
            draft.name
        )))
    }

    /// Whether [`Tokenizer::encode_chat`] can be used.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of plain text, with any that the tokenizer puts around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    /// The tokens of a conversation that stops where the model is to answer.
    pub fn encode_chat(&self, system: Option<&str>, user: &str) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return Err(Error::Settings(
                "the model has no chat template\nhelp: put everything in the prompt".into(),
            ));
        };
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(TEMPLATE_STEPS));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", user)]);
        let messages: Vec<_> = turns.map(|(role, content)| context! { role, content }).collect();
        let [bos_token, eos_token] = &self.markers;
        let text = environment
            .render_str(template, context! { messages, bos_token, eos_token, add_generation_prompt => true });
        let help = "help: write the conversation into the prompt, and use --raw";
        self.tokens(
            &text.map_err(|cause| Error::Model(format!("the chat template failed: {cause}\n{help}")))?,
            false,
        )
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failed)?.get_ids().to_vec())
    }

    /// Takes one token after another, and gives the text that each completes.
    pub(crate) fn stream(&self) -> impl FnMut(u32) -> Result<Option<String>> {
        let mut stream = self.inner.decode_stream(true);
        move |token| stream.step(token).map_err(failed)
    }
}

fn template_in(options: &Map<String, Value>) -> Option<String> {
    let template = match options.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        only => only,
    };
    template.as_str().map(str::to_owned)
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::Model(format!("the tokenizer failed: {cause}"))
}
