//! The math functions on `f32`, as straight-line lane programs.
//!
//! Invariant: each keeps the bound that `docs/numerics.md` states, with or without a fused
//! multiply-add. `fit_coefficients.py` derives the tables, which start at the lowest power.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, LOG2_E};

use tensmith_ir::UnaryOp;

use super::{Cmp, MultiplyAdd, Shift, Ty, Un, Val, derived, library};

/// `exp(r) = 1 + r · P(r)`, for `|r| ≤ ln(2) / 2`.
const EXP: [f64; 5] = [0.9999997, 0.49999148, 0.16667649, 0.041898157, 0.008289632];
/// `expm1(r) = r + r² · P(r)`, likewise.
const EXPM1: [f64; 5] = [0.49999997, 0.16666545, 0.041667484, 0.008366398, 0.0013866264];
/// `log(1 + f) = f + f² · P(f)`, for `√½ ≤ 1 + f ≤ √2`.
const LOG: [f64; 9] = [
    -0.49999988,
    0.33333325,
    -0.250016,
    0.20002,
    -0.16608763,
    0.14181219,
    -0.13244689,
    0.12908491,
    -0.076228485,
];
/// `atanh(s) = s + s³ / 3 + s⁵ · P(s²)`, for `|s| ≤ 0.1716`.
const ATANH: [f64; 3] = [0.20000076, 0.14273548, 0.11709701];
/// `sin(r) = r + r³ · P(r²)`, for `|r| ≤ π / 2`.
const SIN: [f64; 4] = [-0.1666666, 0.008333068, -0.00019809659, 2.6057487e-06];
/// `tanh(x) = x · P(x²) / Q(x²)`, for `|x| ≤ 9`.
const TANH: [&[f64]; 2] = [
    &[1.0, 0.13383982, 0.0034989975, 2.0661282e-05, 1.341984e-08],
    &[1.0, 0.46717304, 0.02589021, 0.0003291041, 7.804735e-07],
];
/// `erf(x) = x · P(x²) / Q(x²)`, for `|x| ≤ 3.9`.
const ERF: [&[f64]; 2] = [
    &[FRAC_2_SQRT_PI, 0.17245132, 0.05050421, 0.0030382338, 0.00027598417, 2.2815852e-06],
    &[1.0, 0.48616567, 0.10680779, 0.013497376, 0.0010006208, 4.0034214e-05],
];
/// `gelu(-a) = -a · P(a)⁸`.
const GELU: [f64; 8] = [
    0.91700405,
    -0.09145917,
    -0.031913493,
    -0.00071676896,
    0.0015691129,
    -1.4296436e-05,
    -4.0925228e-05,
    3.644679e-06,
];
/// `gelu_tanh(-a) = -a · P(a)⁸`.
const GELU_TANH: [f64; 9] = [
    0.91700405,
    -0.09145694,
    -0.03194178,
    -0.00051880337,
    0.0013667274,
    0.0002606349,
    -0.00023425395,
    5.205791e-05,
    -4.0080986e-06,
];

/// Adding this rounds a small number to an integer, which then sits in the low bits of the sum.
const ROUNDER: f64 = 12_582_912.0;
/// `ln 2` to 16 bits, so that its product with an exponent is exact.
pub(super) const LN_2_HIGH: f64 = 45_426.0 / 65_536.0;
pub(super) const LN_2_LOW: f64 = LN_2 - LN_2_HIGH;
/// `1 + exp(-x)` is taken times 2 to this power, which keeps it finite while a quotient by it is not 0.
const DENOMINATOR_EXPONENT: f64 = -32.0;
const DENOMINATOR_SCALE: f64 = 1.0 / 4_294_967_296.0;

/// The function, if it has an expansion.
pub(super) fn unary(op: UnaryOp, x: Val) -> Option<Val> {
    Some(match op {
        UnaryOp::Exp => exp(x, None),
        UnaryOp::Expm1 => expm1(x),
        UnaryOp::Log => log(x, None),
        UnaryOp::Log1p => log1p(x),
        UnaryOp::Sin | UnaryOp::Cos | UnaryOp::Tan => circular(op, x),
        UnaryOp::Tanh => saturating_ratio(x, 9.0, TANH),
        UnaryOp::Erf => saturating_ratio(x, 3.9, ERF),
        UnaryOp::Sigmoid => x.of(DENOMINATOR_SCALE) / scaled_denominator(x),
        UnaryOp::Silu => silu(x),
        UnaryOp::Gelu => gelu(x, &GELU),
        UnaryOp::GeluTanh => gelu(x, &GELU_TANH),
        _ => return derived::unary(op, x),
    })
}

