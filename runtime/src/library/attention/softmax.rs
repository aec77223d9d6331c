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
    /// What each panel prefetches: a line of each of these for every key.
    pub ahead: [[Lines; 2]; GROUP_PANELS],
}

/// One cache line from each row of a matrix. They lie too far apart for the processor to foresee.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    first: *const u8,
    stride_bytes: isize,
}

impl Lines {
    /// All that make up the first `cols` columns.
    pub(super) fn of(rows: Matrix, cols: usize) -> impl Iterator<Item = Lines> + Clone {
        let size = rows.dtype.size_bytes();
        let stride_bytes = rows.row_stride * size as isize;
        (0..cols * size)
            .step_by(64)
            .map(move |byte| Lines { first: rows.data.wrapping_add(byte), stride_bytes })
    }

    /// A line that is in cache already, over and over.
    pub(super) fn none(cached: *const f32) -> Lines {
        Lines { first: cached.cast(), stride_bytes: 0 }
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
impl Routine for Softmax {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Softmax { keys, panels, scores, mask, out, out_rows, ahead, .. } = *self;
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
                    for lines in ahead[panel] {
                        S::prefetch(lines.first.wrapping_offset(key as isize * lines.stride_bytes));
                    }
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
