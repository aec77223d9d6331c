//! Weights in blocks of 32 small integers that share an f16 scale, as ggml stores them.
//!
//! They stay quantized when packed. One step of a panel is a whole block: each column's scale, and
//! then words of `32 / BITS` unsigned fields, in the source's order. A few rows of A are multiplied
//! straight from that form, in registers. For more rows, each block of B is expanded to f32 once, in cache.
#![allow(clippy::needless_range_loop, reason = "the indices also form addresses")]

use std::ops::Range;

use half::f16;
use tensmith_ir::{BlockFormat, DType};

use super::convert::Convert;
use super::gemm::{Gemm, Lhs, Weights};
use super::operands::Matrix;
use super::product::Product;
use super::simd::{Routine, Simd};
use super::strip::{Format, Panels, STRIP_ROWS};
use super::subnormals::{count, is_under, power_of_two};
use super::weights::PackedWeights;
use super::{Library, LibraryError};

/// The values in a block.
pub(super) const BLOCK: usize = BlockFormat::VALUES;
/// The words that [`Prepare`] makes of one block of A.
pub(super) const PREPARED_WORDS: usize = BLOCK + 1;
/// Up to so many rows, expanding the weights again for each strip costs less than writing them out.
const FEW_ROWS: usize = 2 * STRIP_ROWS;
/// [`Prepare`] divides A by up to 2²⁴, and so would round a smaller element.
const LEAST_PREPARED: f32 = power_of_two(-100);
/// [`FewRows`] adds an offset to each weight and takes it out again, which a larger element could overflow.
const GREATEST_PREPARED: f32 = power_of_two(100);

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
                let (data, cols) = (packed.as_ptr(), cols.len());
                let from =
                    Panels { data, format: Format::Blocks(format), cols, step_bytes: 0, panel_bytes: 0 };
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
        let prepare = |offset: isize, rows: Range<usize>, to: *mut f32, to_stride: usize| {
            let (from, blocks) = (a.offset(offset).at(rows.start, 0), k / BLOCK);
            // SAFETY: `gemm` asks for rows that exist, and has room for their prepared form.
            unsafe {
                machine.run(&Convert { from, rows: rows.len(), cols: k, to, to_stride: to_stride as isize });
                for row in (0..rows.len()).map(|row| to.add(row * to_stride)) {
                    match format.bits() {
                        8 => machine.run(&Prepare::<8> { row, blocks }),
                        _ => machine.run(&Prepare::<4> { row, blocks }),
                    }
                }
            }
        };
        let fill = |matrix: usize, depth: Range<usize>, cols: Range<usize>, to: *mut u8| {
            let panel = cols.start / machine.panel_cols();
            let from = weights.panels(matrix, panel..panel + 1, 0);
            // SAFETY: `gemm` asks for whole blocks that exist, and has room for them.
            unsafe { machine.run(&Expand { format, from, depth, to: to.cast() }) }
        };
        let can_prepare = |row: usize| {
            let row = a.offset((gemm.place)(row / gemm.m).a).at(row % gemm.m, 0);
            // SAFETY: the row is one of A's.
            unsafe { count(machine, row, k, is_extreme) == 0 }
        };
        let gemm = if gemm.m <= FEW_ROWS && (0..gemm.batches * gemm.m).all(can_prepare) {
            debug_assert!(!gemm.lifts.any(), "a tiny element is extreme");
            Gemm { k: k / BLOCK, a: Lhs::Gathered(&prepare), ..gemm }
        } else {
            Gemm { b: Weights::Gathered { format: Format::F32, granule: BLOCK, fill: &fill }, ..gemm }
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gemm(&gemm) }
    }
}

