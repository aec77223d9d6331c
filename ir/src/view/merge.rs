//! Merges two layers of a view into one.
//!
//! The upper layer computes a position, and the lower one takes it apart into a digit per axis.
//! The two are one affine map if each upper stride moves a single digit and no digit ever carries.

use super::{Layer, View, contiguous_strides};
use crate::Dim;

/// `below` must be coalesced.
pub(super) fn merge(below: &Layer, above: &Layer) -> Option<Layer> {
    if below.shape.len() <= 1 || above.shape.contains(&Dim::ZERO) {
        let unit = below.strides.first().copied().unwrap_or(Dim::ZERO);
        let strides = above.strides.iter().map(|&stride| stride * unit).collect();
        return Some(
            Layer { shape: above.shape.clone(), strides, offset: below.offset + above.offset * unit }
                .normalised(),
        );
    }
    let sizes = [&below.shape[..], &above.shape[..]].concat();
    let holds = |dim: Dim| dim.is_nonnegative_unless_empty(&sizes);
    let first = digits(above.offset, &below.shape, &holds);
    let (mut least, mut greatest) = (first.clone(), first.clone());
    let units = contiguous_strides(&below.shape);
    let mut strides = Vec::with_capacity(above.shape.len());
    for (&size, &stride) in above.shape.iter().zip(&above.strides) {
        let (axis, step) =
            units.iter().enumerate().find_map(|(axis, &unit)| Some((axis, stride.exact_div(unit)?)))?;
        if axis > 0 {
            let end = if holds(step) { &mut greatest } else { holds(-step).then_some(&mut least)? };
            end[axis] = end[axis] + (size - 1) * step;
        }
        strides.push(step * below.strides[axis]);
    }
    // The outermost digit is in range because the view stays inside its source.
    if !(1..units.len()).all(|axis| holds(least[axis]) && holds(below.shape[axis] - 1 - greatest[axis])) {
        return None;
    }
    let offset =
        first.iter().zip(&below.strides).fold(below.offset, |sum, (&digit, &stride)| sum + digit * stride);
    Some(Layer { shape: above.shape.clone(), strides, offset }.normalised())
}

/// Digits that add up to `position`, each in range where that can be arranged.
fn digits(position: Dim, shape: &[Dim], holds: &dyn Fn(Dim) -> bool) -> Vec<Dim> {
    let mut digits = vec![Dim::ZERO; shape.len()];
    let mut rest = position;
    for axis in (1..shape.len()).rev() {
        let (carry, digit) = rest.split_multiple(shape[axis]);
        // `n - 1` splits into one `n` and -1, and has to borrow the `n` back.
        (rest, digits[axis]) = if holds(digit) { (carry, digit) } else { (carry - 1, digit + shape[axis]) };
    }
    digits[0] = rest;
    digits
}

impl View {
    /// A view of two layers as a sum of two maps: one that some axes do not move, and an affine one. Those
    /// axes stay within a run of the lower layer, so a loop over them needs no division.
    pub fn split_off_runs(&self) -> Option<(View, Layer)> {
        let [below, above] = self.layers() else { return None };
        let ((&run, outer), &step) = (below.shape.split_last()?, below.strides.last()?);
        let runs = Layer {
            shape: vec![Dim::product(outer), run],
            strides: vec![Dim::ZERO, step],
            offset: Dim::ZERO,
        };
        let within = merge(&runs, above)?;
        let (mut below, mut above) = (below.clone(), above.clone());
        below.strides[outer.len()] = Dim::ZERO;
        above
            .strides
            .iter_mut()
            .filter(|stride| stride.exact_div(run).is_none())
            .for_each(|stride| *stride = Dim::ZERO);
        Some((View::of(vec![below, above]), within))
    }

    /// An axis of the result that spans several axes of the layer below, and the size of the inner
    /// part to split off it. Splitting every such axis often leaves a single layer.
    pub fn axis_to_split(&self) -> Option<(usize, Dim)> {
        let [.., below, above] = self.layers() else { return None };
        let boundaries = contiguous_strides(&below.shape);
        above.shape.iter().zip(&above.strides).enumerate().find_map(|(axis, (&size, &stride))| {
            let inner = boundaries.iter().filter_map(|boundary| boundary.exact_div(stride));
            let mut splits =
                inner.filter(|&inner| inner != Dim::ONE && inner != size && inner.range().0 >= 0);
            splits.find(|&inner| size.exact_div(inner).is_some()).map(|inner| (axis, inner))
        })
    }
}
