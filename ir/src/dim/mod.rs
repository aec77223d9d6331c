//! Sizes, strides and offsets as canonical polynomials over named sizes.
//!
//! Invariant: a [`Dim`] is always in canonical form, so `==` is cheap and means "equal for every
//! value of the symbols". `!=` proves nothing: ask [`Dim::equals`], which can answer "unknown".

mod base;
mod bindings;
mod check;
mod display;
mod divide;
mod memo;
mod plain;
mod poly;
mod prove;

use std::ops::{Add, Mul, Neg, Sub};

pub use bindings::{Bindings, DimError};
pub use check::{DimCheck, Relation};
pub use display::{Dims, RESERVED_WORDS, write_name};
use memo::{Question, recall};
use poly::{Atom, Poly, Term};
pub use prove::Answer;

/// A named size with a range. Two symbols are the same only if name and range are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol {
    name: &'static str,
    min: i64,
    max: i64,
}

impl Symbol {
    /// The upper end of a symbol's range unless it is given another.
    pub const LARGEST: i64 = 1 << 48;

    /// A size from 0 to [`Symbol::LARGEST`].
    pub fn new(name: &str) -> Symbol {
        Symbol::ranged(name, 0, Symbol::LARGEST)
    }

    /// A size from `min` to `max`, both included.
    pub fn ranged(name: &str, min: i64, max: i64) -> Symbol {
        Symbol { name: base::intern_name(name), min, max: max.max(min) }
    }

    /// The name.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The least value.
    pub fn least(self) -> i64 {
        self.min
    }

    /// The greatest value.
    pub fn greatest(self) -> i64 {
        self.max
    }

    /// Fails unless `value` is in the range.
    #[inline]
    pub fn admit(self, value: i64) -> Result<(), DimError> {
        if (self.min..=self.max).contains(&value) {
            Ok(())
        } else {
            Err(DimError::OutOfRange { symbol: self, value })
        }
    }
}

/// An integer that may depend on named sizes.
///
/// Arithmetic never panics. A result that overflows, divides by zero or grows past a limit on
/// complexity is [invalid](Dim::is_valid), and no graph accepts it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Repr);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Const(i64),
    Poly(Poly),
    Invalid,
}

impl Dim {
    /// The constant 0.
    pub const ZERO: Dim = Dim(Repr::Const(0));
    /// The constant 1.
    pub const ONE: Dim = Dim(Repr::Const(1));
    const INVALID: Dim = Dim(Repr::Invalid);

    /// The symbol `name`, with the default range.
    pub fn named(name: &str) -> Dim {
        Symbol::new(name).into()
    }

    /// The value, if it depends on no symbol.
    pub fn as_const(self) -> Option<i64> {
        match self.0 {
            Repr::Const(value) => Some(value),
            _ => None,
        }
    }

    /// The symbol, if this is nothing but one.
    pub fn as_symbol(self) -> Option<Symbol> {
        match self.as_atom()? {
            Atom::Symbol(symbol) => Some(symbol),
            _ => None,
        }
    }

    /// False after an overflow, a division by zero, or growth past the limit on complexity.
    pub fn is_valid(self) -> bool {
        self != Dim::INVALID
    }

