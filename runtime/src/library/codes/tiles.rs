//! Divides a product by coded weights into tasks, and those into tiles whose sums are in registers.
//!
//! A task is some rows by some bands, over the whole depth. Invariant: a sum does not depend on its tile.

use std::marker::PhantomData;
use std::ops::Range;

use super::bands::BAND_VECTORS;
use super::{CodedWeights, Columns};
use crate::library::Library;
use crate::library::gemm::Place;
use crate::library::operands::{Block, Buffers, Destination, padded_stride};
use crate::library::simd::{Routine, Simd};

/// The rows of the tallest tile.
const TILE_ROWS: usize = 4;
/// The most words of a task's rows, which pass over each band from the second-level cache.
const TASK_WORDS: usize = 32 << 10;
const TASK_ROWS: usize = 64;
/// The most sums of a task, which stay in the first cache.
const TASK_SUMS: usize = 4096;
const TASK_COLS: usize = 512;
/// With this many, a thread that starts late holds up the others only briefly.
const TASKS_PER_THREAD: usize = 4;
/// Reading a weight takes as long as about this many multiply-adds.
const MULTIPLY_ADDS_PER_READ: usize = 4;

pub(super) type Sums<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::Vector; VECTORS]; ROWS];

/// The arithmetic of one form of the left operand, and one of the codes.
pub(super) trait Tile {
    const DOTS_QUADS: bool = false;

    /// The sums of `ROWS` rows, which start at `a` and are `a_stride` words apart, with `VECTORS` vectors of columns.
    ///
    /// # Safety
    /// The rows are in this tile's form, and the band has so many columns.
    unsafe fn sums<S: Simd, const ROWS: usize, const VECTORS: usize>(
        a: *const f32,
        a_stride: usize,
        columns: Columns,
    ) -> Sums<S, ROWS, VECTORS>;
}

/// A product of `m` rows by the `n` columns of coded weights.
pub(super) struct Tiled<'a> {
    pub m: usize,
    pub n: usize,
    /// The words of a row in the tile's form.
    pub row_words: usize,
    /// `prepare(rows, to)` writes those rows in that form, one after another.
    pub prepare: &'a (dyn Fn(Range<usize>, *mut f32) + Sync),
    pub weights: CodedWeights<'a>,
    pub out: Destination<'a>,
}

impl Library {
    /// # Safety
    /// The weights are this library's, in the form that `T` takes. `out` is as for [`Library::matmul`].
    pub(super) unsafe fn run_tiles<T: Tile>(&self, call: &Tiled<'_>) {
        // SAFETY: the caller's promise, and each band is as `run_bands` makes it.
        unsafe { self.run_bands(call, &|band| self.machine.run(&Tiles::<T>(band, PhantomData))) }
    }

