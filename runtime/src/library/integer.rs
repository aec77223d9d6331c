//! Matmul of 8-bit integers, exact in (wrapping) i32.
//!
//! The microkernel multiplies words of A by lanes of B: four bytes by four where the processor has an
//! instruction for it (see also `narrow`), and otherwise two 16-bit values by two bytes. B is stored signed, and that
//! instruction wants one particular sign of A. An operand of the other sign is shifted by 128, and
//! the shift's share of each sum is taken out afterwards (see [`Shifts`]).

use std::ops::Range;

use tensmith_ir::DType;

use super::gemm::{Gemm, Lhs, Weights};
use super::operands::Matrix;
use super::simd::{Machine, Routine, Simd};
use super::strip::Format;
use super::weights::PackedWeights;
use super::words::Words;
use super::{Library, LibraryError};

/// The dtype that [`Simd::dot_quads`] takes for A.
const QUAD_DTYPE: DType = if cfg!(target_arch = "aarch64") { DType::I8 } else { DType::U8 };

/// A word of A whose four values are zeros that have been shifted.
pub(super) const SHIFTED_ZEROS: u32 = 0x8080_8080;

pub(super) fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

/// `read(offset, rows, to)` hands `to` every element of those rows of the batch that starts at `offset`.
pub(super) type ReadRows<'a> = dyn Fn(isize, Range<usize>, Words) + Sync + 'a;

impl Library {
    /// Runs `gemm`, whose operands are bytes and whose `k` still counts them.
    ///
    /// # Safety
    /// As for [`Library::matmul`].
    pub(super) unsafe fn integer_gemm(&self, gemm: Gemm<'_>, a: Matrix, b_dtype: DType) {
        let (machine, k) = (self.machine, gemm.k);
        let read = |offset: isize, rows: Range<usize>, to: Words| {
            // SAFETY: `gemm` asks for rows that exist, and has room for them.
            unsafe { to.copy(a.offset(offset).at(rows.start, 0), 0..rows.len(), 0..k) }
        };
        let format = machine.byte_format();
        let fill;
        let b = match gemm.b {
            Weights::Strided(b) => {
                fill = move |offset: usize, steps, cols: Range<usize>, to| {
                    let from = b.offset(offset as isize).at(0, cols.start);
                    // SAFETY: likewise.
                    unsafe { pack_panel(machine, format, from, k, steps, cols.len(), to) }
                };
                Weights::Gathered { format, granule: 1, fill: &fill }
            }
            packed => packed,
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gathered_integer_gemm(Gemm { b, ..gemm }, &read, [a.dtype, b_dtype]) }
    }

    /// The same, with `read` in place of `gemm.a`, and with weights that are packed or gathered.
    ///
    /// # Safety
    /// As for [`Library::matmul`].
    pub(super) unsafe fn gathered_integer_gemm(
        &self,
        gemm: Gemm<'_>,
        read: &ReadRows<'_>,
        [a_dtype, b_dtype]: [DType; 2],
    ) {
        let (machine, k) = (self.machine, gemm.k);
        let format =
            if let Weights::Packed(weights) = gemm.b { weights.format } else { machine.byte_format() };
        let shifts = Shifts { a: format != Format::Pairs && a_dtype != QUAD_DTYPE, b: b_dtype == DType::U8 };
        let gather = |offset: isize, rows: Range<usize>, first: *mut f32, stride: usize| {
            let words = Words { machine, first: first.cast(), stride, k, dtype: a_dtype, format, shifts };
            read(offset, rows.clone(), words);
            // SAFETY: `gemm` has room for these rows, and `read` has written them.
            unsafe { words.finish(rows.len()) }
        };
        let k = k.div_ceil(format.depth_per_step());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gemm(&Gemm { k, a: Lhs::Gathered(&gather), shifts, ..gemm }) }
    }

    /// Packs bytes of shape `[matrices, k, n]` in the fastest format that their values allow.
    pub(super) fn pack_bytes<F: Fn(usize, Range<usize>, Range<usize>, *mut u8) + Sync>(
        &self,
        dtype: DType,
        shape @ [matrices, k, n]: [usize; 3],
        filler: impl Fn(Format) -> F,
    ) -> Result<PackedWeights, LibraryError> {
        let pack_as = |format: Format| self.pack_with(format, dtype, shape, &filler(format));
        if self.machine.fastest_byte_format() == Format::NarrowQuads {
            let mut weights = pack_as(Format::NarrowQuads)?;
            let panels = matrices * n.div_ceil(self.machine.panel_cols());
            weights.remainders = self.narrow(weights.signed_bytes_mut(), panels, k.div_ceil(4));
            if weights.remainders.is_some() {
                return Ok(weights);
            }
        }
        pack_as(self.machine.byte_format())
    }
}

