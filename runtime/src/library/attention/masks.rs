//! Work on a block of a mask, which is held as `[keys][width]`, with a query in each lane.
//!
//! Invariant: leaving out the keys that [`Block::keys_that_count`] drops changes at most the sign of a zero.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::Masking;
use crate::library::simd::{Routine, Simd};

/// A mask above this is not taken to hide its key.
const HIDING: f32 = -1000.0;
/// A score this far under the greatest has a weight of exactly 0.
const NO_WEIGHT: f64 = 110.0;
/// More than all the roundings of a score together, as a share of its terms.
const SLACK: f64 = 1.0 / 64.0;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub mask: *const f32,
    pub keys: usize,
    pub queries: usize,
    pub width: usize,
}

impl Block {
    /// How many keys are left without those at the end that no query can give any weight.
    ///
    /// `greatest` has each query's greatest score so far. `bound` gives a limit to the size of the
    /// block's scores before the mask, and is NaN if a key or a value is not finite.
    ///
    /// # Safety
    /// The block is readable.
    pub(super) unsafe fn keys_that_count(self, greatest: &[f32], bound: impl FnOnce() -> f64) -> usize {
        // SAFETY: the caller's promise.
        let row = |key: usize| unsafe { from_raw_parts(self.mask.add(key * self.width), self.queries) };
        let is_under = |key: usize, limit: f32| row(key).iter().fold(true, |all, &mask| all & (mask < limit));
        if !is_under(self.keys - 1, HIDING) {
            return self.keys;
        }
        let bound = bound() * (1.0 + SLACK);
        if bound.is_nan() || bound > 1e30 {
            return self.keys;
        }
        // Each query's greatest score is at least what it was, and at least that of the first key.
        let least = |(&so_far, &mask): (&f32, &f32)| f64::from(so_far).max(f64::from(mask) - bound);
        let floor = greatest.iter().zip(row(0)).map(least).fold(0.0, f64::min);
        let limit = ((floor - NO_WEIGHT - bound) * (1.0 + SLACK)).max(f32::MIN.into()) as f32;
        (0..self.keys).rfind(|&key| !is_under(key, limit)).map_or(0, |last| last + 1)
    }
}

/// Writes to `result` the sum of the squares of `[rows, cols]` elements. It is not finite unless they all are.
pub(super) struct SumOfSquares {
    pub first: *const f32,
    pub shape: [usize; 2],
    pub stride: usize,
    pub result: *mut f32,
}

impl Routine for SumOfSquares {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let [rows, cols] = self.shape;
        // SAFETY: every access is within the rows and columns.
        unsafe {
            let (mut sums, mut rest) = (S::splat(0.0), 0.0);
            for row in 0..rows {
                let row = self.first.add(row * self.stride);
                // From zero, the sum of small squares would be subnormal.
                let mut own = S::splat(f32::MIN_POSITIVE);
                for vector in 0..cols / S::LANES {
                    let values = S::load(row.add(vector * S::LANES));
                    own = S::mul_add(values, values, own);
                }
                sums = S::add(sums, own);
                for col in cols - cols % S::LANES..cols {
                    rest += *row.add(col) * *row.add(col);
                }
            }
            *self.result = S::sum(sums) + rest;
        }
    }
}

/// Applies a mask that fills to `len` scores.
pub(super) struct Fill {
    pub mask: *const f32,
    pub scores: *mut f32,
    pub len: usize,
}

impl Routine for Fill {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the two are distinct buffers of this length.
        let (mask, scores) =
            unsafe { (from_raw_parts(self.mask, self.len), from_raw_parts_mut(self.scores, self.len)) };
        for (score, &mask) in scores.iter_mut().zip(mask) {
            *score = Masking::Fill.apply(mask, *score);
        }
    }
}
