//! The three transforms of Winograd's method, with a channel in each lane.
//!
//! They evaluate polynomials at `0, ±1, ∞` for tiles of side 2, and at `0, ±NEAR, ±FAR, ∞` for tiles
//! of side 4. Each two-dimensional transform is the one-dimensional one, applied along both axes.
#![allow(clippy::needless_range_loop, reason = "the indices also form addresses")]

use tensmith_ir::DType;

use crate::library::simd::{Element, Routine, Simd, with_element};

const MAX_SIDE: usize = 6;
pub(super) const MAX_POINTS: usize = MAX_SIDE * MAX_SIDE;

// Their product is near 1, which keeps the factors alike in size and so loses the fewest digits.
const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;

/// The factors on a filter's three taps that give its value at one point.
pub(super) fn filter_factors(tile: usize, point: usize) -> [f64; 3] {
    let finite: &[f32] = if tile == 2 { &[0.0, 1.0, -1.0] } else { &[0.0, NEAR, -NEAR, FAR, -FAR] };
    let Some(&at) = finite.get(point) else { return [0.0, 0.0, 1.0] };
    let lagrange: f64 =
        finite.iter().filter(|&&other| other != at).map(|&other| f64::from(at - other)).product();
    [1.0, at, at * at].map(|power| f64::from(power) / lagrange)
}

/// Writes the sum of some arrays, each times its factor. They have `len` elements, in whole vectors.
pub(super) struct WeightedSum<'a> {
    pub terms: &'a [(f32, *const f32)],
    pub len: usize,
    pub to: *mut f32,
}

impl Routine for WeightedSum<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        for at in (0..self.len).step_by(S::LANES) {
            // SAFETY: the vector at `at` is within each array.
            unsafe {
                let mut sum = S::splat(0.0);
                for &(factor, from) in self.terms {
                    sum = S::mul_add(S::splat(factor), S::load(from.add(at)), sum);
                }
                S::store(self.to.add(at), sum);
            }
        }
    }
}

type Line<S> = [<S as Simd>::Vector; MAX_SIDE];

/// Takes `TILE + 2` inputs to as many points.
#[inline(always)]
unsafe fn forward<S: Simd, const TILE: usize>(d: Line<S>) -> Line<S> {
    // SAFETY: only registers are used.
    unsafe {
        if TILE == 2 {
            return [
                S::sub(d[2], d[0]),
                S::add(d[2], d[1]),
                S::sub(d[2], d[1]),
                S::sub(d[3], d[1]),
                d[4],
                d[5],
            ];
        }
        let (product, sum) = (S::splat(NEAR * NEAR * FAR * FAR), S::splat(-NEAR * NEAR - FAR * FAR));
        let (near, far) = (S::splat(-NEAR * NEAR), S::splat(-FAR * FAR));
        let (near_even, near_odd) = (S::mul_add(far, d[2], d[4]), S::mul_add(far, d[1], d[3]));
        let (far_even, far_odd) = (S::mul_add(near, d[2], d[4]), S::mul_add(near, d[1], d[3]));
        [
            S::mul_add(product, d[0], S::mul_add(sum, d[2], d[4])),
            S::mul_add(S::splat(NEAR), near_odd, near_even),
            S::mul_add(S::splat(-NEAR), near_odd, near_even),
            S::mul_add(S::splat(FAR), far_odd, far_even),
            S::mul_add(S::splat(-FAR), far_odd, far_even),
            S::mul_add(product, d[1], S::mul_add(sum, d[3], d[5])),
        ]
    }
}

/// Takes `TILE + 2` points to `TILE` outputs.
#[inline(always)]
unsafe fn backward<S: Simd, const TILE: usize>(m: Line<S>) -> Line<S> {
    // SAFETY: only registers are used.
    unsafe {
        let (even, odd) = (S::add(m[1], m[2]), S::sub(m[1], m[2]));
        if TILE == 2 {
            return [S::add(m[0], even), S::add(odd, m[3]), m[2], m[3], m[4], m[5]];
        }
        let (far_even, far_odd) = (S::add(m[3], m[4]), S::sub(m[3], m[4]));
        [
            S::add(S::add(m[0], even), far_even),
            S::mul_add(S::splat(NEAR), odd, S::mul(S::splat(FAR), far_odd)),
            S::mul_add(S::splat(NEAR * NEAR), even, S::mul(S::splat(FAR * FAR), far_even)),
            S::mul_add(
                S::splat(NEAR * NEAR * NEAR),
                odd,
                S::mul_add(S::splat(FAR * FAR * FAR), far_odd, m[5]),
            ),
            m[4],
            m[5],
        ]
    }
}

