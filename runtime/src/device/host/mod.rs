//! The host's processor as a device: generated kernels and the CPU library, on a thread pool.
//!
//! Invariant: a launch has finished when it returns, and allocates nothing once its queue is warm.

mod attention;
mod convolution;
mod kernel;
mod matmul;
pub(super) mod memory;
mod packing;
mod sort;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use attention::AttentionStep;
use convolution::ConvStep;
use kernel::{Arguments, KernelCall};
use matmul::MatMulStep;
use packing::Packer;
use rustc_hash::FxHashMap;
use sort::SortCall;
use tensmith_codegen::{FailedCheck, Module};
use tensmith_ir::schedule::{Action, BufferId, Destination, DeviceId, Launch, Step};
use tensmith_ir::{DType, Isa, Kernel, Real, Schedule, Target};

use super::frame::Strided;
use super::{
    Code, ContentId, Contents, Device, DeviceError, DeviceSlice, Direction, Frame, Memory, Queue, Sizes, Use,
    own_queue,
};
use crate::library::{self, BatchAxis, Library, LibraryError, Matrix};
use crate::pool::{self, Pool};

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
        let target = Target::cpu();
        let library = Library::new(isa, pool).map_err(|error| DeviceError::failed(&target, error))?;
        Ok(CpuDevice { target, isa, library })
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
    Kernel(KernelCall),
    MatMul(Box<MatMulStep>, Output),
    Conv(Box<ConvStep>, Output),
    Attention(Box<AttentionStep>),
    Sort(Box<SortCall>),
}

/// Where the sums of a matmul or a convolution go.
enum Output {
    Memory(Strided),
    Epilogue(KernelCall),
}

/// Collects the distinct kernels of one device, and translates its steps.
struct Translator<'a> {
    schedule: &'a Schedule,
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

    fn output(&mut self, destination: &Destination) -> Output {
        match destination {
            Destination::Memory(out) => Output::Memory(Strided::new(out, self.schedule, self.sizes)),
            Destination::Epilogue(launch) => Output::Epilogue(self.launch(launch)),
        }
    }

    fn call(&mut self, step: &Step) -> Result<Option<Call>, String> {
        let schedule = self.schedule;
        let is_narrow = |out: BufferId| !matches!(schedule.buffers[out.0].dtype, DType::F32 | DType::I32);
        Ok(Some(match &step.action {
            Action::Kernel(launch) => Call::Kernel(self.launch(launch)),
            Action::MatMul(call) => {
                let is_bare = call.alpha == Real::ONE && call.bias.is_none() && call.activation.is_none();
                let output = match &call.out {
                    Destination::Memory(out) if !is_bare || is_narrow(out.buffer) => {
                        let (kernel, buffers) = call.finishing_kernel(out, schedule);
                        Output::Epilogue(self.kernel(&kernel, buffers))
                    }
                    _ if !is_bare => {
                        return Err("a matmul with an epilogue takes no factor, bias or activation".into());
                    }
                    destination => self.output(destination),
                };
                Call::MatMul(Box::new(MatMulStep::new(call, schedule, self.sizes)), output)
            }
            Action::Conv(call) => match &call.out {
                Destination::Memory(out) if is_narrow(out.buffer) => {
                    return Err("a convolution writes only f32 by itself".into());
                }
                destination => {
                    Call::Conv(Box::new(ConvStep::new(call, schedule, self.sizes)), self.output(destination))
                }
            },
            Action::Attention(call) => {
                Call::Attention(Box::new(AttentionStep::new(call, schedule, self.sizes)))
            }
            Action::ArgSort { keys, order, indices } => {
                let [keys, indices] =
                    [keys, indices].map(|operand| Strided::new(operand, schedule, self.sizes));
                Call::Sort(Box::new(SortCall { keys, order: *order, indices }))
            }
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
        let mut translator =
            Translator { schedule, sizes, kernels: Vec::new(), positions: FxHashMap::default() };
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
        let (library, HostQueue { arguments, matmul_axes, attention_axes }) = (&self.device.library, queue);
        // SAFETY: each call touches only the step's buffers, within the sizes that the schedule gives them.
        let result = unsafe {
            match self.calls[step].as_ref().expect("a device is given only its own steps") {
                Call::Kernel(call) => {
                    call.run(&self.module.kernels()[call.kernel], frame, arguments, library.pool())
                }
                Call::MatMul(call, output) => {
                    let memory = if let Output::Memory(out) = output { Some(out) } else { None };
                    let strides = memory.map_or([0, 0], |out| out.last_strides(frame));
                    self.deliver(output, strides, frame, arguments, |out| {
                        call.run(library, frame, matmul_axes, memory, out)
                    })
                }
                Call::Conv(call, output) => {
                    let strides = [call.out_channels(frame) as isize, 1];
                    self.deliver(output, strides, frame, arguments, |out| call.run(library, frame, out))
                }
                Call::Attention(call) => {
                    call.run(library, frame, attention_axes);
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

    /// Calls `library` with the destination that `output` describes.
    ///
    /// # Safety
    /// As for [`KernelCall::run_after`].
    unsafe fn deliver(
        &self,
        output: &Output,
        [row_stride, col_stride]: [isize; 2],
        frame: Frame<'_>,
        arguments: &mut Arguments,
        library: impl FnOnce(library::Destination<'_>),
    ) -> Result<(), FailedCheck> {
        match output {
            Output::Memory(out) => {
                library(library::Destination::Memory {
                    data: out.start(frame).host_pointer(),
                    row_stride,
                    col_stride,
                });
                Ok(())
            }
            // SAFETY: this is the caller's promise.
            Output::Epilogue(call) => unsafe {
                call.run_after(&self.module.kernels()[call.kernel], frame, arguments, library)
            },
        }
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
                    (Some(Call::MatMul(step, _)), Action::MatMul(call)) => step.adopt(call, buffer, &packer),
                    (Some(Call::Conv(step, _)), Action::Conv(call)) => step.adopt(call, buffer, &packer),
                    (Some(Call::Attention(_)), _) => Ok(Use::Aligned),
                    _ => Ok(Use::Unaligned),
                }
            };
            need = need.max(operand_need.map_err(|error| match error {
                LibraryError::Memory { bytes, .. } => self.device.out_of_memory(bytes as u64),
                error => DeviceError::failed(&self.device.target, error),
            })?);
            if let Some(Call::MatMul(_, Output::Epilogue(call)) | Call::Conv(_, Output::Epilogue(call))) =
                &self.calls[position]
                && call.buffers.contains(&buffer)
            {
                need = need.max(Use::Unaligned);
            }
        }
        Ok(need)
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
    matmul_axes: Vec<BatchAxis<3>>,
    attention_axes: Vec<BatchAxis<5>>,
}

impl Queue for HostQueue {
    unsafe fn copy(&mut self, from: DeviceSlice, to: DeviceSlice, _: Direction) -> Result<(), DeviceError> {
        assert_eq!(from.bytes, to.bytes, "the two sides of a copy");
        // SAFETY: the caller vouches for both, and they have one size.
        unsafe { to.host_pointer().copy_from_nonoverlapping(from.host_pointer(), from.bytes as usize) };
        Ok(())
    }
}

/// The first matrix of `operand`: its last two axes.
fn matrix(operand: &Strided, frame: Frame<'_>) -> Matrix {
    let [row_stride, col_stride] = operand.last_strides(frame);
    Matrix { data: operand.start(frame).host_pointer(), dtype: operand.dtype, row_stride, col_stride }
}
