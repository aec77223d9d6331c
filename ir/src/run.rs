//! A run of pointwise ops as one function of an element, and the classes that such a function may be in.
//!
//! Invariant: a class is claimed only where it holds for infinities too, and where NaN, and nothing else, gives NaN.

use std::fmt;

use crate::{BinaryOp, CompareOp, DType, Expr, Op, UnaryOp};

/// Pointwise ops that read one argument, numbers, and each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PointwiseRun {
    /// Of the argument.
    pub dtype: DType,
    /// Each op with its operands, of which 0 is the argument and `n` the result of the `n`th op.
    pub steps: Vec<(Op, Vec<usize>)>,
}

/// Which way a value goes as the argument rises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Trend {
    Increasing,
    Decreasing,
}

impl Trend {
    fn times(self, factor: f64) -> Trend {
        if (self == Trend::Increasing) == (factor > 0.0) { Trend::Increasing } else { Trend::Decreasing }
    }
}

/// The bounds of an integer that rises with the argument, and has not wrapped around.
#[derive(Clone, Copy)]
struct Bounds {
    dtype: DType,
    least: i128,
    greatest: i128,
}

impl Bounds {
    fn of(dtype: DType) -> Option<Bounds> {
        let (least, greatest) = dtype.integer_range().filter(|_| dtype.is_integer())?;
        Some(Bounds { dtype, least, greatest })
    }

    /// The bounds after adding `shift` in `dtype`, if that holds them.
    fn moved(self, dtype: DType, shift: i128) -> Option<Bounds> {
        let (room, least, greatest) = (Bounds::of(dtype)?, self.least + shift, self.greatest + shift);
        (room.least <= least && greatest <= room.greatest).then_some(Bounds { dtype, least, greatest })
    }
}

impl PointwiseRun {
    /// The one op `op`.
    pub fn unary(op: UnaryOp, dtype: DType) -> PointwiseRun {
        PointwiseRun { dtype, steps: vec![(Op::Unary(op), vec![0])] }
    }

