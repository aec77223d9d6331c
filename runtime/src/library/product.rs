//! Multiplies blocks that fit in cache, on one thread, by cutting them into strips.

use std::ops::Range;

use super::simd::Machine;
use super::strip::{Panels, Prefetch, STRIP_ROWS, Start, Strips};

/// `c[rows, panels] = start + a[rows, depth] * b[depth, panels]`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub rows: usize,
    pub depth: usize,
    pub a: *const f32,
    pub a_stride: isize,
    pub b: Panels,
    /// Written in multiples of [`written_cols`](super::strip::Format::written_cols).
    pub c: *mut f32,
    pub c_stride: isize,
    pub start: Start,
}

impl Product {
    /// # Safety
    /// The pointers are valid for the sizes and strides.
    pub(super) unsafe fn run(self, machine: Machine, next: Option<*const u8>) {
        // SAFETY: each band is a part of the product.
        self.bands(machine, next, usize::MAX).for_each(|(_, strips)| unsafe { machine.run(&strips) });
    }

    /// The same product for only these rows.
    #[inline(always)]
    pub(super) fn part(self, rows: Range<usize>) -> Product {
        let a = self.a.wrapping_offset(rows.start as isize * self.a_stride);
        let c = self.c.wrapping_offset(rows.start as isize * self.c_stride);
        Product { rows: rows.len(), a, c, ..self }
    }

    /// The strips, of nearly equal height, in bands of at most `most_strips`, each with the rows that it covers.
    ///
    /// `next` points at panels laid out like `b` that will be needed next. The strips fetch them bit by
    /// bit, behind the arithmetic, so that weights that come from main memory cost no time.
    pub(super) fn bands(
        self,
        machine: Machine,
        next: Option<*const u8>,
        most_strips: usize,
    ) -> impl Iterator<Item = (Range<usize>, Strips)> {
        let all = self.rows.div_ceil(STRIP_ROWS);
        // A single strip reads B once, in order, which the processor foresees by itself.
        let prefetch = match next {
            Some(next) if all > 1 => Prefetch::shared(machine, &self, next, all),
            _ => Prefetch::none(&self),
        };
        let (low, taller) = (self.rows / all.max(1), self.rows % all.max(1));
        let (mut strip, mut row) = (0, 0);
        std::iter::from_fn(move || {
            let (height, end) = if strip < taller { (low + 1, taller) } else { (low, all) };
            let count = most_strips.min(end - strip);
            let strips = Strips {
                first: self.part(row..row + height),
                count,
                prefetch: prefetch.after(strip),
                onward: None,
            };
            let rows = row..row + count * height;
            (strip, row) = (strip + count, rows.end);
            (count > 0).then_some((rows, strips))
        })
    }
}
