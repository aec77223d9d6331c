//! Writes rows of bytes as the words that the [integer microkernel](super::integer) broadcasts.
//!
//! A row's words are followed by one more: what the shift of B takes from that row's sums. What is left over in
//! the word before that meets zeros in B.

use std::ops::{BitXor, Range};

use tensmith_ir::DType;

use super::integer::Shifts;
use super::operands::Matrix;
use super::simd::{Machine, Routine, Simd};
use super::strip::Format;

/// Turns a signed byte into the unsigned one that is 128 greater, and back.
const SIGN_BIT: u8 = 0x80;

/// Room for rows of `k` bytes of `dtype`.
#[derive(Clone, Copy)]
pub(super) struct Words {
    pub machine: Machine,
    pub first: *mut u32,
    pub stride: usize,
    pub k: usize,
    pub dtype: DType,
    pub format: Format,
    pub shifts: Shifts,
}

impl Words {
    /// Writes `from` to these rows and columns.
    ///
    /// # Safety
    /// `from` has so many rows and columns, and there is room for them.
    pub(super) unsafe fn copy(self, from: Matrix, rows: Range<usize>, cols: Range<usize>) {
        let machine = self.machine.filled_by(cols.len() / 2);
        // SAFETY: the caller's promise is passed on.
        unsafe { machine.run(&CopyBytes { from, rows, cols, to: self }) }
    }

    /// Makes these rows zeros.
    ///
    /// # Safety
    /// There is room for them.
    pub(super) unsafe fn clear(self, rows: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { self.row(rows.start).write_bytes(self.flip(), rows.len() * self.stride) }
    }

    /// Writes the last word of each of the first `rows` rows.
    ///
    /// # Safety
    /// Those rows have been written.
    pub(super) unsafe fn finish(self, rows: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.machine.run(&RowTerms { words: self, rows }) }
    }

    #[inline(always)]
    fn row(&self, row: usize) -> *mut u32 {
        self.first.wrapping_add(row * self.stride)
    }

    /// The bits in which a byte of a word differs from its source.
    #[inline(always)]
    fn flip(&self) -> u8 {
        if self.shifts.a { SIGN_BIT } else { 0 }
    }

    #[inline(always)]
    fn value(&self, byte: u8) -> i16 {
        let sign = if self.dtype == DType::I8 { SIGN_BIT } else { 0 };
        i16::from(byte ^ sign).wrapping_sub(sign.into())
    }
}

struct CopyBytes {
    from: Matrix,
    rows: Range<usize>,
    cols: Range<usize>,
    to: Words,
}

impl Routine for CopyBytes {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let flip = self.to.flip();
        let adjacent = if self.from.col_stride == 1 { self.cols.len() } else { 1 };
        // SAFETY: each arm has a run that fits the rows.
        unsafe {
            match (self.to.format, adjacent) {
                (Format::Pairs, _) => self.widen::<S>(adjacent >= 2 * S::LANES),
                (_, 16..) => self.in_runs(u128::from_ne_bytes([flip; 16])),
                (_, 4..) => self.in_runs(u32::from_ne_bytes([flip; 4])),
                _ => self.in_runs(flip),
            }
        }
    }
}

impl CopyBytes {
    /// The first byte of each row, and the first word of its place.
    #[inline(always)]
    fn row(&self, index: usize) -> (*const u8, *mut u32) {
        let from = self.from.data.wrapping_offset(index as isize * self.from.row_stride);
        (from, self.to.row(self.rows.start + index))
    }

    /// Takes as many adjacent bytes at a time as `flip` has. The last run of a row overlaps the one before.
    #[inline(always)]
    unsafe fn in_runs<Run: Copy + BitXor<Output = Run>>(&self, flip: Run) {
        let (first_col, len, col_stride) = (self.cols.start, self.cols.len(), self.from.col_stride);
        let Some(last_run) = len.checked_sub(size_of::<Run>()) else { return };
        for index in 0..self.rows.len() {
            let (from, to) = self.row(index);
            for run in 0..len.div_ceil(size_of::<Run>()) {
                let col = (run * size_of::<Run>()).min(last_run);
                // SAFETY: the run lies within the row, on both sides.
                unsafe {
                    let bytes =
                        from.offset(col_stride.wrapping_mul(col as isize)).cast::<Run>().read_unaligned();
                    to.cast::<u8>().add(first_col).add(col).cast::<Run>().write_unaligned(bytes ^ flip);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn widen<S: Simd>(&self, in_vectors: bool) {
        let (first_col, len, words) = (self.cols.start, self.cols.len(), self.to);
        let run_len = 2 * S::LANES;
        for index in 0..self.rows.len() {
            let (from, to) = self.row(index);
            // SAFETY: the runs and the single bytes lie within the row, on both sides.
            unsafe {
                let to = to.cast::<i16>().add(first_col);
                if in_vectors {
                    for run in 0..len.div_ceil(run_len) {
                        let col = (run * run_len).min(len - run_len);
                        S::store(
                            to.add(col).cast(),
                            S::load_byte_pairs(from.add(col), words.dtype == DType::I8),
                        );
                    }
                } else {
                    for col in 0..len {
                        *to.add(col) = words.value(*from.offset(col as isize * self.from.col_stride));
                    }
                }
            }
        }
    }
}

struct RowTerms {
    words: Words,
    rows: usize,
}

impl Routine for RowTerms {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let words = self.words;
        let summed = if words.shifts.b { words.k } else { 0 };
        let last_word = words.k.div_ceil(words.format.depth_per_step());
        for row in 0..self.rows {
            let mut sum = 0u32;
            // SAFETY: the row has `k` values, and room for one word after them.
            unsafe {
                if words.format == Format::Pairs {
                    for &value in std::slice::from_raw_parts(words.row(row).cast::<i16>(), summed) {
                        sum = sum.wrapping_add(value as u32);
                    }
                } else {
                    for &byte in std::slice::from_raw_parts(words.row(row).cast::<u8>(), summed) {
                        sum = sum.wrapping_add(words.value(byte ^ words.flip()) as u32);
                    }
                }
                *words.row(row).add(last_word) = sum.wrapping_mul(SIGN_BIT.into());
            }
        }
    }
}
