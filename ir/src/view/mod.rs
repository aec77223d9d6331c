//! Reshape, transpose, slice, broadcast and sliding windows as one kind of index map.
//!
//! A view maps each index of its shape to a position in its source, counted in row-major order.
//! It does not know the source's shape, so views compose freely.
//!
//! Invariant: views are normalised. An axis of size 1 has stride 0, and two layers that can be
//! shown to act as one are merged.

mod axes;
mod merge;
mod queries;
mod stack;
mod window;

use std::fmt;
use std::sync::Arc;

pub use axes::AxisMaps;
pub use queries::Span;
use stack::{Stack, recall_composition, recall_contiguous};
pub use window::{Window, WindowAxis};

use crate::dim::Dims;
use crate::{Bindings, Dim, DimError};

/// One affine index map: `position = offset + Σ index[i] · strides[i]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Layer {
    pub shape: Vec<Dim>,
    pub strides: Vec<Dim>,
    pub offset: Dim,
}

/// A stack of affine maps. Each layer gives a position in the shape of the layer below it. Cheap to clone.
#[derive(Clone)]
pub struct View(Arc<Stack>);

/// The strides of a row-major tensor.
pub fn contiguous_strides(shape: &[Dim]) -> Vec<Dim> {
    let mut strides = vec![Dim::ONE; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

impl View {
    /// The view with these strides and this offset. There must be one stride for each axis.
    pub fn strided(shape: Vec<Dim>, strides: Vec<Dim>, offset: Dim) -> View {
        assert_eq!(shape.len(), strides.len(), "one stride for each axis");
        View::of(vec![Layer { shape, strides, offset }.normalised()])
    }

    /// The source's elements in their own order: a reshape to `shape`.
    pub fn contiguous(shape: &[Dim]) -> View {
        recall_contiguous(shape, || View::strided(shape.to_vec(), contiguous_strides(shape), Dim::ZERO))
    }

    /// Axis `i` of the result is axis `order[i]` of `source`.
    pub fn permutation(source: &[Dim], order: &[usize]) -> View {
        let pick = |dims: &[Dim]| order.iter().map(|&axis| dims[axis]).collect();
        View::strided(pick(source), pick(&contiguous_strides(source)), Dim::ZERO)
    }

    /// Repeats `source` along its axes of size 1 and along new leading axes, to fill `shape`.
    pub fn broadcast(source: &[Dim], shape: &[Dim]) -> View {
        let mut strides = vec![Dim::ZERO; shape.len() - source.len()];
        strides.extend(&View::contiguous(source).top().strides);
        View::strided(shape.to_vec(), strides, Dim::ZERO)
    }

    /// The elements of `source` that `span` picks along `axis`.
    pub fn slice(source: &[Dim], axis: usize, span: Span) -> View {
        let (mut shape, mut strides) = (source.to_vec(), contiguous_strides(source));
        let offset = strides[axis] * span.start;
        (shape[axis], strides[axis]) = (span.len, strides[axis] * span.step);
        View::strided(shape, strides, offset)
    }

    /// The view that `outer` gives of this view's result. If that changes nothing, it is this view,
    /// whatever can be proved about the sizes.
    pub fn then(&self, outer: &View) -> View {
        recall_composition(self, outer, || self.composed(outer))
    }

    fn composed(&self, outer: &View) -> View {
        if outer.is_identity(self.shape()) {
            return self.clone();
        }
        let mut layers = self.layers().to_vec();
        for layer in outer.layers() {
            let mut layer = layer.clone();
            while let Some(below) = layers.pop() {
                let below = below.coalesced();
                match merge::merge(&below, &layer) {
                    Some(merged) => layer = merged,
                    None => {
                        layers.push(below);
                        break;
                    }
                }
            }
            layers.push(layer);
        }
        View::of(layers)
    }

    /// The shape of the result.
    pub fn shape(&self) -> &[Dim] {
        &self.top().shape
    }

    /// The layers, from the source upward.
    pub fn layers(&self) -> &[Layer] {
        &self.0.layers
    }

    /// The layer that the result's indices enter.
    pub fn top(&self) -> &Layer {
        &self.layers()[self.layers().len() - 1]
    }

    /// The only layer, if the view is affine.
    pub fn as_strided(&self) -> Option<&Layer> {
        (self.layers().len() == 1).then(|| self.top())
    }

    /// Every dim that the view holds.
    pub fn dims(&self) -> impl Iterator<Item = Dim> + '_ {
        self.layers()
            .iter()
            .flat_map(|layer| layer.shape.iter().chain(&layer.strides).chain([&layer.offset]).copied())
    }

    /// The view with `map` applied to each of its dims.
    pub fn map_dims(&self, map: &dyn Fn(Dim) -> Dim) -> View {
        let all = |dims: &[Dim]| dims.iter().map(|&dim| map(dim)).collect();
        let mut views =
            self.layers().iter().map(|l| View::strided(all(&l.shape), all(&l.strides), map(l.offset)));
        let first = views.next().expect("a view has a layer");
        views.fold(first, |below, above| below.then(&above))
    }

    /// The source position of each element of the result, in row-major order. For reference code.
    pub fn positions(&self, bindings: &Bindings) -> Result<impl Iterator<Item = i64> + use<>, DimError> {
        let eval = |layer: &Layer| {
            let axis = |(&size, &stride)| Ok((bindings.eval(size)?.max(1), bindings.eval(stride)?));
            let axes: Result<Vec<_>, _> = layer.shape.iter().zip(&layer.strides).rev().map(axis).collect();
            Ok((axes?, bindings.eval(layer.offset)?))
        };
        let layers = self.layers().iter().rev().map(eval).collect::<Result<Vec<_>, DimError>>()?;
        Ok((0..bindings.eval(Dim::product(self.shape()))?).map(move |element| {
            layers.iter().fold(element, |mut rest, (axes, offset)| {
                let mut position = *offset;
                for &(size, stride) in axes {
                    position = position.wrapping_add((rest % size).wrapping_mul(stride));
                    rest /= size;
                }
                position
            })
        }))
    }
}

impl Layer {
    fn normalised(mut self) -> Layer {
        let is_empty = self.shape.contains(&Dim::ZERO);
        for (size, stride) in self.shape.iter().zip(&mut self.strides) {
            if is_empty || *size == Dim::ONE {
                *stride = Dim::ZERO;
            }
        }
        if is_empty {
            self.offset = Dim::ZERO;
        }
        self
    }

    /// The same positions in the same order, over as few axes as possible.
    pub fn coalesced(&self) -> Layer {
        let (mut shape, mut strides): (Vec<Dim>, Vec<Dim>) = (Vec::new(), Vec::new());
        for (&size, &stride) in self.shape.iter().zip(&self.strides).filter(|(size, _)| **size != Dim::ONE) {
            match (shape.last_mut(), strides.last_mut()) {
                (Some(outer), Some(outer_stride)) if *outer_stride == stride * size => {
                    (*outer, *outer_stride) = (*outer * size, stride);
                }
                _ => {
                    shape.push(size);
                    strides.push(stride);
                }
            }
        }
        Layer { shape, strides, offset: self.offset }
    }

    /// The least and the greatest position, given that the layer is not empty.
    pub fn reach(&self) -> (Dim, Dim) {
        self.shape.iter().zip(&self.strides).fold(
            (self.offset, self.offset),
            |(low, high), (&size, &stride)| {
                (low + (size - 1) * stride.minimum(0), high + (size - 1) * stride.maximum(0))
            },
        )
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {}", Dims(&self.shape), Dims(&self.strides))?;
        if self.offset == Dim::ZERO { Ok(()) } else { write!(f, " from {}", self.offset) }
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.layers().iter().map(Layer::to_string).collect::<Vec<_>>().join(", then "))
    }
}

#[cfg(test)]
mod tests;
