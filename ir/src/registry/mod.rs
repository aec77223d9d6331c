//! Every op that can be called by name. An entry has its name, operands and attributes, how it is built,
//! how a node is read back as a call of it, and samples.
//!
//! The text form, the rule language and its checker, the op cases, and front ends through
//! [`Builder::call`](crate::Builder::call) all take their functions from here.
//!
//! Invariant: building what a node is read back as gives that node again.

mod attribute;
mod call;
mod datum;
mod entries;
mod function;
mod reading;
mod sample;

pub use attribute::{Attribute, AttributeKind};
pub use datum::{Datum, Item};
pub(crate) use entries::sources::to_hex;
pub use function::{Arity, Function, Language};
use indexmap::IndexMap;
pub use reading::{Batching, Fit, Movement, Spelling, slice_attributes};
pub(crate) use reading::{Described, describe, describe_layer};
use rustc_hash::FxBuildHasher;
pub use sample::{Sample, sample_program};

use crate::fork::Lazy;

static FUNCTIONS: Lazy<IndexMap<&'static str, Function, FxBuildHasher>> =
    Lazy::new(|| entries::all().map(|function| (function.name, function)).collect());

impl Function {
    /// Every function of a language.
    pub fn all(language: Language) -> impl Iterator<Item = &'static Function> {
        FUNCTIONS.values().filter(move |function| function.language <= language)
    }

    /// The function of a language with this name.
    pub fn named(name: &str, language: Language) -> Option<&'static Function> {
        FUNCTIONS.get(name).filter(|function| function.language <= language)
    }
}

#[cfg(test)]
mod tests;
