//! Sums of a convolution's results, and convolutions of upsampled images, with less arithmetic.
//!
//! A sum over a whole axis becomes one sum of pixels for each tap. A sliding sum widens the filter instead.
//!
//! Invariant: no pixel meets a tap, not even one of weight 0, unless it reached that result before.

use super::Reduction;
use super::transposed::{by_group, filters_first};
use crate::ReducedDim::{Drop, Keep};
use crate::{ConvSpec, Dim, Expr, Slide, Span, WindowAxis};

/// Whether a convolution is the ordinary or the transposed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    Forward,
    Transposed,
}

/// Why the work cannot move.
type Declined = &'static str;

/// An ordinary convolution that is being adapted, axis by axis. Both operands have their channels last.
struct Operands<'g> {
    x: Expr<'g>,
    weights: Expr<'g>,
    reduction: Reduction,
    /// Whether some tap may meet a zero that stands for no pixel.
    has_idle_taps: bool,
}

/// One spatial axis of a convolution, and of the windows over its result, with every step known.
#[derive(Clone, Copy)]
struct Axis {
    at: isize,
    taps: i64,
    stride: i64,
    dilation: i64,
    /// The padding of an ordinary convolution, or what is cut off a transposed one.
    before: i64,
    window: WindowAxis,
    start: i64,
    window_stride: i64,
    window_dilation: i64,
}

/// Tap `t` takes pixel `i` into a sum if `i · per_pixel + t · per_tap - first` is one of `terms` multiples of `gap`.
struct Reach {
    per_pixel: i64,
    per_tap: i64,
    first: i64,
    gap: i64,
    terms: Dim,
}

impl<'g> Expr<'g> {
    /// The sum or the mean of each window over a convolution of this value.
    pub(crate) fn pooled_conv(
        self,
        weights: Expr<'g>,
        spec: &ConvSpec,
        direction: Direction,
        pooling: (Reduction, &[WindowAxis]),
    ) -> Result<Expr<'g>, Declined> {
        let (sums, has_idle_taps) = self.pooled_with_zeros(weights, spec, direction, pooling)?;
        if direction == Direction::Forward
            || !has_idle_taps
            || !weights.dtype().is_float()
            || self.builder.status().is_err()
        {
            return Ok(sums);
        }
        // A transposed convolution has no terms with zeros. So the weights that are not finite are kept
        // from those, and an image of ones finds the sums that they do reach.
        let is_finite = weights.abs().lt(f64::INFINITY);
        let (sums, _) = self.pooled_with_zeros(is_finite.select(weights, 0), spec, direction, pooling)?;
        let marks = by_group((!is_finite).cast(weights.dtype()), spec.groups).sum(&[1], Drop);
        let image = [&[Dim::ONE], &self.shape()[1..self.rank() - 1], &[spec.groups.into()]].concat();
        let windows = [&[WindowAxis::elements(Dim::ONE)], &pooling.1[1..]].concat();
        let ones = self.scalar_like(1.0).broadcast(image);
        let (reached, _) = ones.pooled_with_zeros(marks, spec, direction, (pooling.0, &windows))?;
        Ok(reached.eq(0).select(sums, f64::NAN))
    }

    /// The same if taps that meet no pixel met zeros, and whether there may be such taps.
    fn pooled_with_zeros(
        self,
        weights: Expr<'g>,
        spec: &ConvSpec,
        direction: Direction,
        (reduction, windows): (Reduction, &[WindowAxis]),
    ) -> Result<(Expr<'g>, bool), Declined> {
        let [batch, spatial @ .., channels] = windows else {
            return Err("the windows are not over an image");
        };
        let weights =
            if direction == Direction::Transposed { filters_first(weights, spec.groups) } else { weights };
        if spec.groups > 1 && *channels != WindowAxis::elements(weights.dim(0)) {
            return Err("the windows span channels, and the convolution has groups");
        }
        let mut operands = Operands {
            x: self.pool_along(reduction, &[(0, *batch)]),
            weights: weights.pool_along(reduction, &[(0, *channels)]),
            reduction,
            has_idle_taps: false,
        };
        let mut slides = Vec::new();
        for (at, (slide, &window)) in (1..).zip(spec.slides.iter().zip(spatial)) {
            let axis =
                Axis::new(at, weights.dim(at), slide, window).ok_or("a step or a padding is not known")?;
            if direction == Direction::Transposed && !(axis.before >= 0 && slide.pad.1.at_least(0).is_yes()) {
                return Err("the result is extended with zeros");
            }
            slides.push(match direction {
                _ if window.count == Dim::ONE && window.taps != Dim::ONE => {
                    operands.sum_for_each_tap(axis, direction)
                }
                Direction::Forward => operands.widen_filter(axis)?,
                Direction::Transposed => operands.keep_one_phase(axis)?,
            });
        }
        let spec = ConvSpec { slides, ..*spec };
        let sums = operands
            .x
            .product_in_parts(operands.weights, |x, weights| x.conv_channels_last(weights, spec.clone()));
        let cut = |sums: Expr<'g>, (at, window): (isize, &WindowAxis)| {
            sums.slice_span(at, Span::new(0, window.count))
        };
        Ok(((1..).zip(spatial).fold(sums, cut), operands.has_idle_taps || spec.is_padded()))
    }

    /// The convolution, with stride and dilation 1, of this image with each pixel repeated `factors` times.
    pub(crate) fn upsampled_conv(self, weights: Expr<'g>, factors: &[usize], spec: &ConvSpec) -> Expr<'g> {
        let mut kernel = weights.widen();
        let mut slides = Vec::new();
        for (at, (slide, &factor)) in (1..).zip(spec.slides.iter().zip(factors)) {
            let reach = weights.dim(at) - 1;
            kernel = kernel.flip(at).smeared(at, factor as i64, 1);
            slides.push(Slide {
                stride: factor,
                dilation: 1,
                pad: (reach - slide.pad.0, reach - slide.pad.1),
            });
        }
        let inputs_first = by_group(kernel.cast(weights.dtype()), spec.groups).move_axis(-1, 1);
        let shape = [&[self.dim(-1)], &inputs_first.shape()[2..]].concat();
        self.conv_transposed(inputs_first.reshape(shape), ConvSpec { slides, ..*spec })
    }

    /// The sum of `copies` of this filter, each `step` taps further along `axis`.
    fn smeared(self, axis: isize, copies: i64, step: i64) -> Expr<'g> {
        if copies == 1 {
            return self;
        }
        let g = self.builder;
        let taps = self.dim(axis);
        let margin = Dim::from((copies - 1) * step);
        let shifts = g.iota(taps + margin).unsqueeze(1) - g.iota(taps);
        self.summed_where(axis, is_among_multiples(shifts, copies.into(), step))
    }

    /// For each row of the matrix `meets`, the sum of the elements along `axis` that it marks.
    fn summed_where(self, axis: isize, meets: Expr<'g>) -> Expr<'g> {
        let meets = (axis + 1..self.rank() as isize).fold(meets, |meets, _| meets.unsqueeze(-1));
        meets.select(self.unsqueeze(axis), 0).sum(&[axis + 1], Drop)
    }
}

