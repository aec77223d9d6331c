//! Decides which values are inlined into their readers, and which must be computed once.
//!
//! Invariant: inlining repeats only trivial work, and no inlined expression is larger than
//! `MAX_INLINED`, which bounds every recursion over one.

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Dim, Node, Op, Symbol, Value, View};
use tensmith_schedule::Need;

use super::{Class, Fusion, Usage, scatters_columns};
use crate::cost::lane_ops;
use crate::decompose::Placed;

const MAX_INLINED: usize = 48;
/// Simple instructions that cost less to repeat than a launch and a trip through memory.
const TRIVIAL_OPS: u64 = 4;
/// How many concats may lie one inside the next, which bounds the recursion that places them.
const MAX_NESTED_HOMES: usize = 64;

pub(super) fn choose(placed: &Placed<'_>, fusion: Fusion) -> Vec<Usage> {
    let graph = &placed.graph;
    let mut usage = count_uses(placed);
    let trivial = trivial_values(placed, &usage);
    let widened = widened_values(placed);

    // Readers come first, because a value under a repeated expression is itself repeated.
    let mut repeated = vec![false; graph.len()];
    let mut read_elsewhere = vec![false; graph.len()];
    let mut spread = vec![false; graph.len()];
    let mut assembled = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        let (own, class) = (usage[value.0], Class::of(&node.op));
        if own.uses == 0 || class == Class::View {
            continue;
        }
        let repeats = repeated[value.0] || own.uses > 1;
        let inlined = match (class, trivial[value.0]) {
            (Class::Generated, _) => true,
            _ if own.stored || fusion == Fusion::Off => false,
            (Class::Assembly, _) => {
                !read_elsewhere[value.0] && !assembled[value.0] && pads_as_it_is_read(placed, value)
            }
            // What it is made from takes fewer bytes to keep.
            (Class::Element, _) if widened[value.0].is_some() && !read_elsewhere[value.0] => true,
            (Class::Element, Some(Trivial { loads: 0, ops: ..=TRIVIAL_OPS })) => true,
            (Class::Element, trivial) => {
                let is_cheap = trivial.is_some_and(|trivial| trivial.ops <= TRIVIAL_OPS || !spread[value.0]);
                !read_elsewhere[value.0] && (!repeats || is_cheap)
            }
            _ => false,
        };
        usage[value.0].inlined = inlined;
        for (position, &operand) in placed.reads(value).iter().enumerate() {
            let (base, view) = placed.under_view(operand);
            let spreads = view.is_some_and(|view| expands(view, &graph[base].ty.shape));
            repeated[base.0] |=
                spreads || (inlined && repeats) || (matches!(node.op, Op::Pad { .. }) && position == 1);
            spread[base.0] |= spreads || (inlined && spread[value.0]);
            assembled[base.0] |= class == Class::Assembly;
            usage[base.0].stored |= inlined && class == Class::Assembly && position == 0;
            read_elsewhere[base.0] |=
                usage[base.0].constant != own.constant || placed.devices[base.0] != placed.devices[value.0];
        }
    }

    let mut size = vec![0; graph.len()];
    for (value, node) in graph.nodes() {
        if usage[value.0].inlined {
            let total =
                1 + node.operands.iter().map(|&operand| size[placed.under_view(operand).0.0]).sum::<usize>();
            usage[value.0].inlined = total <= MAX_INLINED;
            size[value.0] = if total <= MAX_INLINED { total } else { 0 };
        }
    }
    if fusion == Fusion::On {
        find_homes(placed, &mut usage);
    }
    usage
}

/// For each value that is a narrower one, widened and then shifted or scaled by what repeats, the instructions that takes.
fn widened_values(placed: &Placed<'_>) -> Vec<Option<u64>> {
    let graph = &placed.graph;
    let mut widened: Vec<Option<u64>> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let ops = match (&node.op, whole_operands(placed, node).as_slice()) {
            (Op::Cast(dtype), &[narrow]) if dtype.size_bytes() > graph[narrow].ty.dtype.size_bytes() => {
                Some(0)
            }
            (Op::Binary(_), &[whole]) => widened[whole.0],
            _ => None,
        };
        widened.push(ops.map(|ops| ops + lane_ops(&node.op)).filter(|&ops| ops <= TRIVIAL_OPS));
    }
    widened
}

