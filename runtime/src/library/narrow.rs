//! Exact 8-bit products at full speed on x86 processors without VNNI.
//!
//! Their fastest instruction adds two products in 16 bits, and saturates. It cannot if the two weights
//! add up to at most 128 in size, since `255 * 128` fits; such a pair is *narrow*. In real weights
//! nearly all are. Each other pair is halved where it lies, and what that leaves over is kept aside,
//! as extra steps of its panel.

use std::sync::OnceLock;

use super::Library;
use super::operands::Shared;
use super::product::Product;
use super::simd::Machine;
use super::strip::{Format, Panels, STRIP_ROWS, Start, Strips};

/// The extra steps of each panel.
pub(super) struct Remainders(Vec<OnceLock<Remainder>>);

#[derive(Default)]
struct Remainder {
    /// The step of A that each extra step meets.
    steps: Vec<usize>,
    weights: Vec<i8>,
}

impl Library {
    /// Makes every pair narrow, in `panels` panels of `steps` steps of quads. Returns `None` if so many
    /// steps have a wide pair that [`Format::Pairs`] would be faster.
    pub(super) fn narrow(&self, quads: &mut [i8], panels: usize, steps: usize) -> Option<Remainders> {
        let step_bytes = 4 * self.machine.panel_cols();
        assert_eq!(quads.len(), panels * steps * step_bytes);
        let quads = Shared(quads.as_mut_ptr());
        let remainders: Vec<_> = (0..panels).map(|_| OnceLock::new()).collect();
        self.pool.for_each(panels, 0, |index, _| {
            // SAFETY: the panel is within `quads`, and is this task's own.
            let panel = unsafe {
                std::slice::from_raw_parts_mut(quads.at(index * steps * step_bytes), steps * step_bytes)
            };
            remainders[index].get_or_init(|| split(panel, step_bytes));
        });
        let extra: usize = remainders.iter().filter_map(OnceLock::get).map(|panel| panel.steps.len()).sum();
        (8 * extra <= panels * steps).then_some(Remainders(remainders))
    }
}

fn split(panel: &mut [i8], step_bytes: usize) -> Remainder {
    let is_wide = |pair: &[i8; 2]| (i16::from(pair[0]) + i16::from(pair[1])).abs() > 128;
    let mut remainder = Remainder::default();
    for (step, weights) in panel.chunks_mut(step_bytes).enumerate() {
        let pairs = weights.as_chunks_mut().0;
        if pairs.iter().fold(false, |any, pair| any | is_wide(pair)) {
            remainder.steps.push(step);
            for pair in pairs {
                let left_over = if is_wide(pair) { pair.map(|weight| weight / 2) } else { [0; 2] };
                *pair = [pair[0] - left_over[0], pair[1] - left_over[1]];
                remainder.weights.extend(left_over);
            }
        }
    }
    remainder
}

impl Remainders {
    /// Adds the extra steps to a strip's sums. Its rows of A start at step 0, and its panels at `first_panel`.
    ///
    /// # Safety
    /// The strip's rows of A have every step, and its sums are writable.
    pub(super) unsafe fn add_to(&self, machine: Machine, strip: &Product, first_panel: usize) {
        const CHUNK: usize = 16;
        let width = machine.panel_cols();
        let mut words = [[0f32; CHUNK]; STRIP_ROWS];
        for (panel, remainder) in
            self.0[first_panel..][..strip.b.cols.div_ceil(width)].iter().filter_map(OnceLock::get).enumerate()
        {
            for (steps, weights) in
                remainder.steps.chunks(CHUNK).zip(remainder.weights.chunks(CHUNK * 4 * width))
            {
                for (row, words) in words[..strip.rows].iter_mut().enumerate() {
                    for (word, &step) in words.iter_mut().zip(steps) {
                        // SAFETY: the caller's promise.
                        *word = unsafe { *strip.a.offset(row as isize * strip.a_stride).add(step) };
                    }
                }
                let b = Panels {
                    data: weights.as_ptr().cast(),
                    format: Format::NarrowQuads,
                    cols: width,
                    ..strip.b
                };
                let (a, a_stride, c) =
                    (words.as_ptr().cast(), CHUNK as isize, strip.c.wrapping_add(panel * width));
                // SAFETY: `words` and `weights` have this many steps, and the panel's sums are the strip's.
                unsafe {
                    machine.run(&Strips::single(Product {
                        depth: steps.len(),
                        a,
                        a_stride,
                        b,
                        c,
                        start: Start::Sums,
                        ..*strip
                    }))
                };
            }
        }
    }
}
