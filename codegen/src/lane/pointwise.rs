//! The pointwise operations of the IR, on every dtype, as lane programs.
//!
//! Invariant: nothing here traps, and only math functions round otherwise than the interpreter.

use tensmith_ir::{BinaryOp, CompareOp, DType, ReduceOp, UnaryOp};

use super::cast::{cast, wrap};
use super::{Bin, Cmp, Id, Op, Shift, Ty, Un, Val, double, library, math};

pub(crate) fn unary(op: UnaryOp, x: Val, dtype: DType) -> Val {
    if dtype.is_half() {
        return cast(unary(op, cast(x, dtype, DType::F32), DType::F32), DType::F32, dtype);
    }
    match op {
        UnaryOp::Neg => wrap(-x, dtype),
        UnaryOp::Abs | UnaryOp::Relu if dtype.is_unsigned() => x,
        UnaryOp::Abs if dtype.is_float() => x.abs(),
        UnaryOp::Abs => wrap(x.at_least(-x), dtype),
        UnaryOp::Not if dtype.is_unsigned() => wrap(!x, dtype),
        UnaryOp::Not => !x,
        UnaryOp::Relu => x.at_least(x.program.constant(x.ty(), 0)),
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Trunc | UnaryOp::Round if is_whole(x) => x,
        UnaryOp::Floor => x.un(Un::Floor),
        UnaryOp::Ceil => x.un(Un::Ceil),
        UnaryOp::Trunc => x.un(Un::Trunc),
        UnaryOp::Round => x.un(Un::Nearest),
        UnaryOp::Sqrt => x.un(Un::Sqrt),
        UnaryOp::Rsqrt => x.of(1.0) / x.un(Un::Sqrt),
        _ if dtype == DType::F32 => math::unary(op, x).unwrap_or_else(|| library::call(op.name(), &[x])),
        _ => double::unary(op, x).unwrap_or_else(|| library::call(op.name(), &[x])),
    }
}

pub(crate) fn binary<'p>(op: BinaryOp, a: Val<'p>, b: Val<'p>, dtype: DType) -> Val<'p> {
    if dtype.is_half() {
        let [a, b] = [a, b].map(|x| cast(x, dtype, DType::F32));
        return cast(binary(op, a, b, DType::F32), DType::F32, dtype);
    }
    match op {
        BinaryOp::Add => wrap(a + b, dtype),
        BinaryOp::Sub => wrap(a - b, dtype),
        BinaryOp::Mul => wrap(a * b, dtype),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl | BinaryOp::Shr => shift(op, a, b, dtype),
        BinaryOp::Max | BinaryOp::Min if dtype.is_float() => float_extreme(op, a, b),
        BinaryOp::Max => a.bin(combiner(ReduceOp::Max, dtype), b),
        BinaryOp::Min => a.bin(combiner(ReduceOp::Min, dtype), b),
        BinaryOp::Div | BinaryOp::Rem if !dtype.is_float() => divide(op, a, b, dtype),
        BinaryOp::Div => exact_reciprocal(b).map_or_else(|| a / b, |reciprocal| a * reciprocal),
        BinaryOp::Pow if b.as_float() == Some(2.0) => a * a,
        BinaryOp::Pow if dtype == DType::F32 => math::pow(a, b),
        BinaryOp::Rem => math::remainder(a, b),
        BinaryOp::Pow | BinaryOp::Atan2 => library::call(op.name(), &[a, b]),
    }
}

pub(crate) fn compare<'p>(op: CompareOp, a: Val<'p>, b: Val<'p>, dtype: DType) -> Val<'p> {
    let [a, b] = [a, b].map(|x| match dtype {
        DType::F16 | DType::BF16 => cast(x, dtype, DType::F32),
        // Flipping the top bit turns the unsigned order into the signed one.
        DType::U32 | DType::U64 | DType::Bool if matches!(op, CompareOp::Lt | CompareOp::Le) => {
            x ^ x.sign_bit()
        }
        _ => x,
    });
    match op {
        CompareOp::Eq => a.eq(b),
        CompareOp::Ne => !a.eq(b),
        CompareOp::Lt => a.lt(b),
        CompareOp::Le if dtype.is_float() => a.cmp(Cmp::Le, b),
        CompareOp::Le => !b.lt(a),
    }
}

