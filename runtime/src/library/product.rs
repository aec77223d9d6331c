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
    /// Panels laid out like `b` that will be needed next. They are fetched bit by bit, behind the
    /// arithmetic, so that weights that come from main memory cost no time.
    pub next: Option<*const u8>,
}

impl Product {
    /// # Safety
    /// The pointers are valid for the sizes and strides.
    pub(super) unsafe fn run(self, machine: Machine) {
        // SAFETY: each strip is a part of the product.
        self.strips(machine).for_each(|(_, strip)| unsafe { machine.run(&strip) });
    }

    /// The strips, of nearly equal height, each with the rows that it covers.
    pub(super) fn strips(self, machine: Machine) -> impl Iterator<Item = (Range<usize>, Strip)> {
        let Product { depth, a, a_stride, b, c, c_stride, start, .. } = self;
        let count = self.rows.div_ceil(STRIP_ROWS);
        (0..count).map(move |index| {
            let rows = piece(self.rows, count, index);
            let mut strip = Strip {
                rows: rows.len(),
                depth,
                a: a.wrapping_offset(rows.start as isize * a_stride),
                a_stride,
                b,
                c: c.wrapping_offset(rows.start as isize * c_stride),
                c_stride,
                start,
                prefetch: b.data,
                prefetch_step_bytes: 0,
            };
            // A single strip reads B once, in order, which the processor foresees by itself.
            if let Some(next) = self.next.filter(|_| count > 1) {
                strip.share_prefetch(machine, next, index, count);
            }
            (rows, strip)
        })
    }
}
