//! Bounds a mask along some axes from the bounds of its parts, as interval arithmetic does.
//!
//! A mask for each head, query and key is usually made of far smaller tensors. Reducing those keeps it from ever
//! being stored, or even computed.

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::{BinaryOp, DType, Dim, Expr, Op, ReduceOp, UnaryOp};

use super::masks::{under_views, without_repeats};

/// The most ops of a mask that are taken apart.
const MOST_STEPS: usize = 32;

/// A bound on `x` along `axes`, which stay with size 1: an upper one for `Max`, and a lower one for `Min`.
pub(super) fn bound<'g>(side: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    Bounder { axes, steps: 0 }.bound(side, x)
}

struct Bounder<'a> {
    axes: &'a [usize],
    steps: usize,
}

impl Bounder<'_> {
    fn bound<'g>(&mut self, side: ReduceOp, x: Expr<'g>) -> Expr<'g> {
        let x = without_repeats(x);
        let all = self.axes.iter().map(|&axis| axis as isize);
        let varying: Vec<isize> = all.filter(|&axis| x.dim(axis) != Dim::ONE).collect();
        if varying.is_empty() {
            return x;
        }
        self.steps += 1;
        let by_parts = if self.steps <= MOST_STEPS { self.by_parts(side, x) } else { None };
        by_parts.unwrap_or_else(|| x.reduce(side, &varying, Keep))
    }

    fn by_parts<'g>(&mut self, side: ReduceOp, x: Expr<'g>) -> Option<Expr<'g>> {
        let (g, (base, view)) = (x.builder(), under_views(x));
        let (op, operands) = base.definition()?;
        let mut part =
            |side: ReduceOp, position: usize| self.bound(side, operands[position].view(view.clone()));
        let is_bool = x.dtype() == DType::Bool;
        Some(match op {
            Op::Binary(BinaryOp::Add | BinaryOp::Max | BinaryOp::Min) if x.dtype().is_float() => {
                g.pointwise(op, &[part(side, 0), part(side, 1)])
            }
            Op::Binary(BinaryOp::And | BinaryOp::Or) if is_bool => {
                g.pointwise(op, &[part(side, 0), part(side, 1)])
            }
            Op::Unary(UnaryOp::Not) if is_bool => {
                !part(if side == ReduceOp::Max { ReduceOp::Min } else { ReduceOp::Max }, 0)
            }
            Op::Cast(dtype) if dtype.is_float() => part(side, 0).cast(dtype),
            Op::Select => {
                let neutral = g.literal(side.identity(x.dtype()));
                let if_true = part(ReduceOp::Max, 0).select(part(side, 1), neutral);
                let if_false = part(ReduceOp::Min, 0).select(neutral, part(side, 2));
                g.pointwise(Op::Binary(side.binary()), &[if_true, if_false])
            }
            _ => return None,
        })
    }
}
