//! Non-maximum suppression in primitives, for a device that has no step for it.

use std::convert::Infallible;

use super::{Iteration, Trips};
use crate::ReducedDim::{Drop, Keep};
use crate::{Dim, Expr, ReduceOp};

/// [`crate::Op::Suppress`] as a loop. Each step picks the best remaining box of every row, and drops those
/// that it covers.
pub fn suppress_in_steps<'g>(operands: [Expr<'g>; 4], most: Dim) -> Expr<'g> {
    let [boxes, scores, candidates, limit] = operands;
    let g = boxes.builder;
    let no_picks = g.size(-1).broadcast([scores.dim(0), scores.dim(1), most]);
    let trips = Trips::While { condition: candidates.max(&[0, 1, 2], Drop), limit: g.size(most) };
    let captured = [boxes, scores, limit];
    let Ok(results) = g.repeat(trips, &[no_picks, candidates], &captured, &|step, carried, captured| {
        let [picks, remaining] = [carried[0], carried[1]];
        let [boxes, scores, limit] = [captured[0].unsqueeze(1), captured[1], captured[2]];
        let best = remaining.select(scores, f64::NEG_INFINITY).max(&[2], Keep);
        let is_best = remaining & (scores.eq(best) | scores.is_nan());
        let pick = is_best.arg_extreme(ReduceOp::Max, 2, Keep);
        let of_each_row = boxes.broadcast([scores.shape(), vec![4.into()]].concat());
        let picked = of_each_row.gather(2, pick.unsqueeze(3).repeat_each(3, 4));

        let next = remaining & !overlap(picked, boxes).gt(limit) & remaining.positions(2).ne(pick);
        let is_filled = remaining.max(&[2], Keep) & picks.positions(2).eq(step);
        let iteration = Iteration::carrying(vec![is_filled.select(pick, picks), next]);
        Ok::<_, Infallible>(Iteration { proceed: Some(next.max(&[0, 1, 2], Drop)), ..iteration })
    });
    results.first().copied().unwrap_or(no_picks)
}

/// The intersection over the union.
fn overlap<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let area = |sides: Expr<'g>| sides.at(-1, 0) * sides.at(-1, 1);
    let [a_low, a_high] = a.chunks(-1);
    let [b_low, b_high] = b.chunks(-1);
    let shared = area((a_high.minimum(b_high) - a_low.maximum(b_low)).relu());
    shared / (area(a_high - a_low) + area(b_high - b_low) - shared)
}
