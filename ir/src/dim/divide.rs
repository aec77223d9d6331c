//! Division of dims.

use super::Dim;
use super::memo::{Question, recall};
use super::poly::{Atom, Term, gcd};

impl Dim {
    /// The quotient, if `self` is a multiple of `divisor` for every value of the symbols.
    pub fn exact_div(self, divisor: impl Into<Dim>) -> Option<Dim> {
        let divisor = divisor.into();
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return (a.checked_rem(b)? == 0).then(|| (a / b).into());
        }
        recall(Question::Quotient, self, divisor, || self.long_division(divisor))
    }

    /// The terms are in a monomial order, so the leading one falls each round.
    fn long_division(self, divisor: Dim) -> Option<Dim> {
        let leading = divisor.terms().first()?.clone();
        let (mut quotient, mut rest) = (Dim::ZERO, self);
        while rest != Dim::ZERO {
            let part = Dim::from_terms(vec![divide_term(rest.terms().first()?, &leading)?]);
            (quotient, rest) = (quotient + part, rest - part * divisor);
        }
        Some(quotient)
    }

    /// Some `(q, r)` with `self = q * divisor + r`, where `q` takes all that visibly divides.
    /// For constants this is Euclidean division; otherwise `r` may lie outside `0..divisor`.
    pub fn split_multiple(self, divisor: Dim) -> (Dim, Dim) {
        if let Some(quotient) = self.exact_div(divisor) {
            return (quotient, Dim::ZERO);
        }
        let quotient = match (&*divisor.terms(), divisor.as_const()) {
            ([unit], constant) => {
                let part = |term: &Term| match constant {
                    Some(constant) if term.atoms.is_empty() => {
                        Some(Term::constant(term.factor.checked_div_euclid(constant)?))
                    }
                    _ => divide_term(term, unit),
                };
                Dim::from_terms(self.terms().iter().filter_map(part).collect())
            }
            _ => Dim::ZERO,
        };
        (quotient, self - quotient * divisor)
    }

    /// The quotient, rounded toward minus infinity.
    pub fn floor_div(self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        if !self.is_valid() || !divisor.is_valid() || divisor == Dim::ZERO {
            return Dim::INVALID;
        }
        if divisor.as_const().is_some_and(i64::is_negative) {
            return (-self).floor_div(-divisor);
        }
        let (whole, rest) = self.split_multiple(divisor);
        if rest == Dim::ZERO || (rest.at_least(0).is_yes() && (rest + 1).at_most(divisor).is_yes()) {
            return whole;
        }
        whole + rest.irreducible_floor_div(divisor)
    }

    fn irreducible_floor_div(self, divisor: Dim) -> Dim {
        if let Some(constant) = divisor.as_const() {
            // ⌊(⌊x / a⌋ + r) / b⌋ = ⌊(x + a·r) / (a·b)⌋ keeps a stack of strided convolutions flat.
            for term in self.terms().iter().filter(|term| term.factor == 1) {
                if let [inner @ Atom::FloorDiv(x, a)] = term.atoms[..]
                    && a.as_const().is_some()
                {
                    return (x + a * (self - Dim::from_atom(inner))).floor_div(a * constant);
                }
            }
            // The constant is positive, so no divisor of it is too large for an `i64`.
            let common = self
                .terms()
                .iter()
                .fold(constant as u64, |common, term| gcd(common, term.factor.unsigned_abs()))
                as i64;
            if let Some(reduced) = self.exact_div(common).filter(|_| common > 1) {
                return reduced.floor_div(constant / common);
            }
        }
        if self.is_valid() { Dim::from_atom(Atom::FloorDiv(self, divisor)) } else { self }
    }

    /// The quotient by a positive divisor, rounded toward infinity.
    pub fn ceil_div(self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        (self + divisor - 1).floor_div(divisor)
    }

    /// A step of its symbols that always changes the value by the same amount. There is one if it is a sum of
    /// multiples of symbols, and of quotients of such sums by constants.
    pub(crate) fn period(self) -> Option<i64> {
        self.terms().iter().try_fold(1, |common: i64, term| {
            let own = match term.atoms[..] {
                [] | [Atom::Symbol(_)] => 1,
                [Atom::FloorDiv(dividend, divisor)] => dividend.period()?.checked_mul(divisor.as_const()?)?,
                _ => return None,
            };
            common.checked_mul(own / gcd(common as u64, own as u64) as i64)
        })
    }

    /// The remainder of [`Dim::floor_div`], which has the divisor's sign.
    pub fn modulo(self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.floor_div(divisor) * divisor
    }
}

fn divide_term(term: &Term, divisor: &Term) -> Option<Term> {
    let mut atoms = term.atoms.to_vec();
    for atom in divisor.atoms.iter() {
        atoms.remove(atoms.iter().position(|candidate| candidate == atom)?);
    }
    (term.factor.checked_rem(divisor.factor)? == 0)
        .then(|| Term { atoms: atoms.into(), factor: term.factor / divisor.factor })
}