/// Whether an element of A is too small or too large for sums that are scaled afterwards.
#[inline(always)]
pub(super) fn is_extreme(value: f32) -> bool {
    is_under(value, LEAST_PREPARED) | (value.abs() >= GREATEST_PREPARED)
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
pub(super) unsafe fn field<S: Simd, const BITS: usize>(word: S::Vector, index: usize) -> S::Vector {
    // SAFETY: only registers are used.
    unsafe {
        S::int_to_float(match BITS * (index + 1) {
            32 => S::shift_right(word, 32 - BITS as u32),
            _ => S::and(word, S::splat(f32::from_bits(((1 << BITS) - 1) << (BITS * index)))),
        })
    }
}

#[inline(always)]
pub(super) fn place_value(bits: usize, index: usize) -> f32 {
    if bits * (index + 1) == 32 { 1.0 } else { (1 << (bits * index)) as f32 }
}

/// Which of a block's values is in its `field`th field, counted through all words.
#[inline(always)]
fn value_in(bits: usize, field: usize) -> usize {
    if bits == 4 { field / 2 + field % 2 * (BLOCK / 2) } else { field }
}

/// Rewrites a row of A, in place, for [`FewRows`]. Each block's values are put in their fields' order,
/// divided by their place values, and followed by what the fields' offset takes from the block's sum.
struct Prepare<const BITS: usize> {
    /// It has room for [`PREPARED_WORDS`] a block.
    row: *mut f32,
    blocks: usize,
}

impl<const BITS: usize> Routine for Prepare<BITS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        for block in (0..self.blocks).rev() {
            // SAFETY: a block's prepared form covers only its own values and those of later blocks.
            unsafe {
                let values = self.row.add(block * BLOCK).cast::<[f32; BLOCK]>().read();
                let (prepared, mut sum) = (self.row.add(block * PREPARED_WORDS), S::splat(0.0));
                for i in 0..BLOCK {
                    *prepared.add(i) = values[value_in(BITS, i)] * place_value(BITS, i % (32 / BITS)).recip();
                }
                for vector in 0..BLOCK / S::LANES {
                    sum = S::add(sum, S::load(values.as_ptr().add(vector * S::LANES)));
                }
                *prepared.add(BLOCK) = S::sum(sum) * -((1 << (BITS - 1)) as f32);
            }
        }
    }
}

/// A strip of prepared rows, whose sums start from zero. A row's sums do not depend on how many there are.
pub(super) struct FewRows<'a, const BITS: usize>(pub &'a Product);

impl<const BITS: usize> Routine for FewRows<'_, BITS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: each arm passes on the number of rows that it matched.
        unsafe {
            match self.0.rows {
                1 => S::enter(&Tiles::<BITS, 1, 4>(self.0)),
                2 => S::enter(&Tiles::<BITS, 2, 2>(self.0)),
                3 if const { S::REGISTERS >= 32 } => S::enter(&Tiles::<BITS, 3, 2>(self.0)),
                4 if const { S::REGISTERS >= 32 } => S::enter(&Tiles::<BITS, 4, 2>(self.0)),
                3 => S::enter(&Tiles::<BITS, 3, 1>(self.0)),
                4 => S::enter(&Tiles::<BITS, 4, 1>(self.0)),
                5 => S::enter(&Tiles::<BITS, 5, 1>(self.0)),
                6 => S::enter(&Tiles::<BITS, 6, 1>(self.0)),
                rows => unreachable!("a strip of {rows} rows"),
            }
        }
    }
}

/// Such a strip, `PANELS` panels at a time.
struct Tiles<'a, const BITS: usize, const ROWS: usize, const PANELS: usize>(&'a Product);

