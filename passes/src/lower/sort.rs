//! Lowers the steps that put elements in order: a sort, and non-maximum suppression.

use rustc_hash::FxHashMap;
use tensmith_ir::{Dim, Op, SortOrder, Span, Value, View};
use tensmith_schedule::{Action, Need, Operand, Suppression};

use super::Lowering;
use crate::decompose::Placed;
use crate::fusion::{Class, Usage};

impl Lowering<'_> {
    pub(super) fn sort(&mut self, value: Value, axis: usize, order: SortOrder) {
        let node = &self.placed.graph[value];
        let keys = self.in_memory(node.operands[0], Need::Strided).operand();
        let indices = self.memory.place(value, View::contiguous(&node.ty.shape), Need::Strided).operand();
        let keys = with_axis_last(keys, axis);
        let dtype = self.memory.buffers[keys.buffer.0].dtype;
        let scratch_bytes = self.placed.target(value).backend.sort_scratch_bytes(&keys.layout.shape, dtype);
        let scratch = (scratch_bytes != Dim::ZERO).then(|| self.scratch(value, scratch_bytes));
        let count = self.read_prefixes.get(&value).copied().unwrap_or(node.ty.shape[axis]);
        let action = Action::ArgSort { keys, order, indices: with_axis_last(indices, axis), count, scratch };
        self.push(action, value, &[value]);
    }

    pub(super) fn suppress(&mut self, value: Value) {
        let node = &self.placed.graph[value];
        let inputs = std::array::from_fn(|at| self.in_memory(node.operands[at], Need::RowMajor).operand());
        let picks = self.memory.place(value, View::contiguous(&node.ty.shape), Need::RowMajor).operand();
        self.push(Action::Suppress(Box::new(Suppression { inputs, picks })), value, &[value]);
    }
}

/// For each sort, how many indices at the start of each row hold all that are read. That makes top-k a selection.
pub(super) fn read_prefixes(placed: &Placed<'_>, usage: &[Usage]) -> FxHashMap<Value, Dim> {
    let graph = &placed.graph;
    let mut prefixes = FxHashMap::default();
    if !graph.nodes().any(|(_, node)| matches!(node.op, Op::ArgSort { .. })) {
        return prefixes;
    }
    let binders: FxHashMap<_, Value> =
        graph.nodes().flat_map(|(value, node)| node.op.binds().iter().map(move |&x| (x, value))).collect();
    let readers =
        graph.nodes().filter(|(value, node)| usage[value.0].uses > 0 && Class::of(&node.op) != Class::View);
    let reads = readers.flat_map(|(value, _)| placed.reads(value)).copied();
    for read in reads.chain(graph.results()) {
        let (sort, view) = placed.under_view(read);
        let Op::ArgSort { axis, .. } = graph[sort].op else { continue };
        let shape = &graph[sort].ty.shape;
        let is_known_in_time = |count: &Dim| {
            let is_bound = |symbol| binders.get(symbol).is_none_or(|&binder| binder < sort);
            let is_fixed_enough = !usage[sort.0].constant || count.as_const().is_some();
            count.is_valid() && is_fixed_enough && count.symbols().iter().all(is_bound)
        };
        let reached = view.and_then(|view| reach_along(axis, view, shape));
        let count = reached.filter(is_known_in_time).unwrap_or(shape[axis]);
        prefixes.entry(sort).and_modify(|most: &mut Dim| *most = count.maximum(*most)).or_insert(count);
    }
    prefixes
}

/// One past the last index along `axis` of `source` that `view` reads.
fn reach_along(axis: usize, view: &View, source: &[Dim]) -> Option<Dim> {
    // That a slice stays within its axis may be left to a check, which `axis_maps` cannot use.
    match view.as_slice(source) {
        Some((sliced, Span { start, len, step: 1 })) if sliced == axis && start.at_least(0).is_yes() => {
            Some(start + len)
        }
        _ => Some(view.axis_maps(source)?.indices[axis].reach().1 + 1),
    }
}

fn with_axis_last(mut operand: Operand, axis: usize) -> Operand {
    operand.layout.shape[axis..].rotate_left(1);
    operand.layout.strides[axis..].rotate_left(1);
    operand
}
