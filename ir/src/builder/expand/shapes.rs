//! Reshapes, slices and pads with the conventions of NumPy.

use super::Edge;
use crate::{Answer, DType, Dim, Expr, Relation, Span, Symbol};

impl<'g> Expr<'g> {
    /// The elements along one axis.
    #[track_caller]
    pub fn flatten(self) -> Expr<'g> {
        self.reshape([self.ty().element_count()])
    }

    /// The only element, with rank 0.
    #[track_caller]
    pub fn item(self) -> Expr<'g> {
        self.reshape([] as [Dim; 0])
    }

    /// Merges `axis` and every later axis into one.
    #[track_caller]
    pub fn flatten_from(self, axis: usize) -> Expr<'g> {
        let shape = self.shape();
        let (outer, inner) = shape.split_at(axis.min(shape.len()));
        self.reshape(outer.iter().copied().chain([Dim::product(inner)]))
    }

    /// Splits `axis` into axes of these sizes.
    #[track_caller]
    pub fn unflatten(self, axis: isize, sizes: &[Dim]) -> Expr<'g> {
        let _call = self.builder.enter();
        let (Some(axis), shape) = (self.axis(axis), self.shape()) else { return self.placeholder() };
        self.reshape([&shape[..axis], sizes, &shape[axis + 1..]].concat())
    }

    /// The slice at `index` of `axis`, without that axis.
    #[track_caller]
    pub fn at(self, axis: isize, index: impl Into<Dim>) -> Expr<'g> {
        self.slice(axis, index, 1).squeeze(axis)
    }

    /// Splits `axis` into `COUNT` equal parts.
    #[track_caller]
    pub fn chunks<const COUNT: usize>(self, axis: isize) -> [Expr<'g>; COUNT] {
        let _call = self.builder.enter();
        let len = self.dim(axis).floor_div(COUNT);
        if !self.builder.require(len * COUNT, Relation::Equal, self.dim(axis)) {
            return [self.fail(format!("axis {axis} of {} does not split into {COUNT} parts", self.ty()));
                COUNT];
        }
        std::array::from_fn(|part| self.slice(axis, len * part, len))
    }

    /// This list, shaped so that it broadcasts along `axis` of `other`.
    #[track_caller]
    pub fn aligned_with(self, other: Expr<'g>, axis: isize) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(axis) = other.axis(axis) else { return self.placeholder() };
        let later = std::iter::repeat_n(Dim::ONE, other.rank() - axis - 1);
        self.reshape([self.ty().element_count()].into_iter().chain(later))
    }

    /// The index of each element along `axis`, shaped to broadcast against this value.
    #[track_caller]
    pub fn positions(self, axis: isize) -> Expr<'g> {
        self.builder.iota(self.dim(axis)).aligned_with(self, axis)
    }

    /// `self[start:end:step]` along `axis`: negative bounds count from the end, and both are clamped.
    #[track_caller]
    pub fn slice_clamped(self, axis: isize, start: Dim, end: Dim, step: i64) -> Expr<'g> {
        let _call = self.builder.enter();
        if step == 0 {
            return self.fail("the step of a slice cannot be 0");
        }
        let (size, step) = (self.dim(axis), step.clamp(-Symbol::LARGEST, Symbol::LARGEST));
        let bounds = start.as_const().zip(end.as_const());
        let is_one_step =
            bounds.is_some_and(|(a, b)| (a < 0) == (b < 0) && a.abs_diff(b) <= step.unsigned_abs());
        let (start, end) = (self.counted_from_front(start, size), self.counted_from_front(end, size));
        let (start, len) = if step > 0 {
            let start = start.maximum(0).minimum(size);
            (start, (end.maximum(0).minimum(size) - start).maximum(0).ceil_div(step))
        } else {
            let start = start.maximum(0).minimum(size - 1);
            (start, (start - end.maximum(-1).minimum(size - 1)).maximum(0).ceil_div(-step))
        };
        // The clamps hide that `x[-2:-1]` has one element at most, which a broadcast has to know.
        let len = if is_one_step { len.minimum(1) } else { len };
        self.slice_span(axis, Span { start, len, step: if len.at_most(1).is_yes() { 1 } else { step } })
    }

    fn counted_from_front(self, bound: Dim, size: Dim) -> Dim {
        match bound.as_const() {
            // No axis is this long, and saying so keeps `min(bound, size)` out of later shapes.
            Some(far) if far >= i32::MAX.into() && size.as_const().is_none() => return size,
            Some(far) if far <= (-i32::MAX).into() && size.as_const().is_none() => return Dim::from(-1),
            _ => {}
        }
        // The sign of `length - 1` is open only for an empty tensor. A check is plainer than both cases.
        let occupied = |s: Symbol| (s.least() == 0).then(|| Symbol::ranged(s.name(), 1, s.greatest()).into());
        match bound.substitute(&occupied).at_least(0) {
            Answer::Yes if self.builder.require(Dim::ZERO, Relation::AtMost, bound) => bound,
            Answer::No if self.builder.require(bound, Relation::AtMost, Dim::from(-1)) => bound + size,
            _ => bound + (-bound).maximum(0).minimum(1) * size,
        }
    }

    /// Repeats the whole tensor, `repeats[i]` times along axis `i`.
    #[track_caller]
    pub fn tile(self, repeats: &[Dim]) -> Expr<'g> {
        let _call = self.builder.enter();
        if repeats.len() != self.rank() {
            return self.fail(format!("{} needs one count of repeats for each axis", self.ty()));
        }
        (0..).zip(repeats).fold(self, |x, (axis, &count)| x.repeat_at(axis, axis, count))
    }

    /// Repeats each element `count` times in a row along `axis`.
    #[track_caller]
    pub fn repeat_each(self, axis: isize, count: impl Into<Dim>) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        self.repeat_at(axis as isize, axis as isize + 1, count.into())
    }

    /// Inserts an axis of `count` repeats at `position`, and merges it into the neighbouring `axis`.
    fn repeat_at(self, axis: isize, position: isize, count: Dim) -> Expr<'g> {
        let (mut merged, mut wide) = (self.shape(), self.shape());
        let Some(size) = merged.get_mut(axis as usize) else { return self.placeholder() };
        *size = *size * count;
        wide.insert(position as usize, count);
        self.unsqueeze(position).broadcast(wide).reshape(merged)
    }

    /// As [`Expr::pad`], but a negative width removes elements.
    #[track_caller]
    pub fn pad_or_crop(self, widths: &[(Dim, Dim)], fill: Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        let added: Vec<(Dim, Dim)> =
            widths.iter().map(|(before, after)| (before.maximum(0), after.maximum(0))).collect();
        (0..)
            .zip(widths.iter().zip(self.shape()))
            .fold(self.pad(&added, fill), |x, (axis, (&(before, after), size))| {
                x.slice(axis, (-before).maximum(0), before + size + after)
            })
    }

    /// Adds or removes elements at both ends of one axis.
    #[track_caller]
    pub fn pad_axis(
        self,
        axis: isize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        fill: Expr<'g>,
    ) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        let mut widths = vec![(Dim::ZERO, Dim::ZERO); self.rank()];
        widths[axis] = (before.into(), after.into());
        self.pad_or_crop(&widths, fill)
    }

    /// Pads each axis with what `edge` says lies beyond it. A negative width removes elements first.
    #[track_caller]
    pub fn pad_edges(self, widths: &[(Dim, Dim)], edge: Edge) -> Expr<'g> {
        let _call = self.builder.enter();
        if edge == Edge::Zero || widths.len() != self.rank() {
            return self.pad_or_crop(widths, self.scalar_like(0.0));
        }
        (0..).zip(widths).fold(self, |x, (axis, &(before, after))| {
            let x = x.slice(axis, (-before).maximum(0), x.dim(axis) + before.minimum(0) + after.minimum(0));
            let (size, before, after) = (x.dim(axis), before.maximum(0), after.maximum(0));
            // Only the borders are gathered, so the rest is copied in vectors or written in its place.
            let border = |start: Dim, len: Dim| {
                (len != Dim::ZERO).then(|| x.take(axis, edge.fold(self.builder.iota(len) + start, size)))
            };
            let pieces: Vec<_> =
                [border(-before, before), Some(x), border(size, after)].into_iter().flatten().collect();
            if pieces.len() == 1 { x } else { self.builder.concat(axis, &pieces) }
        })
    }

    /// Splits each byte into codes of `bits` bits, low bits first, along the last axis.
    #[track_caller]
    pub fn unpack_bits(self, bits: usize) -> Expr<'g> {
        let _call = self.builder.enter();
        if ![1, 2, 4, 8].contains(&bits) || self.dtype() != DType::U8 {
            return self.fail(format!("{} does not hold whole codes of {bits} bits", self.ty()));
        }
        if bits == 8 {
            return self;
        }
        let shifts = (self.builder.iota(8 / bits) * bits as i64).cast(DType::U8);
        ((self.unsqueeze(-1) >> shifts) & ((1i64 << bits) - 1)).flatten_from(self.rank().saturating_sub(1))
    }
}
