//! Reads a strided view of a dense tensor as a reshape, slices and a permutation.
//!
//! All of ggml's view ops end in an offset and strides, so this one reading serves any chain of them.

use crate::tensor::Layout;

/// One axis of the reshaped tensor, and the part of it that the view takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part<Size = usize> {
    pub extent: Size,
    pub start: usize,
    /// The view's axis that runs along this one. With none, the view takes one element.
    pub axis: Option<usize>,
}

/// The parts, outermost first. There are none if the view's axes overlap or do not tile `whole`.
pub fn locate(view: &Layout, whole: &Layout) -> Option<Vec<Part>> {
    let offset_bytes = view.data.addr().checked_sub(whole.data.addr())?;
    if view.format != whole.format || !offset_bytes.is_multiple_of(view.element_bytes()) {
        return None;
    }
    let moving = (0..4).filter(|&axis| view.shape[axis] > 1);
    let mut axes: Vec<_> = moving.map(|axis| (view.strides[axis], Some(axis))).collect();
    axes.sort_by(|a, b| b.cmp(a));
    if axes.last().is_none_or(|&(stride, _)| stride > 1) {
        axes.push((1, None));
    }
    let (mut rest, mut room, mut parts) = (offset_bytes / view.element_bytes(), whole.len(), Vec::new());
    for (stride, axis) in axes {
        let part = Part { extent: room.checked_div(stride)?, start: rest / stride, axis };
        if part.extent * stride != room || part.start + axis.map_or(1, |axis| view.shape[axis]) > part.extent
        {
            return None;
        }
        parts.push(part);
        (rest, room) = (rest % stride, stride);
    }
    Some(parts)
}
