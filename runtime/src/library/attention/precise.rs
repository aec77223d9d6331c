//! One query's result in f64, for the rows to which the fast kernels give no finite one.
//!
//! Those kernels may overflow on the way to a finite result, and give a weight of 0 to values that a
//! query does not see, which makes NaN of an infinity. This does neither, and is many times slower.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::rows::widen;
use super::{Attention, Head, LOWEST, NanRows, Scores};
use crate::library::simd::{Machine, Routine, Simd};

/// Computes one row of a head's result.
pub(super) struct PreciseRow<'a> {
    pub call: &'a Attention<'a>,
    pub machine: Machine,
    pub head: &'a Head,
    pub query: usize,
    /// [`PreciseRow::scratch_words`] of it, aligned for f64.
    pub scratch: *mut f32,
    /// For the score function.
    pub kernels_scratch: *mut [u8],
    /// Where the row goes.
    pub result: *mut f32,
}

impl PreciseRow<'_> {
    pub(super) fn scratch_words(call: &Attention<'_>) -> usize {
        2 * call.dv + call.d + call.d.max(call.dv)
    }

    /// The score of a key, given its product with the query.
    unsafe fn score(&self, key: usize, product: f64) -> f32 {
        let mut score = (product * f64::from(self.call.scale)) as f32;
        let queries = self.query..self.query + 1;
        let scores = Scores { head: self.head.index, queries, keys: key..key + 1, first: &raw mut score };
        // SAFETY: the scratch is the running task's own.
        self.call.apply_score(scores, unsafe { &mut *self.kernels_scratch });
        score
    }
}

impl Routine for PreciseRow<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let PreciseRow { call, machine, head, query, scratch, .. } = *self;
        let Attention { d, dv, nan_rows, .. } = *call;
        // SAFETY: the three parts make up the scratch, and each key that a query sees is a row of `k` and `v`.
        unsafe {
            let sums = from_raw_parts_mut(scratch.cast::<f64>(), dv);
            let q = scratch.add(2 * dv);
            let row = q.add(d);
            sums.fill(0.0);
            widen(machine, head.q.at(query, 0), [1, d], q);

            let mut greatest = f64::from(LOWEST);
            let mut total = 0.0;
            let mut is_nan = false;
            for key in call.keys_seen(head, query) {
                widen(machine, head.k.at(key, 0), [1, d], row);
                let score = f64::from(self.score(key, dot(from_raw_parts(q, d), from_raw_parts(row, d))));
                is_nan |= score.is_nan() || score == f64::INFINITY;
                if is_nan && nan_rows != NanRows::Zero {
                    break;
                }
                if !is_nan && score > greatest {
                    let shrink = (greatest - score).exp();
                    sums.iter_mut().for_each(|sum| *sum *= shrink);
                    total *= shrink;
                    greatest = score;
                }
                let weight = if is_nan { 0.0 } else { (score - greatest).exp() };
                total += weight;
                widen(machine, head.v.at(key, 0), [1, dv], row);
                for (sum, &value) in sums.iter_mut().zip(from_raw_parts(row, dv)) {
                    *sum += weight * f64::from(value);
                }
            }

            let factor = match (is_nan, nan_rows) {
                (true, NanRows::Zero) => 0.0,
                (true, _) => f64::NAN,
                _ if total == 0.0 => call.weightless_factor().into(),
                _ => total.recip(),
            };
            for (result, sum) in from_raw_parts_mut(self.result, dv).iter_mut().zip(sums) {
                *result = (*sum * factor) as f32;
            }
        }
    }
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Separate sums, which the compiler can keep in the lanes of a vector.
    const SUMS: usize = 8;
    let (a_chunks, a_rest) = a.as_chunks::<SUMS>();
    let (b_chunks, b_rest) = b.as_chunks::<SUMS>();
    let mut sums = [0.0; SUMS];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..SUMS {
            sums[lane] += f64::from(a[lane]) * f64::from(b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b));
    sums.into_iter().chain(rest).sum()
}
