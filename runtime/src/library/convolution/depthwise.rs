//! Convolution in which each channel has a filter of its own, with a channel in each lane.

use super::FilterSource;
use super::depthwise_line::{Line, TILE_PIXELS};
use super::window::{Patch, Window};
use crate::library::convert::Convert;
use crate::library::gemm::Place;
use crate::library::operands::{Block, Buffers, CACHED_ELEMENTS, Destination, Matrix, piece};
use crate::library::simd::Machine;
use crate::library::subnormals::{Floats, Lifts, are_worth_lifting, count, is_tiny, lifted};
use crate::library::{Library, LibraryError};
use crate::pool::Pages;

/// The sums in a block, unless it is one tile, so that they are still in cache for the epilogue.
const BLOCK_SUMS: usize = 4096;
/// Blocks get channels in multiples of this, and the last also gets those left over.
const CHANNEL_GROUP: usize = 16;
/// The most channels in a block of a small image.
const BLOCK_CHANNELS: usize = 256;

/// This method skips the padding, which is the same as multiplying by it only if the weights are finite.
///
/// # Safety
/// Every element of `source` is readable.
pub(super) unsafe fn has_finite_weights(machine: Machine, window: &Window, source: FilterSource) -> bool {
    assert!(window.groups == window.channels && window.groups == window.out_channels, "one filter a channel");
    // SAFETY: the caller's promise is passed on.
    unsafe { count_weights(machine, window, source, |weight| !weight.is_finite()) == 0 }
}

/// # Safety
/// Every element of `source` is readable.
unsafe fn count_weights(
    machine: Machine,
    window: &Window,
    source: FilterSource,
    test: impl Fn(f32) -> bool + Copy,
) -> usize {
    // SAFETY: each tap is one row, with a column for each channel.
    let in_tap = |tap: usize| unsafe { count(machine, window.tap_of(source, tap), window.channels, test) };
    (0..window.taps()).map(in_tap).sum()
}

/// # Safety
/// Every element of `source` is readable.
unsafe fn is_worth_lifting(machine: Machine, window: &Window, source: FilterSource) -> bool {
    // SAFETY: the caller's promise is passed on.
    let tiny = unsafe { count_weights(machine, window, source, is_tiny) };
    are_worth_lifting(tiny, window.taps() * window.channels)
}

