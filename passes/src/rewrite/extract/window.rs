//! Costs the part of the program around a move, with the real fusion planner.
//!
//! Invariant: the window holds the same unchanged neighbours before and after the move, so whatever
//! it gets wrong about them cancels. Windows of one structure, as layers repeat it, are planned once.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tensmith_ir::{Bindings, Graph, Input, Node, Op, Origins, Output, Value};

use super::attention;
use super::selection::{Change, ClassIndex, Pick, Selection, push};
use crate::cost;
use crate::rewrite::RewriteOptions;

/// How many unchanged neighbours are planned along with a move.
const NEIGHBOURS: usize = 12;
/// How many views and constants behind those are.
const BACKDROP: usize = 64;
/// A value with more possible readers than this is in memory whatever the move does.
const CROWD: usize = 32;
/// Each node costs this much, so that of two forms that run alike the smaller is chosen.
const NODE_PICOSECONDS: u64 = 100;
/// Work on weights alone delays the first run, and is charged at this fraction of its traffic.
const RUNS_PER_PREPARE: u64 = 16;

pub(super) type Window = IndexSet<ClassIndex, FxBuildHasher>;

pub(super) struct Scorer<'a> {
    options: &'a RewriteOptions,
    sizes: &'a Bindings,
    planned: FxHashMap<Vec<u32>, u64>,
}

/// One node of a window's graph.
struct Entry {
    class: ClassIndex,
    /// `None` where the value comes from outside.
    operands: Option<Vec<usize>>,
    /// How many of its readers are outside.
    readers: usize,
}

/// What the switch that was just made touched, with its neighbours.
pub(super) fn around(selection: &Selection<'_>, change: &Change) -> Window {
    let mut window: Window = change.replaced.iter().map(|&(class, _)| class).collect();
    window.extend(change.born.iter().chain(&change.died));
    let touched = window.len();
    for &(class, alternative) in &change.replaced {
        window.extend(selection.classes[class].alternatives[alternative].operands());
    }
    let is_backdrop = |class: ClassIndex| {
        selection.classes[class].is_constant || matches!(selection.chosen(class).op, Op::View(_))
    };
    let (mut next, mut neighbours) = (0, 0);
    while let Some(&class) = window.get_index(next).filter(|_| neighbours < NEIGHBOURS) {
        let (chosen, is_touched) = (selection.chosen(class), next < touched);
        next += 1;
        if !is_touched && selection.classes[class].is_constant {
            continue;
        }
        neighbours += usize::from(!is_touched && !is_backdrop(class));
        let is_library = matches!(
            chosen.op,
            Op::MatMul { .. } | Op::Conv(_) | Op::Attention(_) | Op::AddMm { .. } | Op::BAddBmm { .. }
        );
        if is_touched || !is_library {
            window.extend(chosen.operands());
            let is_broadcast = matches!(chosen.op, Op::View(view) if view.repeats());
            if selection.classes[class].parents.len() <= CROWD
                && !is_broadcast
                && !chosen.operands().is_empty()
            {
                window.extend(selection.users(class));
            }
        }
    }
    attention::complete(selection, &mut window);
    // Whether an operand is strided or constant decides much of what reading it costs.
    let (mut next, limit) = (0, window.len() + BACKDROP);
    while let Some(&class) = window.get_index(next).filter(|_| window.len() < limit) {
        window.extend(selection.chosen(class).operands().iter().filter(|&&operand| is_backdrop(operand)));
        next += 1;
    }
    // Control flow is planned apart, and binds sizes that a window takes as given.
    window.retain(|&class| {
        !matches!(selection.chosen(class).op, Op::If(_) | Op::Loop(_) | Op::Result { .. } | Op::BindDim(_))
    });
    window
}

