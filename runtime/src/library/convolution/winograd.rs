//! Winograd's method for 3 by 3 filters of stride 1.
//!
//! A *tile* of 2 by 2 or 4 by 4 outputs depends on a square of inputs whose side is 2 more. In a
//! transformed space, each of that square's 16 or 36 *points* is a product of its own, over the
//! channels. So a tile of 16 outputs takes 36 multiply-adds a pair of channels, instead of 144.
//! A task transforms a block of tiles, multiplies at every point, and transforms back, all in cache.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use tensmith_ir::DType;

use super::window::Window;
use super::winograd_transforms::{FromPoints, MAX_POINTS, ToPoints, WeightedSum, filter_factors};
use super::{FilterSource, Method, direct};
use crate::library::denormals::Flush;
use crate::library::gemm::Place;
use crate::library::operands::{Block, Buffers, Destination, Matrix, padded_stride, piece};
use crate::library::product::Product;
use crate::library::simd::Machine;
use crate::library::strip::{Format, Start};
use crate::library::weights::PackedWeights;
use crate::library::{Library, LibraryError};

/// The most tiles in a task.
const TASK_TILES: usize = 30;
/// The weights that a task takes at one point, unless that makes under 64 or over 128 columns.
const POINT_WEIGHTS: usize = 128 * 128;

pub(super) struct Filter {
    /// The side of a tile: 2 or 4.
    pub tile: usize,
    /// `[points, channels, out_channels]`.
    pub weights: PackedWeights,
}

/// The side of the tile that is fastest, if any beats direct convolution.
pub(super) fn best_tile(machine: Machine, window: &Window) -> Option<usize> {
    // In multiply-adds: reading a weight from memory, and transforming one point of one channel.
    const READ: usize = 11;
    const TRANSFORM: usize = 24;
    let Window { images, axes: [_, height, width], channels, out_channels, groups, .. } = *window;
    let flat = window.rank == 2;
    let plain = [height, width].iter().all(|axis| (axis.taps, axis.stride, axis.dilation) == (3, 1, 1));
    if !flat || !plain || groups != 1 || channels < machine.lanes() {
        return None;
    }
    let product = |rows: usize| rows.max(READ) as f64 * (channels * out_channels) as f64;
    let cost = |tile: usize| {
        let tiles = images * height.output.div_ceil(tile) * width.output.div_ceil(tile);
        (tile + 2).pow(2) as f64
            * (1.1 * product(tiles) + (TRANSFORM * tiles * (channels + out_channels)) as f64)
    };
    let tile = if cost(4) < cost(2) { 4 } else { 2 };
    (cost(tile) < 9.0 * product(window.rows())).then_some(tile)
}

/// Falls back on the direct method if a weight is not finite: here it would turn its whole channel to NaN.
pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
    tile: usize,
) -> Result<Method, LibraryError> {
    // SAFETY: the caller vouches for the source.
    let taps = unsafe { direct::pack_wide(library, window, source) }?;
    let (side, width) = (tile + 2, library.machine.panel_cols());
    let shape = [side * side, window.channels, window.out_channels];
    let is_finite = AtomicBool::new(true);
    let weights = library.pack_with(Format::F32, DType::F32, shape, &|point, depth, cols, to| {
        let (panel, len) = (cols.start / width, depth.len() * width);
        let (vertical, horizontal) = (filter_factors(tile, point / side), filter_factors(tile, point % side));
        let term = |tap: usize| {
            let from = taps.panels(0, panel..panel + 1, tap * window.channels + depth.start).data;
            ((vertical[tap / 3] * horizontal[tap % 3]) as f32, from.cast())
        };
        let terms: Vec<_> = (0..9).map(term).filter(|&(factor, _)| factor != 0.0).collect();
        // SAFETY: all these panels have the steps.
        unsafe { library.machine.run(&WeightedSum { terms: &terms, len, to: to.cast() }) };
        // Every tap has a part in this point.
        if point == side + 1 {
            // SAFETY: these were just written.
            let sums = unsafe { std::slice::from_raw_parts(to.cast::<f32>(), len) };
            is_finite.fetch_and(sums.iter().fold(true, |all, sum| all & sum.is_finite()), Ordering::Relaxed);
        }
    })?;
    Ok(if is_finite.into_inner() { Method::Winograd(Filter { tile, weights }) } else { Method::Direct(taps) })
}

