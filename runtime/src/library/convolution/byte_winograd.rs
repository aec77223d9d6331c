//! Winograd's method for filters of 3 by 3 on bytes, in exact integers. For each output it takes 4 products with a tile
//! of 2, and 2.25 with a tile of 4, where the definition has 9.
//!
//! Transformed inputs are at most 100 * 255 in size and transformed weights 49 * 255, so both are `i16`. Their sums may
//! wrap, but the last transform gives the low bits of each result. A filter is packed only if those are all its bits.

use std::ops::Range;

use tensmith_ir::DType;

use super::FilterSource;
use super::byte_winograd_transforms::{
    FEWEST_CHANNELS, Inputs, MOST_POINTS, Outputs, TAPS, filter_factor, lost_bits, side,
};
use super::window::Window;
use crate::library::gemm::Place;
use crate::library::operands::{Block, Buffers, Destination, Matrix, padded_stride, piece};
use crate::library::product::Product;
use crate::library::strip::{Format, STRIP_ROWS, Start};
use crate::library::weights::PackedWeights;
use crate::library::{Library, LibraryError};

/// The most columns in a task. It is a multiple of every panel's width.
const TASK_COLS: usize = 64;
/// An odd number of cache lines.
const SUMS_STRIDE: usize = TASK_COLS + 16;
/// The tiles of a task have about this many points, if the weights stay in the second-level cache.
const FEW_POINTS: usize = 432;
/// Otherwise a task has more, which share the wait for each weight.
const MANY_POINTS: usize = 864;
const CACHED_WEIGHT_BYTES: usize = 300 << 10;

pub(super) struct Filter {
    pub tile: usize,
    /// A matrix `[channels, out_channels]` for each point.
    pub weights: PackedWeights,
}

/// The largest tile, up to `wanted`, with which no result can lose a bit.
///
/// # Safety
/// Every element of `source` is readable.
pub(super) unsafe fn exact_tile(window: &Window, source: FilterSource, wanted: usize) -> Option<usize> {
    /// The difference between any two inputs is less.
    const INPUT_SPAN: i64 = 256;
    let mut largest = 0;
    for filter in 0..window.out_channels {
        let (mut total, mut total_size) = (0i64, 0i64);
        for tap in 0..window.taps() {
            let weights = window.tap_of(source, tap).at(0, filter);
            for channel in 0..window.channels {
                // SAFETY: this is one of the tap's weights.
                let weight = unsafe { weight(weights, channel, 0) };
                total += i64::from(weight);
                total_size += i64::from(weight.abs());
            }
        }
        // That of the positive weights, or of the negative ones.
        largest = largest.max((total_size + total.abs()) / 2);
    }
    let is_exact = |tile: usize| INPUT_SPAN * largest < 1 << (i32::BITS - 1 - lost_bits(tile));
    [4, 2].into_iter().find(|&tile| tile <= wanted && is_exact(tile))
}

#[inline(always)]
unsafe fn weight(tap: Matrix, channel: usize, filter: usize) -> i16 {
    // SAFETY: the caller has this weight.
    let byte =
        unsafe { *tap.data.offset(channel as isize * tap.row_stride + filter as isize * tap.col_stride) };
    if tap.dtype == DType::I8 { i16::from(byte as i8) } else { i16::from(byte) }
}

/// # Safety
/// Every element of `source` is readable.
pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
    tile: usize,
) -> Result<Filter, LibraryError> {
    let Window { channels, out_channels, groups, rank, axes: [_, height, width], .. } = *window;
    let is_plain = [height, width].iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (TAPS, 1, 1));
    assert!(is_plain && channels >= FEWEST_CHANNELS && groups == 1 && rank == 2, "not for Winograd's method");

    let panel_cols = library.machine.panel_cols();
    let fill = |point: usize, steps: Range<usize>, cols: Range<usize>, to: *mut u8| {
        // SAFETY: the steps are this call's own, and they start out as zeros.
        let to = unsafe { std::slice::from_raw_parts_mut(to.cast::<[i16; 2]>(), steps.len() * panel_cols) };
        for tap in 0..TAPS * TAPS {
            let factor = filter_factor(tile, point, tap);
            if factor == 0 {
                continue;
            }
            let weights = window.tap_of(source, tap).at(0, cols.start);
            for channel in 2 * steps.start..channels.min(2 * steps.end) {
                let lanes = &mut to[(channel / 2 - steps.start) * panel_cols..][..cols.len()];
                for (col, lane) in lanes.iter_mut().enumerate() {
                    // SAFETY: this is one of the tap's weights.
                    lane[channel % 2] += factor * unsafe { weight(weights, channel, col) };
                }
            }
        }
    };
    let shape = [side(tile).pow(2), channels, out_channels];
    Ok(Filter { tile, weights: library.pack_with(Format::WidePairs, source.first_tap.dtype, shape, &fill)? })
}

