//! The hyperbolic and the inverse functions on `f32`, in terms of `exp`, `log1p` and one arc tangent.
//!
//! Invariant: as in [`super::math`].

use std::f64::consts::{FRAC_PI_2, LN_2};

use tensmith_ir::UnaryOp;

use super::math::{LN_2_HIGH, LN_2_LOW, exp, log1p, polynomial};
use super::{Un, Val};

/// `atan(t) = t + t³ · P(t²)`, for `|t| ≤ 1`.
const ATAN: [f64; 8] =
    [-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598];
/// `sinh(x) = x + x³ · P(x²)`, for `|x| ≤ 1`: its Taylor series.
const SINH: [f64; 5] = [1.0 / 6.0, 1.0 / 120.0, 1.0 / 5040.0, 1.0 / 362_880.0, 1.0 / 39_916_800.0];
/// From here on `sqrt(x² ± 1)` rounds to `x`, and further on the square would overflow.
const LARGE: f64 = 1e6;

/// The function, if it has an expansion.
pub(super) fn unary(op: UnaryOp, x: Val) -> Option<Val> {
    let size = x.abs();
    let one = x.of(1.0);
    let of_size = match op {
        UnaryOp::Cosh => return Some(half_exps(size, 1.0)),
        UnaryOp::Acosh => return Some(acosh(x)),
        UnaryOp::Acos => return Some(angle((one - x).un(Un::Sqrt), (x + 1.0).un(Un::Sqrt)) * 2.0),
        UnaryOp::Asin => angle(size, ((one - size) * (size + 1.0)).un(Un::Sqrt)),
        UnaryOp::Atan => angle(size, one),
        UnaryOp::Sinh => size.lt(1.0).select(odd_series(size, &SINH), half_exps(size, -1.0)),
        UnaryOp::Asinh => {
            let square = size * size;
            log_of_sum(size, size + square / ((square + 1.0).un(Un::Sqrt) + 1.0))
        }
        UnaryOp::Atanh => log1p((size + size) / (one - size)) * 0.5,
        _ => return None,
    };
    Some(of_size.flip_sign(x.bits() & x.sign_bit()))
}

/// `x + x³ · P(x²)`.
fn odd_series<'p>(x: Val<'p>, coefficients: &[f64]) -> Val<'p> {
    let square = x * x;
    (square * polynomial(square, coefficients)).mul_add(x, x)
}

/// `atan(rise / run)`, where neither is negative.
fn angle<'p>(rise: Val<'p>, run: Val<'p>) -> Val<'p> {
    const QUARTER_TURN: f64 = FRAC_PI_2 as f32 as f64;
    let is_steep = run.lt(rise);
    let near = odd_series(is_steep.select(run, rise) / is_steep.select(rise, run), &ATAN);
    is_steep.select(rise.of(QUARTER_TURN) - (near - (FRAC_PI_2 - QUARTER_TURN)), near)
}

/// `(exp(size) + sign · exp(-size)) / 2`. The half is taken first, since `exp` overflows sooner.
fn half_exps(size: Val, sign: f64) -> Val {
    let half = exp(size - LN_2_HIGH, Some(size.of(-LN_2_LOW)));
    half + size.of(sign / 4.0) / half
}

fn acosh(x: Val) -> Val {
    let past_one = x - 1.0;
    x.lt(1.0).select(f64::NAN, log_of_sum(x, past_one + (past_one * (x + 1.0)).un(Un::Sqrt)))
}

/// `log(x + sqrt(x² ± 1))`, given that sum less 1.
fn log_of_sum<'p>(x: Val<'p>, less_one: Val<'p>) -> Val<'p> {
    let is_large = x.gt(LARGE);
    log1p(is_large.select(x - 1.0, less_one)) + is_large.select(LN_2, x.of(0.0))
}