pub(super) unsafe fn run(
    library: &Library,
    window: &Window,
    x: Matrix,
    filter: &Filter,
    out: Destination<'_>,
) {
    assert_eq!(filter.weights.machine, library.machine, "the filter was packed for another instruction set");
    let plan = Plan::new(library, window, x, filter);
    let Plan { tile, points, input_step, sum_step, block_tiles, cols, .. } = plan;
    let buffers =
        Buffers([points * input_step, points * sum_step, tile * tile * block_tiles * cols, window.channels]);
    library.pool.run(
        plan.tile_blocks * plan.col_blocks,
        buffers.bytes() + out.scratch_bytes(),
        &|tasks, scratch| {
            let flush = Flush::begin();
            let ([inputs, sums, pixels, zeros], scratch) = buffers.cut(scratch);
            let mut transformed = None;
            // SAFETY: the buffers have the plan's sizes, and a task's tiles and panels are its own.
            unsafe {
                zeros.write_bytes(0, window.channels);
                for task in tasks {
                    let (block, col_block) = (task / plan.col_blocks, task % plan.col_blocks);
                    let tiles = piece(plan.tiles, plan.tile_blocks, block);
                    if transformed.replace(block) != Some(block) {
                        plan.transform_inputs(tiles.clone(), zeros, inputs);
                    }
                    plan.multiply(tiles.len(), col_block, inputs, sums);
                    plan.transform_sums(tiles, col_block, sums, pixels, |block| {
                        out.deliver(&Place::default(), block, scratch, &flush)
                    });
                }
            }
        },
    );
}

struct Plan<'a> {
    machine: Machine,
    window: &'a Window,
    x: Matrix,
    weights: &'a PackedWeights,
    tile: usize,
    points: usize,
    /// An image's tiles, downwards and across.
    grid: [usize; 2],
    /// Those of all images.
    tiles: usize,
    tile_blocks: usize,
    col_blocks: usize,
    /// The most tiles and the most columns in a task.
    block_tiles: usize,
    cols: usize,
    /// From one point to the next, in `[points, tiles, channels]` and `[points, tiles, cols]`.
    input_step: usize,
    sum_step: usize,
}

