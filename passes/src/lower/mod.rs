//! Turns a graph into a schedule: decomposes it, plans fusion, lays out buffers and writes the kernels.
//!
//! Invariant: every stored value has one buffer and one layout, chosen when its producer is lowered.
//! A reader that cannot use that layout gets a copy.

mod assembly;
mod contraction;
mod control;
mod draft;
mod emit;
mod finish;
mod in_place;
mod narrow_indices;
mod ranges;
mod rounding;
mod sort;
mod storage;
mod tf32;
mod vectors;

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Bindings, BuildError, Dim, DimCheck, Graph, Numerics, Op, Origins, Value, View, distinct};
use tensmith_schedule::{
    Action, DeviceId, Kernel, KernelId, Launch, Need, Schedule, ScheduledOutput, Step, Target,
};

use crate::decompose::{Freedoms, Placed, decompose};
pub use crate::fusion::Fusion;
use crate::fusion::{self, Class, Group, Usage};
use draft::{Draft, Loops};
use emit::Emitter;
use storage::{Memory, Storage};
pub use tf32::Tf32;

/// What lowering needs to know besides the graph.
#[derive(Clone, Debug)]
pub struct LowerOptions {
    /// The host, then any other devices.
    pub targets: Vec<Target>,
    /// What kernels and methods may do to the numbers.
    pub numerics: Numerics,
    /// Whether ops may share a kernel.
    pub fusion: Fusion,
    /// Whether attention that the graph spells out becomes one step.
    pub finds_attention: bool,
    /// The sizes at which methods are compared.
    pub typical: Bindings,
    /// The products that may use TF32.
    pub tf32: Tf32,
    /// Whether contractions get rivals, for their devices to time.
    pub is_tuned: bool,
}

impl LowerOptions {
    /// The defaults for these devices.
    pub fn new(targets: Vec<Target>) -> LowerOptions {
        LowerOptions {
            targets,
            numerics: Numerics::default(),
            fusion: Fusion::On,
            finds_attention: true,
            typical: Bindings::new(),
            tf32: Tf32::default(),
            is_tuned: false,
        }
    }
}

/// Why a graph has no schedule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct LowerError(#[from] BuildError);

/// The schedule of a verified graph. `placement` gives each node's device; a nested graph has its node's.
/// Steps may read buffers of other devices, since copies are inserted afterwards.
pub fn lower(graph: &Graph, placement: &[DeviceId], options: &LowerOptions) -> Result<Schedule, LowerError> {
    let freedoms = Freedoms { numerics: options.numerics, finds_attention: options.finds_attention };
    let placed = decompose(graph, &|value| placement[value.0], &options.targets, &options.typical, freedoms)?;
    debug_assert_eq!(placed.ill_typed(), None);
    let plan = fusion::plan(&placed, options.fusion);
    let mut lowering = Lowering {
        placed: &placed,
        usage: &plan.usage,
        is_rounded: rounding::values_to_round(&placed, &plan.usage, options.numerics),
        read_prefixes: sort::read_prefixes(&placed, &plan.usage),
        options,
        lists_rivals: options.is_tuned && placed.graph.nodes().all(|(_, node)| !node.op.has_symbols()),
        memory: Memory::new(&placed, &plan.usage),
        kernels: IndexSet::new(),
        prepare: Vec::new(),
        steps: Vec::new(),
        copies: FxHashMap::default(),
    };
    for group in &plan.groups {
        match Class::of(&placed.graph[group.leader()].op) {
            Class::Call => lowering.call(group),
            Class::Assembly => lowering.assemble(group.leader()),
            Class::Control => lowering.control(group.leader())?,
            _ => lowering.fused_kernel(group),
        }
    }
    let write_backs = lowering.steps.len();
    lowering.write_back_state();

    let Lowering { memory, kernels, prepare, steps, .. } = lowering;
    let inputs = placed.graph.signature().zip(&placed.graph.inputs);
    let outputs = placed.graph.outputs.iter().map(|output| ScheduledOutput {
        name: output.name.clone(),
        ty: placed.graph[output.value].ty.clone(),
        buffer: memory.of(output.value).buffer,
    });
    let mut schedule = Schedule {
        targets: options.targets.clone(),
        numerics: options.numerics,
        is_tuned: options.is_tuned,
        inputs: inputs.map(|(input, &value)| (input.clone(), memory.of(value).buffer)).collect(),
        outputs: outputs.collect(),
        checks: checks(graph, &placed.graph),
        buffers: memory.buffers,
        kernels: kernels.into_iter().collect(),
        prepare,
        steps,
    };
    in_place::reuse_buffers(&mut schedule, write_backs);
    Ok(schedule)
}

/// The user's checks go first, because their messages name the limit in the user's terms.
#[allow(clippy::mutable_key_type, reason = "a weight is hashed by its name, not by what it has kept")]
fn checks(graph: &Graph, decomposed: &Graph) -> Vec<DimCheck> {
    let mut seen_ops = FxHashSet::default();
    let distinct = graph.nodes().filter(|(_, node)| {
        let bounded = Class::of(&node.op) != Class::Element;
        bounded && seen_ops.insert((&node.op, graph.types(&node.operands)))
    });
    let bounds = distinct.flat_map(|(value, _)| graph.bounds_checks(value));
    let mut seen = FxHashSet::default();
    let all = graph.checks.iter().chain(&decomposed.checks).cloned().chain(bounds);
    all.filter(|check| seen.insert((check.left, check.relation, check.right))).collect()
}

