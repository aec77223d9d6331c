//! Non-maximum suppression, one row of scores at a time.
//!
//! Only candidates are put in order, and only as far as is needed. Each is tested against the picks so far.

use tensmith_schedule::{Schedule, Suppression};

use super::sort::{Item, rank_of_f32};
use crate::device::frame::Strided;
use crate::device::{Frame, Sizes};
use crate::pool::Pool;

/// Fewer scores than this are not worth another thread.
const SCORES_PER_TASK: usize = 1 << 14;
/// Flags are passed over, and picks are tested, this many at a time, which the compiler does in vectors.
const RUN: usize = 16;
/// What is kept of a pick: the sides of its box, and its area.
const FIELDS: usize = 5;

pub(super) struct SuppressCall {
    inputs: [Strided; 4],
    picks: Strided,
}

/// The first elements of one row's operands.
struct Row {
    boxes: *const [f32; 4],
    scores: *const f32,
    picks: *mut i64,
}

/// Up to [`RUN`] picks, field by field. The places that are not yet filled hold NaN, which covers nothing.
type Picked = [[f32; RUN]; FIELDS];

impl SuppressCall {
    pub fn new(call: &Suppression, schedule: &Schedule, sizes: &mut Sizes) -> SuppressCall {
        let inputs = call.inputs.each_ref().map(|input| Strided::new(input, schedule, sizes));
        SuppressCall { inputs, picks: Strided::new(&call.picks, schedule, sizes) }
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(&self, frame: Frame<'_>, pool: &Pool) {
        let [batch, classes, most] = self.picks.last_sizes(frame);
        let [count] = self.inputs[1].last_sizes(frame);
        if self.picks.count(frame) == 0 {
            return;
        }
        let rows = batch * classes;
        let rows_per_task = SCORES_PER_TASK.div_ceil(count.max(1));
        let items_bytes = count * size_of::<u128>();
        let picked_bytes = most.min(count).div_ceil(RUN) * size_of::<Picked>();
        pool.for_each(rows.div_ceil(rows_per_task), items_bytes + picked_bytes, |task, scratch| {
            let (items, picked) = scratch.split_at_mut(items_bytes);
            let [boxes, scores, candidates, limit] = self.inputs.each_ref().map(|input| input.start(frame));
            for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
                // SAFETY: the operands are row-major, and no other task has this row of picks.
                unsafe {
                    let own = Row {
                        boxes: boxes.host_pointer().cast::<[f32; 4]>().add(row / classes * count),
                        scores: scores.host_pointer().cast::<f32>().add(row * count),
                        picks: self.picks.start(frame).host_pointer().cast::<i64>().add(row * most),
                    };
                    let flags = candidates.part((row * count) as u64, count as u64).host_bytes();
                    let limit = limit.host_pointer().cast::<f32>().read_unaligned();
                    let items = own.candidates(flags, bytemuck::cast_slice_mut(items));
                    own.pick(items, limit, most, bytemuck::cast_slice_mut(picked));
                }
            }
        });
    }
}

impl Row {
    /// # Safety
    /// The row has a score for each of `flags`.
    unsafe fn candidates<'a>(&self, flags: &[u8], room: &'a mut [u128]) -> &'a mut [u128] {
        let mut found = 0;
        for (run, flags) in flags.chunks(RUN).enumerate().filter(|(_, flags)| **flags != [0; RUN]) {
            for (position, _) in (run * RUN..).zip(flags).filter(|(_, flag)| **flag != 0) {
                // SAFETY: the caller's promise.
                let score = unsafe { self.scores.add(position).read_unaligned() };
                room[found] = Item::new((!rank_of_f32(score)).into(), position);
                found += 1;
            }
        }
        &mut room[..found]
    }

    /// # Safety
    /// The row has a box for each of `waiting`, and room for `most` picks.
    unsafe fn pick(&self, mut waiting: &mut [u128], limit: f32, most: usize, picked: &mut [Picked]) {
        let mut count = 0;
        let mut batch = 2 * most;
        while count < most && !waiting.is_empty() {
            if batch < waiting.len() {
                waiting.select_nth_unstable(batch);
            }
            let (next, later) = waiting.split_at_mut(batch.min(waiting.len()));
            next.sort_unstable();
            for position in next.iter().map(|item| item.position()) {
                // SAFETY: the caller's promise.
                let [top, left, bottom, right] = unsafe { self.boxes.add(position).read_unaligned() };
                let fields = [top, left, bottom, right, (bottom - top) * (right - left)];
                if picked[..count.div_ceil(RUN)].iter().any(|run| covers(run, fields, limit)) {
                    continue;
                }
                if count % RUN == 0 {
                    picked[count / RUN] = [[f32::NAN; RUN]; FIELDS];
                }
                for (column, field) in picked[count / RUN].iter_mut().zip(fields) {
                    column[count % RUN] = field;
                }
                // SAFETY: there have been fewer than `most` picks.
                unsafe { self.picks.add(count).write(position as i64) };
                count += 1;
                if count == most {
                    break;
                }
            }
            waiting = later;
            batch *= 2;
        }
        for place in count..most {
            // SAFETY: the caller's promise.
            unsafe { self.picks.add(place).write(-1) };
        }
    }
}

/// Whether the intersection over the union of a box and one of `picked` is above `limit`.
#[inline(always)]
fn covers(picked: &Picked, [top, left, bottom, right, area]: [f32; FIELDS], limit: f32) -> bool {
    // Each of these is one instruction. A box with a NaN has one in its area too, so none is lost.
    let lesser = |a: f32, b: f32| if a < b { a } else { b };
    let greater = |a: f32, b: f32| if a > b { a } else { b };
    let [tops, lefts, bottoms, rights, areas] = picked;
    let mut covering = 0u32;
    for at in 0..RUN {
        let height = greater(lesser(bottoms[at], bottom) - greater(tops[at], top), 0.0);
        let width = greater(lesser(rights[at], right) - greater(lefts[at], left), 0.0);
        let shared = height * width;
        covering += u32::from(shared / (areas[at] + area - shared) > limit);
    }
    covering > 0
}
