//! Matrix products in f64.
//!
//! A task is a block of rows and columns. It takes the depth in blocks, and lays out each of B in panels.

use std::ops::Range;

use super::Library;
use super::gemm::Place;
use super::operands::{Block, Destination, Matrix, piece};
use super::simd::{Routine, Simd, unrolled};
use super::strip::STRIP_ROWS;

/// Laying out B costs as much as a few rows, so tasks have many.
const TASK_ROWS: usize = 32 * STRIP_ROWS;
/// A block of B and the task's sums stay in the second-level cache. This is a multiple of every panel's width.
const TASK_COLS: usize = 64;
const BLOCK_DEPTH: usize = 256;

/// `batches` products `[m, k] * [k, n]`.
pub(super) struct DoubleGemm<'a> {
    pub batches: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub out: Destination<'a>,
    pub place: &'a (dyn Fn(usize) -> Place + Sync),
}

impl Library {
    /// # Safety
    /// As for [`Library::matmul`], with operands and sums in f64.
    pub(super) unsafe fn double_gemm(&self, gemm: &DoubleGemm<'_>) {
        let &DoubleGemm { batches, m, k, n, a, b, out, place } = gemm;
        let row_blocks = m.div_ceil(TASK_ROWS);
        let col_blocks = n.div_ceil(TASK_COLS);
        let panels_len = BLOCK_DEPTH * TASK_COLS;
        let own_bytes = (panels_len + TASK_ROWS * TASK_COLS) * size_of::<f64>();
        self.pool.for_each(
            batches * row_blocks * col_blocks,
            own_bytes + out.scratch_bytes(),
            |task, scratch| {
                let place = place(task / col_blocks / row_blocks);
                let rows = piece(m, row_blocks, task / col_blocks % row_blocks);
                let first_col = task % col_blocks * TASK_COLS;
                let cols = first_col..n.min(first_col + TASK_COLS);
                let (own, scratch) = scratch.split_at_mut(own_bytes);
                let panels = own.as_mut_ptr().cast::<f64>();
                let sums = panels.wrapping_add(panels_len);
                let a = a.offset(place.a).at(rows.start, 0);
                let b = b.offset(place.b).at(0, cols.start);
                // SAFETY: the task's rows and columns are within the operands, and no other task has them.
                unsafe {
                    self.machine.run(&Task {
                        a,
                        b,
                        rows: rows.len(),
                        depth: k,
                        cols: cols.len(),
                        panels,
                        sums,
                    });
                    deliver(out, &place, rows, cols, sums, scratch);
                }
            },
        );
    }
}

/// # Safety
/// As for [`Destination::deliver`], with sums in f64 whose rows are [`TASK_COLS`] apart.
unsafe fn deliver(
    out: Destination<'_>,
    place: &Place,
    rows: Range<usize>,
    cols: Range<usize>,
    sums: *const f64,
    scratch: &mut [u8],
) {
    // SAFETY: the caller's promise covers these rows and columns.
    unsafe {
        let Destination::Memory { data, row_stride, col_stride } = out else {
            return out.deliver(
                place,
                Block { rows, cols, tile: sums.cast(), tile_row_stride: TASK_COLS },
                scratch,
            );
        };
        for (index, row) in rows.enumerate() {
            for (own_col, col) in cols.clone().enumerate() {
                let offset = place.out + row as isize * row_stride + col as isize * col_stride;
                *data.cast::<f64>().offset(offset) = *sums.add(index * TASK_COLS + own_col);
            }
        }
    }
}

struct Task {
    a: Matrix,
    b: Matrix,
    rows: usize,
    depth: usize,
    cols: usize,
    /// Room for a block of B.
    panels: *mut f64,
    /// Room for the sums of whole strips and panels.
    sums: *mut f64,
}

impl Routine for Task {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // A panel is two vectors wide, and they hold as many f64 as one has lanes.
        let width = S::LANES;
        // SAFETY: every row, step and column is within the operands, or within the room for whole strips and panels.
        unsafe {
            for row in 0..self.rows.next_multiple_of(STRIP_ROWS) {
                self.sums.add(row * TASK_COLS).write_bytes(0, self.cols.next_multiple_of(width));
            }
            for first in (0..self.depth).step_by(BLOCK_DEPTH) {
                let steps = BLOCK_DEPTH.min(self.depth - first);
                for step in 0..steps {
                    for panel in 0..self.cols.div_ceil(width) {
                        self.lay_out::<S>(
                            first + step,
                            panel * width,
                            self.panels.add((panel * steps + step) * width),
                        );
                    }
                }
                for row in (0..self.rows).step_by(STRIP_ROWS) {
                    for panel in 0..self.cols.div_ceil(width) {
                        let sums = self.sums.add(row * TASK_COLS + panel * width);
                        self.add_tile::<S>(
                            row,
                            first..first + steps,
                            self.panels.add(panel * steps * width),
                            sums,
                        );
                    }
                }
            }
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
impl Task {
    /// Writes one step of a panel. Columns past the last are zero.
    #[inline(always)]
    unsafe fn lay_out<S: Simd>(&self, step: usize, first_col: usize, to: *mut f64) {
        let Matrix { data, row_stride, col_stride, .. } = self.b;
        // SAFETY: only columns that exist are read.
        unsafe {
            let from =
                data.cast::<f64>().offset(step as isize * row_stride + first_col as isize * col_stride);
            if col_stride == 1 && first_col + S::LANES <= self.cols {
                return to.cast::<u8>().copy_from_nonoverlapping(from.cast(), S::LANES * size_of::<f64>());
            }
            for col in 0..S::LANES {
                let exists = first_col + col < self.cols;
                *to.add(col) =
                    if exists { from.offset(col as isize * col_stride).read_unaligned() } else { 0.0 };
            }
        }
    }

    /// Adds the products of a strip and a panel. A strip that sticks out repeats the last row.
    #[inline(always)]
    unsafe fn add_tile<S: Simd>(
        &self,
        first_row: usize,
        steps: Range<usize>,
        mut panel: *const f64,
        sums: *mut f64,
    ) {
        let Matrix { data, row_stride, col_stride, .. } = self.a;
        let half = S::LANES / 2;
        // SAFETY: the caller's promise covers these rows and steps.
        unsafe {
            let mut rows = [data.cast::<f64>(); STRIP_ROWS];
            for row in 0..STRIP_ROWS {
                rows[row] = rows[row].offset((first_row + row).min(self.rows - 1) as isize * row_stride);
            }
            let mut tile = [[S::splat_f64(0.0); 2]; STRIP_ROWS];
            for step in steps {
                let weights = [S::load(panel.cast()), S::load(panel.add(half).cast())];
                unrolled!(row < STRIP_ROWS => {
                    let a = S::splat_f64(rows[row].offset(step as isize * col_stride).read_unaligned());
                    tile[row] = [S::mul_add_f64(a, weights[0], tile[row][0]), S::mul_add_f64(a, weights[1], tile[row][1])];
                });
                panel = panel.add(S::LANES);
            }
            unrolled!(row < STRIP_ROWS => {
                unrolled!(vector < 2 => {
                    let to = sums.add(row * TASK_COLS + vector * half).cast::<f32>();
                    S::store(to, S::mul_add_f64(tile[row][vector], S::splat_f64(1.0), S::load(to)));
                });
            });
        }
    }
}
