//! Pooling as a pad, a view of sliding windows and a reduction.
//!
//! The work is done channels-last, so that the transposes cancel with those of the convolutions around it.

use crate::ReducedDim::{Drop, Keep};
use crate::{Dim, Expr, Scalar, Slide, Span};

/// Whether a last window that sticks out past the padding is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// It is dropped.
    Floor,
    /// It is kept, unless it starts past the input.
    Ceil,
}

/// Whether the padding counts among the elements of an average.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PadCount {
    /// It counts, as zeros.
    Include,
    /// Only elements of the input count.
    Exclude,
}

/// How a pooling moves over one spatial axis.
#[derive(Clone, Copy, Debug)]
pub struct PoolAxis {
    /// The elements in a window.
    pub taps: usize,
    /// Its padding before the input may be negative, and then skips elements.
    pub slide: Slide,
    /// What becomes of a last window that does not fit.
    pub rounding: Rounding,
}

impl PoolAxis {
    /// Windows of `taps` elements. A last one that does not fit is dropped.
    pub fn new(taps: usize, slide: Slide) -> PoolAxis {
        PoolAxis { taps, slide, rounding: Rounding::Floor }
    }

    /// Whether a window could lie wholly in the padding of an input that is not empty.
    fn may_miss_the_input(self) -> bool {
        let reach = if self.slide.dilation == 1 { self.taps } else { 1 };
        [self.slide.pad.0, self.slide.pad.1].iter().any(|&pad| !(Dim::from(reach) - pad).at_least(1).is_yes())
    }

    /// The number of windows, and how far past the padding the last one may reach.
    fn count(self, size: Dim) -> (Dim, Dim) {
        let PoolAxis { taps, slide, rounding } = self;
        if rounding == Rounding::Floor {
            return (slide.count(size, taps.into()), Dim::ZERO);
        }
        let starts_inside = (size + slide.pad.0).ceil_div(slide.stride);
        let count = slide.count(size + slide.stride - 1, taps.into()).minimum(starts_inside);
        let reach = (count - 1) * slide.stride + (Dim::from(taps) - 1) * slide.dilation + 1;
        let excess = (reach - size - slide.pad.0 - slide.pad.1).maximum(0);
        (count, if excess.as_const().is_some() { excess } else { Dim::from(slide.stride) - 1 })
    }
}

