//! A schedule's steps on one GPU, ready to launch.

mod tuning;

use std::ops::Range;
use std::ptr::from_mut;
use std::sync::Arc;

use tensmith_codegen::cuda::{Call, Routine};
use tensmith_schedule::{AtMost, BufferId, DeviceId, Schedule};

use super::cache::Cache;
use super::compiler::Module;
use super::driver::Gpu;
use super::library::LibraryLaunch;
use super::queue::{CudaQueue, Launcher};
use super::tensor_map::Mapped;
use crate::device::{Code, DeviceError, Frame, Queue, SizeId, Sizes, own_queue};

pub(super) struct CudaCode {
    gpu: &'static Gpu,
    /// The methods of each of [`Schedule::all_steps`]; none for a step that is not this device's computation.
    steps: Vec<Vec<Guarded>>,
    /// The buffers on this device.
    buffers: Vec<BufferId>,
}

/// A method, for use where the first of each pair of sizes is at most the second.
struct Guarded {
    guards: Vec<[SizeId; 2]>,
    work: Work,
}

enum Work {
    Functions(Vec<Launch>),
    Library(Box<LibraryLaunch>),
}

/// A generated function, with where a frame has its arguments.
struct Launch {
    module: Arc<Module>,
    tensor_maps: Vec<Mapped>,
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
        let mut steps: Vec<Vec<Guarded>> = Vec::new();
        for step in schedule.all_steps() {
            if step.device != id || !step.action.is_computation() {
                steps.push(Vec::new());
                continue;
            }
            let routines = Routine::of_step(schedule, step)
                .ok_or_else(|| gpu.failed(format!("it cannot run `{}`", schedule.describe(step))))?;
            steps.push(
                routines
                    .into_iter()
                    .map(|(guards, routine)| Guarded::new(gpu, &guards, routine, sizes))
                    .collect(),
            );
        }
        let cache = schedule.is_tuned.then(Cache::open).transpose().map_err(|cause| gpu.failed(cause))?;
        if let Some(cache) = &cache {
            tuning::tune(gpu, schedule, &mut steps, sizes, cache);
        }
        Module::load_all(modules(steps.iter().flatten()).collect(), cache.as_ref())?;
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
            for (methods, position) in series.iter().zip(steps.clone()) {
                let method = methods.iter().find(|method| method.holds(frame));
                let method = method.expect("the step is this device's, and its last method has no guards");
                // SAFETY: the caller vouches for the frame, the context is entered, and the guards hold.
                unsafe { method.start(frame, position, launcher) }?;
            }
            Ok(())
        };
        queue.begin(modules(series.iter().flatten()).any(|module| module.function.has_checks))?;
        if series.len() == 1 && modules(&series[0]).nth(1).is_none() {
            return launch_each(&mut queue.launcher);
        }
        let addresses = self.buffers.iter().map(|buffer| frame.buffers[buffer.0].address);
        let arguments = addresses.chain(frame.sizes.iter().map(|&size| size as u64));
        queue.replay([steps.start as u64, steps.end as u64].into_iter().chain(arguments), &launch_each)
    }
}

fn modules<'m>(methods: impl IntoIterator<Item = &'m Guarded>) -> impl Iterator<Item = &'m Arc<Module>> {
    methods.into_iter().flat_map(Guarded::modules)
}

impl Guarded {
    fn new(gpu: &'static Gpu, guards: &[AtMost], routine: Routine, sizes: &mut Sizes) -> Guarded {
        let guards = guards.iter().map(|&AtMost(size, limit)| [sizes.id(size), sizes.id(limit)]).collect();
        let work = match routine {
            Routine::Calls(calls) => {
                Work::Functions(calls.into_iter().map(|call| Launch::new(gpu, call, sizes)).collect())
            }
            Routine::Library(call) => Work::Library(Box::new(LibraryLaunch::new(*call, sizes))),
        };
        Guarded { guards, work }
    }

    fn modules(&self) -> impl Iterator<Item = &Arc<Module>> {
        let launches = match &self.work {
            Work::Functions(launches) => &launches[..],
            Work::Library(_) => &[],
        };
        launches.iter().map(|launch| &launch.module)
    }

    fn holds(&self, frame: Frame<'_>) -> bool {
        self.guards.iter().all(|[size, limit]| frame.sizes[size.0] <= frame.sizes[limit.0])
    }

    /// # Safety
    /// As for [`Launch::start`].
    unsafe fn start(
        &self,
        frame: Frame<'_>,
        position: usize,
        launcher: &mut Launcher,
    ) -> Result<(), DeviceError> {
        // SAFETY: this is the caller's promise.
        unsafe {
            match &self.work {
                Work::Functions(launches) => {
                    launches.iter().try_for_each(|launch| launch.start(frame, position, launcher))
                }
                Work::Library(launch) => launch.start(frame, launcher),
            }
        }
    }
}

impl Launch {
    fn new(gpu: &'static Gpu, call: Call, sizes: &mut Sizes) -> Launch {
        Launch {
            module: Module::of(gpu, call.function),
            tensor_maps: call.tensor_maps.into_iter().map(|map| Mapped::new(map, sizes)).collect(),
            buffers: call.buffers,
            sizes: sizes.ids(&call.sizes),
            blocks: sizes.id(call.blocks),
        }
    }

    /// # Safety
    /// As for [`Code::launch`], with the context entered and the method's guards holding.
    unsafe fn start(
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
        let encoded = self.tensor_maps.iter().map(|map| map.encode(launcher.gpu, frame));
        let mut maps = encoded.collect::<Result<Vec<_>, _>>()?;
        let mut arguments: Vec<_> = maps.iter_mut().map(|map| from_mut(map).cast()).collect();
        arguments.extend(values.iter_mut().map(|value| from_mut(value).cast()));
        // SAFETY: these are the parameters that the generator documents, and the caller vouches for the frame.
        unsafe { self.module.launch(blocks, &mut arguments, launcher.stream.0) }
    }
}
