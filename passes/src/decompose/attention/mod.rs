//! Finds attention by its structure: a product, any pointwise work, a softmax, and a second product.
//!
//! The search starts at the second product and walks back. Every expression here is seen through the
//! views on the way, so it has the shape of the scores: `[batch.., queries, keys]`.
//!
//! Invariant: the graph keeps the unfused nodes. They are dead unless something else reads them.

mod bounds;
mod gradient;
mod indices;
mod operands;
mod score;
mod spine;
mod weights;

use tensmith_ir::{BinaryOp, Expr, Numerics, Op};
use tensmith_schedule::{Need, Weighting};

use self::operands::Operands;
use self::score::ScoreWriter;
use self::spine::Spine;
use self::weights::Weights;
use super::{Decomposer, under_view};
use crate::contraction::{Attention, Bound, Sources};

/// A softmax that has been decomposed.
#[derive(Clone, Copy)]
pub(super) struct Softmax<'g> {
    pub input: Expr<'g>,
    pub axis: usize,
    /// Whether it is a part of an attention op.
    pub is_in_attention: bool,
}

impl<'g> Decomposer<'g, '_> {
    /// What one step would read to compute `weights @ values`, if that is attention and the device has it.
    pub(super) fn attention_sources(&self, op: &Op, weights: Expr<'g>, values: Expr<'g>) -> Option<Sources> {
        let weights_as_found =
            self.softmax_under(weights).or_else(|| self.exponentials_under(weights, values))?;
        self.sources_of_weights(op, weights, weights_as_found, values)
    }

    fn sources_of_weights(
        &self,
        op: &Op,
        weights: Expr<'g>,
        found: Weights<'g>,
        values: Expr<'g>,
    ) -> Option<Sources> {
        let Op::MatMul { out } = op else { return None };
        let Weights { scores, nan_rows, is_found, weighting, gate } = found;
        if is_found && !self.finds_attention {
            return None;
        }
        let first = Spine::of(self, scores)?;
        let mut operands = Operands::of(&first, values)?;
        // The operands may need the batch as more axes than the second product has.
        let spine = if operands.domain == scores.shape() {
            first
        } else {
            Spine::of(self, scores.reshape(&operands.domain))?
        };
        let mut scale = spine.scale;
        if self.numerics >= Numerics::Reassociate {
            scale = operands.take_scales(scale);
        }

        let gate = match gate {
            Some(gate) => Some(self.gate_operands(gate, values, &operands.domain)?),
            None => None,
        };
        let mut absorbed = spine.absorbed.clone();
        absorbed.extend(gate.iter().flat_map(|gate| &gate.absorbed));

        let mut writer = ScoreWriter::new(self, &spine);
        let [first_key, end_key] = writer.bounds(weighting);
        let score = writer.finish();
        let attention = Attention {
            scale,
            score: score.clone(),
            first_key,
            end_key,
            nan_rows,
            weighting,
            gate_offsets: gate.as_ref().map(|gate| gate.offsets),
            origins: self.origins_of(absorbed.iter().copied().chain(under_view(weights).0.value())),
            absorbed,
            is_found,
        };
        let Operands { queries, keys, values, .. } = operands;
        // A logarithm of a total reads no values, so any that lie in memory as the keys do will serve.
        let values = if weighting == Weighting::LogTotal { keys.slice(-1, 0, 1) } else { values };
        let loads: Vec<Expr<'g>> =
            [queries, keys, values].into_iter().chain(gate.iter().flat_map(|gate| gate.loads)).collect();
        let mut sources = self.accepted(op, *out, &loads, Some(attention))?;
        gate.iter().for_each(|gate| sources.also_read(gate.offsets, Need::Strided));
        for bound in [first_key, end_key] {
            if let Bound::Stored(value) = bound {
                sources.also_read(value, Need::Strided);
            }
        }
        for leaf in score.into_iter().flat_map(|score| score.leaves) {
            sources.also_read(leaf, self.target.backend.layout_for_scores());
        }
        Some(sources)
    }

    /// Whether `result` comes from a step that does the whole of attention.
    pub(super) fn is_attention_step(&self, result: Expr<'g>) -> bool {
        let notes = self.notes.borrow();
        let sources = under_view(result).0.value().and_then(|value| notes.sources.get(&value));
        sources.is_some_and(|sources| sources.attention.is_some())
    }
}

/// Whether `x` has each element of the value under its view exactly once.
fn is_whole(x: Expr<'_>) -> bool {
    let (base, view) = under_view(x);
    view.inverse(&base.shape()).is_some()
}

/// If the value under `x` is pointwise, its op, and its operands as `x` sees them.
fn pointwise_parts(x: Expr<'_>) -> Option<(Op, Vec<Expr<'_>>)> {
    let (base, view) = under_view(x);
    let (op, operands) = base.definition().filter(|(op, _)| op.is_pointwise())?;
    Some((op, operands.into_iter().map(|operand| operand.view(view.clone())).collect()))
}

/// The number that every element of `x` is.
fn splat(x: Expr<'_>) -> Option<f64> {
    match under_view(x).0.definition()? {
        (Op::Scalar(number), _) => Some(number.to_f64()),
        _ => None,
    }
}

/// `x` as another expression times a factor that keeps its precision in `f32`.
fn as_scaled(x: Expr<'_>) -> Option<(Expr<'_>, f64)> {
    let (scaled, factor) = match pointwise_parts(x).filter(|_| x.dtype().is_float())? {
        (Op::Binary(BinaryOp::Mul), both) => match splat(both[1]) {
            Some(factor) => (both[0], factor),
            None => (both[1], splat(both[0])?),
        },
        (Op::Binary(BinaryOp::Div), both) => (both[0], splat(both[1])?.recip()),
        _ => return None,
    };
    is_scale(factor).then_some((scaled, factor))
}

fn is_scale(factor: f64) -> bool {
    (factor as f32).is_normal()
}
