//! The runtime of tensmith: devices, threads, matmul, attention, convolution and the executor.
//!
//! [`Executable::load`] turns a schedule, its memory plan and one [`Device`] for each target into
//! something that runs. Invariant: every decision about *what* runs *where* was made before, and is
//! in the schedule. The runtime never falls back to another device.

pub mod device;
mod executor;
#[cfg(unix)]
mod fork;
pub mod library;
pub mod pool;

pub use device::{CpuDevice, Device, DeviceError, SoftDevice};
pub use executor::{CancelToken, Executable, Instance, Limits, Resident, RunError, RunOptions, StepProfile};

/// Whether this crate was built with optimization. Without it, products take about a hundred times as long.
pub const IS_OPTIMIZED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");