    /// # Safety
    /// As for [`Library::run_tiles`]. `multiply` gets prepared rows, and room for their sums.
    unsafe fn run_bands(&self, call: &Tiled<'_>, multiply: &(dyn Fn(&Band) + Sync)) {
        let Tiled { m, n, row_words, prepare, ref weights, ref out } = *call;
        if m == 0 || n == 0 {
            return;
        }
        let width = self.machine.band_cols();
        let most_rows = (TASK_WORDS / row_words.max(1)).clamp(TILE_ROWS, TASK_ROWS);
        let task_rows = m.min(most_rows - most_rows % TILE_ROWS);
        let (row_blocks, bands) = (m.div_ceil(task_rows), n.div_ceil(width));
        let most_bands = ((TASK_SUMS / task_rows).min(TASK_COLS) / width).max(1);
        let work = m.max(MULTIPLY_ADDS_PER_READ).saturating_mul(n).saturating_mul(weights.depth());
        let threads = self.threads_for(work);
        let wanted = if threads > 1 { (TASKS_PER_THREAD * threads).div_ceil(row_blocks) } else { 1 };
        let col_blocks = bands.div_ceil(most_bands).max(wanted).next_multiple_of(threads).min(bands);

        let c_stride = padded_stride(most_bands * width);
        let buffers = Buffers([task_rows * row_words, task_rows * c_stride]);
        self.pool.run(row_blocks * col_blocks, buffers.bytes() + out.scratch_bytes(), &|tasks, scratch| {
            let ([a, c], scratch) = buffers.cut(scratch);
            let mut prepared = None;
            for task in tasks {
                let (first_row, col_block) = (task / col_blocks * task_rows, task % col_blocks);
                let rows = first_row..m.min(first_row + task_rows);
                // Longer pieces are spread out, so that each thread's share has as many.
                let border = |block: usize| n.min(bands * block / col_blocks * width);
                let cols = border(col_block)..border(col_block + 1);
                if prepared.replace(first_row) != Some(first_row) {
                    prepare(rows.clone(), a);
                }
                for col in cols.clone().step_by(width) {
                    // The rows were prepared, and `c` has room for the whole bands of any task.
                    multiply(&Band {
                        rows: rows.len(),
                        a,
                        a_stride: row_words,
                        columns: [0, width / 2].map(|half| weights.columns(col + half)),
                        c: c.wrapping_add(col - cols.start),
                        c_stride,
                    });
                }
                let block = Block { rows, cols, tile: c.cast_const().cast(), tile_row_stride: c_stride };
                // SAFETY: the sums were just written, and no other task has these rows and columns.
                unsafe { out.deliver(&Place::default(), block, scratch) };
            }
        });
    }
}

/// A task's rows by one band.
struct Band {
    rows: usize,
    a: *const f32,
    a_stride: usize,
    /// From the start of each half of the band.
    columns: [Columns; 2],
    c: *mut f32,
    c_stride: usize,
}

/// A band, in tiles of `T`.
struct Tiles<'a, T>(&'a Band, PhantomData<T>);

impl<T: Tile> Routine for Tiles<'_, T> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let rows = self.0.rows;
        let (tall, paired) = (rows - rows % TILE_ROWS, rows - rows % 2);
        // SAFETY: the tiles cover the rows between them.
        unsafe {
            if const { T::DOTS_QUADS && !S::MAY_DOT_QUADS } {
                unreachable!("the tile is chosen by what the processor has");
            } else if const { S::REGISTERS >= 32 } {
                S::enter(&Rows::<T, TILE_ROWS, BAND_VECTORS>(self, 0..tall));
                S::enter(&Rows::<T, 2, BAND_VECTORS>(self, tall..paired));
                S::enter(&Rows::<T, 1, BAND_VECTORS>(self, paired..rows));
            } else {
                S::enter(&Rows::<T, TILE_ROWS, 2>(self, 0..tall));
                S::enter(&Rows::<T, 2, 2>(self, tall..paired));
                S::enter(&Rows::<T, 1, BAND_VECTORS>(self, paired..rows));
            }
        }
    }
}

/// Some of those rows, in tiles of `ROWS` rows by the whole band or a half of it.
struct Rows<'a, T, const ROWS: usize, const VECTORS: usize>(&'a Tiles<'a, T>, Range<usize>);

impl<T: Tile, const ROWS: usize, const VECTORS: usize> Routine for Rows<'_, T, ROWS, VECTORS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Band { a, a_stride, ref columns, c, c_stride, .. } = *self.0.0;
        for first in self.1.clone().step_by(ROWS) {
            for part in 0..BAND_VECTORS / VECTORS {
                // SAFETY: these rows and columns are the band's.
                unsafe {
                    let sums = T::sums::<S, ROWS, VECTORS>(a.add(first * a_stride), a_stride, columns[part]);
                    for row in 0..ROWS {
                        let to = c.add((first + row) * c_stride + part * VECTORS * S::LANES);
                        for v in 0..VECTORS {
                            S::store(to.add(v * S::LANES), sums[row][v]);
                        }
                    }
                }
            }
        }
    }
}
