//! The ops that work on one row at a time: reductions, scans, sorts, softmax and the norms.
//!
//! Invariant: a row's floats stay in `f64` until they are stored, which rounds them once.

use super::element::{order, real_binary};
use super::ops::stride;
use super::{Fault, binary};
use crate::{BinaryOp, DType, ReduceOp, Scalar, SortOrder, Tensor};

/// The position of each element of the box that spans `axes`, from the box's first element.
fn offsets(shape: &[usize], axes: impl Iterator<Item = usize>) -> Vec<usize> {
    axes.fold(vec![0], |offsets, axis| {
        let step = stride(shape, axis);
        offsets.iter().flat_map(|offset| (0..shape[axis]).map(move |i| offset + i * step)).collect()
    })
}

/// Where each row over `axes` starts, and where its elements lie from there.
fn rows(shape: &[usize], axes: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let others = (0..shape.len()).filter(|axis| !axes.contains(axis));
    (offsets(shape, others), offsets(shape, axes.iter().copied()))
}

pub(super) fn reduce(
    x: &Tensor,
    axes: &[usize],
    shape: &[usize],
    summarise: &dyn Fn(&[Scalar]) -> Scalar,
) -> Result<Tensor, Fault> {
    if x.is_empty() {
        return Ok(Tensor::from_fn(x.dtype(), shape, |_| summarise(&[]))?);
    }
    let (starts, offsets) = rows(x.shape(), axes);
    let row = |i: usize| offsets.iter().map(|offset| x.at(starts[i] + offset)).collect::<Vec<_>>();
    Ok(Tensor::from_fn(x.dtype(), shape, |i| summarise(&row(i)))?)
}

pub(super) fn along(
    x: &Tensor,
    axis: usize,
    dtype: DType,
    map: &dyn Fn(&[Scalar]) -> Vec<Scalar>,
) -> Result<Tensor, Fault> {
    let (starts, offsets) = rows(x.shape(), &[axis]);
    let mut elements = vec![Scalar::from_bits(dtype, 0); x.len()];
    for start in starts {
        let row: Vec<Scalar> = offsets.iter().map(|offset| x.at(start + offset)).collect();
        offsets.iter().zip(map(&row)).for_each(|(offset, element)| elements[start + offset] = element);
    }
    Ok(Tensor::from_fn(dtype, x.shape(), |i| elements[i])?)
}

pub(super) fn along_reals(x: &Tensor, axis: usize, map: &dyn Fn(&mut [f64])) -> Result<Tensor, Fault> {
    along(x, axis, x.dtype(), &|row| {
        let mut reals: Vec<f64> = row.iter().map(|element| element.to_f64()).collect();
        map(&mut reals);
        reals.into_iter().map(|real| Scalar::from_f64(DType::F64, real)).collect()
    })
}

/// One step of a reduction. A float total is kept in `f64`.
pub(super) fn accumulate(op: ReduceOp, total: Scalar, next: Scalar) -> Scalar {
    let wide = |x: Scalar| if x.dtype().is_float() { x.cast(DType::F64) } else { x };
    binary(op.binary(), wide(total), wide(next))
}

pub(super) fn combine(op: ReduceOp, dtype: DType, row: &[Scalar]) -> Scalar {
    row.iter().fold(op.identity(dtype), |total, &next| accumulate(op, total, next))
}

pub(super) fn mean(row: &[Scalar]) -> Scalar {
    Scalar::from_f64(DType::F64, combine(ReduceOp::Sum, DType::F64, row).to_f64() / row.len() as f64)
}

pub(super) fn scan(op: ReduceOp, dtype: DType, row: &[Scalar]) -> Vec<Scalar> {
    let mut total = op.identity(dtype);
    let step = |&next: &Scalar| {
        total = accumulate(op, total, next);
        total
    };
    row.iter().map(step).collect()
}

pub(super) fn argsort(row: &[Scalar], direction: SortOrder) -> Vec<Scalar> {
    let is_nan = |x: Scalar| x.to_f64().is_nan();
    let rising = |a: usize, b: usize| order(row[a], row[b]).unwrap_or(is_nan(row[a]).cmp(&is_nan(row[b])));
    let mut indices: Vec<usize> = (0..row.len()).collect();
    indices.sort_by(|&a, &b| if direction == SortOrder::Ascending { rising(a, b) } else { rising(b, a) });
    indices.into_iter().map(|index| Scalar::from_bits(DType::I64, index as u64)).collect()
}

/// Subtracts the greatest element, and returns the sum of the exponentials of what is left.
fn shift_by_greatest(row: &mut [f64]) -> f64 {
    let greatest = row.iter().fold(f64::NEG_INFINITY, |most, &x| real_binary(BinaryOp::Max, most, x));
    row.iter_mut().for_each(|x| *x -= greatest);
    row.iter().map(|&x| libm::exp(x)).sum()
}

pub(super) fn softmax(row: &mut [f64]) {
    let total = shift_by_greatest(row);
    row.iter_mut().for_each(|x| *x = libm::exp(*x) / total);
}

pub(super) fn log_softmax(row: &mut [f64]) {
    let total = libm::log(shift_by_greatest(row));
    row.iter_mut().for_each(|x| *x -= total);
}

pub(super) fn layer_norm(row: &mut [f64], epsilon: f64) {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    row.iter_mut().for_each(|x| *x -= mean);
    rms_norm(row, epsilon);
}

pub(super) fn rms_norm(row: &mut [f64], epsilon: f64) {
    let root = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64 + epsilon).sqrt();
    row.iter_mut().for_each(|x| *x /= root);
}
