//! What rounding may do to an answer, beyond the noise that the interpreter's `Reference` adds to each op.

use tensmith_ir::{DType, Graph, Node, Tensor, interpret};

use super::attempt::terms;
use super::inputs::map_floats;
use super::leeway::has_sum;
use super::range::Run;

/// How many units in the last place a replacement may round away where the pattern does not round at all.
const SLACK_UNITS: f64 = 4.0;

/// A few units in the last place of the outputs. The interpreter sums in `f64`, so a sum in that dtype is itself
/// rounded at each term, and gets as many for each.
pub(super) fn rounding(run: &Run<'_>) -> f64 {
    let unit = run.outputs.iter().map(|output| unit(output.dtype()) / 2.0).fold(0.0, f64::max);
    let wide = run.graph.nodes().filter(|(_, node)| node.ty.dtype == DType::F64);
    let terms: u64 = wide.filter_map(|(_, node)| terms(run.graph, node, &run.sizes)).sum();
    SLACK_UNITS * unit.max(f64::EPSILON * terms as f64)
}

/// The distance from 1 to the next float, or 0 for other dtypes.
fn unit(dtype: DType) -> f64 {
    dtype.significand_bits().map_or(0.0, |bits| 2.0 / (1u64 << bits) as f64)
}

/// `actual`, with the expected element for each that is as near to it as a unit in the last place of the inputs reaches.
/// Noise cancels over a long sum, but the rounding of a partial sum is like the same error in each of its terms.
pub(super) fn within_bias(
    graph: &Graph,
    inputs: &[Tensor],
    expected: &[Tensor],
    actual: &[Tensor],
) -> Vec<Tensor> {
    // A comparison would turn that unit into any distance.
    let reads_float = |node: &Node| node.operands.iter().any(|&operand| graph[operand].ty.dtype.is_float());
    let decides = graph.nodes().any(|(_, node)| !node.ty.dtype.is_float() && reads_float(node));
    let mut reach: Vec<Vec<f64>> = expected.iter().map(|output| vec![0.0; output.len()]).collect();
    for position in (0..inputs.len()).filter(|_| has_sum(graph) && !decides) {
        let mut biased = inputs.to_vec();
        let factor = 1.0 + unit(inputs[position].dtype());
        biased[position] = map_floats(&inputs[position], |x| x * factor);
        let Ok(moved) = interpret::run(graph, &biased) else { continue };
        for ((reach, moved), expected) in reach.iter_mut().zip(&moved.outputs).zip(expected) {
            let distances = moved.iter().zip(expected.iter()).map(|(a, b)| (a.to_f64() - b.to_f64()).abs());
            reach.iter_mut().zip(distances).for_each(|(reach, distance)| *reach += distance);
        }
    }
    let excused = |((actual, expected), reach): ((&Tensor, &Tensor), &Vec<f64>)| {
        let element = |at: usize| {
            let error = (actual.at(at).to_f64() - expected.at(at).to_f64()).abs();
            if reach[at].is_finite() && error < reach[at] { expected.at(at) } else { actual.at(at) }
        };
        let excused = (actual.shape() == expected.shape())
            .then(|| Tensor::from_fn(actual.dtype(), actual.shape(), element));
        excused.and_then(Result::ok).unwrap_or_else(|| actual.clone())
    };
    actual.iter().zip(expected).zip(&reach).map(excused).collect()
}
