//! Splits source text into tokens. Line breaks, like comments and other space, only separate them.

use super::{Diagnostic, SourceSpan};

/// Longer spellings come before their prefixes.
const PUNCTUATION: &[&str] = &[
    "..=", "..", "==", "!=", "<=", ">=", "<<", ">>", "(", ")", "[", "]", "{", "}", ",", ":", ";", "=", "<",
    ">", "+", "-", "*", "/", "%", "&", "|", "^", "!", "@", ".", "?",
];

/// One token.
#[derive(Clone, Debug, PartialEq)]
pub enum Token<'s> {
    /// An identifier or a keyword.
    Word(&'s str),
    /// A name in double quotes, with its escapes undone.
    Quoted(String),
    /// Digits alone.
    Integer(i128),
    /// Digits with a point or an exponent.
    Float(f64),
    /// An operator, a bracket or a separator.
    Punctuation(&'static str),
    /// The end of the source.
    End,
}

/// Reads tokens one at a time.
#[derive(Clone)]
pub struct Lexer<'s> {
    source: &'s str,
    position: usize,
}

impl<'s> Lexer<'s> {
    /// Starts at the beginning of `source`, past any byte order mark.
    pub fn new(source: &'s str) -> Lexer<'s> {
        Lexer { source, position: source.len() - source.trim_start_matches('\u{feff}').len() }
    }

    /// The next token and its place. After the last one it gives [`Token::End`] for good.
    pub fn next_token(&mut self) -> Result<(Token<'s>, SourceSpan), Diagnostic> {
        self.take_while(char::is_whitespace);
        while self.rest().starts_with('#') {
            self.take_while(|c| !matches!(c, '\n' | '\r'));
            self.take_while(char::is_whitespace);
        }
        let start = self.position;
        let token = match self.rest().chars().next() {
            None => Ok(Token::End),
            Some('"') => self.quoted(),
            Some('0'..='9') => self.number(),
            Some(c) if is_word_character(c) => Ok(Token::Word(self.take_while(is_word_character))),
            Some(c) => {
                let mark = PUNCTUATION.iter().find(|mark| self.rest().starts_with(**mark));
                self.position += mark.map_or(c.len_utf8(), |mark| mark.len());
                mark.map(|mark| Token::Punctuation(mark)).ok_or_else(|| {
                    format!("unexpected character {c:?}\nhelp: comments start with `#`, and any name can go in double quotes")
                })
            }
        };
        let span = SourceSpan { start, end: self.position, part: 0 };
        Ok((token.map_err(|message| span.error(message))?, span))
    }

    fn rest(&self) -> &'s str {
        &self.source[self.position..]
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'s str {
        let rest = self.rest();
        let len = rest.find(|c| !wanted(c)).unwrap_or(rest.len());
        self.position += len;
        &rest[..len]
    }

    fn number(&mut self) -> Result<Token<'s>, String> {
        let start = self.position;
        loop {
            let part = self.take_while(is_word_character);
            match self.rest().as_bytes() {
                [b'.', b'0'..=b'9', ..] => self.position += 1,
                [b'+' | b'-', b'0'..=b'9', ..] if part.ends_with(['e', 'E']) => self.position += 1,
                _ => break,
            }
        }
        let text = &self.source[start..self.position];
        if text.bytes().all(|byte| byte.is_ascii_digit()) {
            let too_large =
                |_| "this integer does not fit 64 bits\nhelp: add `.0` to make it a float".to_owned();
            return text.parse::<u64>().map(|value| Token::Integer(value.into())).map_err(too_large);
        }
        text.parse().map(Token::Float).map_err(|_| "this is not a number".into())
    }

    fn quoted(&mut self) -> Result<Token<'s>, String> {
        let mut text = String::new();
        self.position += 1;
        loop {
            text.push_str(self.take_while(|c| !matches!(c, '"' | '\\' | '\n')));
            let (character, len) = match self.rest().as_bytes() {
                [b'"', ..] => {
                    self.position += 1;
                    return Ok(Token::Quoted(text));
                }
                [b'\\', b'n', ..] => ('\n', 2),
                [b'\\', b'r', ..] => ('\r', 2),
                [b'\\', b't', ..] => ('\t', 2),
                [b'\\', b'0', ..] => ('\0', 2),
                [b'\\', literal @ (b'"' | b'\'' | b'\\'), ..] => (char::from(*literal), 2),
                [b'\\', ..] => {
                    unicode_escape(self.rest()).ok_or("unknown escape\nhelp: write a backslash as `\\\\`")?
                }
                _ => return Err("this quote is not closed on its line".into()),
            };
            text.push(character);
            self.position += len;
        }
    }
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn unicode_escape(text: &str) -> Option<(char, usize)> {
    let (digits, _) = text.strip_prefix("\\u{")?.split_once('}')?;
    Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?)?, digits.len() + 4))
}
