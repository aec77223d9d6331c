//! `If`, `Loop` and `Scan`, as regions of the IR or, where the import can decide them, in line.

use indexmap::IndexSet;
use tensmith_ir::builder::expand::{Arm, Iteration, Trips};
use tensmith_ir::{Builder, CompareOp, DType, Dim, Expr, Op};

use super::{Row, items, many};
use crate::import::{Item, Node, Result, free_names};
use crate::proto::GraphProto;
use crate::{ImportError, RANDOM_KEYS};

pub const OPS: &[Row] = &[items("If", 1, branch), items("Loop", 1, repeat), many("Scan", 8, scan)];

/// A result of a region, which is missing only after a mistake.
pub fn nth<'g>(n: &Node<'_, 'g>, results: &[Expr<'g>], position: usize) -> Result<Expr<'g>> {
    results.get(position).copied().ok_or_else(|| n.error("its subgraph gives too few results"))
}

pub fn tensors<'r>(n: &Node<'_, '_>, items: &[Item<'r>]) -> Result<Vec<Expr<'r>>> {
    let tensors: Option<_> = items.iter().map(Item::tensor).collect();
    tensors.ok_or_else(|| n.error("only tensors can flow through control that is decided at run time"))
}

fn as_items<'r>(tensors: &[Expr<'r>]) -> Vec<Item<'r>> {
    tensors.iter().copied().map(Item::Tensor).collect()
}

/// What a node's subgraphs read from around them.
struct Captures<'a, 'g> {
    node: &'a Node<'a, 'g>,
    named: Vec<(&'a str, Item<'g>)>,
    /// The tensors of `named`, in order.
    values: Vec<Expr<'g>>,
}

impl<'a, 'g> Captures<'a, 'g> {
    fn new(node: &'a Node<'a, 'g>, graphs: &[&'a GraphProto]) -> Result<Self> {
        let names: IndexSet<&str> = graphs.iter().flat_map(|graph| free_names(graph)).collect();
        let mut named =
            names.into_iter().map(|name| Ok((name, node.named(name)?))).collect::<Result<Vec<_>>>()?;
        named.extend(node.scope.nested_keys().map(|keys| (RANDOM_KEYS, keys)));
        let values = named.iter().flat_map(|(_, item)| item.tensors()).collect();
        Ok(Captures { node, named, values })
    }

    /// Whether each symbol of `size` is in the shape of a captured tensor.
    fn have_size(&self, size: Dim) -> bool {
        let sizes: Vec<Dim> = self.values.iter().flat_map(|value| value.shape()).collect();
        size.symbols().iter().all(|symbol| sizes.iter().any(|size| size.symbols().contains(symbol)))
    }

    /// Imports a subgraph into a region, where `passed` stands for `self.values`. A loop gives its `step`.
    fn import<'r>(
        &self,
        g: &'r Builder,
        graph: &GraphProto,
        step: Option<Expr<'r>>,
        inputs: &[Expr<'r>],
        passed: &[Expr<'r>],
    ) -> Result<Vec<Expr<'r>>> {
        let n = self.node;
        // Shapes that are known outside stay known inside.
        let mut values =
            self.values.iter().zip(passed).map(|(&outer, &inner)| n.rebuilt_in(g, outer).unwrap_or(inner));
        let mut captured: Vec<(&str, Item<'r>)> =
            self.named.iter().map(|(name, item)| (*name, item.refilled(&mut values))).collect();
        if let (Some((RANDOM_KEYS, Item::Tensor(keys))), Some(step)) = (captured.last_mut(), step) {
            *keys = keys.derived_key(step);
        }
        match n.scope.isolate(g, graph, as_items(inputs), captured) {
            Ok(outputs) => tensors(n, &outputs),
            // Those are the region's inputs; the caller can only give what they depend on.
            Err(ImportError::NeedsInputs { values, .. }) if !values.is_empty() => {
                let is_named = |inner: &Expr<'r>| matches!(inner.definition(), Some((Op::Input(x), _)) if values.contains(&x.name));
                let outer = self.values.iter().zip(passed).filter(|(_, inner)| is_named(inner));
                Err(n.needs_values(&outer.map(|(&outer, _)| outer).collect::<Vec<_>>()))
            }
            Err(error) => Err(error),
        }
    }
}

