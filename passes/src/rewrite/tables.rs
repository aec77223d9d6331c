//! Replaces a table of indices that is worked out from nothing, by gathers and scans, with the arithmetic that gives it.
//!
//! Models build their masks so. Once a mask compares plain indices, attention can see that it is causal.
//!
//! Invariant: the interpreter computes each table, and every element is compared with the formula.

use rustc_hash::FxHashMap;
use tensmith_ir::interpret::evaluate;
use tensmith_ir::{Bindings, Builder, DType, Dim, Expr, Graph, Node, Op, Scalar, Tensor, Value, View};

use super::rebuild::{rebuilt, unchanged};

/// The most elements of a value that is computed here. A table has one for each token of a batch.
const MOST_ELEMENTS: i64 = 1 << 16;
/// The most elements of all such values together, which bounds the time.
const MOST_WORK: i64 = 1 << 22;

/// `start + step · ((position / period) % count)`, for each position in row-major order.
#[derive(Clone, Copy)]
struct Ramp {
    start: i64,
    step: i64,
    period: usize,
    count: usize,
}

/// `graph` with its tables solved, if any can be.
pub(super) fn solved(graph: &Graph) -> Option<Graph> {
    let ramps: FxHashMap<Value, Ramp> = computed_tables(graph)
        .into_iter()
        .filter_map(|(value, table)| Some((value, Ramp::of(table.as_slice().ok()?)?)))
        .collect();
    if ramps.is_empty() {
        return None;
    }
    rebuilt(graph, &mut |g, value, operands| {
        let node = &graph[value];
        Some(match ramps.get(&value) {
            Some(ramp) => ramp.built(g, &node.ty.shape),
            None => folded(g, node, operands).unwrap_or_else(|| unchanged(g, node, operands)),
        })
    })
}

fn computed_tables(graph: &Graph) -> Vec<(Value, Tensor)> {
    let mut is_known = vec![false; graph.len()];
    for (value, node) in graph.nodes() {
        is_known[value.0] = is_computable(node) && node.operands.iter().all(|operand| is_known[operand.0]);
    }
    let is_table = |value: Value| {
        let node = &graph[value];
        is_known[value.0]
            && node.ty.dtype == DType::I64
            && matches!(node.op, Op::Gather { .. } | Op::Scan { .. })
    };
    let mut is_wanted = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        if is_wanted[value.0] || is_table(value) {
            is_wanted[value.0] = true;
            node.operands.iter().for_each(|operand| is_wanted[operand.0] = true);
        }
    }

    let mut values: FxHashMap<Value, Tensor> = FxHashMap::default();
    let mut work = 0;
    for (value, node) in graph.nodes().filter(|(value, _)| is_wanted[value.0]) {
        work += node.ty.element_count().as_const().unwrap_or(0);
        if work > MOST_WORK {
            break;
        }
        let operands: Option<Vec<&Tensor>> =
            node.operands.iter().map(|operand| values.get(operand)).collect();
        // A fault, such as an index out of range, is left for the run to report.
        let result = operands.and_then(|operands| evaluate(&node.op, &operands, &Bindings::new()).ok());
        values.extend(result.map(|result| (value, result)));
    }
    values.into_iter().filter(|&(value, _)| is_table(value)).collect()
}

fn is_computable(node: &Node) -> bool {
    let is_small = node.ty.element_count().as_const().is_some_and(|count| count <= MOST_ELEMENTS);
    let is_simple = match &node.op {
        Op::Constant(constant) => constant.is_literal(),
        Op::Scalar(_) | Op::Iota(_) | Op::View(_) | Op::Concat { .. } | Op::Pad { .. } => true,
        Op::Gather { .. } | Op::Scan { .. } | Op::Reduce { .. } => true,
        op => op.is_pointwise(),
    };
    is_small && is_simple && !node.ty.dtype.is_float()
}

/// A pointwise op on tables that have turned out to hold one number each.
fn folded<'g>(g: &'g Builder, node: &Node, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
    fn number(x: Expr<'_>) -> Option<Tensor> {
        match x.definition()? {
            (Op::Scalar(number), _) => Some(number.into()),
            (Op::View(_), sources) => number(sources[0]),
            _ => None,
        }
    }
    if !node.op.is_pointwise() || node.ty.dtype.is_float() {
        return None;
    }
    let numbers: Vec<Tensor> = operands.iter().map(|&operand| number(operand)).collect::<Option<_>>()?;
    let result = evaluate(&node.op, &Vec::from_iter(&numbers), &Bindings::new()).ok()?;
    Some(g.literal(result.at(0)).broadcast(&node.ty.shape))
}

impl Ramp {
    fn of(table: &[i64]) -> Option<Ramp> {
        let &start = table.first()?;
        let Some(period) = table.iter().position(|&element| element != start) else {
            return Some(Ramp { start, step: 0, period: table.len(), count: 1 });
        };
        let step = table[period].wrapping_sub(start);
        let firsts = || table.iter().step_by(period);
        let count = firsts().skip(1).position(|&first| first == start).map_or(firsts().len(), |at| at + 1);
        let element =
            |position: usize| start.wrapping_add(step.wrapping_mul((position / period % count) as i64));
        let agrees = table.iter().enumerate().all(|(position, &given)| given == element(position));
        (agrees && table.len().is_multiple_of(period * count)).then_some(Ramp { start, step, period, count })
    }

    fn built<'g>(self, g: &'g Builder, shape: &[Dim]) -> Expr<'g> {
        let Ramp { start, step, period, count } = self;
        let number = |value: i64| g.literal(Scalar::from_int(DType::I64, value.into()));
        if step == 0 {
            return number(start).broadcast(shape);
        }
        let mut ramp = g.iota(count);
        if step != 1 {
            ramp = ramp * number(step);
        }
        if start != 0 {
            ramp = ramp + number(start);
        }
        let repeats = Dim::product(shape).floor_div(period * count);
        let spread = View::strided(
            vec![repeats, count.into(), period.into()],
            [0, 1, 0].map(Dim::from).into(),
            Dim::ZERO,
        );
        ramp.view(spread).reshape(shape)
    }
}
