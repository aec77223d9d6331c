//! The tables that hold each name, and each base of a dim, once and for good.

use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Symbol;
use super::poly::{Atom, MAX_COMPLEXITY, Term};
use super::prove::range_of;
use crate::distinct;
use crate::fork::Lock;

/// An interned sum of terms.
#[derive(Clone, Copy)]
pub(super) struct Base(&'static Entry);

struct Entry {
    terms: Box<[Term]>,
    /// Of the terms, not of the address, so that hash tables behave the same in every process.
    hash: u64,
    symbols: &'static [Symbol],
    complexity: usize,
    range: (i128, i128),
}

/// The bases with one product share its atoms, and those with the same symbols share the list.
struct Tables {
    bases: FxHashMap<&'static [Term], Base>,
    products: FxHashSet<&'static [Atom]>,
    symbol_lists: FxHashSet<&'static [Symbol]>,
}

static TABLES: Lock<Tables> = Lock::new(Tables {
    bases: FxHashMap::with_hasher(FxBuildHasher),
    products: FxHashSet::with_hasher(FxBuildHasher),
    symbol_lists: FxHashSet::with_hasher(FxBuildHasher),
});

impl Base {
    /// The base with these canonical terms, unless it is too complex.
    pub fn intern(terms: &[Term]) -> Option<Base> {
        let tables = &mut *TABLES.lock();
        if let Some(&base) = tables.bases.get(terms) {
            return Some(base);
        }
        let mut symbols = Vec::new();
        let mut complexity = terms.len();
        for atom in terms.iter().flat_map(|term| term.atoms.iter()) {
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
            return None;
        }
        let symbols = distinct(symbols);
        let share =
            |term: &Term| Term { atoms: intern_slice(&mut tables.products, &term.atoms).into(), ..*term };
        let base = Base(Box::leak(Box::new(Entry {
            terms: terms.iter().map(share).collect(),
            hash: FxBuildHasher.hash_one(terms),
            symbols: intern_slice(&mut tables.symbol_lists, &symbols),
            complexity,
            range: range_of(terms),
        })));
        tables.bases.insert(base.terms(), base);
        Some(base)
    }

    pub fn terms(self) -> &'static [Term] {
        &self.0.terms
    }

    pub fn symbols(self) -> &'static [Symbol] {
        self.0.symbols
    }

    pub fn complexity(self) -> usize {
        self.0.complexity
    }

    pub fn range(self) -> (i128, i128) {
        self.0.range
    }

    /// How many bases mention the name.
    #[cfg(test)]
    pub fn count_with(name: &str) -> usize {
        let mentions = |base: &&Base| base.symbols().iter().any(|symbol| symbol.name() == name);
        TABLES.lock().bases.values().filter(mentions).count()
    }
}

fn intern_slice<T: Copy + Eq + Hash>(table: &mut FxHashSet<&'static [T]>, items: &[T]) -> &'static [T] {
    table.get(items).copied().unwrap_or_else(|| {
        let items: &'static [T] = items.to_vec().leak();
        table.insert(items);
        items
    })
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

impl PartialEq for Base {
    fn eq(&self, other: &Base) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Base {}

impl Hash for Base {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}
