//! A stream of work on a GPU: its own, or for one run the caller's.
//!
//! Invariant: work is done in the order in which it was given, even if the stream changes in between.

use std::ptr::with_exposed_provenance_mut;

use super::blas::PreparedCalls;
use super::driver::{Gpu, Owned, Raw};
use super::graphs::Graphs;
use super::libraries::cuda as sys;
use crate::device::{Contents, DeviceError, DeviceSlice, Direction, Memory, Queue};

/// The `Fault` of the generated code: whether it is set, the step, the check, the index and the size.
type Fault = [i64; 5];

/// To copy this much once more on the host takes less time than to wait for the GPU.
const STAGED_BYTES: usize = 64 << 10;

const NEEDS_THE_HOST: &str = "the program needs the host on its way, which a CUDA graph cannot capture\nhelp: run it outside the capture";

pub(super) struct CudaQueue {
    pub launcher: Launcher,
    graphs: Graphs,
    own_stream: Owned<sys::CUstream>,
    /// Whether the caller is recording its stream as a graph, so that nothing can be waited for.
    pub is_captured: bool,
    may_have_faulted: bool,
    /// Whether `checked` comes after every launch that may have.
    are_checks_marked: bool,
    checked: Owned<sys::CUevent>,
    /// The stream on which a run was left going, and the event at its end.
    unfinished: Option<Raw<sys::CUstream>>,
    finished: Owned<sys::CUevent>,
}

/// What a launch needs of its queue.
pub(super) struct Launcher {
    pub gpu: &'static Gpu,
    pub stream: Raw<sys::CUstream>,
    pub prepared: PreparedCalls,
    fault: Option<Memory>,
    /// A copy of the frame's sizes, for the functions that load theirs.
    sizes: Option<Memory>,
}

impl Launcher {
    pub fn fault_address(&self) -> u64 {
        self.fault.as_ref().expect("`begin` was told of the check").slice().address
    }

    /// Where [`CudaQueue::upload_sizes`] has put them.
    pub fn sizes_address(&self) -> u64 {
        self.sizes.as_ref().map_or(0, |memory| memory.slice().address)
    }
}

impl CudaQueue {
    pub fn new(gpu: &'static Gpu) -> Result<CudaQueue, DeviceError> {
        let (apart, untimed) = (sys::CU_STREAM_NON_BLOCKING, sys::CU_EVENT_DISABLE_TIMING);
        // SAFETY: `own` gives each call a place for its handle.
        let own_stream = unsafe {
            gpu.own("making a stream", |stream| sys::cuStreamCreate(stream, apart), sys::cuStreamDestroy_v2)
        }?;
        // SAFETY: as above.
        let event = || unsafe {
            gpu.own("making an event", |event| sys::cuEventCreate(event, untimed), sys::cuEventDestroy_v2)
        };
        Ok(CudaQueue {
            launcher: Launcher {
                gpu,
                stream: Raw(own_stream.get()),
                prepared: PreparedCalls::default(),
                fault: None,
                sizes: None,
            },
            graphs: Graphs::default(),
            own_stream,
            is_captured: false,
            may_have_faulted: false,
            are_checks_marked: false,
            checked: event()?,
            unfinished: None,
            finished: event()?,
        })
    }

    /// Gets ready for more work. The context is entered.
    pub fn begin(&mut self, has_checks: bool) -> Result<(), DeviceError> {
        let Launcher { gpu, stream, fault, .. } = &mut self.launcher;
        if has_checks && fault.is_none() {
            *fault = Some(gpu.allocate(size_of::<Fault>() as u64, Contents::Zeros)?);
        }
        self.may_have_faulted |= has_checks;
        self.are_checks_marked &= !has_checks;
        if !self.is_captured && self.unfinished.take().is_some_and(|other| other != *stream) {
            // SAFETY: both handles are live.
            gpu.check("ordering streams", unsafe {
                sys::cuStreamWaitEvent(stream.0, self.finished.get(), 0)
            })?;
        }
        Ok(())
    }

    /// Copies a frame's sizes to the GPU, after the work so far. The context is entered.
    pub fn upload_sizes(&mut self, values: &[i64]) -> Result<(), DeviceError> {
        let (Launcher { gpu, stream, sizes, .. }, bytes) = (&mut self.launcher, size_of_val(values));
        if self.is_captured {
            return Err(gpu.failed(NEEDS_THE_HOST));
        }
        if sizes.as_ref().is_none_or(|memory| memory.slice().bytes < bytes as u64) {
            *sizes = Some(gpu.allocate(bytes as u64, Contents::Unspecified)?);
        }
        let (gpu, stream) = (*gpu, stream.0);
        // SAFETY: both sides have `bytes`. A frame's sizes are in pageable memory, which the driver has
        // read by the time it returns.
        gpu.check("copying sizes", unsafe {
            sys::cuMemcpyHtoDAsync_v2(self.launcher.sizes_address(), values.as_ptr().cast(), bytes, stream)
        })
    }

    /// Does what `launch` does, from a graph if it was done before with the same `arguments`.
    pub fn replay(
        &mut self,
        arguments: impl Iterator<Item = u64>,
        launch: &dyn Fn(&mut Launcher) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        if self.is_captured {
            return launch(&mut self.launcher);
        }
        self.graphs.replay(arguments, &mut self.launcher, self.own_stream.get(), launch)
    }

