//! Builds a graph again, node by node, for the passes that change it outside the e-graph.

use tensmith_ir::{Builder, Expr, Graph, Node, Op, Value};

/// What becomes of a node, given what its operands became. `None` gives up on the whole graph.
pub(super) type Rebuilder<'a> = dyn for<'g> FnMut(&'g Builder, Value, &[Expr<'g>]) -> Option<Expr<'g>> + 'a;

/// The graph with the signature, the results and the checks of `graph`, and the nodes that `node` builds.
pub(super) fn rebuilt(graph: &Graph, node: &mut Rebuilder<'_>) -> Option<Graph> {
    let g = Builder::new();
    // The order of the inputs is part of the signature.
    for &input in &graph.inputs {
        g.set_origins(graph[input].origins.clone());
        unchanged(&g, &graph[input], &[]);
    }
    let mut built: Vec<Expr<'_>> = Vec::with_capacity(graph.len());
    for (value, given) in graph.nodes() {
        g.set_origins(given.origins.clone());
        let operands: Vec<Expr<'_>> = given.operands.iter().map(|operand| built[operand.0]).collect();
        built.push(node(&g, value, &operands)?);
    }
    graph.outputs.iter().for_each(|output| g.output(&output.name, built[output.value.0]));
    graph.updates.iter().for_each(|(state, next)| g.update_state(built[state.0], built[next.0]));
    let mut result = g.into_graph().ok()?;
    result.checks.clone_from(&graph.checks);
    Some(result.compacted())
}

/// The same op on other operands of the same types.
pub(super) fn unchanged<'g>(g: &'g Builder, node: &Node, operands: &[Expr<'g>]) -> Expr<'g> {
    match &node.op {
        Op::View(view) => operands[0].view(view.clone()),
        op => g.apply_typed(op.clone(), operands, node.ty.clone()),
    }
}
