//! A schedule's steps on one GPU, ready to launch.

mod method;
mod overlap;
mod tuning;

use std::ops::Range;

use tensmith_codegen::cuda::{Positions, Routine, early_steps};
use tensmith_ir::{Arrange, distinct};
use tensmith_schedule::{BufferId, DeviceId, Schedule};

use self::method::{Guarded, modules};
use self::overlap::{Accesses, Running};
use super::cache::Cache;
use super::compiler::Module;
use super::driver::Gpu;
use super::queue::{CudaQueue, Launcher};
use crate::device::{Code, DeviceError, Frame, Queue, SizeId, Sizes, own_queue};

/// A GPU takes longer over this many steps than the host does to hand over the next piece.
const FIRST_PIECE_STEPS: usize = 32;
const PIECE_GROWTH: usize = 4;

pub(super) struct CudaCode {
    gpu: &'static Gpu,
    /// The methods of each of [`Schedule::all_steps`]; none for a step that is not this device's computation.
    steps: Vec<Vec<Guarded>>,
    accesses: Vec<Accesses>,
    /// The buffers on this device.
    buffers: Vec<BufferId>,
    /// The sizes whose values a recorded graph holds.
    recorded_sizes: Vec<SizeId>,
    /// Whether any function loads a size from memory.
    loads_sizes: bool,
}

impl CudaCode {
    pub fn compile(
        gpu: &'static Gpu,
        schedule: &Schedule,
        id: DeviceId,
        sizes: &mut Sizes,
    ) -> Result<CudaCode, DeviceError> {
        let positions = Positions::of(schedule);
        let mut steps: Vec<Vec<Guarded>> = Vec::new();
        let early = early_steps(schedule);
        for (step, is_early) in schedule.all_steps().zip(early) {
            if step.device != id || !step.action.is_computation() {
                steps.push(Vec::new());
                continue;
            }
            let mut routines = Routine::of_step(schedule, step)
                .ok_or_else(|| gpu.failed(format!("it cannot run `{}`", schedule.describe(step))))?;
            if is_early {
                routines.iter_mut().for_each(|(_, routine)| routine.let_next_start_early());
            }
            steps.push(
                routines
                    .into_iter()
                    .map(|(guards, routine)| Guarded::new(gpu, &guards, routine, &positions, sizes))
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
        let methods = || steps.iter().flatten();
        let varies = |size: &SizeId| sizes.dims()[size.0].as_const().is_none();
        let mut recorded_sizes: Vec<SizeId> =
            methods().flat_map(Guarded::recorded_sizes).filter(varies).collect();
        recorded_sizes.arrange_by_key(|size| size.0);
        recorded_sizes.dedup();
        let loads_sizes = methods().any(Guarded::loads_sizes);
        let accesses = schedule.all_steps().map(|step| Accesses::of(schedule, step)).collect();
        Ok(CudaCode { gpu, steps, accesses, buffers, recorded_sizes, loads_sizes })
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
        let has_checks = |&step: &usize| modules(&self.steps[step]).any(|module| module.function.has_checks);
        let checks_end = steps.clone().rfind(has_checks).map(|last| last + 1);
        queue.begin(checks_end.is_some())?;
        if self.loads_sizes {
            queue.upload_sizes(frame.sizes)?;
        }
        let pieces = if queue.is_captured { vec![steps] } else { pieces(steps, checks_end) };
        for piece in pieces {
            // SAFETY: the caller vouches for the frame, and the context is entered.
            unsafe { self.launch_piece(piece.clone(), frame, queue) }?;
            if Some(piece.end) == checks_end {
                queue.mark_end_of_checks()?;
            }
        }
        Ok(())
    }
}

impl CudaCode {
    /// # Safety
    /// As for [`Code::launch`], with the context entered and the queue begun.
    unsafe fn launch_piece(
        &self,
        steps: Range<usize>,
        frame: Frame<'_>,
        queue: &mut CudaQueue,
    ) -> Result<(), DeviceError> {
        let method_of = |step: usize| {
            let holding = self.steps[step].iter().position(|method| method.holds(frame));
            holding.expect("the step is this device's, and its last method has no guards")
        };
        let launch_each = |launcher: &mut Launcher| {
            let mut running = Running::default();
            for step in steps.clone() {
                let method = &self.steps[step][method_of(step)];
                // SAFETY: this is the caller's promise, and the guards hold.
                unsafe { method.start(frame, (step, &self.accesses[step]), &mut running, launcher) }?;
            }
            Ok(())
        };
        if steps.len() == 1 && modules(&self.steps[steps.start]).nth(1).is_none() {
            return launch_each(&mut queue.launcher);
        }
        let place = [steps.start as u64, steps.end as u64, queue.launcher.sizes_address()];
        let addresses = self.buffers.iter().map(|buffer| frame.buffers[buffer.0].address);
        let sizes = self.recorded_sizes.iter().map(|size| frame.sizes[size.0] as u64);
        let methods = steps.clone().map(|step| method_of(step) as u64);
        queue.replay(place.into_iter().chain(addresses).chain(sizes).chain(methods), &launch_each)
    }
}

/// Cuts a series into the pieces that are each one graph. A graph starts only when the host has handed over all of it,
/// so the first is short. One ends with the last check, which is all that the host has to wait for.
fn pieces(steps: Range<usize>, checks_end: Option<usize>) -> Vec<Range<usize>> {
    let mut ends = Vec::from_iter(checks_end.filter(|&end| steps.end - end >= FIRST_PIECE_STEPS));
    let (mut end, mut length) = (steps.start, FIRST_PIECE_STEPS);
    while end + 2 * length <= steps.end {
        end += length;
        length *= PIECE_GROWTH;
        ends.push(end);
    }
    ends.push(steps.end);
    let ends = distinct(ends);
    let starts = [steps.start].into_iter().chain(ends.iter().copied());
    starts.zip(&ends).map(|(start, &end)| start..end).collect()
}

#[cfg(test)]
mod tests {
    use super::pieces;

    #[test]
    fn pieces_grow_and_one_ends_with_the_checks() {
        assert_eq!(pieces(5..40, Some(30)), vec![5..40; 1]);
        assert_eq!(pieces(0..200, None), [0..32, 32..200]);
        assert_eq!(pieces(0..500, Some(2)), [0..2, 2..32, 32..160, 160..500]);
    }
}
