//! The quantized ops that ONNX Runtime's quantizers write.

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::builder::round_to_scaled_bytes;
use tensmith_ir::{BlockFormat, DType, Dim, Expr, Op, Tensor};

use super::convolution::{average_pool, spatial_axes};
use super::linear::oriented;
use super::microsoft::{embed_layer_norm, plus};
use super::microsoft_attention::{attend_projected, refuse_flags};
use super::quantized::{
    codes_of_steps, dynamically_quantized, integer_product, operand, real, requantized, scaled_product,
};
use super::recurrent::lstm;
use super::{Row, many, one};
use crate::import::{Node, Quantized, Result};
use crate::weights::ElementType;

pub const OPS: &[Row] = &[
    many("com.microsoft.DynamicQuantizeLSTM", 1, dynamic_quantize_lstm),
    one("com.microsoft.DynamicQuantizeMatMul", 1, dynamic_quantize_matmul),
    one("com.microsoft.GatherBlockQuantized", 1, gather_block_quantized),
    one("com.microsoft.MatMulBnb4", 1, matmul_bnb4),
    one("com.microsoft.MatMulIntegerToFloat", 1, matmul_integer_to_float),
    one("com.microsoft.MatMulNBits", 1, matmul_n_bits),
    many("com.microsoft.QAttention", 1, qattention),
    many("com.microsoft.QEmbedLayerNormalization", 1, qembed_layer_norm),
    one("com.microsoft.QGemm", 1, qgemm),
    one("com.microsoft.QLinearAdd", 1, qlinear_add),
    one("com.microsoft.QLinearAveragePool", 1, |n| pooled(n, |x| average_pool(n, x))),
    one("com.microsoft.QLinearConcat", 1, qlinear_concat),
    one("com.microsoft.QLinearGlobalAveragePool", 1, qlinear_global_average_pool),
    one("com.microsoft.QLinearLeakyRelu", 1, |n| {
        Ok(requantized(n, reals(n, 0).leaky_relu(n.float_or("alpha", 0.01)), 3))
    }),
    one("com.microsoft.QLinearMul", 1, |n| Ok(requantized(n, reals(n, 0) * reals(n, 3), 6))),
    one("com.microsoft.QLinearSigmoid", 1, |n| {
        Ok(codes_of_steps(n, reals(n, 0).sigmoid() * (1.0 / n.input(3).widen()), 3))
    }),
    one("com.microsoft.QLinearSoftmax", 1, qlinear_softmax),
    one("com.microsoft.QLinearWhere", 1, |n| {
        Ok(requantized(n, n.input(0).select(reals(n, 1), reals(n, 4)), 7))
    }),
];

/// The values of the codes at the input `first`.
fn reals<'g>(n: &Node<'_, 'g>, first: usize) -> Expr<'g> {
    real(operand(n, first))
}

/// Each operand goes straight to steps of the result's scale, which saves a division for each element.
fn qlinear_add<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [a, b] = [0, 3].map(|first| {
        let given = operand(n, first);
        real(Quantized { scale: given.scale / n.input(6), ..given })
    });
    Ok(codes_of_steps(n, a + b, 6))
}

fn pooled<'g>(n: &Node<'_, 'g>, pool: impl Fn(Expr<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    let channels = if n.flag("channels_last") { -1 } else { 1 };
    Ok(requantized(n, pool(reals(n, 0).move_axis(channels, 1))?.move_axis(1, channels), 3))
}

/// The scale and the zero point are the same for a whole plane, so they apply to its mean.
fn qlinear_global_average_pool<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let channels = if n.flag("channels_last") { -1 } else { 1 };
    let Quantized { codes, scale, zero } = operand(n, 0);
    let planes = codes.move_axis(channels, 1).cast(DType::F32);
    let means = planes.mean(&spatial_axes(planes), Keep).move_axis(1, channels);
    Ok(requantized(
        n,
        real(Quantized { codes: means, scale, zero: zero.map(|zero| zero.cast(DType::F32)) }),
        3,
    ))
}

fn qlinear_concat<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let pieces: Vec<Expr<'g>> =
        (2..n.proto.input.len()).step_by(3).map(|first| requantized(n, reals(n, first), 0)).collect();
    Ok(n.g.concat(n.required("axis", Node::int)? as isize, &pieces))
}

