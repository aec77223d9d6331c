//! Why a program could not be loaded or run.

use tensmith_ir::{DimError, TensorError};
use tensmith_schedule::Schedule;
use tensmith_schedule::kernel::InstrKind;

use crate::device::DeviceError;

/// Why a program could not be loaded or run. After any of these it can be run again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum RunError {
    /// `kind` is `input`, `output`, `state` or `dim`.
    #[error("the program has no {kind} `{name}`\nhelp: it has {known}")]
    UnknownName { kind: &'static str, name: String, known: String },
    #[error("input `{name}` is missing\nhelp: pass a tensor of {expected}")]
    Missing { name: String, expected: String },
    #[error("{kind} `{name}` is given twice")]
    Repeated { kind: &'static str, name: String },
    #[error("{kind} `{name}` must be {expected}, but is {given}\nhelp: {help}")]
    Mismatch { kind: &'static str, name: String, expected: String, given: String, help: String },
    #[error("input `{name}`: {source}")]
    InputSize { name: String, source: DimError },
    #[error(transparent)]
    Dim(#[from] DimError),
    #[error(
        "index {index} is out of range for an axis of size {size}, at node `{node}`\nhelp: check the inputs that the index comes from"
    )]
    IndexOutOfRange { node: String, index: i64, size: i64 },
    #[error(
        "an integer is divided by zero, at node `{node}`\nhelp: check the inputs that the divisor comes from"
    )]
    DivisionByZero { node: String },
    #[error("node `{node}`: {cause}")]
    ControlFlow { node: String, cause: String },
    #[error("the run was cancelled")]
    Cancelled,
    #[error("the run passed its deadline")]
    DeadlinePassed,
    #[error(
        "the program needs {needed} bytes on {device}, and the limit is {limit}, of which {free} are free\nhelp: use smaller inputs, or raise the memory limit"
    )]
    OverLimit { device: String, needed: u64, limit: u64, free: u64 },
    #[error("the program has state, which belongs to an instance\nhelp: make an instance, and run that")]
    NeedsInstance,
    #[error(
        "the program was compiled for tensors on the device\nhelp: upload them, and use `Instance::run_on_device`"
    )]
    NeedsDeviceTensors,
    #[error(
        "a workspace of {given} bytes is too small for these inputs\nhelp: ask `Instance::workspace_bytes`"
    )]
    SmallWorkspace { given: u64 },
    #[error("the schedule cannot be loaded: {0}")]
    BadSchedule(String),
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error(transparent)]
    Device(DeviceError),
}

impl From<DeviceError> for RunError {
    fn from(error: DeviceError) -> RunError {
        RunError::Device(error)
    }
}

impl RunError {
    /// The error, with a fault of a step put in the terms of the user's model.
    #[cold]
    pub(super) fn located_in(self, schedule: &Schedule) -> RunError {
        let RunError::Device(DeviceError::FailedCheck { step, instr, index, size }) = self else {
            return self;
        };
        let Some(launch) = schedule.all_steps().nth(step).and_then(|step| step.action.launch()) else {
            return self;
        };
        let Some((_, node)) = launch.checks.iter().find(|(check, _)| check.0 == instr) else { return self };
        let node = node.to_string();
        match schedule.kernels[launch.kernel.0].body[instr].kind {
            InstrKind::CheckedDivisor(_) => RunError::DivisionByZero { node },
            _ => RunError::IndexOutOfRange { node, index, size },
        }
    }

    #[cold]
    pub(super) fn unknown<'a>(
        kind: &'static str,
        name: &str,
        known: impl Iterator<Item = &'a str>,
    ) -> RunError {
        const SHOWN: usize = 12;
        let mut known: Vec<String> = known.take(SHOWN + 1).map(|name| format!("`{name}`")).collect();
        if let Some(more) = known.get_mut(SHOWN) {
            *more = "and more".into();
        }
        RunError::UnknownName {
            kind,
            name: name.into(),
            known: if known.is_empty() { "none".into() } else { known.join(", ") },
        }
    }
}
