//! Which buffers a step reads and writes, and when each symbol gets its value.

use rustc_hash::FxHashMap;

use super::{Action, BufferId, Destination, DeviceId, Launch, Port, Role, Schedule, Step};
use crate::kernel::InstrKind;
use crate::{Dim, Symbol};

impl Schedule {
    /// The steps of `prepare`, then those of a run. A step's *position* counts through both.
    pub fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.prepare.iter().chain(&self.steps)
    }

    /// The device that has the inputs and the outputs.
    pub fn callers_device(&self) -> DeviceId {
        let callers =
            self.buffers.iter().find(|buffer| matches!(buffer.role, Role::Input(_) | Role::Output(_)));
        callers.map_or(DeviceId::HOST, |buffer| buffer.device)
    }

    /// Puts the inputs and the outputs on `device`. Copies between devices are inserted afterwards.
    pub fn set_callers_device(&mut self, device: DeviceId) {
        let callers =
            self.buffers.iter_mut().filter(|buffer| matches!(buffer.role, Role::Input(_) | Role::Output(_)));
        callers.for_each(|buffer| buffer.device = device);
    }

    /// The buffers whose contents `step` depends on, sorted and without repeats.
    pub fn reads(&self, step: &Step) -> Vec<BufferId> {
        let ports = |ports: &[Port]| ports.iter().map(|port| port.buffer).collect::<Vec<_>>();
        let mut reads = match &step.action {
            Action::Kernel(_) => Vec::new(),
            Action::MatMul(call) => [&call.a, &call.b]
                .into_iter()
                .chain(call.bias.iter().map(|(bias, _)| bias))
                .map(|x| x.buffer)
                .collect(),
            Action::Conv(call) => vec![call.x.buffer, call.weights.buffer],
            Action::Attention(call) => {
                [&call.q, &call.k, &call.v].into_iter().chain(&call.mask).map(|x| x.buffer).collect()
            }
            Action::ArgSort { keys, .. } => vec![keys.buffer],
            Action::Copy { from: buffer, .. } | Action::BindDim { value: buffer, .. } => vec![*buffer],
            Action::If(call) => [vec![call.condition], ports(&call.captured)].concat(),
            Action::Loop(call) => {
                [vec![call.trip_count, call.condition], ports(&call.carried), ports(&call.captured)].concat()
            }
        };
        if let Some(launch) = step.action.launch() {
            let kernel = &self.kernels[launch.kernel.0];
            let loaded = kernel.body.iter().filter_map(|instr| match &instr.kind {
                InstrKind::Load(address) => Some(address),
                _ => None,
            });
            let combined =
                kernel.stores.iter().filter(|store| store.combine.is_some()).map(|store| &store.address);
            reads.extend(loaded.chain(combined).map(|address| launch.buffers[address.buffer]));
        }
        distinct(reads)
    }

    /// The buffers that `step` writes, in whole or in part, sorted and without repeats.
    pub fn writes(&self, step: &Step) -> Vec<BufferId> {
        distinct(match (&step.action, step.action.launch(), step.action.destination()) {
            (_, Some(launch), _) => self.kernels[launch.kernel.0]
                .stores
                .iter()
                .map(|store| launch.buffers[store.address.buffer])
                .collect(),
            (_, _, Some(Destination::Memory(out))) | (Action::ArgSort { indices: out, .. }, ..) => {
                vec![out.buffer]
            }
            (Action::Attention(call), ..) => vec![call.out.buffer],
            (Action::Copy { to, .. }, ..) => vec![*to],
            (action, ..) => action.results().iter().map(|port| port.buffer).collect(),
        })
    }

    /// The buffers that `step` reads or writes, sorted and without repeats.
    pub fn touches(&self, step: &Step) -> Vec<BufferId> {
        distinct([self.reads(step), self.writes(step)].concat())
    }

    /// For each buffer, the first and the last of `steps` that touch it.
    pub fn lives(&self, steps: &[Step]) -> Vec<Option<(usize, usize)>> {
        let mut lives = vec![None; self.buffers.len()];
        for (position, step) in steps.iter().enumerate() {
            for buffer in self.touches(step) {
                lives[buffer.0].get_or_insert((position, position)).1 = position;
            }
        }
        lives
    }

    /// The schedules inside `if` and `loop` steps, in order.
    pub fn nested(&self) -> impl Iterator<Item = &Schedule> {
        self.steps.iter().flat_map(|step| step.action.nested())
    }

    /// When the symbols of a run get their values.
    pub fn stages(&self) -> Stages {
        let binders = self.steps.iter().map(|step| step.action.binds()).filter(|symbols| !symbols.is_empty());
        let mut stages = Stages { late: FxHashMap::default(), count: 1 };
        for symbols in binders {
            stages.late.extend(symbols.iter().map(|symbol| (symbol.name(), stages.count)));
            stages.count += 1;
        }
        stages
    }
}

