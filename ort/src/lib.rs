//! An execution provider that ONNX Runtime loads as a plugin. `docs/onnxruntime.md` says how to use it.
//!
//! ```text
//! factory    the library's entry points
//! provider   one session: `claim` picks its nodes, and each `partition` of them becomes a `kernel`
//! blueprint  a partition written out as an ONNX model, whose `weights` lie apart
//! signature  the shapes that a kernel is compiled for, as declared and as runs show them
//! kernel     runs a program on ONNX Runtime's tensors
//! ```
//!
//! Invariant: a node is claimed only if its partition imports with no knowledge of any input's value. So a
//! run does not find an unsupported op, and a new input does not cause a new compilation.

pub mod abi;
mod api;
mod attributes;
mod blueprint;
mod claim;
mod factory;
mod graph;
mod hidden;
mod kernel;
mod link;
mod partition;
mod proto;
mod provider;
mod report;
mod settings;
mod signature;
mod system;
mod value;
mod weights;

pub use factory::{CreateEpFactories, ReleaseEpFactory};
pub use link::Link;
pub use report::{LeftNode, Report};

type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call from ONNX Runtime failed.
#[derive(Debug, thiserror::Error)]
enum Error {
    /// A call into ONNX Runtime failed.
    #[error("{0}")]
    Runtime(String),
    /// ONNX Runtime holds something that the plugin cannot hand to tensmith.
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    Setting(String),
    #[error("internal error: {0}")]
    Panic(String),
    #[error(transparent)]
    Tensmith(#[from] tensmith::Error),
}

impl From<tensmith::TensorError> for Error {
    fn from(error: tensmith::TensorError) -> Error {
        Error::Tensmith(error.into())
    }
}
