//! Reductions, and how a few long rows are made into enough short ones to fill a device.

use tensmith_ir::{Dim, Expr, ReduceOp, ReducedDim};

use super::Decomposer;

/// A shorter row is done sooner than a second step could start.
const LONG_ROW: i64 = 1 << 17;

impl<'g> Decomposer<'g, '_> {
    pub(super) fn reduce(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        let mut shape = x.shape();
        let long: Vec<isize> =
            axes.iter().filter(|&&axis| shape[axis] != Dim::ONE).map(|&axis| axis as isize).collect();
        if shape.contains(&Dim::ZERO) {
            axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
            return self.g.literal(op.identity(x.dtype())).broadcast(shape);
        }
        x.reduce(op, &long, ReducedDim::Keep)
    }

    /// A row runs on one thread, so a few very long rows are first reduced in parts.
    pub(super) fn reduce_in_stages(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        let enough_rows = self.target.backend.costs().rows_to_fill;
        let mut shape = x.shape();
        let length = axes.iter().fold(Dim::ONE, |length, &axis| length * shape[axis]);
        let rows = Dim::product(&shape).exact_div(length).and_then(Dim::as_const).filter(|&rows| rows > 0);
        let first = axes.iter().position(|&axis| shape[axis] != Dim::ONE);
        if let (Some(rows), Some(first), Some(LONG_ROW..)) = (rows, first, length.as_const()) {
            let axis = axes[first];
            if let Some((parts, part)) =
                (2..=enough_rows / rows).rev().find_map(|n| Some((n, shape[axis].exact_div(n)?)))
            {
                shape.splice(axis..=axis, [parts.into(), part]);
                let inner: Vec<usize> = axes[first..].iter().map(|axis| axis + 1).collect();
                let partial = self.reduce(op, x.cast(x.dtype().widened()).reshape(shape), &inner);
                return self.reduce(op, partial.squeeze(axis as isize + 1), &[axis]).cast(x.dtype());
            }
        }
        self.reduce(op, x, axes)
    }
}
