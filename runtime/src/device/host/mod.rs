//! The host's processor as a device: generated kernels and the CPU library, on a thread pool.
//!
//! Invariant: a launch has finished when it returns, and allocates nothing once its queue is warm, but for a few
//! short lists where it packs a filter.

mod attention;
mod coded;
mod contraction;
mod convolution;
mod kernel;
#[cfg(not(any(windows, target_os = "macos")))]
mod limits;
mod matmul;
pub(super) mod memory;
mod packing;
mod planes;
mod sort;
mod suppress;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use contraction::ContractionStep;
use kernel::{Arguments, KernelCall};
use packing::Packer;
use rustc_hash::FxHashMap;
use sort::SortCall;
use suppress::SuppressCall;
use tensmith_codegen::backends::cpu::{CpuBackend, CpuMethod};
use tensmith_codegen::{FailedCheck, Isa, Module, backends};
use tensmith_schedule::{Action, BufferId, DeviceId, Kernel, Launch, Schedule, Step, Target};

use super::frame::Strided;
use super::{
    Code, ContentId, Contents, Device, DeviceError, DeviceSlice, Direction, Frame, Memory, Queue, Sizes, Use,
    own_queue,
};
use crate::library::{self, BatchAxis, Library, LibraryError, Matrix, Precision};
use crate::pool::{self, Pool, Room};

/// The host's processor. Programs on one device, or on clones of it, share its threads.
#[derive(Clone, Debug)]
pub struct CpuDevice {
    target: Target,
    isa: Isa,
    library: Library,
}

impl CpuDevice {
    /// The host, using at most `isa`, such as [`library::host_isa`], and the threads of `pool`.
    pub fn new(isa: Isa, pool: Arc<Pool>) -> Result<CpuDevice, DeviceError> {
        let target = backends::cpu();
        let library = Library::new(isa, pool).map_err(|error| DeviceError::failed(&target, error))?;
        Ok(CpuDevice { target, isa, library })
    }

    /// The host as a target, with the methods that only some processors have.
    pub fn host_target() -> Result<Target, DeviceError> {
        let target = backends::cpu();
        let isa = library::host_isa().map_err(|error| DeviceError::failed(&target, error))?;
        let backend = CpuBackend { has_fast_bf16: library::has_fast_bf16(isa) };
        Ok(Target { backend: Arc::new(backend), ..target })
    }

    /// The instruction set that its code uses.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The library that it calls, which has its pool.
    pub fn library(&self) -> &Library {
        &self.library
    }

    #[cold]
    fn out_of_memory(&self, needed: u64) -> DeviceError {
        DeviceError::OutOfMemory { device: self.target.name.clone(), needed, free: self.free_bytes() }
    }
}

impl Device for CpuDevice {
    fn target(&self) -> &Target {
        &self.target
    }

    fn capacity_bytes(&self) -> u64 {
        memory::total_bytes()
    }

    fn free_bytes(&self) -> u64 {
        memory::available_bytes()
    }

    fn thread_pool(&self) -> Option<&Pool> {
        Some(self.library.pool())
    }

    unsafe fn make_resident(&self, slice: DeviceSlice) {
        const SMALLEST_PAGE_BYTES: usize = 4096;
        for offset in (0..slice.bytes as usize).step_by(SMALLEST_PAGE_BYTES) {
            // SAFETY: the byte is within the slice, which is the caller's alone. One access that also
            // writes takes one fault, where a read and then a write would take two.
            let byte = unsafe { AtomicU8::from_ptr(slice.host_pointer().add(offset)) };
            byte.fetch_add(std::hint::black_box(0), Ordering::Relaxed);
        }
    }

    fn make_room(&self, weight_bytes: u64) -> Option<Room> {
        // Weights that do not fit must end in an error, before the system has been asked for them.
        let fits = weight_bytes <= self.free_bytes() / 2;
        fits.then(|| self.library.make_room(weight_bytes as usize)).flatten()
    }

    fn allocate(&self, bytes: u64, _: Contents) -> Result<Memory, DeviceError> {
        memory::allocate(bytes).ok_or_else(|| self.out_of_memory(bytes))
    }

