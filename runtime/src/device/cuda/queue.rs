//! A stream of work on a GPU: its own, or for one run the caller's.
//!
//! Invariant: work is done in the order in which it was given, even if the stream changes in between.

use std::ptr::with_exposed_provenance_mut;

use cudarc::driver::sys;

use super::blas::PreparedCalls;
use super::driver::{Gpu, Owned, Raw};
use super::graphs::Graphs;
use crate::device::{Contents, DeviceError, DeviceSlice, Direction, Memory, Queue};

/// The `Fault` of the generated code: whether it is set, the step, the check, the index and the size.
type Fault = [i64; 5];

pub(super) struct CudaQueue {
    pub launcher: Launcher,
    graphs: Graphs,
    own_stream: Owned<sys::CUstream>,
    /// Whether the caller is recording its stream as a graph, so that nothing can be waited for.
    is_captured: bool,
    may_have_faulted: bool,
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
}

impl Launcher {
    pub fn fault_address(&self) -> u64 {
        self.fault.as_ref().expect("`begin` was told of the check").slice().address
    }
}

impl CudaQueue {
    pub fn new(gpu: &'static Gpu) -> Result<CudaQueue, DeviceError> {
        let (apart, untimed) =
            (sys::CUstream_flags::CU_STREAM_NON_BLOCKING, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        // SAFETY: `own` gives each call a place for its handle.
        let (own_stream, finished) = unsafe {
            (
                gpu.own(
                    "making a stream",
                    |stream| sys::cuStreamCreate(stream, apart as u32),
                    sys::cuStreamDestroy_v2,
                )?,
                gpu.own(
                    "making an event",
                    |event| sys::cuEventCreate(event, untimed as u32),
                    sys::cuEventDestroy_v2,
                )?,
            )
        };
        Ok(CudaQueue {
            launcher: Launcher {
                gpu,
                stream: Raw(own_stream.get()),
                prepared: PreparedCalls::default(),
                fault: None,
            },
            graphs: Graphs::default(),
            own_stream,
            is_captured: false,
            may_have_faulted: false,
            unfinished: None,
            finished,
        })
    }

    /// Gets ready for more work. The context is entered.
    pub fn begin(&mut self, has_checks: bool) -> Result<(), DeviceError> {
        let Launcher { gpu, stream, fault, .. } = &mut self.launcher;
        if has_checks && fault.is_none() {
            *fault = Some(gpu.allocate(size_of::<Fault>() as u64, Contents::Zeros)?);
        }
        self.may_have_faulted |= has_checks;
        if !self.is_captured && self.unfinished.take().is_some_and(|other| other != *stream) {
            // SAFETY: both handles are live.
            gpu.check("ordering streams", unsafe {
                sys::cuStreamWaitEvent(stream.0, self.finished.get(), 0)
            })?;
        }
        Ok(())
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

    fn take_fault(&mut self) -> Result<(), DeviceError> {
        let (gpu, address, mut fault) = (self.launcher.gpu, self.launcher.fault_address(), Fault::default());
        let from = DeviceSlice { address, bytes: size_of::<Fault>() as u64 };
        // SAFETY: both sides are a live `Fault`.
        unsafe {
            self.copy(
                from,
                DeviceSlice::of_host_mut(bytemuck::bytes_of_mut(&mut fault)),
                Direction::DeviceToHost,
            )
        }?;
        let [is_set, step, instr, index, size] = fault;
        if is_set == 0 {
            return Ok(());
        }
        // SAFETY: as above.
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
            return Err(gpu.failed("the program needs the host on its way, which a CUDA graph cannot capture\nhelp: run it outside the capture"));
        }
        self.begin(false)?;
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
        let (gpu, mut status) =
            (self.launcher.gpu, sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        let stream = stream.map(with_exposed_provenance_mut);
        if let Some(stream) = stream {
            let _entered = gpu.enter()?;
            // SAFETY: the caller vouches for the stream.
            gpu.check("looking at the caller's stream", unsafe {
                sys::cuStreamIsCapturing(stream, &mut status)
            })?;
        }
        self.is_captured = status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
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
            self.take_fault()
        } else if stream.0 == self.own_stream.get() {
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
