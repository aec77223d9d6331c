//! The running softmax of blockwise attention, on a group of queries with one in each lane.

use super::exp::exp;
use crate::library::operands::Matrix;
use crate::library::simd::{Routine, Simd};

/// The panels in a group of queries.
pub(super) const GROUP_PANELS: usize = 2;

/// Turns a block of scores into weights, and rescales the running result to the new maximum.
pub(super) struct Softmax {
    pub keys: usize,
    pub panels: usize,
    pub scores: *mut f32,
    pub mask: Option<*const f32>,
    pub max: *mut f32,
    pub sum: *mut f32,
    pub out: *mut f32,
    pub out_rows: usize,
    /// The next block's keys and values. The task's `n`th panel fetches the `n`th line of each row.
    pub ahead: [Ahead; 2],
    pub first_panel: usize,
}

/// Rows to prefetch. They lie too far apart for the processor to foresee.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    first: *const u8,
    row_bytes: usize,
    stride_bytes: isize,
}

impl Ahead {
    pub(super) fn new(rows: Matrix, cols: usize) -> Ahead {
        let size = rows.dtype.size_bytes();
        Ahead { first: rows.data, row_bytes: cols * size, stride_bytes: rows.row_stride * size as isize }
    }

    #[inline(always)]
    fn line(&self, row: usize, line: usize) -> *const u8 {
        let byte = (64 * line).min(self.row_bytes.saturating_sub(1));
        self.first.wrapping_add(byte).wrapping_offset(row as isize * self.stride_bytes)
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
impl Routine for Softmax {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Softmax { keys, panels, scores, mask, out, out_rows, ahead, first_panel, .. } = *self;
        let width = GROUP_PANELS * 2 * S::LANES;
        for panel in 0..panels {
            let lanes = [2 * panel * S::LANES, (2 * panel + 1) * S::LANES];
            // SAFETY: each buffer has `width` lanes a row, and as many rows as are visited.
            unsafe {
                let old_max = [S::load(self.max.add(lanes[0])), S::load(self.max.add(lanes[1]))];
                let mut max = old_max;
                for key in 0..keys {
                    for v in 0..2 {
                        let at = key * width + lanes[v];
                        let mut score = S::load(scores.add(at));
                        if let Some(mask) = mask {
                            score = S::add(score, S::load(mask.add(at)));
                            S::store(scores.add(at), score);
                        }
                        max[v] = S::max(max[v], score);
                    }
                }
                let mut sum = [S::splat(0.0); 2];
                for key in 0..keys {
                    S::prefetch(ahead[0].line(key, first_panel + panel));
                    S::prefetch(ahead[1].line(key, first_panel + panel));
                    for v in 0..2 {
                        let score = scores.add(key * width + lanes[v]);
                        let weight = exp::<S>(S::sub(S::load(score), max[v]));
                        S::store(score, weight);
                        sum[v] = S::add(sum[v], weight);
                    }
                }
                for v in 0..2 {
                    let (shrink, old_sum) = (exp::<S>(S::sub(old_max[v], max[v])), self.sum.add(lanes[v]));
                    S::store(self.max.add(lanes[v]), max[v]);
                    S::store(old_sum, S::mul_add(S::load(old_sum), shrink, sum[v]));
                    for row in 0..out_rows {
                        let out = out.add(row * width + lanes[v]);
                        S::store(out, S::mul(S::load(out), shrink));
                    }
                }
            }
        }
    }
}

/// Divides each lane of a group's `rows` rows by its sum.
pub(super) struct Normalize {
    pub out: *mut f32,
    pub rows: usize,
    pub sums: *const f32,
}

impl Routine for Normalize {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Normalize { out, rows, sums } = *self;
        for vector in 0..2 * GROUP_PANELS {
            // SAFETY: a group has that many vectors in each row, and in its sums.
            unsafe {
                let factor = S::div(S::splat(1.0), S::load(sums.add(vector * S::LANES)));
                for row in 0..rows {
                    let out = out.add((row * 2 * GROUP_PANELS + vector) * S::LANES);
                    S::store(out, S::mul(S::load(out), factor));
                }
            }
        }
    }
}
