//! Sorts the rows of a tensor of any dtype, by mapping each element to an unsigned rank.

use tensmith_ir::{Scalar, SortOrder};

use crate::device::Frame;
use crate::device::frame::Strided;
use crate::pool::Pool;

/// Fewer keys than this are not worth another thread.
const KEYS_PER_TASK: usize = 1 << 10;

pub(super) struct SortCall {
    pub keys: Strided,
    pub order: SortOrder,
    pub indices: Strided,
}

impl SortCall {
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(&self, frame: Frame<'_>, pool: &Pool) {
        let SortCall { keys, order, indices } = self;
        let (count, [len], outer) = (keys.count(frame), keys.last_sizes(frame), keys.shape.len() - 1);
        if count == 0 {
            return;
        }
        let (rows, rows_per_task) = (count / len, KEYS_PER_TASK.div_ceil(len));
        let ([key_stride], [index_stride], size) =
            (keys.last_strides(frame), indices.last_strides(frame), keys.dtype.size_bytes());
        let flip = if *order == SortOrder::Descending { u64::MAX } else { 0 };
        pool.for_each(rows.div_ceil(rows_per_task), len * size_of::<[u64; 2]>(), |task, scratch| {
            let pairs: &mut [[u64; 2]] = bytemuck::cast_slice_mut(scratch);
            let (from, to) =
                (keys.start(frame).host_pointer(), indices.start(frame).host_pointer().cast::<i64>());
            for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
                let (first_key, first_index) =
                    (keys.offset_of(row, outer, frame), indices.offset_of(row, outer, frame));
                for (position, pair) in pairs.iter_mut().enumerate() {
                    let (mut image, at) = ([0; 8], first_key + position as isize * key_stride);
                    // SAFETY: this is an element of `keys`, and `image` has room for any dtype.
                    unsafe {
                        from.offset(at * size as isize).copy_to_nonoverlapping(image.as_mut_ptr(), size)
                    };
                    *pair = [
                        rank(Scalar::from_bits(keys.dtype, u64::from_le_bytes(image))) ^ flip,
                        position as u64,
                    ];
                }
                // Ties go by position, which makes the sort stable in both directions.
                pairs.sort_unstable_by_key(|&[rank, position]| u128::from(rank) << 64 | u128::from(position));
                for (place, [_, position]) in pairs.iter().enumerate() {
                    // SAFETY: this is an element of `indices`, in a row that no other task has.
                    unsafe { to.offset(first_index + place as isize * index_stride).write(*position as i64) };
                }
            }
        });
    }
}

/// A number that orders as the value does, with NaN greatest and the zeros equal.
fn rank(value: Scalar) -> u64 {
    const SIGN: u64 = 1 << 63;
    match (value.as_int(), value.to_f64()) {
        (Some(integer), _) if value.dtype().is_signed() => integer as u64 ^ SIGN,
        (Some(integer), _) => integer as u64,
        (None, float) if float.is_nan() => u64::MAX,
        (None, float) if float < 0.0 => !float.to_bits(),
        (None, float) => float.to_bits() | SIGN,
    }
}
