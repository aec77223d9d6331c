use super::*;
use crate::text::parse;
use crate::{BinaryOp, Builder, DType, Scalar, dims};

#[test]
fn integer_arithmetic_wraps() {
    let cases = [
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

/// Each program is one expression over literals, and its value was worked out by hand.
#[test]
fn ops_give_the_values_that_their_definitions_state() {
    let cases = [
        ("round(f32([0.5, 1.5, -2.5]))", "f32([0, 2, -2])"),
        ("relu(f32([-1, -0.0, nan]))", "f32([0, -0.0, nan])"),
        ("gelu(f32([-inf, 0, 40, 1]))", "f32([nan, 0, 40, 0.8413447460685429])"),
        ("gelu_tanh(f32([1, -1]))", "f32([0.8411919906082768, -0.15880800939172324])"),
        ("maximum(f32([-0.0, 1, nan]), [0, nan, 1])", "f32([0, nan, nan])"),
        ("i8(f32([-1.9, 300, nan]))", "i8([-1, 127, 0])"),
        ("bitcast(f32([1, -2]), u32)", "u32([1065353216, 3221225472])"),
        ("sum(f16([2048, 1, 1]))", "f16([2050])"),
        ("sum(i8([[100, 100], [1, 2]]), [1], false)", "i8([-56, 3])"),
        ("max(constant(f32[2, 0], []), [1])", "f32([[-inf], [-inf]])"),
        ("mean(f32([[1, 2], [3, 6]]), [0])", "f32([[2, 4]])"),
        ("cumprod(i32([[1, 2], [3, 4]]), 0)", "i32([[1, 2], [3, 8]])"),
        ("argsort(f32([0, nan, -0.0, -1]))", "[3, 0, 2, 1]"),
        ("argsort(f32([0, nan, -0.0, 1]), descending = true)", "[1, 3, 0, 2]"),
        ("gather(f32([[1, 2], [3, 4]]), [[-1], [0]], 1)", "f32([[2], [3]])"),
        ("scatter(f32([1, 2, 3]), [0, 0, -1], [4, 5, 6])", "f32([5, 2, 6])"),
        ("scatter(f32([1, 2, 3]), [0, 0], [4, 5], combine = sum)", "f32([10, 2, 3])"),
        ("concat(u8([[1], [2]]), [[3, 4], [5, 6]], axis = 1)", "u8([[1, 3, 4], [2, 5, 6]])"),
        ("pad(u8([[1, 2]]), 9, [1, 0], [0, 1])", "u8([[9, 9, 9], [1, 2, 9]])"),
        ("update(u8([[1, 2], [3, 4]]), [[7], [8]], 1, 1)", "u8([[1, 7], [3, 8]])"),
        ("matmul(i8([[-100, 2]]), u8([[200], [1]]), out = i32)", "i32([[-19998]])"),
        ("f32([[[1, 2]], [[3, 4]]]) @ [[[1], [1]], [[2], [0]]]", "f32([[[3]], [[6]]])"),
        ("relu(addmm([-10, 2], f32([[1, 4], [3, 8]]), [[1, 0], [0, 1]], 2, 0.5))", "f32([[0, 9], [1, 17]])"),
        ("addmm([nan, inf], f32([[1, 2]]), [[1, 0], [0, 1]], beta = 0)", "f32([[1, 2]])"),
        ("conv(f32([[[1], [2], [3], [4]]]), [[[1], [10]]], [2], [2], [1], [1])", "f32([[[20], [42]]])"),
        ("conv(f32([[[1, 2], [3, 4]]]), [[[1], [1]], [[10], [100]]], groups = 2)", "f32([[[4, 420]]])"),
        ("softmax(f32([[5, 5], [0, -inf], [-inf, -inf]]))", "f32([[0.5, 0.5], [1, 0], [nan, nan]])"),
        ("log_softmax(f32([3, 3]))", "f32([-log(2), -log(2)])"),
        ("layer_norm(f32([1, 7]), epsilon = 7)", "f32([-0.75, 0.75])"),
        ("rms_norm(f32([1, 7]), epsilon = 0)", "f32([0.2, 1.4])"),
        ("attention(f32([[[0], [0]]]), [[[1], [2]]], [[[2], [4]]], causal = true)", "f32([[[2], [3]]])"),
        ("attention(f32([[[1]], [[1]]]), [[[1], [2]]], [[[2], [4]]], -1e30)", "f32([[[3]], [[3]]])"),
        (
            "attention(f32([[[1]]]), [[[nan], [2]]], [[[2], [4]]], [2, 0], scale = 1, mask_fills = true)",
            "f32([[[3]]])",
        ),
        ("attention(f32([[[1]]]), [[[1], [2]]], [[[2], [4]]], -inf, zero_nan_rows = true)", "f32([[[0]]])"),
    ];
    for (expression, value) in cases {
        let graph = parse(&format!("fn main() {{ return {expression}, {value} }}")).unwrap();
        let outputs = run(&graph, &[]).unwrap().outputs;
        let comparison = compare_tensors(&outputs[0], &outputs[1], Tolerance::Exact);
        assert!(comparison.agrees(), "{expression}: {comparison}");
    }
}

#[test]
fn loops_bind_sizes_and_state_is_updated() {
    let source = "fn main(x: i64[n], total: i64[]) where k in 0..=9 {
      grown: i64[m], firsts: i64[trips, 1] = loop(9, true, x, carried = 1) (i: i64[], v: i64[len]) {
        return i < 1, concat(v, slice(v, 0, 0, 1) + 10), slice(v, 0, len - 1, 1)
      }
      count = bind_dim(m - 1, k)
      next total = total + sum(iota(k), keep = false)
      return grown, firsts
    }";
    let inputs = [Tensor::new(&[2], &[1i64, 2]).unwrap(), Tensor::new(&[], &[100i64]).unwrap()];
    let outcome = run(&parse(source).unwrap(), &inputs).unwrap();
    let results = format!("{:?} {:?}", outcome.outputs, outcome.states);
    assert_eq!(results, "[i64[4] [1, 2, 11, 11], i64[2, 1] [2, 11]] [i64[] [103]]");
}

#[test]
fn a_run_that_breaks_a_limit_is_refused_by_name() {
    let cases = [
        ("(x: f32[n]) { require n <= 2 return x }", "node `require` needs n <= 2, but n = 3"),
        ("(x: f32[n]) { y = slice(x, 0, 1, 3) return y }", "node `y` needs 0 <= n - 4, but n = 3"),
        (
            "(x: f32[n]) { y = take(x, [0, 3]) return y }",
            "node `y`: the index 3 is out of range for an axis of size 3",
        ),
        ("(x: f32[n]) { y = 7 % iota(n) return y }", "node `y`: an integer is divided by zero"),
        (
            "(x: f32[n]) where n in 4.. { return x }",
            "input `x`: `n` is 3, outside its limits of 4 to 281474976710656",
        ),
        ("(x: f16[3]) { return x }", "input `x`: expected f16[3], but found f32[3]"),
    ];
    for (function, message) in cases {
        let graph = parse(&format!("fn main{function}")).unwrap();
        assert_eq!(
            run(&graph, &[Tensor::zeros(DType::F32, &[3]).unwrap()]).unwrap_err().to_string(),
            message
        );
    }
}

#[test]
fn only_what_rounding_can_explain_is_excused() {
    let graph = parse("fn main(x: f32[2]) { return (x + 1e6) - 1e6, floor(x * 10), -x }").unwrap();
    let inputs = [Tensor::new(&[2], &[0.3f32, 0.77]).unwrap()];
    let cases = [
        (0, [0.3, 0.77], true),
        (0, [0.3, 9.0], false),
        (1, [2.0, 7.0], true),
        (1, [3.0, 8.0], false),
        (2, [-0.3, -0.7700001], false),
    ];
    for (output, elements, is_excused) in cases {
        let mut reference = Reference::new(&graph, &inputs).unwrap();
        let mut outputs = reference.expected().to_vec();
        outputs[output] = Tensor::new::<f32>(&[2], &elements).unwrap();
        assert_eq!(reference.first_wrong(&outputs, 0.0).is_none(), is_excused, "{elements:?}");
    }
}