/// # Safety
/// As for [`Library::convolution`].
pub(super) unsafe fn run(
    library: &Library,
    window: &Window,
    x: Matrix,
    filter: &Filter,
    out: Destination<'_>,
) {
    let plan = Tiling::new(library, window, filter);
    let buffers = Buffers([
        plan.points * plan.most_tiles * plan.inputs_stride,
        plan.points * plan.most_tiles * SUMS_STRIDE,
        filter.tile.pow(2) * plan.most_tiles * TASK_COLS,
        window.channels.div_ceil(size_of::<u32>()),
    ]);
    let tasks = plan.row_blocks * plan.col_blocks;
    library.pool.run(tasks, buffers.bytes() + out.scratch_bytes(), &|mine, scratch| {
        let ([inputs, sums, results, zeros], scratch) = buffers.cut(scratch);
        let mut transformed = None;
        // SAFETY: the buffers have the sizes used here, and a task's outputs are its own.
        unsafe {
            zeros.write_bytes(0, buffers.0[3]);
            for task in mine {
                let row_block = task / plan.col_blocks;
                let tiles = piece(plan.tiles, plan.row_blocks, row_block);
                let cols = plan.cols(task % plan.col_blocks);
                if transformed.replace(row_block) != Some(row_block) {
                    plan.transform_inputs(x, zeros.cast(), tiles.clone(), inputs);
                }
                plan.multiply(inputs, tiles.len(), task % plan.col_blocks, sums);
                plan.transform_sums(sums, tiles, cols, results, &mut |block| {
                    out.deliver(&Place::default(), block, scratch)
                });
            }
        }
    });
}

/// Tiles are counted along each line of each image. Inputs and sums are `[point, tile, channel]`.
struct Tiling<'a> {
    library: &'a Library,
    window: &'a Window,
    weights: &'a PackedWeights,
    /// The outputs along each of a tile's axes.
    tile: usize,
    points: usize,
    tiles_down: usize,
    tiles_across: usize,
    tiles: usize,
    row_blocks: usize,
    col_blocks: usize,
    /// In a task.
    most_tiles: usize,
    /// In words of two channels.
    inputs_stride: usize,
}

