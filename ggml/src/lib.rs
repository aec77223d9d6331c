//! A ggml back end that runs llama.cpp's graphs on tensmith. `docs/ggml.md` says how to use it.
//!
//! ```text
//! plugin     the C entry points; asks `batch` and `ops` whether to claim a node
//! segment    cuts a graph where memory is written and read back, and describes each piece
//! recipe     that description, with symbolic `sizes`: a cache key, and the source of a model
//! programs   compiles recipes, and forgets those whose `weights` changed
//! transfer   runs a program on ggml's memory
//! ```
//!
//! Invariant: the plugin owns no tensor. Everything lives in ggml's host buffers, so any node can
//! go to ggml's own CPU back end with no copy.

pub mod abi;
mod backend;
mod batch;
mod borrowed;
mod graph;
mod host;
mod ops;
mod plugin;
mod programs;
mod recipe;
mod report;
mod segment;
mod settings;
mod sizes;
mod system;
mod tensor;
#[cfg(test)]
mod tests;
mod transfer;
mod views;
mod weights;

pub use plugin::ggml_backend_init;

/// Why a graph could not be computed.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("node `{node}` ({op}) was not claimed: {refusal}\nhelp: ask `ggml_backend_supports_op` first")]
    Unclaimed { node: String, op: &'static str, refusal: ops::Refusal },
    #[error("tensor `{0}` has no memory on the host\nhelp: allocate the graph before computing it")]
    Unallocated(String),
    #[error("node `{node}` sets row {index}, but its destination has {rows}")]
    RowOutOfRange { node: String, index: i64, rows: usize },
    #[error(transparent)]
    Tensor(#[from] tensmith::TensorError),
    #[error(transparent)]
    Tensmith(#[from] tensmith::Error),
}
