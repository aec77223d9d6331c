//! Arithmetic, comparisons, activations and casts.

use tensmith_ir::{DType, Dim, Expr, Relation};

use super::{Row, items, one};
use crate::import::{Item, Node, Result};
use crate::weights::{ElementType, Overflow};

pub const OPS: &[Row] = &[
    one("Abs", 6, |n| Ok(n.input(0).abs())),
    one("Acos", 7, |n| Ok(n.input(0).acos())),
    one("Acosh", 9, |n| Ok(n.input(0).acosh())),
    one("Add", 6, |n| Ok(n.input(0) + n.input(1))),
    one("And", 1, |n| Ok(n.input(0) & n.input(1))),
    one("Asin", 7, |n| Ok(n.input(0).asin())),
    one("Asinh", 9, |n| Ok(n.input(0).asinh())),
    one("Atan", 7, |n| Ok(n.input(0).atan())),
    one("Atanh", 9, |n| Ok(n.input(0).atanh())),
    one("BitCast", 26, bit_cast),
    one("BitShift", 11, bit_shift),
    one("BitwiseAnd", 18, |n| Ok(n.input(0) & n.input(1))),
    one("BitwiseNot", 18, |n| Ok(!n.input(0))),
    one("BitwiseOr", 18, |n| Ok(n.input(0) | n.input(1))),
    one("BitwiseXor", 18, |n| Ok(n.input(0) ^ n.input(1))),
    items("Cast", 6, |n| cast(n, n.required("to", Node::type_attribute)?)),
    items("CastLike", 15, |n| cast(n, n.element_type(1))),
    one("Ceil", 6, |n| Ok(n.input(0).ceil())),
    one("Celu", 12, |n| Ok(n.input(0).celu(n.float_or("alpha", 1.0)))),
    one("Clip", 6, clip),
    one("Cos", 7, |n| Ok(n.input(0).cos())),
    one("Cosh", 9, |n| Ok(n.input(0).cosh())),
    one("Div", 6, |n| Ok(n.input(0) / divisor(n))),
    one("Elu", 6, |n| Ok(n.input(0).elu(n.float_or("alpha", 1.0)))),
    one("Equal", 1, |n| Ok(n.input(0).eq(n.input(1)))),
    one("Erf", 9, |n| Ok(n.input(0).as_reals(Expr::erf))),
    one("Exp", 6, |n| Ok(n.input(0).exp())),
    one("Expm1", 29, |n| Ok(n.input(0).expm1())),
    one("Floor", 6, |n| Ok(n.input(0).floor())),
    one("GeGLU", 29, |n| Ok(n.input(0).widely(|gate| gelu(n, gate) * n.input(1).widen()))),
    one("Gelu", 20, |n| Ok(gelu(n, n.input(0)))),
    one("Greater", 1, |n| Ok(n.input(0).gt(n.input(1)))),
    one("GreaterOrEqual", 12, |n| Ok(n.input(0).ge(n.input(1)))),
    one("HardSigmoid", 6, |n| Ok(n.input(0).hard_sigmoid(n.float_or("alpha", 0.2), n.float_or("beta", 0.5)))),
    one("HardSwish", 14, |n| Ok(n.input(0).hard_swish())),
    items("Identity", 1, |n| Ok(vec![n.item(0)])),
    one("IsInf", 10, is_inf),
    one("IsNaN", 9, |n| Ok(n.input(0).is_nan())),
    one("LeakyRelu", 6, |n| Ok(n.input(0).leaky_relu(n.float_or("alpha", 0.01)))),
    one("Less", 1, |n| Ok(n.input(0).lt(n.input(1)))),
    one("LessOrEqual", 12, |n| Ok(n.input(0).le(n.input(1)))),
    one("Log", 6, |n| Ok(n.input(0).log())),
    one("Log1p", 29, |n| Ok(n.input(0).log1p())),
    one("Max", 6, |n| Ok(combined(n, Expr::maximum))),
    one("Mean", 6, |n| Ok(combined(n, |a, b| a + b) / n.proto.input.len() as f64)),
    one("Min", 6, |n| Ok(combined(n, Expr::minimum))),
    one("Mish", 18, |n| Ok(n.input(0).mish())),
    one("Mod", 10, |n| {
        Ok(if n.flag("fmod") { n.input(0) % divisor(n) } else { n.input(0).floor_mod(divisor(n)) })
    }),
    one("Mul", 6, |n| Ok(n.input(0) * n.input(1))),
    one("Neg", 6, |n| Ok(-n.input(0))),
    one("Not", 1, |n| Ok(!n.input(0))),
    one("Or", 1, |n| Ok(n.input(0) | n.input(1))),
    one("PRelu", 7, |n| Ok(n.input(0).leaky_relu(n.input(1)))),
    one("Pow", 1, |n| Ok(n.input(0).power(n.input(1)))),
    one("Reciprocal", 6, |n| Ok(1.0 / n.input(0))),
    one("Relu", 6, |n| Ok(n.input(0).relu())),
    one("Round", 11, |n| Ok(n.input(0).round())),
    one("Selu", 6, selu),
    one("Shrink", 9, shrink),
    one("Sigmoid", 6, |n| Ok(n.input(0).sigmoid())),
    one("Sign", 9, |n| Ok(n.input(0).sign())),
    one("Sin", 7, |n| Ok(n.input(0).sin())),
    one("Sinh", 9, |n| Ok(n.input(0).sinh())),
    one("Softplus", 1, |n| Ok(n.input(0).softplus())),
    one("Softsign", 1, |n| Ok(n.input(0).softsign())),
    one("Sqrt", 6, |n| Ok(n.input(0).sqrt())),
    one("Sub", 6, |n| Ok(n.input(0) - n.input(1))),
    one("Sum", 6, |n| Ok(combined(n, |a, b| a + b))),
    one("SwiGLU", 28, |n| {
        Ok(n.input(0).widely(|gate| gate.swish(n.float_or("alpha", 1.0)) * n.input(1).widen()))
    }),
    one("Swish", 24, |n| Ok(n.input(0).swish(n.float_or("alpha", 1.0)))),
    one("Tan", 7, |n| Ok(n.input(0).tan())),
    one("Tanh", 6, |n| Ok(n.input(0).tanh())),
    one("ThresholdedRelu", 10, |n| Ok(n.input(0).gt(n.float_or("alpha", 1.0)).select(n.input(0), 0))),
    one("Where", 9, |n| Ok(n.input(0).select(n.input(1), n.input(2)))),
    one("Xor", 1, |n| Ok(n.input(0) ^ n.input(1))),
];

