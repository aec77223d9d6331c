//! Attention for one position at a time, as in decoding: it reads keys and values where they lie.
//!
//! Memory is the limit here, so heads that share their keys are done together, and a block of keys is
//! fetched while the block of values before it is used. Invariant: a head's sums do not depend on which
//! others it is done with.
#![allow(clippy::needless_range_loop, reason = "the indices also form addresses")]

use std::array::from_fn;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use tensmith_ir::DType;

use super::exp::weight;
use super::precise::PreciseRow;
use super::rows::{Row, widen, with_row};
use super::tiny::Tiny;
use super::{Attention, Head, LOWEST, Scores};
use crate::library::Library;
use crate::library::convert::Convert;
use crate::library::operands::{Buffers, Matrix, piece};
use crate::library::simd::{Machine, Routine, Simd, with_element};
use crate::library::subnormals::Floats;

/// The keys in a block: a whole number of any vector.
const KEYS: usize = 64;
/// The most heads that are done together.
const HEADS: usize = 4;

pub(super) unsafe fn run(library: &Library, call: &Attention<'_>) {
    let count = call.heads() * call.lq;
    let sharing = call.sharing_heads();
    let buffers = Buffers([
        HEADS * call.d,
        HEADS * KEYS,
        HEADS * call.dv,
        PreciseRow::scratch_words(call).max(KEYS * (call.d + call.dv)),
    ]);
    // SAFETY: the caller vouches for the operands.
    let tiny = unsafe { Tiny::of(library.machine, call) };
    // Each key is loaded for few multiply-adds, which makes those four times as slow.
    let threads = library.threads_for(call.multiply_adds().saturating_mul(4));
    let tasks = (threads * (count / threads / (2 * HEADS)).clamp(1, threads.min(4))).min(count);
    library.pool.for_each(tasks, buffers.bytes() + call.kernels_scratch_bytes(), |task, scratch| {
        let (buffers, kernels_scratch) = buffers.cut(scratch);
        let mut task_state = Task { machine: library.machine, call, tiny, buffers, kernels_scratch };
        let mut rest = piece(count, tasks, task);
        while !rest.is_empty() {
            let member = rest.start % sharing;
            let query = rest.start / sharing % call.lq;
            let first = rest.start / sharing / call.lq * sharing + member;
            let together = rest.len().min(sharing - member).min(HEADS);
            let head = |index: usize| call.head(first + index);
            // SAFETY: these heads share their keys, and their rows of `out` are the task's own.
            unsafe {
                match together {
                    1 => task_state.attend::<1>(from_fn(head), query),
                    2 => task_state.attend::<2>(from_fn(head), query),
                    3 => task_state.attend::<3>(from_fn(head), query),
                    _ => task_state.attend::<HEADS>(from_fn(head), query),
                }
            }
            rest.start += together;
        }
    });
}

/// What one thread works with.
struct Task<'a> {
    machine: Machine,
    call: &'a Attention<'a>,
    tiny: Tiny,
    /// The queries, their scores, their weighted sums, and room to spare.
    buffers: [*mut f32; 4],
    kernels_scratch: &'a mut [u8],
}

