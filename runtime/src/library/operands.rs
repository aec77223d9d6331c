//! How a caller describes the library's inputs and outputs.
//!
//! These are bare addresses. They own nothing and promise nothing: the library call that takes them
//! is `unsafe`, and says what must hold.

use std::ops::Range;

use tensmith_ir::DType;

/// An operand with more elements is not in the second-level caches, and is worth prefetching.
pub(super) const CACHED_ELEMENTS: usize = 1 << 18;

/// A matrix in memory. Its sizes are given by the call.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// The element in row 0 and column 0.
    pub data: *const u8,
    /// The elements' type.
    pub dtype: DType,
    /// Elements from one row to the next; may be zero or negative.
    pub row_stride: isize,
    /// Elements from one column to the next; may be zero or negative.
    pub col_stride: isize,
}

// SAFETY: only `unsafe` calls read through the pointer, and they require that nobody writes there.
unsafe impl Sync for Matrix {}

impl Matrix {
    /// A matrix whose rows of `cols` elements follow each other without gaps.
    pub fn row_major(data: *const u8, dtype: DType, cols: usize) -> Matrix {
        Matrix { data, dtype, row_stride: cols as isize, col_stride: 1 }
    }

    /// The same elements, with rows and columns exchanged.
    pub fn transposed(self) -> Matrix {
        Matrix { row_stride: self.col_stride, col_stride: self.row_stride, ..self }
    }

    /// The matrix that starts `elements` further on.
    pub(super) fn offset(self, elements: isize) -> Matrix {
        Matrix { data: self.data.wrapping_offset(elements * self.dtype.size_bytes() as isize), ..self }
    }

    /// The matrix that starts at this row and column.
    pub(super) fn at(self, row: usize, col: usize) -> Matrix {
        self.offset(row as isize * self.row_stride + col as isize * self.col_stride)
    }
}

/// An axis along which a call is repeated, for `N` operands.
#[derive(Clone, Copy, Debug)]
pub struct BatchAxis<const N: usize> {
    /// How many times.
    pub size: usize,
    /// Each operand's step, in elements; zero broadcasts.
    pub strides: [isize; N],
}

impl<const N: usize> BatchAxis<N> {
    pub(super) fn count(axes: &[Self]) -> usize {
        axes.iter().map(|axis| axis.size).product()
    }

    /// Each operand's offset in the `index`th repetition, counted in row-major order.
    pub(super) fn offsets(axes: &[Self], mut index: usize) -> [isize; N] {
        let mut offsets = [0; N];
        for axis in axes.iter().rev() {
            for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
                *offset += (index % axis.size) as isize * stride;
            }
            index /= axis.size;
        }
        offsets
    }
}

/// Where the sums of a matmul or a convolution go. They are f32, or f64 or i32 for such operands.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// Straight to memory.
    Memory {
        /// The element in row 0 and column 0.
        data: *mut u8,
        /// Elements from one row to the next.
        row_stride: isize,
        /// Elements from one column to the next.
        col_stride: isize,
    },
    /// To a function that gets each sum exactly once, in blocks that are still in cache. It is
    /// called from several threads at once, and never on an empty block.
    Epilogue {
        /// How much scratch `run` needs.
        scratch_bytes: usize,
        /// Where `run` will write, if it is known. It is only prefetched.
        target: Option<Matrix>,
        /// Finishes and stores a block, given scratch that is aligned to 64 bytes.
        run: &'a (dyn Fn(&Block, &mut [u8]) + Sync),
    },
}

// SAFETY: only `unsafe` calls write through the pointer, each thread to elements of its own.
unsafe impl Sync for Destination<'_> {}

/// Finished sums, valid until the epilogue returns.
#[derive(Clone, Debug)]
pub struct Block {
    /// The rows, counted through all batches (for a convolution: through all output pixels).
    /// A block may span batches.
    pub rows: Range<usize>,
    /// The columns.
    pub cols: Range<usize>,
    /// The sum in row `rows.start` and column `cols.start`. Columns are adjacent.
    pub tile: *const u8,
    /// Elements from one row of the tile to the next.
    pub tile_row_stride: usize,
}

impl Destination<'_> {
    pub(super) fn scratch_bytes(&self) -> usize {
        match *self {
            Destination::Memory { .. } => 0,
            Destination::Epilogue { scratch_bytes, .. } => scratch_bytes,
        }
    }
}

/// Where some sums, of 32 bits each, go in the end. Fetching those lines while the sums are made spares
/// the epilogue the wait. Nothing is read or written through it.
#[derive(Clone, Copy)]
pub(super) struct Onward {
    pub first: *const u8,
    pub row_bytes: isize,
}

impl Onward {
    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> Onward {
        Onward {
            first: self
                .first
                .wrapping_offset(self.row_bytes.wrapping_mul(row as isize))
                .wrapping_add(4 * col),
            ..self
        }
    }
}

/// A pointer that the tasks of a region share.
#[derive(Clone, Copy)]
pub(super) struct Shared<T>(pub *mut T);

// SAFETY: tasks write through it only to disjoint places, as each use explains.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub(super) fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

/// The `index`th of `parts` nearly equal pieces of `0..total`. Longer pieces come first.
pub(super) fn piece(total: usize, parts: usize, index: usize) -> Range<usize> {
    let (size, longer) = (total / parts, total % parts);
    let start = index * size + index.min(longer);
    start..start + size + usize::from(index < longer)
}

/// A row stride of at least `cols` 32-bit elements: an odd number of cache lines, so that
/// successive rows fall in different cache sets.
pub(super) fn padded_stride(cols: usize) -> usize {
    (cols.div_ceil(16) | 1) * 16
}

/// Cuts `N` buffers of 32-bit elements from a thread's scratch, each aligned to 64 bytes.
#[derive(Clone, Copy)]
pub(super) struct Buffers<const N: usize>(pub [usize; N]);

impl<const N: usize> Buffers<N> {
    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|elements| elements.next_multiple_of(16) * 4).sum()
    }

    /// The buffers, and the scratch that is left.
    pub(super) fn cut<'a>(&self, scratch: &'a mut [u8]) -> ([*mut f32; N], &'a mut [u8]) {
        let (buffers, rest) = scratch.split_at_mut(self.bytes());
        let mut next = buffers.as_mut_ptr().cast::<f32>();
        let mut take = |elements: usize| {
            let buffer = next;
            next = next.wrapping_add(elements.next_multiple_of(16));
            buffer
        };
        (self.0.map(&mut take), rest)
    }
}
