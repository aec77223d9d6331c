//! Finds the convolutions and matmuls whose operands are both computed from bytes, however a model spells that, and
//! multiplies the bytes. Zero points and scales are applied to the sums.
//!
//! An operand is `cast(bytes - zero)` times any number of scales, under any views. The left one has the same zero
//! point and scales throughout, and the right one for each column.
//!
//! Invariant: no sum can overflow once the zero points are taken off, so that terms which wrap on the way do no harm.

use std::sync::Arc;

use tensmith_ir::{BinaryOp, ConvSpec, DType, Dim, Expr, Numerics, Op, ReduceOp, Slide};

use super::codes::Level;
use super::integers::{Range, range, splat};
use super::{Decomposer, under_view};

/// The most terms of size 255 * 255 that an `i32` can sum.
const DEEPEST_SUM: i64 = 33_025;
/// The operand's own, and those that rules have moved there.
const MOST_SCALES: usize = 3;
/// Weights of no more values than this take less memory as [codes](super::codes).
const MOST_NARROW_VALUES: i128 = 16;

/// Along which axes the parameters of an operand may vary.
#[derive(Clone, Copy)]
enum Varying {
    Nowhere,
    Along(usize),
}

/// Each parameter has rank 0, or is a list with an entry for each column.
struct Bytes<'g> {
    codes: Expr<'g>,
    /// Of the codes' dtype.
    zero: Option<Expr<'g>>,
    scales: Vec<Expr<'g>>,
}

