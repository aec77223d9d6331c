//! The code generators of tensmith: fused kernels to machine code.
//!
//! A kernel becomes a *plan* of loops around *lane programs*. Cranelift compiles the plan, and on x86
//! its innermost vector loops are calls to the same lane programs at the processor's full width.
//!
//! Invariant: the code depends only on the kernel and the named instruction set, and a kernel's
//! results do not depend on how its points are split between calls.

pub mod backends;
mod call;
mod clif;
pub mod cuda;
mod disassemble;
mod image;
mod lane;
mod listing;
mod machine;
mod module;
mod plan;
#[cfg(test)]
mod tests;
mod wide;

use tensmith_schedule::kernel::LoopSet;

pub use call::{BoxShape, CompiledKernel, FailedCheck, KernelArgs};
pub use listing::{Listing, listing};
pub use machine::{Isa, host_isa, host_isas};
pub use module::Module;

/// Why a kernel could not be compiled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum CodegenError {
    #[error(
        "this processor lacks the instruction set {0:?}\nhelp: choose a narrower one; the least are SSE4.2 and 64-bit Arm"
    )]
    MissingIsa(Isa),
    #[error("there is no target `{name}`\nhelp: the targets are {known}")]
    UnknownTarget { name: String, known: String },
    #[error("a kernel has {0} loops, and the limit is {limit}\nhelp: reshape the tensor to fewer axes", limit = LoopSet::CAPACITY)]
    TooManyLoops(usize),
    #[error("cannot write `{path}`: {source}\nhelp: unset TENSMITH_PERF_MAP")]
    PerfMap { path: String, source: std::io::Error },
    #[error("there is no memory for {0} bytes of machine code")]
    OutOfMemory(usize),
    #[error("cannot generate machine code: {0}")]
    Backend(String),
}

impl CodegenError {
    fn backend(cause: impl ToString) -> CodegenError {
        CodegenError::Backend(cause.to_string())
    }
}
