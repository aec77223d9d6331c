//! Reads a view axis by axis: which index of its source each of its own indices moves.

use super::{Layer, View, contiguous_strides};
use crate::Dim;

/// The most times that axes are split to make a view affine.
const SPLIT_LIMIT: usize = 16;

/// A view in which the index along each axis of the source is an affine function of the view's indices.
pub struct AxisMaps {
    /// The view's shape, with each axis that spans several of the source's split into parts.
    pub shape: Vec<Dim>,
    /// For each axis of `shape`, the axis of the view that it is a part of.
    pub part_of: Vec<usize>,
    /// For each axis of the source, the index along it, over `shape`.
    pub indices: Vec<Layer>,
}

impl View {
    /// The view axis by axis. There is none if a step along some axis may carry into the next axis of `source`.
    pub fn axis_maps(&self, source: &[Dim]) -> Option<AxisMaps> {
        // With a gap after each axis, no two of them can be taken for one.
        let gapped: Vec<Dim> = source.iter().map(|&size| size + 1).collect();
        let probe = View::strided(source.to_vec(), contiguous_strides(&gapped), Dim::ZERO);
        let (split, part_of) = probe.then(self).split_until_affine()?;
        let refined = self.then(&View::contiguous(&split.shape));
        let index_along = |axis: usize| {
            let unit = |other: usize| if other == axis { Dim::ONE } else { Dim::ZERO };
            let index = View::strided(source.to_vec(), (0..source.len()).map(unit).collect(), Dim::ZERO);
            index.then(&refined).as_strided().cloned()
        };
        let indices = (0..source.len()).map(index_along).collect::<Option<_>>()?;
        Some(AxisMaps { shape: split.shape, part_of, indices })
    }

    /// The same positions as one layer, whose axes are parts of this view's, and the axis that each is a part of.
    pub fn split_until_affine(&self) -> Option<(Layer, Vec<usize>)> {
        let mut view = self.clone();
        let mut part_of: Vec<usize> = (0..self.shape().len()).collect();
        for _ in 0..SPLIT_LIMIT {
            if let Some(layer) = view.as_strided() {
                return Some((layer.clone(), part_of));
            }
            let (axis, inner) = view.axis_to_split()?;
            let mut shape = view.shape().to_vec();
            shape[axis] = shape[axis].exact_div(inner)?;
            shape.insert(axis + 1, inner);
            part_of.insert(axis, part_of[axis]);
            view = view.then(&View::contiguous(&shape));
        }
        None
    }
}