pub(super) fn polynomial<'p>(x: Val<'p>, coefficients: &[f64]) -> Val<'p> {
    let highest = coefficients.len() - 1;
    coefficients[..highest].iter().rev().fold(x.of(coefficients[highest]), |sum, &next| sum.mul_add(x, next))
}

/// For `sign · x = n · ln 2 + sign · r`, gives `r`, and a float whose lowest bits are the exponent field
/// of `2ⁿ⁻¹⁺ʳᵃⁱˢᵉ`. The half lets `n` reach 128.
fn reduce_by_ln_2(x: Val, sign: f64, raise: f64) -> [Val; 2] {
    let rounded = x.mul_add(sign * LOG2_E, ROUNDER + 126.0 + raise);
    let n = rounded - (ROUNDER + 126.0 + raise);
    [n.mul_add(-sign * LN_2_LOW, n.mul_add(-sign * LN_2_HIGH, x)), rounded]
}

/// The power of two whose exponent field is in the lowest bits of `rounded`.
fn power_of_two(rounded: Val) -> Val {
    (rounded.bits() << 23).float()
}

/// `2 · exp(sign · r)`, for a reduced `r`.
fn doubled_exp(r: Val, sign: f64) -> Val {
    let doubled: Vec<f64> =
        [1.0].iter().chain(&EXP).zip(0..).map(|(c, power)| 2.0 * c * sign.powi(power)).collect();
    polynomial(r, &doubled)
}

/// `exp(x + correction)`. No multiply has a subnormal result, at which some processors are very slow.
pub(super) fn exp<'p>(x: Val<'p>, correction: Option<Val<'p>>) -> Val<'p> {
    let [r, rounded] = reduce_by_ln_2(x.at_least(-105.0).at_most(89.0), 1.0, 0.0);
    // The bits of a result under 2⁻¹²⁵, read as an integer, are 2¹⁴⁹ times its value.
    let is_small = x.lt(-86.9);
    let half_power = power_of_two((rounded.bits() + (is_small & 149)).float());
    let result = doubled_exp(correction.map_or(r, |correction| r + correction), 1.0) * half_power;
    is_small.select(result.un(Un::Nearest).convert(Un::ToInt, Ty::I32).float(), result)
}

/// `1 + exp(-x)`, times [`DENOMINATOR_SCALE`].
fn scaled_denominator(x: Val) -> Val {
    let [r, rounded] = reduce_by_ln_2(x.at_least(-111.2).at_most(60.0), -1.0, DENOMINATOR_EXPONENT);
    doubled_exp(r, -1.0).mul_add(power_of_two(rounded), DENOMINATOR_SCALE)
}

fn silu(x: Val) -> Val {
    // Beyond 20 the sigmoid rounds to 1, and the quotient may overflow.
    x.gt(20.0).select(x, x / scaled_denominator(x) * DENOMINATOR_SCALE)
}

fn expm1(x: Val) -> Val {
    let [r, rounded] = reduce_by_ln_2(x.at_least(-20.0).at_most(89.0), 1.0, 0.0);
    let half_power = power_of_two(rounded);
    let half = half_power.mul_add((r * r).mul_add(polynomial(r, &EXPM1), r), half_power - 0.5);
    x.abs().lt(1e-8).select(x, half + half)
}

/// `e` and `m` with `x = 2ᵉ · m` and `√½ ≤ m < √2`, for a positive finite `x`.
fn split_exponent(x: Val) -> [Val; 2] {
    // The bits of a denormal, read as an integer, are 2¹⁴⁹ times its value.
    let denormal = x.bits().lt(1 << 23);
    let bits = denormal.select(x.bits().convert(Un::FromSigned, Ty::F32).bits() - (149 << 23), x.bits());
    let e = (bits - x.of(FRAC_1_SQRT_2).bits()).shift(Shift::RightSigned, 23);
    [e.convert(Un::FromSigned, Ty::F32), (bits - (e << 23)).float()]
}

