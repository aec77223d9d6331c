//! Weights in blocks of 32 small integers that share an f16 scale, as ggml stores them.
//!
//! They stay quantized when packed. One step of a panel is a whole block: each column's scale, and
//! then words of `32 / BITS` unsigned fields, in the source's order. A single row of A
//! is multiplied straight from that form. For more rows, each block of B is expanded to f32 once.
#![allow(clippy::needless_range_loop, reason = "the indices also form addresses")]

use std::ops::Range;

use half::f16;
use tensmith_ir::{BlockFormat, DType};

use super::convert::Convert;
use super::gemm::{Gemm, Lhs, Weights};
use super::operands::Matrix;
use super::product::Product;
use super::simd::{Routine, Simd};
use super::strip::{Format, Panels};
use super::weights::PackedWeights;
use super::{Library, LibraryError};

/// The values in a block.
pub(super) const BLOCK: usize = BlockFormat::VALUES;
/// The words that [`prepare_row`] makes of one block of A.
pub(super) const PREPARED_WORDS: usize = BLOCK + 1;

impl Library {
    /// Packs quantized weights `[k, n]` for [`Rhs::Packed`](super::Rhs::Packed), in parallel.
    /// `blocks` holds the first column's `k / 32` blocks, then the next column's, and so on.
    ///
    /// # Panics
    /// If `k` is not a multiple of 32, or `blocks` has another length.
    pub fn pack_quantized(
        &self,
        blocks: &[u8],
        format: BlockFormat,
        k: usize,
        n: usize,
    ) -> Result<PackedWeights, LibraryError> {
        let (width, block_bytes) = (self.machine.panel_cols(), format.block_bytes());
        let fits = k.is_multiple_of(BLOCK) && (k / BLOCK * block_bytes).checked_mul(n) == Some(blocks.len());
        assert!(fits, "{} bytes are not {format:?}[{k}, {n}]", blocks.len());
        let row_bytes = k / BLOCK * block_bytes;
        self.pack_with(Format::Blocks(format), DType::F32, [1, k, n], &|_, steps, cols, to| {
            // SAFETY: the panel has room for these steps, which are this task's own.
            let to = unsafe { std::slice::from_raw_parts_mut(to, steps.len() * width * block_bytes) };
            for (step, to) in steps.zip(to.chunks_mut(width * block_bytes)) {
                pack_step(
                    format,
                    cols.clone().map(|col| &blocks[col * row_bytes + step * block_bytes..]),
                    to,
                );
            }
        })
    }

    /// What fills panels of f32 for a [`Gemm`], from weights that are as [`Library::pack_quantized`] takes them.
    pub(super) fn expander<'a>(
        &self,
        blocks: &'a [u8],
        format: BlockFormat,
        k: usize,
    ) -> impl Fn(usize, Range<usize>, Range<usize>, *mut u8) + Sync + 'a {
        const WIDEST_STEP_BYTES: usize = 32 * BlockFormat::Q8_0.block_bytes();
        let (machine, block_bytes) = (self.machine, format.block_bytes());
        let (width, row_bytes) = (machine.panel_cols(), k / BLOCK * block_bytes);
        move |_: usize, depth: Range<usize>, cols: Range<usize>, to: *mut u8| {
            let packed = &mut [0; WIDEST_STEP_BYTES][..width * block_bytes];
            for (slot, step) in (depth.start / BLOCK..depth.end / BLOCK).enumerate() {
                pack_step(
                    format,
                    cols.clone().map(|col| &blocks[col * row_bytes + step * block_bytes..]),
                    packed,
                );
                let (data, count) = (packed.as_ptr(), 1);
                let from =
                    Panels { data, format: Format::Blocks(format), count, step_bytes: 0, panel_bytes: 0 };
                let to = to.cast::<f32>().wrapping_add(slot * BLOCK * width);
                // SAFETY: `packed` is one step of a panel, and `gemm` has room for the blocks that it asks for.
                unsafe { machine.run(&Expand { format, from, depth: 0..BLOCK, to }) }
            }
        }
    }

    /// Runs `gemm` on quantized weights. Its `k` still counts values.
    ///
    /// # Safety
    /// As for [`Library::matmul`].
    pub(super) unsafe fn quantized_gemm(
        &self,
        gemm: Gemm<'_>,
        a: Matrix,
        weights: &PackedWeights,
        format: BlockFormat,
    ) {
        assert_eq!(weights.machine, self.machine, "{weights:?} are for another instruction set");
        let (machine, k) = (self.machine, gemm.k);
        let prepare = |offset: isize, _: Range<usize>, to: *mut f32, _: usize| {
            // SAFETY: there is one row, and `gemm` has room for its prepared form.
            unsafe {
                machine.run(&Convert { from: a.offset(offset), rows: 1, cols: k, to, to_stride: 0 });
                prepare_row(format, std::slice::from_raw_parts_mut(to, k / BLOCK * PREPARED_WORDS));
            }
        };
        let fill = |matrix: usize, depth: Range<usize>, cols: Range<usize>, to: *mut u8| {
            let panel = cols.start / machine.panel_cols();
            let from = weights.panels(matrix, panel..panel + 1, 0);
            // SAFETY: `gemm` asks for whole blocks that exist, and has room for them.
            unsafe { machine.run(&Expand { format, from, depth, to: to.cast() }) }
        };
        let gemm = match gemm.m {
            1 => Gemm { k: k / BLOCK, a: Lhs::Gathered(&prepare), ..gemm },
            _ => Gemm { b: Weights::Gathered { format: Format::F32, granule: BLOCK, fill: &fill }, ..gemm },
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gemm(&gemm) }
    }
}

