//! Functions of single elements, and conversions.

use super::*;
use crate::registry::Spelling;
use crate::{BinaryOp, BlockFormat, CompareOp, UnaryOp};

const SINGLES: &[&str] = &["OP(x)", "OP(transpose(turned))"];
const PAIRS: &[&str] = &["OP(x, y)", "OP(transpose(turned), row)", "OP(column, repeated)"];
const SELECTIONS: &[&str] = &["select(flags, x, y)", "select(flag, transpose(turned), row)"];

pub(super) fn entries() -> Vec<Function> {
    let mut entries = Vec::new();
    for &op in UnaryOp::ALL {
        entries.push(primitive(Op::Unary(op), &["x"]).sample(OnEach(op.domain(), SINGLES)));
    }
    for &op in BinaryOp::ALL {
        entries.push(primitive(Op::Binary(op), &["a", "b"]).sample(OnEach(op.domain(), PAIRS)));
    }
    for &op in CompareOp::ALL {
        entries.push(primitive(Op::Compare(op), &["a", "b"]).sample(OnEach(op.domain(), PAIRS)));
    }
    let dtype = [needs("dtype", Kind::DType)];
    let format = [needs("format", Kind::Name)];
    entries.extend([
        Function::new("gt", &["a", "b"], &[], |c| c.x[0].gt(c.x[1])).spelling(Spelling::Swapped("lt")),
        Function::new("ge", &["a", "b"], &[], |c| c.x[0].ge(c.x[1])).spelling(Spelling::Swapped("le")),
        Function::new("is_nan", &["x"], &[], |c| c.x[0].is_nan()).spelling(Spelling::Doubled("ne")),
        primitive(Op::Select, &["condition", "if_true", "if_false"]).sample(OnEach(Domain::Any, SELECTIONS)),
        Function::new("floor_mod", &["a", "b"], &[], |c| c.x[0].floor_mod(c.x[1]))
            .expansion("floor_mod(i32([7, -7, 7]), [3, 3, -3])", "i32([1, 2, -2])"),
        Function::new("cast", &["x"], &dtype, |c| c.x[0].cast(c.dtype("dtype")))
            .op(Fit::Converting, read!(Op::Cast(dtype) => [*dtype]))
            .sample(Sample::Written(|from| Some(conversions("cast", from, |_| true)))),
        Function::new("bitcast", &["x"], &dtype, |c| c.x[0].bitcast(c.dtype("dtype")))
            .op(Fit::Converting, read!(Op::Bitcast(dtype) => [*dtype]))
            .sample(Sample::Written(bitcasts)),
        Function::new("quantize", &["x"], &format, |c| with_format(c, Expr::quantize))
            .expansion("slice(quantize(f32(iota(32)) + 96, q8_0), 0, 0, 4)", "u8([0, 60, 96, 97])"),
        Function::new("dequantize", &["blocks"], &format, |c| with_format(c, Expr::dequantize))
            .op(Fit::Blocks, read!(Op::Dequantize(format) => [format.name()]))
            .sample(On(DType::U8, &["dequantize(blocks, q8_0)", "dequantize(blocks, q4_0)"])),
    ]);
    entries
}

/// A pointwise op that has no attributes.
fn primitive(op: Op, operands: &'static [&'static str]) -> Function {
    let fit = if let Op::Compare(_) = op { Fit::Converting } else { Fit::Elementwise };
    let function = Function::new(op.name(), operands, &[], move |c| match op {
        // A power of integers is made of products.
        Op::Binary(BinaryOp::Pow) => c.x[0].pow(c.x[1]),
        _ => c.g.pointwise(op.clone(), c.x),
    });
    function.op(fit, |_, _| vec![Vec::new()])
}

fn with_format<'g>(c: &Call<'_, 'g>, convert: fn(Expr<'g>, BlockFormat) -> Expr<'g>) -> Expr<'g> {
    match BlockFormat::ALL.iter().find(|format| Some(format.name()) == c.name("format")) {
        Some(&format) => convert(c.x[0], format),
        None => c.g.fail("`format` must be `q8_0` or `q4_0`"),
    }
}

/// Converts `x` to every other dtype that is allowed.
fn conversions(function: &str, from: DType, is_allowed: impl Fn(DType) -> bool) -> String {
    let others = DType::ALL.iter().filter(|&&to| to != from && is_allowed(to));
    let outputs: Vec<String> = others.map(|to| format!("{function}(x, {to})")).collect();
    format!("return {}", outputs.join(", "))
}

fn bitcasts(from: DType) -> Option<String> {
    let is_as_wide = |to: DType| to != DType::Bool && to.size_bytes() == from.size_bytes();
    (from != DType::Bool).then(|| conversions("bitcast", from, is_as_wide))
}
