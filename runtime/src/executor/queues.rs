//! One queue on each device, and copies between any two of them.

use std::ops::Range;
use std::sync::Arc;

use tensmith_schedule::{Action, Step};

use super::routine::Routine;
use crate::device::{Device, DeviceError, DeviceSlice, Direction, Frame, Queue};

pub(super) const HOST: usize = 0;
/// A copy between two devices passes through the host in pieces of this size.
const RELAY_BYTES: u64 = 1 << 20;

pub(super) struct Queues {
    queues: Vec<Box<dyn Queue>>,
    relay: Vec<u8>,
}

impl Queues {
    pub fn new(devices: &[Arc<dyn Device>]) -> Result<Queues, DeviceError> {
        Ok(Queues {
            queues: devices.iter().map(|device| device.queue()).collect::<Result<_, _>>()?,
            relay: Vec::new(),
        })
    }

    /// Starts a copy, or the computations at `positions`, of which `step` is the first.
    ///
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    #[inline]
    pub unsafe fn run(
        &mut self,
        routine: &Routine,
        step: &Step,
        positions: Range<usize>,
        frame: Frame<'_>,
    ) -> Result<(), DeviceError> {
        if let Action::Copy { from, to } = step.action {
            let [from, to] = [from, to].map(|buffer| (routine.device_of(buffer), frame.buffers[buffer.0]));
            // SAFETY: the caller vouches for both buffers, and both are live, so they do not overlap.
            return unsafe { self.copy(from, to) };
        }
        let code = routine.code[step.device.0].as_ref().expect("a device that computes has code");
        // SAFETY: this is the caller's promise.
        unsafe { code.launch(positions, frame, &mut *self.queues[step.device.0]) }
    }

    /// Copies between slices of one size, each given with its device.
    ///
    /// # Safety
    /// Both are live, and they do not overlap.
    pub unsafe fn copy(
        &mut self,
        (source, from): (usize, DeviceSlice),
        (target, to): (usize, DeviceSlice),
    ) -> Result<(), DeviceError> {
        let (device, direction) = match (source, target) {
            _ if from.bytes == 0 => return Ok(()),
            _ if source == target => (source, Direction::WithinDevice),
            (HOST, _) => (target, Direction::HostToDevice),
            (_, HOST) => (source, Direction::DeviceToHost),
            _ => {
                self.relay.resize(RELAY_BYTES as usize, 0);
                for offset in (0..from.bytes).step_by(RELAY_BYTES as usize) {
                    let bytes = RELAY_BYTES.min(from.bytes - offset);
                    let relay = (HOST, DeviceSlice::of_host_mut(&mut self.relay[..bytes as usize]));
                    // SAFETY: these are parts of the caller's slices, and a copy is done with the relay when it returns.
                    unsafe {
                        self.copy((source, from.part(offset, bytes)), relay)?;
                        self.copy(relay, (target, to.part(offset, bytes)))?;
                    }
                }
                return Ok(());
            }
        };
        // SAFETY: the direction follows from the devices that the caller named.
        unsafe { self.queues[device].copy(from, to, direction) }
    }

    /// # Safety
    /// As for [`Queue::follow`].
    pub unsafe fn follow(&mut self, device: usize, stream: Option<usize>) -> Result<(), DeviceError> {
        // SAFETY: this is the caller's promise.
        unsafe { self.queues[device].follow(stream) }
    }

    /// Waits for every device, and gives the first fault. The host's work is never pending.
    #[inline]
    pub fn finish(&mut self) -> Result<(), DeviceError> {
        self.queues[1..].iter_mut().map(|queue| queue.finish()).fold(Ok(()), Result::and)
    }

    pub fn held_bytes(&self) -> u64 {
        self.queues.iter().map(|queue| queue.held_bytes()).sum::<u64>() + self.relay.len() as u64
    }
}
