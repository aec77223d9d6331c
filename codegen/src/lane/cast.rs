//! Moves values between dtypes, and between memory and registers.
//!
//! Invariant: every result is in the form in which a register holds its dtype.

use tensmith_ir::{DType, Scalar};

use super::{Bin, Program, Shift, Ty, Un, Val, half};

pub(crate) fn literal(program: &Program, value: Scalar) -> Val<'_> {
    let bits = match value.as_int() {
        Some(truth) if value.dtype() == DType::Bool => -truth as u64,
        Some(integer) => integer as u64,
        None => value.bits(),
    };
    program.constant(Ty::of(value.dtype()), bits)
}

/// The value of what a load gave.
pub(crate) fn from_memory(x: Val, dtype: DType) -> Val {
    if dtype == DType::Bool { x.gt(0) } else { x }
}

/// What a store should be given.
pub(crate) fn to_memory(x: Val, dtype: DType) -> Val {
    if dtype == DType::Bool { x & 1 } else { x }
}

/// The `dtype` that is in the low bits of an integer.
pub(super) fn wrap(x: Val, dtype: DType) -> Val {
    match 8 * dtype.size_bytes() as u8 {
        32.. => x,
        bits if dtype.is_signed() => (x << (32 - bits)).shift(Shift::RightSigned, 32 - bits),
        bits => x & ((1i64 << bits) - 1),
    }
}

pub(crate) fn bitcast(x: Val, from: DType, to: DType) -> Val {
    from_memory(wrap(to_memory(x, from).convert(Un::Bitcast, Ty::of(to)), to), to)
}

/// The `cast` op.
pub(crate) fn cast(x: Val, from: DType, to: DType) -> Val {
    let ty = Ty::of(to);
    match (from, to) {
        _ if from == to => x,
        (DType::F16, _) => cast(x.convert(Un::FromHalf, Ty::F32), DType::F32, to),
        (DType::BF16, _) => cast(half::from_bf16(x), DType::F32, to),
        (_, DType::F16) => cast(x, from, DType::F32).convert(Un::ToHalf, Ty::I32),
        (_, DType::BF16) => half::to_bf16(cast(x, from, DType::F32)),
        (_, DType::Bool) => !x.eq(x.program.constant(x.ty(), 0)),
        (DType::Bool, DType::F32) => (x & i64::from(1f32.to_bits())).float(),
        (DType::Bool, _) => cast(x & 1, DType::U8, to),
        _ if from.is_float() && to.is_float() => x.convert(Un::Resize, ty),
        _ if from.is_float() => float_to_integer(x, to),
        (DType::U32 | DType::U64, _) if to.is_float() => x.convert(Un::FromUnsigned, ty),
        _ if to.is_float() => x.convert(Un::FromSigned, ty),
        (DType::U32, DType::I64 | DType::U64) => x.convert(Un::ZeroExtend, ty),
        _ if from.fits_in(to) => x.convert(Un::Resize, ty),
        _ => wrap(x.convert(Un::Resize, ty), to),
    }
}

/// Toward zero, saturating, with NaN giving 0.
fn float_to_integer(x: Val, to: DType) -> Val {
    let x = match to.integer_range() {
        // In this order of operands, NaN gives the bound.
        Some((0, high)) if to.size_bytes() < 4 && x.ty() == Ty::F32 => {
            return x.bin(Bin::Max, 0.0).at_most(high as f64).convert(Un::ToInt, Ty::I32);
        }
        Some((low, high)) if to.size_bytes() < 4 => x.at_least(low as f64).at_most(high as f64),
        _ => x,
    };
    match (x.ty(), to) {
        (_, DType::U32 | DType::U64) => x.convert(Un::ToUnsignedSaturating, Ty::of(to)),
        (Ty::F64, _) | (_, DType::I64) => x.convert(Un::ToSignedSaturating, Ty::of(to)),
        (_, DType::I32) => {
            x.gt(2_147_483_520.0).select(i64::from(i32::MAX), x.convert(Un::ToInt, Ty::I32)) & x.eq(x)
        }
        _ => x.convert(Un::ToInt, Ty::I32) & x.eq(x),
    }
}
