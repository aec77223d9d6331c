//! Non-maximum suppression.

use super::{Fault, rows};
use crate::{DType, Scalar, SortOrder, Tensor};

/// The low corner and then the high one.
type Corners = [f32; 4];

pub(super) fn suppress(operands: &[&Tensor], shape: &[usize]) -> Result<Tensor, Fault> {
    let [boxes, scores, candidates, limit] = [0, 1, 2, 3].map(|position| operands[position]);
    let [batch, classes, most] = [0, 1, 2].map(|axis| shape[axis]);
    let count = scores.shape()[2];
    let limit = limit.at(0).to_f64() as f32;
    let mut result = Vec::new();
    for row in 0..batch * classes {
        let corners = |position: usize| -> Corners {
            std::array::from_fn(|side| {
                boxes.at((row / classes * count + position) * 4 + side).to_f64() as f32
            })
        };
        let own_scores: Vec<Scalar> = (0..count).map(|position| scores.at(row * count + position)).collect();
        let mut picks: Vec<usize> = Vec::new();
        for position in rows::argsort(&own_scores, SortOrder::Descending) {
            let position = position.bits() as usize;
            let is_candidate = candidates.at(row * count + position).bits() != 0;
            let is_covered = || picks.iter().any(|&pick| overlap(corners(pick), corners(position)) > limit);
            if picks.len() < most && is_candidate && !is_covered() {
                picks.push(position);
            }
        }
        result.extend((0..most).map(|place| picks.get(place).map_or(-1, |&pick| pick as i128)));
    }
    Ok(Tensor::from_fn(DType::I64, shape, |place| Scalar::from_int(DType::I64, result[place]))?)
}

/// The intersection over the union.
fn overlap(a: Corners, b: Corners) -> f32 {
    let area = |[top, left, bottom, right]: Corners| (bottom - top) * (right - left);
    let shared_along = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis])).max(0.0);
    let shared = shared_along(0) * shared_along(1);
    shared / (area(a) + area(b) - shared)
}
