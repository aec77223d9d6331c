//! The exponential and the logarithm on `f64`, and the functions that are made of them.
//!
//! Invariant: as in [`super::math`]. The polynomials are Taylor series, cut where a term is under 2⁻⁵⁷.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use tensmith_ir::UnaryOp;

use super::Val;
use super::math::polynomial;

/// Adding this rounds a small number to an integer, which then sits in the low bits of the sum.
const ROUNDER: f64 = (3u64 << 51) as f64;
const FRACTION_BITS: u8 = 52;
const EXPONENT_BIAS: i64 = 1023;
/// `ln 2` to 41 bits, so that its product with an exponent is exact, and the rest of it.
const LN_2_HIGH: f64 = f64::from_bits(LN_2.to_bits() & !0xfff);
const LN_2_LOW: f64 = LN_2 - LN_2_HIGH + 2.319_046_813_846_299_6e-17;
const EXP_DEGREE: i32 = 13;
const ATANH_TERMS: i32 = 10;
/// `exp` is 0 below the first of these, and infinite above the second.
const EXP_RANGE: [f64; 2] = [-746.0, 710.0];
/// Beyond this, `exp(-x)` is lost beside 1.
const NEGLIGIBLE: f64 = 40.0;

/// The function, if it has an expansion.
pub(super) fn unary(op: UnaryOp, x: Val) -> Option<Val> {
    Some(match op {
        UnaryOp::Exp => exp(x),
        UnaryOp::Expm1 => expm1(x),
        UnaryOp::Log => log(x, None),
        UnaryOp::Log1p => log1p(x),
        UnaryOp::Tanh => tanh(x),
        UnaryOp::Sigmoid => sigmoid(x),
        UnaryOp::Silu => x * sigmoid(x),
        UnaryOp::GeluTanh => x * sigmoid((x + x * 0.044715 * x * x) * (2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)),
        _ => return None,
    })
}

/// For `x = n · ln 2 + r`, gives `n` and `expm1(r)`.
fn reduce_by_ln_2(x: Val) -> [Val; 2] {
    let n = x.mul_add(LOG2_E, ROUNDER) - ROUNDER;
    let r = x.sub_product(n, LN_2_HIGH).sub_product(n, LN_2_LOW);
    let factorial = |power: i32| (1..=power).map(f64::from).product::<f64>();
    let series: Vec<f64> = (2..=EXP_DEGREE).map(|power| factorial(power).recip()).collect();
    [n, (r * r).mul_add(polynomial(r, &series), r)]
}

/// 2 to the power of the integer `n`, which must give a normal number.
fn power_of_two(n: Val) -> Val {
    ((n + (ROUNDER + EXPONENT_BIAS as f64)).bits() << FRACTION_BITS).float()
}

fn exp(x: Val) -> Val {
    let [n, less_one] = reduce_by_ln_2(x.at_least(EXP_RANGE[0]).at_most(EXP_RANGE[1]));
    // Two factors reach both infinity and the subnormal numbers.
    let half = n.mul_add(0.5, ROUNDER) - ROUNDER;
    (less_one + 1.0) * power_of_two(half) * power_of_two(n - half)
}

/// `expm1(x)`, for an `x` between `-NEGLIGIBLE` and the end of [`EXP_RANGE`] that is not subnormal.
fn moderate_expm1(x: Val) -> Val {
    let [n, less_one] = reduce_by_ln_2(x);
    // The half lets `n` reach 1024.
    let half_power = power_of_two(n - 1.0);
    let half = half_power.mul_add(less_one, half_power - 0.5);
    half + half
}

/// `x` where it is so small that a function through 0 with slope 1 rounds to it, and `otherwise` elsewhere.
fn unless_tiny<'p>(x: Val<'p>, otherwise: Val<'p>) -> Val<'p> {
    x.abs().lt(f64::EPSILON / 4.0).select(x, otherwise)
}

fn expm1(x: Val) -> Val {
    unless_tiny(x, moderate_expm1(x.at_least(-NEGLIGIBLE).at_most(EXP_RANGE[1])))
}

fn tanh(x: Val) -> Val {
    let less_one = moderate_expm1((x.abs() * 2.0).at_most(NEGLIGIBLE));
    unless_tiny(x, (less_one / (less_one + 2.0)).flip_sign(x.bits() & x.sign_bit()))
}

fn sigmoid(x: Val) -> Val {
    x.of(1.0) / (exp(-x) + 1.0)
}

/// `e` and `m` with `x = 2ᵉ · m` and `√½ ≤ m < √2`, for a positive finite `x`.
fn split_exponent(x: Val) -> [Val; 2] {
    let is_subnormal = x.lt(f64::MIN_POSITIVE);
    let raised_by = is_subnormal.select(f64::from(FRACTION_BITS), x.of(0.0));
    let bits = is_subnormal.select(x * f64::EPSILON.recip(), x).bits();
    let one = x.of(1.0).bits();
    let biased = (bits + (one - x.of(FRAC_1_SQRT_2).bits())) >> FRACTION_BITS;
    let e = (biased | x.of(ROUNDER).bits()).float() - (ROUNDER + EXPONENT_BIAS as f64);
    [e - raised_by, (bits + one - (biased << FRACTION_BITS)).float()]
}

/// `log(x) + correction`. With `s = f / (2 + f)`, `log(1 + f)` is `2 · atanh(s)`, and `2s` is `f - f · s`.
fn log<'p>(x: Val<'p>, correction: Option<Val<'p>>) -> Val<'p> {
    let [e, m] = split_exponent(x);
    let f = m - 1.0;
    let s = f / (f + 2.0);
    let square = s * s;
    let series: Vec<f64> = (1..=ATANH_TERMS).map(|term| 2.0 / f64::from(2 * term + 1)).collect();
    let small = correction.map_or(e * LN_2_LOW, |correction| e.mul_add(LN_2_LOW, correction));
    let beyond_f = s.mul_add(square.mul_add(polynomial(square, &series), -f), small);
    let edge = x.eq(0.0).select(f64::NEG_INFINITY, x.lt(0.0).select(f64::NAN, x));
    (x.gt(0.0) & x.lt(f64::INFINITY)).select(e.mul_add(LN_2_HIGH, f + beyond_f), edge)
}

fn log1p(x: Val) -> Val {
    let sum = x + 1.0;
    sum.eq(1.0).select(x, log(sum, Some((x - (sum - 1.0)) / sum)))
}
