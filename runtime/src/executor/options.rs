//! The settings of a program and of one run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::RunError;

/// How much memory a program may take.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The most that the weights and one instance may need on each device, in the order of the
    /// schedule's targets. Where there is no entry, the device's capacity is the limit.
    pub memory_bytes: Vec<Option<u64>>,
    /// The most workspace that is kept between runs, over all threads and devices.
    pub idle_bytes: u64,
    /// Whether weights with equal bytes share what is prepared from them, though they are separate tensors.
    pub shares_equal_weights: bool,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { memory_bytes: Vec::new(), idle_bytes: 1 << 30, shares_equal_weights: false }
    }
}

/// The settings of one run.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunOptions<'a> {
    /// Values for symbols, such as those that are in no input's shape.
    pub dims: &'a [(&'a str, i64)],
    /// Stops the run at the next step or iteration.
    pub cancel: Option<&'a CancelToken>,
    /// Stops the run at the first step or iteration after this time.
    pub deadline: Option<Instant>,
}

impl RunOptions<'_> {
    #[inline]
    pub(super) fn may_go_on(&self) -> Result<(), RunError> {
        if self.cancel.is_some_and(CancelToken::is_cancelled) {
            Err(RunError::Cancelled)
        } else if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            Err(RunError::DeadlinePassed)
        } else {
            Ok(())
        }
    }
}

/// Lets one thread stop the runs of others. Clones are the same token.
#[derive(Clone, Default)]
pub struct CancelToken {
    cancelled: Arc<AtomicBool>,
    condition: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl std::fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CancelToken").field(&self.cancelled).finish()
    }
}

impl CancelToken {
    /// A token that is not cancelled.
    pub fn new() -> CancelToken {
        CancelToken::default()
    }

    /// A token that is also cancelled while `condition` holds. A run asks before each step, on the
    /// thread that started it, so the condition must be quick.
    pub fn when(condition: impl Fn() -> bool + Send + Sync + 'static) -> CancelToken {
        CancelToken { condition: Some(Arc::new(condition)), ..CancelToken::default() }
    }

    /// Makes every run that has this token fail, until [`CancelToken::reset`].
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// Lets runs go on again.
    pub fn reset(&self) {
        self.cancelled.store(false, Relaxed);
    }

    /// Whether runs are to stop.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed) || self.condition.as_ref().is_some_and(|holds| holds())
    }
}
