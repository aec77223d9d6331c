//! Recognises the familiar kinds of view, given the shape of the source.

use super::{Layer, View, contiguous_strides};
use crate::Dim;

/// The indices `start`, `start + step`, ... of one axis, `len` of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Span {
    pub start: Dim,
    pub len: Dim,
    pub step: i64,
}

impl Span {
    /// `len` consecutive indices from `start`.
    pub fn new(start: impl Into<Dim>, len: impl Into<Dim>) -> Span {
        Span { start: start.into(), len: len.into(), step: 1 }
    }
}

impl View {
    /// Whether the view reads positions 0, 1, 2, ... in order. The source may have more.
    pub fn is_contiguous(&self) -> bool {
        *self == View::contiguous(self.shape())
    }

    /// Whether the view holds all of `source`, in the same order.
    pub fn is_reshape(&self, source: &[Dim]) -> bool {
        self.is_contiguous() && Dim::product(source) == Dim::product(self.shape())
    }

    /// Whether the view changes nothing about `source`.
    pub fn is_identity(&self, source: &[Dim]) -> bool {
        self.shape() == source && self.is_contiguous()
    }

    /// Whether some axis longer than 1 has stride 0.
    pub fn repeats(&self) -> bool {
        let repeats = |layer: &Layer| {
            layer
                .shape
                .iter()
                .zip(&layer.strides)
                .any(|(&size, &stride)| stride == Dim::ZERO && size != Dim::ONE)
        };
        !self.shape().contains(&Dim::ZERO) && self.layers().iter().any(repeats)
    }

    /// The `order` for which this is [`View::permutation`] of `source`. Axes of size 1 keep their order.
    pub fn as_permutation(&self, source: &[Dim]) -> Option<Vec<usize>> {
        let (layer, plain) = (self.as_strided()?, View::contiguous(source));
        let mut order = Vec::with_capacity(source.len());
        for (size, stride) in layer.shape.iter().zip(&layer.strides) {
            let fits = |&axis: &usize| source[axis] == *size && plain.top().strides[axis] == *stride;
            order.push((0..source.len()).filter(fits).find(|axis| !order.contains(axis))?);
        }
        (order.len() == source.len() && layer.offset == Dim::ZERO).then_some(order)
    }

    /// The axis and span for which this is [`View::slice`] of `source`.
    pub fn as_slice(&self, source: &[Dim]) -> Option<(usize, Span)> {
        let layer = self.as_strided().filter(|layer| layer.shape.len() == source.len())?;
        let units = contiguous_strides(source);
        (0..source.len()).find_map(|axis| {
            let len = layer.shape[axis];
            let step =
                if len == Dim::ONE { 1 } else { layer.strides[axis].exact_div(units[axis])?.as_const()? };
            let span = Span { start: layer.offset.exact_div(units[axis])?, len, step };
            let same_elsewhere =
                (0..source.len()).all(|other| other == axis || layer.shape[other] == source[other]);
            let is_whole = span == Span::new(0, source[axis]);
            (step != 0 && same_elsewhere && !is_whole && View::slice(source, axis, span) == *self)
                .then_some((axis, span))
        })
    }

    /// If this is [`View::broadcast`] of `source`, the axes of the result that repeat.
    pub fn as_broadcast(&self, source: &[Dim]) -> Option<Vec<usize>> {
        let shape = self.shape();
        let added = shape.len().checked_sub(source.len())?;
        let aligned = source.iter().zip(&shape[added..]).all(|(from, to)| from == to || *from == Dim::ONE);
        let repeats =
            |&axis: &usize| shape[axis] != Dim::ONE && (axis < added || source[axis - added] == Dim::ONE);
        (aligned && View::broadcast(source, shape) == *self)
            .then(|| (0..shape.len()).filter(repeats).collect())
    }

    /// The view that undoes this one, if this one holds each element of `source` exactly once.
    pub fn inverse(&self, source: &[Dim]) -> Option<View> {
        let count = Dim::product(source);
        let mut inverse = View::contiguous(self.shape());
        for layer in self.layers().iter().rev() {
            if layer.offset != Dim::ZERO || Dim::product(&layer.shape) != count {
                return None;
            }
            inverse = inverse.then(&View::permutation(&layer.shape, &layer.dense_order()?));
        }
        Some(inverse.then(&View::contiguous(source)))
    }
}

impl Layer {
    /// The axes from outermost to innermost in memory, if the strides leave no gap and no overlap.
    /// Axes of size 1 come first.
    pub fn dense_order(&self) -> Option<Vec<usize>> {
        let (mut order, mut pending): (Vec<usize>, Vec<usize>) =
            (0..self.shape.len()).partition(|&axis| self.shape[axis] == Dim::ONE);
        let (units, mut next) = (order.len(), Dim::ONE);
        while !pending.is_empty() {
            let axis = pending.remove(pending.iter().position(|&axis| self.strides[axis] == next)?);
            next = next * self.shape[axis];
            order.insert(units, axis);
        }
        Some(order)
    }
}
