//! Runs a program before and after a rewrite, and holds the two to the rule's class of numerics.

use std::ops::Range;

use tensmith_ir::interpret::{self, Reference, Tolerance, Values, compare_tensors};
use tensmith_ir::random_program::Case;
use tensmith_ir::{BinaryOp, Bindings, DType, Graph, Node, Numerics, Op, Scalar, Tensor, Value};

use crate::Rule;

/// What running both sides showed.
pub(super) enum Finding {
    /// No inputs were found that the program accepts and that the class covers.
    Nothing,
    Agree,
    /// The inputs, and what is wrong with the answer.
    Differ(Vec<Tensor>, String),
}

/// Tries plain inputs, unusual ones and ones near the program's constants, from each of `seeds`.
pub(super) fn judge(
    rule: &Rule,
    before: &Graph,
    after: &Graph,
    sizes: &Bindings,
    seeds: Range<u64>,
) -> Finding {
    // Reassociating moves overflow, so only `exact` is held to the extremes of a dtype.
    let unusual = if rule.numerics == Numerics::Exact { Values::Hostile } else { Values::Special };
    let (mut finding, mut case) = (Finding::Nothing, Case { graph: before.clone(), inputs: Vec::new() });
    let sampled = |seed: u64, kind: Values| -> Option<Vec<Tensor>> {
        let inputs = interpret::sample_inputs(before, sizes, seed, kind).ok()?;
        let change = |x: f64| {
            let x = if kind != Values::Plain && seed % 2 == 1 { made_special(x) } else { x };
            if rule.numerics >= Numerics::Finite { made_finite(x) } else { x }
        };
        Some(inputs.iter().map(|input| map_floats(input, |_, x| change(x))).collect())
    };
    let edges = edges(before);
    let at_edges = |seed: u64| -> Option<Vec<Tensor>> {
        let inputs = (!edges.is_empty()).then(|| sampled(seed, Values::Plain))??;
        Some(inputs.iter().map(|input| moved_to(&edges, input, seed)).collect())
    };
    let trials =
        seeds.flat_map(|seed| [sampled(seed, Values::Plain), sampled(seed, unusual), at_edges(seed)]);
    for inputs in trials.flatten() {
        case.inputs = inputs;
        match difference(rule.numerics, rule.bound, &case, after) {
            Some(Some(difference)) => return Finding::Differ(case.inputs, difference),
            Some(None) => finding = Finding::Agree,
            None => {}
        }
    }
    finding
}

/// How the answer of `after` differs from the case's by more than `numerics` and `bound` allow, if it
/// does. `None` if the case fails in the interpreter, or is outside the class.
pub fn difference(
    numerics: Numerics,
    bound: Option<f64>,
    case: &Case,
    after: &Graph,
) -> Option<Option<String>> {
    let mut values = vec![None; case.graph.len()];
    let mut keep = |value: Value, tensor: &Tensor| values[value.0] = Some(tensor.clone());
    let expected = interpret::run_observed(&case.graph, &case.inputs, &mut keep).ok()?.outputs;
    let is_finite = |tensor: &Tensor| tensor.iter().all(|x| x.to_f64().is_finite());
    if numerics >= Numerics::Finite && !values.iter().flatten().all(is_finite) {
        return None;
    }
    let mut actual = match interpret::run(after, &case.inputs) {
        Ok(outcome) => outcome.outputs,
        Err(error) => return Some(Some(format!("the rewritten program fails: {error}"))),
    };
    let comparisons = actual.iter().zip(&expected).map(|(a, b)| compare_tensors(a, b, Tolerance::Exact));
    let mut wrong = comparisons.enumerate().find(|(_, comparison)| !comparison.agrees());
    if wrong.is_some() && numerics != Numerics::Exact {
        if case.graph.nodes().any(|(value, node)| overflows(value, node, &values) == Some(true)) {
            return None;
        }
        if case.graph.nodes().any(|(_, node)| matches!(node.op, Op::MatMul { .. } | Op::Conv(_))) {
            actual = actual.iter().zip(&expected).map(|(a, b)| with_nan_for_infinity_excused(a, b)).collect();
        }
        // The replacement may round a few times where the pattern does not round at all.
        let bits = expected.iter().filter_map(|output| output.dtype().significand_bits()).min();
        let slack = bound.unwrap_or(0.0) + bits.map_or(0.0, |bits| 4.0 / (1u64 << bits) as f64);
        wrong = Reference::new(&case.graph, &case.inputs).ok()?.first_wrong(&actual, slack);
    }
    Some(wrong.map(|(output, comparison)| format!("in `{}`, {comparison}", case.graph.outputs[output].name)))
}

