//! Attention for one query at a time, as in decoding: it reads keys and values where they lie.

use super::exp::exp;
use super::rows::{Row, with_row};
use super::{Attention, LOWEST};
use crate::library::Library;
use crate::library::convert::Convert;
use crate::library::denormals::Flush;
use crate::library::operands::{Buffers, Matrix, piece};
use crate::library::simd::{Routine, Simd, with_element};

pub(super) unsafe fn run(library: &Library, call: &Attention<'_>) {
    let (machine, count) = (library.machine, call.all_heads() * call.lq);
    let buffers = Buffers([call.d, call.lk.next_multiple_of(machine.lanes()), call.dv]);
    // Each key is loaded for a single multiply-add, which makes that four times as slow.
    let batches = if library.threads_for(call.multiply_adds().saturating_mul(4)) == 1 { 1 } else { count };
    library.pool.for_each(batches, buffers.bytes(), |batch, scratch| {
        let _flush = Flush::begin();
        let ([q, scores, spare], _) = buffers.cut(scratch);
        for index in piece(count, batches, batch) {
            let (head, query) = (call.head(index / call.lq), index % call.lq);
            let (keys, out) = (call.keys_seen(query), head.out.at(query, 0).data.cast_mut().cast::<f32>());
            let mut sum = 0.0;
            // SAFETY: the buffers have the sizes used here, and this row of `out` is the task's own.
            unsafe {
                let row = |from: Matrix, cols, to| {
                    machine.run(&Convert { from: from.at(query, 0), rows: 1, cols, to, to_stride: 0 });
                };
                row(head.q, call.d, q);
                match head.mask {
                    Some(mask) => row(mask, keys, scores),
                    None => scores.write_bytes(0, keys),
                }
                machine.run(&Query { call, q, k: head.k, v: head.v, keys, scores, sum: &raw mut sum, out });
                if sum.is_nan() || sum == 0.0 {
                    call.nan_row(machine, &head, out, spare);
                }
            }
        }
    });
}

struct Query<'a> {
    call: &'a Attention<'a>,
    q: *const f32,
    k: Matrix,
    v: Matrix,
    keys: usize,
    /// Holds the mask at first. It has room up to a whole vector.
    scores: *mut f32,
    /// Gets softmax's denominator.
    sum: *mut f32,
    out: *mut f32,
}

impl Routine for Query<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the dtypes say what `k` and `v` hold, and `scores` has room for the last vector.
        unsafe {
            let max = S::splat(with_row!(self.k.dtype, E => self.score::<S, E>()));
            let padded = self.keys.next_multiple_of(S::LANES);
            std::slice::from_raw_parts_mut(self.scores.add(self.keys), padded - self.keys)
                .fill(f32::NEG_INFINITY);
            let mut sum = S::splat(0.0);
            for vector in 0..padded / S::LANES {
                let score = self.scores.add(vector * S::LANES);
                let weight = exp::<S>(S::sub(S::load(score), max));
                S::store(score, weight);
                sum = S::add(sum, weight);
            }
            *self.sum = S::sum(sum);
            with_row!(self.v.dtype, E => self.mix::<S, E>(self.sum.read().recip()));
        }
    }
}

impl Query<'_> {
    /// Adds the scaled products to the scores, and returns the largest.
    #[inline(always)]
    unsafe fn score<S: Simd, E: Row>(&self) -> f32 {
        const KEYS: usize = 4;
        let (&Query { q, k, keys, scores, .. }, Attention { d, scale, .. }) = (self, *self.call);
        let mut max = LOWEST;
        for first in (0..keys).step_by(KEYS) {
            // SAFETY: rows are clamped to the last key, and columns stay below `d`.
            unsafe {
                let (mut rows, mut sums) = ([k.data; KEYS], [S::splat(0.0); KEYS]);
                for (key, row) in rows.iter_mut().enumerate() {
                    *row = k.at((first + key).min(keys - 1), 0).data;
                }
                for vector in 0..d / S::LANES {
                    let q = S::load(q.add(vector * S::LANES));
                    for (sum, row) in sums.iter_mut().zip(rows) {
                        *sum = S::mul_add(q, E::load::<S>(row, vector * S::LANES), *sum);
                    }
                }
                for key in 0..KEYS {
                    if first + key < keys {
                        let mut product = S::sum(sums[key]);
                        for col in d - d % S::LANES..d {
                            product += *q.add(col) * E::get(rows[key], col);
                        }
                        let score = scores.add(first + key);
                        *score += product * scale;
                        max = if *score > max { *score } else { max };
                    }
                }
            }
        }
        max
    }

    /// Writes the weighted sum of the values, times `factor`.
    #[inline(always)]
    unsafe fn mix<S: Simd, E: Row>(&self, factor: f32) {
        let (dv, mut col) = (self.call.dv, 0);
        // SAFETY: each call's columns stay below `dv`.
        unsafe {
            while col + 8 * S::LANES <= dv {
                col = self.mix_vectors::<S, E, 8>(col, factor);
            }
            if col + 4 * S::LANES <= dv {
                col = self.mix_vectors::<S, E, 4>(col, factor);
            }
            while col + S::LANES <= dv {
                col = self.mix_vectors::<S, E, 1>(col, factor);
            }
            for col in col..dv {
                let value = |key| E::get(self.v.at(key, 0).data, col);
                *self.out.add(col) =
                    factor * (0..self.keys).map(|key| *self.scores.add(key) * value(key)).sum::<f32>();
            }
        }
    }

    /// Does `VECTORS` vectors of columns from `col` on, and returns the next column.
    #[inline(always)]
    unsafe fn mix_vectors<S: Simd, E: Row, const VECTORS: usize>(&self, col: usize, factor: f32) -> usize {
        // SAFETY: the caller checked that the columns exist.
        unsafe {
            let mut sums = [S::splat(0.0); VECTORS];
            for key in 0..self.keys {
                let row = self.v.at(key, 0).data;
                let weight = S::splat(*self.scores.add(key));
                for (vector, sum) in sums.iter_mut().enumerate() {
                    *sum = S::mul_add(weight, E::load::<S>(row, col + vector * S::LANES), *sum);
                }
            }
            for (vector, &sum) in sums.iter().enumerate() {
                S::store(self.out.add(col + vector * S::LANES), S::mul(sum, S::splat(factor)));
            }
        }
        col + VECTORS * S::LANES
    }
}
