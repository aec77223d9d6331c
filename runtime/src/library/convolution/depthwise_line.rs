//! The depthwise microkernel: neighbouring pixels of one line, with a channel in each lane.
//!
//! Their windows overlap, so an input is loaded once for all the taps that meet it. Invariant: an
//! output adds its taps in row-major order, whatever tile it is in.
#![allow(clippy::needless_range_loop, reason = "the indices also form addresses")]

use std::marker::PhantomData;
use std::ops::Range;

use half::bf16;
use tensmith_ir::DType;

use super::ConvAxis;
use crate::library::operands::Matrix;
use crate::library::simd::{Element, Routine, Simd, opaque, unrolled, with_element};
use crate::library::subnormals::Lifted;

/// The pixels in a tile: enough to hide the latency of a multiply-add, and with 7 taps to fill 16 registers.
pub(super) const TILE_PIXELS: usize = 8;

/// Some pixels of one line of the output, written to `to` as `[pixels, channels]`.
pub(super) struct Line<'a> {
    /// The line of the input under the filter's first, with a row for each pixel. It may not exist.
    pub x: Matrix,
    /// Whether to lift it, which is then f32 or bf16.
    pub lifts_x: bool,
    /// `[taps, channels]`, with the row stride of `x`.
    pub filter: *const f32,
    /// The offsets, in `x` and in `filter`, of the filter's lines that fall on the input.
    pub filter_lines: &'a [[isize; 2]],
    /// How many of those, at the end, meet inputs that are worth prefetching.
    pub fresh_lines: usize,
    /// Room for one for each tap of `axis`.
    pub masks: *mut u32,
    /// The axis that the line runs along.
    pub axis: ConvAxis,
    pub pixels: Range<usize>,
    /// At least a vector of them.
    pub channels: usize,
    pub to: *mut f32,
    pub to_stride: usize,
}

impl Routine for Line<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let ConvAxis { taps, stride, dilation, .. } = self.axis;
        // SAFETY: each arm passes on what it matched, and the last suits any line.
        unsafe {
            match (self.x.dtype, dilation, taps, stride) {
                (DType::F32, ..) if self.lifts_x => S::enter(&Tiles::<Lifted<f32>, 1, 1>(self, PhantomData)),
                (DType::BF16, ..) if self.lifts_x => {
                    S::enter(&Tiles::<Lifted<bf16>, 1, 1>(self, PhantomData))
                }
                (DType::F32, 1, 2, 1) => S::enter(&Tiles::<f32, 2, 1>(self, PhantomData)),
                (DType::F32, 1, 3, 1) => S::enter(&Tiles::<f32, 3, 1>(self, PhantomData)),
                (DType::F32, 1, 3, 2) => S::enter(&Tiles::<f32, 3, 2>(self, PhantomData)),
                (DType::F32, 1, 4, 1) => S::enter(&Tiles::<f32, 4, 1>(self, PhantomData)),
                (DType::F32, 1, 5, 1) => S::enter(&Tiles::<f32, 5, 1>(self, PhantomData)),
                (DType::F32, 1, 5, 2) => S::enter(&Tiles::<f32, 5, 2>(self, PhantomData)),
                (DType::F32, 1, 7, 1) => S::enter(&Tiles::<f32, 7, 1>(self, PhantomData)),
                (dtype, ..) => with_element!(dtype, E => S::enter(&Tiles::<E, 1, 1>(self, PhantomData))),
            }
        }
    }
}

/// A line, in tiles. A *pass* takes `TAPS` taps over evenly spaced inputs, and each pixel starts `STRIDE`
/// of those after the one before. Either one pass takes a whole line of the filter, or each tap has its own.
struct Tiles<'a, E, const TAPS: usize, const STRIDE: usize>(&'a Line<'a>, PhantomData<E>);

