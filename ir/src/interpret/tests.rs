use super::*;
use crate::{BinaryOp, Builder, DType, Scalar, dims};

#[test]
fn integer_arithmetic_is_total() {
    let cases = [
        (BinaryOp::Div, DType::I32, 7, 0, 0),
        (BinaryOp::Div, DType::I8, -128, -1, -128),
        (BinaryOp::Rem, DType::I32, -7, 2, -1),
        (BinaryOp::Mul, DType::U64, u64::MAX.into(), u64::MAX.into(), 1),
        (BinaryOp::Shl, DType::U8, 1, 8, 0),
        (BinaryOp::Shl, DType::I64, 1, -1, 0),
        (BinaryOp::Shr, DType::I16, -5, 99, -1),
    ];
    for (op, dtype, a, b, expected) in cases {
        let result = binary(op, Scalar::from_int(dtype, a), Scalar::from_int(dtype, b));
        assert_eq!(result.as_int(), Some(expected), "{op:?}({a}, {b})");
    }
}

#[test]
fn a_tolerance_never_excuses_a_misplaced_nan_or_infinity() {
    let (nan, inf, loose) = (f32::NAN, f32::INFINITY, Tolerance::of(DType::F32));
    let cases = [
        ([1.0, nan], [1.0, -nan], Tolerance::Exact, true),
        ([1.0, 0.0], [1.0, -0.0], Tolerance::Exact, false),
        ([1.0, 1e-6], [1.0, -0.0], loose, true),
        ([1.1, 1e30], [1.0, 1e30], loose, false),
        ([1.0, nan], [1.0, 1.0], loose, false),
        ([1.0, 3e38], [1.0, inf], loose, false),
        ([1.0, -inf], [1.0, inf], loose, false),
    ];
    for (actual, expected, tolerance, agrees) in cases {
        let [a, e] = [actual, expected].map(|elements| Tensor::new(&[2], &elements).unwrap());
        assert_eq!(compare_tensors(&a, &e, tolerance).agrees(), agrees, "{a:?} and {e:?}");
    }
}

#[test]
fn sampled_inputs_are_valid_indices_and_keep_their_strides() {
    let g = Builder::new();
    let ids = g.input("ids", DType::I32, dims!["n", 50]);
    let table = g.strided_input("table", DType::F32, &dims![3, 2], &dims![1, 0]);
    g.output("y", table.take(0, ids.cast(DType::I64)));
    let graph = g.finish().unwrap();
    let inputs = sample_inputs(&graph, &graph.typical_sizes(&[]), 1, Values::Hostile).unwrap();
    assert_eq!(inputs[1].at(0), inputs[1].at(1));
    assert_eq!(run(&graph, &inputs).unwrap().outputs[0].shape(), [1, 50, 2]);
}
