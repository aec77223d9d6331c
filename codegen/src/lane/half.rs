//! Conversions between `f32` and the bits of half floats, in integer arithmetic.
//!
//! Invariant: they round to nearest even, keep NaN a NaN, and do no arithmetic on an `f32` denormal
//! that a half float can hold.

use super::{Ty, Un, Val};

/// The difference between the exponent biases of `f32` and `f16`, in place.
const REBIAS: i64 = (127 - 15) << 23;

pub(crate) fn from_f16(bits: Val) -> Val {
    let magnitude = bits & 0x7fff;
    let subnormal = (magnitude.convert(Un::FromSigned, Ty::F32) * (1.0 / 16_777_216.0)).bits();
    // A second helping takes the largest exponent to the largest.
    let normal = (magnitude << 13) + REBIAS + (magnitude.gt(0x7bff) & REBIAS);
    (magnitude.lt(0x400).select(subnormal, normal) | (bits ^ magnitude) << 16).float()
}

pub(crate) fn to_f16(x: Val) -> Val {
    let magnitude = x.abs().bits();
    // In a sum with 0.5, the last place is worth the least `f16`.
    let subnormal = (x.abs() + 0.5).bits() - x.of(0.5).bits();
    let normal = (round_off(magnitude - REBIAS, 13)).at_most(0x7c00);
    let number = magnitude.lt(REBIAS + (1 << 23)).select(subnormal, normal);
    x.is_nan().select(magnitude >> 13 & 0x3ff | 0x7e00, number) | (x.bits() ^ magnitude) >> 16
}

pub(super) fn from_bf16(bits: Val) -> Val {
    (bits << 16).float()
}

pub(super) fn to_bf16(x: Val) -> Val {
    x.is_nan().select(x.bits() >> 16 | 0x40, round_off(x.bits(), 16))
}

/// Drops the low `count` bits, rounding to nearest even.
fn round_off(bits: Val, count: u8) -> Val {
    (bits + ((1i64 << (count - 1)) - 1) + (bits >> count & 1)) >> count
}
