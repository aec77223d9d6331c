//! Writes a program again so that it leaves out every term that is zero by structure.
//!
//! A zero is structural if it comes from a mask or an index (a `bool` or an integer made a float, or a constant of
//! zeros and ones), from a literal that `select`, `pad`, `concat`, `update` or `scatter` places beside other elements,
//! or from a score that a mask hides from a softmax. A plain `x * 0` has none.
//!
//! Invariant: an element changes only if such a zero met a NaN or an infinity on the way to it.

use std::sync::Arc;

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::{
    AttentionSpec, BinaryOp, Builder, Constant, ConvSpec, DType, Expr, Graph, Op, Scalar, Slide, UnaryOp,
};

use super::rebuild::rebuilt;

/// A score that is this low, or is the lowest of its dtype, is hidden from a softmax.
pub(super) const HIDDEN_SCORE: f64 = -1e30;
/// An attention weight in `f64` that is below this is one of a hidden key.
const NO_WEIGHT: f64 = 1e-200;

/// What a float value is made from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Nature {
    Literal,
    /// Masks and indices, with literals.
    Indicator,
    Data,
}

#[derive(Clone, Copy)]
struct Known<'g> {
    value: Expr<'g>,
    nature: Nature,
    /// True where the value is zero by structure.
    zeros: Option<Expr<'g>>,
}

/// `graph` with those terms left out of its products.
pub(super) fn without_structural_zeros(graph: &Graph) -> Option<Graph> {
    let g = Builder::new();
    let is_score = scores(graph);
    let mut known: Vec<Known<'_>> = Vec::with_capacity(graph.len());
    rebuilt(&g, graph, &without_structural_zeros, &mut |at, plain| {
        let node = &graph[at];
        let operands: Vec<Known<'_>> = node.operands.iter().map(|operand| known[operand.0]).collect();
        if !node.ty.dtype.is_float() || !node.op.regions().is_empty() {
            known.push(Known { value: plain, nature: Nature::Indicator, zeros: None });
            return plain;
        }
        let value = match node.op {
            Op::Binary(BinaryOp::Add) if is_score[at.0] => {
                masked_scores(plain, operands[0].value, operands[1].value)
            }
            _ => sparing(&node.op, plain, &operands),
        };
        let nature = nature(&node.op, &operands);
        let zeros = match nature {
            Nature::Literal => None,
            Nature::Indicator => Some(value.eq(0.0)),
            Nature::Data => zeros(&node.op, value, &operands),
        };
        known.push(Known { value, nature, zeros });
        value
    });
    g.into_graph().ok()
}

/// For each value, whether it is a term of the scores of a softmax.
fn scores(graph: &Graph) -> Vec<bool> {
    let mut is_score = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        let passes_on = matches!(node.op, Op::View(_) | Op::Cast(_) | Op::Binary(BinaryOp::Add));
        if matches!(node.op, Op::Softmax { .. }) || (passes_on && is_score[value.0]) {
            node.operands.iter().for_each(|operand| is_score[operand.0] = true);
        }
    }
    is_score
}

fn nature(op: &Op, operands: &[Known<'_>]) -> Nature {
    match op {
        Op::Scalar(_) => Nature::Literal,
        Op::Constant(constant) => nature_of_constant(constant),
        _ if op.is_pointwise() || matches!(op, Op::View(_)) => {
            operands.iter().map(|operand| operand.nature).max().unwrap_or(Nature::Data)
        }
        _ => Nature::Data,
    }
}

fn nature_of_constant(constant: &Constant) -> Nature {
    let Ok(tensor) = constant.tensor().loaded() else { return Nature::Data };
    let holds_only = |numbers: &[f64]| tensor.iter().all(|element| numbers.contains(&element.to_f64()));
    if holds_only(&[0.0]) {
        Nature::Literal
    } else if holds_only(&[0.0, 1.0]) {
        Nature::Indicator
    } else {
        Nature::Data
    }
}

impl<'g> Known<'g> {
    fn zeros_or_none(self) -> Expr<'g> {
        let none = || self.value.builder().scalar(DType::Bool, 0.0).broadcast(self.value.shape());
        self.zeros.unwrap_or_else(none)
    }

    /// The same for a value that is placed beside others, which gives a literal zero its structure.
    fn zeros_if_placed(self) -> Expr<'g> {
        if self.nature == Nature::Literal { self.value.eq(0.0) } else { self.zeros_or_none() }
    }
}

