//! A GPU in software, for conformance: the host's kernels and library, on memory of its own.
//!
//! Invariant: all of a program's buffers on the device are in its arena, as they are, so the
//! arena's high-water mark is what the memory plan says. Nothing is packed on the side.

mod arena;
mod bounds;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arena::Arena;
use tensmith_schedule::{BufferId, DeviceId, Schedule, Target};

use super::frame::Strided;
use super::host::{HostCode, HostQueue};
use super::{
    Code, Contents, CpuDevice, Device, DeviceError, DeviceSlice, Direction, Frame, Memory, Queue, Sizes,
    own_queue,
};

/// A device that behaves like a GPU and needs none. Clones share their memory.
#[derive(Clone)]
pub struct SoftDevice {
    target: Target,
    host: CpuDevice,
    arena: Arc<Arena>,
}

impl SoftDevice {
    /// A size that holds the models that the host can run. Only what is allocated costs anything.
    pub const DEFAULT_CAPACITY_BYTES: u64 = 16 << 30;

    /// A device that answers to `target`, such as [`tensmith_codegen::backends::soft`], and runs on the threads of `host`.
    pub fn new(target: Target, capacity_bytes: u64, host: &CpuDevice) -> SoftDevice {
        SoftDevice {
            arena: Arc::new(Arena::new(target.name.clone(), capacity_bytes)),
            target,
            host: host.clone(),
        }
    }

    /// The bytes that are allocated now.
    pub fn used_bytes(&self) -> u64 {
        self.arena.ledger().used_bytes
    }

    /// The most bytes that have been allocated at once.
    pub fn high_water_bytes(&self) -> u64 {
        self.arena.ledger().high_water_bytes
    }

    /// Lowers the high-water mark to what is allocated now.
    pub fn reset_high_water(&self) {
        let mut ledger = self.arena.ledger();
        ledger.high_water_bytes = ledger.used_bytes;
    }
}

impl fmt::Debug for SoftDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "SoftDevice({}, {} of {} bytes)",
            self.target.name,
            self.used_bytes(),
            self.capacity_bytes()
        )
    }
}

impl Device for SoftDevice {
    fn target(&self) -> &Target {
        &self.target
    }

    fn capacity_bytes(&self) -> u64 {
        self.arena.capacity_bytes
    }

    fn free_bytes(&self) -> u64 {
        self.capacity_bytes() - self.used_bytes()
    }

    fn allocate(&self, bytes: u64, contents: Contents) -> Result<Memory, DeviceError> {
        self.arena.allocate(bytes, contents)
    }

    fn compile(
        &self,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<Box<dyn Code>, DeviceError> {
        let mut steps = Vec::new();
        for step in schedule.all_steps() {
            let is_own = step.device == id;
            steps.push(if is_own {
                (schedule.touches(step), bounds::accesses(schedule, step, sizes))
            } else {
                Default::default()
            });
        }
        Ok(Box::new(SoftCode { host: HostCode::compile(&self.host, schedule, id, sizes)?, steps }))
    }

    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError> {
        Ok(Box::new(SoftQueue {
            arena: self.arena.clone(),
            host: HostQueue::default(),
            translated: Vec::new(),
        }))
    }
}

struct SoftCode {
    host: HostCode,
    /// Each step's buffers, and its accesses to them.
    steps: Vec<(Vec<BufferId>, Vec<Strided>)>,
}

impl Code for SoftCode {
    unsafe fn launch(
        &self,
        steps: Range<usize>,
        frame: Frame<'_>,
        queue: &mut dyn Queue,
    ) -> Result<(), DeviceError> {
        let SoftQueue { arena, host, translated } = own_queue(queue);
        translated.resize(frame.buffers.len(), DeviceSlice::default());
        for step in steps {
            let (buffers, accesses) = &self.steps[step];
            for buffer in buffers {
                translated[buffer.0] = arena.translate(frame.buffers[buffer.0])?;
            }
            if let Some((buffer, byte)) = accesses.iter().find_map(|access| bounds::overrun(access, frame)) {
                let bytes = frame.buffers[buffer.0].bytes;
                return Err(arena.out_of_bounds(format!(
                    "step {step} reaches byte {byte} of {buffer}, which has {bytes}"
                )));
            }
            // SAFETY: these are the caller's buffers, at their host addresses.
            unsafe { self.host.run(step, Frame { buffers: translated, ..frame }, host) }?;
        }
        Ok(())
    }
}

struct SoftQueue {
    arena: Arc<Arena>,
    host: HostQueue,
    translated: Vec<DeviceSlice>,
}

impl Queue for SoftQueue {
    unsafe fn copy(
        &mut self,
        from: DeviceSlice,
        to: DeviceSlice,
        direction: Direction,
    ) -> Result<(), DeviceError> {
        if from.bytes != to.bytes {
            return Err(self
                .arena
                .out_of_bounds(format!("{} bytes are copied to a place for {}", from.bytes, to.bytes)));
        }
        let from = if direction == Direction::HostToDevice { from } else { self.arena.translate(from)? };
        let to = if direction == Direction::DeviceToHost { to } else { self.arena.translate(to)? };
        // SAFETY: the device's sides were just found in the arena, and the caller vouches for the host's.
        unsafe { self.host.copy(from, to, direction) }
    }
}