/// Whether a node gives an infinity only for lack of range. A rewrite that rounds differently may avoid it.
fn overflows(value: Value, node: &Node, values: &[Option<Tensor>]) -> Option<bool> {
    let can_widen = matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::AddMm { .. } | Op::BAddBmm { .. });
    if !can_widen || !node.ty.dtype.is_float() {
        return None;
    }
    let widened = |operand: &Value| values[operand.0].as_ref()?.cast(DType::F64).ok();
    let operands: Vec<Tensor> = node.operands.iter().map(widened).collect::<Option<_>>()?;
    let wide = interpret::evaluate(&node.op, &operands.iter().collect::<Vec<_>>(), &Bindings::new()).ok()?;
    let mut pairs = values[value.0].as_ref()?.iter().zip(wide.iter());
    Some(pairs.any(|(narrow, wide)| narrow.to_f64().is_infinite() && wide.to_f64().is_finite()))
}

/// A factor that moves into a sum of products spreads its infinity over terms of both signs, which sum to NaN.
fn with_nan_for_infinity_excused(actual: &Tensor, expected: &Tensor) -> Tensor {
    if actual.shape() != expected.shape() {
        return actual.clone();
    }
    map_floats(actual, |position, x| match expected.at(position).to_f64() {
        y if (x.is_nan() && y.is_infinite()) || (x.is_infinite() && y.is_nan()) => y,
        _ => x,
    })
}

/// The numbers at and around each constant that a value is compared with or clamped to. Random inputs
/// seldom reach one, and the answer turns there.
fn edges(graph: &Graph) -> Vec<f64> {
    let turns = |op: &Op| matches!(op, Op::Compare(_) | Op::Binary(BinaryOp::Min | BinaryOp::Max));
    let operands = graph.nodes().filter(|(_, node)| turns(&node.op)).flat_map(|(_, node)| &node.operands);
    let number = |mut value: Value| loop {
        match graph[value].op {
            Op::View(_) => value = graph[value].operands[0],
            Op::Scalar(number) => return Some(number.to_f64()),
            _ => return None,
        }
    };
    let constants = operands.filter_map(|&operand| number(operand)).filter(|number| number.is_finite());
    constants.flat_map(|number| [number, number + 1.0, number - 1.0, 2.0 * number]).collect()
}

/// Puts one of `edges` in the place of each number. Equal elements stay equal.
fn moved_to(edges: &[f64], tensor: &Tensor, seed: u64) -> Tensor {
    let moved = |position| {
        let old = tensor.at(position);
        let choice = (old.to_f64().abs() * 1009.0) as u64 % 7919 + seed % 7919;
        let new = Scalar::from_f64(tensor.dtype(), edges[choice as usize % edges.len()]);
        if new.to_f64().is_finite() && tensor.dtype() != DType::Bool { new } else { old }
    };
    Tensor::from_fn(tensor.dtype(), tensor.shape(), moved).expect("a small tensor")
}

/// A small tensor seldom holds the one special value that matters, unless most of its elements are special.
/// Equal elements stay equal, as an input with a stride of 0 needs.
fn made_special(x: f64) -> f64 {
    const SPECIAL: [f64; 6] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0];
    let is_plain = (1e-3..3.0).contains(&x.abs()) && x.abs() != 1.0;
    SPECIAL.get((x.abs() * 1000.0) as usize % 7).copied().filter(|_| is_plain).unwrap_or(x)
}

/// Puts zero and large numbers in the place of NaN and the infinities.
fn made_finite(x: f64) -> f64 {
    match x {
        _ if x.is_nan() => 0.0,
        _ if x.is_infinite() => 8f64.copysign(x),
        _ => x,
    }
}

fn map_floats(tensor: &Tensor, change: impl Fn(usize, f64) -> f64) -> Tensor {
    if !tensor.dtype().is_float() {
        return tensor.clone();
    }
    let changed = |position| Scalar::from_f64(tensor.dtype(), change(position, tensor.at(position).to_f64()));
    Tensor::from_fn(tensor.dtype(), tensor.shape(), changed).expect("a small tensor")
}
