//! Runs a routine: evaluates its sizes, places its buffers and goes through its steps.
//!
//! Invariant: a stage is entered only if its checks pass and its memory is within the limits, and
//! before any step that needs its sizes. While the dims stay the same, nothing is worked out again.

use std::time::{Duration, Instant};

use tensmith_ir::{Bindings, DimError};
use tensmith_schedule::{Action, BufferId, padded_bytes};

use super::control::Nested;
use super::queues::{HOST, Queues};
use super::routine::{Instruction, Routine};
use super::{RunError, RunOptions};
use crate::device::{Contents, DeviceSlice, Frame, Memory};

/// Provides the memory of a run's outputs.
pub(super) trait Outputs {
    /// Aligned memory for the output at `position`, which stays valid until the run ends.
    fn place(&mut self, position: usize, shape: &[usize], bytes: u64) -> Result<DeviceSlice, RunError>;
}

/// What one run shares with the machines nested in it.
pub(super) struct Run<'a> {
    pub options: &'a RunOptions<'a>,
    pub outputs: &'a mut dyn Outputs,
    /// Where to add the time of each step.
    pub times: Option<&'a mut [Duration]>,
}

/// All that changes while a routine runs.
pub(super) struct RoutineState {
    /// The dims that the first stage is placed for, if it is.
    placed_for: Option<Bindings>,
    /// Those, and the ones that steps have bound since.
    pub bindings: Bindings,
    pub sizes: Vec<i64>,
    pub buffers: Vec<DeviceSlice>,
    pub queues: Queues,
    pub nested: Vec<Nested>,
    arenas: Vec<Option<Memory>>,
    /// The caller's memory, which stands in for each arena that [`Routine::is_lendable`].
    lent: Option<DeviceSlice>,
    arena_starts: Vec<u64>,
    /// For each stage and device, the bytes that the plan needs up to there.
    planned_bytes: Vec<Vec<u64>>,
    /// For each device, the bytes that the schedules around this one need meanwhile.
    outer_bytes: Vec<u64>,
    arena_bytes: Vec<u64>,
    shape: Vec<usize>,
}

/// Makes `to` equal `from`, and keeps its capacity.
pub(super) fn copy_bindings(from: &Bindings, to: &mut Bindings) -> Result<(), DimError> {
    to.clear();
    from.iter().try_for_each(|(symbol, value)| to.bind(symbol, value))
}

impl RoutineState {
    pub fn new(routine: &Routine) -> Result<RoutineState, RunError> {
        Ok(RoutineState {
            placed_for: None,
            bindings: Bindings::new(),
            sizes: routine.constant_sizes(),
            buffers: routine
                .constants
                .iter()
                .map(|held| held.as_ref().map(|memory| memory.slice()).unwrap_or_default())
                .collect(),
            queues: Queues::new(&routine.devices)?,
            nested: routine.nested.iter().map(Nested::new).collect::<Result<_, _>>()?,
            arenas: routine.plan.arenas.iter().map(|_| None).collect(),
            lent: None,
            arena_starts: vec![0; routine.plan.arenas.len()],
            planned_bytes: vec![vec![0; routine.devices.len()]; routine.stages.len()],
            outer_bytes: vec![0; routine.devices.len()],
            arena_bytes: vec![0; routine.plan.arenas.len()],
            shape: Vec::new(),
        })
    }

    /// The memory that is kept for the next run.
    pub fn held_bytes(&self) -> u64 {
        let arenas = self.arenas.iter().flatten().map(|memory| memory.slice().bytes);
        arenas.chain(self.nested.iter().map(Nested::held_bytes)).sum::<u64>() + self.queues.held_bytes()
    }

    /// Gives the workspace back, so that a state of a new size has the room that the plan promises.
    pub fn release(&mut self) {
        self.placed_for = None;
        self.arenas.fill_with(|| None);
    }

    /// Sets the memory that the next run is lent, if any.
    #[inline]
    pub fn lend(&mut self, routine: &Routine, lent: Option<DeviceSlice>) {
        // The caller may have written over the guards.
        if self.lent != lent || (lent.is_some() && routine.has_guards) {
            self.lent = lent;
            self.placed_for = None;
        }
    }