fn distinct(mut buffers: Vec<BufferId>) -> Vec<BufferId> {
    buffers.sort();
    buffers.dedup();
    buffers
}

/// A run starts in stage 0, and each step that binds symbols begins the next stage.
#[derive(Clone, Debug)]
pub struct Stages {
    late: FxHashMap<&'static str, usize>,
    count: usize,
}

impl Stages {
    /// The number of stages: at least 1.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The first stage in which `dim` has a value.
    pub fn of(&self, dim: Dim) -> usize {
        dim.symbols().iter().filter_map(|symbol| self.late.get(symbol.name())).copied().max().unwrap_or(0)
    }
}

impl Action {
    /// The kind of step, as reports name it.
    pub fn kind(&self) -> &'static str {
        match self {
            Action::Kernel(_) => "kernel",
            Action::MatMul(_) => "matmul",
            Action::Conv(_) => "conv",
            Action::Attention(_) => "attention",
            Action::ArgSort { .. } => "argsort",
            Action::Copy { .. } => "copy",
            Action::BindDim { .. } => "bind_dim",
            Action::If(_) => "if",
            Action::Loop(_) => "loop",
        }
    }

    /// Whether a device does this, as opposed to the executor itself.
    pub fn is_computation(&self) -> bool {
        !matches!(self, Action::Copy { .. } | Action::BindDim { .. } | Action::If(_) | Action::Loop(_))
    }

    /// Where the result goes, if this is a matmul or a convolution.
    pub fn destination(&self) -> Option<&Destination> {
        match self {
            Action::MatMul(call) => Some(&call.out),
            Action::Conv(call) => Some(&call.out),
            _ => None,
        }
    }

    /// The kernel that this runs, by itself or as an epilogue.
    pub fn launch(&self) -> Option<&Launch> {
        match (self, self.destination()) {
            (Action::Kernel(launch), _) | (_, Some(Destination::Epilogue(launch))) => Some(launch),
            _ => None,
        }
    }

    /// The symbols that get their values here.
    pub fn binds(&self) -> &[Symbol] {
        match self {
            Action::BindDim { symbol, .. } => std::slice::from_ref(symbol),
            Action::If(call) => &call.binds,
            Action::Loop(call) => &call.binds,
            _ => &[],
        }
    }

    /// The results of an `if` or a `loop`.
    pub fn results(&self) -> &[Port] {
        match self {
            Action::If(call) => &call.results,
            Action::Loop(call) => &call.results,
            _ => &[],
        }
    }

    /// The schedules inside an `if` or a `loop`.
    pub fn nested(&self) -> Vec<&Schedule> {
        match self {
            Action::If(call) => vec![&call.then, &call.otherwise],
            Action::Loop(call) => vec![&call.body],
            _ => Vec::new(),
        }
    }

    /// Every place where a buffer is named, outside nested schedules.
    pub fn buffers_mut(&mut self) -> Vec<&mut BufferId> {
        fn destination(out: &mut Destination) -> Vec<&mut BufferId> {
            match out {
                Destination::Memory(operand) => vec![&mut operand.buffer],
                Destination::Epilogue(launch) => launch.buffers.iter_mut().collect(),
            }
        }
        match self {
            Action::Kernel(launch) => launch.buffers.iter_mut().collect(),
            Action::MatMul(call) => {
                let operands =
                    [&mut call.a, &mut call.b].into_iter().chain(call.bias.iter_mut().map(|(bias, _)| bias));
                operands.map(|x| &mut x.buffer).chain(destination(&mut call.out)).collect()
            }
            Action::Conv(call) => [&mut call.x.buffer, &mut call.weights.buffer]
                .into_iter()
                .chain(destination(&mut call.out))
                .collect(),
            Action::Attention(call) => {
                let operands =
                    [&mut call.q, &mut call.k, &mut call.v, &mut call.out].into_iter().chain(&mut call.mask);
                operands.map(|x| &mut x.buffer).collect()
            }
            Action::ArgSort { keys, indices, .. } => vec![&mut keys.buffer, &mut indices.buffer],
            Action::Copy { from, to } => vec![from, to],
            Action::BindDim { value, .. } => vec![value],
            Action::If(call) => {
                let ports = call.captured.iter_mut().chain(&mut call.results);
                ports.map(|port| &mut port.buffer).chain([&mut call.condition]).collect()
            }
            Action::Loop(call) => {
                let ports = call.carried.iter_mut().chain(&mut call.captured).chain(&mut call.results);
                ports
                    .map(|port| &mut port.buffer)
                    .chain([&mut call.trip_count, &mut call.condition])
                    .collect()
            }
        }
    }
}
