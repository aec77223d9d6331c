//! The three transforms of [Winograd's method on bytes](super::byte_winograd), with a channel in each lane.
//!
//! They are Lavin and Gray's, with the filter's scaled so that it has no fractions. The outputs then come out 4 times
//! too large for a tile of 2, and 576 times for a tile of 4, modulo 2 to the 32.

use crate::library::simd::{MAX_LANES, Routine, Simd, unrolled};

/// Along one axis.
pub(super) const TAPS: usize = 3;
const LARGEST_TILE: usize = 4;
const LONGEST_SIDE: usize = side(LARGEST_TILE);
pub(super) const MOST_POINTS: usize = LONGEST_SIDE * LONGEST_SIDE;

/// So many channels of `i16` fill the widest vector.
pub(super) const FEWEST_CHANNELS: usize = 2 * MAX_LANES;

/// The inputs along one axis of a tile.
pub(super) const fn side(tile: usize) -> usize {
    tile + TAPS - 1
}

/// The power of two in the outputs' factor, by which they have fewer bits than an `i32`.
pub(super) const fn lost_bits(tile: usize) -> u32 {
    if tile == 2 { 2 } else { 6 }
}

/// How many times a tap's weight counts in a point of the transformed filter.
pub(super) fn filter_factor(tile: usize, point: usize, tap: usize) -> i16 {
    let along: &[[i16; TAPS]] = match tile {
        2 => &[[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
        // The outputs' transform multiplies the second, the third and the last by 4 more.
        _ => &[[6, 0, 0], [-1, -1, -1], [-1, 1, -1], [1, 2, 4], [1, -2, 4], [0, 0, 6]],
    };
    along[point / side(tile)][tap / TAPS] * along[point % side(tile)][tap % TAPS]
}

/// The values along one axis of a tile, and then some that are not used.
type Line<S> = [<S as Simd>::Vector; LONGEST_SIDE];

/// Transforms one tile's inputs.
pub(super) struct Inputs<'a> {
    pub tile: usize,
    /// Line by line.
    pub pixels: &'a [*const u8; MOST_POINTS],
    pub is_signed: bool,
    /// At least [`FEWEST_CHANNELS`].
    pub channels: usize,
    pub to: *mut i16,
    pub point_stride: usize,
}

impl Routine for Inputs<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the caller's promise is passed on.
        unsafe { if self.tile == 2 { self.of_tile::<S, 2>() } else { self.of_tile::<S, 4>() } }
    }
}

