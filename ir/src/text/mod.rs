//! The `.tir` text form, and the expressions that it shares with the rule language.
//!
//! ```
//! let graph = tensmith_ir::text::parse("fn main(x: f32[n]) { return relu(x / 8.0) }")?;
//! assert_eq!(graph.to_string().lines().nth(1), Some("  t0: f32[n] = x / 8.0"));
//! # Ok::<(), tensmith_ir::text::TextError>(())
//! ```
//!
//! Invariant: text is built through the [`Builder`](crate::Builder), so both broadcast and fail alike.
//! Its functions are those of the [registry](crate::registry).

mod arguments;
mod definition;
mod diagnostic;
mod lexer;
mod names;
mod parser;
mod print;
mod program;
mod scope;
mod syntax;

pub use arguments::Arguments;
pub use definition::{Definition, Definitions};
pub use diagnostic::{Diagnostic, SourceSpan, TextError, nearest_name};
pub use lexer::{Lexer, Token};
pub use names::{OVER_MEMBERS, check_names};
pub use parser::{MAX_DEPTH, MAX_SOURCE_BYTES, Parser};
pub use print::{Detail, print};
pub use scope::Scope;
pub use syntax::{Argument, Form, Name, Syntax};

use crate::Graph;

/// Reads a program into a verified graph.
pub fn parse(source: &str) -> Result<Graph, TextError> {
    parse_file("<text>", source)
}

/// As [`parse`], for text that came from `file`, which errors name.
pub fn parse_file(file: &str, source: &str) -> Result<Graph, TextError> {
    program::read(source).map_err(|mistake| mistake.locate(file, source))
}

#[cfg(test)]
mod tests;
