//! The tensor IR of tensmith: types, graphs, the text form and the reference interpreter.
//!
//! Invariant: nothing here knows how anything is made fast. The interpreter is the specification.

#![forbid(unsafe_code)]

mod blocks;
pub mod builder;
mod case;
pub mod dim;
mod dtype;
pub mod fork;
mod graph;
mod handles;
mod infer;
pub mod interpret;
mod op;
mod pointwise;
pub mod registry;
mod run;
mod scalar;
mod setting;
mod sort;
mod specialise;
mod tensor;
pub mod text;
mod verify;
mod view;

pub use blocks::BlockFormat;
pub use builder::expand::NanRows;
pub use builder::{BuildError, Builder, Expr, IntoExpr, ReducedDim};
pub use case::Case;
pub use dim::{Answer, Bindings, Dim, DimCheck, DimError, Relation, Symbol};
pub use dtype::DType;
pub use graph::{Graph, Node, Origins, Output, Type, Value};
pub use handles::{Constant, Region};
pub use infer::{MAX_RANK, TypeError};
pub use op::{AttentionSpec, Branches, ConvSpec, Input, LoopSpec, Op, Slide, SortOrder};
pub use pointwise::{BinaryOp, CompareOp, Domain, ReduceOp, UnaryOp};
pub use run::{PointwiseRun, Trend};
pub use scalar::{Real, Scalar};
pub use setting::{DeviceKind, GpuKind, Numerics, Refusal};
pub use sort::{Arrange, distinct};
pub use tensor::{
    BytesIdentity, Element, Recycler, SharedBytes, StoredBytes, Tensor, TensorError, TensorMut, TensorRef,
};
pub use verify::{MAX_NESTING, VerifyError};
pub use view::{AxisMaps, Layer, Span, View, Window, WindowAxis, contiguous_strides};
