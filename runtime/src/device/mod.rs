//! The interface between the executor and anything that holds memory and runs steps.
//!
//! Invariant: the executor never reads through a [`DeviceSlice`] that is not the host's. It only
//! offsets one within its allocation, and hands it back to the device that gave it.

mod content;
#[cfg(feature = "cuda")]
pub mod cuda;
mod frame;
mod host;
mod soft;
mod weak_map;

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;

pub use content::ContentId;
pub(crate) use content::ContentIds;
pub use frame::{DeviceSlice, Frame, Memory, SizeId, Sizes};
pub use host::CpuDevice;
pub use soft::SoftDevice;
use tensmith_ir::{Op, Refusal, Type};
use tensmith_schedule::{BufferId, DeviceId, Schedule, Target};

use crate::pool::{Pool, Room};

/// Bytes of this value read as NaN in every float type, and as -1 or the greatest value in integers.
pub(crate) const POISON: u8 = 0xff;

/// Something that runs steps in memory of its own.
pub trait Device: Debug + Send + Sync {
    /// What the compiler needs to know of it.
    fn target(&self) -> &Target;

    /// Whether it can run `op` on these types, and if not, why.
    fn supports(&self, op: &Op, operands: &[&Type], result: &Type) -> Result<(), Refusal> {
        self.target().supports(op, operands, result)
    }

    /// All the memory that it has.
    fn capacity_bytes(&self) -> u64;

    /// The part of it that could be allocated now.
    fn free_bytes(&self) -> u64 {
        self.capacity_bytes()
    }

    /// The host's threads that it works on, if it is the host.
    fn thread_pool(&self) -> Option<&Pool> {
        None
    }

    /// Takes now any pages of `slice` that the system would hand out only when they are first written.
    ///
    /// # Safety
    /// It is live memory from [`Device::allocate`], which nothing else is using.
    unsafe fn make_resident(&self, _slice: DeviceSlice) {}

    /// Gets ready, while the caller plans, to pack about so many bytes of weights.
    fn make_room(&self, _weight_bytes: u64) -> Option<Room> {
        None
    }

    /// Memory that is aligned to [`tensmith_schedule::ALIGNMENT_BYTES`], and freed on drop.
    fn allocate(&self, bytes: u64, contents: Contents) -> Result<Memory, DeviceError>;

    /// Compiles the computations that `schedule` gives to the device `id`, and enters in `sizes`
    /// each dim whose value a launch will need.
    fn compile(
        &self,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<Box<dyn Code>, DeviceError>;

    /// A new line of work, for one thread at a time and one [`Code`].
    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError>;
}

/// What new memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Contents {
    Unspecified,
    Zeros,
}

/// One device's share of a schedule, ready to launch.
pub trait Code: Send + Sync {
    /// Offers the code a constant buffer, so that it can lay the contents out in a form of its own. The
    /// answer says how the steps of a run will still use the buffer itself.
    ///
    /// The first offer comes while the buffer is empty, for the code to find forms that exist already.
    /// If the answer to that is [`Use::Aligned`], a second comes once the buffer is filled.
    ///
    /// # Safety
    /// `frame` has the values of the constant sizes, and the buffer is either empty or filled.
    unsafe fn adopt(
        &mut self,
        _: &Schedule,
        _: BufferId,
        _: &ContentId,
        _: Frame<'_>,
    ) -> Result<Use, DeviceError> {
        Ok(Use::Aligned)
    }

    /// Whether its steps can read this input at any address.
    fn reads_unaligned(&self, _: &Schedule, _: BufferId) -> bool {
        false
    }

    /// Whether a series of steps runs faster in one launch, as a replayed graph does, than one by one.
    fn launches_series(&self) -> bool {
        false
    }

    /// Starts the computations at these positions of [`Schedule::all_steps`].
    ///
    /// # Safety
    /// `frame` has the sizes for dims that pass the schedule's checks, and memory of those sizes for
    /// the steps' buffers, which nothing else writes until `queue` has finished.
    unsafe fn launch(
        &self,
        steps: Range<usize>,
        frame: Frame<'_>,
        queue: &mut dyn Queue,
    ) -> Result<(), DeviceError>;
}

/// How steps read a constant buffer, from the weakest need to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// Not at all.
    None,
    /// At any address.
    Unaligned,
    /// At a multiple of the size of its elements.
    Aligned,
}

/// Work that a device does in the order in which it was given.
pub trait Queue: Any + Send {
    /// Copies between slices of one size. When this returns, the device is done with the host's side.
    ///
    /// # Safety
    /// Both are live memory of the kinds that `direction` says, and they do not overlap.
    unsafe fn copy(
        &mut self,
        from: DeviceSlice,
        to: DeviceSlice,
        direction: Direction,
    ) -> Result<(), DeviceError>;

    /// Puts later work on a stream of the caller's, or on the queue's own again. A device that does its
    /// work as it is given has no use for one.
    ///
    /// # Safety
    /// The stream is this device's, and lives until the next call.
    unsafe fn follow(&mut self, _stream: Option<usize>) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Waits for all work, and reports the first fault in it. Work on a stream of the caller's is left
    /// to go on from where it can have no more faults, or if it cannot be waited for.
    fn finish(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Memory that the queue keeps for its next launch.
    fn held_bytes(&self) -> u64 {
        0
    }
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    WithinDevice,
}

/// The queue that [`Device::queue`] made, as its own type.
fn own_queue<Q: Queue>(queue: &mut dyn Queue) -> &mut Q {
    (queue as &mut dyn Any).downcast_mut().expect("code is launched on a queue of its own device")
}

/// Why a device could not do something.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DeviceError {
    #[error(
        "{device} is out of memory: {needed} bytes are needed, and {free} are free\nhelp: use smaller inputs, or drop other programs"
    )]
    OutOfMemory { device: String, needed: u64, free: u64 },
    /// `step` is a position in [`Schedule::all_steps`], and `instr` one in the body of its kernel.
    #[error("check {instr} of step {step} failed")]
    FailedCheck { step: usize, instr: usize, index: i64, size: i64 },
    #[error("{device}: out of bounds: {access}")]
    OutOfBounds { device: String, access: String },
    #[error("{device} is not available: {reason}\nhelp: choose another device")]
    Unavailable { device: String, reason: String },
    #[error("{device}: {cause}")]
    Failed { device: String, cause: String },
}

impl DeviceError {
    fn failed(target: &Target, cause: impl ToString) -> DeviceError {
        DeviceError::Failed { device: target.name.clone(), cause: cause.to_string() }
    }
}