/// Which operands of a product are shifted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Shifts {
    /// Each column's sums are too large by what a row of [`SHIFTED_ZEROS`] gives.
    pub a: bool,
    /// Each row's sums are too small by the word that [`Words`] puts after that row.
    pub b: bool,
}

/// Writes the `steps` of one panel from the first `cols` columns of `from`, which has `k` rows.
///
/// # Safety
/// `from` has those rows and columns, and `to` has room for the steps.
pub(super) unsafe fn pack_panel(
    machine: Machine,
    format: Format,
    from: Matrix,
    k: usize,
    steps: Range<usize>,
    cols: usize,
    to: *mut u8,
) {
    let (width, lane_bytes) = (machine.panel_cols(), format.lane_bytes());
    let flip = if from.dtype == DType::U8 { 0x80 } else { 0 };
    // SAFETY: the caller's promise covers these rows, columns and steps.
    unsafe {
        to.write_bytes(0, steps.len() * width * lane_bytes);
        for (index, step) in steps.enumerate() {
            let (from, rows) = (from.at(step * lane_bytes, 0), lane_bytes.min(k - step * lane_bytes));
            let to = std::slice::from_raw_parts_mut(to.add(index * width * lane_bytes), cols * lane_bytes);
            // Literal sizes in the common cases let the compiler unroll and vectorise.
            match (lane_bytes, rows, from.col_stride) {
                (4, 4, 1) => interleave(Matrix { col_stride: 1, ..from }, 4, flip, to, 4),
                (4, 4, _) => interleave(from, 4, flip, to, 4),
                (2, 2, _) => interleave(from, 2, flip, to, 2),
                _ => interleave(from, rows, flip, to, lane_bytes),
            }
        }
    }
}

/// Writes the first `rows` bytes of each column of `from` to its lane.
#[inline(always)]
unsafe fn interleave(from: Matrix, rows: usize, flip: u8, to: &mut [u8], lane_bytes: usize) {
    for (col, lane) in to.chunks_exact_mut(lane_bytes).enumerate() {
        for (row, byte) in lane[..rows].iter_mut().enumerate() {
            // SAFETY: the caller has these rows, and a column for each lane.
            *byte =
                unsafe { *from.data.offset(row as isize * from.row_stride + col as isize * from.col_stride) }
                    ^ flip;
        }
    }
}

/// Takes the shifts' share out of a strip's finished sums.
pub(super) struct Unshift {
    pub sums: *mut u32,
    pub sums_stride: usize,
    pub rows: usize,
    pub cols: usize,
    /// The word after the first row of A, and the stride of A.
    pub row_terms: *const u32,
    pub row_terms_stride: usize,
    /// The sums that a row of [`SHIFTED_ZEROS`] gave; zeros if A is not shifted.
    pub col_terms: *const u32,
}

impl Routine for Unshift {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        for row in 0..self.rows {
            // SAFETY: the buffers are distinct, and have these rows and columns.
            unsafe {
                let sums = std::slice::from_raw_parts_mut(self.sums.add(row * self.sums_stride), self.cols);
                let row_term = *self.row_terms.add(row * self.row_terms_stride);
                for (sum, col_term) in
                    sums.iter_mut().zip(std::slice::from_raw_parts(self.col_terms, self.cols))
                {
                    *sum = sum.wrapping_add(row_term).wrapping_sub(*col_term);
                }
            }
        }
    }
}

impl Machine {
    /// How weights are laid out if their values allow.
    pub(super) fn fastest_byte_format(self) -> Format {
        if self.has_dot_narrow_quads() && !self.has_dot_quads() {
            Format::NarrowQuads
        } else {
            self.byte_format()
        }
    }

    /// How any bytes can be laid out for this machine.
    pub(super) fn byte_format(self) -> Format {
        if self.has_dot_quads() { Format::Quads } else { Format::Pairs }
    }
}
