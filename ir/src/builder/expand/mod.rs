//! Ops that are not primitives, each expanded once for every importer.
//!
//! Invariant: an expansion is ordinary builder calls, so it fuses and runs on every device. Images
//! here are channels-first, `[batch, channels, spatial..]`, as in the models that importers read.

mod activations;
mod attention;
mod boxes;
mod control;
mod convolution;
mod einsum;
mod fourier;
mod heads;
mod indexing;
mod norms;
mod parallel_conv;
mod pooled_conv;
mod pooling;
mod powers;
mod quantized;
mod random;
mod resize;
mod rope;
mod sample;
mod shapes;
mod transposed;
mod windows;

pub use attention::{AttentionStages, NanRows};
pub use boxes::suppress_in_steps;
pub use control::{Arm, Iteration, Trips};
pub use pooled_conv::Direction;
pub use pooling::{PadCount, PoolAxis, Rounding};
pub use resize::{Coordinates, Nearest, ResizeAxis, ResizeSpec};
pub use rope::RopePairs;
pub use sample::{Edge, Filter};
pub use transposed::{conv_by_phases, conv_by_scattering};
pub use windows::Reduction;
