//! Products of floats that are rounded to bf16, which some processors multiply two at a time.
//!
//! Weights are rounded as they are packed, and rows of A as a task copies them. Sums stay f32.
//! The instruction takes subnormal numbers as zero, at full speed, so nothing is lifted.

use std::ops::Range;

use tensmith_ir::DType;

use super::convert::Convert;
use super::gemm::{Gemm, Lhs, Weights};
use super::operands::Matrix;
use super::simd::{Routine, Simd};
use super::strip::Format;
use super::subnormals::Lifts;
use super::weights::{FillPanel, PackedWeights};
use super::{Library, LibraryError};

impl Library {
    /// Packs weights of shape `[matrices, k, n]`, which `fill` writes as panels of [`Format::F32`].
    pub(super) fn pack_bf16_pairs(
        &self,
        dtype: DType,
        shape: [usize; 3],
        fill: &FillPanel<'_>,
    ) -> Result<PackedWeights, LibraryError> {
        let (width, k) = (self.machine.panel_cols(), shape[1]);
        self.pack_with(Format::BF16Pairs, dtype, shape, &|matrix, steps, cols, to| {
            let mut wide = [0f32; 2048];
            let most_steps = wide.len() / width / 2;
            for first in steps.clone().step_by(most_steps) {
                let count = most_steps.min(steps.end - first);
                let (rows, wide) = (2 * first..k.min(2 * (first + count)), &mut wide[..2 * count * width]);
                wide[rows.len() * width..].fill(0.0);
                fill(matrix, rows, cols.clone(), wide.as_mut_ptr().cast());
                let to = to.cast::<u32>().wrapping_add((first - steps.start) * width);
                // SAFETY: `pack_with` gives room for all of `steps`.
                unsafe { self.machine.run(&PairRows { from: wide, to }) };
            }
        })
    }

    /// Runs `gemm`, whose operands are floats and whose `k` counts them, whatever B's format.
    ///
    /// # Safety
    /// As for [`Library::matmul`].
    pub(super) unsafe fn float_gemm(&self, gemm: &Gemm<'_>) {
        /// So few rows are still in cache when they are rounded.
        const WIDENED_ROWS: usize = 16;
        let Weights::Packed(PackedWeights { format: Format::BF16Pairs, .. }) = gemm.b else {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.gemm(gemm) };
        };
        let (machine, k, a) = (self.machine, gemm.k, gemm.a);
        let gather = |offset: isize, all: Range<usize>, to: *mut f32, stride: usize| {
            for first in all.clone().step_by(WIDENED_ROWS) {
                let (rows, to_stride) = (WIDENED_ROWS.min(all.end - first), stride as isize);
                let to = to.wrapping_add((first - all.start) * stride);
                let mut source = (to.cast_const(), to_stride);
                // SAFETY: `gemm` asks for rows that exist, and each has room for its `k` values as f32.
                unsafe {
                    match a {
                        Lhs::Strided(a @ Matrix { dtype: DType::F32, col_stride: 1, .. }) => {
                            source = (a.offset(offset).at(first, 0).data.cast(), a.row_stride);
                        }
                        Lhs::Strided(a) => {
                            let from = a.offset(offset).at(first, 0);
                            machine.run(&Convert { from, rows, cols: k, to, to_stride });
                        }
                        Lhs::Gathered(gather) => gather(offset, first..first + rows, to, stride),
                    }
                    machine.run(&PairColumns { source, rows, cols: k, to: to.cast(), to_stride });
                }
            }
        };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.gemm(&Gemm { k: k.div_ceil(2), a: Lhs::Gathered(&gather), lifts: Lifts::default(), ..*gemm })
        }
    }
}

/// The nearest bf16, with ties to even. A finite value stays finite, since models use the lowest f32
/// as a mask.
#[inline(always)]
fn rounded(value: f32) -> u16 {
    const ROUNDS_TO_INFINITY: u32 = 0x7f7f_8000;
    const QUIET: u32 = 0x0040_0000;
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    let truncated = if value.is_nan() { bits | QUIET } else { bits };
    ((if value.abs().to_bits() < ROUNDS_TO_INFINITY { nearest } else { truncated }) >> 16) as u16
}

/// Makes one step of a panel from each two rows of f32.
struct PairRows<'a> {
    from: &'a [f32],
    to: *mut u32,
}

impl Routine for PairRows<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let width = 2 * S::LANES;
        // SAFETY: `to` has room for a word for each two values.
        let to = unsafe { std::slice::from_raw_parts_mut(self.to, self.from.len() / 2) };
        for (step, rows) in to.chunks_exact_mut(width).zip(self.from.chunks_exact(2 * width)) {
            for col in 0..width {
                step[col] = u32::from(rounded(rows[col])) | u32::from(rounded(rows[width + col])) << 16;
            }
        }
    }
}

/// Makes one word from each two columns of f32, and a zero after an odd one. It may work in place.
struct PairColumns {
    /// The first row, and the stride.
    source: (*const f32, isize),
    rows: usize,
    cols: usize,
    to: *mut u32,
    to_stride: isize,
}

impl Routine for PairColumns {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        const PIECE: usize = 32;
        let PairColumns { source: (from, from_stride), rows, cols, to, to_stride } = *self;
        for row in 0..rows as isize {
            // SAFETY: the row exists on both sides. Each value is read before its place is written.
            unsafe {
                let (from, to) = (from.offset(row * from_stride), to.offset(row * to_stride).cast::<u16>());
                for piece in 0..cols / PIECE {
                    let (values, mut halves) =
                        (from.cast::<[f32; PIECE]>().add(piece).read_unaligned(), [0; PIECE]);
                    for (half, value) in halves.iter_mut().zip(values) {
                        *half = rounded(value);
                    }
                    to.cast::<[u16; PIECE]>().add(piece).write(halves);
                }
                for col in cols - cols % PIECE..cols {
                    *to.add(col) = rounded(from.add(col).read_unaligned());
                }
                if cols % 2 == 1 {
                    *to.add(cols) = 0;
                }
            }
        }
    }
}

#[test]
fn rounding_is_to_the_nearest_and_keeps_the_kind_of_value() {
    let highs = (0..=0xffff_u32).map(|high| high << 16);
    for bits in highs.flat_map(|high| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high | low)) {
        let value = f32::from_bits(bits);
        let (actual, nearest) =
            (half::bf16::from_bits(rounded(value)).to_f32(), half::bf16::from_f32(value).to_f32());
        let largest = half::bf16::MAX.to_f32();
        let expected = if value.is_finite() { nearest.clamp(-largest, largest) } else { value };
        assert!(actual.to_bits() == expected.to_bits() || actual.is_nan() && value.is_nan(), "{bits:#x}");
    }
}
