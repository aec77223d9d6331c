//! Renders a chat template as transformers does: with its variables, its functions and its tags.

mod python;

use std::collections::BTreeMap;
use std::fmt::Write;

use chrono::NaiveDateTime;
use minijinja::{Environment, Error, ErrorKind, Value, context};

/// A template that takes more steps than this is taken to be endless.
const MOST_STEPS: u64 = 1_000_000;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// What the model is told to be.
    System(String),
    /// What it is asked.
    User(String),
    /// What it has answered.
    Assistant(String),
}

impl Message {
    /// The start of a conversation.
    pub fn opening(system: Option<&str>, user: &str) -> Vec<Message> {
        system
            .map(|text| Message::System(text.into()))
            .into_iter()
            .chain([Message::User(user.into())])
            .collect()
    }

    fn in_template(&self) -> Value {
        let (role, content) = match self {
            Message::System(content) => ("system", content),
            Message::User(content) => ("user", content),
            Message::Assistant(content) => ("assistant", content),
        };
        context! { role, content }
    }
}

pub(crate) struct ChatTemplate {
    source: String,
    /// By names such as `bos_token`.
    special_tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: BTreeMap<String, String>) -> ChatTemplate {
        // Jinja reads every kind of line ending as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        ChatTemplate { source: without_generation_tags(&source), special_tokens }
    }

    /// The conversation, up to where the model is to answer.
    pub fn render(&self, messages: &[Message], now: NaiveDateTime) -> Result<String, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(MOST_STEPS));
        python::imitate(&mut environment);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            let written = write!(text, "{}", now.format(format));
            written.map(|()| text).map_err(|_| invalid(format!("`{format}` is not a format of dates")))
        });
        for (name, token) in &self.special_tokens {
            environment.add_global(name, token.as_str());
        }
        let messages: Vec<Value> = messages.iter().map(Message::in_template).collect();
        let variables = context! { messages, tools => (), documents => (), add_generation_prompt => true };
        environment.render_str(&self.source, variables)
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// `{% generation %}` marks the model's own text for training. In a prompt it is just a scope, as `with` is.
fn without_generation_tags(source: &str) -> String {
    let mut rewritten = String::new();
    let mut rest = source;
    let mut is_raw = false;
    while let Some(start) = rest.find('{') {
        let (text, from_brace) = rest.split_at(start);
        let len = match from_brace.as_bytes() {
            [_, b'%', ..] if is_raw => raw_end_len(from_brace),
            _ if is_raw => None,
            [_, b'#', ..] => from_brace.find("#}").map(|end| end + 2),
            [_, b'{', ..] => code_len(from_brace, b"}}"),
            [_, b'%', ..] => code_len(from_brace, b"%}"),
            _ => None,
        };
        let (tag, after) = from_brace.split_at(len.unwrap_or(1));
        rewritten += text;
        match statement(tag) {
            Some("generation" | "endgeneration") => rewritten += &tag.replace("generation", "with"),
            other => {
                is_raw = other == Some("raw") || (is_raw && other != Some("endraw"));
                rewritten += tag;
            }
        }
        rest = after;
    }
    rewritten + rest
}

/// What is inside `{% %}`, without the signs that control white space.
fn statement(tag: &str) -> Option<&str> {
    Some(tag.strip_prefix("{%")?.strip_suffix("%}")?.trim_matches(['-', '+']).trim())
}

fn raw_end_len(source: &str) -> Option<usize> {
    source.find("%}").map(|end| end + 2).filter(|&len| statement(&source[..len]) == Some("endraw"))
}

/// The length up to and with the first `end` that is not in a string.
fn code_len(source: &str, end: &[u8]) -> Option<usize> {
    let bytes = source.as_bytes();
    let mut quote = None;
    let mut position = 2;
    while let Some(&byte) = bytes.get(position) {
        match quote {
            None if bytes[position..].starts_with(end) => return Some(position + end.len()),
            None if matches!(byte, b'"' | b'\'') => quote = Some(byte),
            Some(_) if byte == b'\\' => position += 1,
            Some(opening) if byte == opening => quote = None,
            _ => {}
        }
        position += 1;
    }
    None
}

#[cfg(test)]
mod tests;
