//! Finds the function that a call names, and sorts the call's arguments into operands and attributes.

use super::{Argument, Diagnostic, Name, Syntax};
use crate::registry::{Arity, Function, Language};

/// A call's arguments, sorted.
pub struct Arguments<'a> {
    /// The tensor operands.
    pub operands: Vec<&'a Syntax>,
    /// One entry for each of [`Function::attributes`], empty where the default applies.
    pub attributes: Vec<Option<&'a Syntax>>,
}

impl Function {
    /// The function that a call names, or an error with the nearest name.
    pub fn find(name: &Name, language: Language) -> Result<&'static Function, Diagnostic> {
        let names = Function::all(language).map(|function| function.name);
        Function::named(&name.text, language).ok_or_else(|| name.span.unknown("function", &name.text, names))
    }

    /// Sorts the arguments of a call at `name`. It does not ask for attributes that are missing.
    pub fn sort<'a>(&self, name: &Name, arguments: &'a [Argument]) -> Result<Arguments<'a>, Diagnostic> {
        let usage = |error: Diagnostic| error.with_help(format!("call it as `{}`", self.signature()));
        let mut sorted = Arguments { operands: Vec::new(), attributes: vec![None; self.attributes.len()] };
        for (position, Argument { name, value }) in arguments.iter().enumerate() {
            let slot = match (name, position.checked_sub(self.operands.len()), self.arity) {
                (Some(name), ..) => {
                    self.attributes.iter().position(|known| known.name == name.text).ok_or_else(|| {
                        let error = name.span.unknown(
                            "attribute",
                            &name.text,
                            self.attributes.iter().map(|known| known.name),
                        );
                        if error.help.is_some() { error } else { usage(error) }
                    })?
                }
                (None, None, _) | (None, _, Arity::LastRepeats) => {
                    sorted.operands.push(value);
                    continue;
                }
                (None, Some(slot), Arity::Fixed) if slot < self.attributes.len() => slot,
                _ => {
                    return Err(usage(
                        value.span.error(format!("`{}` has no place for this argument", self.name)),
                    ));
                }
            };
            if sorted.attributes[slot].replace(value).is_some() {
                return Err(value.span.error(format!("`{}` is given twice", self.attributes[slot].name)));
            }
        }
        match self.missing_operand(sorted.operands.len()) {
            Some(missing) => {
                Err(usage(name.span.error(format!("`{}` needs its operand `{missing}`", self.name))))
            }
            None => Ok(sorted),
        }
    }
}
