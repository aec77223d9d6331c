//! Picks each product's method by timing its rivals, on buffers of the trial's own.
//!
//! Invariant: a trial that cannot be held, as for want of memory, leaves the cost model's choice.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tensmith_codegen::cuda::{Positions, Routine};
use tensmith_schedule::{Action, Contraction, Schedule, Step};

use super::method::{Guarded, modules};
use super::overlap::{Accesses, Running};
use crate::device::cuda::cache::{Cache, Key};
use crate::device::cuda::compiler::{Module, toolchain_key};
use crate::device::cuda::driver::Gpu;
use crate::device::cuda::queue::{CudaQueue, Launcher};
use crate::device::{Contents, DeviceError, DeviceSlice, Frame, Queue, Sizes};

/// A rival must take less than this share of the estimated best's time, so that noise decides nothing.
const WINNING_SHARE: f64 = 0.97;
/// Launches are timed in batches of about this length, against which waiting for the GPU costs little.
const BATCH_TIME: Duration = Duration::from_millis(2);
const MOST_BATCH_LAUNCHES: u32 = 50;
/// Each contender has a batch in each round, so a drift of the clock rate touches them all.
const ROUNDS: usize = 5;

/// The methods for one step, with their names. The first is the cost model's.
struct Contest<'s> {
    position: usize,
    step: &'s Step,
    names: Vec<String>,
    methods: Vec<Guarded>,
    key: Key,
}

/// Replaces the methods of those of `steps` that have rivals.
pub(super) fn tune(
    gpu: &'static Gpu,
    schedule: &Schedule,
    steps: &mut [Vec<Guarded>],
    sizes: &mut Sizes,
    cache: &Cache,
) {
    let mut contests = Vec::new();
    for (position, step) in schedule.all_steps().enumerate().skip(schedule.prepare.len()) {
        if let Action::Contraction(contraction) = &step.action
            && !contraction.rivals.is_empty()
            && !steps[position].is_empty()
        {
            contests.push(Contest::new(gpu, schedule, (position, step), contraction, sizes));
        }
    }
    let recalled = |contest: &Contest<'_>| {
        let name = cache.get(contest.key)?;
        Some((contest.key, contest.names.iter().position(|own| own.as_bytes() == name)?))
    };
    let mut winners: FxHashMap<Key, usize> = contests.iter().filter_map(recalled).collect();
    let open = contests.iter().filter(|contest| !winners.contains_key(&contest.key));
    // A rival that does not compile fails in its trial, and drops out.
    let _ = Module::load_all(open.flat_map(|contest| modules(&contest.methods)).collect(), Some(cache));

    for mut contest in contests {
        if !winners.contains_key(&contest.key)
            && let Some(winner) = contest.hold(gpu, schedule, sizes)
        {
            cache.put(contest.key, contest.names[winner].as_bytes());
            winners.insert(contest.key, winner);
        }
        if let Some(&winner) = winners.get(&contest.key) {
            steps[contest.position] = vec![contest.methods.swap_remove(winner)];
        }
    }
}

impl<'s> Contest<'s> {
    fn new(
        gpu: &'static Gpu,
        schedule: &Schedule,
        (position, step): (usize, &'s Step),
        contraction: &Contraction,
        sizes: &mut Sizes,
    ) -> Contest<'s> {
        let mut names = Vec::new();
        let mut methods = Vec::new();
        for choice in contraction.methods.iter().chain(&contraction.rivals) {
            if let Some(routine) = Routine::of_choice(schedule, contraction, choice) {
                names.push(format!("{:?}", choice.method));
                methods.push(Guarded::new(gpu, &[], routine, &Positions::default(), sizes));
            }
        }
        // Equal layers lie in other buffers, but have the same sources and layouts.
        let product = &contraction.product;
        let layouts = product.loads().map(|load| format!("{:?} {:?}", load.layout, load.encoding));
        let sources = modules(&methods).map(|module| module.function.source());
        let machine = format!("{} multiprocessors, {} bytes", gpu.multiprocessors, gpu.capacity_bytes);
        let parts: Vec<String> = [machine].into_iter().chain(layouts).chain(sources).collect();
        let key = toolchain_key(gpu, parts.iter().chain(&names).map(String::as_str));
        Contest { position, step, names, methods, key }
    }

    /// The position of the fastest method.
    fn hold(&self, gpu: &'static Gpu, schedule: &Schedule, sizes: &Sizes) -> Option<usize> {
        let mut buffers = vec![DeviceSlice::default(); schedule.buffers.len()];
        let mut memories = Vec::new();
        for buffer in schedule.touches(self.step) {
            let bytes = u64::try_from(schedule.buffers[buffer.0].size_bytes().as_const()?).ok()?;
            let memory = gpu.allocate(bytes, Contents::Zeros).ok()?;
            buffers[buffer.0] = memory.slice();
            memories.push(memory);
        }
        let values: Vec<i64> = sizes.dims().iter().map(|size| size.as_const().unwrap_or(0)).collect();
        let frame = Frame { buffers: &buffers, sizes: &values };
        let _entered = gpu.enter().ok()?;
        let mut queue = CudaQueue::new(gpu).ok()?;
        let mut time =
            |contender: usize, launches: u32| self.time(contender, launches, frame, &mut queue).ok();

        // The first launch also loads what it needs.
        time(0, 1)?;
        let launches = (BATCH_TIME.div_duration_f64(time(0, 1)?) as u32).clamp(1, MOST_BATCH_LAUNCHES);
        let mut best = vec![Some(Duration::MAX); self.methods.len()];
        for _ in 0..ROUNDS {
            for (contender, best) in best.iter_mut().enumerate() {
                *best = best.and_then(|best| Some(best.min(time(contender, launches)?)));
            }
        }
        let to_beat = best[0]?.mul_f64(WINNING_SHARE);
        let finishers = best.iter().enumerate().filter_map(|(contender, time)| Some(((*time)?, contender)));
        Some(finishers.filter(|&(time, _)| time < to_beat).min().map_or(0, |(_, contender)| contender))
    }

    /// The time of a batch, which from its second turn on is a CUDA graph. The context is entered.
    fn time(
        &self,
        contender: usize,
        launches: u32,
        frame: Frame<'_>,
        queue: &mut CudaQueue,
    ) -> Result<Duration, DeviceError> {
        let method = &self.methods[contender];
        // SAFETY: the frame has each buffer that the step touches at its full size, and a step with rivals
        // has neither guards nor sizes that vary.
        let launch = |launcher: &mut Launcher| unsafe {
            (0..launches).try_for_each(|_| {
                method.start(frame, (self.position, &Accesses::default()), &mut Running::default(), launcher)
            })
        };
        queue.begin(method.modules().any(|module| module.function.has_checks))?;
        let start = Instant::now();
        let launched = queue.replay([contender as u64, launches.into()].into_iter(), &launch);
        queue.finish().and(launched)?;
        Ok(start.elapsed())
    }
}
