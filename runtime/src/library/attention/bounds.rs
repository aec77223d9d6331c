//! Which keys each query sees, and what that means for a group of queries with one in each lane.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::{Attention, Head};
use crate::library::simd::{Routine, Simd};

/// One end of the keys that each query sees. It may lie outside the keys.
#[derive(Clone, Copy, Debug)]
pub enum KeyBound {
    /// The end of all the keys.
    Open,
    /// The query's index plus this.
    Diagonal(isize),
    /// One for each query.
    Stored {
        /// That of the first query of the first head. It need not be aligned.
        first: *const i32,
        /// Elements from one query to the next.
        stride: isize,
    },
}

// SAFETY: only `unsafe` calls read through the pointer, and they require that nobody writes there.
unsafe impl Sync for KeyBound {}

impl KeyBound {
    /// The bound of the head that is so many elements further on.
    pub(super) fn offset(self, elements: isize) -> KeyBound {
        match self {
            KeyBound::Stored { first, stride } => {
                KeyBound::Stored { first: first.wrapping_offset(elements), stride }
            }
            other => other,
        }
    }

    /// # Safety
    /// A stored bound has this query.
    pub(super) unsafe fn of(self, query: usize) -> Option<isize> {
        match self {
            KeyBound::Open => None,
            KeyBound::Diagonal(offset) => Some(offset.saturating_add_unsigned(query)),
            KeyBound::Stored { first, stride } => {
                // SAFETY: the caller's promise.
                Some(unsafe { first.offset(query as isize * stride).read_unaligned() } as isize)
            }
        }
    }
}

impl Attention<'_> {
    /// Gives their results to the queries at either end that see no key, as padded ones do, and returns the rest.
    /// Those start with a group of `width`, as `queries` must.
    ///
    /// # Safety
    /// The head has these queries, and nothing else writes their results. `spare` has room for those of a group.
    pub(super) unsafe fn settle_blind_ends(
        &self,
        head: &Head,
        queries: Range<usize>,
        width: usize,
        spare: *mut f32,
        scratch: &mut [u8],
    ) -> Range<usize> {
        // SAFETY: the head has the query.
        let sees_a_key = |&query: &usize| !unsafe { self.keys_seen(head, query) }.is_empty();
        let end = queries.clone().rfind(sees_a_key).map_or(queries.start, |last| last + 1);
        let start = (queries.start..end).find(sees_a_key).map_or(end, |first| first - first % width);
        for blind in [queries.start..start, end..queries.end] {
            for first in blind.clone().step_by(width) {
                let group = first..blind.end.min(first + width);
                let (results, stride) = self.place_of_results(head, first, spare);
                for row in 0..group.len() as isize {
                    // SAFETY: this is the result of one of the queries, in memory or in `spare`.
                    unsafe { from_raw_parts_mut(results.offset(row * stride), self.dv) }
                        .fill(self.weightless_factor());
                }
                self.deliver(head, group, spare, scratch);
            }
        }
        start..end
    }
}

/// The keys that the queries of a group see.
#[derive(Clone, Debug)]
pub(super) struct Span {
    /// From the first that any sees to the last.
    pub by_any: Range<usize>,
    /// Those that they all see. It may be reversed.
    pub by_all: Range<usize>,
}

impl Span {
    pub fn of(each: impl Iterator<Item = Range<usize>>) -> Span {
        let mut by_any: Option<Range<usize>> = None;
        let mut by_all = 0..usize::MAX;
        for keys in each {
            by_all = overlap(&by_all, &keys);
            if !keys.is_empty() {
                by_any =
                    Some(by_any.map_or(keys.clone(), |any| any.start.min(keys.start)..any.end.max(keys.end)));
            }
        }
        Span { by_any: by_any.unwrap_or(0..0), by_all }
    }
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Sets to `-inf` the scores of a block `[keys][width]` whose key the lane's query does not see.
pub(super) struct Hide<'a> {
    pub scores: *mut f32,
    pub width: usize,
    pub keys: Range<usize>,
    pub seen_by_all: &'a Range<usize>,
    /// For each lane, its first key and one past its last, counted from the block's first.
    pub first: *const u32,
    pub end: *const u32,
}

impl Routine for Hide<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the bounds have an element for each lane, and the block a row of lanes for each key.
        unsafe {
            let first = from_raw_parts(self.first, self.width);
            let end = from_raw_parts(self.end, self.width);
            for key in self.keys.clone().filter(|key| !self.seen_by_all.contains(key)) {
                let row = key - self.keys.start;
                let scores = from_raw_parts_mut(self.scores.add(row * self.width), self.width);
                for ((score, &first), &end) in scores.iter_mut().zip(first).zip(end) {
                    let is_seen = (first <= row as u32) & ((row as u32) < end);
                    *score = if is_seen { *score } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}
