//! The order in which the axes of a tensor lie in memory.

use tensmith_ir::{Arrange, Dim, Layer, View};

/// The axes from the largest stride to the smallest. An axis of stride 0 keeps its position.
pub(crate) fn memory_order(layer: &Layer) -> Vec<usize> {
    // Any size above 1 for the symbols ranks the strides of a real tensor correctly.
    let magnitude =
        |stride: Dim| stride.substitute(&|_| Some(64.into())).as_const().map_or(u64::MAX, i64::unsigned_abs);
    let moves = |axis: &usize| layer.strides[*axis] != Dim::ZERO;
    let mut order: Vec<usize> = (0..layer.shape.len()).collect();
    let mut moving: Vec<usize> = order.iter().copied().filter(moves).collect();
    moving.arrange_by_key(|&axis| std::cmp::Reverse(magnitude(layer.strides[axis])));
    order.iter_mut().filter(|axis| moves(axis)).zip(moving).for_each(|(slot, axis)| *slot = axis);
    order
}

/// The dense layout of `shape` whose axes are in the same order in memory as those of `model`.
pub(crate) fn layout_like(shape: &[Dim], model: &View) -> View {
    let ordered = model.split_until_affine().map(|(parts, part_of)| {
        // An axis that is in several parts ranks by its innermost.
        let mut strides = vec![Dim::ZERO; shape.len()];
        for (&axis, &stride) in part_of.iter().zip(&parts.strides).filter(|(_, stride)| **stride != Dim::ZERO)
        {
            strides[axis] = stride;
        }
        View::permutation(shape, &memory_order(&Layer { shape: shape.to_vec(), strides, ..parts }))
    });
    ordered.and_then(|ordered| ordered.inverse(shape)).unwrap_or_else(|| View::contiguous(shape))
}
