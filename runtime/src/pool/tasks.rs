//! Hands out the tasks of a region.
//!
//! Each thread starts with a contiguous share, which it takes from the front; once that is gone
//! it takes from the back of the others'. So a thread's next task is nearly always `index + 1`,
//! which lets kernels prefetch, and it meets the same rows in one region after another.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The indices that one thread of a region is to run. Each index goes to exactly one thread.
pub struct Tasks<'a> {
    /// Tasks that no other thread can take.
    private: Range<usize>,
    shares: &'a [Share],
    seat: usize,
    /// How many shares, from this thread's own onwards, were found empty.
    emptied: usize,
}

impl<'a> Tasks<'a> {
    pub(super) fn alone(count: usize) -> Self {
        Tasks { private: 0..count, shares: &[], seat: 0, emptied: 0 }
    }

    pub(super) fn shared(shares: &'a [Share], seat: usize) -> Self {
        Tasks { private: 0..0, shares, seat, emptied: 0 }
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied < self.shares.len() {
            let share = &self.shares[(self.seat + self.emptied) % self.shares.len()];
            match share.take(if self.emptied == 0 { End::Front } else { End::Back }) {
                Some(index) => return Some(index),
                None => self.emptied += 1,
            }
        }
        self.private.next()
    }
}

enum End {
    Front,
    Back,
}

/// A range of tasks, as `end << 32 | start`, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Share(AtomicU64);

impl Share {
    /// Divides `count` tasks evenly among `shares`.
    pub(super) fn deal(shares: &[Share], count: u32) {
        let border = |seat: usize| (u64::from(count) * seat as u64).div_ceil(shares.len() as u64);
        for (seat, share) in shares.iter().enumerate() {
            share.0.store(border(seat + 1) << 32 | border(seat), Relaxed);
        }
    }

    fn take(&self, from: End) -> Option<usize> {
        let unpack = |range: u64| (range as u32 as usize, (range >> 32) as usize);
        let shrink = |range: u64| {
            let (start, end) = unpack(range);
            (start < end).then(|| match from {
                End::Front => range + 1,
                End::Back => range - (1 << 32),
            })
        };
        let (start, end) = unpack(self.0.fetch_update(Relaxed, Relaxed, shrink).ok()?);
        Some(match from {
            End::Front => start,
            End::Back => end - 1,
        })
    }
}
