//! Writes the function for a product of `f32` by narrower weights, which cuBLASLt does not take.

use tensmith_ir::schedule::{Destination, MatMulCall};
use tensmith_ir::{BlockFormat, DType, Dim, Schedule};

use super::{Call, Function, SizeNames, div_ceil, scalar};

/// The call, if `b` is narrower than `a`. It is then one matrix, and there is no scale and no bias.
pub(super) fn call(call: &MatMulCall, schedule: &Schedule) -> Option<Call> {
    let (MatMulCall { a, b, activation, .. }, Destination::Memory(out)) = (call, &call.out) else {
        return None;
    };
    let dtypes = [out, a, b].map(|operand| schedule.buffers[operand.buffer.0].dtype);
    let ([batch @ .., m, k], [.., stored, n]) = (&a.layout.shape[..], &b.layout.shape[..]) else {
        return None;
    };
    let element = match dtypes[2] {
        dtype if dtype == dtypes[1] => return None,
        DType::U8 => BlockFormat::of_row(*k, *stored)?.name(),
        dtype => dtype.name(),
    };
    let (count, rank) = (Dim::product(batch), batch.len() + 2);
    let [a_layout, b_layout] = [&a.layout, &b.layout]
        .map(|layout| [layout.offset, layout.strides[rank - 2], layout.strides[rank - 1]]);
    let rest = [out.layout.offset, a.layout.as_factor()?.stride, count, *m, *n, *k];
    let sizes = SizeNames::among(a_layout.into_iter().chain(b_layout).chain(rest));

    let matrix = |data: String, layout: [Dim; 3]| {
        let [offset, row_stride, col_stride] = layout.map(|dim| sizes.of(dim));
        format!("{{{data} + {offset}, {row_stride}, {col_stride}}}")
    };
    let [offset, a_step, shape @ ..] = rest.map(|dim| sizes.of(dim));
    let text = format!(
        "({}) {{\n  follow_last_launch();\n  \
         multiply_narrow<{element}>(b0 + {offset}, {}, {a_step}, {}, {}, {});\n}}\n",
        sizes.parameters(dtypes.into_iter().zip([true, false, false])).join(", "),
        matrix("b1".into(), a_layout),
        matrix(format!("(const {element}*)b2"), b_layout),
        shape.join(", "),
        scalar::activation(*activation),
    );
    Some(Call {
        function: Function {
            header: "narrow.cuh",
            text,
            block_threads: 128,
            shared_bytes: 0,
            has_checks: false,
        },
        buffers: vec![out.buffer, a.buffer, b.buffer],
        sizes: sizes.0,
        blocks: div_ceil(count * *m, 8) * div_ceil(*n, 16),
    })
}
