//! Attention, whole and in stages, and rotary embeddings.

use super::*;
use crate::AttentionSpec;
use crate::builder::expand::{AttentionStages, NanRows, RopePairs};

const ATTENTIONS: &[&str] = &[
    "attention(q, k, v)",
    "attention(q, k, v, x, zero_nan_rows = true)",
    "attention(q, k, v, causal = true)",
    "attention(q, k, v, x, causal = true)",
    "attention(q, k, v, minimum(x, 0), mask_fills = true)",
];

pub(super) fn entries() -> Vec<Function> {
    let scale = || may("scale", Kind::Real);
    let spec = [scale(), flag("causal"), flag("zero_nan_rows"), flag("mask_fills")];
    let turned = &["x", "cos", "sin"];
    vec![
        Function::new("attention", &["q", "k", "v", "mask"], &spec, attention)
            .arity(Arity::LastOptional)
            .op(
                Fit::Attention,
                read!(Op::Attention(spec) => [spec.scale, spec.causal, spec.zero_nan_rows, spec.mask_fills]),
            )
            .sample(OnEach(Domain::Float, ATTENTIONS)),
        Function::new("repeat_heads", &["x"], &[needs("heads", Kind::Size)], |c| {
            c.x[0].repeat_heads(c.size("heads"))
        })
        .expansion("repeat_heads(i32([[[1]], [[2]]]), 4)", "i32([[[1]], [[1]], [[2]], [[2]]])"),
        Function::new("attention_scores", &["q", "k"], &[scale()], |c| {
            with_scale(c, "attention_scores", |scale| AttentionStages::PLAIN.scores(c.x[0], c.x[1], scale))
        })
        .expansion(
            "attention_scores(f16([[[1, 2]], [[3, 4]]]), [[[1, 10]]], 0.5)",
            "f32([[[10.5]], [[21.5]]])",
        ),
        Function::new("attention_result", &["scores", "v"], &[], |c| {
            let stages = AttentionStages::PLAIN;
            stages.result(stages.weights(c.x[0], NanRows::ZeroIfHidden), c.x[1])
        })
        .expansion(
            "attention_result(f32([[[1, 1]], [[-inf, -inf]], [[nan, 0]]]), f16([[[2], [4]]]))",
            "f16([[[3]], [[0]], [[nan]]])",
        ),
        Function::new("rope", turned, &[flag("neighbours")], |c| c.x[0].rope(c.x[1], c.x[2], pairs(c)))
            .expansion("rope(f32([1, 2, 3, 4, 5]), [0, 1], [1, 0])", "f32([-3, 2, 1, 4, 5])")
            .expansion(
                "rope(f32([1, 2, 3, 4, 5]), [0, 1], [1, 0], neighbours = true)",
                "f32([-2, 1, 3, 4, 5])",
            ),
        Function::new("turn_pairs", turned, &[flag("neighbours")], |c| {
            c.x[0].turn_pairs(c.x[1], c.x[2], pairs(c))
        })
        .expansion("turn_pairs(f32([1, 2, 3, 4]), [2, 2, 2, 2], [-1, -10, 1, 10])", "f32([-1, -36, 7, 28])")
        .expansion(
            "turn_pairs(f32([1, 2, 3, 4]), [2, 2, 2, 2], [-1, 1, -10, 10], true)",
            "f32([0, 5, -34, 38])",
        ),
    ]
}

fn attention<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    with_scale(c, "attention", |scale| {
        let spec = AttentionSpec::new(scale)
            .causal(c.flag("causal"))
            .zero_nan_rows(c.flag("zero_nan_rows"))
            .mask_fills(c.flag("mask_fills"));
        c.x[0].attention(c.x[1], c.x[2], c.x.get(3).copied(), spec)
    })
}

/// The scale is `1 / √features` unless it is given.
fn with_scale<'g>(c: &Call<'_, 'g>, function: &str, build: impl FnOnce(f64) -> Expr<'g>) -> Expr<'g> {
    match c.x[0].dim(-1).as_const() {
        _ if c.is_given("scale") => build(c.real("scale")),
        Some(features) => build(1.0 / (features as f64).sqrt()),
        None => c.g.fail(format!("`{function}` needs `scale` when the number of features is symbolic")),
    }
}

fn pairs(c: &Call<'_, '_>) -> RopePairs {
    if c.flag("neighbours") { RopePairs::Neighbours } else { RopePairs::Halves }
}
