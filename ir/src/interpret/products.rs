//! Matmul, convolution and attention, as plain loops over `f64` or wrapping integers.
//!
//! Invariant: every sum starts from 0 and takes its terms in order, zeros of padding included.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use super::ops::unravel;
use super::{Fault, rows};
use crate::{AttentionSpec, Bindings, ConvSpec, DType, Scalar, Tensor};

/// What products are summed in. The low bits of a `u64` are right for every integer dtype.
trait Wide: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    fn widen(element: Scalar) -> Self;
    fn narrow(self, dtype: DType) -> Scalar;
}

impl Wide for f64 {
    fn widen(element: Scalar) -> f64 {
        element.to_f64()
    }

    fn narrow(self, dtype: DType) -> Scalar {
        Scalar::from_f64(dtype, self)
    }
}

impl Wide for Wrapping<u64> {
    fn widen(element: Scalar) -> Self {
        Wrapping(element.cast(DType::U64).bits())
    }

    fn narrow(self, dtype: DType) -> Scalar {
        Scalar::from_bits(dtype, self.0)
    }
}

fn load<T: Wide>(tensor: &Tensor) -> Vec<T> {
    tensor.iter().map(T::widen).collect()
}

fn store<T: Wide>(elements: &[T], dtype: DType, shape: &[usize]) -> Result<Tensor, Fault> {
    // Sums of no terms were never computed.
    Ok(Tensor::from_fn(dtype, shape, |i| elements.get(i).copied().unwrap_or_default().narrow(dtype))?)
}

fn dot<T: Wide>(a: &[T], b: &[T]) -> T {
    a.iter().zip(b).fold(T::default(), |sum, (&a, &b)| sum + a * b)
}

fn add_multiple<T: Wide>(sums: &mut [T], factor: T, terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + factor * term);
}

fn last<const N: usize>(tensor: &Tensor) -> [usize; N] {
    *tensor.shape().last_chunk().expect("the typing rule asks for this rank")
}

pub(super) fn matmul(a: &Tensor, b: &Tensor, dtype: DType, shape: &[usize]) -> Result<Tensor, Fault> {
    if dtype.is_float() {
        store(&multiply::<f64>(a, b), dtype, shape)
    } else {
        store(&multiply::<Wrapping<u64>>(a, b), dtype, shape)
    }
}

/// The product, which has elements; or nothing if the inner size is 0.
fn multiply<T: Wide>(a: &Tensor, b: &Tensor) -> Vec<T> {
    /// Rows that share one pass over `b`, which is what bounds the time.
    const ROWS: usize = 16;
    let ([m, k], [n]) = (last(a), last(b));
    if k == 0 {
        return Vec::new();
    }
    let (a, b) = (load::<T>(a), load::<T>(b));
    let mut product = vec![T::default(); a.len() / k * n];
    let batches = a.chunks(m * k).zip(b.chunks(k * n).cycle()).zip(product.chunks_mut(m * n));
    for ((a, b), product) in batches {
        for (a, product) in a.chunks(ROWS * k).zip(product.chunks_mut(ROWS * n)) {
            for (inner, b_row) in b.chunks(n).enumerate() {
                a.chunks(k)
                    .zip(product.chunks_mut(n))
                    .for_each(|(a, sums)| add_multiple(sums, a[inner], b_row));
            }
        }
    }
    product
}

pub(super) fn biased_matmul(operands: &[&Tensor], alpha: f64, beta: f64) -> Result<Tensor, Fault> {
    let (bias, product) = (operands[0], multiply::<f64>(operands[1], operands[2]));
    Ok(Tensor::from_fn(bias.dtype(), bias.shape(), |i| {
        let scaled = alpha * product.get(i).copied().unwrap_or(0.0);
        (if beta == 0.0 { scaled } else { beta * bias.at(i).to_f64() + scaled }).narrow(bias.dtype())
    })?)
}

pub(super) fn conv(
    x: &Tensor,
    weights: &Tensor,
    spec: &ConvSpec,
    shape: &[usize],
    sizes: &Bindings,
) -> Result<Tensor, Fault> {
    let before = sizes.eval_shape(&spec.slides.iter().map(|slide| slide.pad.0).collect::<Vec<_>>())?;
    if spec.out.is_float() {
        store(&convolve::<f64>(x, weights, spec, &before, shape), spec.out, shape)
    } else {
        store(&convolve::<Wrapping<u64>>(x, weights, spec, &before, shape), spec.out, shape)
    }
}

