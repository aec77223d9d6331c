//! An optimizing compiler for tensor programs.
//!
//! A [`Model`] comes from an ONNX file, from text or from a [`Builder`]. [`compile`] rewrites it, fuses
//! its ops into kernels and generates their code. The [`Program`] then runs at any size, from any thread.
//!
//! ```
//! use tensmith::{Model, Options, TensorRef};
//!
//! let model = Model::parse("fn main(x: f32[n, 2], w: f32[2, 2]) { y = relu(matmul(x, w)) \n return y }")?;
//! let program = tensmith::compile(model, &Options::new())?;
//! let x = TensorRef::new(&[1, 2], &[1f32, 2.0])?;
//! let w = TensorRef::new(&[2, 2], &[1f32, -1.0, 3.0, -1.0])?;
//! let outputs = program.run(&[("x", x), ("w", w)])?;
//! assert_eq!(outputs["y"].as_slice::<f32>()?, [7.0, 0.0]);
//! # Ok::<(), tensmith::Error>(())
//! ```
//!
//! What this crate documents is stable. The crates that it is made of are not.

#![deny(unsafe_code)]

mod carry;
mod device;
mod device_tensor;
mod error;
mod explain;
mod files;
mod ggml_format;
#[cfg(feature = "download")]
pub mod hub;
mod instance;
pub mod layers;
mod model;
pub mod ops;
mod options;
mod plan;
mod profile;
mod program;
mod random;
mod rules;
mod tensors;
mod units;
mod verify;
mod versions;

pub use device::Device;
pub use device_tensor::{DeviceTensor, Stream};
pub use error::{Error, ErrorKind, Result};
pub use explain::{Explanation, Launch, Listing, MemoryUse, Processor, Refused, explain};
pub use files::{RawFile, read_text};
pub use ggml_format::GgmlFormat;
pub use half::{bf16, f16};
pub use instance::Instance;
pub use model::{Model, ValueInfo};
pub use options::{Options, ThreadPool};
pub use profile::Profile;
pub use program::{Inputs, Program, RunOptions, compile};
pub use rules::Rules;
pub use tensmith_ir::registry::Datum;
pub use tensmith_ir::{
    AttentionSpec, BlockFormat, BuildError, Builder, DType, Dim, Element, Expr, IntoExpr, Numerics, ReduceOp,
    ReducedDim, Scalar, SharedBytes, SortOrder, StoredBytes, Symbol, Tensor, TensorError, TensorMut,
    TensorRef, Type, Value, dims,
};
pub use tensmith_patterns::check::{GuardRole, RuleCheck};
pub use tensmith_runtime::CancelToken;
pub use tensors::Tensors;
#[doc(hidden)]
pub use units::{Bytes, Elapsed, counted};
pub use verify::Verification;

/// The examples in the manual are tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/api.md")]
#[doc = include_str!("../docs/rules.md")]
#[doc = include_str!("../docs/snapshots.md")]
struct Manual;

/// What a guard written in Rust sees and says. See [`Rules::with_guard`].
pub mod guard {
    pub use tensmith_ir::Refusal;
    pub use tensmith_patterns::guards::{Arguments, Facts, Parameter, User};
}
