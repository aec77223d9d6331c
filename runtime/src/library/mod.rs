//! The hand-written CPU library: matmul, attention and convolution on raw pointers.
//!
//! Each algorithm is written once, over the `Simd` trait, and nearly all arithmetic happens in one
//! microkernel (`strip`). Sizes and strides count elements unless their name says bytes.
//!
//! Invariant: the order in which an output's terms are summed does not depend on how the work is
//! divided, so results do not depend on the thread count. Subnormal values count, and the
//! processor's floating-point mode is never changed.

mod attention;
mod bf16_pairs;
mod ceilings;
mod codes;
mod convert;
mod convolution;
mod double;
mod gemm;
mod integer;
mod isa;
mod matmul;
mod narrow;
mod operands;
mod product;
mod quantized;
mod simd;
mod strip;
mod subnormals;
#[cfg(test)]
mod tests;
mod weights;
mod words;

use std::sync::Arc;

use tensmith_codegen::Isa;
use tensmith_ir::DType;

pub use attention::{Attention, KeyBound, NanRows, Scorer, Scores};
pub use ceilings::Ceilings;
pub use codes::{Bands, CodedWeights, Levels, ScaledBytes};
pub use convolution::{ConvAxis, ConvMethod, ConvShape, Convolution, Filter, FilterSource, PackedFilter};
pub use isa::{has_fast_bf16, host_isa, host_supports};
pub use matmul::{Matmul, Rhs};
pub use operands::{BatchAxis, Block, Destination, Matrix};
use simd::Machine;
pub use tensmith_ir::BlockFormat;
pub use weights::{PackedWeights, Precision};

use crate::pool::{Arena, Pages, Pool, Room};

/// The library, bound to an instruction set and a thread pool. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Library {
    machine: Machine,
    pool: Arc<Pool>,
    arena: Arc<Arena>,
}

/// Why the library could not be set up, or could not pack weights.
#[derive(Debug, thiserror::Error)]
pub enum LibraryError {
    /// `TENSMITH_ISA` has an unknown value.
    #[error("TENSMITH_ISA is `{0}`\nhelp: unset it, or set it to cranelift, avx2, avx512 or neon")]
    UnknownIsa(String),
    /// The processor lacks the instruction set.
    #[error("this processor does not have {0:?}\nhelp: compile for the host's own target")]
    MissingIsa(Isa),
    /// Weights of this dtype cannot be packed.
    #[error("cannot pack weights of dtype {0}\nhelp: cast them to f32, f16, bf16, i8 or u8")]
    WeightDType(DType),
    /// There was not enough memory.
    #[error("cannot map {bytes} bytes: {source}\nhelp: free memory, or use smaller weights")]
    Memory {
        /// How much was asked for.
        bytes: usize,
        /// What the operating system said.
        source: std::io::Error,
    },
}

impl Library {
    /// The library for `isa`, which the processor must have; [`host_isa`] gives the best one.
    pub fn new(isa: Isa, pool: Arc<Pool>) -> Result<Library, LibraryError> {
        Ok(Library {
            machine: Machine::detect(isa).ok_or(LibraryError::MissingIsa(isa))?,
            pool,
            arena: Arc::default(),
        })
    }

    /// The pool that calls run on.
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// Whether one instruction adds up four products of any bytes, as VNNI and `sdot` do.
    pub fn has_byte_dot(&self) -> bool {
        self.machine.has_dot_quads()
    }

    /// The same library, which packs weights into these bytes and fails if they are too few.
    ///
    /// # Safety
    /// They are initialised and aligned to a cache line, and nothing else uses them while what is packed lives.
    pub(crate) unsafe fn packing_into(&self, start: *mut u8, len: usize) -> Library {
        // SAFETY: this is the caller's promise.
        Library { arena: Arc::new(unsafe { Arena::within(start, len) }), ..self.clone() }
    }

    /// Starts to get memory for about so many bytes of packed weights, if the pool has a thread to spare.
    pub fn make_room(&self, bytes: usize) -> Option<Room> {
        (self.pool.threads() > 1).then(|| self.arena.make_room(bytes)).flatten()
    }

    fn pages_for_weights(&self, bytes: usize) -> Result<Pages, LibraryError> {
        self.arena.zeroed(bytes, &self.pool).map_err(|source| LibraryError::Memory { bytes, source })
    }

    /// How many threads are worth using on `multiply_adds` of work.
    fn threads_for(&self, multiply_adds: usize) -> usize {
        /// About two microseconds, which is what it costs to bring in a worker and its results.
        const PER_THREAD: usize = 1 << 16;
        (multiply_adds / PER_THREAD).clamp(1, self.pool.threads())
    }
}
