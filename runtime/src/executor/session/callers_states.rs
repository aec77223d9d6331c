//! States that are the caller's own memory for one run, given among the places for outputs.

use tensmith_ir::TensorMut;

use super::{Names, Session};
use crate::device::DeviceSlice;
use crate::executor::RunError;
use crate::executor::queues::HOST;
use crate::executor::routine::Routine;

impl Session {
    /// Notes what each place is for. A state's is listed among the inputs, counting on from `input_count`.
    #[inline]
    pub(super) fn assign_places(
        &mut self,
        names: &Names,
        places: &[(&str, TensorMut<'_>)],
        input_count: usize,
    ) -> Result<(), RunError> {
        if names.states.entries.is_empty() {
            return names.outputs.assign(places.iter().map(|(name, _)| *name), &mut self.given_places);
        }
        self.given_places.fill(None);
        for (index, &(name, _)) in places.iter().enumerate() {
            let earlier = match names.callers_state(name) {
                Some(position) => self.given_inputs[position].replace(input_count + index),
                None => self.given_places[names.outputs.find(name, index)?].replace(index),
            };
            if earlier.is_some() {
                return Err(RunError::Repeated { kind: "output", name: name.into() });
            }
        }
        Ok(())
    }

    pub(super) fn enter_callers_states(
        &mut self,
        routine: &Routine,
        names: &Names,
        places: &mut [(&str, TensorMut<'_>)],
        input_count: usize,
    ) -> Result<(), RunError> {
        for (name, position) in &names.states.entries {
            let Some(index) = self.given_inputs[*position] else { continue };
            let (input, buffer) = &routine.schedule.inputs[*position];
            let slice = DeviceSlice::of_host_mut(places[index - input_count].1.bytes_mut());
            let device = routine.device_of(*buffer);
            if device != HOST || !slice.is_aligned_for(input.ty.dtype) {
                return Err(RunError::Mismatch {
                    kind: "state",
                    name: name.clone(),
                    expected: format!("aligned memory of {}", routine.schedule.targets[device].name),
                    given: "other memory".into(),
                    help: "give it no place, and let an instance hold it".into(),
                });
            }
            self.machine.buffers[buffer.0] = slice;
        }
        Ok(())
    }
}
