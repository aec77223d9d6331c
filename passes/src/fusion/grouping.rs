//! Takes the anchored values in order, and puts each in a group that it reads from, or in a new one.
//!
//! Invariant: the groups form a DAG. A value never joins a group that one of its other sources depends on.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Arrange, Dim, Op, Value, View};

use super::dag::{Dag, GroupIndex};
use super::reads::{Reads, space};
use super::{Class, Fusion, Group, Grouping, Member, Usage, scatters_columns};
use crate::decompose::Placed;

/// Only this many of the newest groups take members, which keeps the search for cycles short.
const OPEN_GROUPS: usize = 64;
/// Larger kernels spill registers and compile slowly.
const MAX_KERNEL_OPS: usize = 384;
/// More streams than this defeat the prefetcher, and overflow a GPU's argument space.
const MAX_KERNEL_LOADS: usize = 32;
const SPARE_LOADS: usize = 8;
/// Work on this many elements takes a GPU less time than its launch.
const SMALL_WORK: i64 = 1 << 14;

pub(super) fn group(placed: &Placed<'_>, usage: Vec<Usage>, fusion: Fusion) -> Grouping {
    let mut grouper = Grouper {
        placed,
        anchored: vec![None; usage.len()],
        usage,
        dag: Dag::default(),
        last_load: FxHashMap::default(),
        batches: FxHashMap::default(),
        first_open: 0,
    };
    for (value, node) in placed.graph.nodes() {
        let own = grouper.usage[value.0];
        if own.uses == 0
            || (own.inlined && !own.stored)
            || matches!(Class::of(&node.op), Class::Source | Class::View)
        {
            continue;
        }
        let reads = Reads::of(placed, &grouper.usage, value);
        let joined = if fusion == Fusion::On {
            grouper.find_group(value, &reads).or_else(|| grouper.find_batch(value, &reads))
        } else {
            None
        };
        let (group, frame) = joined.unwrap_or_else(|| grouper.open(value));
        let frame = grouper.adopt_loops(group, value, frame);
        grouper.add(group, value, frame, reads);
        // Nothing moves up past the step that binds a size, since it may need that size.
        if Class::of(&node.op) == Class::Control {
            grouper.first_open = grouper.dag.len();
        }
    }
    Grouping { groups: grouper.dag.in_order(), usage: grouper.usage }
}

struct Grouper<'a> {
    placed: &'a Placed<'a>,
    usage: Vec<Usage>,
    dag: Dag,
    /// The group of each anchored value, and its position among the members.
    anchored: Vec<Option<(GroupIndex, usize)>>,
    /// The last kernel that loaded all of a value, and how: a sibling can share that pass.
    last_load: FxHashMap<Value, (GroupIndex, View)>,
    /// By its domain, the last group that began with small work on sources.
    batches: FxHashMap<Vec<Dim>, GroupIndex>,
    first_open: usize,
}

