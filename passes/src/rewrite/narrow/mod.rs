//! Computes only the part of each value that reaches an output.
//!
//! Going backwards, each value gets the smallest box that holds what its readers take, and each op passes a box
//! on to its operands. Unlike a rule, this sees all of a value's readers at once, so it crosses residual sums.
//!
//! Invariant: every element that is still computed has the same terms, in the same order.

mod boxes;
mod needs;

use boxes::{Part, hull, view_of_part, whole};
use needs::Needs;
use tensmith_ir::{Bindings, Dim, Graph, Op, Origins, Value};
use tensmith_schedule::cost::typical_count;

use super::rebuild::{rebuilt, unchanged};

/// An op is narrowed only to this share of its elements or less. A small saving does not pay for strided operands.
const MOST_KEPT: (u64, u64) = (3, 4);

/// The graph without the work that is discarded, and the user's nodes for each product or norm that has shrunk.
/// There is none if only pointwise ops would shrink, which fusion and the rules see to.
pub(super) fn narrowed(graph: &Graph, sizes: &Bindings) -> Option<(Graph, Vec<Origins>)> {
    let plans = plan(graph, sizes);
    let is_heavy =
        |op: &Op| !op.is_pointwise() && !matches!(op, Op::View(_) | Op::Concat { .. } | Op::Pad { .. });
    let shrunk = graph.nodes().filter(|(value, node)| plans[value.0].is_some() && is_heavy(&node.op));
    let shrunk: Vec<Origins> = shrunk.map(|(_, node)| node.origins.clone()).collect();
    if shrunk.is_empty() {
        return None;
    }

    let computed = |value: Value| {
        plans[value.0].as_ref().map_or_else(|| whole(&graph[value].ty.shape), |x| x.result.clone())
    };
    let narrow = rebuilt(graph, &mut |g, value, operands| {
        let node = &graph[value];
        let Some(needs) = &plans[value.0] else { return Some(unchanged(g, node, operands)) };
        if let Op::View(view) = &needs.op {
            let source = node.operands[0];
            return Some(operands[0].view(view_of_part(view, &graph[source].ty.shape, &computed(source))?));
        }
        let mut parts = Vec::new();
        for ((&operand, built), need) in node.operands.iter().zip(operands).zip(&needs.operands) {
            parts.extend(need.as_ref().map(|need| built.view(boxes::within(&computed(operand), need))));
        }
        Some(if matches!(needs.op, Op::Concat { .. }) && parts.len() == 1 {
            parts[0]
        } else {
            g.apply(needs.op.clone(), &parts)
        })
    })?;
    Some((narrow, shrunk))
}

/// For each value, how a part of it is computed. `None` stands for the whole, from whole operands.
fn plan(graph: &Graph, sizes: &Bindings) -> Vec<Option<Needs>> {
    let count =
        |part: &Part| typical_count(part.iter().fold(Dim::ONE, |count, span| count * span.len), sizes);
    let is_constant = graph.constant_values();
    let mut plans: Vec<Option<Needs>> = vec![None; graph.len()];
    let mut demands: Vec<Option<Part>> = vec![None; graph.len()];
    graph.results().for_each(|value| demands[value.0] = Some(whole(&graph[value].ty.shape)));
    for (value, node) in graph.nodes().rev() {
        let all = whole(&node.ty.shape);
        let demand = demands[value.0].take().unwrap_or_else(|| all.clone());
        let is_view = matches!(node.op, Op::View(_));
        let is_worth_it = |needs: &Needs| {
            is_view
                || count(&needs.result).saturating_mul(MOST_KEPT.1) <= count(&all).saturating_mul(MOST_KEPT.0)
        };
        let may_shrink =
            (is_view || demand != all) && !is_constant[value.0] && !node.ty.shape.contains(&Dim::ZERO);
        let needs = may_shrink.then(|| needs::of(graph, node, demand)).flatten().filter(is_worth_it);
        for (position, &operand) in node.operands.iter().enumerate() {
            let shape = &graph[operand].ty.shape;
            let need =
                needs.as_ref().map_or_else(|| Some(whole(shape)), |needs| needs.operands[position].clone());
            let earlier = demands[operand.0].take();
            demands[operand.0] = earlier.into_iter().chain(need).reduce(|a, b| hull(&a, &b, shape));
        }
        plans[value.0] = needs;
    }
    plans
}