    /// The symbols that this depends on, in order of name.
    pub fn symbols(self) -> &'static [Symbol] {
        match self.0 {
            Repr::Poly(poly) => poly.symbols(),
            _ => &[],
        }
    }

    /// The size of the expression: 0 for a constant. Of two equal dims, keep the simpler.
    pub fn complexity(self) -> usize {
        match self.0 {
            Repr::Poly(poly) => poly.complexity(),
            _ => 0,
        }
    }

    /// The product of `dims`: the number of elements of a shape.
    pub fn product(dims: &[Dim]) -> Dim {
        dims.iter().fold(Dim::ONE, |product, &dim| product * dim)
    }

    /// The smaller of two sizes. (`Ord::min` orders expressions, not values.)
    pub fn minimum(self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Atom::Min, |lesser, _| lesser)
    }

    /// The larger of two sizes. (`Ord::max` orders expressions, not values.)
    pub fn maximum(self, other: impl Into<Dim>) -> Dim {
        self.extreme(other.into(), Atom::Max, |_, greater| greater)
    }

    fn extreme(self, other: Dim, atom: fn(Dim, Dim) -> Atom, pick: fn(Dim, Dim) -> Dim) -> Dim {
        if !self.is_valid() || !other.is_valid() {
            Dim::INVALID
        } else if self.at_most(other).is_yes() {
            pick(self, other)
        } else if other.at_most(self).is_yes() {
            pick(other, self)
        } else {
            Dim::from_atom(atom(Ord::max(self, other), Ord::min(self, other)))
        }
    }

    /// Replaces each symbol for which `value_of` has a value, and simplifies.
    pub fn substitute(self, value_of: &dyn Fn(Symbol) -> Option<Dim>) -> Dim {
        if self.symbols().iter().all(|&symbol| value_of(symbol).is_none()) {
            return self;
        }
        self.map_atoms(|atom| match atom {
            Atom::Symbol(symbol) => value_of(symbol).unwrap_or(symbol.into()),
            Atom::FloorDiv(a, b) => a.substitute(value_of).floor_div(b.substitute(value_of)),
            Atom::Min(a, b) => a.substitute(value_of).minimum(b.substitute(value_of)),
            Atom::Max(a, b) => a.substitute(value_of).maximum(b.substitute(value_of)),
        })
    }

    fn map_atoms(self, replace: impl Fn(Atom) -> Dim) -> Dim {
        let product = |term: &Term| term.atoms.iter().fold(Dim::from(term.factor), |p, &a| p * replace(a));
        self.terms().iter().fold(Dim::ZERO, |sum, term| sum + product(term))
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Dim {
        Dim(Repr::Const(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Dim {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Dim {
        i64::try_from(value).map_or(Dim::INVALID, Dim::from)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Dim {
        Dim::named(name)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Dim {
        *dim
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Dim {
        Dim::from_atom(Atom::Symbol(symbol))
    }
}

impl<T: Into<Dim>> Add<T> for Dim {
    type Output = Dim;
    fn add(self, other: T) -> Dim {
        let other = other.into();
        match (self.0, other.0) {
            (Repr::Const(a), Repr::Const(b)) => a.checked_add(b).map_or(Dim::INVALID, Dim::from),
            (Repr::Invalid, _) | (_, Repr::Invalid) => Dim::INVALID,
            (Repr::Const(0), _) => other,
            (_, Repr::Const(0)) => self,
            _ => {
                let sum = || Some(Dim::from_terms([&self.terms()[..], &other.terms()[..]].concat()));
                recall(Question::Sum, self, other, sum).unwrap_or(Dim::INVALID)
            }
        }
    }
}

impl<T: Into<Dim>> Mul<T> for Dim {
    type Output = Dim;
    fn mul(self, other: T) -> Dim {
        let other = other.into();
        match (self.0, other.0) {
            (Repr::Const(a), Repr::Const(b)) => a.checked_mul(b).map_or(Dim::INVALID, Dim::from),
            (Repr::Invalid, _) | (_, Repr::Invalid) => Dim::INVALID,
            (Repr::Const(0), _) | (_, Repr::Const(0)) => Dim::ZERO,
            (Repr::Const(1), _) => other,
            (_, Repr::Const(1)) => self,
            _ => {
                let product = || poly::multiply(&self.terms(), &other.terms()).map(Dim::from_terms);
                recall(Question::Product, self, other, product).unwrap_or(Dim::INVALID)
            }
        }
    }
}

impl Neg for Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl<T: Into<Dim>> Sub<T> for Dim {
    type Output = Dim;
    fn sub(self, other: T) -> Dim {
        let other = other.into();
        if self == other && self.is_valid() { Dim::ZERO } else { self + -other }
    }
}

/// A shape that mixes numbers, names and dims: `dims!["batch", 384]`.
#[macro_export]
macro_rules! dims {
    ($($dim:expr),* $(,)?) => { [$($crate::Dim::from($dim)),*] };
}

#[cfg(test)]
mod tests;
