//! Lets Python's signal handlers run while Rust works, so that Ctrl-C raises `KeyboardInterrupt`.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// Taking the GIL can cost a switch interval of 5 ms, so it is done much less often than that.
const INTERVAL: Duration = Duration::from_millis(100);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Looks for signals on behalf of work that asks often whether to stop.
pub struct Watch {
    due: Mutex<Instant>,
    raised: OnceLock<PyErr>,
}

impl Watch {
    pub fn new() -> Watch {
        Watch { due: Mutex::new(Instant::now() + INTERVAL), raised: OnceLock::new() }
    }

    /// Whether a handler has raised an exception.
    pub fn should_stop(&self) -> bool {
        if let Ok(mut due) = self.due.try_lock()
            && Instant::now() >= *due
        {
            if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
                self.raised.get_or_init(|| raised);
            }
            *due = Instant::now() + INTERVAL;
        }
        self.raised.get().is_some()
    }

    /// Passes on what a handler raised.
    pub fn finish(self) -> PyResult<()> {
        self.raised.into_inner().map_or(Ok(()), Err)
    }
}

/// Does `work`, which cannot be stopped, on another thread. If a handler raises, it finishes unheeded.
pub fn abandoning<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = channel();
    let worker =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(work())))?;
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
