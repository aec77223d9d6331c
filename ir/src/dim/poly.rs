//! The canonical form of a dim: `scale · base + offset`, where the base is an interned sum of terms.
//!
//! Bases are never freed, which makes a dim `Copy`. They are few, since the sizes, strides and bounds
//! of a model are nearly all multiples of the same products, whatever its constants are.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::base::Base;
use super::prove::scaled_range;
use super::{Dim, Repr, Symbol};
use crate::Arrange;

/// Bounds the time and the stack that any operation on a dim takes.
pub(super) const MAX_COMPLEXITY: usize = 1024;

/// A factor that arithmetic cannot look into.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Atom {
    Symbol(Symbol),
    FloorDiv(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
}

/// `factor` times the product of `atoms`, which are sorted and repeat for powers.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term {
    pub atoms: Cow<'static, [Atom]>,
    pub factor: i64,
}

impl Term {
    pub fn constant(factor: i64) -> Term {
        Term { atoms: Cow::Borrowed(&[]), factor }
    }

    pub fn of(atom: Atom) -> Term {
        Term { atoms: vec![atom].into(), factor: 1 }
    }
}

/// A dim that is not a constant. The numbers are narrow so that a dim takes two words.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C, packed(2))]
pub(super) struct Poly {
    offset: i16,
    scale: i32,
    base: Base,
}

impl Poly {
    /// Takes out the constant term and then the common factor, each if it fits. `terms` are canonical.
    fn new(mut terms: Vec<Term>) -> Option<Poly> {
        let constant = terms.last().filter(|term| term.atoms.is_empty());
        let offset = constant.and_then(|term| i16::try_from(term.factor).ok()).unwrap_or(0);
        if offset != 0 {
            terms.pop();
        }
        let common = terms.iter().fold(0, |common, term| gcd(common, term.factor.unsigned_abs()));
        // Negating the least factor would overflow.
        let is_negated = terms[0].factor < 0 && terms.iter().all(|term| term.factor != i64::MIN);
        let scale = i32::try_from(common).unwrap_or(1) * if is_negated { -1 } else { 1 };
        terms.iter_mut().for_each(|term| term.factor /= i64::from(scale));
        Some(Poly { offset, scale, base: Base::intern(&terms)? })
    }

    /// The atoms and the factor of each term, in order.
    #[inline]
    pub fn terms(self) -> impl Iterator<Item = (&'static [Atom], i64)> {
        let Poly { offset, scale, base } = self;
        let scaled = base.terms().iter().map(move |term| (&*term.atoms, term.factor * i64::from(scale)));
        scaled.chain((offset != 0).then_some((&[][..], offset.into())))
    }

    pub fn symbols(self) -> &'static [Symbol] {
        self.base.symbols()
    }

    pub fn complexity(self) -> usize {
        self.base.complexity() + usize::from(self.offset != 0)
    }

    pub fn range(self) -> (i128, i128) {
        scaled_range(self.base.range(), self.scale.into(), self.offset.into())
    }
}

pub(super) fn gcd(a: u64, b: u64) -> u64 {
    if a == 0 { b } else { gcd(b % a, a) }
}

impl Dim {
    pub(super) fn terms(self) -> Cow<'static, [Term]> {
        match self.0 {
            Repr::Poly(Poly { offset: 0, scale: 1, base }) => Cow::Borrowed(base.terms()),
            Repr::Poly(poly) => {
                poly.terms().map(|(atoms, factor)| Term { atoms: atoms.into(), factor }).collect()
            }
            Repr::Const(0) | Repr::Invalid => Cow::Borrowed(&[]),
            Repr::Const(factor) => Cow::Owned(vec![Term::constant(factor)]),
        }
    }

    pub(super) fn as_atom(self) -> Option<Atom> {
        let Repr::Poly(Poly { offset: 0, scale: 1, base }) = self.0 else { return None };
        match base.terms() {
            [Term { atoms, factor: 1 }] if atoms.len() == 1 => Some(atoms[0]),
            _ => None,
        }
    }

    pub(super) fn from_atom(atom: Atom) -> Dim {
        Dim::from_terms(vec![Term::of(atom)])
    }

    pub(super) fn from_terms(terms: Vec<Term>) -> Dim {
        let Some(terms) = canonical(terms) else { return Dim::INVALID };
        match &terms[..] {
            [] => Dim::ZERO,
            [only] if only.atoms.is_empty() => only.factor.into(),
            _ => Poly::new(terms).map_or(Dim::INVALID, |poly| Dim(Repr::Poly(poly))),
        }
    }
}

/// The same sum, in order and with like terms merged, unless a factor overflows.
pub(super) fn canonical(mut terms: Vec<Term>) -> Option<Vec<Term>> {
    terms.arrange_by(|a, b| b.atoms.len().cmp(&a.atoms.len()).then_with(|| a.atoms.cmp(&b.atoms)));
    let mut merged: Vec<Term> = Vec::with_capacity(terms.len());
    for term in terms {
        match merged.last_mut() {
            Some(last) if last.atoms == term.atoms => last.factor = last.factor.checked_add(term.factor)?,
            _ => merged.push(term),
        }
    }
    merged.retain(|term| term.factor != 0);
    Some(merged)
}

pub(super) fn multiply(left: &[Term], right: &[Term]) -> Option<Vec<Term>> {
    if left.len() * right.len() > MAX_COMPLEXITY {
        return None;
    }
    let product = |a: &Term, b: &Term| {
        let mut atoms = [&a.atoms[..], &b.atoms[..]].concat();
        atoms.arrange();
        Some(Term { atoms: atoms.into(), factor: a.factor.checked_mul(b.factor)? })
    };
    left.iter().flat_map(|a| right.iter().map(move |b| product(a, b))).collect()
}

impl Ord for Poly {
    fn cmp(&self, other: &Poly) -> Ordering {
        if self == other { Ordering::Equal } else { self.terms().cmp(other.terms()) }
    }
}

impl PartialOrd for Poly {
    fn partial_cmp(&self, other: &Poly) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
