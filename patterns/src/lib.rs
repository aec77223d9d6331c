//! The rule language of tensmith: rules as text, their guards, and matching them in an e-graph.
//!
//! ```
//! use tensmith_ir::text;
//! use tensmith_patterns::{RuleSet, guards::Setting};
//!
//! let mut rules = RuleSet::empty();
//! rules.add_text("mine.rules", "rule double: exact { match x + x  rewrite x * 2 }")?;
//! let graph = text::parse("fn main(x: f32[4]) { return x + x }")?;
//! let setting = Setting::CPU;
//! let rewritten = rules.rules()[0].apply(&graph, setting, &[])?;
//! assert!(rewritten[0].to_string().contains("x * 2.0"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Invariant: a rule says what is equal and when. Whether that is worth it is not decided here.

#![forbid(unsafe_code)]

mod assumptions;
pub mod check;
mod condition;
mod forms;
pub mod guards;
mod matcher;
mod members;
mod parse;
mod reference;
mod repetition;
mod replace;
mod rule;
mod set;

pub use assumptions::Assumptions;
pub use condition::{Clause, Condition};
pub use forms::{Form, Forms, Source};
pub use matcher::{Binding, Match, Matcher, Miss, Search, Signature};
pub use repetition::Siblings;
pub use replace::Failure;
pub use rule::{AttributePattern, Part, Pattern, Rule, Variable, VariableKind};
pub use set::{
    ATTENTION_FAMILY, DROP_PADDING, FOLD_CONSTANTS, FUSE_ATTENTION, NARROW_TO_DEMAND, RuleError, RuleSet,
    SLICES_FAMILY,
};

#[cfg(test)]
mod tests;
