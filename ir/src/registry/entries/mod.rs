//! The entries, by subject, and the words that they are written in.

/// Reads an op that fits a pattern as one call with these attributes. A second pattern binds the type of
/// the first operand.
macro_rules! read {
    ($op:pat => [$($value:expr),* $(,)?]) => {
        read!($op, _ => [$($value),*])
    };
    ($op:pat, $first:pat => [$($value:expr),* $(,)?]) => {
        |op, $first| match op {
            $op => vec![vec![$(Datum::from($value)),*]],
            _ => Vec::new(),
        }
    };
}

mod activations;
mod attention;
mod for_rules;
mod images;
mod movement;
mod pointwise;
mod products;
mod rows;
pub(super) mod sources;
mod views;
mod windows;

use super::Sample::{On, OnEach};
use super::call::Call;
use super::{Arity, Attribute, AttributeKind as Kind, Datum, Fit, Function, Sample};
use crate::{DType, Dim, Domain, Expr, Op};

pub(super) fn all() -> impl Iterator<Item = Function> {
    let subjects = [
        sources::entries(),
        pointwise::entries(),
        views::entries(),
        movement::entries(),
        rows::entries(),
        products::entries(),
        images::entries(),
        attention::entries(),
        activations::entries(),
        for_rules::entries(),
        windows::entries(),
    ];
    subjects.into_iter().flatten()
}

/// An attribute that must be given.
fn needs(name: &'static str, kind: Kind) -> Attribute {
    Attribute { name, kind, default: None, choices: Vec::new() }
}

fn takes(name: &'static str, kind: Kind, default: Datum) -> Attribute {
    Attribute { default: Some(default), ..needs(name, kind) }
}

/// An attribute that the function works out, or does without, if it is not given.
fn may(name: &'static str, kind: Kind) -> Attribute {
    takes(name, kind, Datum::Absent)
}

fn axis() -> Attribute {
    needs("axis", Kind::Axis)
}

fn axis_or(default: i128) -> Attribute {
    takes("axis", Kind::Axis, Datum::Integer(default))
}

fn count(name: &'static str) -> Attribute {
    takes(name, Kind::Count, Datum::Integer(1))
}

fn real(name: &'static str, default: f64) -> Attribute {
    takes(name, Kind::Real, default.into())
}

fn flag(name: &'static str) -> Attribute {
    takes(name, Kind::Flag, Datum::Bool(false))
}

fn among(attribute: Attribute, choices: impl Iterator<Item = &'static str>) -> Attribute {
    Attribute { choices: choices.collect(), ..attribute }
}
