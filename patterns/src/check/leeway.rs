//! What the default class lets a rewrite do with NaN and infinity. The checker, `--verify` and the tests share it.
//!
//! A term that is zero by structure may be left out, and with it a NaN that it would have spread. A sum that is not
//! finite may be NaN in one order and infinite in another.
//!
//! Invariant: an element that no NaN or infinity reaches is excused nothing.

use tensmith_ir::interpret::{run, run_observed};
use tensmith_ir::{BinaryOp, Builder, Graph, Op, ReduceOp, Scalar, Tensor};

use super::rebuild::rebuilt;
use super::structure::without_structural_zeros;

/// The answers that a program may give on inputs that lead to a NaN or an infinity.
pub struct Leeway {
    /// The program without its structural zeros.
    sparing: Graph,
    /// Its outputs.
    spared: Vec<Tensor>,
    /// The outputs of the program as it was given.
    strict: Vec<Tensor>,
    /// Whether an output may be NaN for infinite, or the reverse.
    trades: bool,
    /// For each output, the elements that such a trade inside the program makes finite, or changes while finite.
    unsettled: Vec<Vec<bool>>,
}

impl Leeway {
    /// The leeway of a program that may be rewritten anywhere. There is none if all of its arithmetic stays finite.
    pub fn new(graph: &Graph, inputs: &[Tensor]) -> Option<Leeway> {
        let mut is_needed = false;
        let outcome = run_observed(graph, inputs, &mut |value, tensor| {
            let op = &graph[value].op;
            let spreads = is_sum(op) || is_arithmetic(op) || matches!(op, Op::Result { .. });
            is_needed = is_needed || (spreads && !is_finite(tensor));
        });
        let strict = outcome.ok().filter(|_| is_needed)?.outputs;
        let mut leeway = Leeway::at_outputs(graph, inputs, strict, has_sum(graph))?;
        for stand_in in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            // A trade may send an index astray, and then says nothing of the elements.
            let Some(Ok(other)) = traded(&leeway.sparing, stand_in).map(|traded| run(&traded, inputs)) else {
                continue;
            };
            for ((unsettled, own), other) in
                leeway.unsettled.iter_mut().zip(&leeway.spared).zip(&other.outputs)
            {
                for ((unsettled, a), b) in unsettled.iter_mut().zip(own.iter()).zip(other.iter()) {
                    *unsettled |= !is_same(a, b) && (a.to_f64().is_finite() || b.to_f64().is_finite());
                }
            }
        }
        Some(leeway)
    }

    /// The leeway of a rewrite that ends at the outputs, which are `strict`.
    pub(super) fn at_outputs(
        graph: &Graph,
        inputs: &[Tensor],
        strict: Vec<Tensor>,
        trades: bool,
    ) -> Option<Leeway> {
        let sparing = without_structural_zeros(graph)?;
        let (sparing, spared) = match run(&sparing, inputs) {
            Ok(outcome) => (sparing, outcome.outputs),
            Err(_) => (graph.clone(), strict.clone()),
        };
        let unsettled = spared.iter().map(|output| vec![false; output.len()]).collect();
        Some(Leeway { sparing, spared, strict, trades, unsettled })
    }

    /// The program that an [excused](Leeway::excused) answer is held to. It takes the same inputs.
    pub fn program(&self) -> &Graph {
        &self.sparing
    }

    /// The outputs of that program.
    pub fn expected(&self) -> &[Tensor] {
        &self.spared
    }

    /// `actual`, with the expected element in the place of each that differs from it only as the class allows.
    pub fn excused(&self, actual: &[Tensor]) -> Vec<Tensor> {
        actual.iter().enumerate().map(|(output, actual)| self.excused_output(output, actual)).collect()
    }

    fn excused_output(&self, output: usize, actual: &Tensor) -> Tensor {
        let (strict, spared) = (&self.strict[output], &self.spared[output]);
        if actual.shape() != spared.shape() || strict.shape() != spared.shape() {
            return actual.clone();
        }
        let element = |position: usize| {
            let [actual, strict, spared] = [actual, strict, spared].map(|tensor| tensor.at(position));
            let keeps_terms =
                !is_same(strict, spared) && (is_same(actual, strict) || is_trade(actual, strict));
            let is_excused =
                keeps_terms || (self.trades && is_trade(actual, spared)) || self.unsettled[output][position];
            if is_excused { spared } else { actual }
        };
        Tensor::from_fn(actual.dtype(), actual.shape(), element).unwrap_or_else(|_| actual.clone())
    }
}

/// `graph` with `stand_in` for each sum that could be it: NaN for an infinity, or an infinity for NaN. A factor or a
/// term that is applied to a sum can move into it, so that counts as well.
fn traded(graph: &Graph, stand_in: f64) -> Option<Graph> {
    let g = Builder::new();
    let mut is_summed: Vec<bool> = Vec::with_capacity(graph.len());
    rebuilt(&g, graph, &|region| traded(region, stand_in), &mut |value, plain| {
        let node = &graph[value];
        let is_moved = matches!(node.op, Op::View(_) | Op::Cast(_) | Op::Concat { .. });
        let follows = (is_moved || is_arithmetic(&node.op)) && node.operands.iter().any(|x| is_summed[x.0]);
        is_summed.push(node.ty.dtype.is_float() && (follows || is_sum(&node.op)));
        if is_moved || !is_summed[value.0] {
            return plain;
        }
        let is_traded = if stand_in.is_nan() { plain.abs().eq(f64::INFINITY) } else { plain.is_nan() };
        is_traded.select(plain.scalar_like(stand_in), plain)
    });
    g.into_graph().ok()
}

/// Whether a program has a sum along an axis, whose terms a rewrite may group otherwise.
pub(super) fn has_sum(graph: &Graph) -> bool {
    graph.nodes().any(|(_, node)| is_sum(&node.op) || node.op.regions().into_iter().any(|x| has_sum(x)))
}

pub(super) fn is_sum(op: &Op) -> bool {
    match op {
        Op::MatMul { .. } | Op::Conv(_) | Op::ConvTransposed(_) | Op::AddMm { .. } | Op::BAddBmm { .. } => {
            true
        }
        Op::Mean { .. } | Op::Attention(_) => true,
        Op::Reduce { op, .. } | Op::Scan { op, .. } => *op == ReduceOp::Sum,
        _ => false,
    }
}

pub(super) fn is_arithmetic(op: &Op) -> bool {
    matches!(op, Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div))
}

pub(super) fn is_finite(tensor: &Tensor) -> bool {
    !tensor.dtype().is_float() || tensor.iter().all(|element| element.to_f64().is_finite())
}

/// All NaNs count as one, and so do the two zeros.
fn is_same(a: Scalar, b: Scalar) -> bool {
    let (x, y) = (a.to_f64(), b.to_f64());
    a == b || (x == 0.0 && y == 0.0) || (x.is_nan() && y.is_nan())
}

fn is_trade(a: Scalar, b: Scalar) -> bool {
    let (x, y) = (a.to_f64(), b.to_f64());
    (x.is_nan() && y.is_infinite()) || (x.is_infinite() && y.is_nan())
}