impl Inputs<'_> {
    #[inline(always)]
    unsafe fn of_tile<S: Simd, const TILE: usize>(&self) {
        let Inputs { pixels, is_signed, channels, to, point_stride, .. } = *self;
        let run_len = 2 * S::LANES;
        for run in 0..channels.div_ceil(run_len) {
            // The last run overlaps the one before.
            let channel = (run * run_len).min(channels - run_len);
            // SAFETY: the run lies within each pixel, and each point has room for all the channels.
            unsafe {
                let mut columns = [[S::splat(0.0); LONGEST_SIDE]; LONGEST_SIDE];
                for line in 0..side(TILE) {
                    let mut values = [S::splat(0.0); LONGEST_SIDE];
                    unrolled!(col < side(TILE) => {
                        values[col] = S::load_byte_pairs(pixels[line * side(TILE) + col].add(channel), is_signed);
                    });
                    let points = input_points::<S, TILE>(values);
                    unrolled!(col < side(TILE) => { columns[col][line] = points[col]; });
                }
                for (col, &column) in columns[..side(TILE)].iter().enumerate() {
                    let points = input_points::<S, TILE>(column);
                    unrolled!(line < side(TILE) => {
                        let place = point_stride.wrapping_mul(line * side(TILE) + col);
                        S::store(to.add(place).add(channel).cast(), points[line]);
                    });
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn input_points<S: Simd, const TILE: usize>([a, b, c, d, e, f]: Line<S>) -> Line<S> {
    // SAFETY: the caller has the instruction set.
    unsafe {
        if TILE == 2 {
            return [S::sub_i16(a, c), S::add_i16(b, c), S::sub_i16(c, b), S::sub_i16(b, d), e, f];
        }
        let even = S::sub_i16(e, c);
        let twice_odd = twice::<S>(S::sub_i16(d, b));
        let four_c_less_e = S::sub_i16(twice::<S>(twice::<S>(c)), e);
        let four_b_less_d = S::sub_i16(twice::<S>(twice::<S>(b)), d);
        [
            S::add_i16(twice::<S>(twice::<S>(S::sub_i16(a, c))), even),
            S::sub_i16(S::splat(0.0), S::add_i16(four_b_less_d, four_c_less_e)),
            S::sub_i16(four_b_less_d, four_c_less_e),
            S::add_i16(even, twice_odd),
            S::sub_i16(even, twice_odd),
            S::sub_i16(S::sub_i16(f, d), twice::<S>(twice_odd)),
        ]
    }
}

#[inline(always)]
unsafe fn twice<S: Simd>(shorts: S::Vector) -> S::Vector {
    // SAFETY: the caller has the instruction set.
    unsafe { S::add_i16(shorts, shorts) }
}

/// Makes the outputs of some tiles that lie side by side. Columns are taken in whole vectors.
pub(super) struct Outputs {
    pub tile: usize,
    pub sums: *const i32,
    pub tile_stride: usize,
    pub point_stride: usize,
    pub tiles: usize,
    pub cols: usize,
    pub to: *mut i32,
    pub pixel_stride: usize,
    pub line_stride: usize,
}

impl Routine for Outputs {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the caller's promise is passed on.
        unsafe { if self.tile == 2 { self.of_tile::<S, 2>() } else { self.of_tile::<S, 4>() } }
    }
}

impl Outputs {
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the counter is the inner index, and forms addresses")]
    unsafe fn of_tile<S: Simd, const TILE: usize>(&self) {
        let Outputs { tile_stride, point_stride, pixel_stride, line_stride, .. } = *self;
        for tile in 0..self.tiles {
            for vector in 0..self.cols.div_ceil(S::LANES) {
                // SAFETY: the tile has this vector at each point, and there is room for it in each of its pixels.
                unsafe {
                    let from = self.sums.add(tile * tile_stride + vector * S::LANES);
                    let to = self.to.add(TILE * tile * pixel_stride + vector * S::LANES);
                    let mut columns = [[S::splat(0.0); LONGEST_SIDE]; TILE];
                    for line in 0..side(TILE) {
                        let mut sums = [S::splat(0.0); LONGEST_SIDE];
                        unrolled!(col < side(TILE) => {
                            sums[col] = S::load(from.add(point_stride.wrapping_mul(line * side(TILE) + col)).cast());
                        });
                        let outputs = outputs_of::<S, TILE>(sums);
                        unrolled!(col < TILE => { columns[col][line] = outputs[col]; });
                    }
                    for (col, &column) in columns.iter().enumerate() {
                        let outputs = outputs_of::<S, TILE>(column);
                        unrolled!(line < TILE => {
                            let to = to.add(line_stride.wrapping_mul(line)).add(pixel_stride.wrapping_mul(col));
                            S::store(to.cast(), unscaled::<S, TILE>(outputs[line]));
                        });
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn outputs_of<S: Simd, const TILE: usize>([a, b, c, d, e, f]: Line<S>) -> [S::Vector; LARGEST_TILE] {
    // SAFETY: the caller has the instruction set.
    unsafe {
        let (near_sum, near_difference) = (S::add_i32(b, c), S::sub_i32(b, c));
        if TILE == 2 {
            return [S::add_i32(a, near_sum), S::sub_i32(near_difference, d), e, f];
        }
        let (far_sum, twice_far_difference) = (S::add_i32(d, e), S::shift_left(S::sub_i32(d, e), 1));
        [
            S::add_i32(S::add_i32(a, far_sum), S::shift_left(near_sum, 2)),
            S::add_i32(S::shift_left(near_difference, 2), twice_far_difference),
            S::shift_left(S::add_i32(near_sum, far_sum), 2),
            S::shift_left(S::add_i32(S::add_i32(near_difference, twice_far_difference), f), 2),
        ]
    }
}

#[inline(always)]
unsafe fn unscaled<S: Simd, const TILE: usize>(outputs: S::Vector) -> S::Vector {
    /// Its product with 9 is 1, modulo 2 to the 32.
    const NINTH: u32 = 0x38e3_8e39;
    // SAFETY: the caller has the instruction set.
    unsafe {
        let shifted = if TILE == 2 { outputs } else { S::mul_i32(outputs, S::splat(f32::from_bits(NINTH))) };
        S::shift_right_signed(shifted, lost_bits(TILE))
    }
}
