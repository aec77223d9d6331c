//! Convolution in which each channel has a filter of its own, with a channel in each lane.

use super::FilterSource;
use super::window::{Patch, Window};
use crate::library::convert::Convert;
use crate::library::denormals::Flush;
use crate::library::gemm::Place;
use crate::library::operands::{Block, Buffers, Destination, Matrix, piece};
use crate::library::simd::{Element, Machine, Routine, Simd, with_element};
use crate::library::{Library, LibraryError};
use crate::pool::Pages;

/// The sums in a block, so that they are still in the first-level cache for the epilogue.
const BLOCK_SUMS: usize = 4096;

pub(super) fn applies(machine: Machine, window: &Window) -> bool {
    window.groups == window.channels
        && window.groups == window.out_channels
        && window.groups >= machine.lanes()
}

#[derive(Clone, Copy)]
pub(super) enum Taps<'a> {
    Packed(&'a Pages),
    Strided(FilterSource),
}

pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
) -> Result<Pages, LibraryError> {
    let bytes = 4 * window.taps() * window.channels;
    let mut pages = library.pages_for_weights(bytes)?;
    // SAFETY: the caller vouches for the source, and the pages have room for it.
    unsafe { lay_out(library.machine, window, source, pages.as_mut_ptr().cast()) };
    Ok(pages)
}

/// Writes the filter as `[taps, channels]`.
unsafe fn lay_out(machine: Machine, window: &Window, source: FilterSource, to: *mut f32) {
    for tap in 0..window.taps() {
        let (from, cols) = (window.tap_of(source, tap), window.channels);
        // SAFETY: the caller vouches for both.
        unsafe { machine.run(&Convert { from, rows: 1, cols, to: to.add(tap * cols), to_stride: 0 }) };
    }
}

pub(super) unsafe fn run(
    library: &Library,
    window: &Window,
    x: Matrix,
    taps: Taps<'_>,
    out: Destination<'_>,
) {
    let (machine, channels, rows) = (library.machine, window.channels, window.rows());
    let block_rows = (BLOCK_SUMS / channels).max(16);
    let blocks = rows.div_ceil(block_rows);
    // Each multiply-add needs a load of its own.
    let tasks = match library.threads_for(4 * rows * channels * window.taps()) {
        1 => 1,
        threads => blocks.min(8 * threads),
    };
    let filter_len = if let Taps::Strided(_) = taps { window.taps() * channels } else { 0 };
    let buffers = Buffers([filter_len, block_rows * channels]);
    library.pool.run(tasks, buffers.bytes() + out.scratch_bytes(), &|mine, scratch| {
        let flush = Flush::begin();
        let ([copy, tile], scratch) = buffers.cut(scratch);
        // SAFETY: the buffers have the sizes used here, and a block's rows are its task's own.
        unsafe {
            let filter = match taps {
                Taps::Packed(pages) => pages.as_ptr().cast(),
                Taps::Strided(source) => {
                    lay_out(machine, window, source, copy);
                    copy.cast_const()
                }
            };
            for block in mine.flat_map(|task| piece(blocks, tasks, task)) {
                let (rows, mut to) = (piece(rows, blocks, block), tile);
                for (pixels, patch) in window.runs(rows.clone()) {
                    machine.run(&Run { window, x, filter, patch, pixels, to });
                    to = to.add(pixels * channels);
                }
                let block = Block { rows, cols: 0..channels, tile: tile.cast(), tile_row_stride: channels };
                out.deliver(&Place::default(), block, scratch, &flush);
            }
        }
    });
}

/// One of [`Window::runs`], written to `to` as `[pixels, channels]`.
struct Run<'a> {
    window: &'a Window,
    x: Matrix,
    filter: *const f32,
    patch: Patch,
    pixels: usize,
    to: *mut f32,
}

impl Routine for Run<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `dtype` says what `x` holds, and each call stays within the run's pixels.
        unsafe {
            with_element!(self.x.dtype, E => {
                let mut pixel = 0;
                while pixel + 4 <= self.pixels {
                    self.tiles::<S, E, 4, 2>(pixel);
                    pixel += 4;
                }
                for pixel in pixel..self.pixels {
                    self.tiles::<S, E, 1, 4>(pixel);
                }
            });
        }
    }
}

impl Run<'_> {
    /// Computes `PIXELS` pixels from `first` on, `VECTORS` vectors of channels at a time.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
    unsafe fn tiles<S: Simd, E: Element, const PIXELS: usize, const VECTORS: usize>(&self, first: usize) {
        let Window { axes: [_, height, width], channels, .. } = *self.window;
        let [plane_step, line_step, col_step] = self.window.tap_steps().map(|step| step * channels as isize);
        let [planes, lines, cols] = self.patch.inside.clone();
        let pixel_step = width.stride * channels;
        let x = self
            .x
            .data
            .cast::<E>()
            .wrapping_offset(self.patch.origin * channels as isize)
            .wrapping_add(first * pixel_step);
        for group in 0..channels.div_ceil(VECTORS * S::LANES) {
            // A vector that would stick out is moved back, and repeats some channels.
            let mut lanes = [0; VECTORS];
            for v in 0..VECTORS {
                lanes[v] = ((group * VECTORS + v) * S::LANES).min(channels - S::LANES);
            }
            // SAFETY: only taps inside the input are read, at channels that exist.
            unsafe {
                let mut sums = [[S::splat(0.0); VECTORS]; PIXELS];
                for plane in planes.clone() {
                    for line in lines.clone() {
                        let x = x.wrapping_offset(plane as isize * plane_step + line as isize * line_step);
                        let filter = self.filter.add((plane * height.taps + line) * width.taps * channels);
                        for col in cols.clone() {
                            for v in 0..VECTORS {
                                let weight = S::load(filter.add(col * channels + lanes[v]));
                                let x = x.wrapping_offset(col as isize * col_step).add(lanes[v]);
                                for pixel in 0..PIXELS {
                                    sums[pixel][v] = S::mul_add(
                                        E::load::<S>(x.add(pixel * pixel_step)),
                                        weight,
                                        sums[pixel][v],
                                    );
                                }
                            }
                        }
                    }
                }
                for pixel in 0..PIXELS {
                    for v in 0..VECTORS {
                        S::store(self.to.add((first + pixel) * channels + lanes[v]), sums[pixel][v]);
                    }
                }
            }
        }
    }
}
