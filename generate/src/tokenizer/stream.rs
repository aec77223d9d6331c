//! Turns tokens into text as they come.
//!
//! Invariant: the pieces are a start of what decoding all the tokens at once gives, whatever comes later.

use super::Tokenizer;
use crate::Result;

pub(crate) struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, since a decoder treats the first token apart, and then those that are held.
    tokens: Vec<u32>,
    /// How many are the last piece's.
    context_len: usize,
    /// What those alone decode to.
    context: String,
}

impl<'a> TextStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> TextStream<'a> {
        TextStream { tokenizer, tokens: Vec::new(), context_len: 0, context: String::new() }
    }

    /// The text that `token` settles, if any.
    pub fn push(&mut self, token: u32) -> Result<Option<String>> {
        self.tokens.push(token);
        if self.may_be_within_bytes(token) {
            return Ok(None);
        }
        let text = self.tokenizer.decode(&self.tokens)?;
        let is_settled = |piece: &&str| !piece.is_empty() && !piece.ends_with(char::REPLACEMENT_CHARACTER);
        let Some(piece) = text.strip_prefix(&self.context).filter(is_settled) else { return Ok(None) };
        self.tokens.drain(..self.context_len);
        self.context_len = self.tokens.len();
        self.context = self.tokenizer.decode(&self.tokens)?;
        Ok(Some(piece.to_owned()))
    }

    /// A run of tokens such as `<0xE2>` is decoded as a whole, and one bad byte turns all of it into U+FFFD.
    /// A token with no text does not end the run.
    fn may_be_within_bytes(&self, token: u32) -> bool {
        let inner = &self.tokenizer.inner;
        inner.id_to_token(token).is_none_or(|name| {
            let is_byte = name.len() == "<0x00>".len() && name.starts_with("<0x") && name.ends_with('>');
            is_byte || inner.get_added_vocabulary().is_special_token(&name)
        })
    }
}