/// Transforms the inputs of one tile. There is at least one vector of channels.
pub(super) struct ToPoints<'a> {
    pub tile: usize,
    /// The square of input pixels, in row-major order.
    pub pixels: &'a [*const u8; MAX_POINTS],
    pub dtype: DType,
    pub channels: usize,
    pub to: *mut f32,
    pub point_step: usize,
}

impl Routine for ToPoints<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `dtype` says what the pixels hold.
        unsafe {
            with_element!(self.dtype, E => match self.tile {
                2 => self.transform::<S, E, 2>(),
                _ => self.transform::<S, E, 4>(),
            });
        }
    }
}

impl ToPoints<'_> {
    #[inline(always)]
    unsafe fn transform<S: Simd, E: Element, const TILE: usize>(&self) {
        let (&ToPoints { pixels, channels, to, point_step, .. }, side) = (self, TILE + 2);
        // SAFETY: a last vector that would stick out is moved back, so all channels exist.
        unsafe {
            let mut columns = [[S::splat(0.0); MAX_SIDE]; MAX_SIDE];
            for vector in 0..channels.div_ceil(S::LANES) {
                let channel = (vector * S::LANES).min(channels - S::LANES);
                let mut line = [S::splat(0.0); MAX_SIDE];
                for col in 0..side {
                    for row in 0..side {
                        line[row] = E::load::<S>(pixels[row * side + col].cast::<E>().add(channel));
                    }
                    columns[col] = forward::<S, TILE>(line);
                }
                for row in 0..side {
                    for col in 0..side {
                        line[col] = columns[col][row];
                    }
                    let points = forward::<S, TILE>(line);
                    for col in 0..side {
                        S::store(to.add((row * side + col) * point_step + channel), points[col]);
                    }
                }
            }
        }
    }
}

/// Transforms the sums of `count` tiles that lie side by side, into lines of pixels.
pub(super) struct FromPoints {
    pub tile: usize,
    pub count: usize,
    pub from: *const f32,
    pub point_step: usize,
    pub cols: usize,
    /// From one tile to the next in `from`, and one pixel to the next in `to`: whole vectors.
    pub stride: usize,
    pub to: *mut f32,
    pub line_step: usize,
}

impl Routine for FromPoints {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.tile {
                2 => self.transform::<S, 2>(),
                _ => self.transform::<S, 4>(),
            }
        }
    }
}

impl FromPoints {
    #[inline(always)]
    unsafe fn transform<S: Simd, const TILE: usize>(&self) {
        let (&FromPoints { count, from, point_step, cols, stride, to, line_step, .. }, side) =
            (self, TILE + 2);
        // SAFETY: both buffers have whole vectors, up to `stride`.
        unsafe {
            let mut columns = [[S::splat(0.0); MAX_SIDE]; MAX_SIDE];
            for tile in 0..count {
                for vector in 0..cols.div_ceil(S::LANES) {
                    let from = from.add(tile * stride + vector * S::LANES);
                    let to = to.add(tile * TILE * stride + vector * S::LANES);
                    let mut line = [S::splat(0.0); MAX_SIDE];
                    for col in 0..side {
                        for row in 0..side {
                            line[row] = S::load(from.add((row * side + col) * point_step));
                        }
                        columns[col] = backward::<S, TILE>(line);
                    }
                    for row in 0..TILE {
                        for col in 0..side {
                            line[col] = columns[col][row];
                        }
                        let outputs = backward::<S, TILE>(line);
                        for col in 0..TILE {
                            S::store(to.add(row * line_step + col * stride), outputs[col]);
                        }
                    }
                }
            }
        }
    }
}