    /// The function of each element of `x`.
    pub fn apply<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        if x.dtype() != self.dtype {
            return x.fail(format!("`{self}` takes {}, not {}", self.dtype, x.dtype()));
        }
        let g = x.builder();
        let mut values = vec![x];
        for (op, operands) in &self.steps {
            let operands: Vec<Expr<'g>> = operands.iter().map(|&operand| values[operand]).collect();
            let value = g.apply(op.clone(), &operands);
            values.push(if operands.is_empty() { value.broadcast(x.shape()) } else { value });
        }
        values[self.steps.len()]
    }

    /// The way that the result goes, if it is a float that never turns back. It may stay level.
    pub fn trend(&self) -> Option<Trend> {
        let mut trends = vec![self.dtype.is_float().then_some(Trend::Increasing)];
        let mut bounds = vec![Bounds::of(self.dtype)];
        for (op, operands) in &self.steps {
            trends.push(match (op, &operands[..]) {
                (Op::Cast(to), &[x]) if to.is_float() && bounds[x].is_some() => Some(Trend::Increasing),
                _ => self.trend_of(op, operands, &trends),
            });
            bounds.push(self.bounds_of(op, operands, &bounds));
        }
        trends[self.steps.len()]
    }

    /// Whether it multiplies floats by a number, and so can go before or after a sum. A cast to `f16` does not
    /// count, since it overflows.
    pub fn is_linear(&self) -> bool {
        let mut linear = vec![self.dtype.is_float()];
        for (op, operands) in &self.steps {
            let is_factor = |value: usize| self.factor(value).is_some();
            linear.push(match (op, &operands[..]) {
                (Op::Unary(UnaryOp::Neg), &[x]) => linear[x],
                (Op::Cast(to), &[x]) => linear[x] && to.is_float() && *to != DType::F16,
                (Op::Binary(BinaryOp::Mul), &[a, b]) => {
                    (linear[a] && is_factor(b)) || (is_factor(a) && linear[b])
                }
                (Op::Binary(BinaryOp::Div), &[a, b]) => linear[a] && is_factor(b),
                (Op::Binary(BinaryOp::Add), &[a, b]) => linear[a] && a == b,
                _ => false,
            });
        }
        linear[self.steps.len()]
    }

    fn trend_of(&self, op: &Op, operands: &[usize], trends: &[Option<Trend>]) -> Option<Trend> {
        use UnaryOp::*;
        let is_finite = |value: usize| self.number(value).is_some_and(f64::is_finite);
        let is_bound = |value: usize| self.number(value).is_some_and(|number| !number.is_nan());
        let with_number = |a: usize, b: usize, suits: &dyn Fn(usize) -> bool| {
            trends[a].filter(|_| suits(b)).or(trends[b].filter(|_| suits(a)))
        };
        match (op, operands) {
            (Op::Unary(Neg), &[x]) => Some(trends[x]?.times(-1.0)),
            (Op::Unary(Floor | Ceil | Trunc | Round | Relu | Exp | Expm1), &[x]) => trends[x],
            (Op::Unary(Atan | Sinh | Tanh | Asinh | Erf | Sigmoid), &[x]) => trends[x],
            (Op::Cast(to), &[x]) if to.is_float() => trends[x],
            (Op::Binary(BinaryOp::Add), &[a, b]) if a == b => trends[a],
            (Op::Binary(BinaryOp::Add), &[a, b]) => with_number(a, b, &is_finite),
            (Op::Binary(BinaryOp::Sub), &[a, b]) if is_finite(b) => trends[a],
            (Op::Binary(BinaryOp::Sub), &[a, b]) if is_finite(a) => Some(trends[b]?.times(-1.0)),
            (Op::Binary(BinaryOp::Mul), &[a, b]) if trends[a].is_none() => {
                Some(trends[b]?.times(self.factor(a)?))
            }
            (Op::Binary(BinaryOp::Mul | BinaryOp::Div), &[a, b]) => Some(trends[a]?.times(self.factor(b)?)),
            (Op::Binary(BinaryOp::Max | BinaryOp::Min), &[a, b]) => with_number(a, b, &is_bound),
            (Op::Select, &[condition, a, b]) => trends[self.leaky_argument(condition, [a, b])?],
            _ => None,
        }
    }

    /// Integers are followed through what dequantizing does to them: widening, and taking off a zero point.
    fn bounds_of(&self, op: &Op, operands: &[usize], bounds: &[Option<Bounds>]) -> Option<Bounds> {
        let shift = |value: usize| self.number(value).filter(|number| number.abs() <= u32::MAX.into());
        let shifted = |x: usize, by: f64| bounds[x].and_then(|x| x.moved(x.dtype, by as i128));
        match (op, operands) {
            (Op::Cast(to), &[x]) => bounds[x]?.moved(*to, 0),
            (Op::Binary(BinaryOp::Add), &[a, b]) if bounds[a].is_none() => shifted(b, shift(a)?),
            (Op::Binary(BinaryOp::Add), &[a, b]) => shifted(a, shift(b)?),
            (Op::Binary(BinaryOp::Sub), &[a, b]) => shifted(a, -shift(b)?),
            _ => None,
        }
    }

    /// `x`, if the choice is by the sign of `x`, and between positive multiples of it, as in a leaky ReLU.
    fn leaky_argument(&self, condition: usize, choices: [usize; 2]) -> Option<usize> {
        let (Op::Compare(CompareOp::Lt | CompareOp::Le), &[a, b]) = self.step(condition)? else {
            return None;
        };
        let x = if self.number(a) == Some(0.0) {
            b
        } else {
            self.number(b).filter(|&zero| zero == 0.0).and(Some(a))?
        };
        let is_positive = |value: usize| self.factor(value).is_some_and(|factor| factor > 0.0);
        let is_multiple = |choice: usize| match self.step(choice) {
            _ if choice == x => true,
            Some((Op::Binary(BinaryOp::Mul), &[a, b])) => {
                (a == x && is_positive(b)) || (b == x && is_positive(a))
            }
            _ => false,
        };
        choices.into_iter().all(is_multiple).then_some(x)
    }

    fn step(&self, value: usize) -> Option<(&Op, &[usize])> {
        let (op, operands) = &self.steps[value.checked_sub(1)?];
        Some((op, operands))
    }

    fn number(&self, value: usize) -> Option<f64> {
        if let (Op::Scalar(number), _) = self.step(value)? { Some(number.to_f64()) } else { None }
    }

    /// A number that makes no NaN of an infinity.
    fn factor(&self, value: usize) -> Option<f64> {
        self.number(value).filter(|number| number.is_finite() && *number != 0.0)
    }
}

impl fmt::Display for PointwiseRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ops = self.steps.iter().filter(|(_, operands)| !operands.is_empty());
        f.write_str(&ops.map(|(op, _)| op.name()).collect::<Vec<_>>().join(", "))
    }
}