impl Task<'_> {
    /// # Safety
    /// The heads share their keys, values and bounds, and the buffers have the sizes that [`run`] gives them.
    unsafe fn attend<const N: usize>(&mut self, heads: [Head; N], query: usize) {
        let Task { machine, call, tiny, buffers: [q, scores, sums, spare], .. } = *self;
        let out: [*mut f32; N] = from_fn(|index| sums.wrapping_add(index * call.dv));
        let all_keys = Rows::new(heads[0].k, call.d);
        let all_values = Rows::new(heads[0].v, call.dv);
        let mut softmax = [Softmax { max: LOWEST, sum: 0.0 }; N];
        // SAFETY: columns stay within the operands' sizes, and keys among those that the query sees.
        unsafe {
            for (index, head) in heads.iter().enumerate() {
                let to = q.add(index * call.d);
                machine.run(&Convert { from: head.q.at(query, 0), rows: 1, cols: call.d, to, to_stride: 0 });
                out[index].write_bytes(0, call.dv);
            }
            tiny.prepare_queries_or_keys(machine, Floats::line(q, N * call.d));
            let seen = call.keys_seen(&heads[0], query);
            for first in seen.clone().step_by(KEYS) {
                let keys = first..seen.end.min(first + KEYS);
                let mut k = all_keys.starting_at(first);
                let mut v = all_values.starting_at(first);
                if tiny.queries_or_keys {
                    k = k.copied(machine, [keys.len(), call.d], spare);
                    tiny.prepare_queries_or_keys(machine, Floats::line(spare, keys.len() * call.d));
                }
                if tiny.values {
                    let copy = spare.add(KEYS * call.d);
                    v = v.copied(machine, [keys.len(), call.dv], copy);
                    tiny.prepare_values(machine, Floats::line(copy, keys.len() * call.dv));
                }
                let block = Block { call, q, k, v, keys: keys.len(), scores, softmax: &raw mut softmax, out };
                machine.run(&Products(&block));
                for (index, head) in heads.iter().enumerate() {
                    let first = scores.add(index * KEYS);
                    let own =
                        Scores { head: head.index, queries: query..query + 1, keys: keys.clone(), first };
                    call.apply_score(own, self.kernels_scratch);
                    from_raw_parts_mut(first, KEYS)[keys.len()..].fill(f32::NEG_INFINITY);
                }
                machine.run(&block);
            }
            for ((head, sums), Softmax { sum, .. }) in heads.iter().zip(out).zip(softmax) {
                self.finish(head, query, sums, sum);
            }
        }
    }

    /// Divides a query's weighted values by the sum of its weights, and hands them on.
    ///
    /// # Safety
    /// `sums` is one row of its buffer.
    // One copy serves every number of heads.
    #[inline(never)]
    unsafe fn finish(&mut self, head: &Head, query: usize, sums: *mut f32, sum: f32) {
        let Task { machine, call, tiny, buffers: [.., spare], .. } = *self;
        let factor = call.normalizing_factor(sum);
        // SAFETY: the caller's promise; the query's row of the result is this task's own.
        unsafe {
            Floats::line(sums, call.dv).map(machine, |value| value * factor);
            tiny.finish(machine, Floats::line(sums, call.dv));
            let is_finite =
                from_raw_parts(sums, call.dv).iter().fold(true, |all, value| all & value.is_finite());
            if !is_finite && call.is_in_doubt(sum) {
                let kernels_scratch = &raw mut *self.kernels_scratch;
                machine.run(&PreciseRow {
                    call,
                    machine,
                    head,
                    query,
                    scratch: spare,
                    kernels_scratch,
                    result: sums,
                });
            }
            call.place_of_results(head, query, sums).0.copy_from(sums, call.dv);
        }
        call.deliver(head, query..query + 1, sums, self.kernels_scratch);
    }
}

/// Keys, or values.
#[derive(Clone, Copy)]
struct Rows {
    first: Matrix,
    stride_bytes: isize,
    row_bytes: usize,
}

impl Rows {
    fn new(first: Matrix, cols: usize) -> Rows {
        let size = first.dtype.size_bytes();
        Rows {
            first,
            stride_bytes: first.row_stride * size as isize,
            row_bytes: with_row!(first.dtype, E => E::bytes(cols)),
        }
    }

    #[inline(always)]
    fn row(&self, key: usize) -> *const u8 {
        self.first.data.wrapping_offset(key as isize * self.stride_bytes)
    }

    fn starting_at(self, key: usize) -> Rows {
        Rows { first: Matrix { data: self.row(key), ..self.first }, ..self }
    }

    /// # Safety
    /// As for [`widen`].
    unsafe fn copied(self, machine: Machine, [rows, cols]: [usize; 2], to: *mut f32) -> Rows {
        // SAFETY: the caller's promise is passed on.
        unsafe { widen(machine, self.first, [rows, cols], to) };
        Rows::new(Matrix::row_major(to.cast(), DType::F32, cols), cols)
    }

    /// The row need not exist.
    #[inline(always)]
    unsafe fn prefetch<S: Simd>(&self, key: usize) {
        for line in 0..self.row_bytes.div_ceil(64) {
            // SAFETY: any address will do.
            unsafe { S::prefetch(self.row(key).wrapping_add(64 * line)) }
        }
    }
}

/// The largest score so far, and the sum of the weights, which are relative to it.
#[derive(Clone, Copy)]
struct Softmax {
    max: f32,
    sum: f32,
}

/// Adds the scores of one block of keys to the results of `N` heads.
struct Block<'a, const N: usize> {
    call: &'a Attention<'a>,
    /// The queries, one after another.
    q: *const f32,
    k: Rows,
    v: Rows,
    keys: usize,
    /// [`KEYS`] for each head. After the last key they are `-inf`.
    scores: *mut f32,
    softmax: *mut [Softmax; N],
    /// The weighted sums of the values so far.
    out: [*mut f32; N],
}

impl<const N: usize> Routine for Block<'_, N> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let mut kept = [0.0; N];
        // SAFETY: the dtypes say what `k` and `v` hold, and `scores` has a whole block for each head.
        unsafe {
            S::enter(&Weigh { scores: self.scores, softmax: self.softmax, kept: kept.as_mut_ptr() });
            with_row!(self.v.first.dtype, E => self.mix::<S, E>(kept));
        }
    }
}

/// Turns each head's scores of a block into weights.
struct Weigh {
    scores: *mut f32,
    softmax: *mut [Softmax],
    /// Gets, for each head, the factor of what was summed before.
    kept: *mut f32,
}

