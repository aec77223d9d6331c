//! Checks an expression that is built later, if ever: the body of an op, or a part of a rule.

use super::{Diagnostic, Form, Syntax};
use crate::DType;
use crate::registry::{AttributeKind, Function, Language};

/// The calls in a rule's replacement that range over its members.
pub const OVER_MEMBERS: [&str; 3] = ["each", "sum_each", "sum_before"];

/// Checks that an expression names only what is bound, and calls functions as they ask.
pub fn check_names(syntax: &Syntax, bound: &[String], language: Language) -> Result<(), Diagnostic> {
    let is_built_in = |function: &str, arguments: usize| match function {
        "shape" | "rank" | "dtype" => arguments == 1,
        _ if OVER_MEMBERS.contains(&function) => language == Language::Rules && arguments == 1,
        "dim" | "min" | "max" => arguments == 2,
        _ => DType::from_name(function).is_some() && arguments == 1,
    };
    match &syntax.form {
        Form::Name(name) if !bound.contains(name) && name != "pi" && DType::from_name(name).is_none() => {
            let nearest = syntax.span.unknown("name", name, bound.iter().map(String::as_str)).help;
            let error = syntax.span.error(format!("`{name}` is not bound"));
            Err(error
                .with_help(nearest.unwrap_or_else(|| format!("the names here are: {}", bound.join(", ")))))
        }
        Form::Call(name, arguments) if !is_built_in(&name.text, arguments.len()) => {
            let function = Function::find(name, language)?;
            let sorted = function.sort(name, arguments)?;
            for (given, attribute) in sorted.attributes.iter().zip(&function.attributes) {
                match given {
                    Some(word) if attribute.kind == AttributeKind::Name && word.as_name().is_some() => {}
                    Some(given) => check_names(given, bound, language)?,
                    None if attribute.default.is_some() => {}
                    None => {
                        let error = name.span.error(format!("`{}` needs `{}`", name.text, attribute.name));
                        return Err(error.with_help(format!("call it as `{}`", function.signature())));
                    }
                }
            }
            sorted.operands.into_iter().try_for_each(|operand| check_names(operand, bound, language))
        }
        _ => syntax.children().into_iter().try_for_each(|child| check_names(child, bound, language)),
    }
}
