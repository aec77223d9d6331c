//! Attention for many queries: blocks of keys pass by, and a running softmax folds each one in.
//!
//! Everything is held transposed, with a query in each lane: `scores' = k * q'` and
//! `out' = v' * weights'`. So softmax needs no sums across lanes, and the weights come out laid out
//! as the microkernel wants its panels.
//!
//! Invariant: the borders of key blocks and query groups depend on the shape alone.

use std::array::from_fn;
use std::cell::LazyCell;
use std::ops::Range;

use tensmith_ir::DType;

use super::masks::{self, Fill, SumOfSquares};
use super::precise::PreciseRow;
use super::rows::{store, widen};
use super::softmax::{ClearIdleLanes, GROUP_PANELS, Lines, Normalize, Softmax};
use super::tiny::Tiny;
use super::{Attention, Head, LOWEST, Masking};
use crate::library::Library;
use crate::library::convert::Convert;
use crate::library::operands::{Buffers, Matrix, padded_stride, piece};
use crate::library::product::Product;
use crate::library::simd::Machine;
use crate::library::strip::{Format, Panels, Start};
use crate::library::subnormals::Floats;

/// The most scores in a block, so that they stay in the first-level cache.
const BLOCK_SCORES: usize = 4096;
/// The most queries in a task. They share the work of copying each block of keys and values.
const TASK_QUERIES: usize = 384;
/// The largest mask that a thread keeps transposed, for the next head that has the same one.
const KEPT_MASK_SCORES: usize = 1 << 16;

pub(super) unsafe fn run(library: &Library, call: &Attention<'_>) {
    let machine = library.machine;
    let width = GROUP_PANELS * machine.panel_cols();
    let (groups, heads) = (call.lq.div_ceil(width), call.all_heads());
    let threads = library.threads_for(call.multiply_adds());
    let mut parts = call.lq.div_ceil(TASK_QUERIES);
    while parts < groups && !(heads * parts).is_multiple_of(threads) && heads * parts < 8 * threads {
        parts += 1;
    }
    let key_blocks = call.lk.div_ceil((BLOCK_SCORES / width).max(96));
    let (keys, queries) = (call.lk.div_ceil(key_blocks.max(1)), groups.div_ceil(parts) * width);
    let v_stride = padded_stride(keys);
    let keeps_mask = call.mask.is_some() && queries * call.lk <= KEPT_MASK_SCORES;
    let buffers = Buffers([
        queries * call.d,
        queries * call.dv,
        queries,
        queries,
        keys * call.d.max(call.dv),
        call.dv * v_stride,
        keys * width,
        if keeps_mask { queries * call.lk } else { keys * width },
        PreciseRow::scratch_words(call).max(width * call.dv),
    ]);
    // SAFETY: the caller vouches for the operands.
    let tiny = unsafe { Tiny::of(machine, call) };
    let count = heads * parts;
    let batches = if threads == 1 { 1 } else { count };
    library.pool.run(batches, buffers.bytes(), &|mine, scratch| {
        let ([q, out, max, sum, k, v, scores, mask, spare], _) = buffers.cut(scratch);
        let mut kept = None;
        for index in mine.flat_map(|batch| piece(count, batches, batch)) {
            let groups = piece(groups, parts, index % parts);
            let queries = groups.start * width..call.lq.min(groups.end * width);
            let head = call.head(index / parts);
            let wanted = head.mask.map(|mask| (mask.data, queries.start));
            let mask_copy = match std::mem::replace(&mut kept, wanted) == wanted {
                _ if !keeps_mask => MaskCopy::OneBlock,
                true => MaskCopy::Kept,
                false => MaskCopy::ToKeep,
            };
            let task = Task {
                call,
                machine,
                head,
                queries,
                width,
                q,
                out,
                max,
                sum,
                k,
                v,
                v_stride,
                scores,
                mask,
                mask_copy,
                spare,
                tiny,
            };
            // SAFETY: the buffers have the sizes that the task describes, and its queries are its own.
            unsafe { task.run(key_blocks, &call.head((index + 1).min(count - 1) / parts)) };
        }
    });
}