/// The operation that a reduction repeats. Its total has to be [`super::cast`] from the register's dtype.
pub(crate) fn combiner(op: ReduceOp, dtype: DType) -> Bin {
    match op {
        ReduceOp::Sum => Bin::Add,
        ReduceOp::Prod => Bin::Mul,
        ReduceOp::Max if dtype.is_float() => Bin::Greatest,
        ReduceOp::Min if dtype.is_float() => Bin::Least,
        ReduceOp::Max if dtype.is_signed() => Bin::Max,
        ReduceOp::Min if dtype.is_signed() => Bin::Min,
        ReduceOp::Max => Bin::MaxUnsigned,
        ReduceOp::Min => Bin::MinUnsigned,
    }
}

/// Whether a float has no fraction, as after a rounding to which a zero point is added.
fn is_whole(x: Val) -> bool {
    let nodes = x.program.nodes();
    let is_rounded = |&id: &Id| {
        matches!(nodes[id].op, Op::Un(Un::Floor | Un::Ceil | Un::Trunc | Un::Nearest | Un::FromSigned))
            || Val { id, ..x }.as_float().is_some_and(|constant| constant.fract() == 0.0)
    };
    is_rounded(&x.id) || nodes[x.id].op == Op::Bin(Bin::Add) && nodes[x.id].args.iter().all(is_rounded)
}

/// The reciprocal of a constant power of two that is far from the ends of the range.
fn exact_reciprocal(divisor: Val) -> Option<f64> {
    let is_power = |value: &f64| value.to_bits() << 12 == 0 && (1e-30..1e30).contains(&value.abs());
    divisor.as_float().filter(is_power).map(f64::recip)
}

/// IEEE 754-2019 `maximum` or `minimum`.
fn float_extreme<'p>(op: BinaryOp, a: Val<'p>, b: Val<'p>) -> Val<'p> {
    let (a, b) = if a.as_const().is_some() { (b, a) } else { (a, b) };
    match (op, b.as_float().filter(|bound| !bound.is_nan() && bound.to_bits() != (-0f64).to_bits())) {
        (BinaryOp::Max, Some(0.0)) => a.at_least(b) + 0.0,
        (BinaryOp::Max, Some(_)) => a.at_least(b),
        (_, Some(_)) => a.at_most(b),
        // The two orders differ only for zeros of both signs, and for NaN, whose bits survive an `or`.
        (BinaryOp::Min, None) => (a.at_most(b).bits() | b.at_most(a).bits()).float(),
        _ => a.cmp(Cmp::Unordered, b).select(f64::NAN, (a.at_least(b).bits() & b.at_least(a).bits()).float()),
    }
}

fn divide<'p>(op: BinaryOp, a: Val<'p>, b: Val<'p>, dtype: DType) -> Val<'p> {
    let machine = match (op, dtype.is_signed()) {
        (BinaryOp::Div, true) => Bin::Div,
        (BinaryOp::Div, false) => Bin::DivUnsigned,
        (_, true) => Bin::Rem,
        (_, false) => Bin::RemUnsigned,
    };
    if b.as_const().is_some_and(|divisor| divisor > 0) {
        return a.bin(machine, b);
    }
    // Dividing by 1 in place of 0 or -1 gives the right remainder.
    let traps = if dtype.is_signed() { b.eq(0) | b.eq(-1) } else { b.eq(0) };
    let result = a.bin(machine, traps.select(1, b));
    if op == BinaryOp::Div { wrap(traps.select(a * b, result), dtype) } else { result }
}

fn shift<'p>(op: BinaryOp, a: Val<'p>, count: Val<'p>, dtype: DType) -> Val<'p> {
    let last = 8 * dtype.size_bytes() as i64 - 1;
    let shift = match op {
        BinaryOp::Shl => Shift::Left,
        _ if dtype.is_signed() => Shift::RightSigned,
        _ => Shift::RightUnsigned,
    };
    let shifted = match count.as_const() {
        Some(known) if (0..=last).contains(&known) => a.shift(shift, known as u8),
        _ => {
            let limited = count.bin(Bin::MinUnsigned, last);
            let shifted = a.bin(Bin::Shift(shift), limited);
            if shift == Shift::RightSigned { shifted } else { limited.eq(count).select(shifted, a.of(0)) }
        }
    };
    if shift == Shift::Left && a.ty() == Ty::I32 { wrap(shifted, dtype) } else { shifted }
}
