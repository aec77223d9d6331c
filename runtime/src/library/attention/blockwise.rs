//! Attention for many queries: blocks of keys pass by, and a running softmax folds each one in.
//!
//! Everything is held transposed, with a query in each lane: `scores' = k * q'` and
//! `out' = v' * weights'`. So softmax needs no sums across lanes, and the weights come out laid out
//! as the microkernel wants its panels.
//!
//! Invariant: the borders of key blocks and query groups depend on the shape alone.

use std::ops::Range;

use tensmith_ir::DType;

use super::exp::exp;
use super::rows::widen;
use super::{Attention, Head, LOWEST};
use crate::library::Library;
use crate::library::convert::Convert;
use crate::library::denormals::Flush;
use crate::library::operands::{Buffers, Matrix, padded_stride, piece};
use crate::library::product::Product;
use crate::library::simd::{Machine, Routine, Simd};
use crate::library::strip::{Format, Panels, Start};

/// The panels in a group of queries.
const GROUP_PANELS: usize = 2;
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
    ]);
    let count = heads * parts;
    let batches = if threads == 1 { 1 } else { count };
    library.pool.run(batches, buffers.bytes(), &|mine, scratch| {
        let _flush = Flush::begin();
        let ([q, out, max, sum, k, v, scores, mask], _) = buffers.cut(scratch);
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
    /// Each query's sum of `exp(score - max)` so far.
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
}

impl Task<'_> {
    /// `next` is the head of the task that is likely to follow.
    unsafe fn run(&self, key_blocks: usize, next: &Head) {
        let Attention { lk, d, dv, scale, .. } = *self.call;
        let padded = self.queries.len().next_multiple_of(self.width);
        // SAFETY: every size here is one that the fields describe.
        unsafe {
            for (first, queries) in self.groups() {
                let from = self.head.q.at(queries.start, 0).transposed();
                self.convert(from, [d, queries.len()], self.q.add(first * d), self.width);
            }
            std::slice::from_raw_parts_mut(self.q, padded * d).iter_mut().for_each(|q| *q *= scale);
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
                let (head, key) = if keys.end < lk { (&self.head, keys.end) } else { (next, 0) };
                let ahead = [(head.k, d), (head.v, dv)].map(|(rows, cols)| Ahead::new(rows.at(key, 0), cols));
                for (first, queries) in self.groups() {
                    let keys = seen_by(queries.end - 1);
                    if !keys.is_empty() {
                        self.fold_in(first, queries, keys, ahead);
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

    /// Adds the block's first `keys` to one group's running result.
    unsafe fn fold_in(&self, first: usize, queries: Range<usize>, keys: Range<usize>, ahead: [Ahead; 2]) {
        let (Attention { d, dv, .. }, &Task { machine, width, scores, .. }) = (*self.call, self);
        let panels = queries.len().div_ceil(machine.panel_cols());
        let product = |[rows, depth]: [usize; 2], a, a_stride: usize, b: *mut f32, c, start| {
            let (step_bytes, panel_bytes) = (4 * width as isize, 4 * machine.panel_cols() as isize);
            let b = Panels {
                data: b.cast(),
                format: Format::F32,
                cols: panels * machine.panel_cols(),
                step_bytes,
                panel_bytes,
            };
            Product { rows, depth, a, a_stride: a_stride as isize, b, c, c_stride: width as isize, start }
        };
        let start = if keys.start == 0 { Start::Zero } else { Start::Sums };
        // SAFETY: every size here is one that the fields describe.
        unsafe {
            product([keys.len(), d], self.k, d, self.q.add(first * d), scores, Start::Zero)
                .run(machine, None);
            let seen_by_all = self.call.keys_seen(queries.start);
            for key in seen_by_all.max(keys.start)..keys.end {
                let hidden_from = key + self.call.lq - self.call.lk - queries.start;
                std::slice::from_raw_parts_mut(scores.add((key - keys.start) * width), hidden_from)
                    .fill(f32::NEG_INFINITY);
            }
            let mask = self.head.mask.map(|mask| {
                let from = mask.at(queries.start, keys.start).transposed();
                let to = match self.mask_copy {
                    MaskCopy::OneBlock => self.mask,
                    _ => self.mask.add(first * self.call.lk + keys.start * width),
                };
                if self.mask_copy != MaskCopy::Kept {
                    self.convert(from, [keys.len(), queries.len()], to, width);
                }
                to.cast_const()
            });
            let (max, sum, out) = (self.max.add(first), self.sum.add(first), self.out.add(first * dv));
            let first_panel = first / machine.panel_cols();
            let out_rows = if start == Start::Zero { 0 } else { dv };
            machine.run(&Softmax {
                keys: keys.len(),
                panels,
                scores,
                mask,
                max,
                sum,
                out,
                out_rows,
                ahead,
                first_panel,
            });
            product([dv, keys.len()], self.v, self.v_stride, scores, out, start).run(machine, None);
        }
    }

    /// Divides by the sums, and writes the result the right way round.
    unsafe fn finish(&self) {
        let (dv, width) = (self.call.dv, self.width);
        let row = |query: usize| self.head.out.at(query, 0).data.cast_mut().cast::<f32>();
        let mut first_nan_row = None;
        for (first, queries) in self.groups() {
            // SAFETY: every size here is one that the fields describe. `v` is no longer needed.
            unsafe {
                let (out, sums) = (self.out.add(first * dv), self.sum.add(first));
                self.machine.run(&Normalize { out, rows: dv, sums });
                let from = Matrix::row_major(out.cast(), tensmith_ir::DType::F32, width).transposed();
                let (to, to_stride) = (row(queries.start), self.head.out.row_stride);
                self.machine.run(&Convert { from, rows: queries.len(), cols: dv, to, to_stride });
                for (lane, query) in queries.enumerate() {
                    match first_nan_row {
                        _ if *sums.add(lane) > 0.0 => {}
                        Some(done) => row(query).copy_from_nonoverlapping(row(done), dv),
                        None => {
                            self.call.nan_row(self.machine, &self.head, row(query), self.v);
                            first_nan_row = Some(query);
                        }
                    }
                }
            }
        }
    }
}

/// Turns a block of scores into weights, and rescales the running result to the new maximum.
struct Softmax {
    keys: usize,
    panels: usize,
    scores: *mut f32,
    mask: Option<*const f32>,
    max: *mut f32,
    sum: *mut f32,
    out: *mut f32,
    out_rows: usize,
    /// The next block's keys and values. The task's `n`th panel fetches the `n`th line of each row.
    ahead: [Ahead; 2],
    first_panel: usize,
}

/// Rows to prefetch. They lie too far apart for the processor to foresee.
#[derive(Clone, Copy)]
struct Ahead {
    first: *const u8,
    row_bytes: usize,
    stride_bytes: isize,
}

impl Ahead {
    fn new(rows: Matrix, cols: usize) -> Ahead {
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
struct Normalize {
    out: *mut f32,
    rows: usize,
    sums: *const f32,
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