fn qlinear_softmax<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, spans_later_axes) = (reals(n, 0), n.required("opset", Node::int)? < 13);
    let axis = n.axis(-1);
    let y = if spans_later_axes { x.over_trailing(axis, |rows| rows.softmax(-1)) } else { x.softmax(axis) };
    Ok(requantized(n, y, 3))
}

fn qattention<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let [x, weights] =
        [0, 1].map(|at| Quantized { codes: n.input(at), scale: n.input(3 + at), zero: n.optional(6 + at) });
    let projected = scaled_product(n, x, weights).cast(x.scale.dtype()) + n.input(2);
    attend_projected(n, projected, n.optional(5), n.optional(8), None)
}

fn qembed_layer_norm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let decoded = |at, codes| real(Quantized { codes, scale: n.input(at + 6), zero: n.optional(at + 11) });
    embed_layer_norm(n, None, &decoded)
}

/// The activations stay floats. ONNX Runtime rounds them to bytes, by ranges that depend on its threads.
fn dynamic_quantize_lstm<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let [on_inputs, on_state] = [(1, 8), (2, 10)].map(|(at, parameters)| {
        let codes = n.input(at).transpose(1, 2);
        let [scale, zero] = [parameters, parameters + 1].map(|at| n.input(at).flatten_from(1).unsqueeze(2));
        Quantized { codes, scale, zero: Some(zero) }
    });
    // Every step reads these. A difference of bytes is exact in `f16`, which halves the reading.
    let centred = on_state.codes.centred(on_state.zero).cast(DType::F16);
    lstm(n, [real(on_inputs), centred], Some(on_state.scale))
}

/// Codes are gathered before they are scaled, so that the table is never held as floats.
fn gather_block_quantized<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (data, picks, scale) = (n.input(0), n.input(1).flatten(), n.input(2));
    let axis = |name: &str, default: i64| n.axis_of(data, n.int(name).unwrap_or(default) as isize);
    let (gathered, blocked) = (axis("gather_axis", 0)? as isize, axis("quantize_axis", 1)? as isize);
    let (block, bits) = (Dim::from(n.count("block_size").unwrap_or(128)), n.count("bits").unwrap_or(4));
    ensure!(
        n,
        block != Dim::ZERO && [2, 4, 8].contains(&bits),
        "blocks of {block} codes of {bits} bits are not supported"
    );
    let is_packed = n.element_type(0) == ElementType::Plain(DType::U8);
    let unpacked = |x: Expr<'g>| if is_packed { x.unpack_bits(bits) } else { x };

    let codes = unpacked(data.take(gathered, picks));
    let spread = |parameter: Expr<'g>| match gathered == blocked {
        true => parameter.take(gathered, picks.floor_mod(data.dim(gathered)) / block),
        false => {
            parameter.take(gathered, picks).repeat_each(blocked, block).slice(blocked, 0, codes.dim(blocked))
        }
    };
    let zero = n.optional(3).map(|zero| spread(unpacked(zero).slice(-1, 0, scale.dim(-1))));
    let zero = zero.or_else(|| is_packed.then(|| codes.scalar_like(f64::from(1 << (bits - 1)))));
    let values = real(Quantized { codes, scale: spread(scale), zero });
    Ok(values.cast(scale.dtype()).unflatten(gathered, &n.input(1).shape()))
}

fn dynamic_quantize_matmul<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [codes, scale, zero] = dynamically_quantized(n.input(0));
    Ok(plus(scaled_product(n, Quantized { codes, scale, zero: Some(zero) }, operand(n, 1)), n.optional(4)))
}

fn matmul_integer_to_float<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [a, b] =
        [0, 1].map(|at| Quantized { codes: n.input(at), scale: n.input(2 + at), zero: n.optional(4 + at) });
    Ok(plus(scaled_product(n, a, b).cast(a.scale.dtype()), n.optional(6)))
}

fn qgemm<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (a, b) = (operand(n, 0), operand(n, 3));
    let sums = plus(
        integer_product(n, oriented(n, 0, a.codes), a.zero, oriented(n, 1, b.codes), b.zero),
        n.optional(6),
    );
    let y = sums.cast(DType::F32) * (a.scale * b.scale * n.float_or("alpha", 1.0));
    Ok(if n.optional(7).is_some() { requantized(n, y, 7) } else { y })
}