impl Routine for Weigh {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: there is a block of scores and a factor for each softmax.
        unsafe {
            for (head, softmax) in (*self.softmax).iter_mut().enumerate() {
                let greatest = greatest_score::<S>(self.scores.add(head * KEYS), softmax.max);
                let mut sum = S::splat(0.0);
                for vector in 0..KEYS / S::LANES {
                    let score = self.scores.add(head * KEYS + vector * S::LANES);
                    let weight = weight::<S>(S::sub(S::load(score), S::splat(greatest)));
                    S::store(score, weight);
                    sum = S::add(sum, weight);
                }
                let kept = (softmax.max - greatest).exp();
                *softmax = Softmax { max: greatest, sum: softmax.sum * kept + S::sum(sum) };
                self.kept.add(head).write(kept);
            }
        }
    }
}

/// The greatest of `floor` and one head's scores of a block. A NaN among them may be passed over.
#[inline(always)]
unsafe fn greatest_score<S: Simd>(scores: *const f32, floor: f32) -> f32 {
    let mut lanes = [floor; KEYS];
    // SAFETY: a block is a whole number of vectors, and so has room for one.
    unsafe {
        let mut greatest = S::splat(floor);
        for vector in 0..KEYS / S::LANES {
            greatest = S::max(S::load(scores.add(vector * S::LANES)), greatest);
        }
        S::store(lanes.as_mut_ptr(), greatest);
    }
    lanes[..S::LANES].iter().fold(floor, |greatest, &lane| if lane > greatest { lane } else { greatest })
}

/// Writes the scaled products of a block in the place of its scores.
struct Products<'a, const N: usize>(&'a Block<'a, N>);

impl<const N: usize> Routine for Products<'_, N> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the dtype says what `k` holds.
        unsafe { with_row!(self.0.k.first.dtype, E => self.0.multiply::<S, E>()) }
    }
}

impl<const N: usize> Block<'_, N> {
    #[inline(always)]
    unsafe fn multiply<S: Simd, E: Row>(&self) {
        let Block { q, k, v, keys, scores, .. } = *self;
        let Attention { d, scale, .. } = *self.call;
        // SAFETY: keys stay within the block, and columns below `d`.
        unsafe {
            for key in 0..keys {
                v.prefetch::<S>(key);
                let (row, mut sums) = (k.row(key), [S::splat(0.0); N]);
                for vector in 0..d / S::LANES {
                    let part = E::load::<S>(row, vector * S::LANES);
                    for head in 0..N {
                        sums[head] =
                            S::mul_add(S::load(q.add(head * d + vector * S::LANES)), part, sums[head]);
                    }
                }
                let mut products = [0.0; N];
                for head in 0..N {
                    products[head] = S::sum(sums[head]);
                }
                for col in d - d % S::LANES..d {
                    let element = E::get(row, col);
                    for head in 0..N {
                        products[head] += *q.add(head * d + col) * element;
                    }
                }
                for head in 0..N {
                    *scores.add(head * KEYS + key) = products[head] * scale;
                }
            }
        }
    }

    /// Scales each head's result by `kept`, and adds the weighted values.
    #[inline(always)]
    unsafe fn mix<S: Simd, E: Row>(&self, kept: [f32; N]) {
        let (dv, mut col) = (self.call.dv, 0);
        // SAFETY: each call's columns stay below `dv`.
        unsafe {
            while const { 4 * N < S::REGISTERS } && col + 4 * S::LANES <= dv {
                col = self.mix_vectors::<S, E, 4>(col, kept);
            }
            while col + S::LANES <= dv {
                col = self.mix_vectors::<S, E, 1>(col, kept);
            }
            for col in col..dv {
                let mut sums = kept;
                for head in 0..N {
                    sums[head] *= *self.out[head].add(col);
                }
                for key in 0..self.keys {
                    let value = E::get(self.v.row(key), col);
                    for head in 0..N {
                        sums[head] += *self.scores.add(head * KEYS + key) * value;
                    }
                }
                for head in 0..N {
                    *self.out[head].add(col) = sums[head];
                }
            }
        }
    }

    /// Does `VECTORS` vectors of columns from `col` on, and returns the next column.
    #[inline(always)]
    unsafe fn mix_vectors<S: Simd, E: Row, const VECTORS: usize>(&self, col: usize, kept: [f32; N]) -> usize {
        // SAFETY: the caller checked that the columns exist.
        unsafe {
            let mut sums = [[S::splat(0.0); N]; VECTORS];
            for key in 0..self.keys {
                if col == 0 {
                    self.k.prefetch::<S>(KEYS + key);
                }
                for vector in 0..VECTORS {
                    let values = E::load::<S>(self.v.row(key), col + vector * S::LANES);
                    for head in 0..N {
                        let weight = S::splat(*self.scores.add(head * KEYS + key));
                        sums[vector][head] = S::mul_add(weight, values, sums[vector][head]);
                    }
                }
            }
            for vector in 0..VECTORS {
                for head in 0..N {
                    let out = self.out[head].add(col + vector * S::LANES);
                    S::store(out, S::mul_add(S::load(out), S::splat(kept[head]), sums[vector][head]));
                }
            }
        }
        col + VECTORS * S::LANES
    }
}
