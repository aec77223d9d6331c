//! Ops on whole rows: norms, sums and softmax.

use tensmith::ReducedDim::Keep;
use tensmith::{Dim, Expr};

use super::call::{fixed, tile};
use super::{Call, Kind, Op, Shapes};
use crate::sizes::{Shape, Sizes};

pub const OPS: &[Op] = &[
    by_row("NORM", 1, |c| c.x(0).layer_norm(-1, c.params.float(0))),
    by_row("RMS_NORM", 1, |c| c.x(0).rms_norm(-1, c.params.float(0))),
    by_row("L2_NORM", 1, |c| c.x(0) / (c.x(0) * c.x(0)).sum(&[-1], Keep).sqrt().maximum(c.params.float(0))),
    by_row("SUM_ROWS", 0, |c| c.x(0).sum(&[-1], Keep)),
    by_row("MEAN", 0, |c| c.x(0).mean(&[-1], Keep)),
    Op {
        sources: &[Kind::Float, Kind::Optional, Kind::Optional],
        relate: relate_softmax,
        ..Op::new("SOFT_MAX", 2, softmax)
    },
];

/// The length of these rows is a model's width, and kernels gain from knowing it.
const fn by_row(name: &'static str, params: usize, emit: for<'g> fn(&Call<'g>) -> Expr<'g>) -> Op {
    let relate = |sizes: &mut Sizes, of: &Shapes<'_>, result: Shape| {
        sizes.fix(&of[0][3..]);
        sizes.pair(&of[0], &result);
    };
    Op { relate, ..Op::new(name, params, emit) }
}

fn relate_softmax(sizes: &mut Sizes, of: &Shapes<'_>, result: Shape) {
    sizes.pair(&of[0], &result);
    sizes.fix(&result[1..2]);
    of.0[1].inspect(|mask| relate_mask(sizes, mask, result));
    of.0[2].inspect(|sinks| sizes.fix(sinks));
}

/// A mask repeats over heads and sequences, and may have spare rows.
pub(super) fn relate_mask(sizes: &mut Sizes, mask: &Shape, scores: Shape) {
    sizes.broadcast(&mask[..2], &scores[..2]);
    sizes.pair(&mask[3..], &scores[3..]);
    if sizes.value(mask[2]) == sizes.value(scores[2]) {
        sizes.pair(&mask[2..3], &scores[2..3]);
    }
}

pub(super) fn fit_mask(mask: Expr<'_>, scores: [Dim; 4]) -> Expr<'_> {
    tile(mask.slice(2, 0, scores[2]), scores)
}

/// The sources are the scores, a mask, and for each head a score that only adds to the sum.
fn softmax<'g>(c: &Call<'g>) -> Expr<'g> {
    let (heads, max_bias) = (fixed(c.shape[1]), c.params.float(1));
    let by_head = |row: Expr<'g>| row.reshape([heads, 1, 1]);
    let mut scores = c.x(0) * c.params.float(0);
    if let Some(mask) = c.optional(1).map(|mask| fit_mask(mask, c.shape)) {
        let slopes = || by_head(c.table("slopes", &alibi_slopes(heads, max_bias)));
        scores = scores + if max_bias > 0.0 { mask * slopes() } else { mask };
    }
    let Some(sinks) = c.optional(2).map(by_head) else { return scores.softmax(-1) };
    let peak = scores.max(&[-1], Keep).maximum(sinks);
    let weights = (scores - peak).exp();
    weights / (weights.sum(&[-1], Keep) + (sinks - peak).exp())
}

/// A geometric series over the greatest power of two of heads. The others go between its terms.
fn alibi_slopes(heads: usize, max_bias: f64) -> Vec<f32> {
    let whole = 1 << heads.ilog2();
    let steps = |head: usize| if head < whole { head as f64 + 1.0 } else { (head - whole) as f64 + 0.5 };
    (0..heads).map(|head| (-max_bias * steps(head) / whole as f64).exp2() as f32).collect()
}
