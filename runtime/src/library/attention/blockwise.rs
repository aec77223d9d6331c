//! Attention for many queries: blocks of keys pass by, and a running softmax folds each one in.
//!
//! Everything is held transposed, with a query in each lane: `scores' = k * q'` and
//! `out' = v' * weights'`. So softmax needs no sums across lanes, and the weights come out laid out
//! as the microkernel wants its panels.
//!
//! Invariant: the borders of key blocks and query groups depend on the shape alone.

use std::array::from_fn;
use std::ops::Range;

use tensmith_ir::DType;

use super::bounds::{Hide, Span, overlap};
use super::precise::PreciseRow;
use super::rows::widen;
use super::softmax::{ClearIdleLanes, GROUP_PANELS, Lines, Normalize, Softmax};
use super::tiny::Tiny;
use super::{Attention, Head, LOWEST, Scores};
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

pub(super) unsafe fn run(library: &Library, call: &Attention<'_>) {
    let machine = library.machine;
    let width = library.score_row_stride();
    let (groups, heads) = (call.lq.div_ceil(width), call.heads());
    let threads = library.threads_for(call.multiply_adds());
    let mut parts = call.lq.div_ceil(TASK_QUERIES);
    while parts < groups && !(heads * parts).is_multiple_of(threads) && heads * parts < 8 * threads {
        parts += 1;
    }
    let key_blocks = call.lk.div_ceil((BLOCK_SCORES / width).max(96));
    let (keys, queries) = (call.lk.div_ceil(key_blocks.max(1)), groups.div_ceil(parts) * width);
    let v_stride = padded_stride(keys);
    let buffers = Buffers([
        queries * call.d,
        queries * call.dv,
        queries,
        queries,
        keys * call.d.max(call.dv),
        call.dv * v_stride,
        keys * width,
        width * call.dv,
        PreciseRow::scratch_words(call).max(2 * width),
    ]);
    // SAFETY: the caller vouches for the operands.
    let tiny = unsafe { Tiny::of(machine, call) };
    let count = heads * parts;
    let batches = if threads == 1 { 1 } else { count };
    library.pool.run(batches, buffers.bytes() + call.kernels_scratch_bytes(), &|mine, scratch| {
        let ([q, out, max, sum, k, v, scores, results, spare], kernels_scratch) = buffers.cut(scratch);
        for index in mine.flat_map(|batch| piece(count, batches, batch)) {
            let groups = piece(groups, parts, index % parts);
            let head = call.head(index / parts);
            let queries = groups.start * width..call.lq.min(groups.end * width);
            // SAFETY: these queries are the task's own, and `results` has room for a group of them.
            let queries = unsafe { call.settle_blind_ends(&head, queries, width, results, kernels_scratch) };
            if queries.is_empty() {
                continue;
            }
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
                results,
                spare,
                kernels_scratch: &raw mut *kernels_scratch,
                tiny,
            };
            // SAFETY: the buffers have the sizes that the task describes, and its queries are its own.
            unsafe { task.run(key_blocks, &call.head((index + 1).min(count - 1) / parts)) };
        }
    });
}

