//! Arithmetic, activations and gated units. An activation's first parameter says which it is.

use tensmith::{Datum, Expr};

use super::call::tile;
use super::{Call, Kind, Op, Shapes};
use crate::sizes::{Shape, Sizes};

pub const OPS: &[Op] = &[
    binary("ADD", |c| c.x(0) + tile(c.x(1), c.shape)),
    binary("SUB", |c| c.x(0) - tile(c.x(1), c.shape)),
    binary("MUL", |c| c.x(0) * tile(c.x(1), c.shape)),
    binary("DIV", |c| c.x(0) / tile(c.x(1), c.shape)),
    Op::new("SCALE", 2, scale),
    Op::new("CLAMP", 2, |c| clamp(c.x(0), c.params.float(0), c.params.float(1))),
    Op::new("SQR", 0, |c| c.x(0) * c.x(0)),
    Op::new("SQRT", 0, |c| c.x(0).sqrt()),
    Op::new("LOG", 0, |c| c.x(0).log()),
    Op::new("SIN", 0, |c| c.x(0).sin()),
    Op::new("COS", 0, |c| c.x(0).cos()),
    Op::new("LEAKY_RELU", 1, leaky_relu),
    Op::new("ABS", 1, |c| c.x(0).abs()),
    Op::new("SGN", 1, |c| step(c.x(0)) - step(-c.x(0))),
    Op::new("NEG", 1, |c| -c.x(0)),
    Op::new("STEP", 1, |c| step(c.x(0))),
    Op::new("TANH", 1, |c| c.x(0).tanh()),
    Op::new("ELU", 1, |c| applied("elu", c.x(0), &[])),
    Op::new("RELU", 1, |c| c.x(0).relu()),
    Op::new("SIGMOID", 1, |c| c.x(0).sigmoid()),
    Op::new("GELU", 1, |c| c.x(0).gelu_tanh()),
    Op::new("GELU_ERF", 1, |c| c.x(0).gelu()),
    Op::new("GELU_QUICK", 1, |c| gelu_quick(c.x(0))),
    Op::new("SILU", 1, |c| c.x(0).silu()),
    Op::new("HARDSWISH", 1, |c| applied("hard_swish", c.x(0), &[])),
    Op::new("HARDSIGMOID", 1, |c| applied("hard_sigmoid", c.x(0), &[1.0 / 6.0, 0.5])),
    Op::new("EXP", 1, |c| c.x(0).exp()),
    Op::new("EXPM1", 1, |c| c.x(0).expm1()),
    Op::new("SOFTPLUS", 1, |c| applied("softplus", c.x(0), &[])),
    Op::new("XIELU", 5, xielu),
    Op::new("FLOOR", 1, |c| c.x(0).floor()),
    Op::new("CEIL", 1, |c| c.x(0).ceil()),
    Op::new("TRUNC", 1, |c| c.x(0).trunc()),
    Op::new("ROUND", 1, |c| round_away(c.x(0))),
    gated("REGLU", 2, |c| gate(c, Expr::relu)),
    gated("GEGLU", 2, |c| gate(c, Expr::gelu_tanh)),
    gated("GEGLU_ERF", 2, |c| gate(c, Expr::gelu)),
    gated("GEGLU_QUICK", 2, |c| gate(c, gelu_quick)),
    gated("SWIGLU", 2, |c| gate(c, Expr::silu)),
    gated("SWIGLU_OAI", 4, swiglu_oai),
];

const fn binary(name: &'static str, emit: for<'g> fn(&Call<'g>) -> Expr<'g>) -> Op {
    let relate = |sizes: &mut Sizes, of: &Shapes<'_>, result: Shape| {
        sizes.pair(&of[0], &result);
        sizes.broadcast(&of[1], &result);
    };
    Op { sources: &[Kind::Float, Kind::Float], relate, ..Op::new(name, 0, emit) }
}

/// With no second operand, the halves of the first one's rows are the two.
const fn gated(name: &'static str, params: usize, emit: for<'g> fn(&Call<'g>) -> Expr<'g>) -> Op {
    let relate = |sizes: &mut Sizes, of: &Shapes<'_>, result: Shape| {
        of.0.iter().flatten().for_each(|operand| sizes.pair(operand, &result));
    };
    Op { sources: &[Kind::Float, Kind::Optional], relate, ..Op::new(name, params, emit) }
}

/// The operand that is activated, and the one that multiplies it.
fn halves<'g>(c: &Call<'g>) -> (Expr<'g>, Expr<'g>) {
    let half = |index: usize| c.x(0).slice(-1, c.shape[3] * index, c.shape[3]);
    match c.optional(1) {
        Some(linear) => (c.x(0), linear),
        None if c.params.int(1) == 0 => (half(0), half(1)),
        None => (half(1), half(0)),
    }
}

fn gate<'g>(c: &Call<'g>, activation: fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    let (activated, linear) = halves(c);
    activation(activated) * linear
}

fn swiglu_oai<'g>(c: &Call<'g>) -> Expr<'g> {
    let (activated, linear) = halves(c);
    let alpha = c.params.float(2);
    let limit = c.params.float(3);
    applied("swish", activated.minimum(limit), &[alpha]) * (clamp(linear, -limit, limit) + 1.0)
}

/// A function of the text form, on one tensor and some numbers.
fn applied<'g>(function: &str, x: Expr<'g>, numbers: &[f64]) -> Expr<'g> {
    let attributes: Vec<Datum> = numbers.iter().map(|&number| number.into()).collect();
    x.builder().call(function, &[x], &attributes)
}

fn leaky_relu<'g>(c: &Call<'g>) -> Expr<'g> {
    c.g.call("leaky_relu", &[c.x(0), c.x(0).scalar_like(c.params.float(0))], &[])
}

fn scale<'g>(c: &Call<'g>) -> Expr<'g> {
    let (scaled, bias) = (c.x(0) * c.params.float(0), c.params.float(1));
    if bias == 0.0 { scaled } else { scaled + bias }
}

fn xielu<'g>(c: &Call<'g>) -> Expr<'g> {
    let (x, [below, above, slope, cap]) = (c.x(0), [1, 2, 3, 4].map(|position| c.params.float(position)));
    x.gt(0.0).select(x * x * above, (x.minimum(cap).expm1() - x) * below) + x * slope
}

/// If the limits cross, `low` wins.
fn clamp(x: Expr<'_>, low: f64, high: f64) -> Expr<'_> {
    x.minimum(high).maximum(low)
}

fn step(x: Expr<'_>) -> Expr<'_> {
    x.gt(0.0).select(x.scalar_like(1.0), 0.0)
}

fn gelu_quick(x: Expr<'_>) -> Expr<'_> {
    applied("swish", x, &[1.702])
}

/// C's `round`, in which ties go away from zero.
fn round_away(x: Expr<'_>) -> Expr<'_> {
    let fraction = x - x.trunc();
    fraction.abs().eq(0.5).select(x + fraction, x.round())
}
