//! Which buffers a step reads and writes, and when each symbol gets its value.

use rustc_hash::FxHashMap;

use tensmith_ir::{Dim, Symbol, distinct};

use crate::{Action, BufferId, Contraction, DeviceId, Kind, Launch, Port, Role, Schedule, Step};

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
            Action::Contraction(contraction) => contraction.product_buffers(),
            Action::ArgSort { keys, .. } => vec![keys.buffer],
            Action::Suppress(call) => call.inputs.iter().map(|input| input.buffer).collect(),
            Action::Copy { from: buffer, .. } | Action::BindDim { value: buffer, .. } => vec![*buffer],
            Action::If(call) => [vec![call.condition], ports(&call.captured)].concat(),
            Action::Loop(call) => {
                [vec![call.trip_count, call.condition], ports(&call.carried), ports(&call.captured)].concat()
            }
        };
        if let Some(launch) = step.action.launch() {
            let kernel = &self.kernels[launch.kernel.0];
            let combined =
                kernel.stores.iter().filter(|store| store.combine.is_some()).map(|store| &store.address);
            reads.extend(kernel.loads().chain(combined).map(|address| launch.buffers[address.buffer]));
        }
        distinct(reads)
    }

    /// The buffers that `step` writes, in whole or in part, sorted and without repeats.
    pub fn writes(&self, step: &Step) -> Vec<BufferId> {
        let scratch = match &step.action {
            Action::Contraction(contraction) => contraction.scratch,
            Action::ArgSort { scratch, .. } => *scratch,
            _ => None,
        };
        distinct(self.results(step).into_iter().chain(scratch).collect())
    }

    /// Those of [`Schedule::writes`] that a later step can read.
    pub fn results(&self, step: &Step) -> Vec<BufferId> {
        distinct(match (&step.action, step.action.launch()) {
            (_, Some(launch)) => {
                let stores = self.kernels[launch.kernel.0].stores.iter();
                stores.map(|store| launch.buffers[store.address.buffer]).collect()
            }
            (Action::ArgSort { indices, .. }, _) => vec![indices.buffer],
            (Action::Suppress(call), _) => vec![call.picks.buffer],
            (Action::Copy { to, .. }, _) => vec![*to],
            (action, _) => action.results().iter().map(|port| port.buffer).collect(),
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
            Action::Contraction(contraction) => contraction.product.name(),
            Action::ArgSort { .. } => "argsort",
            Action::Suppress(_) => "suppress",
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

    /// The contraction, if this is one.
    pub fn contraction(&self) -> Option<&Contraction> {
        match self {
            Action::Contraction(contraction) => Some(contraction),
            _ => None,
        }
    }

    /// The kernel that does this step's stores, by itself or as an epilogue.
    pub fn launch(&self) -> Option<&Launch> {
        match self {
            Action::Kernel(launch) => Some(launch),
            Action::Contraction(contraction) => Some(&contraction.epilogue),
            _ => None,
        }
    }

    /// Every kernel that this runs: the one on attention's scores, and then [`Action::launch`].
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.contraction().and_then(Contraction::score).into_iter().chain(self.launch())
    }

    /// [`Action::launches`], to change them.
    pub fn launches_mut(&mut self) -> Vec<&mut Launch> {
        match self {
            Action::Kernel(launch) => vec![launch],
            Action::Contraction(contraction) => {
                let score = match &mut contraction.product.kind {
                    Kind::Attention(attention) => attention.score.as_mut(),
                    _ => None,
                };
                score.into_iter().chain([&mut contraction.epilogue]).collect()
            }
            _ => Vec::new(),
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
        match self {
            Action::Kernel(launch) => launch.buffers.iter_mut().collect(),
            Action::Contraction(contraction) => contraction.buffers_mut(),
            Action::ArgSort { keys, indices, scratch, .. } => {
                [&mut keys.buffer, &mut indices.buffer].into_iter().chain(scratch).collect()
            }
            Action::Suppress(call) => {
                call.inputs.iter_mut().chain([&mut call.picks]).map(|operand| &mut operand.buffer).collect()
            }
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
