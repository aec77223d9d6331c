//! Proofs about sums of products of symbols, which most dims are.
//!
//! Invariant: nothing here interns a dim. The steps of a proof would otherwise be kept for good.

use super::poly::{Atom, Term, canonical, multiply};
use super::prove::range_of;
use super::{Dim, Repr, Symbol};

impl Dim {
    /// Whether it is valid, and has no quotient, minimum or maximum.
    pub(super) fn is_plain(self) -> bool {
        match self.0 {
            Repr::Poly(poly) => {
                poly.terms().flat_map(|(atoms, _)| atoms).all(|atom| matches!(atom, Atom::Symbol(_)))
            }
            _ => self.is_valid(),
        }
    }
}

/// The terms of `left - right - margin`, unless a factor overflows.
pub(super) fn difference(left: Dim, right: Dim, margin: i64) -> Option<Vec<Term>> {
    let mut terms = left.terms().into_owned();
    for term in right.terms().iter() {
        terms.push(Term { atoms: term.atoms.clone(), factor: term.factor.checked_neg()? });
    }
    terms.push(Term::constant(-margin));
    canonical(terms)
}

/// The terms of `dim`, where each symbol that `is_positive` starts at 1.
pub(super) fn narrowed(dim: Dim, is_positive: impl Fn(Symbol) -> bool) -> Vec<Term> {
    let narrow = |&atom: &Atom| match atom {
        Atom::Symbol(symbol) if is_positive(symbol) => Atom::Symbol(Symbol { min: 1, ..symbol }),
        other => other,
    };
    let narrow_all = |term: &Term| Term { atoms: term.atoms.iter().map(narrow).collect(), ..*term };
    dim.terms().iter().map(narrow_all).collect()
}

/// Whether it can be proved that the sum of `terms` is never negative.
pub(super) fn is_nonnegative(terms: &[Term]) -> bool {
    let (low, high) = range_of(terms);
    low >= 0 || (high >= 0 && counted_from_least(terms).is_some_and(|terms| range_of(&terms).0 >= 0))
}

/// The same sum over symbols that start at 0. That shows, for one, that n·m - n >= 0 when m >= 1.
fn counted_from_least(terms: &[Term]) -> Option<Vec<Term>> {
    let mut sum = Vec::new();
    for term in terms {
        let mut product = vec![Term::constant(term.factor)];
        for &atom in term.atoms.iter() {
            product = canonical(multiply(&product, &from_least(atom))?)?;
        }
        sum.append(&mut product);
    }
    canonical(sum)
}

fn from_least(atom: Atom) -> Vec<Term> {
    match atom {
        Atom::Symbol(symbol @ Symbol { min: min @ 1.., max, .. }) => {
            vec![Term::of(Atom::Symbol(Symbol { min: 0, max: max - min, ..symbol })), Term::constant(min)]
        }
        other => vec![Term::of(other)],
    }
}
