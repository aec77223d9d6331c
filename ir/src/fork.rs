//! State that threads share, and that a forked child can go on using.
//!
//! A child has only the thread that forked, so a lock that any other held would stay locked for good.
//! Invariant: a fork waits until no [`Delay`] exists, and shared state changes only under one, or is
//! left behind by the child. The runtime has the system call [`before`] and the two `after` functions.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::thread::yield_now;

/// How many delays exist, or [`FORKING`].
static DELAYS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = usize::MAX;
/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Keeps other threads from forking while it lives, which should not be long. Delays may nest.
#[must_use]
pub struct Delay(());

/// Waits for any fork that is under way, and holds off the next.
pub fn delay() -> Delay {
    while DELAYS.fetch_update(Acquire, Relaxed, |count| (count != FORKING).then(|| count + 1)).is_err() {
        yield_now();
    }
    Delay(())
}

impl Drop for Delay {
    fn drop(&mut self) {
        DELAYS.fetch_sub(1, Release);
    }
}

/// To be called before a fork.
pub extern "C" fn before() {
    while DELAYS.compare_exchange_weak(0, FORKING, Acquire, Relaxed).is_err() {
        yield_now();
    }
}

/// To be called in the parent after a fork.
pub extern "C" fn after_in_parent() {
    DELAYS.store(0, Release);
}

/// To be called in the child after a fork.
pub extern "C" fn after_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    DELAYS.store(0, Release);
}

/// A mutex that no fork finds locked. A panic does not poison it.
#[derive(Debug, Default)]
pub struct Lock<T>(Mutex<T>);

/// Access to the value of a [`Lock`].
pub struct Guard<'a, T> {
    // Dropped first, so that the mutex is free by the time a fork can happen.
    value: MutexGuard<'a, T>,
    _delay: Delay,
}

impl<T> Lock<T> {
    /// A lock around `value`.
    pub const fn new(value: T) -> Lock<T> {
        Lock(Mutex::new(value))
    }

    /// Waits for the value.
    pub fn lock(&self) -> Guard<'_, T> {
        let delay = delay();
        Guard { value: self.0.lock().unwrap_or_else(PoisonError::into_inner), _delay: delay }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// As [`OnceLock::get_or_init`], but no fork finds the value half made.
pub fn get_or_init<T>(cell: &OnceLock<T>, make: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let _delay = delay();
        cell.get_or_init(make)
    })
}

/// A static that is made on first use, and that no fork finds half made.
pub struct Lazy<T> {
    cell: OnceLock<T>,
    make: fn() -> T,
}

impl<T> Lazy<T> {
    /// The value that `make` will give.
    pub const fn new(make: fn() -> T) -> Lazy<T> {
        Lazy { cell: OnceLock::new(), make }
    }
}

impl<T> Deref for Lazy<T> {
    type Target = T;
    fn deref(&self) -> &T {
        get_or_init(&self.cell, self.make)
    }
}

/// A mutex whose value starts afresh in a child. Unlike a [`Lock`], it writes to nothing that the whole
/// process shares, so it suits the path of a warm run.
pub struct PerProcess<T: Default> {
    generation: u64,
    value: Mutex<T>,
    in_child: OnceLock<Box<PerProcess<T>>>,
}

impl<T: Default> PerProcess<T> {
    /// Waits for this process's value.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let mut own = self;
        while own.generation != GENERATION.load(Relaxed) {
            own = get_or_init::<Box<Self>>(&own.in_child, Box::default);
        }
        own.value.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> PerProcess<T> {
        PerProcess {
            generation: GENERATION.load(Relaxed),
            value: Mutex::default(),
            in_child: OnceLock::new(),
        }
    }
}

impl<T: Default> Drop for PerProcess<T> {
    fn drop(&mut self) {
        // Only a thread that a fork left behind can hold it now, and that may have been changing the value.
        if matches!(self.value.try_lock(), Err(TryLockError::WouldBlock)) {
            std::mem::forget(std::mem::take(&mut self.value));
        }
    }
}
