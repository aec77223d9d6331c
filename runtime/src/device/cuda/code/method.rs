//! One way to do a step, with where a frame has the arguments of its launches.

use std::ptr::from_mut;
use std::sync::Arc;

use tensmith_codegen::cuda::{Call, Positions, Routine};
use tensmith_schedule::{AtMost, BufferId};

use super::overlap::{Accesses, Running};
use crate::device::cuda::compiler::Module;
use crate::device::cuda::driver::Gpu;
use crate::device::cuda::library::LibraryLaunch;
use crate::device::cuda::queue::Launcher;
use crate::device::cuda::tensor_map::Mapped;
use crate::device::{DeviceError, Frame, SizeId, Sizes};

/// A launch of more blocks than this for each multiprocessor fills the GPU by itself.
const FILLING_BLOCKS: u64 = 4;

/// A method, for use where the first of each pair of sizes is at most the second.
pub(super) struct Guarded {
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
    sizes: Vec<Size>,
    fetched_early: Option<BufferId>,
    blocks: SizeId,
}

/// How a function takes a size.
#[derive(Clone, Copy)]
enum Size {
    Value(SizeId),
    Address(SizeId),
}

pub(super) fn modules<'m>(
    methods: impl IntoIterator<Item = &'m Guarded>,
) -> impl Iterator<Item = &'m Arc<Module>> {
    methods.into_iter().flat_map(Guarded::modules)
}

impl Guarded {
    pub fn new(
        gpu: &'static Gpu,
        guards: &[AtMost],
        routine: Routine,
        positions: &Positions,
        sizes: &mut Sizes,
    ) -> Guarded {
        let guards = guards.iter().map(|&AtMost(size, limit)| [sizes.id(size), sizes.id(limit)]).collect();
        let work = match routine {
            Routine::Calls(calls) => Work::Functions(
                calls.into_iter().map(|call| Launch::new(gpu, call, positions, sizes)).collect(),
            ),
            Routine::Library(call) => Work::Library(Box::new(LibraryLaunch::new(*call, sizes))),
        };
        Guarded { guards, work }
    }

    fn launches(&self) -> &[Launch] {
        match &self.work {
            Work::Functions(launches) => launches,
            Work::Library(_) => &[],
        }
    }

    pub fn modules(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.launches().iter().map(|launch| &launch.module)
    }

    /// Every size whose value goes into its launches.
    pub fn recorded_sizes(&self) -> Vec<SizeId> {
        match &self.work {
            Work::Functions(launches) => launches.iter().flat_map(Launch::recorded_sizes).collect(),
            Work::Library(launch) => launch.size_ids().collect(),
        }
    }

    pub fn loads_sizes(&self) -> bool {
        self.launches().iter().flat_map(|launch| &launch.sizes).any(|size| matches!(size, Size::Address(_)))
    }

    pub fn holds(&self, frame: Frame<'_>) -> bool {
        self.guards.iter().all(|[size, limit]| frame.sizes[size.0] <= frame.sizes[limit.0])
    }

    /// # Safety
    /// As for [`Launch::start`].
    pub unsafe fn start<'a>(
        &self,
        frame: Frame<'_>,
        step: (usize, &'a Accesses),
        running: &mut Running<'a>,
        launcher: &mut Launcher,
    ) -> Result<(), DeviceError> {
        // SAFETY: this is the caller's promise.
        unsafe {
            match &self.work {
                Work::Functions(launches) => {
                    launches.iter().try_for_each(|launch| launch.start(frame, step, running, launcher))
                }
                Work::Library(launch) => {
                    running.lose_track();
                    launch.start(frame, launcher)
                }
            }
        }
    }
}

impl Launch {
    fn new(gpu: &'static Gpu, mut call: Call, positions: &Positions, sizes: &mut Sizes) -> Launch {
        positions.load_in(&mut call);
        let pass = |&size| match positions.moves(size) {
            true => Size::Address(sizes.id(size)),
            false => Size::Value(sizes.id(size)),
        };
        let passed = call.sizes.iter().map(pass).collect();
        Launch {
            module: Module::of(gpu, call.function),
            tensor_maps: call.tensor_maps.into_iter().map(|map| Mapped::new(map, sizes)).collect(),
            buffers: call.buffers,
            sizes: passed,
            fetched_early: call.fetched_early,
            blocks: sizes.id(call.blocks),
        }
    }

    fn recorded_sizes(&self) -> impl Iterator<Item = SizeId> {
        let values = self.sizes.iter().filter_map(|size| match *size {
            Size::Value(size) => Some(size),
            Size::Address(_) => None,
        });
        values.chain(self.tensor_maps.iter().flat_map(Mapped::size_ids)).chain([self.blocks])
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`], with the context entered and the method's guards holding.
    /// `running` has been told of each launch on the stream since it was made.
    unsafe fn start<'a>(
        &self,
        frame: Frame<'_>,
        (position, accesses): (usize, &'a Accesses),
        running: &mut Running<'a>,
        launcher: &Launcher,
    ) -> Result<(), DeviceError> {
        let blocks = frame.count(self.blocks) as u64;
        if blocks == 0 {
            return Ok(());
        }
        let (gpu, is_early) = (launcher.gpu, self.module.function.is_early);
        let is_ready = self.fetched_early.map(|buffer| running.leave_alone(buffer, frame));
        let is_small = blocks <= FILLING_BLOCKS * u64::from(gpu.multiprocessors);
        let runs_beside = running.admit(accesses, gpu.generation >= 90 && is_small && !is_early, frame);
        if is_early {
            running.lose_track();
        }

        let addresses = self.buffers.iter().map(|buffer| frame.buffers[buffer.0].address);
        let sizes = self.sizes.iter().map(|size| match *size {
            Size::Value(size) => frame.sizes[size.0] as u64,
            Size::Address(size) => launcher.sizes_address() + (size.0 * size_of::<i64>()) as u64,
        });
        let mut values: Vec<u64> = addresses.chain(sizes).collect();
        // The second row of blocks of a launch beside others must not fetch, since it ends at once.
        values.extend(is_ready.map(|is_ready| u64::from(is_ready && !runs_beside)));
        if self.module.function.has_checks {
            values.extend([launcher.fault_address(), position as u64]);
        }
        let encoded = self.tensor_maps.iter().map(|map| map.encode(launcher.gpu, frame));
        let mut maps = encoded.collect::<Result<Vec<_>, _>>()?;
        let mut arguments: Vec<_> = maps.iter_mut().map(|map| from_mut(map).cast()).collect();
        arguments.extend(values.iter_mut().map(|value| from_mut(value).cast()));
        // SAFETY: these are the parameters that the generator documents, and the caller vouches for the frame.
        unsafe { self.module.launch(blocks, runs_beside, &mut arguments, launcher.stream.0) }
    }
}
