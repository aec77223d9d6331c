//! Quantization, and the ops on quantized tensors.
//!
//! Invariant: a matrix product of 8-bit operands stays one, with an `i32` result, however the model
//! spells it. Zero points are corrected afterwards, by sums of rows and columns.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::{DType, Dim, Expr, ReduceOp, Scalar, Tensor};

use super::convolution::conv_spec;
use super::microsoft::plus;
use super::{Row, items, many, one};
use crate::import::{Item, Node, Quantized, Result, Sign};
use crate::weights::{ElementType, Overflow};

/// The longest sum of 8-bit products, zero points taken off, that cannot overflow an `i32`.
const EXACT_DEPTH: i64 = 33_000;

pub const OPS: &[Row] = &[
    one("ConvInteger", 10, conv_integer),
    one("DequantizeLinear", 10, dequantize_linear),
    many("DynamicQuantizeLinear", 11, |n| Ok(dynamically_quantized(n.input(0)).to_vec())),
    one("MatMulInteger", 10, |n| {
        Ok(integer_product(n, n.input(0), n.optional(2), n.input(1), n.optional(3)))
    }),
    one("Pack", 29, pack),
    one("QLinearConv", 10, qlinear_conv),
    one("QLinearMatMul", 10, |n| Ok(requantized(n, scaled_product(n, operand(n, 0), operand(n, 3)), 6))),
    items("QuantizeLinear", 10, quantize_linear),
    one("Unpack", 29, unpack),
    one("com.microsoft.DequantizeLinear", 1, dequantize_linear),
    items("com.microsoft.QuantizeLinear", 1, quantize_linear),
];

/// Scales or zero points for a whole tensor, an axis or blocks of it, shaped to broadcast against it.
fn spread<'g>(n: &Node<'_, 'g>, x: Expr<'g>, parameter: Expr<'g>) -> Expr<'g> {
    let axis = n.axis(1);
    match n.count("block_size").unwrap_or(0) {
        _ if parameter.ty().element_count() == Dim::ONE => parameter.item(),
        0 => parameter.aligned_with(x, axis),
        block => parameter.repeat_each(axis, block).slice(axis, 0, x.dim(axis)),
    }
}

/// The codes, scale and zero point at three consecutive inputs.
pub fn operand<'g>(n: &Node<'_, 'g>, first: usize) -> Quantized<'g> {
    Quantized { codes: n.input(first), scale: n.input(first + 1), zero: n.optional(first + 2) }
}

pub fn real(Quantized { codes, scale, zero }: Quantized<'_>) -> Expr<'_> {
    let scale = scale.widen();
    let centred =
        if codes.dtype().is_float() { zero.map_or(codes, |zero| codes - zero) } else { codes.centred(zero) };
    centred.cast(scale.dtype()) * scale
}

fn quantized<'g>(x: Expr<'g>, zero: Option<Expr<'g>>, ty: ElementType, overflow: Overflow) -> Expr<'g> {
    let steps = if ty.dtype().is_float() { x } else { x.round() }.widen();
    ty.quantize(plus(steps, zero.map(|zero| zero.cast(steps.dtype()))), overflow)
}

/// Quantizes a result by the scale and zero point at two consecutive inputs.
pub fn requantized<'g>(n: &Node<'_, 'g>, y: Expr<'g>, first: usize) -> Expr<'g> {
    codes_of_steps(n, y / n.input(first).cast(y.dtype()), first)
}

/// The same for a result that has been divided by that scale.
pub fn codes_of_steps<'g>(n: &Node<'_, 'g>, steps: Expr<'g>, first: usize) -> Expr<'g> {
    let zero = n.optional(first + 1);
    let ty = n.element_type(if zero.is_some() { first + 1 } else { 0 });
    quantized(steps, zero, ty, Overflow::Saturate)
}