impl<'a> Plan<'a> {
    fn new(library: &Library, window: &'a Window, x: Matrix, filter: &'a Filter) -> Plan<'a> {
        let (machine, &Filter { tile, ref weights }) = (library.machine, filter);
        let grid = [1, 2].map(|axis| window.axes[axis].output.div_ceil(tile));
        let (tiles, points) = (window.images * grid[0] * grid[1], (tile + 2).pow(2));
        let panels = window.out_channels.div_ceil(machine.panel_cols());
        let mut tile_blocks = tiles.div_ceil(TASK_TILES);
        let mut col_blocks =
            panels.div_ceil((POINT_WEIGHTS / window.channels).clamp(64, 128) / machine.panel_cols());
        let threads = library.threads_for(points * tiles * window.channels * window.out_channels);
        while !(tile_blocks * col_blocks).is_multiple_of(threads) && tile_blocks * col_blocks < 8 * threads {
            if tiles / (tile_blocks + 1) >= TASK_TILES / 2 {
                tile_blocks += 1;
            } else if col_blocks < panels {
                col_blocks += 1;
            } else {
                break;
            }
        }
        let (block_tiles, cols) =
            (tiles.div_ceil(tile_blocks), panels.div_ceil(col_blocks) * machine.panel_cols());
        let (input_step, sum_step) =
            (padded_stride(block_tiles * window.channels), padded_stride(block_tiles * cols));
        Plan {
            machine,
            window,
            x,
            weights,
            tile,
            points,
            grid,
            tiles,
            tile_blocks,
            col_blocks,
            block_tiles,
            cols,
            input_step,
            sum_step,
        }
    }

    /// A tile's image, and the line and column of its first output.
    fn corner(&self, index: usize) -> [usize; 3] {
        let [down, across] = self.grid;
        [index / across / down, index / across % down * self.tile, index % across * self.tile]
    }

    fn panels(&self, col_block: usize) -> Range<usize> {
        piece(self.window.out_channels.div_ceil(self.machine.panel_cols()), self.col_blocks, col_block)
    }

    unsafe fn transform_inputs(&self, tiles: Range<usize>, zeros: *const f32, inputs: *mut f32) {
        let (&Window { axes: [_, height, width], channels, .. }, side) = (self.window, self.tile + 2);
        let pixel_bytes = channels * self.x.dtype.size_bytes();
        for (slot, index) in tiles.enumerate() {
            let [image, top, left] = self.corner(index);
            let mut pixels = [zeros.cast::<u8>(); MAX_POINTS];
            // Positions before the input wrap round, and so fail the same test as those after it.
            for (i, line) in (top..top + side).map(|line| line.wrapping_sub(height.pad_before)).enumerate() {
                for (j, col) in (left..left + side).map(|col| col.wrapping_sub(width.pad_before)).enumerate()
                {
                    if line < height.input && col < width.input {
                        let pixel = (image * height.input + line) * width.input + col;
                        pixels[i * side + j] = self.x.data.wrapping_add(pixel * pixel_bytes);
                    }
                }
            }
            let (tile, dtype, point_step) = (self.tile, self.x.dtype, self.input_step);
            // SAFETY: each pixel is in the input or is `zeros`, and the slot is in the buffer.
            unsafe {
                self.machine.run(&ToPoints {
                    tile,
                    pixels: &pixels,
                    dtype,
                    channels,
                    to: inputs.add(slot * channels),
                    point_step,
                })
            };
        }
    }

    unsafe fn multiply(&self, tiles: usize, col_block: usize, inputs: *const f32, sums: *mut f32) {
        let channels = self.window.channels;
        let panels = |point: usize, col_block: usize| self.weights.panels(point, self.panels(col_block), 0);
        for point in 0..self.points {
            let last = point + 1 == self.points;
            let next = if last {
                panels(0, (col_block + 1) % self.col_blocks)
            } else {
                panels(point + 1, col_block)
            };
            let product = Product {
                rows: tiles,
                depth: channels,
                a: inputs.wrapping_add(point * self.input_step),
                a_stride: channels as isize,
                b: panels(point, col_block),
                c: sums.wrapping_add(point * self.sum_step),
                c_stride: self.cols as isize,
                start: Start::Zero,
            };
            // SAFETY: the buffers were sized for the largest task.
            unsafe { product.run(self.machine, Some(next.data)) };
        }
    }

    /// Transforms the sums back, a run of tiles side by side at a time, and delivers each line of a run.
    unsafe fn transform_sums(
        &self,
        tiles: Range<usize>,
        col_block: usize,
        sums: *const f32,
        pixels: *mut f32,
        mut deliver: impl FnMut(Block),
    ) {
        let (&Window { axes: [_, height, width], out_channels, .. }, &Plan { tile, cols: stride, .. }) =
            (self.window, self);
        let (panels, panel_cols) = (self.panels(col_block), self.machine.panel_cols());
        let cols = panels.start * panel_cols..out_channels.min(panels.end * panel_cols);
        let mut index = tiles.start;
        while index < tiles.end {
            let [image, top, left] = self.corner(index);
            let count = (self.grid[1] - left / tile).min(tiles.end - index);
            let (from, line_step) =
                (sums.wrapping_add((index - tiles.start) * stride), count * tile * stride);
            let point_step = self.sum_step;
            // SAFETY: the run's tiles are in `sums`, and `pixels` has room for a whole block.
            unsafe {
                self.machine.run(&FromPoints {
                    tile,
                    count,
                    from,
                    point_step,
                    cols: cols.len(),
                    stride,
                    to: pixels,
                    line_step,
                })
            };
            for line in top..height.output.min(top + tile) {
                let first = (image * height.output + line) * width.output;
                let rows = first + left..first + width.output.min(left + count * tile);
                let tile = pixels.wrapping_add((line - top) * line_step).cast();
                deliver(Block { rows, cols: cols.clone(), tile, tile_row_stride: stride });
            }
            index += count;
        }
    }
}
