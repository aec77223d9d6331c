//! The numbers and sizes that the programs for one rule are made of, the simplest first.

use tensmith_ir::registry::Item;
use tensmith_ir::text::Syntax;
use tensmith_ir::{Builder, Dim, Numerics, Symbol};

use crate::replace::empty_scope;
use crate::{Clause, Condition, Rule};

/// The most elements of any one value, unless a guard asks for more. It keeps the interpreter quick.
const MAX_ELEMENTS: i64 = 400;
/// The numbers in guards that are tried as sizes too.
const MENTIONED_SIZES: std::ops::RangeInclusive<f64> = 7.0..=4096.0;

pub(super) struct Palette {
    pub numbers: Vec<f64>,
    pub sizes: Vec<Dim>,
    pub max_elements: i64,
}

impl Palette {
    pub fn new(rule: &Rule) -> Palette {
        let mut numbers = vec![1.0, 2.0, 0.0, 0.5, -1.0, 3.0, 0.0, 1.0, -0.0, 0.3, 1e-5, -4.0, 100.0];
        numbers.extend([1e5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
        // Reassociating moves overflow, so only `exact` is held to the extremes of a dtype.
        if rule.numerics == Numerics::Exact {
            numbers.extend([f32::MIN.into(), 1e-30]);
        }
        // Few enough that sizes often coincide, as a square matrix's do.
        let mut sizes = [1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 0].map(Dim::from).to_vec();
        sizes.extend([Symbol::ranged("m", 1, Symbol::LARGEST).into(), Dim::named("n")]);

        // A guard's answer turns at the numbers that it mentions, so those and some beyond are tried.
        let mut max_elements = MAX_ELEMENTS;
        for number in rule.guards.iter().flat_map(mentioned) {
            numbers.extend([number, 2.0 * number]);
            if MENTIONED_SIZES.contains(&number) && number.fract() == 0.0 {
                let size = number as i64;
                sizes.extend([size, size + 1, 2 * size].map(Dim::from));
                max_elements = max_elements.max(8 * size);
            }
        }
        Palette { numbers, sizes, max_elements }
    }
}

fn mentioned(clause: &Clause) -> Vec<f64> {
    fn within(syntax: &Syntax) -> Vec<f64> {
        match empty_scope(&Builder::new()).item(syntax) {
            Ok(Item::Datum(datum)) if let Some(number) = datum.as_real() => vec![number],
            _ => syntax.children().into_iter().flat_map(within).collect(),
        }
    }
    match &clause.condition {
        Condition::And(pair) | Condition::Or(pair) => pair.iter().flat_map(mentioned).collect(),
        Condition::Not(inner) => mentioned(inner),
        Condition::Guard(_, arguments) => arguments.iter().flat_map(within).collect(),
        Condition::Compare(_, a, b) => [a, b].into_iter().flat_map(within).collect(),
        Condition::Flag(_) => Vec::new(),
    }
}
