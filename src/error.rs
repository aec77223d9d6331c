//! The one error type of the public API.

use std::fmt;
use std::path::Path;

use tensmith_ir::{BuildError, DimError, TensorError};
use tensmith_onnx::ImportError;
use tensmith_patterns::RuleError;
use tensmith_runtime::pool::PoolError;
use tensmith_runtime::{DeviceError, RunError};

/// A result whose error is tensmith's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something could not be done. The message names the place, the cause and, where there is one,
/// the remedy. Whatever returned the error remains usable.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    node: Option<Box<str>>,
}

/// What an [`Error`] is about, for callers that treat some differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The model is malformed or ill-typed.
    Model,
    /// The model is valid, but uses something that tensmith or the device lacks.
    Unsupported,
    /// A rule is malformed, or there is none of that name.
    Rule,
    /// The options do not fit the model or each other.
    Options,
    /// A tensor has the wrong name, dtype or shape, or its file is malformed.
    Input,
    /// The data held an index out of range.
    Index,
    /// The data held an integer divisor of 0.
    DivisionByZero,
    /// A device is missing or failed.
    Device,
    /// More memory is needed than there is, or than a limit allows.
    OutOfMemory,
    /// The run was cancelled.
    Cancelled,
    /// The run's deadline passed.
    DeadlinePassed,
}

impl Error {
    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The node of an ONNX model that could not be imported, if one is to blame. A node that has no name goes
    /// by that of its first output.
    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error { kind, message: message.to_string().into(), node: None }
    }

    pub(crate) fn io(verb: &str, path: &Path, cause: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Io, format!("cannot {verb} {}: {cause}", path.display()))
    }

    pub(crate) fn reading(path: &Path, cause: std::io::Error) -> Error {
        let is_memory = cause.kind() == std::io::ErrorKind::OutOfMemory;
        let kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Io };
        Error { kind, ..Error::io("read", path, cause) }
    }

    /// For a `name` that is not among the `known` names of its sort.
    pub(crate) fn unknown<'a>(sort: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
        let known: Vec<String> = known.map(|name| format!("`{name}`")).collect();
        let help =
            if known.is_empty() { "there are none".into() } else { format!("use {}", known.join(", ")) };
        Error::new(ErrorKind::Options, format!("there is no {sort} named `{name}`\nhelp: {help}"))
    }
}

/// The message, so that `unwrap` and a `main` that returns the error print it readably.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<BuildError> for Error {
    fn from(error: BuildError) -> Error {
        Error::new(ErrorKind::Model, error)
    }
}

impl From<TensorError> for Error {
    fn from(error: TensorError) -> Error {
        let kind = match error {
            TensorError::TooLarge { .. } => ErrorKind::OutOfMemory,
            TensorError::Unreadable { .. } => ErrorKind::Io,
            _ => ErrorKind::Input,
        };
        Error::new(kind, error)
    }
}

/// An error of one of the crates that are not stable, which no user meets as it is.
trait Internal: fmt::Display {
    fn kind(&self) -> ErrorKind;

    fn blamed_node(&self) -> Option<&str> {
        None
    }
}

#[doc(hidden)]
impl<Cause: Internal> From<Cause> for Error {
    fn from(cause: Cause) -> Error {
        Error { node: cause.blamed_node().map(Box::from), ..Error::new(cause.kind(), cause) }
    }
}

impl Internal for ImportError {
    fn kind(&self) -> ErrorKind {
        match self {
            ImportError::Unsupported(_) => ErrorKind::Unsupported,
            ImportError::NeedsInputs { .. } => ErrorKind::Input,
            ImportError::OutOfMemory { .. } | ImportError::Data(TensorError::TooLarge { .. }) => {
                ErrorKind::OutOfMemory
            }
            ImportError::Data(_) => ErrorKind::Io,
            _ => ErrorKind::Model,
        }
    }

    fn blamed_node(&self) -> Option<&str> {
        self.node()
    }
}

macro_rules! kinds {
    ($($source:ty { $($pattern:pat => $kind:ident),* $(,)? })*) => { $(
        impl Internal for $source {
            fn kind(&self) -> ErrorKind {
                match self { $($pattern => ErrorKind::$kind),* }
            }
        }
    )* };
}

kinds! {
    DimError { _ => Input }
    PoolError { PoolError::Size(_) => Options, PoolError::Spawn(_) => OutOfMemory }
    RuleError { _ => Rule }
    DeviceError { DeviceError::OutOfMemory { .. } => OutOfMemory, _ => Device }
    RunError {
        RunError::IndexOutOfRange { .. } => Index,
        RunError::DivisionByZero { .. } => DivisionByZero,
        RunError::Cancelled => Cancelled,
        RunError::DeadlinePassed => DeadlinePassed,
        RunError::OverLimit { .. } | RunError::Device(DeviceError::OutOfMemory { .. }) => OutOfMemory,
        RunError::Device(_) => Device,
        RunError::Tensor(TensorError::TooLarge { .. }) => OutOfMemory,
        RunError::Tensor(TensorError::Unreadable { .. }) => Io,
        _ => Input,
    }
}
