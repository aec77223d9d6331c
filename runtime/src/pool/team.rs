//! The worker threads, and how they join and leave a region.
//!
//! Invariant: a worker touches a region's job only between joining, which it can do only while the
//! region is open, and leaving. The caller closes the region and waits for all to leave before the
//! job goes out of scope. No lock is taken, so a fork at any moment leaves the child able to run.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::tasks::{Share, Tasks};

/// A waiting thread keeps its core for this long; after that it offers the core to others.
const SPIN: Duration = Duration::from_micros(50);
/// An idle worker sleeps after this long. The gaps between a model's regions are far shorter.
const STAY_AWAKE: Duration = Duration::from_micros(500);

// The fields of `Gate::state`. Above them is the number of the region.
const JOINED: u64 = 0xffff;
/// How many seats the region has: no more than it has tasks, and none once it is closed.
const SEATS: u64 = 0x7ff * SEAT;
const SEAT: u64 = 1 << 16;
const STOP: u64 = 1 << 27;
const REGION: u64 = 1 << 28;
const _: () = assert!(super::MAX_THREADS as u64 * SEAT <= SEATS);

pub(super) struct Team {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    callers: AtomicUsize,
    busy: AtomicBool,
}

struct Shared {
    gate: Gate,
    /// One for each seat. The caller has seat 0.
    shares: Box<[Share]>,
    /// One for each worker.
    asleep: Box<[AtomicBool]>,
}

/// The cache line that idle workers watch.
#[derive(Default)]
#[repr(align(128))]
struct Gate {
    state: AtomicU64,
    job: AtomicPtr<()>,
}

struct Job<'a> {
    body: &'a (dyn Fn(Tasks<'_>) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Team {
    pub(super) fn start(threads: usize) -> std::io::Result<Team> {
        let shared = Arc::new(Shared {
            gate: Gate::default(),
            shares: (0..threads).map(|_| Share::default()).collect(),
            asleep: (1..threads).map(|_| AtomicBool::new(false)).collect(),
        });
        let mut team = Team { shared, workers: Vec::new(), callers: 0.into(), busy: false.into() };
        for seat in 1..threads {
            let shared = team.shared.clone();
            let builder = thread::Builder::new().name(format!("tensmith-{seat}"));
            team.workers.push(builder.spawn(move || shared.serve(seat))?.thread().clone());
        }
        Ok(team)
    }

    pub(super) fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    pub(super) fn run(&self, count: usize, body: &(dyn Fn(Tasks<'_>) + Sync)) {
        let job = Job { body, panic: Mutex::new(None) };
        // Once there is a caller for every core, workers could only take time from them.
        let cores_to_spare = self.callers.fetch_add(1, Relaxed) + 1 < self.threads();
        match u32::try_from(count) {
            Ok(count) if cores_to_spare && !self.busy.swap(true, Acquire) => {
                self.lead(count, &job);
                self.busy.store(false, Release);
            }
            _ => job.work(Tasks::alone(count)),
        }
        self.callers.fetch_sub(1, Relaxed);
        if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }

    fn lead(&self, count: u32, job: &Job<'_>) {
        let Shared { gate, shares, asleep } = &*self.shared;
        let shares = &shares[..shares.len().min(count as usize)];
        Share::deal(shares, count);
        gate.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        gate.state.fetch_add(REGION + shares.len() as u64 * SEAT, SeqCst);
        for (worker, asleep) in self.workers.iter().zip(asleep).take(shares.len() - 1) {
            if asleep.load(SeqCst) && asleep.swap(false, SeqCst) {
                worker.unpark();
            }
        }
        job.work(Tasks::shared(shares, 0));
        gate.state.fetch_and(!SEATS, SeqCst);
        wait(Duration::MAX, || gate.state.load(Acquire) & JOINED == 0);
    }
}

impl Drop for Team {
    /// Does not join the workers, because in a forked child they would never end.
    fn drop(&mut self) {
        self.shared.gate.state.fetch_or(STOP, SeqCst);
        self.workers.iter().for_each(Thread::unpark);
    }
}

impl Shared {
    fn serve(&self, seat: usize) {
        let (state, asleep) = (&self.gate.state, &self.asleep[seat - 1]);
        let mut seen = 0;
        loop {
            let news = || {
                let state = state.load(SeqCst);
                state / REGION != seen || state & STOP != 0
            };
            if !wait(STAY_AWAKE, news) {
                // The caller opens and then reads this flag, so one of us sees the other's write.
                asleep.store(true, SeqCst);
                if !news() {
                    thread::park();
                }
                asleep.store(false, SeqCst);
                continue;
            }
            let seats = |state: u64| ((state & SEATS) / SEAT) as usize;
            let joined = state.fetch_update(SeqCst, SeqCst, |now| (seat < seats(now)).then_some(now + 1));
            let (Ok(before) | Err(before)) = joined;
            seen = before / REGION;
            if joined.is_ok() {
                // SAFETY: the caller stored the job before it opened the region that we joined,
                // and keeps it alive until we leave, on the line after next.
                let job = unsafe { &*self.gate.job.load(Relaxed).cast::<Job<'_>>() };
                job.work(Tasks::shared(&self.shares[..seats(before)], seat));
                state.fetch_sub(1, Release);
            } else if before & STOP != 0 {
                return;
            }
        }
    }
}

impl Job<'_> {
    fn work(&self, tasks: Tasks<'_>) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.body)(tasks))) {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
        }
    }
}

/// Polls `ready` for at most `limit`, and says whether it came true.
fn wait(limit: Duration, ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > limit => return false,
            waited if waited > SPIN => thread::yield_now(),
            _ => {}
        }
    }
}
