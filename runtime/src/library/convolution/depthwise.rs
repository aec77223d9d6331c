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

/// The sums in a block, unless it is under 32 pixels, so that they are still in cache for the epilogue.
const BLOCK_SUMS: usize = 4096;

/// This method skips the padding, which is the same as multiplying by it only if the weights are finite.
///
/// # Safety
/// Every element of `source` is readable.
pub(super) unsafe fn applies(machine: Machine, window: &Window, source: FilterSource) -> bool {
    const CHUNK: usize = 256;
    let mut weights = [0f32; CHUNK];
    let mut are_finite = |tap: usize, first: usize| {
        let (row, cols) = (window.tap_of(source, tap), CHUNK.min(window.channels - first));
        let from = row.offset(first as isize * row.col_stride);
        // SAFETY: these are channels of the source, and no more than `weights` has room for.
        unsafe { machine.run(&Convert { from, rows: 1, cols, to: weights.as_mut_ptr(), to_stride: 0 }) };
        weights[..cols].iter().fold(true, |all, weight| all & weight.is_finite())
    };
    window.groups == window.channels
        && window.groups == window.out_channels
        && window.groups >= machine.lanes()
        && (0..window.taps())
            .all(|tap| (0..window.channels).step_by(CHUNK).all(|first| are_finite(tap, first)))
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
    let block_rows = (BLOCK_SUMS / channels).max(32);
    let blocks = rows.div_ceil(block_rows);
    // Each multiply-add needs a load of its own.
    let tasks = match library.threads_for(4 * rows * channels * window.taps()) {
        1 => 1,
        threads => blocks.min(8 * threads),
    };
    let filter_len = if let Taps::Strided(_) = taps { window.taps() * channels } else { 0 };
    let buffers = Buffers([filter_len, block_rows * channels, window.taps() * size_of::<[isize; 2]>() / 4]);
    library.pool.run(tasks, buffers.bytes() + out.scratch_bytes(), &|mine, scratch| {
        let flush = Flush::begin();
        let ([copy, tile, list], scratch) = buffers.cut(scratch);
        // SAFETY: the buffers have the sizes used here, and a block's rows are its task's own.
        unsafe {
            let filter = match taps {
                Taps::Packed(pages) => pages.as_ptr().cast(),
                Taps::Strided(source) => {
                    lay_out(machine, window, source, copy);
                    copy.cast_const()
                }
            };
            let list = std::slice::from_raw_parts_mut(list.cast(), window.taps());
            let row_stride = x.row_stride * window.axes[2].stride as isize;
            for block in mine.flat_map(|task| piece(blocks, tasks, task)) {
                let (rows, mut to) = (piece(rows, blocks, block), tile);
                for (pixels, patch) in window.runs(rows.clone()) {
                    let x = Matrix { row_stride, ..x.offset(patch.origin * x.row_stride) };
                    machine.run(&Run {
                        x,
                        filter,
                        taps: list_taps(window, &patch, list),
                        pixels,
                        channels,
                        to,
                    });
                    to = to.add(pixels * channels);
                }
                let block = Block { rows, cols: 0..channels, tile: tile.cast(), tile_row_stride: channels };
                out.deliver(&Place::default(), block, scratch, &flush);
            }
        }
    });
}

/// Lists the taps of `patch` that fall on the input: the offset of each in the input, from the
/// patch's origin, and in the filter.
fn list_taps<'a>(window: &Window, patch: &Patch, list: &'a mut [[isize; 2]]) -> &'a [[isize; 2]] {
    let ([_, height, width], steps) = (window.axes, window.tap_steps());
    let ([planes, lines, cols], mut count) = (&patch.inside, 0);
    for plane in planes.clone() {
        for line in lines.clone() {
            for col in cols.clone() {
                let pixel = plane as isize * steps[0] + line as isize * steps[1] + col as isize * steps[2];
                let tap = (plane * height.taps + line) * width.taps + col;
                list[count] = [pixel, tap as isize].map(|index| index * window.channels as isize);
                count += 1;
            }
        }
    }
    &list[..count]
}

/// One of [`Window::runs`], written to `to` as `[pixels, channels]`.
#[derive(Clone, Copy)]
struct Run<'a> {
    /// From the first patch's origin on, with a row for each pixel of the run.
    x: Matrix,
    filter: *const f32,
    taps: &'a [[isize; 2]],
    pixels: usize,
    channels: usize,
    to: *mut f32,
}

impl Routine for Run<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `dtype` says what `x` holds, and each tile fits in the run.
        unsafe {
            with_element!(self.x.dtype, E => match (self.pixels, self.channels / S::LANES) {
                (4.., 2..) => self.tiles::<S, E, 4, 2>(),
                (_, 4..) => self.tiles::<S, E, 1, 4>(),
                _ => self.tiles::<S, E, 1, 1>(),
            });
        }
    }
}

impl Run<'_> {
    /// Covers the run with tiles of `PIXELS` pixels by `VECTORS` vectors of channels. A tile that would
    /// stick out is moved back, and repeats some sums.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
    unsafe fn tiles<S: Simd, E: Element, const PIXELS: usize, const VECTORS: usize>(&self) {
        let Run { x, filter, taps, pixels, channels, to } = *self;
        for block in 0..pixels.div_ceil(PIXELS) {
            let first = (block * PIXELS).min(pixels - PIXELS);
            for group in 0..channels.div_ceil(VECTORS * S::LANES) {
                let channel = (group * VECTORS * S::LANES).min(channels - VECTORS * S::LANES);
                let origin =
                    x.data.cast::<E>().wrapping_offset(first as isize * x.row_stride).wrapping_add(channel);
                // SAFETY: only taps inside the input are read, at channels that exist.
                unsafe {
                    let mut sums = [[S::splat(0.0); VECTORS]; PIXELS];
                    for &[in_x, in_filter] in taps {
                        for v in 0..VECTORS {
                            let weight = S::load(filter.offset(in_filter).add(channel + v * S::LANES));
                            for pixel in 0..PIXELS {
                                let from = origin
                                    .wrapping_offset(in_x + pixel as isize * x.row_stride)
                                    .add(v * S::LANES);
                                sums[pixel][v] = S::mul_add(E::load::<S>(from), weight, sums[pixel][v]);
                            }
                        }
                    }
                    for pixel in 0..PIXELS {
                        for v in 0..VECTORS {
                            S::store(
                                to.add((first + pixel) * channels + channel + v * S::LANES),
                                sums[pixel][v],
                            );
                        }
                    }
                }
            }
        }
    }
}
