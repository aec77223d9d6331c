//! Selection by position, by order and by condition.
//!
//! Invariant: an index that is out of range on its own axis fails the run. It never lands elsewhere.

use crate::ReducedDim::{self, Keep};
use crate::{DType, Dim, Expr, ReduceOp, SortOrder, Symbol};

impl<'g> Expr<'g> {
    /// The `i64` index of the first greatest element along `axis`, or of the first NaN.
    #[track_caller]
    pub fn argmax(self, axis: isize, dim: ReducedDim) -> Expr<'g> {
        self.arg_extreme(ReduceOp::Max, axis, dim)
    }

    /// The `i64` index of the first least element along `axis`, or of the first NaN.
    #[track_caller]
    pub fn argmin(self, axis: isize, dim: ReducedDim) -> Expr<'g> {
        self.arg_extreme(ReduceOp::Min, axis, dim)
    }

    /// The index of the first greatest (`Max`) or least (`Min`) element along `axis`. NaN wins.
    #[track_caller]
    pub fn arg_extreme(self, op: ReduceOp, axis: isize, dim: ReducedDim) -> Expr<'g> {
        let _call = self.builder.enter();
        if !matches!(op, ReduceOp::Max | ReduceOp::Min) {
            return self.fail(format!("`{}` picks no element; use `max` or `min`", op.name()));
        }
        let hit = self.eq(self.reduce(op, &[axis], Keep));
        let hit = if self.dtype().is_float() { hit | self.is_nan() } else { hit };
        hit.select(self.positions(axis), self.dim(axis)).min(&[axis], dim)
    }

    /// The first `count` elements in `order` along `axis`, and their indices. Ties go to the lower index.
    #[track_caller]
    pub fn top_k(self, axis: isize, count: impl Into<Dim>, order: SortOrder) -> (Expr<'g>, Expr<'g>) {
        let indices = self.argsort(axis, order).slice(axis, 0, count);
        (self.gather(axis, indices), indices)
    }

    /// As [`Expr::gather`], where `indices` may be shorter than this value on the other axes.
    #[track_caller]
    pub fn gather_elements(self, axis: isize, indices: Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(at) = self.axis(axis) else { return self.placeholder() };
        let others = (0..self.rank() as isize).filter(|&other| other != at as isize);
        others.fold(self, |x, other| x.slice(other, 0, indices.dim(other))).gather(axis, indices)
    }

    /// As [`Expr::scatter_with`], where `indices` may be shorter than this value on the other axes.
    #[track_caller]
    pub fn scatter_elements(
        self,
        axis: isize,
        indices: Expr<'g>,
        updates: Expr<'g>,
        combine: Option<ReduceOp>,
    ) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(at) = self.axis(axis) else { return self.placeholder() };
        let is_shorter = |&other: &isize| other != at as isize && self.dim(other) != indices.dim(other);
        match (0..self.rank() as isize).find(is_shorter) {
            Some(other) => {
                let part = self.slice(other, 0, indices.dim(other));
                self.update(other, 0, part.scatter_elements(axis, indices, updates, combine))
            }
            None => self.scatter_with(axis, indices, updates, combine),
        }
    }

    /// Picks the slices that the tuples along the last axis of `indices` name, after `batch_axes` shared axes.
    #[track_caller]
    pub fn gather_nd(self, indices: Expr<'g>, batch_axes: usize) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some((rows, picks, inner)) = self.rows_and_picks(indices, batch_axes) else {
            return self.placeholder();
        };
        rows.gather(1, picks).reshape([&indices.shape()[..indices.rank() - 1], &inner].concat())
    }

    /// A copy in which `updates` replace, or are combined with, the slices that [`Expr::gather_nd`] would read.
    #[track_caller]
    pub fn scatter_nd(self, indices: Expr<'g>, updates: Expr<'g>, combine: Option<ReduceOp>) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some((rows, picks, _)) = self.rows_and_picks(indices, 0) else { return self.placeholder() };
        rows.scatter_with(1, picks, updates.reshape(picks.shape()), combine).reshape(self.shape())
    }

    /// This value as `[batch, rows, inner]`, the row of each tuple in that form, and the shape of a row.
    fn rows_and_picks(self, indices: Expr<'g>, batch_axes: usize) -> Option<(Expr<'g>, Expr<'g>, Vec<Dim>)> {
        let (shape, tuples) = (self.shape(), indices.shape());
        let depth = tuples.last().and_then(|depth| usize::try_from(depth.as_const()?).ok());
        let fits =
            |&depth: &usize| batch_axes < tuples.len() && batch_axes.saturating_add(depth) <= shape.len();
        let Some(depth) = depth.filter(fits) else {
            self.fail(format!("the tuples of {} do not index {}", indices.ty(), self.ty()));
            return None;
        };
        let (indexed, inner) = shape[batch_axes..].split_at(depth);
        let [batch, rows, width] = [&shape[..batch_axes], indexed, inner].map(Dim::product);
        let count = Dim::product(&tuples[batch_axes..tuples.len() - 1]);
        let indices = indices.cast(DType::I64).reshape([batch, count, depth.into()]);
        let row = if depth == 1 {
            indices
        } else {
            let (mut row, mut outside) = (indices.scalar_like(0.0), self.builder.scalar(DType::Bool, 0.0));
            for (component, &size) in indexed.iter().enumerate() {
                let index = indices.slice(2, component, 1);
                outside = outside | index.lt(-size) | index.ge(size);
                row = row * size + index.lt(0).select(index + size, index);
            }
            // One past the last row makes the gather or scatter report it.
            outside.select(self.builder.size(rows), row)
        };
        Some((self.reshape([batch, rows, width]), row.broadcast([batch, count, width]), inner.to_vec()))
    }

    /// The positions of the true elements of a flat `bool` tensor. Their count is a new size.
    #[track_caller]
    pub fn true_positions(self) -> Expr<'g> {
        let (len, flags) = (self.dim(0), self.cast(DType::I64));
        let most = len.range().1.clamp(0, Symbol::LARGEST.into()) as i64;
        let count = self.builder.bind_dim("count", flags.sum(&[0], Keep), 0..=most);
        // Every false element goes to one spare slot at the end.
        let slots = self.select(flags.cumsum(0) - 1, len);
        flags.scalar_like(0.0).broadcast([len + 1]).scatter(0, slots, self.positions(0)).slice(0, 0, count)
    }

    /// The coordinates of the elements that are not zero, as `[rank, count]`.
    #[track_caller]
    pub fn nonzero(self) -> Expr<'g> {
        let _call = self.builder.enter();
        let (found, shape) = (self.flatten().cast(DType::Bool).true_positions().unsqueeze(0), self.shape());
        let rows = crate::contiguous_strides(&shape)
            .into_iter()
            .zip(&shape)
            .map(|(stride, &size)| found / stride.maximum(1) % size.maximum(1));
        if shape.is_empty() {
            found.slice(0, 0, 0)
        } else {
            self.builder.concat(0, &rows.collect::<Vec<_>>())
        }
    }

    /// Column minus row over the last two axes: 0 on the diagonal, and positive above it.
    #[track_caller]
    pub fn diagonal_offsets(self) -> Expr<'g> {
        self.positions(-1) - self.positions(-2)
    }
}
