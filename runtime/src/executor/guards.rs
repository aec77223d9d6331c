//! Catches stray writes in the workspace of any device, when the memory plan has guards.
//!
//! Invariant: an arena is poisoned whenever it is placed, so after a run every byte of it that belongs
//! to no buffer must still be poison.

use super::RunError;
use super::machine::RoutineState;
use super::queues::HOST;
use super::routine::Routine;
use crate::device::{DeviceError, DeviceSlice, POISON};

impl RoutineState {
    /// Fills the arena at `position`, which has just been placed.
    #[cold]
    pub(super) fn poison(&mut self, routine: &Routine, position: usize) -> Result<(), RunError> {
        let (device, arena) = (routine.plan.arenas[position].device.0, self.arena(position));
        let poison = vec![POISON; arena.bytes as usize];
        // SAFETY: both are live and of one size, and no step is running.
        Ok(unsafe { self.queues.copy((HOST, DeviceSlice::of_host(&poison)), (device, arena)) }?)
    }

    /// Fails if the run that has just ended wrote between the buffers of an arena.
    #[cold]
    pub(super) fn check_guards(&mut self, routine: &Routine) -> Result<(), RunError> {
        for (position, planned) in routine.plan.arenas.iter().enumerate() {
            let arena = self.arena(position);
            let mut bytes = vec![0; arena.bytes as usize];
            // SAFETY: both are live and of one size, and every device has finished.
            unsafe {
                self.queues.copy((planned.device.0, arena), (HOST, DeviceSlice::of_host_mut(&mut bytes)))
            }?;
            let tenants = || planned.slots.iter().flat_map(|slot| &slot.buffers);
            let offset = |slice: DeviceSlice| (slice.address - arena.address) as usize;
            for slice in tenants().map(|buffer| self.buffers[buffer.0]) {
                bytes[offset(slice)..][..slice.bytes as usize].fill(POISON);
            }
            let Some(stray) = bytes.iter().position(|&byte| byte != POISON) else { continue };
            let distance = |slice: DeviceSlice| {
                stray.abs_diff(offset(slice)).min(stray.abs_diff(offset(slice) + slice.bytes as usize))
            };
            let Some(buffer) = tenants().min_by_key(|buffer| distance(self.buffers[buffer.0])) else {
                continue;
            };
            let slice = self.buffers[buffer.0];
            let byte = stray as i64 - offset(slice) as i64;
            return Err(RunError::Device(DeviceError::OutOfBounds {
                device: routine.schedule.targets[planned.device.0].name.clone(),
                access: format!("a step wrote byte {byte} of {buffer}, which has {}", slice.bytes),
            }));
        }
        Ok(())
    }
}