    /// Gets ready for a run with these dims.
    #[inline]
    pub fn bind(&mut self, routine: &Routine, given: &Bindings) -> Result<(), RunError> {
        let is_placed = self.placed_for.as_ref() == Some(given);
        if !is_placed || routine.stages.len() > 1 {
            copy_bindings(given, &mut self.bindings)?;
        }
        if !is_placed {
            // Bounds were proved from these ranges, and a state's sizes come from no tensor that was checked.
            for &symbol in &routine.input_symbols {
                given.get(symbol).map_or(Ok(()), |value| symbol.admit(value))?;
            }
            let mut placed_for = self.placed_for.take().unwrap_or_default();
            self.place_stage(routine, 0)?;
            copy_bindings(given, &mut placed_for)?;
            self.placed_for = Some(placed_for);
        }
        Ok(())
    }

    pub fn size_bytes(&self, routine: &Routine, buffer: BufferId) -> u64 {
        self.sizes[routine.sizes_bytes[buffer.0].0].max(0) as u64
    }

    fn place_stage(&mut self, routine: &Routine, position: usize) -> Result<(), RunError> {
        let (stage, schedule) = (&routine.stages[position], &routine.schedule);
        stage.checks.iter().try_for_each(|&check| schedule.checks[check].test(&self.bindings))?;
        for size in &stage.sizes {
            self.sizes[size.0] = self.bindings.eval(routine.dims[size.0])?;
        }

        // Offsets first, and addresses only once the whole stage is known to fit.
        let RoutineState { buffers, sizes, planned_bytes, outer_bytes, .. } = self;
        for (device, residents) in routine.plan.residents.iter().enumerate() {
            let at_start = residents.weights_bytes.saturating_add(outer_bytes[device]);
            planned_bytes[position][device] =
                position.checked_sub(1).map_or(at_start, |last| planned_bytes[last][device]);
        }
        let mut plan_for = |device: usize, bytes: u64| {
            planned_bytes[position][device] = planned_bytes[position][device].saturating_add(bytes);
        };
        let states = (0..schedule.inputs.len()).filter(|&input| position == 0 && routine.is_state(input));
        for buffer in states
            .map(|input| schedule.inputs[input].1)
            .chain(stage.outputs.iter().map(|&output| schedule.outputs[output].buffer))
        {
            plan_for(routine.device_of(buffer), padded_bytes(sizes[routine.sizes_bytes[buffer.0].0]));
        }
        for &arena in &stage.arenas {
            self.arena_bytes[arena] = routine.plan.arenas[arena].place(&self.bindings, |slot, offset| {
                for buffer in &slot.buffers {
                    buffers[buffer.0] = DeviceSlice {
                        address: offset,
                        bytes: sizes[routine.sizes_bytes[buffer.0].0].max(0) as u64,
                    };
                }
            })?;
            plan_for(routine.plan.arenas[arena].device.0, self.arena_bytes[arena]);
        }
        planned_bytes[position]
            .iter()
            .enumerate()
            .try_for_each(|(device, &needed)| routine.check_limit(device, needed))?;

        let mut lent_bytes = 0;
        for &position in &stage.arenas {
            let arena = &routine.plan.arenas[position];
            let bytes = self.arena_bytes[position];
            let start = match self.lent.filter(|_| routine.is_lendable(arena)) {
                Some(lent) => {
                    let start = lent.address + lent_bytes;
                    lent_bytes += bytes;
                    if lent_bytes > lent.bytes {
                        return Err(RunError::SmallWorkspace { given: lent.bytes });
                    }
                    start
                }
                None => grow(&mut self.arenas[position], routine, arena.device.0, bytes)?.address,
            };
            self.arena_starts[position] = start;
            for buffer in arena.slots.iter().flat_map(|slot| &slot.buffers) {
                buffers[buffer.0].address += start;
            }
        }
        for &nested in &stage.nested {
            self.nested[nested].machine.outer_bytes.copy_from_slice(&planned_bytes[position]);
        }
        if routine.has_guards {
            stage.arenas.iter().try_for_each(|&arena| self.poison(routine, arena))?;
        }
        Ok(())
    }

    /// The part of an arena that its last placement uses.
    pub fn arena(&self, position: usize) -> DeviceSlice {
        let is_placed = self.arenas[position].is_some() || self.lent.is_some();
        let bytes = if is_placed { self.arena_bytes[position] } else { 0 };
        DeviceSlice { address: self.arena_starts[position], bytes }
    }

