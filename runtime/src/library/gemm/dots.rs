//! Products of a few rows by a matrix whose columns are adjacent in memory, such as a linear layer's weights.
//!
//! Laying that matrix out would take longer than the product. Here it is read once, from start to end.

use super::{Gemm, Lhs, Weights};
use crate::library::Library;
use crate::library::operands::{Block, Matrix};
use crate::library::simd::{Element, Routine, Simd, unrolled, with_element};

/// The sums of this many rows and columns, and their operands, fit 16 registers.
const MOST_ROWS: usize = 4;
const COLS: usize = 3;
const TASK_COLS: usize = 16 * COLS;
/// Shorter sums do not pay for adding up their lanes.
const FEWEST_TERMS: usize = 64;
/// A sum starts anew after this many terms, which bounds its error.
const BLOCK_TERMS: usize = 4096;

impl Library {
    /// Runs a product of floats if it is of this kind, and says whether it was.
    ///
    /// # Safety
    /// As for [`Library::matmul`].
    pub(in crate::library) unsafe fn try_dots(&self, gemm: &Gemm<'_>) -> bool {
        let &Gemm { batches, m, k, n, a: Lhs::Strided(a), b: Weights::Strided(b), out, place, .. } = gemm
        else {
            return false;
        };
        let are_alike = a.dtype == b.dtype && a.col_stride == 1 && b.row_stride == 1;
        if !are_alike || !(1..=MOST_ROWS).contains(&m) || k < FEWEST_TERMS || gemm.lifts.any() {
            return false;
        }
        let col_blocks = n.div_ceil(TASK_COLS);
        let blocks = batches * col_blocks;
        let is_shared = self.threads_for(blocks.saturating_mul(TASK_COLS * k)) > 1;
        let tasks = if is_shared { blocks } else { 1 };
        self.pool.for_each(tasks, out.scratch_bytes(), |task, scratch| {
            for block in if is_shared { task..task + 1 } else { 0..blocks } {
                let place = place(block / col_blocks);
                let first_col = block % col_blocks * TASK_COLS;
                let cols = first_col..n.min(first_col + TASK_COLS);
                let mut sums = [[0.0; TASK_COLS]; MOST_ROWS];
                let (a, b) = (a.offset(place.a), b.offset(place.b).at(0, first_col));
                let dots = Dots { a, b, rows: m, depth: k, cols: cols.len(), sums: &raw mut sums };
                // SAFETY: the block's columns are within the operands, and no other task has them.
                unsafe {
                    self.machine.run(&dots);
                    let tile = sums.as_ptr().cast();
                    out.deliver(
                        &place,
                        Block { rows: 0..m, cols, tile, tile_row_stride: TASK_COLS },
                        scratch,
                    );
                }
            }
        });
        true
    }
}

/// Adds `a · b` to `sums`.
struct Dots {
    a: Matrix,
    b: Matrix,
    rows: usize,
    depth: usize,
    cols: usize,
    sums: *mut [[f32; TASK_COLS]; MOST_ROWS],
}

impl Routine for Dots {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        for col in (0..self.cols).step_by(COLS) {
            // SAFETY: the caller's promise is passed on.
            unsafe {
                with_element!(self.a.dtype, E => {
                    let b = self.columns_from::<E>(col);
                    match self.rows {
                        1 => self.add_vectors::<S, E, 1>(b, col),
                        2 => self.add_vectors::<S, E, 2>(b, col),
                        3 => self.add_vectors::<S, E, 3>(b, col),
                        _ => self.add_vectors::<S, E, MOST_ROWS>(b, col),
                    }
                    self.add_last_terms(self.depth % S::LANES, b, col);
                })
            }
        }
    }
}

impl Dots {
    /// [`COLS`] columns from `first` on. Those past the end repeat the last.
    #[inline(always)]
    fn columns_from<E>(&self, first: usize) -> [*const E; COLS] {
        let mut b = [std::ptr::null(); COLS];
        unrolled!(col < COLS => { b[col] = self.b.at(0, (first + col).min(self.cols - 1)).data.cast() });
        b
    }

    /// The terms that fill whole vectors, for the columns `b`, which start with number `first`.
    #[inline(always)]
    unsafe fn add_vectors<S: Simd, E: Element, const ROWS: usize>(&self, b: [*const E; COLS], first: usize) {
        let mut a = [std::ptr::null::<E>(); ROWS];
        unrolled!(row < ROWS => { a[row] = self.a.at(row, 0).data.cast() });
        let whole = self.depth - self.depth % S::LANES;
        // SAFETY: each row and each column has `depth` adjacent elements, and the sums are this task's own.
        unsafe {
            let sums = &mut *self.sums;
            for start in (0..whole).step_by(BLOCK_TERMS) {
                let mut partial = [[S::splat(0.0); COLS]; ROWS];
                for step in (start..whole.min(start + BLOCK_TERMS)).step_by(S::LANES) {
                    let mut right = [S::splat(0.0); COLS];
                    unrolled!(col < COLS => { right[col] = E::load::<S>(b[col].add(step)) });
                    unrolled!(row < ROWS => {
                        let left = E::load::<S>(a[row].add(step));
                        unrolled!(col < COLS => { partial[row][col] = S::mul_add(left, right[col], partial[row][col]) });
                    });
                }
                unrolled!(row < ROWS => {
                    unrolled!(col < COLS => { sums[row][first + col] += S::sum(partial[row][col]) });
                });
            }
        }
    }

    #[inline(always)]
    unsafe fn add_last_terms<E: Element>(&self, count: usize, b: [*const E; COLS], first: usize) {
        if count == 0 {
            return;
        }
        // SAFETY: each row and each column has `depth` adjacent elements, and the sums are this task's own.
        unsafe {
            for row in 0..self.rows {
                let a = self.a.at(row, 0).data.cast::<E>();
                let place = (&mut *self.sums)[row][first..]
                    .first_chunk_mut::<COLS>()
                    .expect("whole groups of columns");
                let mut sums = *place;
                for step in self.depth - count..self.depth {
                    let left = a.add(step).read_unaligned().widen();
                    unrolled!(col < COLS => { sums[col] += left * b[col].add(step).read_unaligned().widen() });
                }
                *place = sums;
            }
        }
    }
}
