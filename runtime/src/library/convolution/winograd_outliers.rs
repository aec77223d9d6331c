//! Finds the tiles that Winograd's method would get wrong.
//!
//! Its transforms mix all of a tile's inputs into each output, and those outside the output's window
//! cancel only up to rounding. So a tile is *spoiled* if an input is not finite, is large enough to
//! overflow, or dwarfs everything in some output's window, as a marker for missing data does.

use std::ops::Range;

use tensmith_ir::DType;

use super::window::Window;
use super::winograd_transforms::MAX_POINTS;
use crate::library::simd::{Element, MAX_LANES, Routine, Simd, with_element};
use crate::library::subnormals::power_of_two;
use crate::library::weights::PackedWeights;

/// The side of an output's window.
const TAPS: usize = 3;
/// An input may be this many times the largest in a window, which costs that output four bits at most.
const RATIO: f32 = 16.0;
/// The three transforms together make a value at most this many times larger.
const GROWTH: f64 = 4096.0;
/// Channels count for at least this, so that weighing an input does not make it subnormal.
const LEAST_SHARE: f32 = power_of_two(-20);

/// The sizes of a filter's weights.
pub(super) struct WeightSizes {
    /// That of the largest. It is NaN if a weight is.
    pub largest: f32,
    /// That of each input channel's largest, as a share of `largest`. Inputs are weighed by it, so that
    /// the unit of a channel does not matter.
    pub shares: Vec<f32>,
}

impl WeightSizes {
    /// `taps` is the filter as the direct method packs it, in f32.
    pub(super) fn of(window: &Window, taps: &PackedWeights) -> WeightSizes {
        let mut peaks = vec![0; window.channels];
        let steps = taps.floats().chunks_exact(taps.machine.panel_cols());
        for (step, channel) in steps.zip((0..window.channels).cycle()) {
            peaks[channel] =
                step.iter().fold(peaks[channel], |peak, weight| weight.abs().to_bits().max(peak));
        }
        let largest = f32::from_bits(peaks.iter().copied().fold(0, u32::max));
        let shares = peaks.iter().map(|&peak| (f32::from_bits(peak) / largest).max(LEAST_SHARE)).collect();
        WeightSizes { largest, shares }
    }

    /// The largest input that cannot overflow, if the weights are raised by 2 to the power `exponent`.
    pub(super) fn input_limit(&self, exponent: u32) -> f32 {
        let gain = f64::from(self.largest) * f64::from(exponent).exp2() * self.shares.len() as f64;
        (f64::from(f32::MAX) / GROWTH / gain.max(1.0)) as f32
    }
}

/// Writes whether one tile is spoiled. There is at least one vector of channels.
pub(super) struct IsSpoiled<'a> {
    pub tile: usize,
    /// The square of input pixels, in row-major order.
    pub pixels: &'a [*const u8; MAX_POINTS],
    pub dtype: DType,
    /// The lines and the columns of the tile that are part of the output.
    pub outputs: [usize; 2],
    pub shares: &'a [f32],
    pub input_limit: f32,
    pub result: *mut bool,
}

impl Routine for IsSpoiled<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `dtype` says what the pixels hold.
        unsafe { *self.result = with_element!(self.dtype, E => self.judge::<S, E>()) }
    }
}

impl IsSpoiled<'_> {
    #[inline(always)]
    unsafe fn judge<S: Simd, E: Element>(&self) -> bool {
        let [lines, cols] = self.outputs;
        // SAFETY: the windows of the tile's outputs are within its square.
        unsafe {
            let [plain, weighed] = self.peaks::<S, E>(0..self.tile + 2, 0..self.tile + 2);
            // The bits of sizes are in the sizes' order, and those of NaN come last.
            if greatest_lane::<S>(plain) > self.input_limit.to_bits() {
                return true;
            }
            let enough = (f32::from_bits(greatest_lane::<S>(weighed)) / RATIO).to_bits();
            // So few windows have pixels in common. One of those may dwarf the rest and yet have no weight.
            if lines <= TAPS && cols <= TAPS {
                for line in 0..self.tile + 2 {
                    if (1..enough).contains(&self.weighed_peak::<S, E>(line..line + 1, 0..self.tile + 2)) {
                        return true;
                    }
                }
            }
            for top in (0..lines).step_by(TAPS) {
                for left in (0..cols).step_by(TAPS) {
                    // One pixel is in the windows of all these outputs, and nearly always settles them.
                    let bottom = lines.min(top + TAPS);
                    let right = cols.min(left + TAPS);
                    if self.weighed_peak::<S, E>(bottom - 1..bottom, right - 1..right) >= enough {
                        continue;
                    }
                    for line in top..bottom {
                        for col in left..right {
                            if self.weighed_peak::<S, E>(line..line + TAPS, col..col + TAPS) < enough {
                                return true;
                            }
                        }
                    }
                }
            }
        }
        false
    }

    #[inline(always)]
    unsafe fn weighed_peak<S: Simd, E: Element>(&self, lines: Range<usize>, cols: Range<usize>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        unsafe { greatest_lane::<S>(self.peaks::<S, E>(lines, cols)[1]) }
    }

    /// For each lane, the largest size in a part of the square: as it is, and times its channel's share.
    #[inline(always)]
    unsafe fn peaks<S: Simd, E: Element>(&self, lines: Range<usize>, cols: Range<usize>) -> [S::Vector; 2] {
        let side = self.tile + 2;
        let channels = self.shares.len();
        // SAFETY: a last vector that would stick out is moved back, so all channels exist.
        unsafe {
            let unsigned = S::splat(f32::from_bits(u32::MAX >> 1));
            let mut plain = S::splat(0.0);
            let mut weighed = S::splat(0.0);
            for vector in 0..channels.div_ceil(S::LANES) {
                let channel = (vector * S::LANES).min(channels - S::LANES);
                let mut peak = S::splat(0.0);
                for line in lines.clone() {
                    for pixel in self.pixels.get_unchecked(line * side + cols.start..line * side + cols.end) {
                        peak =
                            S::max_int(peak, S::and(E::load::<S>(pixel.cast::<E>().add(channel)), unsigned));
                    }
                }
                plain = S::max_int(plain, peak);
                weighed = S::max_int(weighed, S::mul(peak, S::load(self.shares.as_ptr().add(channel))));
            }
            [plain, weighed]
        }
    }
}

/// The greatest of the lanes' bits.
#[inline(always)]
unsafe fn greatest_lane<S: Simd>(vector: S::Vector) -> u32 {
    let mut lanes = [0u32; MAX_LANES];
    // SAFETY: no vector has more lanes.
    unsafe { S::store(lanes.as_mut_ptr().cast(), vector) };
    let mut greatest = 0;
    for &lane in &lanes[..S::LANES] {
        greatest = greatest.max(lane);
    }
    greatest
}
