//! Reads a node's attributes, and marks each one as read.

use tensmith_ir::DType;

use super::{Node, Result};
use crate::proto::{AttributeKind, AttributeProto, GraphProto};
use crate::weights::ElementType;

/// The largest count, stride or window, which keeps a product of two of them from overflowing.
const COUNT_LIMIT: i64 = i32::MAX as i64;

impl<'a> Node<'a, '_> {
    pub fn attribute(&self, name: &str, kind: AttributeKind) -> Option<&'a AttributeProto> {
        let &(_, attribute, ref read) = self.attributes.iter().find(|(own, ..)| *own == name)?;
        read.set(true);
        if attribute.kind != kind as i32 {
            self.g.fail(format!("its attribute `{name}` must be of the type {kind:?}"));
            return None;
        }
        Some(attribute)
    }

    pub(super) fn all_attributes(&self) -> Vec<(&'a str, &'a AttributeProto)> {
        self.attributes
            .iter()
            .inspect(|(.., read)| read.set(true))
            .map(|&(name, value, _)| (name, value))
            .collect()
    }

    /// Accepts attributes that cannot change the result: hints, and what the shapes already say.
    pub fn ignore(&self, names: &[&str]) {
        self.attributes
            .iter()
            .filter(|(name, ..)| names.contains(name))
            .for_each(|(.., read)| read.set(true));
    }

    /// The value of an attribute that has no default.
    pub fn required<T>(&self, name: &str, read: impl FnOnce(&Self, &str) -> Option<T>) -> Result<T> {
        read(self, name).ok_or_else(|| self.error(format!("its attribute `{name}` is missing")))
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.attribute(name, AttributeKind::Int).map(|attribute| attribute.i)
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.attribute(name, AttributeKind::Ints).map(|attribute| attribute.ints.clone())
    }

    /// Whether an integer attribute, 0 by default, is set.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).unwrap_or(0) != 0
    }

    pub fn axis(&self, default: isize) -> isize {
        self.int("axis").map_or(default, |axis| axis as isize)
    }

    /// An integer that is not negative.
    pub fn count(&self, name: &str) -> Option<usize> {
        self.int(name).map(|value| self.checked_count(name, value))
    }

    pub fn counts(&self, name: &str) -> Option<Vec<usize>> {
        self.ints(name)
            .map(|values| values.into_iter().map(|value| self.checked_count(name, value)).collect())
    }

    fn checked_count(&self, name: &str, value: i64) -> usize {
        if !(0..=COUNT_LIMIT).contains(&value) {
            self.g.fail(format!("its attribute `{name}` holds {value}, outside 0 to {COUNT_LIMIT}"));
            return 1;
        }
        value as usize
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        self.attribute(name, AttributeKind::Float).map(|attribute| attribute.f().into())
    }

    /// The defaults of the standard are `f32` values too.
    pub fn float_or(&self, name: &str, default: f32) -> f64 {
        self.float(name).unwrap_or(default.into())
    }

    pub fn floats(&self, name: &str) -> Option<Vec<f64>> {
        self.attribute(name, AttributeKind::Floats)
            .map(|list| list.floats.iter().map(|&x| x.into()).collect())
    }

    pub fn string(&self, name: &str) -> Option<String> {
        self.attribute(name, AttributeKind::String).map(|text| String::from_utf8_lossy(&text.s).into_owned())
    }

    pub fn strings(&self, name: &str) -> Option<Vec<String>> {
        let list = self.attribute(name, AttributeKind::Strings)?;
        Some(list.strings.iter().map(|text| String::from_utf8_lossy(text).into_owned()).collect())
    }

    /// The meaning of a string attribute. The first choice is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> T {
        let Some(given) = self.string(name).filter(|given| !given.is_empty()) else { return choices[0].1 };
        let chosen = choices.iter().find(|(spelling, _)| *spelling == given);
        if chosen.is_none() {
            let spellings: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
            self.g.fail(format!("its `{name}` is `{given}`, and must be one of: {}", spellings.join(", ")));
        }
        chosen.unwrap_or(&choices[0]).1
    }

    pub fn graph(&self, name: &str) -> Option<&'a GraphProto> {
        self.attribute(name, AttributeKind::Graph)?.g.as_deref()
    }

    /// An element type. The number 0 stands for none.
    pub fn type_attribute(&self, name: &str) -> Option<ElementType> {
        let code = self.int(name).filter(|&code| code != 0)?;
        ElementType::from_code(code).inspect_err(|cause| _ = self.g.fail(cause)).ok()
    }

    /// An element type of 8 bits or more that the IR has.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        let ty = self.type_attribute(name)?;
        if !matches!(ty, ElementType::Plain(_)) {
            self.g.fail(format!("its `{name}` cannot be a float of 8 bits or a smaller type"));
        }
        Some(ty.dtype())
    }
}
