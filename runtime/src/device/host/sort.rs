//! Sorts the rows of a tensor of any dtype, or selects the start of their order, by mapping each element to an
//! unsigned rank.
//!
//! Invariant: ties go by position, which makes the sort stable in both directions.

use bytemuck::Pod;
use half::{bf16, f16};
use tensmith_ir::{DType, SortOrder};

use crate::device::frame::Strided;
use crate::device::{Frame, SizeId};
use crate::pool::Pool;

/// Fewer keys than this are not worth another thread.
const KEYS_PER_TASK: usize = 1 << 12;
/// Up to this many items are kept in order as they come.
const MOST_INSERTED: usize = 32;
/// In a long row few keys are selected, so runs of this many are first tested at once, which takes vectors.
const RUN_KEYS: usize = 32;
const LONG_ROW: usize = 2048;

pub(super) struct SortCall {
    pub keys: Strided,
    pub order: SortOrder,
    pub indices: Strided,
    /// How many indices of each row to write.
    pub count: SizeId,
}

/// A rank above a position, as one number that orders by both.
pub(super) trait Item: Pod + Ord {
    fn new(rank: u64, position: usize) -> Self;
    fn position(self) -> usize;
    fn has_rank_above(self, rank: u64) -> bool;
}

/// Each half has 32 bits.
impl Item for u64 {
    #[inline(always)]
    fn new(rank: u64, position: usize) -> u64 {
        rank << 32 | position as u64
    }

    fn position(self) -> usize {
        self as u32 as usize
    }

    #[inline(always)]
    fn has_rank_above(self, rank: u64) -> bool {
        (self >> 32) as u32 > rank as u32
    }
}

impl Item for u128 {
    #[inline(always)]
    fn new(rank: u64, position: usize) -> u128 {
        u128::from(rank) << 64 | position as u128
    }

    fn position(self) -> usize {
        self as u64 as usize
    }

    #[inline(always)]
    fn has_rank_above(self, rank: u64) -> bool {
        (self >> 64) as u64 > rank
    }
}

impl SortCall {
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(&self, frame: Frame<'_>, pool: &Pool) {
        let dtype = self.keys.dtype;
        // Flipping its sign makes a signed integer order as an unsigned one does.
        let sign = u64::from(dtype.is_signed()) << (8 * dtype.size_bytes() - 1);
        let infinity = if dtype == DType::F16 { f16::INFINITY.to_bits() } else { bf16::INFINITY.to_bits() };
        // SAFETY: each arm reads the dtype that it matched, and the caller vouches for the rest.
        unsafe {
            match dtype {
                DType::F32 => self.by(frame, pool, |x: f32| rank_of_f32(x).into()),
                DType::F16 | DType::BF16 => self.by(frame, pool, move |x| rank_of_half(x, infinity).into()),
                DType::F64 => self.by(frame, pool, rank_of_f64),
                DType::Bool => self.by(frame, pool, |x: u8| u64::from(x != 0)),
                DType::I8 | DType::U8 => self.by(frame, pool, move |x: u8| u64::from(x) ^ sign),
                DType::I16 | DType::U16 => self.by(frame, pool, move |x: u16| u64::from(x) ^ sign),
                DType::I32 | DType::U32 => self.by(frame, pool, move |x: u32| u64::from(x) ^ sign),
                DType::I64 | DType::U64 => self.by(frame, pool, move |x: u64| x ^ sign),
                dtype => unreachable!("{dtype} has no order"),
            }
        }
    }

    /// # Safety
    /// As for [`SortCall::run`], and the keys are of type `K`. Unless that has 64 bits, a rank has 32.
    unsafe fn by<K>(&self, frame: Frame<'_>, pool: &Pool, rank: impl Fn(K) -> u64 + Sync) {
        let [len] = self.keys.last_sizes(frame);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if const { size_of::<K>() > 4 } {
                self.rows::<K, u128>(frame, pool, rank)
            } else if u32::try_from(len).is_ok() {
                self.rows::<K, u64>(frame, pool, rank)
            } else {
                // Rows of billions of keys are too rare to have code for each dtype.
                self.rows::<K, u128>(frame, pool, &rank as &(dyn Fn(K) -> u64 + Sync))
            }
        }
    }

    /// # Safety
    /// As for [`SortCall::by`].
    unsafe fn rows<K, I: Item>(&self, frame: Frame<'_>, pool: &Pool, rank: impl Fn(K) -> u64 + Sync) {
        let SortCall { keys, order, indices, count } = self;
        let [len] = keys.last_sizes(frame);
        let count = frame.count(*count).min(len);
        if keys.count(frame) == 0 || count == 0 {
            return;
        }
        let rows = keys.count(frame) / len;
        let rows_per_task = KEYS_PER_TASK.div_ceil(len);
        let outer_axes = keys.shape.len() - 1;
        let [key_stride] = keys.last_strides(frame);
        let [index_stride] = indices.last_strides(frame);
        let flip = if *order == SortOrder::Descending { u64::MAX } else { 0 };
        let room = len.min(2 * count);
        pool.for_each(rows.div_ceil(rows_per_task), room * size_of::<I>(), |task, scratch| {
            let items: &mut [I] = &mut bytemuck::cast_slice_mut(scratch)[..room];
            let from = keys.start(frame).host_pointer().cast::<K>();
            let to = indices.start(frame).host_pointer().cast::<i64>();
            for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
                let first_key = from.wrapping_offset(keys.offset_of(row, outer_axes, frame));
                let first_index = to.wrapping_offset(indices.offset_of(row, outer_axes, frame));
                let item = |position: usize| {
                    // SAFETY: this is an element of `keys`.
                    let key = unsafe { first_key.offset(position as isize * key_stride).read_unaligned() };
                    I::new(rank(key) ^ flip, position)
                };
                // A later item loses a tie, so only a lower rank can be under a bound.
                let has_less = |first: usize, bound: I| {
                    // SAFETY: the run is within the row, whose keys are adjacent.
                    let keys =
                        (first..first + RUN_KEYS).map(|at| unsafe { first_key.add(at).read_unaligned() });
                    keys.fold(false, |any, key| any | bound.has_rank_above(rank(key) ^ flip))
                };
                let runs_end = if key_stride == 1 && len >= LONG_ROW { len - len % RUN_KEYS } else { 0 };
                let all = Row { next: 0, len, runs_end, item, has_less };
                for (place, item) in least(all, count, items).iter().enumerate() {
                    // SAFETY: this is an element of `indices`, in a row that no other task has.
                    unsafe {
                        first_index.offset(place as isize * index_stride).write(item.position() as i64)
                    };
                }
            }
        });
    }
}

