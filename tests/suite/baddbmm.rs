//! The rewrite of `act(baddbmm(bias, a, b))` into `act(beta * bias + alpha * bmm(a, b))`, and its guards.
//!
//! Each case holds the numbers to a plain loop written here, says what became of the rule, and snapshots the
//! numbers, the schedule and the generated code.

use approx::assert_abs_diff_eq;
use tensmith::{DType, Device, Listing, Options, Processor, Scalar, Tensor, TensorRef, Tensors};

use crate::harness::{compile, numbers, snapshot};

/// The batch, rows, depth and columns of every case but the one by hand.
const SIZES: [usize; 4] = [2, 3, 4, 5];

#[derive(Clone, Copy)]
enum Verdict {
    Kept,
    /// By this guard, with this in its reason.
    Refused(&'static str, &'static str),
}

type RowFunction = fn(&[f64]) -> Vec<f64>;

#[derive(Clone)]
struct Case {
    /// `baddbmm`, or `addmm`, which has no batch axis.
    op: &'static str,
    dtype: &'static str,
    /// The type of the input `c`, and the bias as an expression of it.
    bias: (&'static str, &'static str),
    alpha: f64,
    beta: f64,
    /// The output as an expression of the product `y`, and the same for one row of it.
    consumer: (&'static str, RowFunction),
    options: Options,
}

fn gelu_on_gpu() -> Case {
    let gelu = |row: &[f64]| row.iter().map(|y| 0.5 * y * (1.0 + libm::erf(y / 2f64.sqrt()))).collect();
    let (bias, options) = (("f32[2, 1, 5]", "c"), Options::new().device(Device::soft()));
    Case { op: "baddbmm", dtype: "f32", bias, alpha: 1.0, beta: 1.0, consumer: ("gelu(y)", gelu), options }
}

fn relu_on_gpu() -> Case {
    Case { consumer: ("relu(y)", |row| row.iter().map(|y| y.max(0.0)).collect()), ..gelu_on_gpu() }
}

fn half(dtype: &'static str, bias: (&'static str, &'static str), options: Options) -> Case {
    Case { dtype, bias, options, ..relu_on_gpu() }
}

/// Checks a case, and returns the kind of each launch that is not a copy between devices.
#[track_caller]
fn check(name: &str, case: Case, verdict: Verdict) -> Vec<&'static str> {
    let Case { op, dtype, bias: (bias_type, bias), alpha, beta, consumer: (consumer, consume), .. } = case;
    let [batch, rows, depth, columns] = SIZES;
    let (batch, lead) = if op == "addmm" { (1, String::new()) } else { (batch, format!("{batch}, ")) };
    let text = format!(
        "fn main(c: {bias_type}, a: {dtype}[{lead}{rows}, {depth}], b: {dtype}[{lead}{depth}, {columns}]) {{
           y = {op}({bias}, a, b, alpha = {alpha:?}, beta = {beta:?})
           out = {consumer}
           return out
         }}"
    );
    let program = compile(&text, &case.options);

    // Quarters, so that the operands are exact in every dtype. A bias that must not be read is NaN.
    let repeats_rows = bias_type.contains("strides");
    let element = |name: &str, at: usize| match name {
        "c" if beta == 0.0 => f64::NAN,
        "c" if repeats_rows => ((at / (rows * columns) * columns + at % columns) * 3 % 7) as f64 / 4.0,
        "c" => (at * 3 % 7) as f64 / 4.0,
        "a" => (at * 5 % 9) as f64 / 4.0 - 1.0,
        _ => (at * 7 % 11) as f64 / 4.0 - 1.25,
    };
    let fill = |(name, like): (&str, &Tensor)| {
        let tensor =
            Tensor::from_fn(like.dtype(), like.shape(), |at| Scalar::from_f64(DType::F64, element(name, at)));
        (name.to_owned(), tensor.unwrap())
    };
    let inputs: Tensors = program.sample_inputs(0).unwrap().iter().map(fill).collect();
    let actual = numbers(&program.run(&inputs.as_inputs()).unwrap()["out"]);

    let [a, b, c] = ["a", "b", "c"].map(|name| numbers(&inputs[name]));
    let mut expected = Vec::new();
    for (matrix, row) in (0..batch * rows).map(|row| (row / rows, row)) {
        let y = (0..columns).map(|column| {
            let product: f64 =
                (0..depth).map(|k| a[row * depth + k] * b[(matrix * depth + k) * columns + column]).sum();
            let bias_row = if c.len() == batch * rows * columns { row } else { matrix };
            let bias = c[(bias_row * columns + column) % c.len()];
            let bias = if case.bias.1.starts_with("sqrt") { bias.sqrt() } else { bias };
            alpha * product + if beta == 0.0 { 0.0 } else { beta * bias }
        });
        expected.extend(consume(&y.collect::<Vec<_>>()));
    }
    assert_abs_diff_eq!(actual[..], expected[..], epsilon = 1e-5);
    report(name, &program, &format!("unfuse_{op}_bias"), verdict, &actual)
}

