//! Arithmetic on the indices of queries and keys: whether it is linear, and whether 32 bits will hold it.

use tensmith_ir::{BinaryOp, DType, Dim, Expr, Op, Relation, Scalar, UnaryOp};

use super::score::{MOST_INLINED, ScoreWriter};
use super::{pointwise_parts, splat, under_view};

/// The most queries and keys together, where their indices are taken as `i32`.
const MOST_POSITIONS: i64 = 1 << 26;

/// What index arithmetic has to fit.
#[derive(Clone, Copy, PartialEq)]
enum Width {
    /// The dtypes that it has.
    Own,
    /// `i32`, given that there are at most [`MOST_POSITIONS`].
    Narrow,
}

/// `query · its index + key · its index + offset`.
#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub query: i64,
    pub key: i64,
    pub offset: Dim,
}

impl Linear {
    pub fn times(self, factor: i64) -> Linear {
        Linear { query: self.query * factor, key: self.key * factor, offset: self.offset * factor }
    }

    pub fn plus(self, other: Linear) -> Linear {
        Linear {
            query: self.query + other.query,
            key: self.key + other.key,
            offset: self.offset + other.offset,
        }
    }

    fn constant(offset: Dim) -> Linear {
        Linear { query: 0, key: 0, offset }
    }
}

impl<'g> ScoreWriter<'g, '_, '_> {
    /// `x` as a linear function of the two indices, if it is an integer that cannot wrap.
    pub(super) fn linear(&self, x: Expr<'g>) -> Option<Linear> {
        self.magnitude(x, Width::Own, &mut 0)?;
        self.linear_terms(x)
    }

    /// Whether `x` is the index of the key, as `i64` or, once [`Self::limit_positions`] is called, as `i32`.
    pub(super) fn is_index_of_key(&self, x: Expr<'g>) -> bool {
        let is_key = |linear: Linear| (linear.query, linear.key, linear.offset) == (0, 1, Dim::ZERO);
        self.magnitude(x, Width::Narrow, &mut 0).is_some() && self.linear_terms(x).is_some_and(is_key)
    }

    /// The operands of a comparison or a cast as `i32`, if they are `i64` indices that fit. A vector
    /// register holds twice as many of those, and the host has no vector code for the wider ones.
    pub(super) fn with_narrow_indices(&self, op: &Op, operands: &[Expr<'g>]) -> Option<Vec<Expr<'g>>> {
        let fits =
            |&x: &Expr<'g>| x.dtype() == DType::I64 && self.magnitude(x, Width::Narrow, &mut 0).is_some();
        if !matches!(op, Op::Compare(_) | Op::Cast(_)) || !operands.iter().all(fits) {
            return None;
        }
        self.limit_positions();
        Some(operands.iter().map(|&x| self.narrowed(x)).collect())
    }

    /// Makes each run check what [`Self::magnitude`] assumes.
    pub(super) fn limit_positions(&self) {
        // With more positions than that, and constant sizes, nothing has been assumed.
        let _ = self.decomposer.g.require(self.positions(), Relation::AtMost, MOST_POSITIONS.into());
    }

    /// Whether every index of a query or a key fits an `i32`, once that is checked.
    pub(super) fn has_few_positions(&self) -> bool {
        !self.positions().at_least(MOST_POSITIONS + 1).is_yes()
    }

    fn positions(&self) -> Dim {
        self.domain[self.domain.len() - 2] + self.domain[self.domain.len() - 1]
    }

    fn narrowed(&self, x: Expr<'g>) -> Expr<'g> {
        match pointwise_parts(x) {
            Some((op, operands)) => {
                let operands: Vec<Expr<'g>> = operands.into_iter().map(|x| self.narrowed(x)).collect();
                if let Op::Cast(_) = op { operands[0] } else { self.apply(op, &operands) }
            }
            None => match under_view(x).0.definition() {
                Some((Op::Scalar(number), _)) => self.filled(number.cast(DType::I32)),
                _ => self.apply(Op::Cast(DType::I32), &[x]),
            },
        }
    }

    /// A bound on the magnitude of `x`, if it is made of indices and every value on the way fits.
    fn magnitude(&self, x: Expr<'g>, width: Width, ops: &mut usize) -> Option<i128> {
        *ops += 1;
        if *ops > MOST_INLINED || !matches!(x.dtype(), DType::I64 | DType::I32) {
            return None;
        }
        let bound = match (pointwise_parts(x), under_view(x).0.definition()?.0) {
            (Some((op, operands)), _) => {
                let bounds: Vec<i128> =
                    operands.iter().map(|&x| self.magnitude(x, width, ops)).collect::<Option<_>>()?;
                match op {
                    Op::Cast(_) | Op::Unary(UnaryOp::Neg | UnaryOp::Abs) => bounds[0],
                    Op::Binary(BinaryOp::Add | BinaryOp::Sub) => bounds[0] + bounds[1],
                    Op::Binary(BinaryOp::Mul) => bounds[0] * bounds[1],
                    Op::Binary(BinaryOp::Max | BinaryOp::Min) => bounds[0].max(bounds[1]),
                    _ => return None,
                }
            }
            (None, Op::Scalar(number)) => number.as_int()?.abs(),
            (None, Op::Iota(size) | Op::Size(size)) => self.magnitude_of_size(size, width),
            _ => return None,
        };
        let dtype = if width == Width::Narrow { DType::I32 } else { x.dtype() };
        (bound <= Scalar::greatest(dtype).as_int()?).then_some(bound)
    }

    fn magnitude_of_size(&self, size: Dim, width: Width) -> i128 {
        let (least, greatest) = size.range();
        let by_range = least.saturating_abs().max(greatest.saturating_abs());
        let positions = self.positions();
        let is_a_position = || size.at_most(positions).is_yes() && size.at_least(-positions).is_yes();
        if width == Width::Narrow && self.has_few_positions() && is_a_position() {
            return by_range.min(MOST_POSITIONS.into());
        }
        by_range
    }

    fn linear_terms(&self, x: Expr<'g>) -> Option<Linear> {
        if let Some((op, operands)) = pointwise_parts(x) {
            let operand = |position: usize| self.linear_terms(operands[position]);
            return match op {
                Op::Cast(_) => operand(0),
                Op::Unary(UnaryOp::Neg) => Some(operand(0)?.times(-1)),
                Op::Binary(BinaryOp::Add) => Some(operand(0)?.plus(operand(1)?)),
                Op::Binary(BinaryOp::Sub) => Some(operand(0)?.plus(operand(1)?.times(-1))),
                Op::Binary(BinaryOp::Mul) => match splat(operands[1]) {
                    Some(factor) => Some(operand(0)?.times(factor as i64)),
                    None => Some(operand(1)?.times(splat(operands[0])? as i64)),
                },
                _ => None,
            };
        }
        let (base, view) = under_view(x);
        match base.definition()?.0 {
            Op::Scalar(number) => Some(Linear::constant((number.as_int()? as i64).into())),
            Op::Size(size) => Some(Linear::constant(size)),
            Op::Iota(_) => {
                let layer = view.as_strided()?;
                let [batch @ .., query, key] = &layer.strides[..] else { return None };
                let linear = Linear { query: query.as_const()?, key: key.as_const()?, offset: layer.offset };
                batch.iter().all(|&stride| stride == Dim::ZERO).then_some(linear)
            }
            _ => None,
        }
    }
}
