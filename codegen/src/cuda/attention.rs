//! Writes the function that finds each block's head, and hands it to `attention.cuh`.

use tensmith_ir::schedule::{AttentionCall, Operand};
use tensmith_ir::{BlockFormat, DType, Dim, Numerics, Scalar, Schedule};

use super::{Call, Function, SizeNames, div_ceil, scalar};

/// The call, if the sizes of a key and of a value are constants.
pub(super) fn call(call: &AttentionCall, schedule: &Schedule) -> Option<Call> {
    let AttentionCall { q, k, v, mask, spec, out } = call;
    let (rank, dtype) = (q.layout.shape.len(), schedule.buffers[q.buffer.0].dtype);
    let (heads, queries, keys) = (rank - 3, q.layout.shape[rank - 2], k.layout.shape[rank - 2]);
    let dtype_of = |operand: &Operand| schedule.buffers[operand.buffer.0].dtype;
    let element = |operand: &Operand| match dtype_of(operand) {
        DType::U8 => BlockFormat::Q8_0.name(),
        dtype => dtype.name(),
    };
    let [depth, width] =
        [q, out].map(|operand| operand.layout.shape[rank - 1].as_const().map(|size| size.max(0) as usize));
    let (depth, width) = (depth?, width?);
    // The matrix units take the weights as half floats, which is a rounding that the interpreter lacks.
    let (method, block_queries, shared_bytes) = if dtype.is_half() && schedule.numerics > Numerics::Exact {
        let pitch = |size: usize| size.max(1).next_multiple_of(16) + 8;
        let mask_pitch = if mask.is_some() { pitch(64) } else { 0 };
        ("attend_in_matrix_units", 64, 64 * (2 * pitch(depth) + pitch(width) + mask_pitch) * 2)
    } else {
        ("attend_in_f32", 32, 32 * (32 + 2 * depth + 1 + width.max(1).next_multiple_of(32)) * 4)
    };

    let operands: Vec<&Operand> = [out, q, k, v].into_iter().chain(mask).collect();
    let layouts = operands.iter().map(|operand| &operand.layout);
    let sizes = SizeNames::among(
        layouts.flat_map(|at| at.shape.iter().chain(&at.strides).chain([&at.offset])).copied(),
    );
    let count = |dim: Dim| sizes.of(if dim == Dim::ZERO { Dim::ONE } else { dim });
    let parameters = sizes.parameters(
        operands.iter().enumerate().map(|(position, operand)| (dtype_of(operand), position == 0)),
    );
    let mut text =
        format!("({}) {{\n  follow_last_launch();\n  u32 rest = blockIdx.x;\n", parameters.join(", "));
    // The last queries see the most keys under a causal mask, so they start first.
    text += &format!(
        "  const i64 tiles = ({} + {}) / {block_queries}, tile = tiles - 1 - peel(rest, tiles);\n",
        count(queries),
        block_queries - 1
    );
    for axis in (0..=heads).rev() {
        text += &format!("  const i64 c{axis} = peel(rest, {});\n", count(q.layout.shape[axis]));
    }
    text += &format!(
        "  const i64 group = c{heads} * {} / {};\n",
        count(k.layout.shape[heads]),
        count(q.layout.shape[heads])
    );
    let rows = |(position, operand): (usize, &&Operand)| {
        let counter = |axis: usize| {
            if axis == heads && matches!(position, 2 | 3) { "group".into() } else { format!("c{axis}") }
        };
        let start = sizes.sum(
            operand.layout.offset,
            (0..=heads).map(|axis| (counter(axis), operand.layout.strides[axis])),
        );
        let cast = if dtype_of(operand) == DType::U8 { "(const q8_0*)" } else { "" };
        format!(
            "      {{{cast}b{position} + ({start}), {}, {}}},\n",
            sizes.of(operand.layout.strides[rank - 2]),
            sizes.of(operand.layout.strides[rank - 1])
        )
    };
    let scale = scalar::constant(Scalar::from_f64(DType::F32, spec.scale.get()));
    text += &format!(
        "  const Head<{dtype}, {}, {}, {depth}, {width}, {}, {}, {}, {}> head{{\n",
        element(k),
        element(v),
        mask.is_some(),
        spec.causal,
        spec.zero_nan_rows,
        spec.mask_fills
    );
    text += &format!("      {}, {}, {scale},\n", sizes.of(queries), sizes.of(keys));
    text += &operands.iter().enumerate().map(rows).collect::<String>();
    text += &format!("  }};\n  {method}(head, tile * {block_queries});\n}}\n");

    Some(Call {
        function: Function {
            header: "attention.cuh",
            text,
            block_threads: 128,
            shared_bytes: shared_bytes as u32,
            has_checks: false,
        },
        buffers: operands.iter().map(|operand| operand.buffer).collect(),
        blocks: Dim::product(&q.layout.shape[..=heads]) * div_ceil(queries, block_queries),
        sizes: sizes.0,
    })
}
