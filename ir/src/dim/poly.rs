//! The canonical form of a dim, and the table that holds each one once.
//!
//! Interned polynomials are never freed, which makes a dim `Copy`. Only compiling creates them.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{Dim, Repr, Symbol};
use crate::fork::Lock;

/// Bounds the time and the stack that any operation on a dim takes.
const MAX_COMPLEXITY: usize = 1024;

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
    pub atoms: Vec<Atom>,
    pub factor: i64,
}

struct Entry {
    terms: Vec<Term>,
    /// Of the terms, not of the address, so that hash tables behave the same in every process.
    hash: u64,
    symbols: Vec<Symbol>,
    complexity: usize,
    range: (i128, i128),
}

#[derive(Clone, Copy)]
pub(super) struct Poly(&'static Entry);

impl Poly {
    pub fn symbols(self) -> &'static [Symbol] {
        &self.0.symbols
    }

    pub fn complexity(self) -> usize {
        self.0.complexity
    }

    pub fn range(self) -> (i128, i128) {
        self.0.range
    }
}

impl Dim {
    pub(super) fn terms(self) -> Cow<'static, [Term]> {
        match self.0 {
            Repr::Poly(poly) => Cow::Borrowed(&poly.0.terms),
            Repr::Const(0) | Repr::Invalid => Cow::Borrowed(&[]),
            Repr::Const(factor) => Cow::Owned(vec![Term { atoms: Vec::new(), factor }]),
        }
    }

    pub(super) fn as_atom(self) -> Option<Atom> {
        match &*self.terms() {
            [Term { atoms, factor: 1 }] if atoms.len() == 1 => Some(atoms[0]),
            _ => None,
        }
    }

    pub(super) fn from_atom(atom: Atom) -> Dim {
        Dim::from_terms(vec![Term { atoms: vec![atom], factor: 1 }])
    }

    pub(super) fn from_terms(mut terms: Vec<Term>) -> Dim {
        terms.sort_by(|a, b| b.atoms.len().cmp(&a.atoms.len()).then_with(|| a.atoms.cmp(&b.atoms)));
        let mut merged: Vec<Term> = Vec::with_capacity(terms.len());
        for term in terms {
            match merged.last_mut() {
                Some(last) if last.atoms == term.atoms => match last.factor.checked_add(term.factor) {
                    Some(sum) => last.factor = sum,
                    None => return Dim::INVALID,
                },
                _ => merged.push(term),
            }
        }
        merged.retain(|term| term.factor != 0);
        match &merged[..] {
            [] => Dim::ZERO,
            [only] if only.atoms.is_empty() => only.factor.into(),
            _ => intern(merged),
        }
    }
}

pub(super) fn multiply(left: &[Term], right: &[Term]) -> Option<Vec<Term>> {
    if left.len() * right.len() > MAX_COMPLEXITY {
        return None;
    }
    let product = |a: &Term, b: &Term| {
        let mut atoms = [&a.atoms[..], &b.atoms[..]].concat();
        atoms.sort();
        Some(Term { atoms, factor: a.factor.checked_mul(b.factor)? })
    };
    left.iter().flat_map(|a| right.iter().map(move |b| product(a, b))).collect()
}

fn intern(terms: Vec<Term>) -> Dim {
    static TABLE: Lock<FxHashMap<&'static [Term], Poly>> = Lock::new(FxHashMap::with_hasher(FxBuildHasher));
    let mut table = TABLE.lock();
    if let Some(&poly) = table.get(&terms[..]) {
        return Dim(Repr::Poly(poly));
    }
    let (mut symbols, mut complexity) = (Vec::new(), terms.len());
    for atom in terms.iter().flat_map(|term| &term.atoms) {
        complexity += 1;
        match *atom {
            Atom::Symbol(symbol) => symbols.push(symbol),
            Atom::FloorDiv(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                symbols.extend([a.symbols(), b.symbols()].concat());
                complexity += a.complexity() + b.complexity();
            }
        }
    }
    if complexity > MAX_COMPLEXITY {
        return Dim::INVALID;
    }
    symbols.sort();
    symbols.dedup();
    let (hash, range) = (FxBuildHasher.hash_one(&terms), super::prove::range_of(&terms));
    let entry: &'static Entry = Box::leak(Box::new(Entry { terms, hash, symbols, complexity, range }));
    table.insert(&entry.terms, Poly(entry));
    Dim(Repr::Poly(Poly(entry)))
}

pub(super) fn intern_name(name: &str) -> &'static str {
    static NAMES: Lock<FxHashSet<&'static str>> = Lock::new(FxHashSet::with_hasher(FxBuildHasher));
    let mut names = NAMES.lock();
    names.get(name).copied().unwrap_or_else(|| {
        let name: &'static str = String::from(name).leak();
        names.insert(name);
        name
    })
}

impl PartialEq for Poly {
    fn eq(&self, other: &Poly) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Poly {}

impl Hash for Poly {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl Ord for Poly {
    fn cmp(&self, other: &Poly) -> Ordering {
        if self == other { Ordering::Equal } else { self.0.terms.cmp(&other.0.terms) }
    }
}

impl PartialOrd for Poly {
    fn partial_cmp(&self, other: &Poly) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
