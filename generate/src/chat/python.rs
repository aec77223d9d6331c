//! Makes values behave as Python's do, where MiniJinja's own ways would give another prompt.

use minijinja::value::{Kwargs, Rest, ValueKind, from_args};
use minijinja::{Environment, Error, Value};

use super::invalid;

/// A namespace can hold itself.
const DEEPEST_NESTING: usize = 64;
const WIDEST_INDENT: usize = 256;

pub(super) fn imitate(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&string(value)?)?));
    environment.add_filter("string", string);
    environment.add_filter("tojson", tojson);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

/// Python's `str`.
fn string(value: &Value) -> Result<String, Error> {
    let notation = Notation {
        scalar: |value| Ok(value.as_str().map_or_else(|| value.to_string(), python_literal)),
        has_string_keys: false,
        indent: None,
        separators: [", ", ": "].map(String::from),
        sorts_keys: false,
    };
    if value.as_str().is_some() { Ok(value.to_string()) } else { notation.write(value, 0) }
}

fn python_literal(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |c: char| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// Python's `json.dumps`. Unlike Jinja's own filter it escapes no HTML and keeps the order of keys.
fn tojson(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let argument = |position: usize, name: &str| -> Result<Option<Value>, Error> {
        let given = named.get::<Option<Value>>(name)?.or_else(|| positional.get(position).cloned());
        Ok(given.filter(|value| !value.is_none()))
    };
    let is_ascii = argument(0, "ensure_ascii")?.is_some_and(|value| value.is_true());
    let indent = argument(1, "indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(WIDEST_INDENT)),
        None => indent.to_string(),
    });
    let separators = match argument(2, "separators")? {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let sorts_keys = argument(3, "sort_keys")?.is_some_and(|value| value.is_true());
    named.assert_all_used()?;

    let json = Notation { scalar: json_scalar, has_string_keys: true, indent, separators, sorts_keys }
        .write(value, 0)?;
    if !is_ascii {
        return Ok(json);
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(json.encode_utf16().map(escape).collect())
}

fn json_scalar(value: &Value) -> Result<String, Error> {
    let json = serde_json::to_string(value).ok().filter(|_| !value.is_undefined());
    json.ok_or_else(|| invalid(format!("a value that is {} cannot be written as JSON", value.kind())))
}

/// A way to write lists and dictionaries.
struct Notation {
    scalar: fn(&Value) -> Result<String, Error>,
    has_string_keys: bool,
    /// With one, each item has a line.
    indent: Option<String>,
    /// After an item, and after a key.
    separators: [String; 2],
    sorts_keys: bool,
}

impl Notation {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, close) = match value.kind() {
            _ if depth > DEEPEST_NESTING => return Err(invalid("a value is nested too deeply".into())),
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            _ => return (self.scalar)(value),
        };
        let [after_item, after_key] = &self.separators;
        let mut members: Vec<Value> = value.try_iter()?.collect();
        let mut items = Vec::new();
        if value.kind() == ValueKind::Map {
            if self.sorts_keys {
                members.sort();
            }
            for key in members {
                let mut name = (self.scalar)(&key)?;
                if self.has_string_keys && key.as_str().is_none() {
                    name = format!("\"{name}\"");
                }
                items.push(name + after_key + &self.write(&value.get_item(&key)?, depth + 1)?);
            }
        } else {
            items = members.iter().map(|member| self.write(member, depth + 1)).collect::<Result<_, _>>()?;
        }
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line =
            |depth: usize| indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        let inside = items.join(&format!("{after_item}{}", line(depth + 1)));
        Ok(format!("{open}{}{inside}{}{close}", line(depth + 1), line(depth)))
    }
}