/// The values under those of a node's operands that are not broadcast.
fn whole_operands(placed: &Placed<'_>, node: &Node) -> Vec<Value> {
    let operands = node.operands.iter().map(|&operand| placed.under_view(operand));
    operands.filter(|(_, view)| !view.is_some_and(View::repeats)).map(|(base, _)| base).collect()
}

/// Whether `value` is a pad whose readers test their indices instead. On a GPU that is cheaper than a copy, or
/// than launches for the borders. A read outside goes to the first element, so there must be one.
fn pads_as_it_is_read(placed: &Placed<'_>, value: Value) -> bool {
    let node = &placed.graph[value];
    let Op::Pad { widths } = &node.op else { return false };
    let mut axes = widths.iter().zip(&placed.graph[node.operands[0]].ty.shape);
    let is_safe = axes.all(|(&width, size)| width == (Dim::ZERO, Dim::ZERO) || size.at_least(1).is_yes());
    placed.target(value).is_gpu() && is_safe
}

/// What the readers of each value alone decide.
pub(crate) fn count_uses(placed: &Placed<'_>) -> Vec<Usage> {
    let graph = &placed.graph;
    let mut usage: Vec<Usage> =
        graph.constant_values().into_iter().map(|constant| Usage { constant, ..Usage::default() }).collect();
    for result in graph.results() {
        // A result is written by every run, even if it is the same each time.
        let own = &mut usage[placed.under_view(result).0.0];
        (own.uses, own.stored, own.constant) = (own.uses + 1, true, false);
    }
    for (value, node) in graph.nodes().rev() {
        usage[value.0].uses += u32::from(!node.op.binds().is_empty());
        if usage[value.0].uses == 0 || Class::of(&node.op) == Class::View {
            continue;
        }
        for (position, &operand) in placed.reads(value).iter().enumerate() {
            let base = &mut usage[placed.under_view(operand).0.0];
            // A kernel computes the operand of `x * x` once.
            base.uses += u32::from(!node.op.is_pointwise() || !node.operands[..position].contains(&operand));
            base.stored |= Class::reads_memory(&node.op, position);
        }
    }
    usage
}

#[derive(Clone, Copy, Default)]
struct Trivial {
    ops: u64,
    loads: u64,
}

/// Values that take a few simple instructions and at most one load of what is in memory anyway.
fn trivial_values(placed: &Placed<'_>, usage: &[Usage]) -> Vec<Option<Trivial>> {
    let mut trivial: Vec<Option<Trivial>> = Vec::with_capacity(usage.len());
    for (value, node) in placed.graph.nodes() {
        // A GPU has instructions to spare for a second reader, and finds what is broadcast in its cache.
        let is_gpu = placed.target(value).is_gpu();
        let most_ops = if is_gpu { 2 * TRIVIAL_OPS } else { TRIVIAL_OPS };
        let with_operand = |sum: Trivial, &operand: &Value| {
            let (base, view) = placed.under_view(operand);
            if is_gpu && view.is_some_and(View::repeats) && !whole_operands(placed, node).is_empty() {
                return Some(sum);
            }
            let part = trivial[base.0]?;
            Some(Trivial { ops: sum.ops + part.ops, loads: sum.loads + part.loads })
        };
        trivial.push(match Class::of(&node.op) {
            Class::Generated => Some(Trivial::default()),
            class if class == Class::Source || usage[value.0].stored => Some(Trivial { ops: 0, loads: 1 }),
            _ if is_gpu && matches!(node.op, Op::Concat { .. }) => Some(Trivial { ops: 0, loads: 1 }),
            _ if node.op.is_pointwise() => {
                let total = node
                    .operands
                    .iter()
                    .try_fold(Trivial { ops: lane_ops(&node.op), loads: 0 }, with_operand);
                total.filter(|total| total.ops <= most_ops && total.loads <= 1)
            }
            _ => None,
        });
    }
    trivial
}

