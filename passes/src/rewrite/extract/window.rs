//! The part of the program around a move, as a graph for the fusion planner.
//!
//! Invariant: the window holds the same unchanged neighbours before and after the move, so whatever
//! it gets wrong about them cancels.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tensmith_ir::{Graph, Input, Node, Op, Origins, Output, Value};

use super::attention;
use super::selection::{Change, ClassIndex, Selection, push};
use crate::cost;
use crate::fusion::Class;

/// How many unchanged neighbours are planned along with a move.
const NEIGHBOURS: usize = 12;
/// How many views and constants behind those are, and how many more for each class that the move touches.
const BACKDROP: usize = 64;
const BACKDROP_PER_CLASS: usize = 4;
/// A value with more possible readers than this is in memory whatever the move does, and so are the
/// operands of an op that has more.
const CROWD: usize = 32;

pub(super) type Window = IndexSet<ClassIndex, FxBuildHasher>;

/// One node of a window's graph.
pub(super) struct Entry {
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
    let old = change.replaced.iter().map(|&(class, form)| &selection.classes[class].alternatives[form]);
    let old_operands: Vec<ClassIndex> = old.flat_map(|form| form.operands()).copied().collect();
    let new_operands = window.iter().flat_map(|&class| selection.chosen(class).operands());
    let weights = constants_behind(selection, old_operands.iter().chain(new_operands), touched);

    window.extend(old_operands.iter().filter(|&&class| is_narrow(selection, class)));
    add_neighbours(selection, &mut window, touched);
    attention::complete(selection, &mut window);
    window.extend(weights);
    // Whether an operand is strided or constant decides much of what reading it costs.
    let (mut next, limit) = (0, window.len() + BACKDROP + BACKDROP_PER_CLASS * touched);
    while let Some(&class) = window.get_index(next).filter(|_| window.len() < limit) {
        let operands = selection.chosen(class).operands().iter();
        window.extend(operands.filter(|&&x| is_backdrop(selection, x) && is_narrow(selection, x)));
        next += 1;
    }
    // Control flow is planned apart, and binds sizes that a window takes as given.
    window.retain(|&class| {
        !matches!(selection.chosen(class).op, Op::If(_) | Op::Loop(_) | Op::Result { .. } | Op::BindDim(_))
    });
    window
}

fn is_backdrop(selection: &Selection<'_>, class: ClassIndex) -> bool {
    selection.classes[class].is_constant || matches!(selection.chosen(class).op, Op::View(_))
}

/// A concat of many values is no neighbour, or each of their moves would plan them all.
fn is_narrow(selection: &Selection<'_>, class: ClassIndex) -> bool {
    selection.chosen(class).operands().len() <= CROWD
}

/// The constants among `operands`, and what they are made of. Without that, work on them would seem to be
/// done in each run.
fn constants_behind<'c>(
    selection: &Selection<'_>,
    operands: impl Iterator<Item = &'c ClassIndex>,
    touched: usize,
) -> Window {
    let mut constants: Window =
        operands.copied().filter(|&class| selection.classes[class].is_constant).collect();
    let mut limit = BACKDROP + BACKDROP_PER_CLASS * touched;
    let mut next = 0;
    while let Some(&class) = constants.get_index(next).filter(|_| constants.len() < limit) {
        let parts = selection.chosen(class).operands();
        if !is_narrow(selection, class) {
            limit += BACKDROP_PER_CLASS * parts.len();
        }
        constants.extend(parts.iter().filter(|&&part| selection.classes[part].is_constant));
        next += 1;
    }
    constants
}

/// Adds what could share a kernel with the first `touched` classes of the window, nearest first.
fn add_neighbours(selection: &Selection<'_>, window: &mut Window, touched: usize) {
    let (mut next, mut neighbours) = (0, 0);
    while let Some(&class) = window.get_index(next).filter(|_| neighbours < NEIGHBOURS) {
        let (chosen, is_touched) = (selection.chosen(class), next < touched);
        next += 1;
        if !is_touched && selection.classes[class].is_constant {
            continue;
        }
        neighbours += usize::from(!is_touched && !is_backdrop(selection, class));
        let is_library = Class::of(chosen.op) == Class::Call && !cost::is_by_rows(chosen.op);
        if is_library && !is_touched {
            continue;
        }
        window.extend(chosen.operands().iter().filter(|&&operand| is_narrow(selection, operand)));
        let is_broadcast = matches!(chosen.op, Op::View(view) if view.repeats());
        if selection.classes[class].parents.len() <= CROWD && !is_broadcast && !chosen.operands().is_empty() {
            window.extend(selection.users(class).filter(|&user| is_narrow(selection, user)));
        }
    }
}

/// A key that windows share only if they have the same graph, as those of repeated layers do.
pub(super) fn structure(selection: &Selection<'_>, entries: &[Entry]) -> Vec<u32> {
    let mut key = Vec::with_capacity(5 * entries.len());
    for entry in entries {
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
    key
}

/// The live classes of the window and the values that they read, operands first.
pub(super) fn ordered(selection: &Selection<'_>, window: &Window) -> Vec<Entry> {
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

/// The graph of a window. What is read outside of it is an output.
pub(super) fn graph(selection: &Selection<'_>, entries: &[Entry]) -> Graph {
    let (mut graph, mut values) = (Graph::default(), Vec::<Value>::with_capacity(entries.len()));
    // The value that an outside reader needs in memory. A weight is among them, so that a move which
    // reads another form of it pays for holding both.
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
        let is_held = if class.is_constant {
            entry.operands.is_some() && cost::is_weight(class.ty)
        } else {
            !operands.is_empty()
        };
        stored.push(viewed.unwrap_or(is_held.then_some(values[position])));
        if entry.readers > 0 {
            // A result is copied out of a view; any other reader reads through it.
            outputs.extend(if class.is_result { Some(values[position]) } else { stored[position] });
        }
    }
    graph.outputs =
        outputs.into_iter().map(|value| Output { name: format!("%{}", value.0), value }).collect();
    graph.compacted()
}