/// What a task's buffer for the mask holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MaskCopy {
    /// `[keys][width]`, written anew for each block.
    OneBlock,
    /// `[group][lk][width]`, written as the task goes.
    ToKeep,
    /// The same, left by the task before.
    Kept,
}

/// Some queries of one head.
struct Task<'a> {
    call: &'a Attention<'a>,
    machine: Machine,
    head: Head,
    queries: Range<usize>,
    /// The queries in a group.
    width: usize,
    /// `[group][d][width]`, scaled.
    q: *mut f32,
    /// `[group][dv][width]`, not yet divided by `sum`.
    out: *mut f32,
    /// Each query's largest score so far.
    max: *mut f32,
    /// Each query's sum of weights so far, which are relative to `max`.
    sum: *mut f32,
    /// `[keys][d]`.
    k: *mut f32,
    /// `[dv][v_stride]`, a key in each column.
    v: *mut f32,
    v_stride: usize,
    /// `[keys][width]`.
    scores: *mut f32,
    mask: *mut f32,
    mask_copy: MaskCopy,
    /// Room for `[width][dv]`, or for a [`PreciseRow`].
    spare: *mut f32,
    tiny: Tiny,
}

impl Task<'_> {
    /// `next` is the head of the task that is likely to follow.
    unsafe fn run(&self, key_blocks: usize, next: &Head) {
        let Attention { lk, d, dv, scale, .. } = *self.call;
        let padded = self.queries.len().next_multiple_of(self.width);
        // SAFETY: every size here is one that the fields describe.
        unsafe {
            for (first, queries) in self.groups() {
                self.clear_idle_lanes(self.q.add(first * d), d, &queries);
                self.clear_idle_lanes(self.out.add(first * dv), dv, &queries);
                self.clear_idle_lanes(self.scores, lk.div_ceil(key_blocks.max(1)), &queries);
                if self.call.keys_seen(queries.end - 1) == 0 {
                    // No block will start these sums.
                    self.out.add(first * dv).write_bytes(0, dv * self.width);
                }
                let from = self.head.q.at(queries.start, 0).transposed();
                self.convert(from, [d, queries.len()], self.q.add(first * d), self.width);
            }
            let q = Floats::line(self.q, padded * d);
            self.tiny.prepare_queries_or_keys(self.machine, q);
            q.map(self.machine, |q| q * scale);
            std::slice::from_raw_parts_mut(self.max, padded).fill(LOWEST);
            self.sum.write_bytes(0, padded);
            for keys in (0..key_blocks).map(|block| piece(lk, key_blocks, block)) {
                let seen_by = |last: usize| keys.start..keys.end.min(self.call.keys_seen(last));
                let count = seen_by(self.queries.end - 1).len();
                let mut values = self.head.v.at(keys.start, 0);
                // Blocks cannot be read down a column, so they are expanded first, in the keys' room.
                if values.dtype == DType::U8 {
                    widen(self.machine, values, [count, dv], self.k);
                    values = Matrix::row_major(self.k.cast(), DType::F32, dv);
                }
                self.convert(values.transposed(), [dv, count], self.v, self.v_stride);
                widen(self.machine, self.head.k.at(keys.start, 0), [count, d], self.k);
                self.tiny.prepare_queries_or_keys(self.machine, Floats::line(self.k, count * d));
                let values = Floats { first: self.v, rows: dv, cols: count, stride: self.v_stride };
                self.tiny.prepare_values(self.machine, values);
                let (head, key) = if keys.end < lk { (&self.head, keys.end) } else { (next, 0) };
                let last_cols = |cols: usize| if keys.end < lk { 0 } else { cols };
                let mut wanted = Lines::of(head.k.at(key, 0), d)
                    .chain(Lines::of(head.v.at(key, 0), dv))
                    .chain(Lines::of(next.q, last_cols(d)))
                    .chain(Lines::of(self.head.out.at(self.queries.start, 0), last_cols(dv)));
                // Too many at once would only wait for each other.
                let each = wanted.clone().count().div_ceil(padded / self.machine.panel_cols());
                let key_norm = LazyCell::new(|| {
                    self.norm(self.k, [count, d], d) + 0.0 * self.norm(self.v, [dv, count], self.v_stride)
                });
                for (first, queries) in self.groups() {
                    let mut take = |slot: usize| (slot < each).then(|| wanted.next()).flatten();
                    let ahead = from_fn(|_| from_fn(|slot| take(slot).unwrap_or(Lines::none(self.max))));
                    let keys = seen_by(queries.end - 1);
                    if !keys.is_empty() {
                        self.fold_in(first, queries, keys, &key_norm, ahead);
                    }
                }
            }
            self.finish();
        }
    }

    /// Each group's first lane in the buffers, and its queries.
    fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Range { start, end } = self.queries;
        (start..end).step_by(self.width).map(move |query| (query - start, query..end.min(query + self.width)))
    }

    unsafe fn convert(&self, from: Matrix, [rows, cols]: [usize; 2], to: *mut f32, to_stride: usize) {
        // SAFETY: the caller names a part of an operand, and a buffer with room for it.
        unsafe { self.machine.run(&Convert { from, rows, cols, to, to_stride: to_stride as isize }) }
    }

    unsafe fn clear_idle_lanes(&self, first: *mut f32, rows: usize, queries: &Range<usize>) {
        if queries.len() < self.width {
            // SAFETY: the caller names rows of a group in a buffer.
            unsafe { self.machine.run(&ClearIdleLanes { first, rows, queries: queries.len() }) }
        }
    }

    /// Sets to `-inf` the elements of a block `[keys][width]` whose key the query does not see.
    unsafe fn hide(&self, block: *mut f32, queries: &Range<usize>, keys: &Range<usize>) {
        for key in self.call.keys_seen(queries.start).max(keys.start)..keys.end {
            let hidden_from = key + self.call.lq - self.call.lk - queries.start;
            // SAFETY: the group's last query sees every key of the block, so these lanes are the group's.
            unsafe {
                std::slice::from_raw_parts_mut(block.add((key - keys.start) * self.width), hidden_from)
            }
            .fill(f32::NEG_INFINITY);
        }
    }

    /// The block's mask for one group, as `[keys][width]`.
    unsafe fn mask(&self, first: usize, queries: &Range<usize>, keys: &Range<usize>) -> Option<*const f32> {
        let from = self.head.mask?.at(queries.start, keys.start).transposed();
        // SAFETY: the buffer has the size that `mask_copy` says.
        unsafe {
            let to = match self.mask_copy {
                MaskCopy::OneBlock => self.mask,
                _ => self.mask.add(first * self.call.lk + keys.start * self.width),
            };
            if self.mask_copy != MaskCopy::Kept {
                self.clear_idle_lanes(to, keys.len(), queries);
                self.convert(from, [keys.len(), queries.len()], to, self.width);
                self.hide(to, queries, keys);
            }
            Some(to)
        }
    }

    /// The length of a matrix in a buffer, taken as one vector.
    unsafe fn norm(&self, first: *const f32, shape: [usize; 2], stride: usize) -> f64 {
        let mut sum = 0.0;
        // SAFETY: the caller names a part of a buffer that has been written.
        unsafe { self.machine.run(&SumOfSquares { first, shape, stride, result: &raw mut sum }) };
        // Squares that underflow are lost, and come to less than this.
        (f64::from(sum) + 1e-20).sqrt()
    }

    /// Adds the block's first `keys` to one group's running result. `key_norm` is that of the whole
    /// block, or NaN if a value in it is not finite.
    unsafe fn fold_in(
        &self,
        first: usize,
        queries: Range<usize>,
        mut keys: Range<usize>,
        key_norm: &LazyCell<f64, impl FnOnce() -> f64>,
        ahead: [[Lines; 2]; GROUP_PANELS],
    ) {
        let (Attention { d, dv, masking, .. }, &Task { machine, width, scores, .. }) = (*self.call, self);
        let panels = queries.len().div_ceil(machine.panel_cols());
        let product = |[rows, depth]: [usize; 2], a, a_stride: usize, b: *mut f32, c, start| {
            let (step_bytes, panel_bytes) = (4 * width as isize, 4 * machine.panel_cols() as isize);
            let b =
                Panels { data: b.cast(), format: Format::F32, cols: queries.len(), step_bytes, panel_bytes };
            Product { rows, depth, a, a_stride: a_stride as isize, b, c, c_stride: width as isize, start }
        };
        let start = if keys.start == 0 { Start::Zero } else { Start::Sums };
        // SAFETY: every size here is one that the fields describe.
        unsafe {
            let (q, mut mask) = (self.q.add(first * d), self.mask(first, &queries, &keys));
            if let Some(mask) = mask {
                let block = masks::Block { mask, keys: keys.len(), queries: queries.len(), width };
                let greatest = std::slice::from_raw_parts(self.max.add(first), queries.len());
                let count =
                    block.keys_that_count(greatest, || self.norm(q, [d, queries.len()], width) * **key_norm);
                // The first block also starts the sums.
                keys.end = (keys.start + count).max(1);
                if keys.is_empty() {
                    return;
                }
            }
            product([keys.len(), d], self.k, d, q, scores, Start::Zero).run(machine, None);
            self.hide(scores, &queries, &keys);
            if let Some(mask) = mask.take_if(|_| masking == Masking::Fill) {
                machine.run(&Fill { mask, scores, len: keys.len() * width });
            }
            let (max, sum, out) = (self.max.add(first), self.sum.add(first), self.out.add(first * dv));
            let out_rows = if start == Start::Zero { 0 } else { dv };
            machine.run(&Softmax { keys: keys.len(), panels, scores, mask, max, sum, out, out_rows, ahead });
            product([dv, keys.len()], self.v, self.v_stride, scores, out, start).run(machine, None);
        }
    }

    /// Divides by the sums, and writes the result the right way round.
    unsafe fn finish(&self) {
        let Task { call, machine, ref head, width, spare, .. } = *self;
        for (first, queries) in self.groups() {
            // SAFETY: every size here is one that the fields describe. `max` is no longer needed.
            unsafe {
                let out = self.out.add(first * call.dv);
                let sums = std::slice::from_raw_parts(self.sum.add(first), width);
                let factors = std::slice::from_raw_parts_mut(self.max.add(first), width);
                for (factor, &sum) in factors.iter_mut().zip(sums) {
                    *factor = call.normalizing_factor(sum);
                }
                machine.run(&Normalize { out, rows: call.dv, factors: factors.as_mut_ptr() });
                self.tiny.finish(machine, Floats::line(out, call.dv * width));
                self.write(out, &queries);
                for ((query, probe), &sum) in queries.zip(factors).zip(sums) {
                    if probe.is_nan() && call.is_in_doubt(sum) {
                        machine.run(&PreciseRow { call, machine, head, query, scratch: spare });
                    }
                }
            }
        }
    }

    /// Writes a group's result `[dv][width]` to the output.
    unsafe fn write(&self, result: *const f32, queries: &Range<usize>) {
        let dv = self.call.dv;
        let from = Matrix::row_major(result.cast(), DType::F32, self.width).transposed();
        let out = self.head.out.at(queries.start, 0);
        // SAFETY: these rows of the output are the task's own, and `spare` has room for them.
        unsafe {
            if out.dtype == DType::F32 {
                let to = out.data.cast_mut().cast();
                let rows = queries.len();
                return self.machine.run(&Convert { from, rows, cols: dv, to, to_stride: out.row_stride });
            }
            self.convert(from, [queries.len(), dv], self.spare, dv);
            for row in 0..queries.len() {
                store(std::slice::from_raw_parts(self.spare.add(row * dv), dv), out.at(row, 0));
            }
        }
    }
}