#[track_caller]
fn report(
    name: &str,
    program: &tensmith::Program,
    rule: &str,
    verdict: Verdict,
    numbers: &[f64],
) -> Vec<&'static str> {
    let explanation = program.explain().unwrap();
    let counts = [explanation.fired(), explanation.kept()].map(|counts| counts.get(rule).copied());
    let refusal = explanation.refused().into_iter().find(|refused| refused.rule == rule);
    let outcome = match (verdict, refusal) {
        (Verdict::Kept, _) => {
            assert_eq!(counts, [Some(1); 2], "{explanation}");
            "fired and was kept".to_owned()
        }
        (Verdict::Refused(guard, reason), Some(refused)) => {
            assert_eq!((counts, &*refused.node, &*refused.guard), ([None; 2], "y", guard), "{explanation}");
            assert!(refused.reason.contains(reason), "{}", refused.reason);
            format!("was refused by {guard}: {}", refused.reason)
        }
        (Verdict::Refused(..), None) => panic!("{rule} was not refused\n{explanation}"),
    };

    // Three decimals are the same whatever the host's order of summation; adding 0 turns -0 into 0.
    let line = |row: &[f64]| {
        row.iter().map(|x| format!("{:8.3}", (x * 1e3).round() / 1e3 + 0.0)).collect::<String>()
    };
    let numbers: Vec<String> = numbers.chunks(SIZES[3]).map(line).collect();
    let [schedule, kernels] =
        [Listing::Schedule, Listing::Kernels].map(|stage| explanation.listing(stage).unwrap());
    snapshot(
        &format!("baddbmm_{name}"),
        &format!("{rule} {outcome}\n\nnumbers:\n{}\n\n{schedule}\n{kernels}", numbers.join("\n")),
    );
    explanation.launches().iter().map(|launch| launch.kind).filter(|&kind| kind != "copy").collect()
}

#[test]
fn a_standalone_product_keeps_its_bias() {
    let case = Case { consumer: ("y", <[f64]>::to_vec), ..gelu_on_gpu() };
    check("standalone", case, Verdict::Refused("users_pointwise(y)", "is an output of the graph"));
}

#[test]
fn gelu_leaves_a_product_and_one_kernel() {
    assert_eq!(check("gelu", gelu_on_gpu(), Verdict::Kept), ["matmul", "kernel"]);
}

#[test]
fn every_kind_of_bias_is_unfused() {
    let kinds = [
        ("stride_0_bias", ("f32[2, 3, 5] strides [5, 0, 1]", "c")),
        ("input_bias", ("f32[2, 3, 5]", "c")),
        ("lower_rank_bias", ("f32[5]", "sqrt(c)")),
        ("broadcast_bias", ("f32[2, 1, 5]", "sqrt(c)")),
    ];
    for (name, bias) in kinds {
        assert_eq!(
            check(name, Case { bias, ..relu_on_gpu() }, Verdict::Kept)[..].last_chunk(),
            Some(&["matmul", "kernel"])
        );
    }
}

#[test]
fn alpha_and_beta_survive() {
    assert_eq!(
        check("scaled_relu", Case { alpha: 0.8, beta: 0.2, ..relu_on_gpu() }, Verdict::Kept),
        ["matmul", "kernel"]
    );
}

#[test]
fn addmm_is_unfused_too() {
    let case = Case { op: "addmm", bias: ("f32[5]", "c"), alpha: 0.8, beta: 0.2, ..gelu_on_gpu() };
    assert_eq!(check("addmm", case, Verdict::Kept), ["matmul", "kernel"]);
}

#[test]
fn users_are_found_through_views() {
    check(
        "user_behind_view",
        Case { consumer: ("relu(reshape(y, [6, 5]))", relu_on_gpu().consumer.1), ..relu_on_gpu() },
        Verdict::Kept,
    );
}

