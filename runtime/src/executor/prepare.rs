//! Runs the work on constants, once, and lets devices lay the results out as they like.
//!
//! Invariant: a constant is handed to its device right after the last step of `prepare` that touches
//! it, and let go at once unless runs read it. So weights are held once, and the peak stays low.
//! Afterwards nothing that a run reads is in a model's file.

use std::cmp::Reverse;
use std::sync::Arc;

use tensmith_ir::{Arrange, Tensor};
use tensmith_schedule::{Action, BufferId, Role, Schedule, Step};

use super::RunError;
use super::queues::{HOST, Queues};
use super::routine::{Known, Routine};
use super::staging::Staging;
use crate::device::{Contents, DeviceSlice, Frame, Memory, Use};

/// Less than this is copied out of a file too quickly to be worth a thread.
const COPIED_ASIDE_FROM_BYTES: usize = 4 << 20;

impl Routine {
    /// Fills in [`Routine::constants`]. `known` has those inputs that are the same on every run.
    pub(super) fn prepare(&mut self, known: &[Option<Known>]) -> Result<(), RunError> {
        let schedule = self.schedule.clone();
        let mut preparation = Preparation::new(self, &schedule)?;
        preparation.find_needs()?;
        preparation.hold_given(known);
        let tables = preparation.large_weights_that_runs_read();
        std::thread::scope(|scope| {
            if !tables.is_empty() {
                // This only gets ahead of `keep_weights`, which meets any failure again and reports it.
                let keep = || tables.iter().try_for_each(|table| table.keep());
                let _ = std::thread::Builder::new().spawn_scoped(scope, keep);
            }
            preparation.run_steps()
        })?;
        preparation.keep_weights()
    }
}

fn borrow(tensor: Tensor) -> Arc<Memory> {
    Arc::new(Memory::new(DeviceSlice::of_host(tensor.bytes()), tensor))
}

/// Who reads a buffer during runs.
#[derive(Clone, Copy, Default)]
struct Readers {
    device: bool,
    kernel: bool,
    executor: bool,
}

/// The lists are by buffer.
struct Preparation<'a> {
    routine: &'a mut Routine,
    schedule: &'a Schedule,
    queues: Queues,
    sizes: Vec<i64>,
    buffers: Vec<DeviceSlice>,
    readers: Vec<Readers>,
    /// How a buffer's device will read it, as far as that is known yet.
    device_needs: Vec<Use>,
    /// The passing copies of weights that are in a file.
    staged: Vec<Option<Memory>>,
    staging: Staging,
}

