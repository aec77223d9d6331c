//! Vectors as plain arrays, for any processor. The compiler vectorises them as far as it can.

use std::array::from_fn;

use bytemuck::cast;
use half::{bf16, f16};

use super::{MAX_LANES, Routine, Simd, methods};

pub(super) struct Portable<const N: usize, const REGISTERS: usize>;

impl<const N: usize, const REGISTERS: usize> Simd for Portable<N, REGISTERS> {
    const LANES: usize = N;
    const REGISTERS: usize = REGISTERS;
    const MAY_DOT_QUADS: bool = N == MAX_LANES;
    type Vector = [f32; N];

    #[inline(never)]
    unsafe fn enter<R: Routine>(routine: &R) {
        routine.run::<Self>();
    }

    methods! {
        fn splat(value: f32) -> [f32; N] = [value; N];
        fn load(from: *const f32) -> [f32; N] = from.cast::<[f32; N]>().read_unaligned();
        fn load_f16(from: *const f16) -> [f32; N] = from.cast::<[f16; N]>().read_unaligned().map(f16::to_f32);
        fn load_bf16(from: *const bf16) -> [f32; N] = from.cast::<[bf16; N]>().read_unaligned().map(bf16::to_f32);
        fn load_i8(from: *const i8) -> [f32; N] = from.cast::<[i8; N]>().read().map(f32::from);
        fn store(to: *mut f32, value: [f32; N]) = to.cast::<[f32; N]>().write_unaligned(value);
        fn add(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| a[i] + b[i]);
        fn sub(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| a[i] - b[i]);
        fn mul(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| a[i] * b[i]);
        fn max(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] });
        fn low_bits_as_exponent(a: [f32; N]) -> [f32; N] = a.map(|lane| f32::from_bits(lane.to_bits() << 23));
        fn sum(a: [f32; N]) -> f32 = a.iter().sum();
        fn mul_add(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] = from_fn(|i| a[i] * b[i] + c[i]);
        fn splat_f64(value: f64) -> [f32; N] = from_fn(|i| cast::<_, [f32; 2]>(value)[i % 2]);
        fn mul_add_f64(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] = from_fn(|i| {
            let [a, b, c] = [a, b, c].map(|lanes| cast::<_, f64>([lanes[i & !1], lanes[i | 1]]));
            cast::<_, [f32; 2]>(a * b + c)[i % 2]
        });
        fn dot_bf16(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] = from_fn(|i| {
            let [a, b] = [a[i], b[i]].map(|lane| cast::<_, [u16; 2]>(lane).map(|bits| bf16::from_bits(bits).to_f32()));
            c[i] + a[1] * b[1] + a[0] * b[0]
        });
        fn and(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| cast(a[i].to_bits() & b[i].to_bits()));
        fn max_int(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| cast(a[i].to_bits().max(b[i].to_bits())));
        fn shift_right(a: [f32; N], bits: u32) -> [f32; N] = a.map(|lane| cast(lane.to_bits() >> bits));
        fn shift_right_signed(a: [f32; N], bits: u32) -> [f32; N] = a.map(|lane| cast(lane.to_bits() as i32 >> bits));
        fn add_i32(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| cast(a[i].to_bits().wrapping_add(b[i].to_bits())));
        fn sub_i32(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| cast(a[i].to_bits().wrapping_sub(b[i].to_bits())));
        fn mul_i32(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| cast(a[i].to_bits().wrapping_mul(b[i].to_bits())));
        fn shift_left(a: [f32; N], bits: u32) -> [f32; N] = a.map(|lane| cast(lane.to_bits() << bits));
        fn add_i16(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| on_halves(a[i], b[i], i16::wrapping_add));
        fn sub_i16(a: [f32; N], b: [f32; N]) -> [f32; N] = from_fn(|i| on_halves(a[i], b[i], i16::wrapping_sub));
        fn int_to_float(a: [f32; N]) -> [f32; N] = a.map(|lane| lane.to_bits() as i32 as f32);
        fn load_pairs(from: *const [i8; 2]) -> [f32; N] = from_fn(|i| cast((*from.add(i)).map(i16::from)));
        fn dot_pairs(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] =
            from_fn(|i| dot::<i16, i16, 2>(cast(a[i]), cast(b[i]), c[i]));
        fn dot_quads(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] =
            from_fn(|i| dot::<QuadByte, i8, 4>(cast(a[i]), cast(b[i]), c[i]));
        fn short_dot(a: [f32; N], b: [f32; N]) -> [f32; N] = Self::add_short_dot(a, b, [0.0; N]);
        fn add_short_dot(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] =
            from_fn(|i| cast(add_short_dot(cast(a[i]), cast(b[i]), cast(c[i]))));
        fn add_shorts(a: [f32; N]) -> [f32; N] = a.map(|lane| dot::<i16, i16, 2>(cast(lane), [1; 2], 0.0));
    }
}

#[cfg(target_arch = "aarch64")]
type QuadByte = i8;
#[cfg(not(target_arch = "aarch64"))]
type QuadByte = u8;

#[inline(always)]
fn dot<A: Into<i32>, B: Into<i32>, const N: usize>(a: [A; N], b: [B; N], sum: f32) -> f32 {
    cast(a.into_iter().zip(b).fold(cast(sum), |sum: i32, (a, b)| sum.wrapping_add(a.into() * b.into())))
}

#[inline(always)]
fn add_short_dot(a: [i8; 4], b: [i8; 4], sums: [i16; 2]) -> [i16; 2] {
    let product = |byte: usize| i16::from(a[byte]) * i16::from(b[byte]);
    [sums[0].wrapping_add(product(0) + product(1)), sums[1].wrapping_add(product(2) + product(3))]
}

#[inline(always)]
fn on_halves(a: f32, b: f32, op: impl Fn(i16, i16) -> i16) -> f32 {
    let [a, b]: [[i16; 2]; 2] = cast([a, b]);
    cast([op(a[0], b[0]), op(a[1], b[1])])
}