/// Writes one step of a panel, from the block at the start of each column's bytes.
fn pack_step<'a>(format: BlockFormat, columns: impl Iterator<Item = &'a [u8]>, to: &mut [u8]) {
    let (width, to_unsigned) =
        (to.len() / format.block_bytes(), if format == BlockFormat::Q8_0 { 0x8080_8080 } else { 0 });
    let (scales, words) = to.split_at_mut(2 * width);
    let words = words.as_chunks_mut::<4>().0;
    for (lane, column) in columns.enumerate() {
        let (scale, integers) = column[..format.block_bytes()].split_at(2);
        scales[2 * lane..][..2].copy_from_slice(scale);
        for (row, word) in integers.as_chunks().0.iter().enumerate() {
            words[row * width + lane] = (u32::from_le_bytes(*word) ^ to_unsigned).to_le_bytes();
        }
    }
}

/// A word's field, where it lies: its value times [`place_value`]. The highest field is moved down
/// instead, since its top bit would be taken for a sign.
#[inline(always)]
unsafe fn field<S: Simd, const BITS: usize>(word: S::Vector, index: usize) -> S::Vector {
    // SAFETY: only registers are used.
    unsafe {
        S::int_to_float(match BITS * (index + 1) {
            32 => S::shift_right(word, 32 - BITS as u32),
            _ => S::and(word, S::splat(f32::from_bits(((1 << BITS) - 1) << (BITS * index)))),
        })
    }
}

#[inline(always)]
fn place_value(bits: usize, index: usize) -> f32 {
    if bits * (index + 1) == 32 { 1.0 } else { (1 << (bits * index)) as f32 }
}

/// Which of a block's values is in its `field`th field, counted through all words.
#[inline(always)]
fn value_in(bits: usize, field: usize) -> usize {
    if bits == 4 { field / 2 + field % 2 * (BLOCK / 2) } else { field }
}

/// Rewrites a row of A, in place, for [`OneRow`]. Each block's values are put in their fields' order,
/// divided by their place values, and followed by what the fields' offset takes from the block's sum.
fn prepare_row(format: BlockFormat, row: &mut [f32]) {
    let bits = format.bits();
    let factors: [f32; BLOCK] = std::array::from_fn(|i| place_value(bits, i % (32 / bits)).recip());
    for block in (0..row.len() / PREPARED_WORDS).rev() {
        let values: [f32; BLOCK] = std::array::from_fn(|i| row[block * BLOCK + i]);
        let prepared = &mut row[block * PREPARED_WORDS..][..PREPARED_WORDS];
        (0..BLOCK).for_each(|i| prepared[i] = values[value_in(bits, i)] * factors[i]);
        prepared[BLOCK] = values.iter().sum::<f32>() * -((1 << (bits - 1)) as f32);
    }
}

