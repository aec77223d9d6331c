//! The ops that move elements. They keep every bit, and test every position that they use.

use super::ops::stride;
use super::{Fault, rows};
use crate::{Bindings, Dim, ReduceOp, Scalar, Tensor, View};

pub(super) fn view(source: &Tensor, view: &View, sizes: &Bindings) -> Result<Tensor, Fault> {
    let mut result = Tensor::zeros(source.dtype(), &sizes.eval_shape(view.shape())?)?;
    let size = source.dtype().size_bytes();
    let (bytes, count) = (source.bytes(), source.len());
    for (element, position) in result.bytes_mut().chunks_exact_mut(size).zip(view.positions(sizes)?) {
        let position = usize::try_from(position).ok().filter(|&at| at < count).ok_or(Fault::OutOfBounds)?;
        element.copy_from_slice(&bytes[position * size..][..size]);
    }
    Ok(result)
}

/// The position in `data` that each of `indices` stands for.
fn addressed(data: &Tensor, indices: &Tensor, axis: usize) -> Result<Vec<usize>, Fault> {
    let (size, inner) = (data.shape()[axis], stride(data.shape(), axis));
    let block = indices.shape()[axis] * inner;
    let address = |(position, index): (usize, Scalar)| {
        let index = index.as_int().expect("indices are integers");
        let from_front = if index < 0 { index + size as i128 } else { index };
        let along = usize::try_from(from_front).ok().filter(|&along| along < size);
        Ok((position / block * size + along.ok_or(Fault::IndexOutOfRange { index, size })?) * inner
            + position % inner)
    };
    indices.iter().enumerate().map(address).collect()
}

pub(super) fn gather(data: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor, Fault> {
    let positions = addressed(data, indices, axis)?;
    Ok(Tensor::from_fn(data.dtype(), indices.shape(), |i| data.at(positions[i]))?)
}

pub(super) fn scatter(operands: &[&Tensor], axis: usize, combine: Option<ReduceOp>) -> Result<Tensor, Fault> {
    let (data, updates) = (operands[0], operands[2]);
    let mut elements: Vec<Scalar> = data.iter().collect();
    for (position, update) in addressed(data, operands[1], axis)?.into_iter().zip(updates.iter()) {
        elements[position] = combine.map_or(update, |op| rows::accumulate(op, elements[position], update));
    }
    Ok(Tensor::from_fn(data.dtype(), data.shape(), |i| elements[i])?)
}

/// Writes `patch` into `base`, from `start` along `axis`.
fn overwrite(base: &mut Tensor, patch: &Tensor, axis: usize, start: usize) {
    if patch.is_empty() {
        return;
    }
    let step = stride(base.shape(), axis) * base.dtype().size_bytes();
    let (base_block, patch_block) = (base.shape()[axis] * step, patch.shape()[axis] * step);
    for (to, from) in
        base.bytes_mut().chunks_exact_mut(base_block).zip(patch.bytes().chunks_exact(patch_block))
    {
        to[start * step..][..patch_block].copy_from_slice(from);
    }
}

pub(super) fn concat(pieces: &[&Tensor], axis: usize, shape: &[usize]) -> Result<Tensor, Fault> {
    let (mut result, mut start) = (Tensor::zeros(pieces[0].dtype(), shape)?, 0);
    for piece in pieces {
        overwrite(&mut result, piece, axis, start);
        start += piece.shape()[axis];
    }
    Ok(result)
}

pub(super) fn update(base: &Tensor, patch: &Tensor, axis: usize, start: i64) -> Result<Tensor, Fault> {
    let fits = |&start: &usize| start + patch.shape()[axis] <= base.shape()[axis];
    let start = usize::try_from(start).ok().filter(fits).ok_or(Fault::OutOfBounds)?;
    let mut result = base.as_ref().to_tensor()?;
    overwrite(&mut result, patch, axis, start);
    Ok(result)
}

pub(super) fn pad(
    x: &Tensor,
    fill: Scalar,
    widths: &[(Dim, Dim)],
    shape: &[usize],
    sizes: &Bindings,
) -> Result<Tensor, Fault> {
    let mut result = x.clone();
    for (axis, &(before, _)) in widths.iter().enumerate().filter(|&(axis, _)| shape[axis] != x.shape()[axis])
    {
        let grown = [&shape[..=axis], &x.shape()[axis + 1..]].concat();
        result = update(&Tensor::from_fn(x.dtype(), &grown, |_| fill)?, &result, axis, sizes.eval(before)?)?;
    }
    Ok(result)
}