    fn wait(&self) -> Result<(), DeviceError> {
        // SAFETY: the stream is this queue's, or one that the caller vouched for.
        self.launcher.gpu.check("running", unsafe { sys::cuStreamSynchronize(self.launcher.stream.0) })
    }

    /// Notes that no later launch of the series has a check. The context is entered.
    pub fn mark_end_of_checks(&mut self) -> Result<(), DeviceError> {
        let Launcher { gpu, stream, .. } = self.launcher;
        self.are_checks_marked = !self.is_captured && stream.0 != self.own_stream.get();
        if !self.are_checks_marked {
            return Ok(());
        }
        // SAFETY: both handles are live.
        gpu.check("ordering streams", unsafe { sys::cuEventRecord(self.checked.get(), stream.0) })
    }

    /// Waits for the checks, and for all other work too if one has failed.
    fn take_fault(&mut self) -> Result<(), DeviceError> {
        let (gpu, address, mut fault) = (self.launcher.gpu, self.launcher.fault_address(), Fault::default());
        let reader = if self.are_checks_marked { self.own_stream.get() } else { self.launcher.stream.0 };
        // SAFETY: the handles are live, and both sides of the copy are a `Fault` until it has been waited for.
        unsafe {
            if self.are_checks_marked {
                gpu.check("ordering streams", sys::cuStreamWaitEvent(reader, self.checked.get(), 0))?;
            }
            let to = fault.as_mut_ptr().cast();
            gpu.check("copying", sys::cuMemcpyDtoHAsync_v2(to, address, size_of::<Fault>(), reader))?;
            gpu.check("running", sys::cuStreamSynchronize(reader))?;
        }
        let [is_set, step, instr, index, size] = fault;
        if is_set == 0 {
            return Ok(());
        }
        // SAFETY: that is the fault's memory.
        gpu.check("clearing a fault", unsafe {
            sys::cuMemsetD8Async(address, 0, size_of::<Fault>(), self.launcher.stream.0)
        })?;
        self.wait()?;
        Err(DeviceError::FailedCheck { step: step as usize, instr: instr as usize, index, size })
    }
}

impl Queue for CudaQueue {
    unsafe fn copy(
        &mut self,
        from: DeviceSlice,
        to: DeviceSlice,
        direction: Direction,
    ) -> Result<(), DeviceError> {
        let (gpu, stream, bytes) = (self.launcher.gpu, self.launcher.stream.0, from.bytes as usize);
        let _entered = gpu.enter()?;
        if self.is_captured && direction != Direction::WithinDevice {
            return Err(gpu.failed(NEEDS_THE_HOST));
        }
        self.begin(false)?;
        if direction == Direction::HostToDevice && (1..=STAGED_BYTES).contains(&bytes) {
            // SAFETY: the caller vouches for both sides. The copy is in pageable memory, which the driver has
            // read by the time it returns.
            return gpu.check("copying", unsafe {
                let copy = std::slice::from_raw_parts(from.host_pointer().cast_const(), bytes).to_vec();
                sys::cuMemcpyHtoDAsync_v2(to.address, copy.as_ptr().cast(), bytes, stream)
            });
        }
        // SAFETY: the caller vouches for both sides, and the host's is not let go before the wait.
        let started = unsafe {
            match direction {
                Direction::HostToDevice => {
                    sys::cuMemcpyHtoDAsync_v2(to.address, from.host_pointer().cast(), bytes, stream)
                }
                Direction::DeviceToHost => {
                    sys::cuMemcpyDtoHAsync_v2(to.host_pointer().cast(), from.address, bytes, stream)
                }
                Direction::WithinDevice => sys::cuMemcpyDtoDAsync_v2(to.address, from.address, bytes, stream),
            }
        };
        gpu.check("copying", started)?;
        if direction == Direction::WithinDevice { Ok(()) } else { self.wait() }
    }

    unsafe fn follow(&mut self, stream: Option<usize>) -> Result<(), DeviceError> {
        let (gpu, mut status) = (self.launcher.gpu, sys::CU_STREAM_CAPTURE_STATUS_NONE);
        let stream = stream.map(with_exposed_provenance_mut);
        if let Some(stream) = stream {
            let _entered = gpu.enter()?;
            // SAFETY: the caller vouches for the stream.
            gpu.check("looking at the caller's stream", unsafe {
                sys::cuStreamIsCapturing(stream, &mut status)
            })?;
        }
        self.is_captured = status != sys::CU_STREAM_CAPTURE_STATUS_NONE;
        self.launcher.stream = Raw(stream.unwrap_or(self.own_stream.get()));
        Ok(())
    }

    fn finish(&mut self) -> Result<(), DeviceError> {
        if self.is_captured {
            return Ok(());
        }
        let (gpu, stream) = (self.launcher.gpu, self.launcher.stream);
        let _entered = gpu.enter()?;
        self.begin(false)?;
        if std::mem::take(&mut self.may_have_faulted) {
            self.take_fault()?;
        }
        if stream.0 == self.own_stream.get() {
            self.wait()
        } else {
            self.unfinished = Some(stream);
            // SAFETY: both handles are live.
            gpu.check("ordering streams", unsafe { sys::cuEventRecord(self.finished.get(), stream.0) })
        }
    }

    fn held_bytes(&self) -> u64 {
        self.launcher.prepared.held_bytes()
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        if let (Some(_), Ok(_entered)) = (self.unfinished, self.launcher.gpu.enter()) {
            // SAFETY: the event is live.
            unsafe { sys::cuEventSynchronize(self.finished.get()) };
        }
    }
}
