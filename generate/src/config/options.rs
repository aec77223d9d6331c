//! Reads the options of a JSON object by their types, and refuses any that are left over.

use serde_json::{Map, Value};

use super::irrelevant::is_irrelevant;
use super::{Activation, Parsed};

const LARGEST_SIZE: u64 = 1 << 24;

/// The options of one object that have not been read yet. A `null` counts as absent.
pub(super) struct Options {
    pub unread: Map<String, Value>,
    pub prefix: &'static str,
}

impl Options {
    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.unread.shift_remove(name).filter(|value| !value.is_null())
    }

    fn read<T>(&mut self, name: &str, wanted: &str, convert: fn(&Value) -> Option<T>) -> Parsed<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        convert(&value).map(Some).ok_or_else(|| format!("`{}{name}` is {value}, not {wanted}", self.prefix))
    }

    pub fn size_or(&mut self, name: &str, default: usize) -> Parsed<usize> {
        Ok(self.size(name)?.unwrap_or(default))
    }

    pub fn size(&mut self, name: &str) -> Parsed<Option<usize>> {
        let convert = |value: &Value| value.as_u64().filter(|size| (1..=LARGEST_SIZE).contains(size));
        let size = self.read(name, &format!("a whole number from 1 to {LARGEST_SIZE}"), convert)?;
        Ok(size.map(|size| size as usize))
    }

    /// A size that has a default if it is absent, and is none if it is `null`.
    pub fn nullable_size(&mut self, name: &str, default: usize) -> Parsed<Option<usize>> {
        let is_null = self.unread.get(name).is_some_and(Value::is_null);
        Ok(Some(self.size_or(name, default)?).filter(|_| !is_null))
    }

    pub fn number(&mut self, name: &str) -> Parsed<Option<f64>> {
        self.read(name, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Parsed<bool> {
        Ok(self.read(name, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn text(&mut self, name: &str) -> Parsed<Option<String>> {
        self.read(name, "a name", |value| value.as_str().map(str::to_owned))
    }

    /// `convert` gives each element, if it is supported.
    pub fn list<T>(&mut self, name: &str, convert: fn(&Value) -> Option<T>) -> Parsed<Option<Vec<T>>> {
        let Some(list) = self.read(name, "a list", |value| value.as_array().cloned())? else {
            return Ok(None);
        };
        list.iter()
            .map(|value| convert(value).ok_or_else(|| self.unsupported(name, value)))
            .collect::<Parsed<_>>()
            .map(Some)
    }

    /// An empty one counts as absent.
    pub fn object(&mut self, name: &str) -> Parsed<Option<Map<String, Value>>> {
        let object = self.read(name, "an object", |value| value.as_object().cloned())?;
        Ok(object.filter(|object| !object.is_empty()))
    }

    pub fn activation(&mut self, name: &str, default: &str) -> Parsed<Activation> {
        Ok(match self.text(name)?.as_deref().unwrap_or(default) {
            "silu" | "swish" => |x| x.silu(),
            "gelu" | "gelu_python" => |x| x.gelu(),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => |x| x.gelu_tanh(),
            "relu" => |x| x.relu(),
            other => return Err(self.unsupported(name, &other.into())),
        })
    }

    /// An option of which one value is supported.
    pub fn only<T>(&mut self, name: &str, supported: T) -> Parsed<()>
    where
        Value: PartialEq<T>,
    {
        self.take(name)
            .filter(|value| *value != supported)
            .map_or(Ok(()), |value| Err(self.unsupported(name, &value)))
    }

    pub fn unsupported(&self, name: &str, value: &Value) -> String {
        format!("the option `{}{name}` = {value} is not supported", self.prefix)
    }

    pub fn finish(self) -> Parsed<()> {
        let matters = |(name, value): &(&String, &Value)| !value.is_null() && !is_irrelevant(name);
        let Some((name, _)) = self.unread.iter().find(matters) else { return Ok(()) };
        Err(format!(
            "the option `{}{name}` is not known\nhelp: if it does not change what the model computes, remove it \
             from a copy of the folder",
            self.prefix
        ))
    }
}