/// Whether each offset is one of the first `count` multiples of `gap`, from 0.
fn is_among_multiples(offsets: Expr<'_>, count: Dim, gap: i64) -> Expr<'_> {
    let is_inside = offsets.ge(0) & offsets.le((count - 1) * gap);
    if gap > 1 { is_inside & (offsets % Dim::from(gap)).eq(0) } else { is_inside }
}

impl Axis {
    fn new(at: isize, taps: Dim, slide: &Slide, window: WindowAxis) -> Option<Axis> {
        // Products of three such numbers cannot overflow.
        let small = |size: Dim| size.as_const().filter(|size| size.abs() < 1 << 20);
        Some(Axis {
            at,
            taps: small(taps)?,
            stride: small(slide.stride.into())?,
            dilation: small(slide.dilation.into())?,
            before: small(slide.pad.0)?,
            window,
            start: small(window.start)?,
            window_stride: small(window.stride)?,
            window_dilation: small(window.dilation)?,
        })
    }
}

impl<'g> Operands<'g> {
    /// For one window: the axis of the image becomes one pixel for each tap, the sum of those that the tap meets.
    fn sum_for_each_tap(&mut self, axis: Axis, direction: Direction) -> Slide {
        let Axis { at, stride, dilation, before, start, window_dilation, .. } = axis;
        let terms = axis.window.taps;
        let reach = match direction {
            Direction::Forward => {
                let first = start * stride - before;
                Reach { per_pixel: 1, per_tap: -dilation, first, gap: window_dilation * stride, terms }
            }
            Direction::Transposed => Reach {
                per_pixel: stride,
                per_tap: dilation,
                first: start + before,
                gap: window_dilation,
                terms,
            },
        };
        self.has_idle_taps |= !reach.has_every_tap(self.x.dim(at), axis.taps);
        let g = self.x.builder();
        let (pixels, positions) = reach.with_middle_summed(self.x, at, axis.taps);
        let taps = g.iota(axis.taps).unsqueeze(1) * Dim::from(reach.per_tap);
        let offsets = positions * Dim::from(reach.per_pixel) + taps - Dim::from(reach.first);
        let sums = pixels.summed_where(at, is_among_multiples(offsets, terms, reach.gap));
        self.x = self.averaged(sums, terms);
        Slide::DENSE
    }

    /// For sliding windows over an ordinary convolution: the filter becomes the sum of one copy for each term.
    fn widen_filter(&mut self, axis: Axis) -> Result<Slide, Declined> {
        let distance = axis.window_dilation * axis.stride;
        if axis.window.taps != Dim::ONE && distance % axis.dilation != 0 {
            return Err("the taps of a window's terms do not line up");
        }
        self.smear_filter(axis, distance / axis.dilation)?;
        let first = axis.start * axis.stride - axis.before;
        self.slide_from(axis, first, axis.stride * axis.window_stride, axis.dilation)
    }

    /// The same over a transposed convolution. Its windows must all start in one phase, which is an ordinary one.
    fn keep_one_phase(&mut self, axis: Axis) -> Result<Slide, Declined> {
        let Axis { at, stride, .. } = axis;
        let is_one_window = axis.window.count == Dim::ONE;
        if axis.dilation != 1 || (axis.window_stride % stride != 0 && !is_one_window) {
            return Err("the windows start in different phases");
        }
        let taps = self.smear_filter(axis, axis.window_dilation)?;
        let position = axis.start + axis.before + taps - axis.taps;
        let phase = position % stride;
        if phase >= taps {
            return Err("the windows get no tap");
        }
        let kept = (taps - phase + stride - 1) / stride;
        let backwards = Span { start: (phase + (kept - 1) * stride).into(), len: kept.into(), step: -stride };
        self.weights = self.weights.slice_span(at, backwards);
        self.slide_from(axis, position / stride - (kept - 1), (axis.window_stride / stride).max(1), 1)
    }

    /// Adds up a copy of the filter for each term of a window, and gives the new number of taps.
    fn smear_filter(&mut self, axis: Axis, step: i64) -> Result<i64, Declined> {
        let terms = axis.window.taps.as_const().filter(|terms| (1..1 << 20).contains(terms));
        let terms = terms.ok_or("the size of a window is not known")?;
        if terms > 1 && step > axis.taps {
            return Err("the filter would have holes");
        }
        self.weights = self.averaged(self.weights.smeared(axis.at, terms, step), terms.into());
        Ok(axis.taps + (terms - 1) * step)
    }

    /// A slide whose first tap is on pixel `first`, with enough padding for every window.
    fn slide_from(&mut self, axis: Axis, first: i64, stride: i64, dilation: i64) -> Result<Slide, Declined> {
        let size = self.x.dim(axis.at);
        if first > 0 {
            if !size.at_least(first).is_yes() {
                return Err("the first window may lie in the padding");
            }
            self.x = self.x.slice_span(axis.at, Span::new(first, size - first));
        }
        let end = (axis.window.count - 1) * stride + (self.weights.dim(axis.at) - 1) * dilation + first + 1;
        let excess = (end - size).maximum(0);
        // A padding that is a plain number suits every method, and any windows that it adds are cut off.
        let most = i64::try_from(excess.range().1).ok().filter(|&most| most < 1 << 20);
        let after = most.map_or(excess, Dim::from);
        Ok(Slide {
            stride: stride as usize,
            dilation: dilation as usize,
            pad: ((-first).max(0).into(), after),
        })
    }

    fn averaged(&self, sums: Expr<'g>, terms: Dim) -> Expr<'g> {
        let divides = self.reduction == Reduction::Mean && terms != Dim::ONE;
        if divides { sums / sums.builder().size(terms).cast(sums.dtype()) } else { sums }
    }
}

impl Reach {
    /// Whether each tap is known to take some pixel.
    fn has_every_tap(&self, pixels: Dim, taps: i64) -> bool {
        let (Some(pixels), Some(terms)) = (pixels.as_const(), self.terms.as_const()) else { return false };
        let takes_a_pixel = |tap: i64| {
            let least = self.first - tap * self.per_tap;
            let pixel = (least + self.per_pixel - 1).div_euclid(self.per_pixel).max(0);
            pixel < pixels && pixel * self.per_pixel - least < terms
        };
        self.gap == 1 && (0..taps).all(takes_a_pixel)
    }

    /// `x` with the pixels along `at` that all taps treat alike added up, so that it is read once and not once for
    /// each tap. The second result has, for each pixel that is left, the position of one that it stands for.
    fn with_middle_summed<'g>(&self, x: Expr<'g>, at: isize, taps: i64) -> (Expr<'g>, Expr<'g>) {
        let g = x.builder();
        let whole = (x, g.iota(x.dim(at)));
        let (Some(size), Some(terms)) = (x.dim(at).as_const(), self.terms.as_const()) else { return whole };
        let last_tap = (taps - 1) * self.per_tap;
        let least = self.first - last_tap.min(0);
        let most = (terms - 1).saturating_mul(self.gap).saturating_add(self.first - last_tap.max(0));
        let start = (least + self.per_pixel - 1).div_euclid(self.per_pixel).max(0);
        let end = (most.div_euclid(self.per_pixel) + 1).min(size);
        let periods = (end - start) / self.gap;
        if periods < 2 {
            return whole;
        }
        let end = start + periods * self.gap;
        let middle = x.slice(at, start, end - start).unflatten(at, &[periods.into(), self.gap.into()]);
        let sums = middle.sum(&[at], Keep).squeeze(at);
        let mut pieces = vec![x.slice(at, 0, start), sums, x.slice(at, end, size - end)];
        pieces.retain(|piece| piece.dim(at) != Dim::ZERO);
        let pixels = g.concat(at, &pieces);
        let index = g.iota(pixels.dim(at));
        let skipped = Dim::from((periods - 1) * self.gap);
        (pixels, index.lt(Dim::from(start + self.gap)).select(index, index + skipped))
    }
}