/// A strip of one prepared row, whose sums start from zero.
pub(super) struct OneRow<'a, const BITS: usize>(pub &'a Product);

impl<const BITS: usize> Routine for OneRow<'_, BITS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        const VECTORS: usize = 8;
        let Product { depth, a, b, c, .. } = *self.0;
        let next_group = (VECTORS / 2) as isize * b.panel_bytes;
        for first in (0..b.count).step_by(VECTORS / 2) {
            // SAFETY: panels are clamped to the last, which is then computed more than once.
            unsafe {
                let (mut panels, mut totals) = ([0; VECTORS / 2], [S::splat(0.0); VECTORS]);
                for p in 0..VECTORS / 2 {
                    panels[p] = (first + p).min(b.count - 1);
                }
                for step in 0..depth {
                    let (a, mut blocks) = (a.add(step * PREPARED_WORDS), [b.data; VECTORS / 2]);
                    for p in 0..VECTORS / 2 {
                        blocks[p] =
                            b.data.offset(panels[p] as isize * b.panel_bytes + step as isize * b.step_bytes);
                    }
                    let mut sums = [S::splat(*a.add(BLOCK)); VECTORS];
                    for block in blocks {
                        S::prefetch(block.wrapping_offset(next_group));
                    }
                    for word in 0..BITS {
                        // Arithmetic fills the processor's window, so it would not load ahead by itself.
                        for block in blocks {
                            for line in 0..S::LANES.div_ceil(8) {
                                S::prefetch(
                                    block
                                        .wrapping_offset(next_group)
                                        .wrapping_add(4 * (1 + 2 * word) * S::LANES + 64 * line),
                                );
                            }
                        }
                        for index in 0..32 / BITS {
                            let a = S::splat(*a.add(word * (32 / BITS) + index));
                            for v in 0..VECTORS {
                                let word = S::load(
                                    blocks[v / 2].cast::<f32>().add((1 + 2 * word + v % 2) * S::LANES),
                                );
                                sums[v] = S::mul_add(field::<S, BITS>(word, index), a, sums[v]);
                            }
                        }
                    }
                    for v in 0..VECTORS {
                        let scale = S::load_f16(blocks[v / 2].cast::<f16>().add(v % 2 * S::LANES));
                        totals[v] = S::mul_add(sums[v], scale, totals[v]);
                    }
                }
                for v in 0..VECTORS {
                    S::store(c.add((2 * panels[v / 2] + v % 2) * S::LANES), totals[v]);
                }
            }
        }
    }
}

/// Writes `depth`, a range of whole blocks, of one packed panel as a panel of f32. That is exact.
struct Expand {
    pub format: BlockFormat,
    /// The panel, from its first step.
    pub from: Panels,
    pub depth: Range<usize>,
    pub to: *mut f32,
}

impl Routine for Expand {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `format` says what the panel holds.
        unsafe { if self.format.bits() == 8 { self.expand::<S, 8>() } else { self.expand::<S, 4>() } }
    }
}

impl Expand {
    #[inline(always)]
    unsafe fn expand<S: Simd, const BITS: usize>(&self) {
        for (slot, step) in (self.depth.start / BLOCK..self.depth.end / BLOCK).enumerate() {
            // SAFETY: the panel has this block, and the target has room for it.
            unsafe {
                let block = self.from.data.offset(step as isize * self.from.step_bytes);
                let offset = S::splat(-((1 << (BITS - 1)) as f32));
                for v in 0..2 {
                    let scale = S::load_f16(block.cast::<f16>().add(v * S::LANES));
                    for word in 0..BITS {
                        let fields = S::load(block.cast::<f32>().add((1 + 2 * word + v) * S::LANES));
                        for index in 0..32 / BITS {
                            let unit = S::splat(place_value(BITS, index).recip());
                            let value =
                                S::mul(S::mul_add(field::<S, BITS>(fields, index), unit, offset), scale);
                            let row = slot * BLOCK + value_in(BITS, word * (32 / BITS) + index);
                            S::store(self.to.add((2 * row + v) * S::LANES), value);
                        }
                    }
                }
            }
        }
    }
}