/// Where the result of `op` is zero by structure, if it can be.
fn zeros<'g>(op: &Op, result: Expr<'g>, operands: &[Known<'g>]) -> Option<Expr<'g>> {
    let g = result.builder();
    let moved = |op: &Op| {
        let is_float = |operand: &&Known<'g>| operand.value.dtype().is_float();
        let has_zeros = |operand: &Known<'g>| operand.zeros.is_some() || operand.nature == Nature::Literal;
        let mask = |operand| if is_float(&operand) { operand.zeros_if_placed() } else { operand.value };
        let is_needed = operands.iter().filter(is_float).any(has_zeros);
        is_needed.then(|| g.apply(op.clone(), &operands.iter().map(mask).collect::<Vec<_>>()))
    };
    match (op, operands) {
        (Op::View(_) | Op::Select | Op::Pad { .. } | Op::Concat { .. }, _) => moved(op),
        (Op::Update { .. } | Op::Gather { .. }, _) => moved(op),
        (&Op::Scatter { axis, .. }, _) => Some(moved(&Op::Scatter { axis, combine: None })? & result.eq(0.0)),
        (Op::Cast(_) | Op::Unary(UnaryOp::Neg), [x]) => x.zeros,
        (Op::Binary(BinaryOp::Mul), [a, b]) => either(a.zeros, b.zeros),
        (Op::Binary(BinaryOp::Div), [a, _]) => Some(a.zeros? & !result.is_nan()),
        (Op::Binary(BinaryOp::Add | BinaryOp::Sub), [a, b]) => Some(a.zeros? & b.zeros?),
        (&Op::Softmax { axis }, [x]) => {
            // A row that is hidden whole is a mean over all of it, or NaN.
            let greatest = x.value.max(&[axis as isize], Keep);
            Some(is_hidden(x.value) & !is_hidden(greatest) & is_finite(greatest))
        }
        _ => None,
    }
}

fn either<'g>(a: Option<Expr<'g>>, b: Option<Expr<'g>>) -> Option<Expr<'g>> {
    a.into_iter().chain(b).reduce(|a, b| a | b)
}

/// The result of `op`, which `plain` is op by op, without the terms that a structural zero is a factor of.
fn sparing<'g>(op: &Op, plain: Expr<'g>, operands: &[Known<'g>]) -> Expr<'g> {
    let has_zeros = operands.iter().any(|operand| operand.zeros.is_some());
    match op {
        Op::Binary(BinaryOp::Mul) => match either(operands[0].zeros, operands[1].zeros) {
            Some(zeros) => (zeros & plain.is_nan()).select(plain.scalar_like(0.0), plain),
            None => plain,
        },
        Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. } if has_zeros => {
            sum_of_products(op, &Op::MatMul { out: DType::I32 }, plain, operands)
        }
        Op::Conv(spec) if has_zeros || spec.slides.iter().any(|slide| slide.pad != Slide::DENSE.pad) => {
            let counting = Op::Conv(Arc::new(ConvSpec { out: DType::I32, ..(**spec).clone() }));
            sum_of_products(op, &counting, plain, operands)
        }
        Op::Attention(spec) if spec.causal || operands.len() == 4 => attention(*spec, plain, operands),
        _ => plain,
    }
}

/// `counting` is `op` on integers and without its bias. It counts the terms that stay and are not finite.
fn sum_of_products<'g>(op: &Op, counting: &Op, plain: Expr<'g>, operands: &[Known<'g>]) -> Expr<'g> {
    let g = plain.builder();
    let [bias @ .., a, b] = operands else { return plain };
    let count = |a: Expr<'g>, b: Expr<'g>| g.apply(counting.clone(), &[a, b].map(|x| x.cast(DType::I32)));
    let from_left = count(!is_finite(a.value), !b.zeros_or_none());
    let from_right = count(!a.zeros_or_none(), !is_finite(b.value));
    let cleaned: Vec<Expr<'g>> =
        bias.iter().map(|bias| bias.value).chain([a, b].map(|x| finite_part(x.value))).collect();
    (from_left + from_right).gt(0).select(plain, g.apply(op.clone(), &cleaned))
}

fn attention<'g>(spec: AttentionSpec, plain: Expr<'g>, operands: &[Known<'g>]) -> Expr<'g> {
    let g = plain.builder();
    let mut cleaned: Vec<Expr<'g>> = operands.iter().map(|operand| operand.value).collect();
    let (q, k, v) = (cleaned[0], cleaned[1], cleaned[2]);
    (cleaned[1], cleaned[2]) = (finite_part(k), finite_part(v));

    // With every score 0, the mask alone weighs the keys that are not finite.
    let is_bad_key = (!is_finite(k)).cast(DType::I32).sum(&[-1], Keep).gt(0);
    let is_bad = (is_bad_key | !is_finite(v)).cast(DType::F64);
    let blank = |x: Expr<'g>| g.scalar(DType::F64, 0.0).broadcast(x.shape());
    let mut weighed = vec![blank(q), blank(k), is_bad];
    weighed.extend(cleaned.get(3).map(|mask| mask.cast(DType::F64)));
    let sees_none = g.apply(Op::Attention(spec), &weighed).lt(NO_WEIGHT);
    sees_none.select(g.apply(Op::Attention(spec), &cleaned), plain)
}

/// A sum of scores, in which a mask that hides one takes the place of a NaN or an infinity there.
fn masked_scores<'g>(sum: Expr<'g>, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let hides = |mask: Expr<'g>, score: Expr<'g>| is_hidden(mask) & !score.lt(f64::INFINITY);
    hides(a, b).select(a, hides(b, a).select(b, sum))
}

fn is_hidden(score: Expr<'_>) -> Expr<'_> {
    score.le(HIDDEN_SCORE.max(Scalar::least_finite(score.dtype()).to_f64()))
}

fn is_finite(x: Expr<'_>) -> Expr<'_> {
    x.abs().lt(f64::INFINITY)
}

fn finite_part(x: Expr<'_>) -> Expr<'_> {
    is_finite(x).select(x, 0.0)
}
