//! Lets Python's signal handlers run while Rust works, so that Ctrl-C raises `KeyboardInterrupt`.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tensmith::CancelToken;

use crate::error::OutOfMemoryError;

/// Taking the GIL can cost a switch interval of 5 ms, so it is done much less often than that.
const INTERVAL: Duration = Duration::from_millis(100);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Does `work` without the GIL, with a token that is cancelled once a handler raises.
pub fn cancelling<T: Send>(py: Python<'_>, work: impl FnOnce(&CancelToken) -> T + Send) -> PyResult<T> {
    let watch = Arc::new(Mutex::new(Watch { due: Instant::now() + INTERVAL, raised: None }));
    let polled = watch.clone();
    let token = CancelToken::when(move || polled.try_lock().is_ok_and(|mut watch| watch.poll()));
    let result = py.detach(|| work(&token));
    let raised = watch.lock().unwrap_or_else(PoisonError::into_inner).raised.take();
    raised.map_or(Ok(result), Err)
}

struct Watch {
    due: Instant,
    raised: Option<PyErr>,
}

impl Watch {
    /// Whether a handler has raised an exception.
    fn poll(&mut self) -> bool {
        if self.raised.is_none() && Instant::now() >= self.due {
            self.raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            self.due = Instant::now() + INTERVAL;
        }
        self.raised.is_some()
    }
}

/// Does `work`, which cannot be stopped, on another thread. If a handler raises, it finishes unheeded.
pub fn abandoning<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = channel();
    let worker = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(work())));
    let worker = worker.map_err(|cause| {
        OutOfMemoryError::new_err(format!(
            "cannot start a thread: {cause}\nhelp: raise the limit on memory or threads"
        ))
    })?;
    py.detach(move || {
        loop {
            match receiver.recv_timeout(INTERVAL) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(RecvTimeoutError::Disconnected) => {
                    std::panic::resume_unwind(worker.join().expect_err("only a panic sends nothing"))
                }
            }
        }
    })
}