/// The most groups in a task, at the narrowest width of any instruction set and with one to spare.
const MOST_GROUPS: usize = TASK_QUERIES / (GROUP_PANELS * 2 * 4) + 1;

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
    /// `[width][dv]`: a group's results on their way to the epilogue.
    results: *mut f32,
    /// Room for the bounds of a group's lanes, or for a [`PreciseRow`].
    spare: *mut f32,
    kernels_scratch: *mut [u8],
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
                let from = self.head.q.at(queries.start, 0).transposed();
                self.convert(from, [d, queries.len()], self.q.add(first * d), self.width);
            }
            let q = Floats::line(self.q, padded * d);
            self.tiny.prepare_queries_or_keys(self.machine, q);
            q.map(self.machine, |q| q * scale);
            std::slice::from_raw_parts_mut(self.max, padded).fill(LOWEST);
            self.sum.write_bytes(0, padded);
            let mut groups = self.groups();
            let spans: [Span; MOST_GROUPS] = from_fn(|_| {
                let queries = groups.next().map_or(0..0, |(_, queries)| queries);
                Span::of(queries.map(|query| self.call.keys_seen(&self.head, query)))
            });
            let seen = Span::of(spans.iter().map(|span| span.by_any.clone())).by_any;
            for keys in (0..key_blocks).map(|block| overlap(&piece(lk, key_blocks, block), &seen)) {
                let count = keys.len();
                if count == 0 {
                    continue;
                }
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
                let is_last = keys.end == seen.end;
                let (head, key) = if is_last { (next, 0) } else { (&self.head, keys.end) };
                let last_cols = |cols: usize| if is_last { cols } else { 0 };
                let results =
                    self.head.out.map(|out| Lines::of(out.at(self.queries.start, 0), last_cols(dv)));
                let mut wanted = Lines::of(head.k.at(key, 0), d)
                    .chain(Lines::of(head.v.at(key, 0), dv))
                    .chain(Lines::of(next.q, last_cols(d)))
                    .chain(results.into_iter().flatten());
                // Too many at once would only wait for each other.
                let each = wanted.clone().count().div_ceil(padded / self.machine.panel_cols());
                for ((first, queries), span) in self.groups().zip(&spans) {
                    let mut take = |slot: usize| (slot < each).then(|| wanted.next()).flatten();
                    let ahead = from_fn(|_| from_fn(|slot| take(slot).unwrap_or(Lines::none(self.max))));
                    self.fold_in(first, queries, &keys, span, ahead);
                }
            }
            for ((first, queries), span) in self.groups().zip(&spans) {
                if span.by_any.is_empty() {
                    self.out.add(first * dv).write_bytes(0, dv * self.width);
                }
                self.finish(first, queries);
            }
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

    /// Sets to `-inf` the scores of the keys that a query does not see.
    unsafe fn hide(&self, queries: &Range<usize>, keys: Range<usize>, span: &Span) {
        if span.by_all.start <= keys.start && keys.end <= span.by_all.end {
            return;
        }
        let Task { machine, width, scores, .. } = *self;
        let within_block = |key: usize| (key.clamp(keys.start, keys.end) - keys.start) as u32;
        // SAFETY: `spare` has room for two words a lane, and the block has these keys.
        unsafe {
            let first = self.spare.cast::<u32>();
            let end = first.add(width);
            for lane in 0..width {
                let query = queries.start + lane;
                // Idle lanes keep their scores of 0.
                let seen =
                    if query < queries.end { self.call.keys_seen(&self.head, query) } else { keys.clone() };
                *first.add(lane) = within_block(seen.start);
                *end.add(lane) = within_block(seen.end);
            }
            machine.run(&Hide { scores, width, keys, seen_by_all: &span.by_all, first, end });
        }
    }

    /// Adds to one group's running result those of the keys in the buffers that it sees.
    unsafe fn fold_in(
        &self,
        first: usize,
        queries: Range<usize>,
        block: &Range<usize>,
        span: &Span,
        ahead: [[Lines; 2]; GROUP_PANELS],
    ) {
        let keys = overlap(block, &span.by_any);
        if keys.is_empty() {
            return;
        }
        let Attention { d, dv, .. } = *self.call;
        let Task { machine, width, scores, .. } = *self;
        let panels = queries.len().div_ceil(machine.panel_cols());
        let product = |[rows, depth]: [usize; 2], a, a_stride: usize, b: *mut f32, c, start| {
            let (step_bytes, panel_bytes) = (4 * width as isize, 4 * machine.panel_cols() as isize);
            let b =
                Panels { data: b.cast(), format: Format::F32, cols: queries.len(), step_bytes, panel_bytes };
            Product { rows, depth, a, a_stride: a_stride as isize, b, c, c_stride: width as isize, start }
        };
        let start = if keys.start == span.by_any.start { Start::Zero } else { Start::Sums };
        let skipped = keys.start - block.start;
        // SAFETY: every size here is one that the fields describe.
        unsafe {
            let q = self.q.add(first * d);
            product([keys.len(), d], self.k.add(skipped * d), d, q, scores, Start::Zero).run(machine, None);
            let own =
                Scores { head: self.head.index, queries: queries.clone(), keys: keys.clone(), first: scores };
            self.call.apply_score(own, &mut *self.kernels_scratch);
            self.hide(&queries, keys.clone(), span);

            let (max, sum, out) = (self.max.add(first), self.sum.add(first), self.out.add(first * dv));
            let out_rows = if start == Start::Zero { 0 } else { dv };
            machine.run(&Softmax { keys: keys.len(), panels, scores, max, sum, out, out_rows, ahead });
            product([dv, keys.len()], self.v.add(skipped), self.v_stride, scores, out, start)
                .run(machine, None);
        }
    }

    /// Divides a group's result by its sums, and hands it on the right way round.
    unsafe fn finish(&self, first: usize, queries: Range<usize>) {
        let Task { call, machine, ref head, width, spare, kernels_scratch, .. } = *self;
        // SAFETY: every size here is one that the fields describe, and `max` is no longer needed. These
        // rows of the result are the task's own.
        unsafe {
            let out = self.out.add(first * call.dv);
            let sums = std::slice::from_raw_parts(self.sum.add(first), width);
            let factors = std::slice::from_raw_parts_mut(self.max.add(first), width);
            for (factor, &sum) in factors.iter_mut().zip(sums) {
                *factor = call.normalizing_factor(sum);
            }
            machine.run(&Normalize { out, rows: call.dv, factors: factors.as_mut_ptr() });
            self.tiny.finish(machine, Floats::line(out, call.dv * width));

            let from = Matrix::row_major(out.cast(), DType::F32, width).transposed();
            let (to, to_stride) = call.place_of_results(head, queries.start, self.results);
            machine.run(&Convert { from, rows: queries.len(), cols: call.dv, to, to_stride });
            for (lane, query) in queries.clone().enumerate() {
                if factors[lane].is_nan() && call.is_in_doubt(sums[lane]) {
                    let result = to.offset(lane as isize * to_stride);
                    machine.run(&PreciseRow {
                        call,
                        machine,
                        head,
                        query,
                        scratch: spare,
                        kernels_scratch,
                        result,
                    });
                }
            }
            call.deliver(head, queries, self.results, &mut *kernels_scratch);
        }
    }
}
