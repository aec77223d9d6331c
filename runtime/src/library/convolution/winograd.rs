//! Winograd's method for 3 by 3 filters of stride 1.
//!
//! A *tile* of 2 by 2 or 4 by 4 outputs depends on a square of inputs whose side is 2 more. In a
//! transformed space, each of that square's 16 or 36 *points* is a product of its own, over the
//! channels. So a tile of 16 outputs takes 36 multiply-adds a pair of channels, instead of 144.
//! With a third axis, each plane of the output is an image, and the planes under the filter are more channels.
//! A task transforms a block of tiles, multiplies at every point, and transforms back, all in cache.
//!
//! Invariant: a tile that is [spoiled](super::winograd_outliers) gets the direct method's sums instead.

use std::ops::Range;

use tensmith_ir::DType;

use super::window::Window;
use super::winograd_outliers::{IsSpoiled, WeightSizes};
use super::winograd_transforms::{FromPoints, MAX_POINTS, ToPoints, WeightedSum, filter_factors};
use super::{FilterSource, Method, direct};
use crate::library::convert::Convert;
use crate::library::gemm::Place;
use crate::library::operands::{Block, Buffers, Destination, Matrix, padded_stride, piece};
use crate::library::product::Product;
use crate::library::simd::Machine;
use crate::library::strip::{Format, Start};
use crate::library::subnormals::{Floats, Lifts, are_worth_lifting, count, is_tiny, lifted, power_of_two};
use crate::library::weights::PackedWeights;
use crate::library::{Library, LibraryError};

const PLANE_TAPS: usize = 9;
/// The most tiles in a task.
const TASK_TILES: usize = 30;
/// The weights that a task takes at one point, unless that makes under 64 or over 128 columns.
const POINT_WEIGHTS: usize = 128 * 128;
/// Smaller weights stay finite when they are lifted and transformed.
const WEIGHT_LIMIT: f32 = power_of_two(64);

/// A bit for each of a task's tiles.
type TileSet = u32;
const _: () = assert!(TASK_TILES <= TileSet::BITS as usize);

pub(super) struct Filter {
    /// The side of a tile: 2 or 4.
    pub tile: usize,
    /// `[points, planes * channels, out_channels]`.
    pub weights: PackedWeights,
    /// Whether `weights` are lifted.
    is_lifted: bool,
    /// The filter as it was given, for spoiled tiles. The transform rounds, so it cannot be undone.
    pub taps: PackedWeights,
    sizes: WeightSizes,
}

/// Falls back on the direct method if a weight is huge or not finite: here it would turn its whole channel to NaN.
pub(super) unsafe fn pack(
    library: &Library,
    window: &Window,
    source: FilterSource,
    tile: usize,
) -> Result<Method, LibraryError> {
    // SAFETY: the caller vouches for the source.
    let taps = unsafe { direct::pack_wide(library, window, source) }?;
    let (side, width) = (tile + 2, library.machine.panel_cols());
    let shape = [side * side, depth_of(window), window.out_channels];
    let sizes = WeightSizes::of(window, &taps);
    if sizes.largest.is_nan() || sizes.largest >= WEIGHT_LIMIT {
        return Ok(Method::Direct(taps));
    }
    let len = taps.floats().len();
    let all = Matrix::row_major(taps.floats().as_ptr().cast(), DType::F32, len);
    // SAFETY: the row is the whole slice.
    let is_lifted = are_worth_lifting(unsafe { count(library.machine, all, len, is_tiny) }, len);
    let lift = f64::from(Lifts { a: false, b: is_lifted }.exponent()).exp2();
    let weights = library.pack_with(Format::F32, DType::F32, shape, &|point, depth, cols, to| {
        let panel = cols.start / width;
        let (vertical, horizontal) = (filter_factors(tile, point / side), filter_factors(tile, point % side));
        let mut step = depth.start;
        while step < depth.end {
            let (plane, channel) = (step / window.channels, step % window.channels);
            let steps = (window.channels - channel).min(depth.end - step);
            let mut terms = [(0.0, std::ptr::null()); PLANE_TAPS];
            let mut count = 0;
            for tap in 0..PLANE_TAPS {
                let first = (plane * PLANE_TAPS + tap) * window.channels + channel;
                let factor = (lift * vertical[tap / 3] * horizontal[tap % 3]) as f32;
                terms[count] = (factor, taps.panels(0, panel..panel + 1, first).data.cast());
                count += usize::from(factor != 0.0);
            }
            let to = to.cast::<f32>().wrapping_add((step - depth.start) * width);
            // SAFETY: all these panels have the steps.
            unsafe { library.machine.run(&WeightedSum { terms: &terms[..count], len: steps * width, to }) };
            step += steps;
        }
    })?;
    Ok(Method::Winograd(Box::new(Filter { tile, weights, is_lifted, taps, sizes })))
}