fn branch<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (condition, then, otherwise) =
        (n.scalar(0), n.required("then_branch", Node::graph)?, n.required("else_branch", Node::graph)?);
    let inlined = |holds: bool| n.scope.inline(if holds { then } else { otherwise }, Vec::new());
    if let Some(holds) = n.known_size(condition) {
        return inlined(holds != Dim::ZERO);
    }
    let specialised = || {
        Some(n.needs_values(&[condition])).filter(|needs| matches!(needs, ImportError::NeedsInputs { .. }))
    };
    // A switch that the caller sets has two values, and each branch is best optimised with what is around it.
    let is_switch = !n.scope.in_region && matches!(n.input(0).definition(), Some((Op::Input(_), _)));
    if let Some(needs) = (is_switch && n.inlines_switches()).then(specialised).flatten() {
        return Err(needs);
    }
    let captures = Captures::new(n, &[then, otherwise])?;
    let results = n.g.branch(condition, &captures.values, &|arm, g, passed| {
        captures.import(g, if arm == Arm::Then { then } else { otherwise }, None, &[], passed)
    });
    // The branch that fails to import may be one that these inputs never take.
    match n.g.take_error().map_or(results, |mistake| Err(n.error(mistake.cause()))) {
        Ok(results) => Ok(as_items(&results)),
        Err(error) => match (specialised(), compared_sizes(n, condition)) {
            (Some(needs), _) => Err(needs),
            // This is how PyTorch exports `squeeze(axis)`: the rank depends on whether a size is 1.
            (None, Some((a, b))) if captures.have_size(a - b) => inlined(n.guess_equal(a, b)),
            (None, _) => Err(error),
        },
    }
}

/// The two sizes whose equality `condition` tests.
fn compared_sizes<'g>(n: &Node<'_, 'g>, condition: Expr<'g>) -> Option<(Dim, Dim)> {
    match condition.definition()? {
        (Op::View(_), source) => compared_sizes(n, source[0]),
        (Op::Compare(CompareOp::Eq), sides) => n.known_size(sides[0]).zip(n.known_size(sides[1])),
        _ => None,
    }
}

fn repeat<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (body, initial) = (n.required("body", Node::graph)?, n.items(2));
    let (limit, condition) = (n.optional(0).map(Expr::item), n.optional(1).map(Expr::item));
    ensure!(n, body.output.len() > initial.len(), "its body must give a condition and each carried value");
    ensure!(
        n,
        limit.is_some() || condition.is_some(),
        "with neither a trip count nor a condition, it never ends"
    );
    let captures = Captures::new(n, &[body])?;
    let has_sequences =
        initial.iter().chain(captures.named.iter().map(|(_, item)| item)).any(|item| item.tensor().is_none());
    if has_sequences {
        return unrolled(n, body, limit, condition);
    }
    let trips = match (limit.and_then(|limit| n.known_size(limit)), condition) {
        (Some(count), None) => Trips::Exactly(count.maximum(0)),
        _ => Trips::While {
            condition: condition.unwrap_or_else(|| n.g.scalar(DType::Bool, 1.0)),
            limit: limit.unwrap_or_else(|| n.g.size(i64::MAX)),
        },
    };
    let results = n.g.repeat(trips, &tensors(n, &initial)?, &captures.values, &|step, carried, passed| {
        let g = step.builder();
        let outputs =
            captures.import(g, body, Some(step), &[&counters(body, step)[..], carried].concat(), passed)?;
        let (carried, stacked) = outputs[1..].split_at(carried.len());
        Result::Ok(Iteration {
            proceed: condition.map(|_| outputs[0].item()),
            carried: carried.to_vec(),
            stacked: stacked.to_vec(),
        })
    })?;
    Ok(as_items(&results))
}

/// The number of the iteration and the true condition, with the rank that the body declares.
fn counters<'r>(body: &GraphProto, step: Expr<'r>) -> [Expr<'r>; 2] {
    let rank = |position: usize| {
        Some(body.input.get(position)?.ty.as_ref()?.tensor_type.as_ref()?.shape.as_ref()?.dim.len())
    };
    let ranked =
        |position: usize, value: Expr<'r>| if rank(position) == Some(1) { value.unsqueeze(0) } else { value };
    [ranked(0, step), ranked(1, step.builder().scalar(DType::Bool, 1.0))]
}

