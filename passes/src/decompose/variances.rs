//! Finds the variances that a graph spells out, so that each comes from the same pass over its rows as their mean.

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{BinaryOp, Dim, Expr, Graph, Op, ReduceOp, Value, View};

use super::Decomposer;

#[derive(Default)]
pub(super) struct Variances {
    /// By their sums or means.
    distances: FxHashMap<Value, Distances>,
    /// The value under the view of each `x`.
    centred: FxHashSet<Value>,
}

/// `(x - centre)²`, which is summed through `view`.
struct Distances {
    x: Value,
    /// One for each row, before it is broadcast.
    centre: Value,
    view: View,
}

impl Variances {
    pub fn of(graph: &Graph) -> Variances {
        let mut variances = Variances::default();
        for (value, _) in graph.nodes() {
            if let Some(distances) = squared_distances(graph, value) {
                variances.centred.insert(split_view(graph, distances.x).0);
                variances.distances.insert(value, distances);
            }
        }
        variances
    }

    /// `value` from parts of its rows, if it is such a variance or its mean, and parts pay.
    pub fn decompose<'g>(
        &self,
        decomposer: &Decomposer<'g, '_>,
        graph: &Graph,
        value: Value,
        built: &[Expr<'g>],
    ) -> Option<Expr<'g>> {
        let node = &graph[value];
        let axes = summed_axes(&node.op)?;
        let terms = built[node.operands[0].0];
        let sum = match self.distances.get(&value) {
            Some(Distances { x, centre, view }) => {
                decomposer.squared_distances_of_parts(built[x.0].view(view.clone()), built[centre.0], axes)?
            }
            None if self.centred.contains(&split_view(graph, node.operands[0]).0) => {
                decomposer.sum_of_parts(terms, axes)?
            }
            None => return None,
        };
        let count = axes.iter().fold(Dim::ONE, |count, &axis| count * terms.dim(axis as isize));
        let result = if let Op::Mean { .. } = node.op { sum / count } else { sum };
        Some(result.coerce(&node.ty.shape))
    }
}

fn summed_axes(op: &Op) -> Option<&[usize]> {
    match op {
        Op::Mean { axes } | Op::Reduce { op: ReduceOp::Sum, axes } => Some(axes),
        _ => None,
    }
}

/// What `value` sums, if it is such distances, and nothing is rounded to half.
fn squared_distances(graph: &Graph, value: Value) -> Option<Distances> {
    let operands_of = |value: Value, op: BinaryOp| {
        let node = &graph[value];
        (node.op == Op::Binary(op)).then(|| (node.operands[0], node.operands[1]))
    };
    let node = &graph[value];
    summed_axes(&node.op).filter(|_| node.ty.dtype.is_float() && !node.ty.dtype.is_half())?;
    let (squares, view) = split_view(graph, node.operands[0]);
    let (distance, _) = operands_of(squares, BinaryOp::Mul).filter(|(a, b)| a == b)?;
    let (x, repeated) = operands_of(distance, BinaryOp::Sub)?;
    let (centre, spread) = split_view(graph, repeated);
    let is_by_rows = spread.then(&view) == View::broadcast(&node.ty.shape, view.shape());
    let has_no_more = graph[centre].ty.element_count() == node.ty.element_count();
    (is_by_rows && has_no_more).then_some(Distances { x, centre, view })
}

fn split_view(graph: &Graph, value: Value) -> (Value, View) {
    match &graph[value].op {
        Op::View(view) => (graph[value].operands[0], view.clone()),
        _ => (value, View::contiguous(&graph[value].ty.shape)),
    }
}
