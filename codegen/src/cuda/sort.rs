//! Sorting as a kernel: each key counts the keys that go before it, and puts its position there.
//!
//! That is quadratic in the length of a row, but needs no scratch memory and is stable by construction.

use tensmith_ir::{BinaryOp, CompareOp, DType, Dim, Layer, ReduceOp, SortOrder, UnaryOp};
use tensmith_schedule::kernel::{Address, Affine, Instr, InstrKind, Reg, Store};
use tensmith_schedule::{Kernel, Operand};

/// Its buffers are the keys and the indices.
pub(super) fn kernel(keys: &Operand, dtype: DType, order: SortOrder, indices: &Operand) -> Kernel {
    let (mut body, last) = (Vec::new(), keys.layout.shape.len() - 1);
    let mut push = |dtype: DType, kind: InstrKind| {
        body.push(Instr { dtype, kind });
        Reg(body.len() - 1)
    };
    // The loop `last` runs over a row's keys, and the one after it over the keys that they meet.
    let along = |layout: &Layer, strides: [Dim; 2]| Affine {
        strides: [&layout.strides[..last], &strides].concat(),
        offset: layout.offset,
    };
    let counters = Layer { shape: Vec::new(), strides: vec![Dim::ZERO; last], offset: Dim::ZERO };
    let [(mine, my_position), (other, other_position)] = [[1, 0], [0, 1]].map(|steps| {
        let affine = along(&keys.layout, steps.map(|step| keys.layout.strides[last] * step));
        let key = push(dtype, InstrKind::Load(Address { buffer: 0, affine, indirect: None }));
        (
            push(dtype.widened(), InstrKind::Cast(key)),
            push(DType::I64, InstrKind::Index(along(&counters, steps.map(Dim::from)))),
        )
    });
    let [a, b] = if order == SortOrder::Ascending { [other, mine] } else { [mine, other] };
    let [goes_before, goes_after] = [(a, b), (b, a)].map(|(a, b)| {
        let is_less = push(DType::Bool, InstrKind::Compare(CompareOp::Lt, a, b));
        let [is_number, is_nan] = [(CompareOp::Eq, a), (CompareOp::Ne, b)]
            .map(|(op, x)| push(DType::Bool, InstrKind::Compare(op, x, x)));
        let is_below_nan = push(DType::Bool, InstrKind::Binary(BinaryOp::And, is_number, is_nan));
        push(DType::Bool, InstrKind::Binary(BinaryOp::Or, is_less, is_below_nan))
    });
    let is_earlier = push(DType::Bool, InstrKind::Compare(CompareOp::Lt, other_position, my_position));
    let may_stay = push(DType::Bool, InstrKind::Unary(UnaryOp::Not, goes_after));
    let counts = push(DType::Bool, InstrKind::Select(is_earlier, may_stay, goes_before));
    let counts = push(DType::I64, InstrKind::Cast(counts));
    let place = push(DType::I64, InstrKind::Reduce(ReduceOp::Sum, counts));
    let stride = push(
        DType::I64,
        InstrKind::Index(Affine { strides: vec![Dim::ZERO; last + 2], offset: indices.layout.strides[last] }),
    );
    let indirect = Some(push(DType::I64, InstrKind::Binary(BinaryOp::Mul, place, stride)));
    let address = Address { buffer: 1, affine: along(&indices.layout, [Dim::ZERO; 2]), indirect };
    Kernel {
        parallel: keys.layout.shape.clone(),
        serial: vec![keys.layout.shape[last]],
        buffers: vec![dtype, DType::I64],
        body,
        stores: vec![Store { address, value: my_position, combine: None }],
    }
}