impl<E: Element, const TAPS: usize, const STRIDE: usize> Routine for Tiles<'_, E, TAPS, STRIDE> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Line { x, filter, filter_lines, masks, axis, ref pixels, channels, to, to_stride, .. } = *self.0;
        let (passes, spacing) = if TAPS == 1 { (axis.taps, axis.stride) } else { (1, 1) };
        let (input_step, pass_step) =
            (spacing as isize * x.row_stride, axis.dilation as isize * x.row_stride);
        let mut first = pixels.start;
        while first < pixels.end {
            let (count, start) = (TILE_PIXELS.min(pixels.end - first), axis.start(first));
            // SAFETY: the masks name only inputs that exist. A last vector that would stick out is moved back.
            unsafe {
                for pass in 0..passes {
                    let start = start + (pass * axis.dilation) as isize;
                    *masks.add(pass) = inside(start, spacing, (count - 1) * STRIDE + TAPS, axis.input);
                }
                let to = to.add((first - pixels.start) * to_stride);
                for vector in 0..channels.div_ceil(S::LANES) {
                    let channel = (vector * S::LANES).min(channels - S::LANES);
                    let origin =
                        x.data.cast::<E>().wrapping_offset(start * x.row_stride).wrapping_add(channel);
                    let mut sums = [S::splat(0.0); TILE_PIXELS];
                    // The next tile's inputs, in order, a share for each vector.
                    let next = x
                        .data
                        .cast::<E>()
                        .wrapping_offset(start * x.row_stride + Self::INPUTS as isize * input_step);
                    let share = next.wrapping_add(vector * S::LANES * TILE_PIXELS * STRIDE).cast::<u8>();
                    for &[in_x, _] in &filter_lines[filter_lines.len().saturating_sub(self.0.fresh_lines)..] {
                        for line in 0..S::LANES * TILE_PIXELS * STRIDE * size_of::<E>() / 64 {
                            S::prefetch(
                                share.wrapping_offset(in_x * size_of::<E>() as isize).wrapping_add(64 * line),
                            );
                        }
                    }
                    for &[in_x, in_filter] in filter_lines {
                        for pass in 0..passes {
                            let inputs =
                                (origin.wrapping_offset(in_x + pass as isize * pass_step), input_step);
                            let weights =
                                filter.offset(in_filter + pass as isize * x.row_stride).add(channel);
                            match *masks.add(pass) {
                                mask if mask == Self::ALL => {
                                    Self::pass::<S>(&mut sums, inputs, Self::ALL, weights, x.row_stride)
                                }
                                mask => Self::pass::<S>(
                                    &mut sums,
                                    inputs,
                                    opaque(mask as usize) as u32,
                                    weights,
                                    x.row_stride,
                                ),
                            }
                        }
                    }
                    unrolled!(pixel < TILE_PIXELS => {
                        if pixel < count {
                            S::store(to.add(pixel * to_stride + channel), sums[pixel]);
                        }
                    });
                }
            }
            first += TILE_PIXELS;
        }
    }
}

impl<E: Element, const TAPS: usize, const STRIDE: usize> Tiles<'_, E, TAPS, STRIDE> {
    const INPUTS: usize = (TILE_PIXELS - 1) * STRIDE + TAPS;
    const ALL: u32 = (1 << Self::INPUTS) - 1;

    /// Adds the products of the inputs whose bits are set in `mask`.
    #[inline(always)]
    unsafe fn pass<S: Simd>(
        sums: &mut [S::Vector; TILE_PIXELS],
        (mut input, input_step): (*const E, isize),
        mask: u32,
        first_weight: *const f32,
        weight_step: isize,
    ) {
        // SAFETY: the caller vouches for those inputs, and for `TAPS` weights.
        unsafe {
            let mut weights = [S::splat(0.0); TAPS];
            for tap in 0..TAPS {
                weights[tap] = S::load(first_weight.offset(tap as isize * weight_step));
            }
            unrolled!(long index < Self::INPUTS => {
                if mask >> index & 1 != 0 {
                    let value = E::load::<S>(input);
                    for tap in 0..TAPS {
                        let pixel = index.wrapping_sub(tap) / STRIDE;
                        if pixel < TILE_PIXELS && pixel * STRIDE + tap == index {
                            sums[pixel] = S::mul_add(value, weights[tap], sums[pixel]);
                        }
                    }
                }
                input = input.wrapping_offset(input_step).map_addr(opaque);
            });
            let _ = input;
        }
    }
}

/// A bit for each of `count` positions, `spacing` apart from `start` on, that is set if it is in `0..len`.
#[inline(always)]
fn inside(start: isize, spacing: usize, count: usize, len: usize) -> u32 {
    let below = |end: isize| {
        let distance = (end - start).max(0) as usize;
        (1 << if distance > (count - 1) * spacing { count } else { distance.div_ceil(spacing) }) - 1u32
    };
    below(len as isize) & !below(0)
}