fn dequantize_linear<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let codes = n.input(0);
    let (scale, zero) = (spread(n, codes, n.input(1)), n.optional(2).filter(|&zero| !n.is_zero(zero)));
    let parts = Quantized { codes, scale, zero: zero.map(|zero| spread(n, codes, zero)) };
    let value = real(parts).cast(n.dtype("output_dtype").unwrap_or(scale.dtype()));
    n.note_quantized(value, parts);
    Ok(value)
}

fn quantize_linear<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (x, zero) = (n.input(0), n.optional(2));
    let ty = n
        .type_attribute("output_dtype")
        .or(zero.map(|_| n.element_type(2)))
        .unwrap_or(ElementType::Plain(DType::U8));
    let stated = n.dtype("precision").unwrap_or(n.input(1).dtype());
    let precision = if stated.is_float() { stated } else { DType::F64 };
    let steps = x.cast(precision) / spread(n, x, n.input(1)).cast(precision);
    let zero = zero.filter(|&zero| !n.is_zero(zero)).map(|zero| spread(n, x, zero));
    Ok(vec![Item::typed(quantized(steps, zero, ty, super::pointwise::overflow(n)), ty)])
}

/// The codes, scale and zero point that cover the range of `x` and 0.
pub fn dynamically_quantized(x: Expr<'_>) -> [Expr<'_>; 3] {
    // Row by row first: rows are shared between threads, and join the kernel that wrote them.
    let rows = x.unsqueeze(0);
    let extreme = |op: ReduceOp| rows.reduce(op, &[-1], Drop).flatten().reduce(op, &[0], Drop);
    let (low, high) = (extreme(ReduceOp::Min).minimum(0), extreme(ReduceOp::Max).maximum(0));
    let scale = high.ne(low).select((high - low) / 255, 1);
    let zero = (-low / scale).round().cast(DType::U8);
    [quantized(x / scale, Some(zero), ElementType::Plain(DType::U8), Overflow::Saturate), scale, zero]
}

/// One parameter for each row of a left operand.
fn by_rows(parameter: Expr<'_>) -> Expr<'_> {
    if parameter.rank() == 1 && parameter.dim(0) != Dim::ONE { parameter.unsqueeze(1) } else { parameter }
}

pub fn integer_product<'g>(
    n: &Node<'_, 'g>,
    a: Expr<'g>,
    a_zero: Option<Expr<'g>>,
    b: Expr<'g>,
    b_zero: Option<Expr<'g>>,
) -> Expr<'g> {
    let [a_zero, b_zero] = [a_zero, b_zero].map(|zero| zero.filter(|&zero| !n.is_zero(zero)));
    a.matmul_integer(a_zero.map(by_rows), b, b_zero)
}

pub fn scaled_product<'g>(n: &Node<'_, 'g>, a: Quantized<'g>, b: Quantized<'g>) -> Expr<'g> {
    let scale = by_rows(a.scale).widen() * b.scale.widen();
    integer_product(n, a.codes, a.zero, b.codes, b.zero).cast(scale.dtype()) * scale
}

/// The product of the first two inputs, if both were dequantized from 8 bits with scales that do not
/// vary along the sum. `orient` is applied to whatever belongs to the operand at a position.
pub fn quantized_product<'g>(
    n: &Node<'_, 'g>,
    orient: &dyn Fn(usize, Expr<'g>) -> Expr<'g>,
) -> Option<Expr<'g>> {
    let factor = |position: usize, summed: isize| {
        let Quantized { codes, scale, zero } = n.as_quantized(n.input(position))?;
        if codes.rank() < 2 || !matches!(codes.dtype(), DType::U8 | DType::I8) {
            return None;
        }
        let full_rank =
            |x: Expr<'g>| orient(position, (x.rank()..codes.rank()).fold(x, |x, _| x.unsqueeze(0)));
        let parts = Quantized { codes: full_rank(codes), scale: full_rank(scale), zero: zero.map(full_rank) };
        let is_steady =
            parts.zero.into_iter().chain([parts.scale]).all(|parameter| parameter.dim(summed) == Dim::ONE);
        (is_steady && parts.codes.dim(summed).at_most(EXACT_DEPTH).is_yes()).then_some(parts)
    };
    Some(scaled_product(n, factor(0, -1)?, factor(1, -2)?).cast(n.input(0).dtype()))
}