fn matmul_n_bits<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    /// The `accuracy_level` that lets the activations be bytes. A level is never a demand.
    const BYTES: i64 = 4;
    let allows_bytes = n.int("accuracy_level") == Some(BYTES);
    refuse_flags(n, &["weight_prepacked"])?;
    let [depth, width, block] =
        ["K", "N", "block_size"].map(|name| n.required(name, Node::count).map(Dim::from));
    let (depth, width, block, bits) = (depth?, width?, block?, n.count("bits").unwrap_or(4));
    ensure!(n, [2, 4, 8].contains(&bits), "codes of {bits} bits are not supported");
    let (a, blocks) = (n.input(0), depth.ceil_div(block));
    let rows = |x: Expr<'g>| x.reshape([width, Dim::from(-1)]);
    let codes = rows(n.input(1)).unpack_bits(bits).reshape([width, blocks, block]).cast(a.dtype());
    let zero = match n.optional(3).map(rows) {
        Some(packed) if packed.dtype() == DType::U8 => {
            packed.unpack_bits(bits).slice(1, 0, blocks).cast(a.dtype()).unsqueeze(2)
        }
        Some(zero) => zero.unsqueeze(2),
        None => a.scalar_like(f64::from(1 << (bits - 1))),
    };
    let weights = ((codes - zero) * rows(n.input(2)).unsqueeze(2)).flatten_from(1).slice(1, 0, depth);
    let has_whole_runs = [depth, block].iter().all(|size| size.exact_div(BlockFormat::VALUES).is_some());
    // Only weights are packed for an integer product, and without one the rounding would be a mere loss.
    let are_weights = [1, 2].iter().all(|&at| is_stored(n.input(at)));
    let a = match allows_bytes && has_whole_runs && are_weights && n.rounds_activations() {
        true => round_to_scaled_bytes(with_depth(a, depth).widen()).cast(a.dtype()),
        false => a,
    };
    Ok(plus(a.matmul(weights.transpose(0, 1)), n.optional(5)))
}

fn is_stored(x: Expr<'_>) -> bool {
    match x.definition() {
        Some((Op::View(_), source)) => is_stored(source[0]),
        definition => matches!(definition, Some((Op::Constant(_), _))),
    }
}

/// `a`, whose last size a run may have to check.
fn with_depth(a: Expr<'_>, depth: Dim) -> Expr<'_> {
    let mut shape = a.shape();
    shape.pop();
    shape.push(depth);
    a.coerce(&shape)
}

/// bitsandbytes' formats: blocks run through the whole matrix, and a byte's first code is in its high half.
fn matmul_bnb4<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    // It says only whether a gradient may be wanted.
    n.ignore(&["training_mode"]);
    ensure!(n, n.int("transB") != Some(0), "a `transB` of 0, which is for gradients, is not supported");
    let [depth, width, block] =
        ["K", "N", "block_size"].map(|name| n.required(name, Node::count).map(Dim::from));
    let (depth, width, block) = (depth?, width?, block?);
    let levels = match n.required("quant_type", Node::int)? {
        0 => std::array::from_fn(|code| if code < 8 { FP4_LEVELS[code] } else { -FP4_LEVELS[code - 8] }),
        1 => NF4_LEVELS,
        other => return Err(n.error(format!("its quant_type is {other}, and not 0 (FP4) or 1 (NF4)"))),
    };
    let table = n.g.weight("levels", Tensor::new(&[levels.len()], &levels).map_err(|error| n.error(error))?);
    let (a, count) = (n.input(0), width * depth);
    let shifts = (n.g.iota(2).flip(0) * 4).cast(DType::U8);
    let codes = ((n.input(1).flatten().unsqueeze(1) >> shifts) & 15).flatten().slice(0, 0, count);
    let scales = n.input(2).flatten().repeat_each(0, block).slice(0, 0, count);
    let weights = table.gather(0, codes).cast(a.dtype()) * scales;
    Ok(a.matmul(weights.reshape([width, depth]).transpose(0, 1)))
}

/// The levels of the FP4 codes that have no sign bit.
const FP4_LEVELS: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
/// Quantiles of the normal distribution, as the QLoRA paper gives them.
#[rustfmt::skip]
const NF4_LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];