impl<'g> Decomposer<'g, '_> {
    /// The result of `op`, if it is a product that the CPU can make of bytes.
    pub(super) fn in_bytes(&self, op: &Op, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        let (&[left, right], false) = (operands, self.target.is_gpu()) else { return None };
        let column_axis = match op {
            Op::Conv(spec) if spec.out == DType::F32 => 0,
            Op::MatMul { out: DType::F32 } if right.rank() == 2 => 1,
            _ => return None,
        };
        let x = self.bytes(left, Varying::Nowhere, MOST_SCALES)?;
        let weights = self.bytes(right, Varying::Along(column_axis), MOST_SCALES)?;
        let mut summed_axes = right.shape();
        summed_axes.remove(column_axis);
        let fits = Dim::product(&summed_axes).at_most(DEEPEST_SUM).is_yes();
        // Without scales the sums are exact, and are rounded once, as the interpreter rounds them.
        let is_allowed =
            self.numerics > Numerics::Exact || (x.scales.is_empty() && weights.scales.is_empty());
        if !fits || !is_allowed {
            return None;
        }
        let sums = match op {
            Op::Conv(spec) => self.convolved_bytes(&x, &weights, spec)?,
            _ => self.multiplied_bytes(&x, &weights)?,
        };
        let scale = x.scales.iter().chain(&weights.scales).copied().reduce(|a, b| a * b);
        Some(scale.map_or(sums.cast(DType::F32), |scale| sums.cast(DType::F32) * scale))
    }

    fn multiplied_bytes(&self, x: &Bytes<'g>, weights: &Bytes<'g>) -> Option<Expr<'g>> {
        let values = range(weights.codes)?;
        if values.high - values.low < MOST_NARROW_VALUES {
            return None;
        }
        let product = Op::MatMul { out: DType::I32 };
        let sums = self.contraction(&product, &[x.codes, weights.codes], DType::I32)?;
        let row_totals = || self.total(x.codes, &[x.codes.rank() - 1]);
        Some(self.centred_sums(sums, x.zero, weights.codes.transpose(0, 1), weights.zero, row_totals))
    }

    fn convolved_bytes(&self, x: &Bytes<'g>, weights: &Bytes<'g>, spec: &ConvSpec) -> Option<Expr<'g>> {
        // The padding stands for a real 0, so it holds the zero point.
        let mut spec = ConvSpec { out: DType::I32, ..spec.clone() };
        let mut padded = x.codes;
        if spec.is_padded() && (x.zero.is_some() || weights.zero.is_some()) {
            let none = Slide::DENSE.pad;
            let pads = spec.slides.iter_mut().map(|slide| std::mem::replace(&mut slide.pad, none));
            let widths: Vec<(Dim, Dim)> = [none].into_iter().chain(pads).chain([none]).collect();
            padded = padded.pad(&widths, x.zero.unwrap_or(padded.scalar_like(0.0)));
        }
        let sums =
            self.contraction(&Op::Conv(Arc::new(spec.clone())), &[padded, weights.codes], DType::I32)?;
        let window_totals = || self.window_totals(padded, weights.codes, &spec);
        Some(self.centred_sums(sums, x.zero, weights.codes, weights.zero, window_totals))
    }

    /// For each output of an unpadded convolution, the sum of the bytes that it reads.
    fn window_totals(&self, x: Expr<'g>, filters: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
        let rank = x.rank();
        let by_groups = x.unflatten(-1, &[spec.groups.into(), filters.dim(-1)]);
        let mut windows = self.total(by_groups, &[rank]).squeeze(-1);
        for (axis, slide) in (1..).zip(&spec.slides) {
            windows = windows.windows(axis, filters.dim(axis), slide.stride, slide.dilation);
        }
        let taps: Vec<usize> = (rank..windows.rank()).collect();
        let totals = self.total(windows, &taps).reshape(&windows.shape()[..rank]);
        totals.repeat_each(-1, filters.dim(0).floor_div(spec.groups))
    }

    /// The sums of `(x - zero) * (weights - weights_zero)`, from those of `x * weights` and of `x`. The weights have
    /// their columns first.
    fn centred_sums(
        &self,
        mut sums: Expr<'g>,
        zero: Option<Expr<'g>>,
        weights: Expr<'g>,
        weights_zero: Option<Expr<'g>>,
        totals_of_x: impl FnOnce() -> Expr<'g>,
    ) -> Expr<'g> {
        if let Some(zero) = zero {
            let summed: Vec<usize> = (1..weights.rank()).collect();
            let mut totals = self.total(weights, &summed).flatten();
            if let Some(weights_zero) = weights_zero {
                let depth = self.g.size(Dim::product(&weights.shape()[1..])).cast(DType::I32);
                totals = totals - weights_zero.cast(DType::I32) * depth;
            }
            sums = sums - totals * zero.cast(DType::I32);
        }
        weights_zero.map_or(sums, |weights_zero| sums - totals_of_x() * weights_zero.cast(DType::I32))
    }

    fn total(&self, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        self.reduce(ReduceOp::Sum, x.cast(DType::I32), axes)
    }

    fn bytes(&self, x: Expr<'g>, varying: Varying, most_scales: usize) -> Option<Bytes<'g>> {
        if x.dtype() != DType::F32 {
            return None;
        }
        let (base, view) = under_view(x);
        match base.definition()? {
            (Op::Binary(BinaryOp::Mul), factors) => {
                let scaled = |rest: Expr<'g>, scale: Expr<'g>| {
                    let scale = parameter(scale.view(view.clone()), varying)?;
                    let mut bytes =
                        self.bytes(rest.view(view.clone()), varying, most_scales.checked_sub(1)?)?;
                    bytes.scales.push(scale);
                    Some(bytes)
                };
                scaled(factors[0], factors[1]).or_else(|| scaled(factors[1], factors[0]))
            }
            (Op::Cast(_) | Op::Binary(BinaryOp::Sub), _) => {
                let Level { codes, zero, table: None, .. } = self.level(x)? else { return None };
                if !matches!(codes.dtype(), DType::I8 | DType::U8) {
                    return None;
                }
                let zero = match zero.filter(|&zero| splat(zero) != Some(0.0)) {
                    Some(zero) => Some(parameter(as_bytes(zero, codes.dtype())?, varying)?),
                    None => None,
                };
                Some(Bytes { codes, zero, scales: Vec::new() })
            }
            _ => None,
        }
    }
}

/// The distinct values of `x`, if it is seen to vary no more than it may.
fn parameter(x: Expr<'_>, varying: Varying) -> Option<Expr<'_>> {
    let (base, view) = under_view(x);
    if base.ty().element_count() == Dim::ONE {
        return Some(base.item());
    }
    let Varying::Along(kept) = varying else { return None };
    let mut others = (0..x.rank()).rev().filter(|&axis| axis != kept);
    others.try_fold(x, |line, axis| {
        let size = x.dim(axis as isize);
        let repeats = size == Dim::ONE || view.top().strides[axis] == Dim::ZERO;
        (repeats && size.at_least(1).is_yes()).then(|| line.at(axis as isize, 0))
    })
}

/// `x` in `dtype`, if that is seen to hold each of its values.
fn as_bytes(x: Expr<'_>, dtype: DType) -> Option<Expr<'_>> {
    let (base, view) = under_view(x);
    if let Some(value) = splat(x) {
        let is_held = value.fract() == 0.0 && Range { low: value as i128, high: value as i128 }.fits(dtype);
        return is_held.then(|| x.builder().scalar(dtype, value).view(view));
    }
    let integers = match base.definition()? {
        (Op::Cast(wide), sources) if range(sources[0]).is_some_and(|range| range.fits(wide)) => sources[0],
        _ => base,
    };
    range(integers)?.fits(dtype).then(|| integers.cast(dtype).view(view))
}
