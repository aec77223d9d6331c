//! How rows pass from the operands of an op to its result.
//!
//! Invariant: where rows pass, each row of the result reads only the same row of that operand.

use tensmith_ir::{Dim, Graph, Node, Op, Symbol, Value};

use super::rows::Rows;

/// The rows of `node`'s result, given those of its operand at `position`.
pub(super) fn forward(graph: &Graph, node: &Node, position: usize, rows: Rows) -> Option<Rows> {
    let operand = &graph[node.operands[position]].ty.shape;
    match &node.op {
        Op::View(view) => rows.through(view, operand),
        _ => along_axes(graph, node, position, rows, [operand, &node.ty.shape]),
    }
}

/// The rows of `node`'s operand at `position`, given those of its result.
pub(super) fn backward(graph: &Graph, node: &Node, position: usize, rows: Rows) -> Option<Rows> {
    let operand = &graph[node.operands[position]].ty.shape;
    match &node.op {
        Op::View(view) => rows.under(view, operand),
        _ => along_axes(graph, node, position, rows, [&node.ty.shape, operand]),
    }
}

fn along_axes(graph: &Graph, node: &Node, position: usize, rows: Rows, shapes: [&[Dim]; 2]) -> Option<Rows> {
    match &mixed_axes(graph, node, position)?[..] {
        [] if node.op.is_pointwise() => Some(rows),
        mixed => rows.moved(shapes[0], shapes[1], |axis| (!mixed.contains(&axis)).then_some(axis)),
    }
}

/// The axes of an operand along which an element of the result reads others than its own. `None` stands for
/// all of them, and for an operand in which a wrong element could fail the run: an index or a divisor.
fn mixed_axes(graph: &Graph, node: &Node, position: usize) -> Option<Vec<usize>> {
    let rank = node.ty.rank();
    if graph[node.operands[position]].ty.rank() != rank {
        return None;
    }
    Some(match &node.op {
        Op::Binary(op) if op.refuses_zero(node.ty.dtype) && position == 1 => return None,
        op if op.is_pointwise() => Vec::new(),
        Op::Reduce { axes, .. } | Op::Mean { axes } => axes.clone(),
        Op::Scan { axis, .. }
        | Op::Concat { axis }
        | Op::Softmax { axis }
        | Op::LogSoftmax { axis }
        | Op::LayerNorm { axis, .. }
        | Op::RmsNorm { axis, .. } => vec![*axis],
        Op::Gather { axis } if position == 0 => vec![*axis],
        op if is_product(op) => match node.operands.len() - position {
            1 => vec![rank - 2],
            2 => vec![rank - 1],
            _ => Vec::new(),
        },
        Op::Attention(_) if position == 0 => vec![rank - 1],
        _ => return None,
    })
}

/// Whether this is a matrix product, whose last two operands are its factors.
pub(super) fn is_product(op: &Op) -> bool {
    matches!(op, Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. })
}

/// The factors of a product in which one matrix serves every row, as in a linear layer.
pub(super) fn as_projection(graph: &Graph, node: &Node) -> Option<[Value; 2]> {
    let &[.., rows, matrix] = &node.operands[..] else { return None };
    (is_product(&node.op) && graph[matrix].ty.rank() == 2).then_some([rows, matrix])
}

/// For each value, whether it comes after a product on what a run is given. Only those are packed, so the
/// others can say which rows to keep.
pub(super) fn activations(graph: &Graph) -> Vec<bool> {
    let is_constant = graph.constant_values();
    let mut late_sizes: Vec<Symbol> = Vec::new();
    let mut is_activation: Vec<bool> = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        let starts = is_product(&node.op)
            || matches!(
                node.op,
                Op::Conv(_) | Op::ConvTransposed(_) | Op::Attention(_) | Op::If(_) | Op::Loop(_)
            );
        let follows = node.operands.iter().any(|operand| is_activation[operand.0])
            || (!late_sizes.is_empty() && node.op.symbols().iter().any(|size| late_sizes.contains(size)));
        let own = (starts && !is_constant[value.0]) || follows;
        if own {
            late_sizes.extend(node.op.binds());
        }
        is_activation.push(own);
    }
    is_activation
}