impl<'a> Scorer<'a> {
    pub fn new(options: &'a RewriteOptions, sizes: &'a Bindings) -> Scorer<'a> {
        Scorer { options, sizes, planned: FxHashMap::default() }
    }

    /// The time, in picoseconds, of the classes of `window` that are live.
    pub fn cost(&mut self, selection: &Selection<'_>, window: &Window) -> u64 {
        let entries = ordered(selection, window);
        let mut key = Vec::with_capacity(5 * entries.len());
        for entry in &entries {
            let chosen = selection.chosen(entry.class);
            let op = match (chosen.op, &entry.operands) {
                (_, None) => u32::MAX,
                (Op::Constant(_), _) => u32::MAX - 1,
                _ => chosen.form.op_number(),
            };
            let operands = entry.operands.as_deref().unwrap_or_default();
            let role = u32::from(entry.readers > 0) + u32::from(selection.classes[entry.class].is_result);
            key.extend([op, chosen.form.type_number(), 3 * operands.len() as u32 + role]);
            key.extend(operands.iter().map(|&operand| operand as u32));
        }
        if let Some(&cost) = self.planned.get(&key) {
            return cost;
        }
        let cost = self.of_graph(&graph(selection, &entries));
        self.planned.insert(key, cost);
        cost
    }

    /// The planner's estimate, with a charge for each node and for work on weights.
    pub fn of_graph(&self, graph: &Graph) -> u64 {
        let target = &self.options.target;
        let mut total = cost::estimate(graph, target, self.sizes, self.options.freedoms());
        for ((_, node), is_constant) in graph.nodes().zip(graph.constant_values()) {
            let computes = !node.operands.is_empty() && !matches!(node.op, Op::View(_));
            let elements =
                if is_constant && computes { node.ty.element_count().as_const().unwrap_or(0) } else { 0 };
            let traffic = (elements as u64).saturating_mul(1000 * node.ty.dtype.size_bytes() as u64)
                / target.backend.costs().bytes_per_ns;
            total = total.saturating_add(
                traffic / RUNS_PER_PREPARE + NODE_PICOSECONDS * (u64::from(computes) * 3 + 1),
            );
        }
        total
    }

    /// The least time that a form adds to a run, or `None` if it computes nothing there.
    pub fn floor(&self, selection: &Selection<'_>, (class, alternative): Pick) -> Option<u64> {
        let (class, classes) = (&selection.classes[class], &selection.classes);
        let alternative = &class.alternatives[alternative];
        let is_prepared = class.is_constant && alternative.operands().iter().all(|&x| classes[x].is_constant);
        if is_prepared || alternative.operands().is_empty() || matches!(alternative.op, Op::View(_)) {
            return None;
        }
        let operands: Vec<_> = alternative.operands().iter().map(|&operand| classes[operand].ty).collect();
        Some(cost::floor(alternative.op, &operands, class.ty, &self.options.target, self.sizes))
    }

    /// The time of one form alone, for a first guess among forms that are not in the program.
    pub fn of_form(&self, selection: &Selection<'_>, class: ClassIndex, alternative: usize) -> u64 {
        let (class, classes) = (&selection.classes[class], &selection.classes);
        let alternative = &class.alternatives[alternative];
        if alternative.operands().iter().all(|&operand| classes[operand].is_constant) && class.is_constant {
            return NODE_PICOSECONDS;
        }
        let operands: Vec<_> = alternative.operands().iter().map(|&operand| classes[operand].ty).collect();
        cost::of_op(alternative.op, &operands, class.ty, &self.options.target, self.sizes)
            .saturating_add(NODE_PICOSECONDS)
    }
}

/// The live classes of the window and the values that they read, operands first.
fn ordered(selection: &Selection<'_>, window: &Window) -> Vec<Entry> {
    let mut entries = Vec::<Entry>::with_capacity(2 * window.len());
    let mut positions =
        FxHashMap::<ClassIndex, usize>::with_capacity_and_hasher(2 * window.len(), FxBuildHasher);
    let mut pending: Vec<ClassIndex> =
        window.iter().copied().filter(|&class| selection.is_live(class)).collect();
    while let Some(&class) = pending.last() {
        let operands = window.contains(&class).then(|| selection.chosen(class).operands());
        let waiting = pending.len();
        pending
            .extend(operands.unwrap_or_default().iter().filter(|operand| !positions.contains_key(operand)));
        if pending.len() > waiting {
            continue;
        }
        pending.pop();
        if !positions.contains_key(&class) {
            let operands: Option<Vec<usize>> =
                operands.map(|all| all.iter().map(|operand| positions[operand]).collect());
            operands.iter().flatten().for_each(|&operand| entries[operand].readers -= 1);
            positions.insert(class, entries.len());
            entries.push(Entry { class, operands, readers: selection.classes[class].readers });
        }
    }
    entries
}

fn graph(selection: &Selection<'_>, entries: &[Entry]) -> Graph {
    let (mut graph, mut values) = (Graph::default(), Vec::<Value>::with_capacity(entries.len()));
    // The value that an outside reader needs in memory, unless it is there from the start.
    let mut stored = Vec::<Option<Value>>::with_capacity(entries.len());
    let mut outputs = IndexSet::<Value, FxBuildHasher>::default();
    for (position, entry) in entries.iter().enumerate() {
        let (class, op) = (&selection.classes[entry.class], selection.chosen(entry.class).op);
        let operands = entry.operands.as_deref().unwrap_or_default();
        let op = match entry.operands {
            Some(_) => op.clone(),
            None => Op::Input(Arc::new(Input {
                name: format!("%{position}"),
                ty: class.ty.clone(),
                strides: None,
            })),
        };
        let viewed = matches!(op, Op::View(_)).then(|| stored[operands[0]]);
        let node = Node {
            op,
            operands: operands.iter().map(|&x| values[x]).collect(),
            ty: class.ty.clone(),
            origins: Origins::default(),
        };
        values.push(push(&mut graph, node));
        stored
            .push(viewed.unwrap_or((!operands.is_empty() && !class.is_constant).then_some(values[position])));
        if entry.readers > 0 {
            // A result is copied out of a view; any other reader reads through it.
            outputs.extend(if class.is_result { Some(values[position]) } else { stored[position] });
        }
    }
    graph.outputs =
        outputs.into_iter().map(|value| Output { name: format!("%{}", value.0), value }).collect();
    graph.compacted()
}