pub(super) struct Filter {
    /// `[taps, channels]`, in f32.
    pub pages: Pages,
    /// Whether a call lifts its own copy of them.
    is_tiny: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Taps<'a> {
    Packed(&'a Filter),
    Strided(FilterSource),
}

pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
) -> Result<Filter, LibraryError> {
    let bytes = 4 * window.taps() * window.channels;
    let mut pages = library.pages_for_weights(bytes)?;
    // SAFETY: the caller vouches for the source, and the pages have room for it.
    unsafe {
        lay_out(library.machine, window, source, pages.as_mut_ptr().cast());
        Ok(Filter { pages, is_tiny: is_worth_lifting(library.machine, window, source) })
    }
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
    let (channels, rows) = (window.channels, window.rows());
    let machine = library.machine.filled_by(channels);
    let [planes, height, width] = window.axes;
    let line_tiles = width.output.div_ceil(TILE_PIXELS);
    let tiles = rows / width.output * line_tiles;
    // A small image is shared out by channels, as it is in the products before and after.
    let threads = library.threads_for(2 * rows * channels * window.taps());
    let groups = (channels / CHANNEL_GROUP).max(1);
    let col_blocks = if rows * 4 < channels {
        channels.div_ceil(BLOCK_CHANNELS).next_multiple_of(threads).min(groups)
    } else {
        1
    };
    let stride = channels.min((groups.div_ceil(col_blocks) + 1) * CHANNEL_GROUP);
    let block_tiles = (BLOCK_SUMS / (TILE_PIXELS * stride)).max(1);
    let row_blocks = tiles.div_ceil(block_tiles);
    let blocks = col_blocks * row_blocks;
    let tasks = if threads == 1 { 1 } else { blocks.min(8 * threads) };
    // SAFETY: the caller vouches for both operands.
    let lifts = unsafe {
        let b = match taps {
            Taps::Packed(filter) => filter.is_tiny,
            Taps::Strided(source) => is_worth_lifting(machine, window, source),
        };
        Lifts { a: window.input_looks_tiny(machine, x), b }
    };
    let filter_len = window.taps() * channels;
    let sums_len = block_tiles * TILE_PIXELS * stride;
    let inputs = window.axes.iter().fold(window.images * channels, |inputs, axis| inputs * axis.input);
    let fresh_lines = if col_blocks == 1 && inputs > CACHED_ELEMENTS { height.stride } else { 0 };
    let filter_lines = planes.taps * height.taps;
    let buffers = Buffers([
        if let Taps::Strided(_) = taps { filter_len } else { 0 },
        if lifts.b { filter_len } else { 0 },
        sums_len,
        if lifts.any() { sums_len } else { 0 },
        filter_lines * size_of::<[isize; 2]>() / 4,
        width.taps,
    ]);
    library.pool.run(tasks, buffers.bytes() + out.scratch_bytes(), &|mine, scratch| {
        let ([copy, lifted_filter, sums, plain_sums, list, masks], scratch) = buffers.cut(scratch);
        // SAFETY: the buffers have the sizes used here, and a block's outputs are its task's own.
        unsafe {
            let filter = match taps {
                Taps::Packed(filter) => filter.pages.as_ptr().cast(),
                Taps::Strided(source) => {
                    lay_out(machine, window, source, copy);
                    copy.cast_const()
                }
            };
            if lifts.b {
                lifted_filter.copy_from_nonoverlapping(filter, filter_len);
                Floats::line(lifted_filter, filter_len).map(machine, lifted);
            }
            let list = std::slice::from_raw_parts_mut(list.cast(), filter_lines);
            let first_pixel =
                |tile: usize| tile / line_tiles * width.output + tile % line_tiles * TILE_PIXELS;
            for block in mine.flat_map(|task| piece(blocks, tasks, task)) {
                let (tiles, own) = (
                    piece(tiles, row_blocks, block % row_blocks),
                    piece(groups, col_blocks, block / row_blocks),
                );
                let rows = first_pixel(tiles.start)..first_pixel(tiles.end);
                let cols = own.start * CHANNEL_GROUP..if own.end == groups {
                    channels
                } else {
                    own.end * CHANNEL_GROUP
                };
                let mut convolve = |lifts: Lifts, sums: *mut f32| {
                    let filter = if lifts.b { lifted_filter.cast_const() } else { filter };
                    let mut row = rows.start;
                    while row < rows.end {
                        let (col, patch) = window.patch(row);
                        let pixels = col..width.output.min(col + rows.end - row);
                        let line = Line {
                            x: x.offset(
                                (patch.origin - width.start(col)) * x.row_stride + cols.start as isize,
                            ),
                            lifts_x: lifts.a,
                            filter: filter.add(cols.start),
                            filter_lines: list_lines(window, &patch, list),
                            fresh_lines,
                            masks: masks.cast(),
                            axis: width,
                            pixels: pixels.clone(),
                            channels: cols.len(),
                            to: sums.add((row - rows.start) * stride),
                            to_stride: stride,
                        };
                        machine.run(&line);
                        row += pixels.len();
                    }
                };
                convolve(lifts, sums);
                let written = Floats { first: sums, rows: rows.len(), cols: cols.len(), stride };
                // Lifting may overflow a sum that is finite.
                if lifts.any() && !written.lower(machine, lifts.exponent()) {
                    convolve(Lifts::default(), plain_sums);
                    written.mend(plain_sums);
                }
                let block = Block { rows, cols, tile: sums.cast(), tile_row_stride: stride };
                out.deliver(&Place::default(), block, scratch);
            }
        }
    });
}

/// Lists the lines of the filter that fall on the input: the offset of each in the input, from the
/// patch's origin, and in the filter.
fn list_lines<'a>(window: &Window, patch: &Patch, list: &'a mut [[isize; 2]]) -> &'a [[isize; 2]] {
    let ([_, height, width], steps) = (window.axes, window.tap_steps());
    let ([planes, lines, _], mut count) = (&patch.inside, 0);
    for plane in planes.clone() {
        for line in lines.clone() {
            let pixel = plane as isize * steps[0] + line as isize * steps[1];
            let tap = (plane * height.taps + line) * width.taps;
            list[count] = [pixel, tap as isize].map(|index| index * window.channels as isize);
            count += 1;
        }
    }
    &list[..count]
}