impl<'g> Expr<'g> {
    /// The greatest element of each window. Padding never wins, but a window that has nothing else gives
    /// the lowest finite value.
    #[track_caller]
    pub fn max_pool(self, axes: &[PoolAxis]) -> Expr<'g> {
        let _call = self.builder.enter();
        let least = self.builder.literal(Scalar::least(self.dtype()));
        let pool = |x: Expr<'g>, axes: &[PoolAxis]| x.pool_windows(axes, least).max(&tap_axes(axes), Drop);
        let mut greatest = if are_worth_separating(axes) {
            let along = |x: Expr<'g>, only: usize| {
                let mut alone =
                    vec![PoolAxis { taps: 1, slide: Slide::DENSE, rounding: Rounding::Floor }; axes.len()];
                alone[only] = axes[only];
                pool(x, &alone).move_axis(-1, 1)
            };
            (0..axes.len()).fold(self, along).move_axis(1, -1)
        } else {
            pool(self, axes)
        };
        for (at, axis) in (2..).zip(axes).filter(|(_, axis)| axis.may_miss_the_input()) {
            let inside = self.counted_taps(at, axis, PadCount::Exclude).max(&[1], Drop);
            let lowest = self.builder.literal(Scalar::least_finite(self.dtype()));
            greatest = inside.aligned_with(greatest, at - 1).select(greatest, lowest);
        }
        greatest.move_axis(-1, 1)
    }

    /// The element of `labels`, of this value's shape, that lies where each window's first greatest one does.
    #[track_caller]
    pub fn max_pool_labels(self, axes: &[PoolAxis], labels: Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        let least = self.builder.literal(Scalar::least(self.dtype()));
        let values = self.pool_windows(axes, least).flatten_from(self.rank());
        let labels = labels.pool_windows(axes, labels.scalar_like(-1.0)).flatten_from(self.rank());
        let hit = (values.eq(values.max(&[-1], Keep)) | values.is_nan()) & labels.ge(0);
        labels.gather(-1, hit.arg_extreme(crate::ReduceOp::Max, -1, Keep)).squeeze(-1).move_axis(-1, 1)
    }

    /// The mean of each window. What sticks out past the padding never counts, and a mean of nothing is 0.
    #[track_caller]
    pub fn average_pool(self, axes: &[PoolAxis], padding: PadCount) -> Expr<'g> {
        let _call = self.builder.enter();
        let is_padded = |axis: &PoolAxis| padding == PadCount::Exclude && axis.slide.pad != Slide::DENSE.pad;
        if !axes.iter().any(|axis| is_padded(axis) || axis.rounding == Rounding::Ceil) {
            return self
                .pool_windows(axes, self.scalar_like(0.0))
                .mean(&tap_axes(axes), Drop)
                .move_axis(-1, 1);
        }
        self.widely(|x| {
            let sums = x.pool_windows(axes, x.scalar_like(0.0)).sum(&tap_axes(axes), Drop);
            let counts = (2..).zip(axes).map(|(at, axis)| {
                let count = x.counted_taps(at, axis, padding).cast(x.dtype()).sum(&[1], Drop);
                count.maximum(1.0).aligned_with(sums, at - 1)
            });
            counts.reduce(|a, b| a * b).map_or(sums, |count| sums / count).move_axis(-1, 1)
        })
    }

    /// The Lp norm of each window.
    #[track_caller]
    pub fn lp_pool(self, axes: &[PoolAxis], p: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        self.pool_windows(axes, self.scalar_like(0.0)).lp_norm(p, &tap_axes(axes), Drop).move_axis(-1, 1)
    }

    /// For each window along the axis `at`, and each of its taps, whether it counts.
    fn counted_taps(self, at: isize, axis: &PoolAxis, padding: PadCount) -> Expr<'g> {
        let (size, Slide { stride, dilation, pad }) = (self.dim(at), axis.slide);
        let starts = self.builder.iota(axis.count(size).0).unsqueeze(1) * Dim::from(stride);
        let taps = starts + self.builder.iota(axis.taps) * Dim::from(dilation);
        match padding {
            PadCount::Include => taps.lt(pad.0 + size + pad.1),
            PadCount::Exclude => taps.ge(pad.0) & taps.lt(pad.0 + size),
        }
    }

    /// `[n, c, spatial..]` as `[n, windows.., c, taps..]`.
    fn pool_windows(self, axes: &[PoolAxis], fill: Expr<'g>) -> Expr<'g> {
        if self.rank() != axes.len() + 2 || axes.iter().any(|axis| axis.taps == 0 || axis.slide.dilation == 0)
        {
            return self.fail(format!("{} needs a window that is not empty on each spatial axis", self.ty()));
        }
        let counts: Vec<(Dim, Dim)> = (2..).zip(axes).map(|(at, axis)| axis.count(self.dim(at))).collect();
        let mut kept = self;
        let mut widths = Vec::new();
        for (at, (axis, &(_, excess))) in (2..).zip(axes.iter().zip(&counts)) {
            let skipped = (-axis.slide.pad.0).maximum(0);
            if skipped != Dim::ZERO {
                kept = kept.slice(at, skipped, kept.dim(at) - skipped);
            }
            widths.push((axis.slide.pad.0 + skipped, axis.slide.pad.1 + excess));
        }
        let widths: Vec<(Dim, Dim)> =
            [Slide::DENSE.pad].into_iter().chain(widths).chain([Slide::DENSE.pad]).collect();
        (1..).zip(axes.iter().zip(counts)).fold(
            kept.move_axis(1, -1).pad(&widths, fill),
            |x, (at, (axis, (count, _)))| {
                x.windows(at, axis.taps, axis.slide.stride, axis.slide.dilation)
                    .slice_span(at, Span::new(0, count))
            },
        )
    }
}

fn tap_axes(axes: &[PoolAxis]) -> Vec<isize> {
    (-(axes.len() as isize)..0).collect()
}

/// Whether windows are large and overlap so much that one pass for each axis is less work.
fn are_worth_separating(axes: &[PoolAxis]) -> bool {
    /// How many windows an element must be in.
    const LEAST_OVERLAP: usize = 16;
    let overlaps = axes.iter().map(|axis| axis.taps / axis.slide.stride.max(1));
    overlaps.clone().all(|overlap| overlap > 1)
        && axes.len() > 1
        && overlaps.fold(1, usize::saturating_mul) >= LEAST_OVERLAP
}