fn combined<'g>(n: &Node<'_, 'g>, combine: fn(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    n.inputs().into_iter().reduce(combine).unwrap_or_else(|| n.input(0))
}

pub fn overflow(n: &Node<'_, '_>) -> Overflow {
    if n.int("saturate") == Some(0) { Overflow::Escape } else { Overflow::Saturate }
}

fn cast<'g>(n: &Node<'_, 'g>, to: ElementType) -> Result<Vec<Item<'g>>> {
    // Only a type that is refused, float8e8m0, rounds by it.
    n.ignore(&["round_mode"]);
    Ok(vec![Item::typed(to.convert(n.input(0), overflow(n)), to)])
}

fn bit_cast<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, to) = (n.input(0), n.required("to", Node::dtype)?);
    ensure!(n, n.element_type(0) == ElementType::Plain(x.dtype()), "the bits of a small type cannot be read");
    Ok(match (x.dtype(), to) {
        (DType::Bool, other) | (other, DType::Bool) if other.size_bytes() == 1 => x.cast(to),
        _ => x.bitcast(to),
    })
}

fn bit_shift<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let is_left = n.choice("direction", &[("LEFT", true), ("RIGHT", false)]);
    Ok(if is_left { n.input(0) << n.input(1) } else { n.input(0) >> n.input(1) })
}

fn clip<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let bound = |position: usize, name: &str| match n.opset {
        ..11 => n.float(name).map(|bound| n.g.scalar(x.dtype(), bound)),
        _ => n.optional(position).map(Expr::item),
    };
    let raised = bound(1, "min").map_or(x, |low| x.maximum(low));
    Ok(bound(2, "max").map_or(raised, |high| raised.minimum(high)))
}

/// The second input of a division. Arithmetic on sizes is folded away, and its check of a divisor with it.
fn divisor<'g>(n: &Node<'_, 'g>) -> Expr<'g> {
    let divisor = n.input(1);
    if divisor.dtype().is_integer()
        && n.input(0).ty().element_count().as_const().is_some_and(|count| count > 0)
        && let Some(size) = n.known_size(divisor).filter(|size| size.at_least(0).is_yes())
    {
        // If the size is always 0, the division stays, and fails by itself.
        let _ = n.g.require(Dim::ONE, Relation::AtMost, size);
    }
    divisor
}

fn gelu<'g>(n: &Node<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
    if n.choice("approximate", &[("none", false), ("tanh", true)]) { x.gelu_tanh() } else { x.gelu() }
}

fn is_inf<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let detected = |name: &str, infinity: f64| x.eq(if n.int(name) == Some(0) { f64::NAN } else { infinity });
    Ok(detected("detect_positive", f64::INFINITY) | detected("detect_negative", f64::NEG_INFINITY))
}

fn selu<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    Ok(n.input(0).widely(|x| x.elu(n.float_or("alpha", 1.673_263_2)) * n.float_or("gamma", 1.050_701)))
}

fn shrink<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (bias, threshold) = (n.float_or("bias", 0.0), n.float_or("lambd", 0.5));
    Ok(n.input(0).as_reals(|x| x.lt(-threshold).select(x + bias, x.gt(threshold).select(x - bias, 0))))
}
