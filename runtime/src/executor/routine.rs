//! A schedule after loading: compiled, prepared, and with everything that a run looks up worked out.
//!
//! Invariant: a routine never changes, so any number of threads may run it, each in its own machine.

use std::ops::Range;
use std::sync::Arc;

use tensmith_ir::{Dim, Symbol, distinct};
use tensmith_schedule::{Action, Arena, BufferId, DeviceId, MemoryPlan, Port, Role, Schedule};

use super::RunError;
use crate::device::{Code, ContentId, ContentIds, Device, Memory, SizeId, Sizes};

pub(super) struct Routine {
    pub schedule: Arc<Schedule>,
    pub plan: MemoryPlan,
    pub has_guards: bool,
    pub devices: Vec<Arc<dyn Device>>,
    pub limits_bytes: Vec<u64>,
    /// By device; none for one that computes nothing.
    pub code: Vec<Option<Box<dyn Code>>>,
    /// By [`SizeId`].
    pub dims: Vec<Dim>,
    /// By buffer.
    pub sizes_bytes: Vec<SizeId>,
    /// By buffer: the constants that runs read.
    pub constants: Vec<Option<Arc<Memory>>>,
    /// By buffer: the inputs that need no aligned copy. A mapped checkpoint's weights may lie at any address.
    pub may_be_unaligned: Vec<bool>,
    pub contents: ContentIds,
    /// By output.
    pub output_shapes: Vec<Vec<SizeId>>,
    /// Those that inputs and states declare. One name may be here with several ranges, and all must hold.
    pub input_symbols: Vec<Symbol>,
    pub stages: Vec<StageEntry>,
    pub instructions: Vec<Instruction>,
    /// One for each of [`Schedule::nested`].
    pub nested: Vec<Routine>,
}

/// An input of a nested schedule that is the same on every run.
#[derive(Clone)]
pub(super) struct Known {
    pub memory: Arc<Memory>,
    content: ContentId,
}

/// What becomes known at the start of a stage, by position.
#[derive(Clone, Default)]
pub(super) struct StageEntry {
    pub sizes: Vec<SizeId>,
    pub checks: Vec<usize>,
    pub arenas: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The nested schedules that run in it.
    pub nested: Vec<usize>,
}

/// Steps of a run that the executor handles at once.
pub(super) struct Instruction {
    /// Positions in [`Schedule::steps`]. There are several only for computations on one device.
    pub steps: Range<usize>,
    /// The position in [`Routine::nested`] of the step's first nested schedule.
    pub nested: usize,
    /// The stage that the step begins.
    pub begins: Option<usize>,
}

impl Routine {
    /// Compiles and prepares `schedule`. `known` has those inputs that are the same on every run.
    pub fn load(
        schedule: Arc<Schedule>,
        plan: MemoryPlan,
        devices: &[Arc<dyn Device>],
        limits_bytes: &[u64],
        shares_equal_weights: bool,
        known: &[Option<Known>],
    ) -> Result<Routine, RunError> {
        check_devices(&schedule, devices)?;
        let devices = devices[..schedule.targets.len()].to_vec();
        let mut sizes = Sizes::default();
        let mut code = Vec::new();
        for (position, device) in devices.iter().enumerate() {
            let computes =
                schedule.all_steps().any(|step| step.device.0 == position && step.action.is_computation());
            code.push(
                computes.then(|| device.compile(&schedule, DeviceId(position), &mut sizes)).transpose()?,
            );
        }
        let mut routine = Routine {
            sizes_bytes: schedule.buffers.iter().map(|buffer| sizes.id(buffer.size_bytes())).collect(),
            output_shapes: schedule.outputs.iter().map(|output| sizes.ids(&output.ty.shape)).collect(),
            stages: stages(&schedule, &plan, sizes.dims()),
            instructions: instructions(&schedule, &code),
            dims: sizes.dims().to_vec(),
            constants: vec![None; schedule.buffers.len()],
            may_be_unaligned: may_be_unaligned(&schedule, &code),
            contents: ContentIds::new(&schedule, shares_equal_weights, |input| {
                Some(known.get(input)?.as_ref()?.content.clone())
            }),
            input_symbols: input_symbols(&schedule),
            limits_bytes: limits_bytes.to_vec(),
            nested: Vec::new(),
            schedule: schedule.clone(),
            has_guards: plan.has_guards(),
            plan,
            devices,
            code,
        };
        for (device, residents) in routine.plan.residents.iter().enumerate() {
            routine.check_limit(device, residents.weights_bytes.max(residents.preparation_bytes))?;
        }
        routine.prepare(known).map_err(|error| error.located_in(&schedule))?;

        for step in &schedule.steps {
            let (varying, captured): (usize, &[Port]) = match &step.action {
                Action::If(call) => (0, &call.captured),
                Action::Loop(call) => (1 + call.carried.len(), &call.captured),
                _ => continue,
            };
            let mut known = vec![None; varying];
            known.extend(captured.iter().map(|port| routine.known(port.buffer)));
            for nested in step.action.nested() {
                let plan = routine.plan.nested[routine.nested.len()].clone();
                routine.nested.push(Routine::load(
                    Arc::new(nested.clone()),
                    plan,
                    &routine.devices,
                    limits_bytes,
                    shares_equal_weights,
                    &known,
                )?);
            }
        }
        Ok(routine)
    }

    fn known(&self, buffer: BufferId) -> Option<Known> {
        Some(Known { memory: self.constants[buffer.0].clone()?, content: self.contents.get(buffer)?.clone() })
    }

