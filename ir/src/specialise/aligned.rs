//! Writes each named size in terms of the multiple that the graph's checks hold it near.
//!
//! A network that halves an image and doubles it again meets the sizes `h / 2` and `2 * (h / 4)`. Each run checks
//! that they are equal, but no proof can use that, so a kernel that meets both would divide its indices.
//! With `8 * (h / 8)` in the place of `h`, they are one expression.
//!
//! Invariant: a replacement equals its symbol in every run that passes the checks, which are all kept.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Inputs;
use crate::{Dim, DimCheck, Graph, Relation, Symbol};

/// Every remainder of a period is tried.
const LONGEST_PERIOD: i64 = 1 << 10;

impl Graph {
    /// The graph in which sizes that its checks make equal are spelled alike, if that changes anything.
    pub fn with_aligned_sizes(&self) -> Option<Graph> {
        // The strides of an input are in its declared sizes, and a state keeps its declared type.
        if !self.updates.is_empty() || self.signature().any(|input| input.strides.is_some()) {
            return None;
        }
        let symbols = self.signature().flat_map(|input| &input.ty.shape).filter_map(|size| size.as_symbol());
        let replacements: FxHashMap<Symbol, Dim> =
            symbols.filter_map(|symbol| Some((symbol, aligned(symbol, &self.checks)?))).collect();
        if replacements.is_empty() {
            return None;
        }
        let mut graph = self.substituted(&|symbol| replacements.get(&symbol).copied(), Inputs::Kept).ok()?;
        let mut seen = FxHashSet::default();
        let checks = self.checks.iter().chain(graph.checks.iter().filter(|check| !check.is_guess));
        graph.checks = checks.filter(|&check| seen.insert(check)).cloned().collect();
        Some(graph)
    }
}

/// `symbol` as a multiple and a short remainder, if the checks on it alone allow no other values.
fn aligned(symbol: Symbol, checks: &[DimCheck]) -> Option<Dim> {
    let value_at = |size: Dim, value: i64| size.substitute(&|_| Some(value.into()));
    let mut period = 1;
    let mut differences = Vec::new();
    for check in checks.iter().filter(|check| check.relation == Relation::Equal) {
        let difference = check.left - check.right;
        let Some(own) = difference.period().filter(|_| difference.symbols() == [symbol]) else { continue };
        let common = (1..=LONGEST_PERIOD / period).map(|count| count * period).find(|step| step % own == 0);
        if let Some(common) = common.filter(|_| value_at(difference, 0) == value_at(difference, own)) {
            period = common;
            differences.push(difference);
        }
    }
    let passes = |value: i64| differences.iter().all(|&difference| value_at(difference, value) == Dim::ZERO);
    let passing: Vec<bool> = (0..period).map(passes).collect();
    let is_allowed = |value: i64| passing[value.rem_euclid(period) as usize];
    let step =
        (1..=period).find(|step| (0..period).all(|value| is_allowed(value) == is_allowed(value + step)))?;

    // The allowed remainders must be one run, which may start before a multiple.
    let first = (1 - step..=0).find(|&value| is_allowed(value) && !is_allowed(value - 1))?;
    let count = (0..step).filter(|&value| is_allowed(value)).count() as i64;
    if !(first..first + count).all(is_allowed) {
        return None;
    }
    let from_first = Dim::from(symbol) - first;
    let remainder = if count == 1 { Dim::ZERO } else { from_first.modulo(step).minimum(count - 1) };
    Some(from_first.floor_div(step) * step + first + remainder)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Bindings;

    #[test]
    fn a_replacement_equals_its_symbol_wherever_the_checks_pass() {
        let symbol = Symbol::new("h");
        let h = Dim::from(symbol);
        let cases = [
            (vec![(h, h.floor_div(2) * 2), (h.floor_div(2), h.floor_div(4) * 2)], true),
            (vec![(h.ceil_div(4), h.ceil_div(8) * 2), (h.ceil_div(8), h.ceil_div(16) * 2)], true),
            (vec![(h, (h - 1).floor_div(6) * 6 + 1)], true),
            (vec![(h.floor_div(2), h.floor_div(3))], false),
            (vec![(h.floor_div(2), h.floor_div(2) + 1)], false),
        ];
        for (pairs, is_replaced) in cases {
            let check = |&(left, right): &(Dim, Dim)| DimCheck::new(left, Relation::Equal, right, "".into());
            let checks: Vec<DimCheck> = pairs.iter().map(check).collect();
            let replacement = aligned(symbol, &checks);
            assert_eq!(replacement.is_some(), is_replaced, "{pairs:?}");
            let Some(replacement) = replacement else { continue };
            for (left, right) in pairs {
                let [left, right] = [left, right].map(|side| side.substitute(&|_| Some(replacement)));
                assert_eq!(left, right);
            }
            for value in 0..100 {
                let mut sizes = Bindings::new();
                sizes.bind(symbol, value).unwrap();
                if checks.iter().all(|check| check.test(&sizes).is_ok()) {
                    assert_eq!(sizes.eval(replacement), Ok(value));
                }
            }
        }
    }
}
