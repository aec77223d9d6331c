//! Ops that are not primitives, each expanded once for every importer.
//!
//! Invariant: an expansion is ordinary builder calls, so it fuses and runs on every device. Images
//! here are channels-first, `[batch, channels, spatial..]`, as in the models that importers read.

mod activations;
mod control;
mod convolution;
mod einsum;
mod fourier;
mod heads;
mod indexing;
mod norms;
mod pooling;
mod powers;
mod quantized;
mod random;
mod resize;
mod sample;
mod shapes;
mod transposed;

pub use control::{Arm, Step, Trips};
pub use heads::RopePairs;
pub use pooling::{PadCount, PoolAxis, Rounding};
pub use resize::{Coordinates, Nearest, ResizeAxis, ResizeSpec};
pub use sample::{Edge, Filter};