    pub fn check_limit(&self, device: usize, needed: u64) -> Result<(), RunError> {
        match self.limits_bytes[device] {
            limit if needed > limit => {
                let free = self.devices[device].free_bytes().min(limit);
                Err(RunError::OverLimit {
                    device: self.schedule.targets[device].name.clone(),
                    needed,
                    limit,
                    free,
                })
            }
            _ => Ok(()),
        }
    }

    /// The value of each size that is a constant, and 0 for the others.
    pub fn constant_sizes(&self) -> Vec<i64> {
        self.dims.iter().map(|dim| dim.as_const().unwrap_or(0)).collect()
    }

    pub fn is_state(&self, input: usize) -> bool {
        matches!(self.schedule.buffers[self.schedule.inputs[input].1.0].role, Role::State(_))
    }

    /// Whether a caller could provide the memory: it is on the caller's device, and the inputs set its size.
    pub fn is_lendable(&self, arena: &Arena) -> bool {
        arena.stage == 0 && arena.device == self.schedule.callers_device()
    }

    pub fn device_of(&self, buffer: BufferId) -> usize {
        self.schedule.buffers[buffer.0].device.0
    }

    /// The symbols that a caller can give values, with repeats.
    pub fn free_symbols(&self) -> Vec<Symbol> {
        let declared = self
            .schedule
            .inputs
            .iter()
            .flat_map(|(input, _)| input.ty.shape.iter().chain(input.strides.iter().flatten()));
        let checked = self.schedule.checks.iter().flat_map(|check| [&check.left, &check.right]);
        let own = declared.chain(checked).chain(&self.dims).flat_map(|dim| dim.symbols()).copied();
        let stages = self.schedule.stages();
        own.chain(self.nested.iter().flat_map(Routine::free_symbols))
            .filter(|&symbol| stages.of(symbol.into()) == 0)
            .collect()
    }
}

fn input_symbols(schedule: &Schedule) -> Vec<Symbol> {
    let inputs = schedule.inputs.iter().map(|(input, _)| input);
    let dims = inputs.flat_map(|input| input.ty.shape.iter().chain(input.strides.iter().flatten()));
    distinct(dims.filter_map(|dim| dim.as_symbol()).collect())
}

/// Checks that no step would be handed an address from another device's space.
fn check_devices(schedule: &Schedule, devices: &[Arc<dyn Device>]) -> Result<(), RunError> {
    if devices.len() < schedule.targets.len() || devices.first().is_none_or(|host| host.target().is_gpu()) {
        return Err(RunError::BadSchedule(format!(
            "it needs {} devices, the host first",
            schedule.targets.len()
        )));
    }
    for step in schedule.all_steps().filter(|step| !matches!(step.action, Action::Copy { .. })) {
        let device = if step.action.is_computation() { step.device } else { DeviceId::HOST };
        if let Some(buffer) =
            schedule.touches(step).iter().find(|buffer| schedule.buffers[buffer.0].device != device)
        {
            return Err(RunError::BadSchedule(format!(
                "{buffer} is not on the device of `{}`",
                schedule.describe(step)
            )));
        }
    }
    Ok(())
}

fn stages(schedule: &Schedule, plan: &MemoryPlan, dims: &[Dim]) -> Vec<StageEntry> {
    let order = schedule.stages();
    let mut stages = vec![StageEntry::default(); order.count()];
    for (position, &dim) in dims.iter().enumerate().filter(|(_, dim)| dim.as_const().is_none()) {
        stages[order.of(dim)].sizes.push(SizeId(position));
    }
    for (position, check) in schedule.checks.iter().enumerate() {
        stages[order.of(check.left).max(order.of(check.right))].checks.push(position);
    }
    for (position, arena) in plan.arenas.iter().enumerate() {
        stages[arena.stage].arenas.push(position);
    }
    for (position, output) in schedule.outputs.iter().enumerate() {
        stages[output.ty.shape.iter().map(|&dim| order.of(dim)).max().unwrap_or(0)].outputs.push(position);
    }
    let (mut stage, mut positions) = (0, 0..);
    for step in &schedule.steps {
        stages[stage].nested.extend(positions.by_ref().take(step.action.nested().len()));
        stage += usize::from(!step.action.binds().is_empty());
    }
    stages
}

fn instructions(schedule: &Schedule, code: &[Option<Box<dyn Code>>]) -> Vec<Instruction> {
    let (mut instructions, mut nested, mut stage) = (Vec::<Instruction>::new(), 0, 0);
    let series = |position: usize| {
        let step = &schedule.steps[position];
        let joins = step.action.is_computation()
            && code[step.device.0].as_ref().is_some_and(|code| code.launches_series());
        joins.then_some(step.device)
    };
    for (position, step) in schedule.steps.iter().enumerate() {
        match instructions.last_mut() {
            Some(last) if series(position).is_some() && series(position) == series(position - 1) => {
                last.steps.end += 1
            }
            _ => {
                let binds = !step.action.binds().is_empty();
                stage += usize::from(binds);
                instructions.push(Instruction {
                    steps: position..position + 1,
                    nested,
                    begins: binds.then_some(stage),
                });
                nested += step.action.nested().len();
            }
        }
    }
    instructions
}

fn may_be_unaligned(schedule: &Schedule, code: &[Option<Box<dyn Code>>]) -> Vec<bool> {
    let mut answers = vec![false; schedule.buffers.len()];
    for &(_, id) in &schedule.inputs {
        let buffer = &schedule.buffers[id.0];
        let is_taken = code[buffer.device.0].as_ref().is_some_and(|code| code.reads_unaligned(schedule, id));
        answers[id.0] = is_taken && matches!(buffer.role, Role::Input(_));
    }
    for step in schedule.steps.iter().filter(|step| !step.action.is_computation()) {
        schedule.reads(step).into_iter().for_each(|id| answers[id.0] = false);
    }
    answers
}
