//! Multiplies blocks that fit in cache, on one thread, by cutting them into strips.

use std::ops::Range;

use super::operands::piece;
use super::simd::Machine;
use super::strip::{Panels, STRIP_ROWS, Start, Strip};

/// `c[rows, panels] = start + a[rows, depth] * b[depth, panels]`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub rows: usize,
    pub depth: usize,
    pub a: *const f32,
    pub a_stride: isize,
    pub b: Panels,
    /// Written in whole panels.
    pub c: *mut f32,
    pub c_stride: isize,
    pub start: Start,
}

impl Product {
    /// # Safety
    /// The pointers are valid for the sizes and strides.
    pub(super) unsafe fn run(self, machine: Machine, next: Option<*const u8>) {
        // SAFETY: each strip is a part of the product.
        self.strips(machine, next).for_each(|(_, strip)| unsafe { machine.run(&strip) });
    }

    /// The strips, of nearly equal height, each with the rows that it covers.
    ///
    /// `next` points at panels laid out like `b` that will be needed next. The strips fetch them bit by
    /// bit, behind the arithmetic, so that weights that come from main memory cost no time.
    pub(super) fn strips(
        self,
        machine: Machine,
        next: Option<*const u8>,
    ) -> impl Iterator<Item = (Range<usize>, Strip)> {
        let count = self.rows.div_ceil(STRIP_ROWS);
        // A single strip reads B once, in order, which the processor foresees by itself.
        let next = next.filter(|_| count > 1);
        (0..count).map(move |index| {
            let rows = piece(self.rows, count, index);
            let a = self.a.wrapping_offset(rows.start as isize * self.a_stride);
            let c = self.c.wrapping_offset(rows.start as isize * self.c_stride);
            let mut strip = Strip::new(Product { rows: rows.len(), a, c, ..self });
            if let Some(next) = next {
                strip.share_prefetch(machine, next, index, count);
            }
            (rows, strip)
        })
    }
}