impl<'a> Tiling<'a> {
    fn new(library: &'a Library, window: &'a Window, filter: &'a Filter) -> Tiling<'a> {
        let Filter { tile, ref weights } = *filter;
        let points = side(tile).pow(2);
        let [_, height, width] = window.axes;
        let tiles_down = height.output.div_ceil(tile);
        let tiles_across = width.output.div_ceil(tile);
        let tiles = window.images * tiles_down * tiles_across;
        let col_blocks = window.out_channels.div_ceil(TASK_COLS);
        let wanted =
            if weights.size_bytes() <= CACHED_WEIGHT_BYTES { FEW_POINTS } else { MANY_POINTS } / points;
        let for_each_thread = library.pool.threads().div_ceil(col_blocks).min(tiles.div_ceil(STRIP_ROWS));
        let row_blocks = tiles.div_ceil(wanted).max(for_each_thread);
        Tiling {
            library,
            window,
            weights,
            tile,
            points,
            tiles_down,
            tiles_across,
            tiles,
            row_blocks,
            col_blocks,
            most_tiles: tiles.div_ceil(row_blocks),
            inputs_stride: padded_stride(window.channels.div_ceil(2)),
        }
    }

    fn cols(&self, col_block: usize) -> Range<usize> {
        col_block * TASK_COLS..self.window.out_channels.min((col_block + 1) * TASK_COLS)
    }

    /// A tile's image, and the line and column of its first output.
    fn corner(&self, tile: usize) -> [usize; 3] {
        let line = tile / self.tiles_across;
        [line / self.tiles_down, line % self.tiles_down * self.tile, tile % self.tiles_across * self.tile]
    }

    /// `zeros` is a pixel of padding.
    unsafe fn transform_inputs(&self, x: Matrix, zeros: *const u8, tiles: Range<usize>, to: *mut f32) {
        let [_, height, width] = self.window.axes;
        for (index, tile) in tiles.enumerate() {
            let [image, first_line, first_col] = self.corner(tile);
            let mut pixels = [zeros; MOST_POINTS];
            for (line, pixels) in (first_line..).zip(pixels[..self.points].chunks_mut(side(self.tile))) {
                for (col, pixel) in (first_col..).zip(pixels) {
                    // Before the start, these wrap to past the end.
                    let line = line.wrapping_sub(height.pad_before);
                    let col = col.wrapping_sub(width.pad_before);
                    if line < height.input && col < width.input {
                        let place = (image * height.input + line) * width.input + col;
                        *pixel = x.data.wrapping_add(place * self.window.channels);
                    }
                }
            }
            let transform = Inputs {
                tile: self.tile,
                pixels: &pixels,
                is_signed: x.dtype == DType::I8,
                channels: self.window.channels,
                to: to.wrapping_add(index * self.inputs_stride).cast(),
                point_stride: 2 * self.most_tiles * self.inputs_stride,
            };
            // SAFETY: each pixel has all the channels, and the caller has room for the tile.
            unsafe { self.library.machine.run(&transform) };
        }
    }

    unsafe fn multiply(&self, inputs: *const f32, tiles: usize, col_block: usize, sums: *mut f32) {
        let machine = self.library.machine;
        let panels = |point: usize, col_block: usize| {
            let cols = self.cols(col_block);
            let width = machine.panel_cols();
            self.weights.panels(point, cols.start / width..cols.end.div_ceil(width), 0)
        };
        for point in 0..self.points {
            let is_last = point + 1 == self.points;
            let next = if is_last {
                panels(0, (col_block + 1) % self.col_blocks)
            } else {
                panels(point + 1, col_block)
            };
            let product = Product {
                rows: tiles,
                depth: self.window.channels.div_ceil(2),
                a: inputs.wrapping_add(point * self.most_tiles * self.inputs_stride),
                a_stride: self.inputs_stride as isize,
                b: panels(point, col_block),
                c: sums.wrapping_add(point * self.most_tiles * SUMS_STRIDE),
                c_stride: SUMS_STRIDE as isize,
                start: Start::Zero,
            };
            // SAFETY: the caller has these tiles. Half a word past the last channel meets a weight of 0.
            unsafe { product.run(machine, Some(next.data)) };
        }
    }

    /// Delivers the outputs of each run of tiles along a line, one line of pixels at a time.
    unsafe fn transform_sums(
        &self,
        sums: *const f32,
        tiles: Range<usize>,
        cols: Range<usize>,
        results: *mut f32,
        deliver: &mut dyn FnMut(Block),
    ) {
        let [_, height, width] = self.window.axes;
        let mut tile = tiles.start;
        while tile < tiles.end {
            let [image, first_line, first_col] = self.corner(tile);
            let count = (self.tiles_across - first_col / self.tile).min(tiles.end - tile);
            let line_stride = self.tile * count * TASK_COLS;
            let transform = Outputs {
                tile: self.tile,
                sums: sums.wrapping_add((tile - tiles.start) * SUMS_STRIDE).cast(),
                tile_stride: SUMS_STRIDE,
                point_stride: self.most_tiles * SUMS_STRIDE,
                tiles: count,
                cols: cols.len(),
                to: results.cast(),
                pixel_stride: TASK_COLS,
                line_stride,
            };
            // SAFETY: the sums were written in whole panels, and `results` has room for a task's pixels.
            unsafe { self.library.machine.run(&transform) };
            for line in first_line..height.output.min(first_line + self.tile) {
                let first_row = (image * height.output + line) * width.output + first_col;
                deliver(Block {
                    rows: first_row..first_row + (self.tile * count).min(width.output - first_col),
                    cols: cols.clone(),
                    tile: results.wrapping_add((line - first_line) * line_stride).cast(),
                    tile_row_stride: TASK_COLS,
                });
            }
            tile += count;
        }
    }
}
