//! Answers questions about dims from the ranges of their symbols.
//!
//! Invariant: "yes" and "no" hold for every value in range. "Unknown" is always allowed.

use super::memo::{Question, recall};
use super::poly::{Atom, Term, gcd};
use super::{Dim, Repr, Symbol, plain};

/// What is known about a statement over all values of the symbols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Answer {
    Yes,
    No,
    Unknown,
}

impl Answer {
    /// Whether the statement is proved.
    pub fn is_yes(self) -> bool {
        self == Answer::Yes
    }
}

/// How many atoms one proof may take apart. Each can double the work.
const PROOF_DEPTH: u32 = 4;
/// Range ends at or past this stand for infinity.
const UNBOUNDED: i128 = 1 << 120;

impl Dim {
    /// Bounds on the value, both included. They need not be tight.
    pub fn range(self) -> (i128, i128) {
        match self.0 {
            Repr::Const(value) => (value.into(), value.into()),
            Repr::Poly(poly) => poly.range(),
            Repr::Invalid => (-UNBOUNDED, UNBOUNDED),
        }
    }

    /// Whether `self <= other`.
    pub fn at_most(self, other: impl Into<Dim>) -> Answer {
        let other = other.into();
        let ((low, high), (other_low, other_high)) = (self.range(), other.range());
        // The ranges go first: the difference overflows when one side is near `i64::MAX`.
        if high <= other_low {
            Answer::Yes
        } else if low > other_high {
            Answer::No
        } else if other.is_ahead_of(self, Question::AtLeast) {
            Answer::Yes
        } else if self.is_ahead_of(other, Question::Above) {
            Answer::No
        } else {
            Answer::Unknown
        }
    }

    /// Whether it can be proved that `self >= other`, or for [`Question::Above`] that `self > other`.
    fn is_ahead_of(self, other: Dim, question: Question) -> bool {
        let margin = i64::from(question == Question::Above);
        let prove = || match self.is_plain() && other.is_plain() {
            true => plain::difference(self, other, margin).is_some_and(|terms| plain::is_nonnegative(&terms)),
            false => (self - other - margin).is_nonnegative(PROOF_DEPTH),
        };
        recall(question, self, other, || prove().then_some(Dim::ONE)).is_some()
    }

    /// Whether `self >= other`.
    pub fn at_least(self, other: impl Into<Dim>) -> Answer {
        other.into().at_most(self)
    }

    /// Whether `self == other`.
    pub fn equals(self, other: impl Into<Dim>) -> Answer {
        let other = other.into();
        if self == other && self.is_valid() {
            return Answer::Yes;
        }
        match (self.at_most(other), other.at_most(self)) {
            (Answer::Yes, Answer::Yes) => Answer::Yes,
            (Answer::No, _) | (_, Answer::No) => Answer::No,
            _ => Answer::Unknown,
        }
    }

    /// Whether `self >= 0` wherever none of `sizes` is zero. A statement about the elements of a
    /// tensor may assume that the tensor has some.
    pub fn is_nonnegative_unless_empty(self, sizes: &[Dim]) -> bool {
        if self.as_const().is_some() || self.range().0 >= 0 {
            return self.range().0 >= 0;
        }
        if self.past_margins(sizes).is_some_and(|dim| dim.is_nonnegative(PROOF_DEPTH)) {
            return true;
        }
        let is_factor = |symbol: Symbol, size: &Dim| matches!(&*size.terms(), [term] if term.atoms.contains(&Atom::Symbol(symbol)));
        let is_positive = |symbol: Symbol| {
            symbol.min == 0 && symbol.max != 0 && sizes.iter().any(|size| is_factor(symbol, size))
        };
        if self.is_plain() {
            return plain::is_nonnegative(&plain::narrowed(self, is_positive));
        }
        let narrow = |dim: Dim, &symbol: &Symbol| {
            if !is_positive(symbol) {
                return dim;
            }
            let position = dim.symbols().iter().position(|&other| other == symbol).unwrap_or(usize::MAX);
            let positive = |other: Symbol| (other == symbol).then(|| Symbol { min: 1, ..symbol }.into());
            recall(Question::Narrowed, dim, position.into(), || Some(dim.substitute(&positive)))
                .unwrap_or(dim)
        };
        let narrowed = self.symbols().iter().fold(self, narrow);
        narrowed.is_nonnegative(PROOF_DEPTH)
    }

    /// `self` with a symbol for each atom that one of `sizes` keeps away from 0. A convolution leaves
    /// `n / 2 - 1` elements, and unless that is empty, `n / 2` is at least 2.
    fn past_margins(self, sizes: &[Dim]) -> Option<Dim> {
        let least_atom = |size: &Dim| {
            let terms = size.terms();
            let [term, margin] = &terms[..] else { return None };
            let (&[atom], [], 1.., ..0) = (&term.atoms[..], &margin.atoms[..], term.factor, margin.factor)
            else {
                return None;
            };
            let most = i64::try_from(atom_range(atom).1).ok()?;
            Some((atom, (margin.factor.checked_neg()? / term.factor).checked_add(1)?, most))
        };
        let bounds: Vec<(Atom, i64, i64)> = sizes.iter().filter_map(least_atom).collect();
        let bounded = |atom: Atom| {
            let own = bounds.iter().enumerate().filter(|(_, bound)| bound.0 == atom);
            own.max_by_key(|(_, bound)| bound.1).map_or(Dim::from_atom(atom), |(at, &(_, least, most))| {
                Symbol::ranged(&format!("\0{at}"), least, most).into()
            })
        };
        (!bounds.is_empty() && self.is_valid()).then(|| self.map_atoms(bounded))
    }