    fn compile(
        &self,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<Box<dyn Code>, DeviceError> {
        Ok(Box::new(HostCode::compile(self, schedule, id, sizes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>, DeviceError> {
        Ok(Box::new(HostQueue::default()))
    }
}

pub(super) struct HostCode {
    device: CpuDevice,
    module: Module,
    /// By position; none for the steps of other devices.
    calls: Vec<Option<Call>>,
    /// The positions of the steps of a run that read each buffer.
    readers: FxHashMap<BufferId, Vec<usize>>,
}

enum Call {
    Kernel(Box<KernelCall>),
    Contraction(Box<ContractionStep>),
    Sort(Box<SortCall>),
    Suppress(Box<SuppressCall>),
}

/// Collects the distinct kernels of one device, and translates its steps.
struct Translator<'a> {
    schedule: &'a Schedule,
    library: &'a Library,
    sizes: &'a mut Sizes,
    kernels: Vec<Kernel>,
    positions: FxHashMap<Kernel, usize>,
}

impl Translator<'_> {
    fn kernel(&mut self, kernel: &Kernel, buffers: Vec<BufferId>) -> KernelCall {
        let position = self.positions.get(kernel).copied().unwrap_or_else(|| {
            self.positions.insert(kernel.clone(), self.kernels.len());
            self.kernels.push(kernel.clone());
            self.kernels.len() - 1
        });
        KernelCall::new(position, kernel, buffers, self.sizes)
    }

    fn launch(&mut self, launch: &Launch) -> KernelCall {
        self.kernel(&self.schedule.kernels[launch.kernel.0], launch.buffers.clone())
    }

    fn call(&mut self, step: &Step) -> Result<Option<Call>, String> {
        let schedule = self.schedule;
        Ok(Some(match &step.action {
            Action::Kernel(launch) => {
                let (kernel, shifts) = kernel::without_offsets(&schedule.kernels[launch.kernel.0]);
                let mut call = self.kernel(&kernel, launch.buffers.clone());
                call.shifts = shifts;
                Call::Kernel(Box::new(call))
            }
            Action::Contraction(contraction) => {
                Call::Contraction(Box::new(ContractionStep::new(contraction, self)?))
            }
            Action::ArgSort { keys, order, indices, count, .. } => {
                let [keys, indices] =
                    [keys, indices].map(|operand| Strided::new(operand, schedule, self.sizes));
                Call::Sort(Box::new(SortCall { keys, order: *order, indices, count: self.sizes.id(*count) }))
            }
            Action::Suppress(call) => Call::Suppress(Box::new(SuppressCall::new(call, schedule, self.sizes))),
            Action::Copy { .. } | Action::BindDim { .. } | Action::If(_) | Action::Loop(_) => {
                return Ok(None);
            }
        }))
    }
}

impl HostCode {
    pub fn compile(
        device: &CpuDevice,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<HostCode, DeviceError> {
        let failed = |cause: String| DeviceError::failed(&schedule.targets[id.0], cause);
        let mut translator = Translator {
            schedule,
            library: &device.library,
            sizes,
            kernels: Vec::new(),
            positions: FxHashMap::default(),
        };
        let (mut calls, mut readers) = (Vec::new(), FxHashMap::<_, Vec<_>>::default());
        for (position, step) in schedule.all_steps().enumerate() {
            calls.push(if step.device == id { translator.call(step).map_err(failed)? } else { None });
            if calls[position].is_some() && position >= schedule.prepare.len() {
                schedule
                    .reads(step)
                    .into_iter()
                    .for_each(|buffer| readers.entry(buffer).or_default().push(position));
            }
        }
        let module = Module::compile(&translator.kernels, device.isa, device.library.pool().threads());
        Ok(HostCode {
            device: device.clone(),
            module: module.map_err(|error| match error {
                tensmith_codegen::CodegenError::OutOfMemory(bytes) => device.out_of_memory(bytes as u64),
                error => failed(error.to_string()),
            })?,
            calls,
            readers,
        })
    }

    /// # Safety
    /// As for [`Code::launch`], with host addresses in `frame`.
    #[inline]
    pub unsafe fn run(
        &self,
        step: usize,
        frame: Frame<'_>,
        queue: &mut HostQueue,
    ) -> Result<(), DeviceError> {
        let library = &self.device.library;
        // SAFETY: each call touches only the step's buffers, within the sizes that the schedule gives them.
        let result = unsafe {
            match self.calls[step].as_ref().expect("a device is given only its own steps") {
                Call::Kernel(call) => {
                    call.run(&self.module.kernels()[call.kernel], frame, &mut queue.arguments, library.pool())
                }
                Call::Contraction(step) => step.run(library, &self.module, frame, queue),
                Call::Suppress(call) => {
                    call.run(frame, library.pool());
                    Ok(())
                }
                Call::Sort(call) => {
                    call.run(frame, library.pool());
                    Ok(())
                }
            }
        };
        if let Some(bytes) = pool::take_shortfall() {
            return Err(self.device.out_of_memory(bytes as u64));
        }

        result.map_err(|FailedCheck { instr, index, size }| DeviceError::FailedCheck {
            step,
            instr,
            index,
            size,
        })
    }
}

impl Code for HostCode {
    unsafe fn adopt(
        &mut self,
        schedule: &Schedule,
        buffer: BufferId,
        content: &ContentId,
        frame: Frame<'_>,
    ) -> Result<Use, DeviceError> {
        let packer = Packer { library: &self.device.library, isa: self.device.isa, content, schedule, frame };
        let mut need = Use::None;
        for &position in self.readers.get(&buffer).into_iter().flatten() {
            let action = &schedule.steps[position - schedule.prepare.len()].action;
            // SAFETY: the caller vouches for the buffer.
            let operand_need = unsafe {
                match (&mut self.calls[position], action) {
                    (Some(Call::Contraction(step)), Action::Contraction(contraction)) => {
                        step.adopt(contraction, buffer, &packer)
                    }
                    _ => Ok(Use::Unaligned),
                }
            };
            need = need.max(operand_need.map_err(|error| match error {
                LibraryError::Memory { bytes, .. } => self.device.out_of_memory(bytes as u64),
                error => DeviceError::failed(&self.device.target, error),
            })?);
        }
        Ok(need)
    }

    fn reads_unaligned(&self, schedule: &Schedule, buffer: BufferId) -> bool {
        self.readers.get(&buffer).into_iter().flatten().all(|&position| {
            match &schedule.steps[position - schedule.prepare.len()].action {
                Action::Kernel(_) => true,
                Action::Contraction(contraction) => contraction::reads_unaligned(contraction, buffer),
                _ => false,
            }
        })
    }

    unsafe fn launch(
        &self,
        mut steps: Range<usize>,
        frame: Frame<'_>,
        queue: &mut dyn Queue,
    ) -> Result<(), DeviceError> {
        let queue = own_queue(queue);
        // SAFETY: this is the caller's promise.
        steps.try_for_each(|step| unsafe { self.run(step, frame, queue) })
    }
}

/// Room for the arguments of calls.
#[derive(Default)]
pub(super) struct HostQueue {
    arguments: Arguments,
    score_arguments: Arguments,
    matmul_axes: Vec<BatchAxis<3>>,
    attention_axes: Vec<BatchAxis<6>>,
}

impl Queue for HostQueue {
    unsafe fn copy(&mut self, from: DeviceSlice, to: DeviceSlice, _: Direction) -> Result<(), DeviceError> {
        assert_eq!(from.bytes, to.bytes, "the two sides of a copy");
        // SAFETY: the caller vouches for both, and they have one size.
        unsafe { to.host_pointer().copy_from_nonoverlapping(from.host_pointer(), from.bytes as usize) };
        Ok(())
    }
}

fn precision(method: CpuMethod) -> Precision {
    if method == CpuMethod::Bf16Panels { Precision::Bf16 } else { Precision::Full }
}

/// The first matrix of `operand`: its last two axes.
fn matrix(operand: &Strided, frame: Frame<'_>) -> Matrix {
    let [row_stride, col_stride] = operand.last_strides(frame);
    Matrix { data: operand.start(frame).host_pointer(), dtype: operand.dtype, row_stride, col_stride }
}