/// The terms of the product at each point.
fn depth_of(window: &Window) -> usize {
    window.axes[0].taps * window.channels
}

pub(super) unsafe fn run(
    library: &Library,
    window: &Window,
    x: Matrix,
    filter: &Filter,
    out: Destination<'_>,
) {
    assert_eq!(filter.weights.machine, library.machine, "the filter was packed for another instruction set");
    // SAFETY: the caller vouches for the input.
    let lifts = Lifts { a: unsafe { window.input_looks_tiny(library.machine, x) }, b: filter.is_lifted };
    let plan = Tiling::new(library, window, x, filter, lifts);
    let Tiling { tile, points, input_step, sum_step, block_tiles, cols, .. } = plan;
    let buffers = Buffers([
        points * input_step,
        points * sum_step,
        tile * tile * block_tiles * cols,
        window.channels,
        MAX_POINTS * depth_of(window),
    ]);
    library.pool.run(
        plan.tile_blocks * plan.col_blocks,
        buffers.bytes() + out.scratch_bytes(),
        &|tasks, scratch| {
            let ([inputs, sums, pixels, zeros, copies], scratch) = buffers.cut(scratch);
            let mut transformed = None;
            let mut spoiled = 0;
            // SAFETY: the buffers have the plan's sizes, and a task's tiles and panels are its own.
            unsafe {
                zeros.write_bytes(0, window.channels);
                for task in tasks {
                    let (block, col_block) = (task / plan.col_blocks, task % plan.col_blocks);
                    let tiles = piece(plan.tiles, plan.tile_blocks, block);
                    if transformed.replace(block) != Some(block) {
                        spoiled = plan.transform_inputs(tiles.clone(), zeros, copies, inputs);
                    }
                    plan.multiply(tiles.len(), col_block, inputs, sums);
                    plan.transform_sums(tiles, spoiled, col_block, [sums, pixels, copies], |block| {
                        out.deliver(&Place::default(), block, scratch)
                    });
                }
            }
        },
    );
}

struct Tiling<'a> {
    machine: Machine,
    window: &'a Window,
    x: Matrix,
    filter: &'a Filter,
    lifts: Lifts,
    /// A larger input, once it is lifted, spoils its tile.
    input_limit: f32,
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
    /// From one point to the next, in `[points, tiles, planes * channels]` and `[points, tiles, cols]`.
    input_step: usize,
    sum_step: usize,
}