impl<'a> Preparation<'a> {
    fn new(routine: &'a mut Routine, schedule: &'a Schedule) -> Result<Preparation<'a>, RunError> {
        let count = schedule.buffers.len();
        let mut readers = vec![Readers::default(); count];
        for step in &schedule.steps {
            for buffer in schedule.reads(step) {
                let readers = &mut readers[buffer.0];
                readers.device |= step.action.is_computation();
                readers.kernel |= matches!(step.action, Action::Kernel(_));
                readers.executor |= !step.action.is_computation();
            }
        }
        Ok(Preparation {
            queues: Queues::new(&routine.devices)?,
            sizes: routine.constant_sizes(),
            buffers: vec![DeviceSlice::default(); count],
            device_needs: vec![Use::None; count],
            staged: (0..count).map(|_| None).collect(),
            staging: Staging::default(),
            readers,
            routine,
            schedule,
        })
    }

    fn all_buffers(&self) -> impl Iterator<Item = BufferId> + use<> {
        (0..self.buffers.len()).map(BufferId)
    }

    fn weight(&self, buffer: BufferId) -> Option<&'a Tensor> {
        match &self.schedule.buffers[buffer.0].role {
            Role::Weight(constant) => Some(constant.tensor()),
            _ => None,
        }
    }

    /// How runs read the buffer itself.
    fn need(&self, buffer: BufferId) -> Use {
        if self.readers[buffer.0].executor { Use::Aligned } else { self.device_needs[buffer.0] }
    }

    /// Offers the constants before any is filled, so that those which another program has packed need not be.
    fn find_needs(&mut self) -> Result<(), RunError> {
        self.all_buffers().try_for_each(|buffer| self.offer(buffer))
    }

    fn offer(&mut self, buffer: BufferId) -> Result<(), RunError> {
        let code = self.routine.code[self.schedule.buffers[buffer.0].device.0].as_mut();
        if let (Some(code), Some(content)) = (code, self.routine.contents.get(buffer))
            && self.readers[buffer.0].device
        {
            let frame = Frame { buffers: &self.buffers, sizes: &self.sizes };
            // SAFETY: the buffer is empty, or it is held and the last step that writes it has finished.
            self.device_needs[buffer.0] = unsafe { code.adopt(self.schedule, buffer, content, frame) }?;
        }
        Ok(())
    }

    /// Holds the constants that are in memory already.
    fn hold_given(&mut self, known: &[Option<Known>]) {
        for buffer in self.all_buffers() {
            let memory = match &self.schedule.buffers[buffer.0].role {
                Role::Weight(constant) if !constant.tensor().is_in_file() => {
                    Some(borrow(constant.tensor().clone()))
                }
                Role::Input(input) => {
                    known.get(*input).and_then(|known| Some(known.as_ref()?.memory.clone()))
                }
                _ => None,
            };
            self.hold(buffer, memory);
        }
    }

    /// Those that are still in a file, such as a table of embeddings.
    fn large_weights_that_runs_read(&self) -> Vec<&'a Tensor> {
        let is_read = |buffer: &BufferId| self.readers[buffer.0].kernel || self.readers[buffer.0].executor;
        let weights = self.all_buffers().filter(is_read).filter_map(|buffer| self.weight(buffer));
        weights
            .filter(|weight| weight.size_bytes() >= COPIED_ASIDE_FROM_BYTES && weight.is_in_file())
            .collect()
    }

    /// The steps of `prepare` that lead to something which is still needed, with their positions.
    fn needed_steps(&self) -> Vec<(usize, &'a Step)> {
        let mut is_needed: Vec<bool> =
            self.all_buffers().map(|buffer| self.need(buffer) != Use::None).collect();
        let mut steps = Vec::new();
        for (position, step) in self.schedule.prepare.iter().enumerate().rev() {
            if self.schedule.writes(step).iter().any(|buffer| is_needed[buffer.0]) {
                self.schedule.reads(step).iter().for_each(|buffer| is_needed[buffer.0] = true);
                steps.push((position, step));
            }
        }
        steps.reverse();
        steps
    }

    fn run_steps(&mut self) -> Result<(), RunError> {
        let steps = self.needed_steps();
        let mut last_step = vec![None; self.buffers.len()];
        for &(position, step) in &steps {
            self.schedule.touches(step).iter().for_each(|buffer| last_step[buffer.0] = Some(position));
        }

        let is_given = |buffer: BufferId| self.weight(buffer).is_some() || self.is_held(buffer);
        let mut untouched: Vec<BufferId> =
            self.all_buffers().filter(|&buffer| last_step[buffer.0].is_none() && is_given(buffer)).collect();
        // A weight is held twice while it is packed, so the largest go while little else is held.
        untouched.arrange_by_key(|&buffer| Reverse(self.size_bytes(buffer)));
        untouched.into_iter().try_for_each(|buffer| self.finish(buffer))?;

        for (position, step) in steps {
            self.run(position, step)?;
            let touched = self.schedule.touches(step).into_iter();
            let mut finished = touched.filter(|buffer| last_step[buffer.0] == Some(position));
            finished.try_for_each(|buffer| self.finish(buffer))?;
        }
        self.staging = Staging::default();
        Ok(())
    }

    fn size_bytes(&self, buffer: BufferId) -> u64 {
        self.sizes[self.routine.sizes_bytes[buffer.0].0].max(0) as u64
    }

    fn is_held(&self, buffer: BufferId) -> bool {
        self.routine.constants[buffer.0].is_some() || self.staged[buffer.0].is_some()
    }

    fn hold(&mut self, buffer: BufferId, memory: Option<Arc<Memory>>) {
        self.buffers[buffer.0] = memory.as_ref().map(|memory| memory.slice()).unwrap_or_default();
        self.routine.constants[buffer.0] = memory;
    }

    /// Gives the buffer memory, if it has none, with its contents if it is a weight.
    fn provide(&mut self, buffer: BufferId) -> Result<(), RunError> {
        if self.is_held(buffer) {
            return Ok(());
        }
        if let Some(weight) = self.weight(buffer) {
            let memory = self.staging.load(weight, &*self.routine.devices[HOST])?;
            self.buffers[buffer.0] = memory.slice().part(0, weight.size_bytes() as u64);
            self.staged[buffer.0] = Some(memory);
        } else {
            let device = &self.routine.devices[self.routine.device_of(buffer)];
            let memory = device.allocate(self.size_bytes(buffer), Contents::Unspecified)?;
            self.hold(buffer, Some(Arc::new(memory)));
        }
        Ok(())
    }

    /// Moves a weight that is misaligned in its owner's bytes to memory of its own.
    fn align(&mut self, buffer: BufferId) -> Result<(), RunError> {
        if let Some(weight) = self.weight(buffer)
            && !self.buffers[buffer.0].is_aligned_for(weight.dtype())
        {
            self.hold(buffer, Some(borrow(weight.as_ref().to_tensor()?)));
            weight.release();
        }
        Ok(())
    }

    fn run(&mut self, position: usize, step: &Step) -> Result<(), RunError> {
        for buffer in self.schedule.touches(step) {
            self.provide(buffer)?;
            if !matches!(step.action, Action::Kernel(_) | Action::Copy { .. }) {
                self.align(buffer)?;
            }
        }
        let frame = Frame { buffers: &self.buffers, sizes: &self.sizes };
        // SAFETY: every buffer of the step was just given memory, and `prepare` has no symbols.
        unsafe { self.queues.run(self.routine, step, position..position + 1, frame) }?;
        Ok(self.queues.finish()?)
    }

    /// Hands over a buffer that no later step of `prepare` touches.
    fn finish(&mut self, buffer: BufferId) -> Result<(), RunError> {
        if self.device_needs[buffer.0] == Use::Aligned {
            self.provide(buffer)?;
            self.offer(buffer)?;
        }
        if let Some(memory) = self.staged[buffer.0].take() {
            self.staging.give_back(memory);
            self.hold(buffer, None);
        }
        self.settle(buffer)
    }

    /// Holds the buffer as runs need it.
    fn settle(&mut self, buffer: BufferId) -> Result<(), RunError> {
        match self.need(buffer) {
            Use::None => self.hold(buffer, None),
            Use::Unaligned => {}
            Use::Aligned => self.align(buffer)?,
        }
        // Runs bring back only the pages that they touch, such as some rows of an embedding table.
        self.weight(buffer).inspect(|weight| weight.release());
        Ok(())
    }

    /// Takes the weights that runs read out of their files.
    fn keep_weights(&mut self) -> Result<(), RunError> {
        for buffer in self.all_buffers() {
            if let Some(weight) = self.weight(buffer)
                && self.need(buffer) != Use::None
                && !self.is_held(buffer)
            {
                weight.keep()?;
                self.hold(buffer, Some(borrow(weight.clone())));
                self.settle(buffer)?;
            }
        }
        Ok(())
    }
}
