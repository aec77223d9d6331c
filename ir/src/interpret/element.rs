//! The meaning of each operation on single elements. Operands are in the operation's domain.

use std::cmp::Ordering;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::{BinaryOp, CompareOp, DType, Scalar, UnaryOp};

/// `op(x)`, rounded once to the dtype of `x`.
pub fn unary(op: UnaryOp, x: Scalar) -> Scalar {
    let Some(integer) = x.as_int() else { return Scalar::from_f64(x.dtype(), real_unary(op, x.to_f64())) };
    let result = match op {
        UnaryOp::Neg => -integer,
        UnaryOp::Abs => integer.abs(),
        UnaryOp::Relu => integer.max(0),
        UnaryOp::Not if x.dtype() == DType::Bool => 1 - integer,
        UnaryOp::Not => !integer,
        _ => unreachable!("`{}` takes floats", op.name()),
    };
    Scalar::from_int(x.dtype(), result)
}

/// `op(a, b)`, rounded once to the dtype of both. An integer divisor of 0 gives 0, as it does in a kernel;
/// it is [`evaluate`](super::evaluate) that refuses it.
pub fn binary(op: BinaryOp, a: Scalar, b: Scalar) -> Scalar {
    let dtype = a.dtype();
    let (Some(left), Some(right)) = (a.as_int(), b.as_int()) else {
        return Scalar::from_f64(dtype, real_binary(op, a.to_f64(), b.to_f64()));
    };
    let shift = b.bits().min(64);
    let result = match op {
        BinaryOp::Add => left + right,
        BinaryOp::Sub => left - right,
        BinaryOp::Mul => left.wrapping_mul(right),
        BinaryOp::Div => left.checked_div(right).unwrap_or(0),
        BinaryOp::Rem => left.checked_rem(right).unwrap_or(0),
        BinaryOp::Max => left.max(right),
        BinaryOp::Min => left.min(right),
        BinaryOp::And => left & right,
        BinaryOp::Or => left | right,
        BinaryOp::Xor => left ^ right,
        BinaryOp::Shl => left << shift,
        BinaryOp::Shr => left >> shift,
        BinaryOp::Pow | BinaryOp::Atan2 => unreachable!("`{}` takes floats", op.name()),
    };
    Scalar::from_int(dtype, result)
}

/// `op(a, b)` as a `bool` element.
pub fn compare(op: CompareOp, a: Scalar, b: Scalar) -> Scalar {
    let order = order(a, b);
    let holds = match op {
        CompareOp::Eq => order == Some(Ordering::Equal),
        CompareOp::Ne => order != Some(Ordering::Equal),
        CompareOp::Lt => order == Some(Ordering::Less),
        CompareOp::Le => order.is_some_and(Ordering::is_le),
    };
    Scalar::from_bits(DType::Bool, holds.into())
}

/// `None` if either is NaN.
pub(super) fn order(a: Scalar, b: Scalar) -> Option<Ordering> {
    match (a.as_int(), b.as_int()) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ => a.to_f64().partial_cmp(&b.to_f64()),
    }
}

fn real_unary(op: UnaryOp, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + libm::exp(-x));
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Trunc => x.trunc(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Rsqrt => 1.0 / x.sqrt(),
        UnaryOp::Exp => libm::exp(x),
        UnaryOp::Expm1 => libm::expm1(x),
        UnaryOp::Log => libm::log(x),
        UnaryOp::Log1p => libm::log1p(x),
        UnaryOp::Sin => libm::sin(x),
        UnaryOp::Cos => libm::cos(x),
        UnaryOp::Tan => libm::tan(x),
        UnaryOp::Asin => libm::asin(x),
        UnaryOp::Acos => libm::acos(x),
        UnaryOp::Atan => libm::atan(x),
        UnaryOp::Sinh => libm::sinh(x),
        UnaryOp::Cosh => libm::cosh(x),
        UnaryOp::Tanh => libm::tanh(x),
        UnaryOp::Asinh => libm::asinh(x),
        UnaryOp::Acosh if x < 1.0 => f64::NAN,
        UnaryOp::Acosh => libm::acosh(x),
        UnaryOp::Atanh => libm::atanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Relu if x < 0.0 => 0.0,
        UnaryOp::Relu => x,
        UnaryOp::Sigmoid => sigmoid(x),
        UnaryOp::Silu => x * sigmoid(x),
        // `1 + erf(y)` is `erfc(-y)` and `1 + tanh(y)` is `2 · sigmoid(2y)`, without the cancellation.
        UnaryOp::Gelu => x * (libm::erfc(-x * FRAC_1_SQRT_2) / 2.0),
        UnaryOp::GeluTanh => x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)),
        UnaryOp::Not => unreachable!("`not` takes no floats"),
    }
}

/// `op(a, b)` before rounding.
pub(super) fn real_binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => libm::fmod(a, b),
        BinaryOp::Pow => libm::pow(a, b),
        BinaryOp::Atan2 => libm::atan2(a, b),
        BinaryOp::Max | BinaryOp::Min if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        BinaryOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        _ => unreachable!("`{}` takes no floats", op.name()),
    }
}