fn conv_integer<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, weights) = (n.input(0), n.input(1));
    let [zero, weights_zero] = [2, 3].map(|at| n.optional(at).filter(|&zero| !n.is_zero(zero)));
    Ok(x.conv_integer(zero, weights, weights_zero, conv_spec(n, x, weights, DType::I32)?))
}

fn qlinear_conv<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, weights) = (operand(n, 0), operand(n, 3));
    let weights_zero = weights.zero.filter(|&zero| !n.is_zero(zero));
    let window = weights.codes.centred(weights_zero.map(|zero| zero.aligned_with(weights.codes, 0)));
    // The CPU finds the bytes again. Elsewhere the sums round in `f32`, by far less than the step of the 8-bit result.
    let spec = conv_spec(n, x.codes, window, DType::F32)?;
    let sums = x.codes.centred(x.zero).cast(DType::F32).conv(window.cast(DType::F32), None, spec);
    let sums = plus(sums, n.optional(8).map(|bias| bias.cast(DType::F32).aligned_with(sums, 1)));
    Ok(requantized(n, sums * (x.scale * weights.scale).aligned_with(sums, 1), 6))
}

/// How `Pack` and `Unpack` group codes: the radix, the value of each digit's place, and the bits of a group.
fn digit_groups<'g>(n: &Node<'_, 'g>) -> Result<(i64, Expr<'g>, Dim)> {
    let (radix, digits) = match n.count("bits") {
        Some(bits) => (1 << bits.min(9), 1),
        None => (n.required("radix", Node::int)?, n.required("group_size", Node::count)?),
    };
    let values = radix.checked_pow(digits as u32).filter(|_| (2..=256).contains(&radix) && digits > 0);
    let values =
        values.ok_or_else(|| n.error("its radix must be 2 to 256, and a group must fit in 63 bits"))?;
    let places = Tensor::from_fn(DType::I64, &[digits], |at| {
        Scalar::from_int(DType::I64, radix.pow(at as u32).into())
    });
    Ok((
        radix,
        n.g.weight("places", places.map_err(|error| n.error(error))?),
        i64::from((values - 1).ilog2() + 1).into(),
    ))
}

/// The last axis in groups of `size`, the last of them filled up with zeros.
fn grouped(x: Expr<'_>, size: Dim) -> Expr<'_> {
    let count = x.dim(-1).ceil_div(size);
    x.pad_axis(-1, 0, count * size - x.dim(-1), x.scalar_like(0.0)).unflatten(-1, &[count, size])
}

/// Cuts a stream of `from`-bit numbers into `to`-bit ones, low bits first.
fn recut(x: Expr<'_>, from: Dim, to: Dim) -> Expr<'_> {
    let bits = ((x.unsqueeze(-1) >> x.builder().iota(from)) & 1).flatten_from(x.rank().saturating_sub(1));
    (grouped(bits, to) << x.builder().iota(to)).sum(&[-1], Drop)
}

fn pack<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let ((_, places, bits), axis, word) =
        (digit_groups(n)?, n.axis(-1), n.dtype("output_type").unwrap_or(DType::U8));
    let groups =
        (grouped(n.input(0).move_axis(axis, -1).cast(DType::I64), places.dim(0)) * places).sum(&[-1], Drop);
    Ok(recut(groups, bits, (8 * word.size_bytes()).into()).cast(word).move_axis(-1, axis))
}

fn unpack<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let ((radix, places, bits), axis, words) = (digit_groups(n)?, n.axis(-1), n.input(0));
    let groups =
        recut(words.move_axis(axis, -1).cast(DType::I64), (8 * words.dtype().size_bytes()).into(), bits);
    let digits = (groups.unsqueeze(-1) / places % radix).flatten_from(words.rank().saturating_sub(1));
    Ok(digits.slice(-1, 0, n.size(n.input(1), Sign::Unsigned)?).cast(DType::U8).move_axis(-1, axis))
}