impl Grouper<'_> {
    fn open(&mut self, value: Value) -> (GroupIndex, View) {
        let domain = space(&self.placed.graph, value).to_vec();
        let frame = View::contiguous(&domain);
        let serial = match self.placed.graph[value].op {
            Op::Scan { axis, .. } => vec![axis],
            _ => Vec::new(),
        };
        let group =
            Group { domain, serial, members: Vec::new(), loads: Vec::new(), work: Vec::new(), size: 0 };
        (self.dag.add(group), frame)
    }

    fn add(&mut self, index: GroupIndex, value: Value, frame: View, reads: Reads) {
        let graph = &self.placed.graph;
        for read in reads.reads {
            match self.anchored[read.value.0] {
                Some((source, _)) if source == index => continue,
                Some((source, _)) => self.dag.add_edge(source, index),
                None => {}
            }
            self.usage[read.value.0].stored = true;
            self.dag[index].loads.push((read.value, read.count));
            let is_whole =
                |view: &View| !view.repeats() && read.count == graph[read.value].ty.element_count();
            if let Some(view) =
                read.view.filter(|view| is_whole(view) && Class::of(&graph[value].op) != Class::Assembly)
            {
                self.last_load.insert(read.value, (index, view.then(&frame)));
            }
        }
        let placement = self.placement(value, &frame);
        let group = &mut self.dag[index];
        if let Op::Reduce { .. } = graph[value].op {
            assert!(placement.as_strided().is_some(), "the loops of a reduction are read off its strides");
            group.serial = repeated_axes(&placement);
        }
        group.size += reads.size;
        group.work.extend(reads.work);
        self.anchored[value.0] = Some((index, group.members.len()));
        group.members.push(Member { value, placement, frame });
    }

    /// The way from a reduction's own loops to those of `group`, if that is still free to take them.
    fn new_loops(&self, group: &Group, value: Value, frame: &View) -> Option<View> {
        let graph = &self.placed.graph;
        let is_element = |member: &Member| Class::of(&graph[member.value].op) == Class::Element;
        let change = frame.inverse(space(graph, value)).filter(|_| group.members.iter().all(is_element))?;
        let needs_no_division = |member: &Member| member.frame.then(&change).split_until_affine().is_some();
        group.members.iter().all(needs_no_division).then_some(change)
    }

    /// Gives a group the loops of a reduction that its own do not suit, and gives the frame of `value` then.
    fn adopt_loops(&mut self, index: GroupIndex, value: Value, frame: View) -> View {
        let is_reduction = matches!(self.placed.graph[value].op, Op::Reduce { .. });
        if !is_reduction || self.placement(value, &frame).as_strided().is_some() {
            return frame;
        }
        let change = self.new_loops(&self.dag[index], value, &frame).expect("the value fits its group");
        let group = &mut self.dag[index];
        group.domain = change.shape().to_vec();
        for member in &mut group.members {
            member.frame = member.frame.then(&change);
            member.placement = member.frame.clone();
        }
        let loaded: FxHashSet<Value> = group.loads.iter().map(|&(loaded, _)| loaded).collect();
        for loaded in loaded {
            if let Some((_, view)) = self.last_load.get_mut(&loaded).filter(|(reader, _)| *reader == index) {
                *view = view.then(&change);
            }
        }
        View::contiguous(&group.domain)
    }

    /// On a GPU, small work on sources alone shares the launch of other such work, as batch norms' factors do.
    fn find_batch(&mut self, value: Value, reads: &Reads) -> Option<(GroupIndex, View)> {
        let (graph, shape) = (&self.placed.graph, &self.placed.graph[value].ty.shape);
        let is_small = Dim::product(shape).at_most(SMALL_WORK).is_yes();
        let reads_sources = reads.reads.iter().all(|read| self.anchored[read.value.0].is_none());
        if !self.placed.target(value).is_gpu()
            || Class::of(&graph[value].op) != Class::Element
            || !is_small
            || !reads_sources
        {
            return None;
        }
        let has_room = |&index: &GroupIndex| {
            let group = &self.dag[index];
            // The values that follow this one must fit too.
            let is_roomy = group.loads.len() + SPARE_LOADS <= MAX_KERNEL_LOADS && group.serial.is_empty();
            is_roomy && group.domain == *shape && self.admits(index, value, false, reads)
        };
        let batch = self.batches.get(shape).copied().filter(has_room);
        if batch.is_none() {
            self.batches.insert(shape.clone(), self.dag.len());
        }
        Some((batch?, View::contiguous(shape)))
    }

    fn placement(&self, value: Value, frame: &View) -> View {
        let graph = &self.placed.graph;
        match graph[value].op {
            Op::Reduce { .. } => View::broadcast(&graph[value].ty.shape, space(graph, value)).then(frame),
            _ => frame.clone(),
        }
    }

    /// The newest group that `value` can join, and its frame there.
    fn find_group(&self, value: Value, reads: &Reads) -> Option<(GroupIndex, View)> {
        let graph = &self.placed.graph;
        if Class::of(&graph[value].op) != Class::Element && !matches!(graph[value].op, Op::Reduce { .. }) {
            return None;
        }
        // Each lead is a group that has, at a known place in its domain, something that `value` reads.
        let mut leads = Vec::new();
        for read in &reads.reads {
            let Some(view) = &read.view else { continue };
            if let Some((group, member)) = self.anchored[read.value.0] {
                leads.push((true, group, view, read.value, &self.dag[group].members[member].placement));
            }
            if let Some((group, loaded)) = self.last_load.get(&read.value) {
                leads.push((false, *group, view, read.value, loaded));
            }
        }
        leads.arrange_by_key(|&(produces, group, ..)| Reverse((produces, group)));
        let count = Dim::product(space(graph, value));
        leads.into_iter().filter(|lead| self.admits(lead.1, value, lead.0, reads)).find_map(
            |(_, index, view, source, at)| {
                let group = &self.dag[index];
                let aligned = view.inverse(&graph[source].ty.shape).map(|inverse| inverse.then(at));
                // What reads a reduction's result through a broadcast lines up with what was reduced.
                let reductions = group.members.iter().filter(|member| member.frame != member.placement);
                let spread = reductions
                    .filter(|_| count == Dim::product(&group.domain))
                    .map(|member| member.frame.clone());
                let frame =
                    aligned.into_iter().chain(spread).find(|frame| self.fits(index, value, frame, reads))?;
                (!self.would_close_cycle(index, reads)).then_some((index, frame))
            },
        )
    }

    /// Whether the kind of group allows this kind of value.
    fn admits(&self, index: GroupIndex, value: Value, produces: bool, reads: &Reads) -> bool {
        let (graph, group) = (&self.placed.graph, &self.dag[index]);
        let (leader, op) = (group.leader(), &graph[value].op);
        let is_open = index >= self.first_open.max(self.dag.len().saturating_sub(OPEN_GROUPS))
            && group.size + reads.size <= MAX_KERNEL_OPS
            && group.loads.len() + reads.reads.len() <= MAX_KERNEL_LOADS
            && self.usage[leader.0].constant == self.usage[value.0].constant
            && self.placed.devices[leader.0] == self.placed.devices[value.0];
        let is_element = Class::of(op) == Class::Element;
        let leading = &graph[leader].op;
        if self.placed.takes_epilogue(leader) || matches!(leading, Op::Scan { .. }) {
            return is_open && produces && is_element;
        }
        is_open && matches!(Class::of(leading), Class::Element | Class::Row)
    }

    /// Whether, under `frame`, the value reads the group's members just where they are computed.
    fn fits(&self, index: GroupIndex, value: Value, frame: &View, reads: &Reads) -> bool {
        let (graph, group) = (&self.placed.graph, &self.dag[index]);
        let is_epilogue = Class::of(&graph[group.leader()].op) == Class::Call;
        let reads_fit = reads.reads.iter().all(|read| match (self.anchored[read.value.0], &read.view) {
            (Some((source, member)), view) if source == index => {
                view.as_ref().is_some_and(|view| view.then(frame) == group.members[member].placement)
            }
            // An epilogue's last loop runs over the columns of a block, and cannot be split.
            (_, Some(view)) if is_epilogue => {
                view.then(frame).axis_to_split().is_none_or(|(axis, _)| axis + 1 < group.domain.len())
            }
            _ => true,
        });
        let placement = self.placement(value, frame);
        let repeated = repeated_axes(&placement);
        let once_each = if let Op::Reduce { .. } = graph[value].op {
            let same_rows = group.serial.is_empty() || group.serial == repeated;
            let is_nested = if placement.as_strided().is_some() {
                same_rows
            } else {
                self.new_loops(group, value, frame).is_some()
            };
            !frame.repeats() && is_nested
        } else {
            !placement.repeats() || repeated == group.serial
        };
        let is_scattered = self.usage[value.0].stored && scatters_columns(self.placed, group.leader(), frame);
        reads_fit && once_each && !is_scattered
    }

    fn would_close_cycle(&self, index: GroupIndex, reads: &Reads) -> bool {
        let is_source = |group: GroupIndex| {
            reads
                .reads
                .iter()
                .any(|read| self.anchored[read.value.0].is_some_and(|(source, _)| source == group))
        };
        self.dag.leads_to(index, &is_source)
    }
}

fn repeated_axes(view: &View) -> Vec<usize> {
    let layer = view.top();
    (0..layer.shape.len())
        .filter(|&axis| layer.strides[axis] == Dim::ZERO && layer.shape[axis] != Dim::ONE)
        .collect()
}