#[test]
fn the_case_worked_by_hand() {
    let text = "fn main(bias: f32[2], a: f32[1, 2, 2], b: f32[1, 2, 2]) {
      y = baddbmm(bias, a, b, alpha = 2.0, beta = 0.5)
      out = relu(y)
      return out
    }";
    let program = compile(text, &Options::new().device(Device::soft()));
    // The product is [[1, 4], [3, 8]].
    let inputs = [
        ("a", TensorRef::new(&[1, 2, 2], &[1f32, 2.0, 3.0, 4.0]).unwrap()),
        ("b", TensorRef::new(&[1, 2, 2], &[1f32, 0.0, 0.0, 2.0]).unwrap()),
        ("bias", TensorRef::new(&[2], &[-10f32, 2.0]).unwrap()),
    ];
    let actual = numbers(&program.run(&inputs).unwrap()["out"]);
    assert_abs_diff_eq!(actual[..], [0.0, 9.0, 1.0, 17.0][..]);
    report("by_hand", &program, "unfuse_baddbmm_bias", Verdict::Kept, &actual);

    let explanation = program.explain().unwrap();
    snapshot("baddbmm_by_hand_clif", &explanation.listing(Listing::Clif(Processor::X86_64)).unwrap());
}

#[test]
fn on_the_cpu_the_consumer_is_the_epilogue() {
    let case = Case { options: Options::new(), ..gelu_on_gpu() };
    assert_eq!(check("cpu", case, Verdict::Refused("on_gpu", "cpu")), ["matmul"]);
}

#[test]
fn a_bias_computed_at_full_size_is_refused() {
    let case = Case { bias: ("f32[2, 3, 5]", "sqrt(c)"), ..relu_on_gpu() };
    check("full_size_bias", case, Verdict::Refused("bias_like(bias)", "computed at its full size"));
}

#[test]
fn a_reduction_among_the_users_is_refused() {
    let consume = |row: &[f64]| row.iter().map(|y| y.max(0.0) + row.iter().sum::<f64>()).collect();
    let case = Case { consumer: ("relu(y) + sum(y, [2], keep = true)", consume), ..relu_on_gpu() };
    check("reduction_user", case, Verdict::Refused("users_pointwise(y)", "feeds sum"));
}

#[test]
fn with_beta_0_the_bias_is_not_read() {
    check("beta_0", Case { beta: 0.0, ..gelu_on_gpu() }, Verdict::Refused("beta != 0", "0"));
}

#[test]
fn half_precision_stays_fused_unless_asked() {
    let (soft, refused) = (gelu_on_gpu().options, Verdict::Refused("may_unfuse_half(bias)", "round twice"));
    check("f16", half("f16", ("f16[5]", "c"), soft.clone()), refused);
    check("bf16", half("bf16", ("bf16[5]", "c"), soft.clone()), refused);
    check("bf16_unfused", half("bf16", ("bf16[5]", "c"), soft.unfuse_half()), Verdict::Kept);
}

#[test]
fn on_xpu_a_narrowed_bias_is_unfused() {
    let (narrowed, xpu) = (("f32[5]", "cast(c, bf16)"), Options::new().device(Device::soft_xpu()));
    let refused = Verdict::Refused("may_unfuse_half(bias)", "round twice");
    check("xpu_narrowed_bias", half("bf16", narrowed, xpu.clone()), Verdict::Kept);
    check("xpu_plain_bias", half("bf16", ("bf16[5]", "c"), xpu), refused);
    check("cuda_narrowed_bias", half("bf16", narrowed, gelu_on_gpu().options), refused);
}

#[test]
fn a_scale_does_not_move_an_overflow_into_the_call() {
    let run = |result: &str, [bias, a, b]: [f32; 3]| {
        let text = format!(
            "fn main(bias: f32[64, 64], a: f32[64, 1], b: f32[1, 64]) {{\n out = {result}\n return out }}"
        );
        let filled =
            |shape: &[usize], value| Tensor::new(shape, &vec![value; shape.iter().product()]).unwrap();
        let tensors =
            [("bias", filled(&[64, 64], bias)), ("a", filled(&[64, 1], a)), ("b", filled(&[1, 64], b))];
        let program = compile(&text, &Options::new().device(Device::soft()));
        numbers(&program.run(&tensors.each_ref().map(|(name, x)| (*name, x.as_ref()))).unwrap()["out"])[0]
    };
    let [large, larger] = [2f32.powi(63), 2f32.powi(64)];
    assert_eq!(run("addmm(bias, a * 0.125, b)", [0.0, larger, larger]), 2f64.powi(125));
    assert_eq!(run("addmm(bias, a, b) * 8.0", [-large * large, large, large]), 0.0);
    assert_eq!(run("addmm(bias * 1e-30, a, b, beta = 1e-30)", [1e38, 0.0, 0.0]).log10().round(), -22.0);
}