/// The items of a row from `next` on.
struct Row<F, G> {
    next: usize,
    len: usize,
    /// Where the runs end that `has_less` may be asked about.
    runs_end: usize,
    item: F,
    has_less: G,
}

impl<I: Item, F: Fn(usize) -> I, G: Fn(usize, I) -> bool> Row<F, G> {
    #[inline(always)]
    fn fill(&mut self, room: &mut [I]) {
        for slot in room {
            *slot = (self.item)(self.next);
            self.next += 1;
        }
    }

    #[inline(always)]
    fn next_under(&mut self, bound: I) -> Option<I> {
        while self.next < self.len {
            if self.next < self.runs_end
                && self.next.is_multiple_of(RUN_KEYS)
                && !(self.has_less)(self.next, bound)
            {
                self.next += RUN_KEYS;
                continue;
            }
            let item = (self.item)(self.next);
            self.next += 1;
            if item < bound {
                return Some(item);
            }
        }
        None
    }
}

/// The `count` least of `all`, in order. `room` holds them all, or else more than `count`.
#[inline(always)]
fn least<I: Item>(
    mut all: Row<impl Fn(usize) -> I, impl Fn(usize, I) -> bool>,
    count: usize,
    room: &mut [I],
) -> &[I] {
    if count <= MOST_INSERTED {
        let best = &mut room[..count];
        all.fill(best);
        best.sort_unstable();
        let mut bound = best[count - 1];
        while let Some(item) = all.next_under(bound) {
            let mut place = count - 1;
            while place > 0 && item < best[place - 1] {
                best[place] = best[place - 1];
                place -= 1;
            }
            best[place] = item;
            bound = best[count - 1];
        }
        return best;
    }
    // Whenever the room is full, the least stay. Few later items are under the greatest of those.
    all.fill(room);
    let mut filled = room.len();
    while filled > count {
        let bound = *room[..filled].select_nth_unstable(count - 1).1;
        filled = count;
        for (slot, item) in room[count..].iter_mut().zip(std::iter::from_fn(|| all.next_under(bound))) {
            *slot = item;
            filled += 1;
        }
    }
    room[..count].sort_unstable();
    &room[..count]
}

macro_rules! rank_of_float {
    ($name:ident, $float:ty, $bits:ty, $signed:ty) => {
        /// A number that orders as the value does, with NaN greatest and the zeros equal.
        #[inline(always)]
        pub(super) fn $name(value: $float) -> $bits {
            const SIGN: $bits = 1 << (<$bits>::BITS - 1);
            // Adding zero turns -0 into 0.
            let bits = (value + 0.0).to_bits();
            let all_if_negative = (bits as $signed >> (<$bits>::BITS - 1)) as $bits;
            if value.is_nan() { <$bits>::MAX } else { bits ^ (all_if_negative | SIGN) }
        }
    };
}
rank_of_float!(rank_of_f32, f32, u32, i32);
rank_of_float!(rank_of_f64, f64, u64, i64);

/// The same for the bits of either half float, given those of its infinity.
#[inline(always)]
fn rank_of_half(bits: u16, infinity: u16) -> u16 {
    const SIGN: u16 = 1 << 15;
    match bits & !SIGN {
        magnitude if magnitude > infinity => u16::MAX,
        magnitude if bits & SIGN == 0 => SIGN + magnitude,
        magnitude => SIGN - magnitude,
    }
}

#[test]
fn half_floats_rank_as_their_values_do() {
    let check = |value: fn(u16) -> f32, infinity: u16| {
        let mut ranks: Vec<_> =
            (0..=u16::MAX).map(|bits| (rank_of_f32(value(bits)), rank_of_half(bits, infinity))).collect();
        ranks.sort_unstable();
        assert!(ranks.windows(2).all(|pair| pair[0].0.cmp(&pair[1].0) == pair[0].1.cmp(&pair[1].1)));
    };
    check(|bits| f16::from_bits(bits).into(), f16::INFINITY.to_bits());
    check(|bits| bf16::from_bits(bits).into(), bf16::INFINITY.to_bits());
}
