//! The thread pool: short parallel regions, in which the calling thread takes part.
//!
//! Invariant: a region never waits for a worker to arrive, only for those that have joined to
//! leave. So a region finishes even if the workers are asleep, serving another caller, or gone
//! (as they are in a forked child). A warm region does not allocate.

mod pages;
mod scratch;
mod tasks;
mod team;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

pub use pages::Room;
pub(crate) use pages::{Arena, Pages};
pub use scratch::take_shortfall;
use scratch::{note_shortfall, with_scratch};
pub use tasks::Tasks;
use team::Team;
use tensmith_ir::fork;

/// The most threads that a pool may have.
pub const MAX_THREADS: usize = 1024;

/// Threads that run parallel regions. Any number of programs and callers may share one pool: a
/// caller that finds the workers busy runs its region by itself.
pub struct Pool {
    team: Team,
}

/// Why a [`Pool`] could not be made.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    /// The size is zero or too large.
    #[error("cannot run on {0} threads\nhelp: ask for 1 to {MAX_THREADS}")]
    Size(usize),
    /// The operating system refused a thread.
    #[error("cannot start a worker thread: {0}\nhelp: ask for fewer threads")]
    Spawn(#[from] std::io::Error),
}

impl Pool {
    /// A pool whose regions run on `threads` threads, the caller being one of them.
    pub fn new(threads: usize) -> Result<Pool, PoolError> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(PoolError::Size(threads));
        }
        Ok(Pool { team: Team::start(threads)? })
    }

    /// The process's common pool, of [`Pool::default_threads`] threads. It starts on first use.
    pub fn global() -> Result<Arc<Pool>, PoolError> {
        static GLOBAL: OnceLock<Arc<Pool>> = OnceLock::new();
        if let Some(pool) = GLOBAL.get() {
            return Ok(pool.clone());
        }
        let pool = Arc::new(Pool::new(Pool::default_threads())?);
        Ok(fork::get_or_init(&GLOBAL, || pool).clone())
    }

    /// How many threads the process may run at once, given its affinity and cgroup limits.
    pub fn default_threads() -> usize {
        std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS)
    }

    /// How many threads a region can run on, the caller included.
    pub fn threads(&self) -> usize {
        self.team.threads()
    }

    /// Calls `task(index, scratch)` once for each index below `count`, and returns when all are done.
    ///
    /// `scratch` belongs to the running thread, has `scratch_bytes` bytes of any value, and is
    /// aligned to 64 bytes. A single task runs on the caller, without touching the workers.
    /// If a task panics, the panic resumes on the caller once every thread has left the region.
    /// If there is no memory for the scratch, tasks are left out, and [`take_shortfall`] tells the caller.
    pub fn for_each(&self, count: usize, scratch_bytes: usize, task: impl Fn(usize, &mut [u8]) + Sync) {
        self.for_each_dyn(count, scratch_bytes, &task);
    }

    /// Behind `dyn`, a large task is optimized once, and not again in each layer of the loop.
    fn for_each_dyn(&self, count: usize, scratch_bytes: usize, task: &(dyn Fn(usize, &mut [u8]) + Sync)) {
        self.run(count, scratch_bytes, &|tasks, scratch| tasks.for_each(|index| task(index, scratch)));
    }

    /// Like [`Pool::for_each`], but calls `body` once on each thread that takes part, so that it can
    /// keep state from one task to the next. `body` must drain its [`Tasks`].
    pub fn run(&self, count: usize, scratch_bytes: usize, body: &(dyn Fn(Tasks<'_>, &mut [u8]) + Sync)) {
        let body = |tasks: Tasks<'_>| with_scratch(scratch_bytes, |scratch| body(tasks, scratch));
        match count {
            0 => {}
            _ if count == 1 || self.threads() == 1 => body(Tasks::alone(count)),
            _ => self.run_on_team(count, &body),
        }
    }

    /// Passes any worker's shortfall of scratch on to the caller.
    fn run_on_team(&self, count: usize, body: &(impl Fn(Tasks<'_>) + Sync)) {
        let shortfall = AtomicUsize::new(0);
        self.team.run(count, &|tasks| {
            body(tasks);
            if let Some(bytes) = take_shortfall() {
                shortfall.store(bytes, Ordering::Relaxed);
            }
        });
        if let bytes @ 1.. = shortfall.into_inner() {
            note_shortfall(bytes);
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").field("threads", &self.threads()).finish()
    }
}
