//! Says when a mask that is added to scores hides a key.
//!
//! A finite mask gives a weight of exactly 0 only while the scores differ by less than it does. How far that can
//! be trusted depends on whether a run's inputs can make the scores large.

use rustc_hash::FxHashSet;
use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::{DType, Expr, Op, ReduceOp, UnaryOp};

use super::extremes::bound;
use super::flow::as_projection;
use super::masks::{Masks, over_features};
use super::tokens::Masked;

/// The gap where the weights alone set the size of the scores, as after a norm or an embedding. The least mask in
/// use is -10,000, which `bf16` rounds to -9,984.
pub(super) const NARROW_GAP: f64 = 9000.0;
/// The gap where the scores grow with an input. It still takes in masks of -1e9.
pub(super) const WIDE_GAP: f64 = 1e8;

impl<'g> Masked<'g> {
    /// At least the greatest offset that any query gives each key, as `[sequences, tokens]`.
    pub fn best_offsets(self) -> Expr<'g> {
        let features: Vec<usize> = (2..self.offset.rank()).collect();
        let best = over_features(ReduceOp::Max, bound(ReduceOp::Max, self.offset, &features));
        best.broadcast([self.keys.sequence.size, self.keys.token.size])
    }

    /// The keys that are a gap under another of their sequence for every query. With a NaN there are none.
    pub fn hidden_keys(self) -> Expr<'g> {
        let best = self.best_offsets();
        best.lt(best.max(&[1], Keep) - self.gap)
    }

    /// Whether the mask is made with a number that is meant to hide keys, and that is too small for the gap.
    pub fn is_too_weak(self) -> bool {
        let mut largest: f64 = 0.0;
        let mut pending = Vec::from_iter(self.offset.value().filter(|_| self.gap > NARROW_GAP));
        let mut seen = FxHashSet::default();
        self.offset.builder().inspect(|graph| {
            while let Some(value) = pending.pop() {
                match graph[value].op {
                    Op::Scalar(number) => largest = largest.max(number.to_f64().abs()),
                    _ => {
                        pending.extend(graph[value].operands.iter().filter(|&&operand| seen.insert(operand)))
                    }
                }
            }
        });
        (NARROW_GAP..self.gap).contains(&largest)
    }
}

/// For each value, whether it grows with the tokens' features in an input. Inputs that serve as weights, being
/// tables, matrices of linear layers or repeated for each token, do not count.
pub(super) fn grows_with_inputs(masks: &Masks<'_>) -> Vec<bool> {
    let mut grows: Vec<bool> = Vec::with_capacity(masks.graph.len());
    for (_, node) in masks.graph.nodes() {
        let of_weights = || !masks.is_activation(node.operands[0]);
        let is_linear =
            as_projection(masks.graph, node).is_some_and(|[_, matrix]| !masks.is_activation(matrix));
        let sources = &node.operands[..node.operands.len() - usize::from(is_linear)];
        grows.push(match &node.op {
            _ if node.ty.dtype == DType::Bool => false,
            Op::Input(_) | Op::Result { .. } => true,
            Op::LayerNorm { .. } | Op::RmsNorm { .. } | Op::Softmax { .. } => false,
            Op::Unary(UnaryOp::Tanh | UnaryOp::Sigmoid | UnaryOp::Sin | UnaryOp::Cos) => false,
            Op::Gather { .. } if of_weights() => false,
            Op::View(view) if view.repeats() && of_weights() => false,
            _ => sources.iter().any(|source| grows[source.0]),
        });
    }
    grows
}
