//! Decides where a kernel may skip the rounding of a half float between two ops.
//!
//! Invariant: every reader of a stored value sees what was stored, and whatever decides on a value sees it
//! as op-by-op execution would give it from the nearest products. So `isinf` finds every overflow,
//! and an `f16` that is widened is one that an `f16` can hold.

use tensmith_ir::{BinaryOp, DType, Node, Numerics, Op, UnaryOp};

use crate::decompose::Placed;
use crate::fusion::{Class, Usage};

/// For each value, whether it has to be rounded to its dtype before it is used.
pub(super) fn values_to_round(placed: &Placed<'_>, usage: &[Usage], numerics: Numerics) -> Vec<bool> {
    let graph = &placed.graph;
    if numerics == Numerics::Exact {
        return vec![true; graph.len()];
    }
    let mut is_live: Vec<bool> = usage.iter().map(|usage| usage.uses > 0).collect();
    let mut is_decided_on = vec![false; graph.len()];
    let mut is_widened = vec![false; graph.len()];
    let mut is_in_scores = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        if !is_live[value.0] {
            continue;
        }
        if placed.sources.contains_key(&value) {
            // The order of a product's sum is free, so it has no exact value to preserve.
            let scores = placed.attention(value).and_then(|attention| attention.score.as_ref());
            for inlined in scores.into_iter().flat_map(|score| &score.inlined) {
                is_live[inlined.0] = true;
                is_in_scores[inlined.0] = true;
            }
        } else if is_decided_on[value.0] || decides(node) {
            for &operand in &node.operands {
                is_decided_on[placed.under_view(operand).0.0] = true;
            }
        } else if matches!(node.op, Op::Cast(_)) && !is_in_scores[value.0] {
            // A `bf16` has the range of an `f32`, and attention's scores are meant not to overflow.
            let (operand, _) = placed.under_view(node.operands[0]);
            is_widened[operand.0] |= graph[operand].ty.dtype == DType::F16;
        }
    }
    (0..graph.len()).map(|at| is_decided_on[at] || is_widened[at] || usage[at].stored).collect()
}

/// Whether the last place of an operand can change the result by a jump.
fn decides(node: &Node) -> bool {
    match node.op {
        Op::Compare(_) | Op::Bitcast(_) | Op::ArgSort { .. } | Op::Suppress { .. } => true,
        Op::Unary(op) => matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Trunc | UnaryOp::Round),
        Op::Binary(op) => op == BinaryOp::Rem,
        Op::Cast(dtype) => !dtype.is_float(),
        // A region may do any of these.
        ref op => Class::of(op) == Class::Control,
    }
}