impl<const BITS: usize, const ROWS: usize, const PANELS: usize> Routine for Tiles<'_, BITS, ROWS, PANELS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Product { depth, a, a_stride, b, c, c_stride, .. } = *self.0;
        let count = b.cols.div_ceil(2 * S::LANES);
        for first in (0..count).step_by(PANELS) {
            // SAFETY: panels are clamped to the last, which is then computed more than once.
            unsafe {
                let (mut panels, mut totals) = ([0; PANELS], [[[S::splat(0.0); ROWS]; 2]; PANELS]);
                for p in 0..PANELS {
                    panels[p] = (first + p).min(count - 1);
                }
                for step in 0..depth {
                    let (a, mut blocks) = (a.add(step * PREPARED_WORDS), [b.data; PANELS]);
                    for p in 0..PANELS {
                        blocks[p] =
                            b.data.offset(panels[p] as isize * b.panel_bytes + step as isize * b.step_bytes);
                    }
                    let sums = self.block_sums::<S>(a, a_stride, blocks, self.ahead_bytes(step));
                    for v in 0..2 * PANELS {
                        let scale = S::load_f16(blocks[v / 2].cast::<f16>().add(v % 2 * S::LANES));
                        for row in 0..ROWS {
                            let total = &mut totals[v / 2][v % 2][row];
                            *total = S::mul_add(sums[v / 2][v % 2][row], scale, *total);
                        }
                    }
                }
                for v in 0..2 * PANELS {
                    for row in 0..ROWS {
                        let to =
                            c.offset(row as isize * c_stride).add((2 * panels[v / 2] + v % 2) * S::LANES);
                        S::store(to, totals[v / 2][v % 2][row]);
                    }
                }
            }
        }
    }
}

impl<const BITS: usize, const ROWS: usize, const PANELS: usize> Tiles<'_, BITS, ROWS, PANELS> {
    /// From a step of a panel to what is prefetched meanwhile: a later step, or one of the next tile.
    #[inline(always)]
    fn ahead_bytes(&self, step: usize) -> isize {
        let Product { depth, b, .. } = *self.0;
        let steps = (8 / PANELS * 1024).div_ceil(b.step_bytes as usize).min(depth);
        steps as isize * b.step_bytes
            + if step + steps < depth { 0 } else { (PANELS as isize - 1) * b.panel_bytes }
    }

    /// The products of one block of each row with one step of each panel, before the scales.
    #[inline(always)]
    unsafe fn block_sums<S: Simd>(
        &self,
        a: *const f32,
        a_stride: isize,
        blocks: [*const u8; PANELS],
        ahead_bytes: isize,
    ) -> [[[S::Vector; ROWS]; 2]; PANELS] {
        // SAFETY: the caller points at a prepared block of each row, and at a step of each panel.
        unsafe {
            let mut offsets = [S::splat(0.0); ROWS];
            for row in 0..ROWS {
                offsets[row] = S::splat(*a.offset(row as isize * a_stride).add(BLOCK));
            }
            let mut sums = [[offsets; 2]; PANELS];
            for block in blocks {
                S::prefetch(block.wrapping_offset(ahead_bytes));
            }
            for word in 0..BITS {
                // Arithmetic fills the processor's window, so it would not load ahead by itself.
                for block in blocks {
                    for line in 0..S::LANES.div_ceil(8) {
                        let offset = 4 * (1 + 2 * word) * S::LANES + 64 * line;
                        S::prefetch(block.wrapping_offset(ahead_bytes).wrapping_add(offset));
                    }
                }
                for index in 0..32 / BITS {
                    let a = a.add(word * (32 / BITS) + index);
                    for v in 0..2 * PANELS {
                        let fields =
                            S::load(blocks[v / 2].cast::<f32>().add((1 + 2 * word + v % 2) * S::LANES));
                        let (weights, sums) = (field::<S, BITS>(fields, index), &mut sums[v / 2][v % 2]);
                        for row in 0..ROWS {
                            sums[row] =
                                S::mul_add(weights, S::splat(*a.offset(row as isize * a_stride)), sums[row]);
                        }
                    }
                }
            }
            sums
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
                for line in (0..2 * S::LANES as isize * (2 + 4 * BITS as isize)).step_by(64) {
                    S::prefetch(block.wrapping_offset(4 * self.from.step_bytes + line));
                }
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