    fn is_nonnegative(self, depth: u32) -> bool {
        let (low, high) = self.range();
        if low >= 0 || high < 0 || !self.is_valid() {
            return low >= 0;
        }
        let terms = self.terms();
        let compound =
            terms.iter().flat_map(|term| term.atoms.iter()).find(|atom| !matches!(atom, Atom::Symbol(_)));
        // A factor of all the terms would scale the rounding of each quotient.
        let unknown_terms = terms.iter().filter(|term| !term.atoms.is_empty());
        let common = unknown_terms.fold(0, |common, term| gcd(common, term.factor.unsigned_abs()));
        match compound {
            Some(_) if let Ok(common @ 2..) = i64::try_from(common) => {
                self.split_multiple(common.into()).0.is_nonnegative(depth)
            }
            Some(_) if depth > 0 && self.is_nonnegative_by_rows(depth - 1) => true,
            Some(&atom) => depth > 0 && self.is_nonnegative_by_cases(atom, depth - 1),
            None => plain::is_nonnegative(&terms),
        }
    }

    /// Proves `rows · stride + rest >= 0` from the signs of its parts, where the stride is an atom of a product.
    /// If there is always a row to spare, that one makes up for a negative rest.
    fn is_nonnegative_by_rows(self, depth: u32) -> bool {
        let terms = self.terms();
        let product = terms.iter().max_by_key(|term| term.atoms.len()).filter(|term| term.atoms.len() > 1);
        let strides = product.into_iter().flat_map(|term| term.atoms.iter());
        strides.filter(|&&atom| atom_range(atom).0 >= 0).any(|&atom| {
            let stride = Dim::from_atom(atom);
            let (rows, rest) = self.split_multiple(stride);
            let holds = |spare: i64| {
                (stride * spare + rest).is_nonnegative(depth) && (rows - spare).is_nonnegative(depth)
            };
            holds(0) || holds(1)
        })
    }

    fn is_nonnegative_by_cases(self, atom: Atom, depth: u32) -> bool {
        let replaced =
            |by: Dim| self.map_atoms(|other| if other == atom { by } else { Dim::from_atom(other) });
        // When `self = slope · atom + rest`, a bound on the atom in the right direction is enough.
        let (slope, rest) = self.split_multiple(Dim::from_atom(atom));
        let (rises, falls) = (slope.range().0 >= 0, slope.range().1 <= 0);
        let bounded_by = |bound: Dim| (slope * bound + rest).is_nonnegative(depth);
        match atom {
            Atom::Min(a, b) if falls => bounded_by(a) || bounded_by(b),
            Atom::Max(a, b) if rises => bounded_by(a) || bounded_by(b),
            Atom::Min(a, b) | Atom::Max(a, b) => {
                replaced(a).is_nonnegative(depth) && replaced(b).is_nonnegative(depth)
            }
            Atom::FloorDiv(a, b) if b.range().0 > 0 && (rises || falls) => {
                // `b · ⌊a / b⌋` lies in `a - b + 1 ..= a`, and an integer above -1 is at least 0.
                let scaled = if rises { a - b + 1 } else { a };
                (slope * scaled + rest * b + b - 1).is_nonnegative(depth)
            }
            _ => false,
        }
    }
}

pub(super) fn range_of(terms: &[Term]) -> (i128, i128) {
    let term_range = |term: &Term| {
        let factor = i128::from(term.factor);
        term.atoms.iter().fold((factor, factor), |(low, high), &atom| {
            let (least, most) = atom_range(atom);
            let corners = [(low, least), (low, most), (high, least), (high, most)];
            let products = corners.map(|(a, b)| a.saturating_mul(b).clamp(-UNBOUNDED, UNBOUNDED));
            (
                products.into_iter().fold(UNBOUNDED, i128::min),
                products.into_iter().fold(-UNBOUNDED, i128::max),
            )
        })
    };
    terms.iter().map(term_range).fold((0, 0), |(low, high), (least, most)| {
        (
            if low.min(least) <= -UNBOUNDED {
                -UNBOUNDED
            } else {
                (low + least).clamp(-UNBOUNDED, UNBOUNDED - 1)
            },
            if high.max(most) >= UNBOUNDED {
                UNBOUNDED
            } else {
                (high + most).clamp(1 - UNBOUNDED, UNBOUNDED)
            },
        )
    })
}

/// The range of `scale · x + offset`, given that of `x`.
pub(super) fn scaled_range((low, high): (i128, i128), scale: i128, offset: i128) -> (i128, i128) {
    let moved = |end: i128| match end.abs() >= UNBOUNDED {
        true => end * scale.signum(),
        false => end.saturating_mul(scale).saturating_add(offset),
    };
    let (low, high) = if scale < 0 { (high, low) } else { (low, high) };
    (moved(low).clamp(-UNBOUNDED, UNBOUNDED - 1), moved(high).clamp(1 - UNBOUNDED, UNBOUNDED))
}

fn atom_range(atom: Atom) -> (i128, i128) {
    match atom {
        Atom::Symbol(symbol) => (symbol.min.into(), symbol.max.into()),
        Atom::Min(a, b) => (a.range().0.min(b.range().0), a.range().1.min(b.range().1)),
        Atom::Max(a, b) => (a.range().0.max(b.range().0), a.range().1.max(b.range().1)),
        Atom::FloorDiv(a, b) => {
            let ((low, high), (least, most)) = (a.range(), b.range());
            // The slack covers a divisor of 0, for which evaluation gives 0.
            let divide = |end: i128, by: i128| if end.abs() >= UNBOUNDED { end } else { end.div_euclid(by) };
            match least {
                1.. => {
                    (divide(low, least).min(divide(low, most)), divide(high, least).max(divide(high, most)))
                }
                0 => (low.min(0), high.max(0)),
                _ => (-high.max(-low), high.max(-low)),
            }
        }
    }
}