/// The mask of positive finite values, and the logarithm of the others.
fn log_at_edges(x: Val) -> [Val; 2] {
    [x.gt(0.0) & x.lt(f64::INFINITY), x.eq(0.0).select(f64::NEG_INFINITY, (x.bits() | x.lt(0.0)).float())]
}

/// `log(x) + correction`.
fn log<'p>(x: Val<'p>, correction: Option<Val<'p>>) -> Val<'p> {
    let [e, m] = split_exponent(x);
    let f = m - 1.0;
    let small = correction.map_or(e * LN_2_LOW, |correction| e.mul_add(LN_2_LOW, correction));
    let [ordinary, edge] = log_at_edges(x);
    ordinary.select(e.mul_add(LN_2_HIGH, (f * f).mul_add(polynomial(f, &LOG), small) + f), edge)
}

pub(super) fn log1p(x: Val) -> Val {
    let sum = x + 1.0;
    sum.eq(1.0).select(x, log(sum, Some((x - (sum - 1.0)) / sum)))
}

/// An odd function that is ±1, to the last place, beyond `±limit`.
fn saturating_ratio<'p>(x: Val<'p>, limit: f64, [above, below]: [&[f64]; 2]) -> Val<'p> {
    let square = (x * x).at_most(limit * limit);
    (x * polynomial(square, above) / polynomial(square, below)).at_least(-1.0).at_most(1.0)
}

/// `x / 2 + |x| · (½ - P(|x|)⁸)`. The eighth root of the tail is nearly a polynomial, and at 5.75
/// the tail is lost in rounding, so that the result is exactly `x` or 0 from there on.
fn gelu<'p>(x: Val<'p>, root: &[f64]) -> Val<'p> {
    let root = polynomial(x.abs().at_most(5.75), root);
    let square = root * root;
    let fourth = square * square;
    x.abs().mul_add(x.of(0.5).sub_product(fourth, fourth), x * 0.5)
}

fn circular(op: UnaryOp, x: Val) -> Val {
    /// Up to here there are under 2¹³ quarter turns.
    const LIMIT: f64 = 12_000.0;
    let near = match op {
        UnaryOp::Tan => sin_or_cos(UnaryOp::Sin, x) / sin_or_cos(UnaryOp::Cos, x),
        _ => sin_or_cos(op, x),
    };
    library::call_if(x.abs().gt(LIMIT), op.name(), &[x], near)
}

fn sin_or_cos(op: UnaryOp, x: Val) -> Val {
    // The first four parts of π / 2 have 11 bits, so their products with a count below 2¹³ are exact.
    const PARTS: [f64; 4] =
        [201.0 / 128.0, 2029.0 / 4_194_304.0, 1297.0 / 17_179_869_184.0, 1443.0 / 562_949_953_421_312.0];
    const BEYOND_F64: f64 = 6.123_233_995_736_766e-17;
    let last_part = PARTS.iter().fold(FRAC_PI_2, |rest, part| rest - part) + BEYOND_F64;

    let magnitude = x.abs();
    let (rounded, quarter_turns, sign) = if op == UnaryOp::Sin {
        let rounded = magnitude.mul_add(FRAC_1_PI, ROUNDER);
        (rounded, (rounded - ROUNDER) * 2.0, x.bits() & x.sign_bit())
    } else {
        let rounded = magnitude.mul_add(FRAC_1_PI, 0.5) + ROUNDER;
        (rounded, (rounded - ROUNDER).mul_add(2.0, -1.0), x.bits().of(0))
    };
    let r =
        PARTS.into_iter().chain([last_part]).fold(magnitude, |r, part| r.sub_product(quarter_turns, part));
    let square = r * r;
    let near = (square * polynomial(square, &SIN)).mul_add(r, r).at_least(-1.0).at_most(1.0);
    near.flip_sign(sign ^ rounded.bits() << 31)
}

