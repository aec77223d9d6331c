//! Runs the work on constants, once, and lets devices lay the results out as they like.
//!
//! Invariant: a constant is handed to its device right after the last step of `prepare` that touches
//! it, and let go at once unless runs read it. So weights are held once, and the peak stays low.

use std::cmp::Reverse;
use std::sync::Arc;

use tensmith_ir::Tensor;
use tensmith_ir::schedule::{Action, BufferId, Role, Step};

use super::RunError;
use super::queues::Queues;
use super::routine::Routine;
use crate::device::{Contents, DeviceSlice, Frame, Memory, Use};

impl Routine {
    /// Fills in [`Routine::constants`]. `known` has those inputs that are the same on every run.
    pub(super) fn prepare(&mut self, known: &[Option<Arc<Memory>>]) -> Result<(), RunError> {
        let schedule = self.schedule.clone();
        let count = schedule.buffers.len();
        let mut preparation = Preparation {
            queues: Queues::new(&self.devices)?,
            buffers: vec![DeviceSlice::default(); count],
            sizes: self.constant_sizes(),
            readers: vec![Readers::default(); count],
            routine: self,
        };
        for step in &schedule.steps {
            for buffer in schedule.reads(step) {
                let readers = &mut preparation.readers[buffer.0];
                *if step.action.is_computation() { &mut readers.device } else { &mut readers.executor } =
                    true;
            }
        }

        let mut untouched = Vec::new();
        let mut finished_by = vec![Vec::new(); schedule.prepare.len()];
        for (position, (buffer, life)) in
            schedule.buffers.iter().zip(schedule.lives(&schedule.prepare)).enumerate()
        {
            let id = BufferId(position);
            match &buffer.role {
                Role::Weight(constant) => {
                    preparation.hold(id, Some(Arc::new(borrow(constant.tensor().clone()))))
                }
                Role::Input(input) => preparation.hold(id, known.get(*input).cloned().flatten()),
                _ => {}
            }
            match life {
                Some((_, last)) => finished_by[last].push(id),
                None if preparation.routine.constants[position].is_some() => untouched.push(id),
                None => {}
            }
        }
        // A weight is held twice while it is packed, so the largest go while little else is held.
        untouched.sort_by_key(|buffer| Reverse(preparation.buffers[buffer.0].bytes));
        untouched.into_iter().try_for_each(|buffer| preparation.finish(buffer))?;
        for (position, (step, finished)) in schedule.prepare.iter().zip(finished_by).enumerate() {
            preparation.run(position, step)?;
            finished.into_iter().try_for_each(|buffer| preparation.finish(buffer))?;
        }
        Ok(())
    }
}

fn borrow(tensor: Tensor) -> Memory {
    Memory::new(DeviceSlice::of_host(tensor.bytes()), tensor)
}

/// Who reads a buffer during runs.
#[derive(Clone, Copy, Default)]
struct Readers {
    device: bool,
    executor: bool,
}

struct Preparation<'a> {
    routine: &'a mut Routine,
    queues: Queues,
    buffers: Vec<DeviceSlice>,
    sizes: Vec<i64>,
    readers: Vec<Readers>,
}

impl Preparation<'_> {
    fn hold(&mut self, buffer: BufferId, memory: Option<Arc<Memory>>) {
        self.buffers[buffer.0] = memory.as_ref().map(|memory| memory.slice()).unwrap_or_default();
        self.routine.constants[buffer.0] = memory;
    }

    /// Moves a weight that is misaligned in its file to memory of its own.
    fn align(&mut self, buffer: BufferId) -> Result<(), RunError> {
        if let Role::Weight(constant) = &self.routine.schedule.buffers[buffer.0].role
            && !self.buffers[buffer.0].is_aligned_for(constant.tensor().dtype())
        {
            let copy = borrow(constant.tensor().as_ref().to_tensor()?);
            self.hold(buffer, Some(Arc::new(copy)));
        }
        Ok(())
    }

    fn run(&mut self, position: usize, step: &Step) -> Result<(), RunError> {
        for buffer in self.routine.schedule.touches(step) {
            if self.routine.constants[buffer.0].is_none() {
                let bytes = self.sizes[self.routine.sizes_bytes[buffer.0].0].max(0) as u64;
                let memory = self.routine.devices[self.routine.device_of(buffer)]
                    .allocate(bytes, Contents::Unspecified)?;
                self.hold(buffer, Some(Arc::new(memory)));
            } else if !matches!(step.action, Action::Kernel(_) | Action::Copy { .. }) {
                self.align(buffer)?;
            }
        }
        let frame = Frame { buffers: &self.buffers, sizes: &self.sizes };
        // SAFETY: every buffer of the step was just given memory, and `prepare` has no symbols.
        unsafe { self.queues.run(self.routine, step, position..position + 1, frame) }?;
        Ok(self.queues.finish()?)
    }

    fn finish(&mut self, buffer: BufferId) -> Result<(), RunError> {
        let (Readers { device, executor }, schedule) =
            (self.readers[buffer.0], self.routine.schedule.clone());
        let mut need = if executor { Use::Aligned } else { Use::None };
        if let Some(code) = self.routine.code[schedule.buffers[buffer.0].device.0].as_mut().filter(|_| device)
        {
            let frame = Frame { buffers: &self.buffers, sizes: &self.sizes };
            // SAFETY: the buffer is held, and the last step that writes it has finished.
            need = need.max(unsafe { code.adopt(&schedule, buffer, frame) }?);
        }
        match need {
            Use::None => self.hold(buffer, None),
            Use::Unaligned => {}
            Use::Aligned => self.align(buffer)?,
        }
        // Runs bring back only the pages that they touch, such as some rows of an embedding table.
        if let Role::Weight(constant) = &schedule.buffers[buffer.0].role {
            constant.tensor().release();
        }
        Ok(())
    }
}