    fn place_outputs(
        &mut self,
        routine: &Routine,
        stage: usize,
        outputs: &mut dyn Outputs,
    ) -> Result<(), RunError> {
        for &position in &routine.stages[stage].outputs {
            self.shape.clear();
            self.shape.extend(
                routine.output_shapes[position].iter().map(|size| self.sizes[size.0].max(0) as usize),
            );
            let buffer = routine.schedule.outputs[position].buffer;
            self.buffers[buffer.0] =
                outputs.place(position, &self.shape, self.size_bytes(routine, buffer))?;
        }
        Ok(())
    }

    /// Enters the stage that `instruction` begins, once its symbols are in [`RoutineState::bindings`].
    pub fn begin_stage(
        &mut self,
        routine: &Routine,
        instruction: &Instruction,
        run: &mut Run<'_>,
    ) -> Result<(), RunError> {
        let Some(stage) = instruction.begins else { return Ok(()) };
        self.place_stage(routine, stage)?;
        self.place_outputs(routine, stage, run.outputs)
    }

    /// Runs the steps. When it returns, even with an error, no device is still at work.
    ///
    /// # Safety
    /// [`RoutineState::bind`] has succeeded, and since then each input and state has been entered in
    /// [`RoutineState::buffers`], aligned and with the size that the dims give it.
    pub unsafe fn execute(&mut self, routine: &Routine, run: &mut Run<'_>) -> Result<(), RunError> {
        self.place_outputs(routine, 0, run.outputs)?;
        let ran = routine.instructions.iter().try_for_each(|instruction| {
            run.options.may_go_on()?;
            if run.times.is_none() {
                // SAFETY: the caller vouches for the inputs, and the stages so far placed the rest.
                return unsafe { self.perform(routine, instruction, run) };
            }
            instruction.steps.clone().try_for_each(|step| {
                let start = Instant::now();
                // SAFETY: as above.
                unsafe {
                    self.perform(routine, &Instruction { steps: step..step + 1, ..*instruction }, run)
                }?;
                self.queues.finish()?;
                run.times.iter_mut().for_each(|times| times[step] += start.elapsed());
                Ok(())
            })
        });
        // A device's fault came first, and may be the cause of any other.
        self.queues
            .finish()
            .map_err(RunError::from)
            .and(ran)
            .map_err(|error| error.located_in(&routine.schedule))?;
        if routine.has_guards { self.check_guards(routine) } else { Ok(()) }
    }

    /// # Safety
    /// The instruction's buffers are placed, but for results whose sizes it binds itself.
    #[inline]
    unsafe fn perform(
        &mut self,
        routine: &Routine,
        instruction: &Instruction,
        run: &mut Run<'_>,
    ) -> Result<(), RunError> {
        let (step, prepared) =
            (&routine.schedule.steps[instruction.steps.start], routine.schedule.prepare.len());
        // SAFETY: this is the caller's promise, and loading checked that each buffer is on the right device.
        unsafe {
            match &step.action {
                Action::BindDim { symbol, value } => {
                    let value = self.buffers[value.0].host_pointer().cast::<i64>().read_unaligned();
                    let bound = self.bindings.bind(*symbol, value);
                    bound.map_err(|cause| RunError::ControlFlow {
                        node: step.origins.first().into(),
                        cause: cause.to_string(),
                    })?;
                    self.begin_stage(routine, instruction, run)
                }
                Action::If(call) => self.branch(routine, instruction, call, run),
                Action::Loop(call) => self.repeat(routine, instruction, call, run),
                _ => {
                    let positions = prepared + instruction.steps.start..prepared + instruction.steps.end;
                    Ok(self.queues.run(
                        routine,
                        step,
                        positions,
                        Frame { buffers: &self.buffers, sizes: &self.sizes },
                    )?)
                }
            }
        }
    }
}

/// Makes `memory` hold at least `bytes`, without keeping its contents, and gives that many.
pub(super) fn grow(
    memory: &mut Option<Memory>,
    routine: &Routine,
    device: usize,
    bytes: u64,
) -> Result<DeviceSlice, RunError> {
    let slice = match memory {
        Some(memory) if memory.slice().bytes >= bytes => memory.slice(),
        _ => {
            // Sizes that have grown tend to go on growing, and the host's untouched pages are free.
            let spare = if memory.take().is_some() && device == HOST { bytes / 4 } else { 0 };
            let allocate = |bytes: u64| routine.devices[device].allocate(bytes, Contents::Unspecified);
            let grown = match allocate(bytes.saturating_add(spare)) {
                Err(_) if spare > 0 => allocate(bytes),
                grown => grown,
            };
            memory.insert(grown?).slice()
        }
    };
    Ok(slice.part(0, bytes))
}
