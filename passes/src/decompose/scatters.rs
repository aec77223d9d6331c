//! Sorts the updates of a scatter with few long rows, so that a GPU can give each destination a thread.
//!
//! Invariant: the sort is stable, so each element gets its updates in the order that they were given in.

use tensmith_ir::{DType, Dim, Expr, Op, SortOrder};

use super::Decomposer;

/// A row of fewer updates is done in order sooner than it could be sorted.
const LONG_ROW: i64 = 128;
/// With this many rows, a thread for each fills a GPU.
const MANY_ROWS: i64 = 1 << 16;

impl<'g> Decomposer<'g, '_> {
    pub(super) fn sorting_pays(&self, indices: Expr<'g>, axis: usize) -> bool {
        let mut rows = indices.shape();
        let length = std::mem::replace(&mut rows[axis], Dim::ONE);
        let can_sort = self.target.is_gpu()
            && !self.target.lacks_ops.iter().any(|name| name == "argsort" || name == "gather");
        can_sort
            && self.count(length) >= LONG_ROW
            && (1..MANY_ROWS).contains(&self.count(Dim::product(&rows)))
    }

    pub(super) fn sorted_scatter(&self, op: &Op, operands: &[Expr<'g>], axis: usize) -> Expr<'g> {
        let (data, indices, updates) = (operands[0], operands[1], operands[2]);
        let shape = indices.shape();
        // Rows that share their indices share their order.
        let distinct =
            self.without_repeats_but(&[axis], &[indices], &shape).map_or(indices, |narrowed| narrowed[0]);
        let size = data.dim(axis as isize);
        let signed = distinct.cast(DType::I64);
        let positions = signed.lt(0).select(signed + size, signed);
        let keys = if size.at_most(i32::MAX).is_yes() { positions.cast(DType::I32) } else { positions };
        let order = keys.argsort(axis as isize, SortOrder::Ascending);

        let gather = |x: Expr<'g>, order: Expr<'g>| self.g.apply(Op::Gather { axis }, &[x, order]);
        let sorted =
            [data, gather(distinct, order).broadcast(&shape), gather(updates, order.broadcast(&shape))];
        let result = self.g.apply(op.clone(), &sorted);
        self.notes.borrow_mut().sorted_scatters.extend(result.value());
        result
    }
}