/// A sequence exists only at import time, so a loop that uses one is written out.
fn unrolled<'g>(
    n: &Node<'_, 'g>,
    body: &GraphProto,
    limit: Option<Expr<'g>>,
    mut condition: Option<Expr<'g>>,
) -> Result<Vec<Item<'g>>> {
    let mut carried = n.items(2);
    let mut stacks = vec![Vec::new(); body.output.len() - 1 - carried.len()];
    for step in 0..limit.map_or(Ok(i64::MAX), |limit| n.integer(limit))? {
        if condition.map(|condition| n.integer(condition)).transpose()? == Some(0) {
            break;
        }
        let count = carried.len();
        let outputs = n.scope.inline(body, [as_items(&counters(body, n.g.size(step))), carried].concat())?;
        condition = condition.and(outputs[0].tensor());
        carried = outputs[1..=count].to_vec();
        stacks
            .iter_mut()
            .zip(tensors(n, &outputs[1 + count..])?)
            .for_each(|(stack, slice)| stack.push(slice.unsqueeze(0)));
    }
    carried.extend(stacks.iter().map(|stack| Item::Tensor(n.g.concat(0, stack))));
    Ok(carried)
}

fn scan<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    if n.opset > 8 {
        return scanned(n, &n.inputs(), "scan_input_directions");
    }
    // Opset 8 has an outer axis for a batch, and its first input is for lengths.
    let inputs = tensors(n, &n.items(1))?;
    let mut stacks = vec![Vec::new(); n.proto.output.len()];
    for example in 0..n.fixed(nth(n, &inputs, 0)?.dim(0))? {
        let results =
            scanned(n, &inputs.iter().map(|input| input.at(0, example)).collect::<Vec<_>>(), "directions")?;
        nth(n, &results, 0)?;
        stacks.iter_mut().zip(results).for_each(|(stack, result)| stack.push(result.unsqueeze(0)));
    }
    Ok(stacks.iter().map(|stack| n.g.concat(0, stack)).collect())
}

fn scanned<'g>(n: &Node<'_, 'g>, inputs: &[Expr<'g>], directions: &str) -> Result<Vec<Expr<'g>>> {
    let (body, count) = (n.required("body", Node::graph)?, n.required("num_scan_inputs", Node::count)?);
    ensure!(n, (1..=inputs.len()).contains(&count), "it cannot scan {count} of its {} inputs", inputs.len());
    let (initial, sequences) = inputs.split_at(inputs.len() - count);
    ensure!(n, body.output.len() >= initial.len(), "its body must give each state");
    let entry = |name: &str, position: usize| {
        n.ints(name).and_then(|list| list.get(position).copied()).unwrap_or(0) as isize
    };
    let oriented =
        |x: Expr<'g>, name: &str, position: usize| if entry(name, position) == 0 { x } else { x.flip(0) };

    let length = sequences[0].dim(entry("scan_input_axes", 0));
    let leading = |(position, x): (usize, &Expr<'g>)| {
        oriented(x.move_axis(entry("scan_input_axes", position), 0), directions, position)
            .unflatten(0, &[length])
    };
    let captures = Captures::new(n, &[body])?;
    let passed: Vec<Expr<'g>> =
        sequences.iter().enumerate().map(leading).chain(captures.values.iter().copied()).collect();
    let mut results = n.g.repeat(Trips::Exactly(length), initial, &passed, &|step, carried, passed| {
        let inputs: Vec<Expr<'_>> =
            carried.iter().copied().chain(passed[..count].iter().map(|x| x.take(0, step))).collect();
        let mut outputs = captures.import(step.builder(), body, Some(step), &inputs, &passed[count..])?;
        Result::Ok(Iteration { stacked: outputs.split_off(carried.len()), ..Iteration::carrying(outputs) })
    })?;
    n.ignore(&["scan_output_axes", "scan_output_directions"]);
    for (position, stacked) in results.iter_mut().skip(initial.len()).enumerate() {
        *stacked = oriented(*stacked, "scan_output_directions", position)
            .move_axis(0, entry("scan_output_axes", position));
    }
    Ok(results)
}