impl<'a> Tiling<'a> {
    fn new(library: &Library, window: &'a Window, x: Matrix, filter: &'a Filter, lifts: Lifts) -> Tiling<'a> {
        let machine = library.machine;
        let tile = filter.tile;
        let grid = [1, 2].map(|axis| window.axes[axis].output.div_ceil(tile));
        let (tiles, points) = (window.images * window.axes[0].output * grid[0] * grid[1], (tile + 2).pow(2));
        let panels = window.out_channels.div_ceil(machine.panel_cols());
        let mut tile_blocks = tiles.div_ceil(TASK_TILES);
        let mut col_blocks =
            panels.div_ceil((POINT_WEIGHTS / depth_of(window)).clamp(64, 128) / machine.panel_cols());
        let threads = library.threads_for(points * tiles * depth_of(window) * window.out_channels);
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
            (padded_stride(block_tiles * depth_of(window)), padded_stride(block_tiles * cols));
        Tiling {
            machine,
            window,
            x,
            filter,
            lifts,
            input_limit: filter.sizes.input_limit(Lifts { a: false, ..lifts }.exponent())
                / window.axes[0].taps as f32,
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

    /// The lines and the columns of a tile that are part of the output.
    fn outputs(&self, [_, top, left]: [usize; 3]) -> [usize; 2] {
        let [_, height, width] = self.window.axes;
        [self.tile.min(height.output - top), self.tile.min(width.output - left)]
    }

    /// Gives the tiles that are spoiled. `copies` has room for a square of pixels.
    unsafe fn transform_inputs(
        &self,
        tiles: Range<usize>,
        zeros: *const f32,
        copies: *mut f32,
        inputs: *mut f32,
    ) -> TileSet {
        let Window { axes: [planes, ..], channels, .. } = *self.window;
        let machine = self.machine.filled_by(channels);
        let mut spoiled = 0;
        for square in 0..tiles.len() * planes.taps {
            let (slot, tap) = (square / planes.taps, square % planes.taps);
            let [image, top, left] = self.corner(tiles.start + slot);
            let mut pixels = self.pixels([image, top, left], tap, zeros);
            let mut dtype = self.x.dtype;
            let mut is_spoiled = false;
            // SAFETY: each pixel is in the input or is `zeros`, and the slot is in the buffer.
            unsafe {
                if self.lifts.a {
                    self.lift_pixels(&mut pixels[..self.points], copies);
                    dtype = DType::F32;
                }
                machine.run(&ToPoints {
                    tile: self.tile,
                    pixels: &pixels,
                    dtype,
                    channels,
                    to: inputs.add(square * channels),
                    point_step: self.input_step,
                });
                machine.run(&IsSpoiled {
                    tile: self.tile,
                    pixels: &pixels,
                    dtype,
                    outputs: self.outputs([image, top, left]),
                    shares: &self.filter.sizes.shares,
                    input_limit: self.input_limit,
                    result: &raw mut is_spoiled,
                });
            }
            spoiled |= TileSet::from(is_spoiled) << slot;
        }
        spoiled
    }

    /// The square of input pixels that the tile at this corner has under one plane of the filter.
    fn pixels(
        &self,
        [image, top, left]: [usize; 3],
        tap: usize,
        zeros: *const f32,
    ) -> [*const u8; MAX_POINTS] {
        let Window { axes: [planes, height, width], channels, .. } = *self.window;
        let side = self.tile + 2;
        let pixel_bytes = channels * self.x.dtype.size_bytes();
        let mut pixels = [zeros.cast::<u8>(); MAX_POINTS];
        // Positions before the input wrap round, and so fail the same test as those after it.
        let plane = (planes.start(image % planes.output) + (tap * planes.dilation) as isize) as usize;
        if plane >= planes.input {
            return pixels;
        }
        let first_line = (image / planes.output * planes.input + plane) * height.input;
        for (i, line) in (top..top + side).map(|line| line.wrapping_sub(height.pad_before)).enumerate() {
            for (j, col) in (left..left + side).map(|col| col.wrapping_sub(width.pad_before)).enumerate() {
                if line < height.input && col < width.input {
                    let pixel = (first_line + line) * width.input + col;
                    pixels[i * side + j] = self.x.data.wrapping_add(pixel * pixel_bytes);
                }
            }
        }
        pixels
    }

    /// Points each of `pixels` at a lifted copy of itself, in f32.
    unsafe fn lift_pixels(&self, pixels: &mut [*const u8], copies: *mut f32) {
        let cols = self.window.channels;
        // SAFETY: each pixel has all channels, and `copies` has room for them.
        unsafe {
            for (slot, pixel) in pixels.iter_mut().enumerate() {
                let from = Matrix { data: *pixel, ..self.x };
                let to = copies.add(slot * cols);
                self.machine.run(&Convert { from, rows: 1, cols, to, to_stride: 0 });
                *pixel = to.cast();
            }
            Floats::line(copies, pixels.len() * cols).map(self.machine, lifted);
        }
    }

    /// Writes the sums of some output pixels of one line of a tile, by the direct method.
    unsafe fn multiply_directly(&self, rows: Range<usize>, col_block: usize, copies: *mut f32, to: *mut f32) {
        let channels = self.window.channels;
        let depth = self.window.taps() * channels;
        // SAFETY: the windows of a tile's line are no more than a square of pixels, and `to` is in a block.
        unsafe {
            direct::gather(self.machine, self.window, self.x, rows.clone(), copies, depth);
            // Adding whole taps keeps the rounding error of a long sum small.
            for step in (0..depth).step_by(channels) {
                let product = Product {
                    rows: rows.len(),
                    depth: channels,
                    a: copies.add(step),
                    a_stride: depth as isize,
                    b: self.filter.taps.panels(0, self.panels(col_block), step),
                    c: to,
                    c_stride: self.cols as isize,
                    start: if step == 0 { Start::Zero } else { Start::Sums },
                };
                product.run(self.machine, None);
            }
        }
    }

    unsafe fn multiply(&self, tiles: usize, col_block: usize, inputs: *const f32, sums: *mut f32) {
        let depth = depth_of(self.window);
        let panels =
            |point: usize, col_block: usize| self.filter.weights.panels(point, self.panels(col_block), 0);
        for point in 0..self.points {
            let last = point + 1 == self.points;
            let next = if last {
                panels(0, (col_block + 1) % self.col_blocks)
            } else {
                panels(point + 1, col_block)
            };
            let product = Product {
                rows: tiles,
                depth,
                a: inputs.wrapping_add(point * self.input_step),
                a_stride: depth as isize,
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
        spoiled: TileSet,
        col_block: usize,
        [sums, pixels, copies]: [*mut f32; 3],
        mut deliver: impl FnMut(Block),
    ) {
        let (&Window { axes: [_, height, width], out_channels, .. }, &Tiling { tile, cols: stride, .. }) =
            (self.window, self);
        let (panels, panel_cols) = (self.panels(col_block), self.machine.panel_cols());
        let cols = panels.start * panel_cols..out_channels.min(panels.end * panel_cols);
        let mut index = tiles.start;
        while index < tiles.end {
            let [image, top, left] = self.corner(index);
            let count = (self.grid[1] - left / tile).min(tiles.end - index);
            let (from, line_step) =
                (sums.wrapping_add((index - tiles.start) * stride).cast_const(), count * tile * stride);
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
                let first = pixels.wrapping_add((line - top) * line_step);
                // SAFETY: the line has a pixel for each of `rows`, which were just written.
                unsafe {
                    if self.lifts.any() {
                        let written = Floats { first, rows: rows.len(), cols: cols.len(), stride };
                        written.lower(self.machine, self.lifts.exponent());
                    }
                    for place in (0..count).filter(|place| spoiled >> (index - tiles.start + place) & 1 != 0)
                    {
                        let start = rows.start + place * tile;
                        let to = first.add(place * tile * stride);
                        self.multiply_directly(start..rows.end.min(start + tile), col_block, copies, to);
                    }
                }
                deliver(Block { rows, cols: cols.clone(), tile: first.cast(), tile_row_stride: stride });
            }
            index += count;
        }
    }
}
