//! Builds a graph again, node by node, with some results changed.

use tensmith_ir::{Builder, Expr, Graph, Op, Region, Value};

/// Adds `graph` to `g`. `change` is shown each node as it would be, and gives what its users read instead.
/// `nested` does the same for the graph of a region, which stays as it is if that fails.
pub(super) fn rebuilt<'g>(
    g: &'g Builder,
    graph: &Graph,
    nested: &dyn Fn(&Graph) -> Option<Graph>,
    change: &mut dyn FnMut(Value, Expr<'g>) -> Expr<'g>,
) {
    let mut built: Vec<Expr<'g>> = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        g.set_origins(node.origins.clone());
        let operands: Vec<Expr<'g>> = node.operands.iter().map(|operand| built[operand.0]).collect();
        let plain = g.apply_typed(with_regions(&node.op, nested), &operands, node.ty.clone());
        built.push(change(value, plain));
    }
    for output in &graph.outputs {
        g.output(&output.name, built[output.value.0]);
    }
    for (state, next) in &graph.updates {
        g.update_state(built[state.0], built[next.0]);
    }
}

fn with_regions(op: &Op, nested: &dyn Fn(&Graph) -> Option<Graph>) -> Op {
    let mut op = op.clone();
    for region in op.regions_mut() {
        if let Some(graph) = nested(region) {
            *region = Region::new(region.name(), graph);
        }
    }
    op
}
