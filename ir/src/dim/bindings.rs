//! Gives symbols values, and evaluates dims under them without allocating.

use std::fmt;

use super::poly::Atom;
use super::{Dim, Repr, Symbol};

/// Why a dim has no value, or has one that the program does not allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DimError {
    #[error("the size `{}` has no value\nhelp: use it as the size of an input's axis, or fix it", .0.name())]
    Unbound(Symbol),
    #[error("the size `{0}` overflows 64 bits\nhelp: use smaller inputs")]
    Overflow(Dim),
    #[error("`{}` is {value}, outside its limits of {} to {}", symbol.name(), symbol.least(), symbol.greatest())]
    OutOfRange { symbol: Symbol, value: i64 },
    #[error("node `{node}` needs {needs}, but {given}")]
    CheckFailed { node: String, needs: String, given: String },
}

/// Values for symbols, by name. A value is held only to the range of the symbol that it was bound with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bindings(Vec<(Symbol, i64)>);

impl Bindings {
    /// No symbol has a value.
    pub fn new() -> Bindings {
        Bindings::default()
    }

    /// Gives `symbol` a value in its range, replacing any that it had.
    pub fn bind(&mut self, symbol: Symbol, value: i64) -> Result<(), DimError> {
        symbol.admit(value)?;
        match self.0.iter_mut().find(|(bound, _)| same_name(*bound, symbol)) {
            Some(entry) => *entry = (symbol, value),
            None => self.0.push((symbol, value)),
        }
        Ok(())
    }

    /// The value of `symbol`.
    pub fn get(&self, symbol: Symbol) -> Option<i64> {
        self.0.iter().find(|(bound, _)| same_name(*bound, symbol)).map(|&(_, value)| value)
    }

    /// Forgets every value and keeps the capacity.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The symbols and their values, in the order in which they were bound.
    pub fn iter(&self) -> impl Iterator<Item = (Symbol, i64)> + '_ {
        self.0.iter().copied()
    }

    /// The value of `dim`. Dividing by a size of 0 gives 0, as for an empty tensor's `-1` in a reshape.
    pub fn eval(&self, dim: Dim) -> Result<i64, DimError> {
        match dim.0 {
            Repr::Const(value) => Ok(value),
            Repr::Invalid => Err(DimError::Overflow(dim)),
            Repr::Poly(poly) => poly.terms().try_fold(0i64, |sum, (atoms, factor)| {
                let product = atoms.iter().try_fold(factor, |product, &atom| {
                    product.checked_mul(self.eval_atom(atom)?).ok_or(DimError::Overflow(dim))
                })?;
                sum.checked_add(product).ok_or(DimError::Overflow(dim))
            }),
        }
    }

    /// The value of a dim that counts something. A negative count is an empty one.
    pub fn eval_size(&self, dim: Dim) -> Result<usize, DimError> {
        usize::try_from(self.eval(dim)?.max(0)).map_err(|_| DimError::Overflow(dim))
    }

    /// The sizes of a shape.
    pub fn eval_shape(&self, shape: &[Dim]) -> Result<Vec<usize>, DimError> {
        shape.iter().map(|&dim| self.eval_size(dim)).collect()
    }

    fn eval_atom(&self, atom: Atom) -> Result<i64, DimError> {
        Ok(match atom {
            Atom::Symbol(symbol) => self.get(symbol).ok_or(DimError::Unbound(symbol))?,
            Atom::Min(a, b) => self.eval(a)?.min(self.eval(b)?),
            Atom::Max(a, b) => self.eval(a)?.max(self.eval(b)?),
            Atom::FloorDiv(a, b) => match (self.eval(a)?, self.eval(b)?) {
                (_, 0) => 0,
                (top, bottom) => {
                    let toward_zero = top.checked_div(bottom).ok_or(DimError::Overflow(a))?;
                    toward_zero - i64::from(top % bottom != 0 && (top < 0) != (bottom < 0))
                }
            },
        })
    }
}

/// Names are interned, so their addresses tell them apart.
fn same_name(a: Symbol, b: Symbol) -> bool {
    std::ptr::eq(a.name(), b.name())
}

impl fmt::Display for Bindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (symbol, value)) in self.iter().enumerate() {
            write!(f, "{}{} = {value}", if position == 0 { "" } else { ", " }, Dim::from(symbol))?;
        }
        Ok(())
    }
}