/// Whether the view may read some element more than once.
fn expands(view: &View, source: &[Dim]) -> bool {
    let (count, available) = (Dim::product(view.shape()), Dim::product(source));
    view.repeats() || !(available - count).is_nonnegative_unless_empty(source)
}

/// Lets the producer of a concat's or a pad's operand write it in place, so that nothing copies it.
/// So too for what an output is updated or scattered over, if nothing else reads that.
fn find_homes(placed: &Placed<'_>, usage: &mut [Usage]) {
    let graph = &placed.graph;
    let binders: FxHashMap<Symbol, Value> =
        graph.nodes().flat_map(|(value, node)| node.op.binds().iter().map(move |&x| (x, value))).collect();
    // Results have buffers of their own, and these readers would need a copy that is row-major.
    let live = graph.nodes().filter(|(value, _)| usage[value.0].uses > 0);
    let needs = live.flat_map(|(value, _)| placed.needs(value));
    let row_major = needs.filter(|(_, need)| matches!(need, Need::RowMajor | Need::Whole));
    let apart = row_major.map(|(operand, _)| operand).chain(graph.results());
    let apart: FxHashSet<Value> = apart.map(|value| placed.under_view(value).0).collect();
    let outputs: FxHashSet<Value> =
        graph.outputs.iter().map(|output| placed.under_view(output.value).0).collect();
    let mut nesting = vec![0; graph.len()];
    // For each value, the first node that writes to its buffer.
    let mut first_writer: Vec<Value> = graph.nodes().map(|(value, _)| value).collect();
    for (value, node) in graph.nodes() {
        let count = match node.op {
            _ if usage[value.0].uses == 0 || usage[value.0].inlined => 0,
            Op::Concat { .. } => node.operands.len(),
            Op::Pad { .. } => 1,
            // In the workspace, the two buffers are merged later.
            Op::Update { .. } | Op::Scatter { .. } => {
                usize::from(outputs.contains(&value) && usage[node.operands[0].0].uses == 1)
            }
            _ => 0,
        };
        // The joined buffer cannot exist before its sizes are bound.
        let last_binder = (count > 0 && !binders.is_empty()).then(|| {
            let sizes = node.operands.iter().chain([&value]).flat_map(|&x| &graph[x].ty.shape);
            let symbols = sizes.flat_map(|size| size.symbols()).copied().chain(node.op.symbols());
            symbols.filter_map(|symbol| binders.get(&symbol).copied()).max()
        });
        for (position, &operand) in node.operands[..count].iter().enumerate() {
            let (base, view) = placed.under_view(operand);
            let own = usage[base.0];
            let in_a_kernel = match graph[base].op {
                _ if placed.takes_epilogue(base) => true,
                Op::Concat { .. } | Op::Pad { .. } => nesting[base.0] < MAX_NESTED_HOMES,
                ref op => matches!(Class::of(op), Class::Element | Class::Row),
            };
            let alongside =
                own.constant == usage[value.0].constant && placed.devices[base.0] == placed.devices[value.0];
            let back = |view: &View| view.inverse(&graph[base].ty.shape);
            let whole =
                view.is_none_or(|view| back(view).is_some_and(|back| !scatters_columns(placed, base, &back)));
            let is_free = own.home.is_none() && !apart.contains(&base);
            let is_in_time = last_binder.flatten().is_none_or(|binder| binder < first_writer[base.0]);
            if in_a_kernel && alongside && whole && is_free && is_in_time {
                first_writer[value.0] = first_writer[value.0].min(first_writer[base.0]);
                nesting[value.0] = nesting[value.0].max(nesting[base.0] + 1);
                usage[base.0] = Usage { inlined: false, stored: true, home: Some((value, position)), ..own };
            }
        }
    }
}
