//! A schedule's steps on one GPU, ready to launch.

use std::ops::Range;
use std::sync::Arc;

use tensmith_codegen::cuda::Call;
use tensmith_ir::Schedule;
use tensmith_ir::schedule::{Action, BufferId, DeviceId};

use super::compiler::Module;
use super::driver::Gpu;
use super::matmul::MatMul;
use super::queue::{CudaQueue, Launcher};
use crate::device::{Code, DeviceError, Frame, Queue, SizeId, Sizes, own_queue};

pub(super) struct CudaCode {
    gpu: &'static Gpu,
    /// By position in [`Schedule::all_steps`]; none for a step that is not this device's computation.
    steps: Vec<Option<Step>>,
    /// The buffers on this device.
    buffers: Vec<BufferId>,
}

enum Step {
    Function(Launch),
    MatMul(Box<MatMul>),
}

/// A generated function, with where a frame has its arguments.
pub(super) struct Launch {
    pub module: Arc<Module>,
    buffers: Vec<BufferId>,
    sizes: Vec<SizeId>,
    blocks: SizeId,
}

impl CudaCode {
    pub fn compile(
        gpu: &'static Gpu,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<CudaCode, DeviceError> {
        let mut steps = Vec::new();
        for step in schedule.all_steps() {
            if step.device != id || !step.action.is_computation() {
                steps.push(None);
                continue;
            }
            let compiled = match (Call::of_step(schedule, step), &step.action) {
                (None, Action::MatMul(call)) => {
                    MatMul::new(gpu, call, schedule, sizes).map(|call| Step::MatMul(Box::new(call)))
                }
                (call, _) => call.map(|call| Step::Function(Launch::new(gpu, call, sizes))),
            };
            steps.push(Some(
                compiled.ok_or_else(|| gpu.failed(format!("it cannot run `{}`", schedule.describe(step))))?,
            ));
        }
        let likely = steps.iter().flatten().flat_map(|step| match step {
            Step::Function(launch) => vec![&launch.module],
            Step::MatMul(call) => call.likely_modules(),
        });
        Module::load_all(likely.collect())?;
        let buffers = (0..schedule.buffers.len())
            .filter(|&at| schedule.buffers[at].device == id)
            .map(BufferId)
            .collect();
        Ok(CudaCode { gpu, steps, buffers })
    }
}

impl Code for CudaCode {
    fn launches_series(&self) -> bool {
        true
    }

    unsafe fn launch(
        &self,
        steps: Range<usize>,
        frame: Frame<'_>,
        queue: &mut dyn Queue,
    ) -> Result<(), DeviceError> {
        let (_entered, queue): (_, &mut CudaQueue) = (self.gpu.enter()?, own_queue(queue));
        let series = &self.steps[steps.clone()];
        let launch_each = |launcher: &mut Launcher| {
            series.iter().zip(steps.clone()).try_for_each(|(step, position)| {
                // SAFETY: the caller vouches for the frame, and the context is entered.
                unsafe {
                    match step.as_ref().expect("the executor launches only this device's computations") {
                        Step::Function(launch) => launch.start(frame, position, launcher),
                        Step::MatMul(call) => call.start(frame, launcher),
                    }
                }
            })
        };
        let has_checks =
            |step: &Step| matches!(step, Step::Function(launch) if launch.module.function.has_checks);
        queue.begin(series.iter().flatten().any(has_checks))?;
        if series.len() == 1 {
            return launch_each(&mut queue.launcher);
        }
        let addresses = self.buffers.iter().map(|buffer| frame.buffers[buffer.0].address);
        let arguments = addresses.chain(frame.sizes.iter().map(|&size| size as u64));
        queue.replay([steps.start as u64, steps.end as u64].into_iter().chain(arguments), &launch_each)
    }
}

impl Launch {
    pub fn new(gpu: &'static Gpu, call: Call, sizes: &mut Sizes) -> Launch {
        Launch {
            module: Module::of(gpu, call.function),
            buffers: call.buffers,
            sizes: sizes.ids(&call.sizes),
            blocks: sizes.id(call.blocks),
        }
    }

    /// # Safety
    /// As for [`Code::launch`], with the context entered.
    pub unsafe fn start(
        &self,
        frame: Frame<'_>,
        position: usize,
        launcher: &Launcher,
    ) -> Result<(), DeviceError> {
        let blocks = frame.count(self.blocks) as u64;
        if blocks == 0 {
            return Ok(());
        }
        let addresses = self.buffers.iter().map(|buffer| frame.buffers[buffer.0].address);
        let mut values: Vec<u64> =
            addresses.chain(self.sizes.iter().map(|size| frame.sizes[size.0] as u64)).collect();
        if self.module.function.has_checks {
            values.extend([launcher.fault_address(), position as u64]);
        }
        let mut arguments: Vec<_> = values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        // SAFETY: these are the parameters that the generator documents, and the caller vouches for the frame.
        unsafe { self.module.launch(blocks, &mut arguments, launcher.stream.0) }
    }
}
