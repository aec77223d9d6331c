//! The numbers and sizes that the programs for one rule are made of, the simplest first.

use tensmith_ir::registry::Item;
use tensmith_ir::text::Syntax;
use tensmith_ir::{Builder, Dim, Numerics, Symbol};

use super::choices::Quantity;
use super::goals::Conditions;
use super::solve::arguments;
use crate::replace::empty_scope;
use crate::{Condition, Rule};

/// No length at all, and lengths past the usual tiles and blocks, and past what 8 bits, `f16` and 16 bits can count.
const LONG_SIZES: [f64; 9] = [0.0, 600.0, 37.0, 4099.0, 130.0, 16.0, 1031.0, 256.0, LONGEST_SIZE];
pub(super) const LONGEST_SIZE: f64 = 70_001.0;
/// Strides, dilations, taps and paddings that models have, and small programs do not.
const WIDE_COUNTS: [f64; 7] = [6.0, 4.0, 3.0, 7.0, 12.0, 5.0, 18.0];
/// The epsilons, scales and masks of models, the limits of dtypes, and numbers that are nearly simple.
#[rustfmt::skip]
const RARE_REALS: [f64; 32] = [
    1e-6, 1e-12, 1e-3, -0.5, 0.125, 1.001, -1e4, 1e-8, 1.5, 255.0, 1e-20, 1e9, 0.999, -2.0, 1e-2, 7.0, 256.0, 1e20,
    -1e9, 32.0, 1.0 / 3.0, 65504.0, -128.0, 1e3, 1e-30, 16_777_217.0, 64.0, 1e30, 5.0, 2.5, 8.0, 1e-40,
];
/// A number in a rule may be a threshold for sizes if it lies here.
const THRESHOLDS: std::ops::RangeInclusive<f64> = 3.0..=1e6;
/// A threshold above this is none for a stride, a dilation or the like.
const GREATEST_COUNT: f64 = 64.0;

pub(super) struct Palette {
    pub numbers: Vec<f64>,
    pub sizes: Vec<Dim>,
    /// The names that a guard wants to be indices, each with its axis if that is a literal.
    pub indices: Vec<(String, Option<f64>)>,
    /// The sizes at which a guard's answer may turn.
    pub thresholds: Vec<f64>,
    /// The same for those that a guard wants to vary along one axis alone.
    pub lines: Vec<(String, Option<f64>)>,
    /// The names that a guard wants to be weights.
    pub weights: Vec<String>,
    /// Whether a guard looks for a product behind some name.
    pub wants_products: bool,
    /// Whether such a product has half operands, where its result is `f32`.
    pub wants_half_products: bool,
    long_sizes: Vec<f64>,
    wide_counts: Vec<f64>,
    rare_reals: Vec<f64>,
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

        // An answer turns at the numbers that a rule mentions, so those and some around them are tried.
        let atoms = Conditions::new(rule).atoms;
        let in_guards: Vec<f64> = atoms.iter().flat_map(|atom| arguments(atom)).flat_map(mentioned).collect();
        numbers.extend(in_guards.iter().flat_map(|&number| [number, 2.0 * number]));
        let replacing = rule.lets.iter().map(|(_, value)| value).chain(&rule.replacements);
        let all: Vec<f64> = in_guards.into_iter().chain(replacing.flat_map(mentioned)).collect();
        let thresholds = || all.iter().filter(|number| THRESHOLDS.contains(number) && number.fract() == 0.0);
        let around = |&number: &f64| [2.0 * number + 1.0, number + 1.0, number];
        let near =
            |&number: &f64| [number, number * 0.98, number * 1.02, number / 10.0, number * 10.0, -number];
        let counts = thresholds().filter(|&&number| number <= GREATEST_COUNT).flat_map(around);

        // The name that each use of a guard asks about, and the number after it.
        let asked_by = |wanted: &str| {
            let asked = |condition: &Condition| match condition {
                Condition::Guard(guard, arguments) if guard.name() == wanted => {
                    Some((arguments[0].as_name()?.to_owned(), arguments.get(1).and_then(literal)))
                }
                _ => None,
            };
            atoms.iter().filter_map(|atom| asked(&atom.condition)).collect::<Vec<_>>()
        };
        let wants_half_products = !asked_by("ends_half_product").is_empty();
        let weights = ["is_constant", "is_moderate"].into_iter().flat_map(asked_by);
        Palette {
            numbers,
            sizes,
            indices: asked_by("counts_along"),
            lines: asked_by("varies_only_along"),
            weights: weights.map(|(name, _)| name).collect(),
            wants_products: wants_half_products || !asked_by("ends_product").is_empty(),
            wants_half_products,
            thresholds: distinct(thresholds().flat_map(|&number| [number, number + 1.0])),
            long_sizes: distinct(thresholds().flat_map(around).chain(LONG_SIZES)),
            wide_counts: distinct(WIDE_COUNTS.into_iter().chain(counts)),
            rare_reals: distinct(all.iter().flat_map(near).chain(RARE_REALS)),
        }
    }

    /// The values beyond the usual ones at which a rule may go wrong.
    pub fn notable(&self, quantity: Quantity) -> &[f64] {
        match quantity {
            Quantity::Size => &self.long_sizes,
            Quantity::Count | Quantity::Margin => &self.wide_counts,
            Quantity::Real => &self.rare_reals,
        }
    }
}

fn distinct(numbers: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut kept: Vec<f64> = Vec::new();
    for number in numbers {
        if !kept.iter().any(|known| known.to_bits() == number.to_bits()) {
            kept.push(number);
        }
    }
    kept
}

pub(super) fn literal(syntax: &Syntax) -> Option<f64> {
    match empty_scope(&Builder::new()).item(syntax) {
        Ok(Item::Datum(datum)) => datum.as_real(),
        _ => None,
    }
}

fn mentioned(syntax: &Syntax) -> Vec<f64> {
    match literal(syntax) {
        Some(number) => vec![number],
        None => syntax.children().into_iter().flat_map(mentioned).collect(),
    }
}