/// C's `fmod`, exactly, on floats of either width.
pub(super) fn remainder<'p>(x: Val<'p>, y: Val<'p>) -> Val<'p> {
    const NAME: &str = "rem";
    if x.program.multiply_add == MultiplyAdd::Separate {
        return library::call(NAME, &[x, y]);
    }
    // While every integer is a float, the rounded quotient is the true one or the next. What either leaves
    // is less than the divisor and a multiple of its last place, so the multiply-add does not round.
    let limit = if x.ty() == Ty::F32 { f64::from(f32::EPSILON.recip()) } else { f64::EPSILON.recip() };
    let quotient = (x.abs() / y.abs()).un(Un::Trunc);
    let left = x.abs().sub_product(quotient, y.abs());
    let near = left.lt(0.0).select(left + y.abs(), left).flip_sign(x.bits() & x.sign_bit());
    library::call_if(!(quotient.lt(limit) & y.abs().lt(f64::INFINITY)), NAME, &[x, y], near)
}

/// A product, and nearly all of what rounding took from it.
fn exact_product<'p>(a: Val<'p>, b: Val<'p>) -> [Val<'p>; 2] {
    let rounded = a * b;
    if a.program.multiply_add == MultiplyAdd::Fused {
        return [rounded, a.mul_add(b, -rounded)];
    }
    let [a_high, b_high] = [a, b].map(|x| (x.bits() & !0xfff).float());
    let (a_low, b_low) = (a - a_high, b - b_high);
    [rounded, a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low]
}

/// A sum, and what rounding took from it. `large` is 0, or not smaller than `small`.
fn exact_sum<'p>(large: Val<'p>, small: Val<'p>) -> [Val<'p>; 2] {
    let rounded = large + small;
    [rounded, small - (rounded - large)]
}

/// `log(x)` as a sum of two, to about 34 bits, by `log(m) = 2 · atanh((m - 1) / (m + 1))`.
fn long_log(x: Val) -> [Val; 2] {
    const THIRD: f64 = (1.0f32 / 3.0) as f64;
    let [e, m] = split_exponent(x);
    let (above, below) = (m - 1.0, m + 1.0);
    let s = above / below;
    let [back, back_low] = exact_product(s, below);
    let s_low = (above - back - back_low).sub_product(s, m - (below - 1.0)) / below;
    let [square, square_low] = exact_product(s, s);
    let [cube, cube_low] = exact_product(square, s);
    let [third, third_low] = exact_product(cube, x.of(THIRD));
    let third_low =
        square_low.mul_add(s, cube_low).mul_add(THIRD, cube.mul_add(1.0 / 3.0 - THIRD, third_low));
    let rest = (cube * square).mul_add(polynomial(square, &ATANH), s_low.mul_add(square, s_low) + third_low);
    let [atanh, atanh_low] = exact_sum(s, third);
    let [sum, sum_low] = exact_sum(e * LN_2_HIGH, atanh + atanh);
    exact_sum(sum, (atanh_low + rest).mul_add(2.0, e.mul_add(LN_2_LOW, sum_low)))
}

/// C's `pow`.
pub(super) fn pow<'p>(x: Val<'p>, y: Val<'p>) -> Val<'p> {
    match y.as_float() {
        Some(1.0) => return x,
        Some(-1.0) => return x.of(1.0) / x,
        Some(3.0) => return x * x * x,
        Some(0.5) => return x.eq(f64::NEG_INFINITY).select(f64::INFINITY, x.un(Un::Sqrt) + 0.0),
        _ => {}
    }
    // Any exponent this large is an even integer, and takes every base but ±1 to 0 or infinity.
    let y = y.at_least(-1e30).at_most(1e30);
    let [log, log_low] = long_log(x.abs());
    let [ordinary, edge] = log_at_edges(x.abs());
    let [power, power_low] = exact_product(y, ordinary.select(log, edge));
    let correction = power.abs().lt(128.0).select(y.mul_add(log_low, power_low), x.of(0.0));
    let magnitude = exp(power, Some(correction));

    let whole = y.un(Un::Trunc).eq(y);
    let odd = whole & !(y * 0.5).un(Un::Trunc).eq(y * 0.5);
    let undefined = x.cmp(Cmp::Lt, 0.0) & ordinary & !whole;
    let signed = (magnitude.bits() | x.bits() & odd & x.sign_bit() | undefined).float();
    (y.eq(0.0) | x.eq(1.0)).select(1.0, signed)
}
