//! The settings of the builder's larger ops: convolution, pooling, resizing, rotary positions and control flow.
//!
//! The ops themselves are methods of [`Expr`](crate::Expr) and [`Builder`](crate::Builder). Images have their
//! channels first, `[batch, channels, spatial..]`, and weights are laid out as PyTorch saves them. The compiler
//! chooses the layouts in memory.
//!
//! # Convolution, pooling and resizing
//!
//! ```
//! use tensmith::layers::{ConvSpec, Filter, PoolAxis, ResizeAxis, ResizeSpec, Slide};
//! use tensmith::{DType, Model, dims};
//!
//! let model = Model::build(|g| {
//!     let image = g.input("image", DType::F32, dims!["batch", 3, 32, 32]);
//!     let filters = g.input("filters", DType::F32, [8, 3, 3, 3]);
//!     let statistics = ["gain", "shift", "mean", "variance"].map(|name| g.input(name, DType::F32, [8]));
//!
//!     let features = image.conv(filters, None, ConvSpec::new([Slide::new(1, 1); 2], DType::F32));
//!     let features = features.batch_norm(statistics, 1e-5).clamp(0.0, 6.0);
//!     let small = features.max_pool(&[PoolAxis::new(2, Slide::new(2, 0)); 2]);
//!     let sizes = [ResizeAxis::new(2, 24), ResizeAxis::new(3, 40)];
//!     g.output("small", small);
//!     g.output("resized", small.resize(&sizes, ResizeSpec::new(Filter::Linear)));
//! })?;
//! assert_eq!(model.outputs()[0].to_string(), "small: f32[batch, 8, 16, 16]");
//! assert_eq!(model.outputs()[1].to_string(), "resized: f32[batch, 8, 24, 40]");
//! # Ok::<(), tensmith::Error>(())
//! ```
//!
//! # Rotary positions, einsum and ranking
//!
//! ```
//! use tensmith::layers::RopePairs;
//! use tensmith::{DType, Model, ReducedDim, SortOrder, dims};
//!
//! let model = Model::build(|g| {
//!     let x = g.input("x", DType::F32, dims!["length", 16]);
//!     let frequencies = (g.iota(8).cast(DType::F32) * -1.15).exp();
//!     let angles = x.positions(0).cast(DType::F32) * frequencies;
//!     let turned = x.rope(angles.cos(), angles.sin(), RopePairs::Halves);
//!
//!     let scores = g.einsum("id,jd->ij", &[turned, turned]);
//!     let (best, _indices) = scores.top_k(-1, 3, SortOrder::Descending);
//!     g.output("best", best);
//!     g.output("nearest", scores.argmax(-1, ReducedDim::Drop));
//! })?;
//! assert_eq!(model.outputs()[0].to_string(), "best: f32[length, 3]");
//! assert_eq!(model.outputs()[1].to_string(), "nearest: i64[length]");
//! # Ok::<(), tensmith::Error>(())
//! ```
//!
//! # Control flow
//!
//! ```
//! use tensmith::{DType, Model, Options, ReducedDim, TensorRef};
//!
//! let model = Model::build(|g| {
//!     let x = g.input("x", DType::F32, [2]);
//!     let is_negative = x.sum(&[0], ReducedDim::Drop).lt(0.0);
//!     let [x] = g.if_else(is_negative, [x], |_, [x]| [-x], |_, [x]| [x]);
//!     // Newton's method, for the square root.
//!     let [root] = g.iterate(20, [x], [x], |_, [guess], [x]| [(guess + x / guess) * 0.5]);
//!     g.output("root", root);
//! })?;
//! let program = tensmith::compile(model, &Options::new())?;
//! let outputs = program.run(&[("x", TensorRef::new(&[2], &[-4f32, -9.0])?)])?;
//! assert_eq!(outputs["root"].as_slice::<f32>()?, [2.0, 3.0]);
//! # Ok::<(), tensmith::Error>(())
//! ```

pub use tensmith_ir::builder::expand::{
    Arm, Coordinates, Edge, Filter, Iteration, Nearest, PadCount, PoolAxis, ResizeAxis, ResizeSpec,
    RopePairs, Rounding, Trips,
};
pub use tensmith_ir::{ConvSpec, Slide};
