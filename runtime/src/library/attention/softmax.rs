//! The running softmax of blockwise attention, on a group of queries with one in each lane.

use super::exp::{UNIT_WEIGHT, weight};
use crate::library::operands::Matrix;
use crate::library::simd::{Routine, Simd};

/// The panels in a group of queries.
pub(super) const GROUP_PANELS: usize = 2;

/// Turns a block of scores into weights, and rescales the running result to the new maximum.
pub(super) struct Softmax {
    pub keys: usize,
    pub panels: usize,
    pub scores: *mut f32,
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
        let Softmax { keys, panels, scores, out, out_rows, ahead, .. } = *self;
        let width = GROUP_PANELS * 2 * S::LANES;
        for panel in 0..panels {
            let lanes = [2 * panel * S::LANES, (2 * panel + 1) * S::LANES];
            // SAFETY: each buffer has `width` lanes a row, and as many rows as are visited.
            unsafe {
                let old_max = [S::load(self.max.add(lanes[0])), S::load(self.max.add(lanes[1]))];
                let mut max = old_max;
                for key in 0..keys {
                    for v in 0..2 {
                        max[v] = S::max(max[v], S::load(scores.add(key * width + lanes[v])));
                    }
                }
                let mut sum = [S::splat(0.0); 2];
                for key in 0..keys {
                    for lines in ahead[panel] {
                        S::prefetch(lines.first.wrapping_offset(key as isize * lines.stride_bytes));
                    }
                    for v in 0..2 {
                        let score = scores.add(key * width + lanes[v]);
                        let weight = weight::<S>(S::sub(S::load(score), max[v]));
                        S::store(score, weight);
                        sum[v] = S::add(sum[v], weight);
                    }
                }
                for v in 0..2 {
                    // As one factor, these two could be subnormal.
                    let per_unit = S::splat(UNIT_WEIGHT.recip());
                    let shrink = weight::<S>(S::sub(old_max[v], max[v]));
                    let old_sum = self.sum.add(lanes[v]);
                    S::store(self.max.add(lanes[v]), max[v]);
                    S::store(old_sum, S::mul_add(S::mul(S::load(old_sum), per_unit), shrink, sum[v]));
                    for row in 0..out_rows {
                        let out = out.add(row * width + lanes[v]);
                        S::store(out, S::mul(S::mul(S::load(out), per_unit), shrink));
                    }
                }
            }
        }
    }
}

/// Multiplies each lane of a group's `rows` rows by its factor. In the factor's place it leaves 0 if
/// the whole lane is then finite, and NaN if not.
pub(super) struct Normalize {
    pub out: *mut f32,
    pub rows: usize,
    pub factors: *mut f32,
}

impl Routine for Normalize {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        const VECTORS: usize = 2 * GROUP_PANELS;
        let Normalize { out, rows, factors } = *self;
        // SAFETY: a group has that many vectors in each row, and in its factors.
        unsafe {
            let mut probes = [S::splat(0.0); VECTORS];
            for row in 0..rows {
                for (vector, probe) in probes.iter_mut().enumerate() {
                    let out = out.add((row * VECTORS + vector) * S::LANES);
                    let result = S::mul(S::load(out), S::load(factors.add(vector * S::LANES)));
                    S::store(out, result);
                    *probe = S::mul_add(result, S::splat(0.0), *probe);
                }
            }
            for (vector, probe) in probes.into_iter().enumerate() {
                S::store(factors.add(vector * S::LANES), probe);
            }
        }
    }
}

/// Zeroes the lanes after the first `queries` in a group's `rows` rows, and some before them. Idle lanes
/// are computed too, and what earlier work left there may read as subnormal.
pub(super) struct ClearIdleLanes {
    pub first: *mut f32,
    pub rows: usize,
    pub queries: usize,
}

impl Routine for ClearIdleLanes {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        const VECTORS: usize = 2 * GROUP_PANELS;
        for vector in self.queries / S::LANES..VECTORS {
            for row in 0..self.rows {
                // SAFETY: a group has that many vectors in each row.
                unsafe { S::store(self.first.add((row * VECTORS + vector) * S::LANES), S::splat(0.0)) }
            }
        }
    }
}