struct Lowering<'a> {
    placed: &'a Placed<'a>,
    usage: &'a [Usage],
    /// For each value of half floats, whether kernels round it before they use it.
    is_rounded: Vec<bool>,
    /// For each sort, how much of each row is read.
    read_prefixes: FxHashMap<Value, Dim>,
    options: &'a LowerOptions,
    /// A trial needs every size, so only a graph that names none is tuned.
    lists_rivals: bool,
    memory: Memory<'a>,
    kernels: IndexSet<Kernel>,
    prepare: Vec<Step>,
    steps: Vec<Step>,
    /// Row-major copies made for readers, so that each is made once.
    copies: FxHashMap<Value, Storage>,
}

impl<'a> Lowering<'a> {
    fn fused_kernel(&mut self, group: &Group) {
        let (launch, values) = self.kernel_of(group, Loops::Free);
        self.push(Action::Kernel(launch), group.leader(), &values);
    }

    /// The kernel that computes and stores a group's members, and every value that it computes.
    fn kernel_of(&mut self, group: &Group, loops: Loops) -> (Launch, Vec<Value>) {
        let mut emitter = self.emitter(Draft::new(&group.domain, &group.serial, loops));
        let regs: Vec<_> = group.members.iter().map(|member| emitter.member(member)).collect();
        let (mut draft, values) = emitter.finish();
        draft.follow_loads();
        for (member, reg) in
            group.members.iter().zip(regs).filter(|(member, _)| self.usage[member.value.0].stored)
        {
            let natural = draft.natural_layout(&member.placement, &self.placed.graph[member.value].ty.shape);
            let storage = self.memory.place(member.value, natural, Need::Nothing);
            draft.store(&storage, &member.placement, reg, self.placed.graph[member.value].ty.dtype);
        }
        (self.launch(draft), values)
    }

    fn emitter(&mut self, draft: Draft) -> Emitter<'_, 'a> {
        Emitter::new(self, draft)
    }

    fn launch(&mut self, draft: Draft) -> Launch {
        let device =
            draft.writes.first().map_or(0, |write| self.memory.buffers[write.access.buffer.0].device.0);
        let (kernel, buffers, checks) = draft.into_kernel(&self.options.targets[device]);
        Launch { kernel: KernelId(self.kernels.insert_full(kernel).0), buffers, checks }
    }

    /// Adds a step that runs where and when `leader` does, and does the work of `values`.
    fn push(&mut self, action: Action, leader: Value, values: &[Value]) {
        let graph = &self.placed.graph;
        let values = distinct(values.to_vec());
        let mut origins = Origins::default();
        let mut ops = Vec::new();
        for value in values {
            let node = &graph[value];
            let is_copy = matches!(node.op, Op::Cast(dtype) if dtype == graph[node.operands[0]].ty.dtype);
            match (self.placed.attention(value), Class::of(&node.op)) {
                (Some(attention), _) => {
                    origins.merge(&attention.origins);
                    ops.push("attention");
                }
                (_, Class::Generated) => continue,
                (_, Class::View | Class::Source) => {}
                _ if is_copy => {}
                _ => ops.push(node.op.name()),
            }
            origins.merge(&node.origins);
        }
        origins.merge(&graph[leader].origins);
        if ops.is_empty() {
            ops.push("copy");
        }
        let step = Step { action, device: self.device_of(leader), origins, ops };
        if self.usage[leader.0].constant { &mut self.prepare } else { &mut self.steps }.push(step);
    }

    fn device_of(&self, value: Value) -> DeviceId {
        if Class::of(&self.placed.graph[value].op) == Class::Control {
            DeviceId::HOST
        } else {
            self.placed.devices[value.0]
        }
    }

    /// Where a reader finds `value` in a layout that meets `need`.
    fn in_memory(&mut self, value: Value, need: Need) -> Storage {
        let storage = self.memory.of(value);
        if self.memory.meets(&storage, need) {
            return storage;
        }
        if let Some(copy) = self.copies.get(&value) {
            return copy.clone();
        }
        let copy = self.memory.temporary(value);
        self.copy(value, &storage, &copy);
        self.copies.insert(value, copy.clone());
        copy
    }

    fn copy(&mut self, value: Value, from: &Storage, to: &Storage) {
        let ty = &self.placed.graph[value].ty;
        let (mut draft, all) = (Draft::new(&ty.shape, &[], Loops::Free), View::contiguous(&ty.shape));
        let element = draft.load(from, &all, None, ty.dtype);
        draft.store(to, &all, element, ty.dtype);
        let launch = self.launch(draft);
        self.push(Action::Kernel(launch), value, &[]);
    }

    /// New states replace the old ones last, when nothing reads those. Most of these copies are then dropped.
    fn write_back_state(&mut self) {
        for &(state, next) in &self.placed.graph.updates {
            let next = self.placed.under_view(next).0;
            let layout = View::contiguous(&self.placed.graph[next].ty.shape);
            let (from, to) = (self.memory.of(next), Storage { buffer: self.memory.of(state).buffer, layout });
            self.copy(next, &from, &to);
        }
    }
}

#[cfg(test)]
mod tests;
