//! Ops that move elements without computing on them: views, joins, pads, gathers and scatters.

use super::{Builder, Expr, IntoExpr};
use crate::dim::Dims;
use crate::{Dim, Op, ReduceOp, Relation, Span, View, contiguous_strides};

fn collect(shape: impl IntoIterator<Item = impl Into<Dim>>) -> Vec<Dim> {
    shape.into_iter().map(Into::into).collect()
}

impl<'g> Expr<'g> {
    /// This value with each size required to equal that of `shape`, and spelled as it is there.
    #[track_caller]
    pub fn coerce(self, shape: &[Dim]) -> Expr<'g> {
        let own = self.shape();
        if own == shape {
            return self;
        }
        let mut fits = own.len() == shape.len();
        for (&from, &to) in own.iter().zip(shape) {
            fits = fits && self.builder.require(from, Relation::Equal, to);
        }
        if !fits {
            return self.fail(format!("{} must have the shape {}", self.ty(), Dims(shape)));
        }
        self.view(View::contiguous(shape))
    }

    /// The same elements in the same order, under another shape. One size may be -1, to be worked out.
    #[track_caller]
    pub fn reshape(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Expr<'g> {
        let (asked, count) = (collect(shape), self.ty().element_count());
        let mut shape = asked.clone();
        if let Some(free) = shape.iter().position(|size| size.as_const() == Some(-1)) {
            shape[free] = Dim::ONE;
            shape[free] = count.floor_div(Dim::product(&shape));
        }
        let are_sizes = shape.iter().all(|size| size.is_valid() && size.range().1 >= 0);
        if !are_sizes || !self.builder.require(count, Relation::Equal, Dim::product(&shape)) {
            return self.fail(format!("cannot reshape {} to {}", self.ty(), Dims(&asked)));
        }
        self.view(View::contiguous(&shape))
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this.
    #[track_caller]
    pub fn permute(self, order: &[usize]) -> Expr<'g> {
        if order.len() != self.rank() || !(0..order.len()).all(|axis| order.contains(&axis)) {
            return self.fail(format!("{order:?} does not list each axis of {} once", self.ty()));
        }
        self.view(View::permutation(&self.shape(), order))
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Expr<'g> {
        let (Some(a), Some(b)) = (self.axis(a), self.axis(b)) else { return self.placeholder() };
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(a, b);
        self.permute(&order)
    }

    /// Moves one axis to another position, keeping the order of the rest.
    #[track_caller]
    pub fn move_axis(self, from: isize, to: isize) -> Expr<'g> {
        let (Some(from), Some(to)) = (self.axis(from), self.axis(to)) else { return self.placeholder() };
        let mut order: Vec<usize> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.permute(&order)
    }

    /// Inserts an axis of size 1, which becomes `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Expr<'g> {
        let Some(axis) = self.axis_among(axis, self.rank() + 1) else { return self.placeholder() };
        let mut shape = self.shape();
        shape.insert(axis, Dim::ONE);
        self.view(View::contiguous(&shape))
    }

    /// Removes an axis of size 1.
    #[track_caller]
    pub fn squeeze(self, axis: isize) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        let mut shape = self.shape();
        if !self.builder.require(shape.remove(axis), Relation::Equal, Dim::ONE) {
            return self.fail(format!("cannot squeeze axis {axis} of {}: its size is not 1", self.ty()));
        }
        self.view(View::contiguous(&shape))
    }

    /// `len` elements from `start` along `axis`.
    #[track_caller]
    pub fn slice(self, axis: isize, start: impl Into<Dim>, len: impl Into<Dim>) -> Expr<'g> {
        let (size, span) = (self.dim(axis), Span::new(start, len));
        let g = self.builder;
        let starts = g.require(Dim::ZERO, Relation::AtMost, span.start)
            && g.require(Dim::ZERO, Relation::AtMost, span.len);
        if !starts || !g.require(span.start + span.len, Relation::AtMost, size) {
            return self.fail(format!(
                "axis {axis} of {} has no {} elements from {}",
                self.ty(),
                span.len,
                span.start
            ));
        }
        self.slice_span(axis, span)
    }

    /// Reverses `axis`.
    #[track_caller]
    pub fn flip(self, axis: isize) -> Expr<'g> {
        self.slice_span(axis, Span { start: self.dim(axis) - 1, len: self.dim(axis), step: -1 })
    }

    /// Sliding windows: `axis` counts the windows, `stride` apart, and a new last axis runs over the
    /// `taps` elements of each, `dilation` apart.
    #[track_caller]
    pub fn windows(self, axis: isize, taps: impl Into<Dim>, stride: usize, dilation: usize) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        let (taps, mut shape) = (taps.into(), self.shape());
        let mut strides = contiguous_strides(&shape);
        shape[axis] = crate::Slide { stride, dilation, ..crate::Slide::DENSE }.count(shape[axis], taps);
        if !shape[axis].is_valid() || !self.builder.require(Dim::ZERO, Relation::AtMost, shape[axis]) {
            return self
                .fail(format!("windows of {taps}, {stride} apart, do not fit axis {axis} of {}", self.ty()));
        }
        shape.push(taps);
        strides.push(strides[axis] * dilation);
        strides[axis] = strides[axis] * stride;
        self.view(View::strided(shape, strides, Dim::ZERO))
    }

    /// Adds `(before, after)` copies of `fill` on each axis.
    #[track_caller]
    pub fn pad(self, widths: &[(Dim, Dim)], fill: impl IntoExpr<'g>) -> Expr<'g> {
        if widths.len() == self.rank() && widths.iter().all(|&width| width == (Dim::ZERO, Dim::ZERO)) {
            return self;
        }
        self.builder.apply(Op::Pad { widths: widths.to_vec() }, &[self, fill.into_expr(self)])
    }

    /// This tensor with `patch` written over it, from `start` along `axis`. On state, it is done in place.
    #[track_caller]
    pub fn update(self, axis: isize, start: impl Into<Dim>, patch: Expr<'g>) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        self.builder.apply(Op::Update { axis, start: start.into() }, &[self, patch.matching(self, axis)])
    }

    /// `out[.., i, ..] = self[.., indices[.., i, ..], ..]` along `axis`. A negative index counts from
    /// the end, and one out of range fails the run.
    #[track_caller]
    pub fn gather(self, axis: isize, indices: Expr<'g>) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        self.builder.apply(Op::Gather { axis }, &[self, indices.matching(self, axis)])
    }

    /// Picks whole slices along `axis`, which the axes of `indices` replace: an embedding lookup.
    #[track_caller]
    pub fn take(self, axis: isize, indices: Expr<'g>) -> Expr<'g> {
        let Some(at) = self.axis(axis) else { return self.placeholder() };
        let (own, count) = (self.shape(), indices.ty().element_count());
        let (mut aligned, mut picked) = (vec![Dim::ONE; own.len()], own.clone());
        (aligned[at], picked[at]) = (count, count);
        let gathered = self.gather(axis, indices.reshape(aligned).broadcast(picked));
        gathered.reshape([&own[..at], &indices.shape(), &own[at + 1..]].concat())
    }

    /// A copy in which each update replaces the element that [`Expr::gather`] would read. The last one wins.
    #[track_caller]
    pub fn scatter(self, axis: isize, indices: Expr<'g>, updates: Expr<'g>) -> Expr<'g> {
        self.scatter_with(axis, indices, updates, None)
    }

    /// As [`Expr::scatter`], combining each update with the element instead.
    #[track_caller]
    pub fn scatter_with(
        self,
        axis: isize,
        indices: Expr<'g>,
        updates: Expr<'g>,
        combine: Option<ReduceOp>,
    ) -> Expr<'g> {
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        let indices = indices.matching(self, axis);
        self.builder.apply(Op::Scatter { axis, combine }, &[self, indices, updates.coerce(&indices.shape())])
    }

    /// This value with the sizes of `other` on every axis but one.
    #[track_caller]
    fn matching(self, other: Expr<'g>, except: usize) -> Expr<'g> {
        let (mut shape, own) = (other.shape(), self.shape());
        if shape.len() != own.len() {
            return self.fail(format!("{} and {} must have the same rank", other.ty(), self.ty()));
        }
        shape[except] = own[except];
        self.coerce(&shape)
    }
}

impl Builder {
    /// Joins tensors along `axis`.
    #[track_caller]
    pub fn concat<'g>(&'g self, axis: isize, pieces: &[Expr<'g>]) -> Expr<'g> {
        let Some(&first) = pieces.first() else { return self.fail("concat needs at least one tensor") };
        let Some(axis) = first.axis(axis) else { return first.placeholder() };
        let mut kept = Vec::with_capacity(pieces.len());
        for piece in pieces {
            let piece = piece.matching(first, axis);
            if piece.shape().get(axis) != Some(&Dim::ZERO) || piece.dtype() != first.dtype() {
                kept.push(piece);
            }
        }
        match kept[..] {
            [] => first,
            [only] if only.dtype() == first.dtype() => only,
            _ => self.apply(Op::Concat { axis }, &kept),
        }
    }
}
