//! Text to tokens and back, with the model's chat template.

mod setup;
mod stream;

use std::path::PathBuf;

use crate::chat::{ChatTemplate, Message};
use crate::config::{Config, token_ids};
use crate::source::Source;
use crate::{Error, Result};
use setup::Setup;
pub(crate) use stream::TextStream;

const FILE: &str = "tokenizer.json";

/// A model's tokenizer, chat template and end tokens.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Its file, unless it came from a GGUF file.
    path: Option<PathBuf>,
    template: Option<ChatTemplate>,
    pub(crate) end_tokens: Vec<u32>,
    /// One more than the greatest token. A model may have further rows, as padding.
    pub(crate) size: usize,
}

impl Tokenizer {
    pub(crate) fn open(source: &Source, config: &Config) -> Result<Tokenizer> {
        let (inner, setup) = load(source, config)?;
        let path = source.find(FILE)?;
        let template_file = source.text("chat_template.jinja")?;
        let template = template_file.as_deref().or(setup.template());
        // transformers takes them from config.json only if there is no such file.
        let end_tokens = match source.json("generation_config.json")? {
            Some(generation) => token_ids(generation.get("eos_token_id")),
            None => config.end_tokens.clone(),
        };
        let is_token = |&id: &usize| inner.id_to_token(id as u32).is_some();
        Ok(Tokenizer {
            template: template.map(|template| ChatTemplate::new(template, setup.special_tokens())),
            end_tokens,
            size: (0..config.vocabulary).rfind(is_token).map_or(config.vocabulary, |last| last + 1),
            inner,
            path,
        })
    }

    /// Fails unless the draft's tokens mean what these do.
    pub(crate) fn check_draft(&self, draft: &Source, config: &Config) -> Result<()> {
        let contents = |path: &Option<PathBuf>| std::fs::read(path.as_ref()?).ok();
        if contents(&draft.find(FILE)?).is_some_and(|bytes| contents(&self.path) == Some(bytes)) {
            return Ok(());
        }
        let (other, _) = load(draft, config)?;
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

    /// The tokens of a conversation of one question, up to where the model is to answer.
    pub fn encode_chat(&self, system: Option<&str>, user: &str) -> Result<Vec<u32>> {
        self.encode_conversation(&Message::opening(system, user))
    }

    /// The same, for any number of turns.
    pub fn encode_conversation(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            return Err(Error::Settings(
                "the model has no chat template\nhelp: put everything in the prompt".into(),
            ));
        };
        let help = "help: write the conversation into the prompt, and use --raw";
        let text = template.render(messages, chrono::Local::now().naive_local());
        let text =
            text.map_err(|cause| Error::Model(format!("the chat template failed: {cause}\n{help}")))?;
        self.tokens(&text, false)
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, add_special_tokens).map_err(failed)?.get_ids().to_vec())
    }
}

fn load(source: &Source, config: &Config) -> Result<(tokenizers::Tokenizer, Setup)> {
    let malformed = |cause| source.malformed(FILE, cause);
    let mut inner: tokenizers::Tokenizer = source.required_text(FILE)?.parse().map_err(malformed)?;
    inner.with_padding(None).with_truncation(None).map_err(malformed)?;
    let setup = Setup::read(source, &config.model_type, &inner)?;
    setup.apply(&mut inner).map_err(malformed)?;
    Ok((inner, setup))
}

fn failed(cause: tokenizers::Error) -> Error {
    Error::Model(format!("the tokenizer failed: {cause}"))
}

#[cfg(test)]
mod tests;
