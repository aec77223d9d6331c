//! Finds the parts of attention's gradient that a GPU can do without holding the scores.
//!
//! Those are each row's log-sum-exp, a product with `exp(scores)`, and one with `exp(scores) · (gate - offsets)`,
//! where the gate is another product. They are found by their structure, wherever they occur.

use tensmith_ir::{BinaryOp, CompareOp, DType, Dim, Expr, NanRows, Op, ReduceOp, UnaryOp, Value};
use tensmith_schedule::Weighting;

use super::operands::Operands;
use super::spine::Spine;
use super::weights::Weights;
use super::{Decomposer, is_whole, pointwise_parts, splat, under_view};

/// With fewer queries or keys, the scores are no larger than the operands.
const FEWEST_POSITIONS: i64 = 64;

pub(super) struct GateOperands<'g> {
    /// What each query brings, and each key.
    pub loads: [Expr<'g>; 2],
    pub offsets: Value,
    pub absorbed: Vec<Value>,
}

impl<'g> Decomposer<'g, '_> {
    /// Looks through casts for exponentials, with or without a gate.
    pub(super) fn exponentials_under(&self, weights: Expr<'g>, values: Expr<'g>) -> Option<Weights<'g>> {
        // Beside narrow values the weights would be rounded, and these may lie outside a half float's range.
        if !self.has_many_scores(weights) || self.narrow_storage(values).is_some() {
            return None;
        }
        let exponent = |x: Expr<'g>| match self.parts_under_casts(x)? {
            (Op::Unary(UnaryOp::Exp), operands) => Some(operands[0]),
            _ => None,
        };
        let gated = |powers: Expr<'g>, factor: Expr<'g>| match self.parts_under_casts(factor)? {
            (Op::Binary(BinaryOp::Sub), both) => Some((exponent(powers)?, Some([both[0], both[1]]))),
            _ => None,
        };
        let (scores, gate) = match self.parts_under_casts(weights)? {
            (Op::Binary(BinaryOp::Mul), both) => {
                gated(both[0], both[1]).or_else(|| gated(both[1], both[0]))?
            }
            _ => (exponent(weights)?, None),
        };
        Some(Weights {
            scores,
            nan_rows: NanRows::Keep,
            is_found: true,
            weighting: Weighting::Exponential,
            gate,
        })
    }

    /// The operands of a gate, if it is a plain product whose axes are those of the scores.
    pub(super) fn gate_operands(
        &self,
        [product, offsets]: [Expr<'g>; 2],
        values: Expr<'g>,
        domain: &[Dim],
    ) -> Option<GateOperands<'g>> {
        let spine = Spine::of(self, product).filter(|spine| spine.is_tile(product) && spine.scale == 1.0)?;
        let operands = Operands::of(&spine, values).filter(|operands| operands.domain == domain)?;
        let offsets = offsets.reshape(domain);
        let is_small = offsets.dtype() == DType::F32
            && under_view(offsets).1.as_strided().is_some()
            && under_view(offsets).1.repeats();
        Some(GateOperands {
            loads: [operands.queries, operands.keys],
            offsets: offsets.value().filter(|_| is_small)?,
            absorbed: spine.absorbed,
        })
    }

    /// `a + b` from one step, if it is the log-sum-exp of each row of some scores.
    pub(in crate::decompose) fn log_total(&self, a: Expr<'g>, b: Expr<'g>) -> Option<Expr<'g>> {
        if !self.target.is_gpu() || a.dtype() != DType::F32 {
            return None;
        }
        let (total, shift, scores) = log_sum_exp(a, b).or_else(|| log_sum_exp(b, a))?;
        if !self.has_many_scores(scores) {
            return None;
        }
        // A step belongs to a product. This one has the same value: the mean of the log-sum-exp under the softmax.
        let (sum, view) = under_view(total);
        let softmax = (scores - shift).exp() / sum;
        let weights = softmax * (sum.log() + shift);
        let ones = scores.scalar_like(1.0).broadcast([scores.dim(-1), Dim::ONE]);
        let op = Op::MatMul { out: DType::F32 };
        let found = Weights {
            scores,
            nan_rows: NanRows::Keep,
            is_found: true,
            weighting: Weighting::LogTotal,
            gate: None,
        };
        let sources = self.sources_of_weights(&op, weights, found, ones)?;
        let result = self.g.apply(op, &[weights, ones]);
        self.notes.borrow_mut().sources.entry(result.value()?).or_insert(sources);
        Some(result.view(view))
    }

    fn has_many_scores(&self, scores: Expr<'g>) -> bool {
        let is_long = |axis: isize| self.count(scores.dim(axis)) >= FEWEST_POSITIONS;
        self.target.is_gpu() && scores.rank() >= 2 && is_long(-1) && is_long(-2)
    }

    /// The op and operands of the first value under `x` that is no cast between floats.
    fn parts_under_casts(&self, mut x: Expr<'g>) -> Option<(Op, Vec<Expr<'g>>)> {
        loop {
            let is_plain = x.dtype().is_float() && is_whole(x) && self.is_here(under_view(x).0);
            match pointwise_parts(x).filter(|_| is_plain)? {
                (Op::Cast(_), operands) => x = operands[0],
                parts => return Some(parts),
            }
        }
    }
}

/// The sum, its shift and the scores, if `logarithm + shift` is `log(Σ exp(scores - shift)) + shift` along the last
/// axis. The shift must be each row's maximum, or 0 where that is infinite, as in PyTorch.
fn log_sum_exp<'g>(logarithm: Expr<'g>, added: Expr<'g>) -> Option<(Expr<'g>, Expr<'g>, Expr<'g>)> {
    let operands_of =
        |x: Expr<'g>, op: Op| pointwise_parts(x).filter(|(own, _)| *own == op).map(|(_, operands)| operands);
    let reduced = |x: Expr<'g>, op: ReduceOp| match x.definition()? {
        (Op::Reduce { op: own, axes }, operands) if own == op && axes[..] == [x.rank() - 1] => {
            Some(operands[0])
        }
        _ => None,
    };
    let total = operands_of(logarithm, Op::Unary(UnaryOp::Log))?[0];
    let (sum, view) = under_view(total);
    let shifted = operands_of(reduced(sum, ReduceOp::Sum)?, Op::Unary(UnaryOp::Exp))?[0];
    let [scores, repeated] = operands_of(shifted, Op::Binary(BinaryOp::Sub))?[..] else { return None };

    let shift = under_view(repeated).0;
    let is_by_rows =
        shift.shape() == sum.shape() && shift.broadcast(scores.shape()).value() == repeated.value();
    let [is_infinite, zero, peak] = operands_of(shift, Op::Select).filter(|_| is_by_rows)?[..] else {
        return None;
    };
    let compared = operands_of(is_infinite, Op::Compare(CompareOp::Eq))?;
    let infinity = compared.iter().position(|&side| splat(side) == Some(f64::INFINITY))?;
    let magnitude_of = operands_of(compared[1 - infinity], Op::Unary(UnaryOp::Abs))?[0];
    let is_guarded_peak = splat(zero) == Some(0.0)
        && magnitude_of.value() == peak.value()
        && reduced(peak, ReduceOp::Max)?.value() == scores.value();
    (is_guarded_peak && shift.view(view).value() == added.value()).then_some((total, shift, scores))
}
