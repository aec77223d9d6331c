//! Checks before a launch that each strided access stays inside its buffer.
//!
//! Accesses through an index that the kernel computes are left to the kernel's own checks.

use tensmith_schedule::{BufferId, Schedule, Step};

use crate::device::Frame;
use crate::device::frame::{Sizes, Strided};

/// The strided accesses of `step`.
pub(super) fn accesses(schedule: &Schedule, step: &Step, sizes: &mut Sizes) -> Vec<Strided> {
    let operands = schedule.strided_accesses(step);
    operands.iter().map(|operand| Strided::new(operand, schedule, sizes)).collect()
}

/// If `access` leaves its buffer, the buffer and the byte of it that it reaches.
pub(super) fn overrun(access: &Strided, frame: Frame<'_>) -> Option<(BufferId, i128)> {
    if access.shape.iter().any(|&size| frame.count(size) == 0) {
        return None;
    }
    let (buffer, size) = (frame.buffers[access.buffer.0], access.dtype.size_bytes() as i128);
    let start = i128::from(access.start(frame).address.wrapping_sub(buffer.address) as i64);
    let (first, last) = access.shape.iter().zip(&access.strides).fold(
        (start, start + size - 1),
        |(low, high), (&count, &stride)| {
            let reach = (frame.count(count) as i128 - 1) * frame.stride(stride) as i128 * size;
            (low + reach.min(0), high + reach.max(0))
        },
    );
    [first, last]
        .into_iter()
        .find(|byte| !(0..i128::from(buffer.bytes)).contains(byte))
        .map(|byte| (access.buffer, byte))
}
