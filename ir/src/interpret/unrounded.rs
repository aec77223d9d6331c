//! The other end of what a kernel may do with half floats: it may skip their rounding between two ops.

use std::sync::Arc;

use crate::{BuildError, Builder, ConvSpec, Expr, Graph, Op};

/// `graph` with each op on half floats done in `f32`, and its result left unrounded. Casts, outputs and the
/// operands of all other ops are still rounded.
pub fn unrounded(graph: &Graph) -> Result<Graph, BuildError> {
    let g = Builder::new();
    let mut built: Vec<Expr<'_>> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        g.set_origins(node.origins.clone());
        let wide = widened(&node.op);
        let operand = |value: &crate::Value| {
            let dtype = graph[*value].ty.dtype;
            built[value.0].cast(if wide.is_some() { dtype.widened() } else { dtype })
        };
        let operands: Vec<Expr<'_>> = node.operands.iter().map(operand).collect();
        built.push(g.apply(wide.unwrap_or_else(|| node.op.clone()), &operands));
    }
    for output in &graph.outputs {
        g.output(&output.name, built[output.value.0].cast(graph[output.value].ty.dtype));
    }
    for &(state, next) in &graph.updates {
        g.update_state(built[state.0], built[next.0].cast(graph[next].ty.dtype));
    }
    g.into_graph()
}

/// The op on wide operands, if a kernel can take them unrounded.
fn widened(op: &Op) -> Option<Op> {
    let wide = |spec: &ConvSpec| Arc::new(ConvSpec { out: spec.out.widened(), ..spec.clone() });
    match op {
        Op::MatMul { out } => Some(Op::MatMul { out: out.widened() }),
        Op::Conv(spec) => Some(Op::Conv(wide(spec))),
        Op::ConvTransposed(spec) => Some(Op::ConvTransposed(wide(spec))),
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::View(_) => Some(op.clone()),
        Op::Reduce { .. } | Op::Scan { .. } | Op::Mean { .. } => Some(op.clone()),
        Op::Softmax { .. } | Op::LogSoftmax { .. } | Op::LayerNorm { .. } | Op::RmsNorm { .. } => {
            Some(op.clone())
        }
        _ => None,
    }
}