fn convolve<T: Wide>(
    x: &Tensor,
    weights: &Tensor,
    spec: &ConvSpec,
    before: &[usize],
    shape: &[usize],
) -> Vec<T> {
    if weights.is_empty() {
        return Vec::new();
    }
    let rank = spec.slides.len();
    let ([channels], [depth]) = (last(x), last(weights));
    let (window, pixels) = (&weights.shape()[1..=rank], &shape[..=rank]);
    let taps: Vec<Vec<usize>> = (0..window.iter().product()).map(|tap| unravel(tap, window)).collect();
    let (elements, filters, padding) = (load::<T>(x), load::<T>(weights), vec![T::default(); channels]);
    let (mut result, mut patch) = (Vec::new(), Vec::new());
    for pixel in (0..pixels.iter().product()).map(|pixel| unravel(pixel, pixels)) {
        let source = |tap: &Vec<usize>| {
            let position = spec.slides.iter().enumerate().try_fold(pixel[0], |position, (axis, slide)| {
                let size = x.shape()[axis + 1];
                let index = (pixel[axis + 1] * slide.stride + tap[axis] * slide.dilation)
                    .checked_sub(before[axis])?;
                (index < size).then_some(position * size + index)
            });
            position.map_or(&padding[..], |position| &elements[position * channels..][..channels])
        };
        let sources: Vec<&[T]> = taps.iter().map(source).collect();
        for (group, filters) in filters.chunks(filters.len() / spec.groups).enumerate() {
            patch.clear();
            sources.iter().for_each(|source| patch.extend_from_slice(&source[group * depth..][..depth]));
            result.extend(filters.chunks(patch.len()).map(|filter| dot(&patch, filter)));
        }
    }
    result
}

pub(super) fn conv_transposed(
    x: &Tensor,
    weights: &Tensor,
    spec: &ConvSpec,
    shape: &[usize],
    sizes: &Bindings,
) -> Result<Tensor, Fault> {
    let cuts: Vec<i64> = spec.slides.iter().map(|slide| sizes.eval(slide.pad.0)).collect::<Result<_, _>>()?;
    if spec.out.is_float() {
        store(&spread::<f64>(x, weights, spec, &cuts, shape), spec.out, shape)
    } else {
        store(&spread::<Wrapping<u64>>(x, weights, spec, &cuts, shape), spec.out, shape)
    }
}

fn spread<T: Wide>(x: &Tensor, weights: &Tensor, spec: &ConvSpec, cuts: &[i64], shape: &[usize]) -> Vec<T> {
    if weights.is_empty() {
        return Vec::new();
    }
    let [channels, filters, window @ ..] = weights.shape() else {
        unreachable!("the typing rule asks for more")
    };
    let (pixels, depth) = (&shape[..=window.len()], channels / spec.groups);
    let taps: Vec<Vec<usize>> = (0..window.iter().product()).map(|tap| unravel(tap, window)).collect();
    let (elements, factors) = (load::<T>(x), load::<T>(weights));
    // The pixel that a tap carries to a result, if any.
    let source = |result: &[usize], tap: &[usize]| {
        let mut position = result[0];
        for (axis, slide) in spec.slides.iter().enumerate() {
            let (size, stride) = (x.shape()[axis + 1], slide.stride as i64);
            let origin = result[axis + 1] as i64 + cuts[axis] - (tap[axis] * slide.dilation) as i64;
            let index = usize::try_from(origin / stride).ok().filter(|&index| index < size)?;
            if origin % stride != 0 {
                return None;
            }
            position = position * size + index;
        }
        Some(&elements[position * channels..][..*channels])
    };
    let mut results = Vec::new();
    for result in (0..pixels.iter().product()).map(|pixel| unravel(pixel, pixels)) {
        let mut sums = vec![T::default(); filters * spec.groups];
        for (number, tap) in taps.iter().enumerate() {
            for (channel, &element) in source(&result, tap).unwrap_or_default().iter().enumerate() {
                for (filter, sum) in sums[channel / depth * filters..][..*filters].iter_mut().enumerate() {
                    *sum = *sum + element * factors[(channel * filters + filter) * taps.len() + number];
                }
            }
        }
        results.extend(sums);
    }
    results
}

pub(super) fn attention(operands: &[&Tensor], spec: AttentionSpec, shape: &[usize]) -> Result<Tensor, Fault> {
    let ([heads, queries, depth], [groups, keys, width]) = (last(operands[0]), last(operands[2]));
    let (dtype, mask) = (operands[0].dtype(), operands.get(3));
    let [q, k, v] = [0, 1, 2].map(|operand| load::<f64>(operands[operand]));
    let mut result = vec![0.0; Tensor::zeros(dtype, shape)?.len()];
    for (row, sums) in result.chunks_mut(width).enumerate() {
        let first_key = row / queries / (heads / groups) * keys;
        let seen = if spec.causal { (row % queries + keys + 1).saturating_sub(queries) } else { keys };
        let score = |key: usize| {
            let product = dot(&q[row * depth..][..depth], &k[(first_key + key) * depth..][..depth]);
            let bias = mask.map_or(0.0, |mask| mask.at(row * keys + key).to_f64());
            let scaled = if spec.mask_fills && bias != 0.0 { 0.0 } else { spec.scale.get() * product };
            (scaled + bias).narrow(dtype.widened()).to_f64()
        };
        let mut weights: Vec<f64> = (0..seen).map(score).collect();
        rows::softmax(&mut weights);
        for (key, weight) in weights.into_iter().enumerate() {
            let weight = if spec.zero_nan_rows && weight.is_nan() { 0.0 } else { weight };
            add_multiple(sums, weight, &v[(first_key + key) * width..][..width]);
        }
        // A query that sees none of the keys is a fully masked row.
        if seen == 0 && keys > 0 && !spec.zero_nan_rows {
            sums.fill(f64::NAN);
        }
    }
    store(&result, dtype, shape)
}
