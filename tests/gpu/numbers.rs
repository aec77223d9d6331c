//! The GPU's results are the interpreter's, or the CPU's where those would take too long.

use tensmith::{DType, Numerics, Options, Program, Scalar, Tensor, TensorRef};

use crate::programs::{PRODUCTS, PROGRAMS, SIZES, on_gpu, text};
use crate::{Test, compile};

pub const TESTS: &[Test] = tests![
    programs_agree_with_the_interpreter,
    every_main_loop_agrees_with_the_cpu,
    an_epilogue_gets_the_unrounded_sum,
    only_approximate_numerics_lose_the_precision_of_f32,
    the_error_of_a_sum_does_not_grow_with_its_length,
    epilogues_keep_nan,
    an_infinite_weight_meets_no_padding,
];

fn verify(program: &Program, what: &str) -> Result<(), String> {
    let inputs = program.sample_inputs(1).unwrap();
    let verification = program.verify(&inputs.as_inputs()).map_err(|error| format!("{what}: {error}"))?;
    if verification.matches() { Ok(()) } else { Err(format!("{what}: {verification}")) }
}

fn programs_agree_with_the_interpreter() {
    let check = |(name, program): &(&str, &str)| {
        let mut faults = Vec::new();
        for dtype in ["f32", "bf16", "f16"] {
            let (text, mut compiled) = (text(program, dtype), Vec::new());
            let options =
                SIZES.map(|size| on_gpu().typical_dim("n", size)).into_iter().chain([on_gpu().dim("n", 128)]);
            for (position, options) in options.enumerate() {
                compiled.push(compile(&text, &options));
                faults.extend(
                    verify(&compiled[position], &format!("{name} on {dtype}, size {position}")).err(),
                );
            }
        }
        faults
    };
    assert_no_faults(PROGRAMS, check);
}

/// Checks each case on a thread of its own, and reports all that is wrong.
pub fn assert_no_faults<Case: Sync>(cases: &[Case], check: impl Fn(&Case) -> Vec<String> + Sync) {
    let faults: Vec<String> = std::thread::scope(|scope| {
        let threads: Vec<_> = cases.iter().map(|case| scope.spawn(|| check(case))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// `‖actual - expected‖ / ‖expected‖`, and the largest difference over the largest magnitude.
pub fn errors(actual: &Tensor, expected: &Tensor) -> [f64; 2] {
    let (mut squares, mut peaks) = ([0.0; 2], [0f64; 2]);
    for (actual, expected) in actual.iter().zip(expected.iter()) {
        let pair = [(actual.to_f64() - expected.to_f64()).abs(), expected.to_f64().abs()];
        (0..2).for_each(|side| {
            (squares[side], peaks[side]) =
                (squares[side] + pair[side] * pair[side], peaks[side].max(pair[side]))
        });
    }
    [(squares[0] / squares[1]).sqrt(), peaks[0] / peaks[1]]
}

/// These are too large for the interpreter, so the CPU is the reference.
fn every_main_loop_agrees_with_the_cpu() {
    let check = |&(dtype, _, program): &(&str, &str, &str)| {
        let [gpu, cpu] = [on_gpu(), Options::new()].map(|options| compile(&text(program, dtype), &options));
        let inputs = cpu.sample_inputs(1).unwrap();
        let run = |program: &Program| program.run(&inputs.as_inputs()).unwrap();
        let [actual, again, expected] = [&gpu, &gpu, &cpu].map(run);
        let tolerance = if dtype == "f32" { 1e-5 } else { 5e-3 };
        let fault = |(name, actual): (&str, &Tensor)| {
            let [overall, worst] = errors(actual, &expected[name]);
            let repeats = actual.bytes() == again[name].bytes();
            let is_right = overall < tolerance && worst < 4.0 * tolerance && repeats;
            (!is_right)
                .then(|| format!("{program}: {name} is off by {overall} and {worst}; repeats: {repeats}"))
        };
        actual.iter().filter_map(fault).collect()
    };
    assert_no_faults(PRODUCTS, check);
}

/// Each sum is 257, which `bf16` would round to 256.
fn an_epilogue_gets_the_unrounded_sum() {
    for rows in [8, 4096] {
        let text = format!("fn main(a: bf16[{rows}, 264], b: bf16[264, 1024]) {{ return abs(a @ b - 256) }}");
        let element = |is_one: bool| Scalar::from_f64(DType::BF16, f64::from(is_one));
        let a = Tensor::from_fn(DType::BF16, &[rows, 264], |at| element(at % 264 < 257)).unwrap();
        let b = Tensor::from_fn(DType::BF16, &[264, 1024], |_| element(true)).unwrap();
        let outputs = compile(&text, &on_gpu()).run(&[("a", a.as_ref()), ("b", b.as_ref())]).unwrap();
        assert!(outputs["output"].iter().all(|element| element.to_f64() == 1.0), "with {rows} rows");
    }
}

fn only_approximate_numerics_lose_the_precision_of_f32() {
    // The library has the one activation, and not the other.
    for activation in ["gelu_tanh", "gelu"] {
        let text = &format!(
            "fn main(c: f32[256], a: f32[256, 256], b: f32[256, 256]) {{ return {activation}(addmm(c, a, b, 0.05)) }}"
        );
        let cpu = compile(text, &Options::new());
        let inputs = cpu.sample_inputs(1).unwrap();
        let expected = cpu.run(&inputs.as_inputs()).unwrap();
        let error = |numerics| {
            errors(
                &compile(text, &on_gpu().numerics(numerics)).run(&inputs.as_inputs()).unwrap()["output"],
                &expected["output"],
            )[0]
        };
        let errors = [error(Numerics::Finite), error(Numerics::Approximate)];
        assert!(errors[0] < 2e-6 && (2e-5..2e-3).contains(&errors[1]), "{activation}: {errors:?}");
    }
}

fn the_error_of_a_sum_does_not_grow_with_its_length() {
    let x = vec![0.1f32; 1 << 22];
    let program = compile("fn main(x: f32[n]) { return total = sum(x), running = cumsum(x) }", &on_gpu());
    let sums = program.run(&[("x", TensorRef::new(&[x.len()], &x).unwrap())]).unwrap();
    for sum in [sums["total"].at(0), sums["running"].at(x.len() - 1)] {
        approx::assert_relative_eq!(sum.to_f64(), 0.1 * x.len() as f64, max_relative = 1e-6);
    }
}

fn epilogues_keep_nan() {
    let mut lost = Vec::new();
    for (dtype, size) in [DType::F32, DType::BF16, DType::F16]
        .into_iter()
        .flat_map(|dtype| [3, 64, 1024].map(|size| (dtype, size)))
    {
        let program =
            "c: T[n], a: T[n, n]) { return relu(a @ a), relu(addmm(c, a, a, 2.0)), gelu_tanh(addmm(c, a, a))";
        let nan =
            |shape: &[usize]| Tensor::from_fn(dtype, shape, |_| Scalar::from_f64(dtype, f64::NAN)).unwrap();
        let (c, a) = (nan(&[size]), nan(&[size, size]));
        let outputs = compile(&text(program, dtype.name()), &on_gpu())
            .run(&[("c", c.as_ref()), ("a", a.as_ref())])
            .unwrap();
        lost.extend(
            outputs
                .iter()
                .filter(|(_, tensor)| !tensor.at(1).to_f64().is_nan())
                .map(|(name, _)| format!("{name} of {dtype}[{size}]")),
        );
    }
    assert!(lost.is_empty(), "{lost:?}");
}

/// The first tap of the first output channel is infinite. Times the padding, it would be NaN.
fn an_infinite_weight_meets_no_padding() {
    for (dtype, stride) in [(DType::F32, 1), (DType::F32, 2), (DType::BF16, 1), (DType::F16, 2)] {
        let program = format!(
            "x: T[2, 19, 20, 32], w: T[32, 32, 3, 3]) {{ return conv_transposed(x, w, strides = [{stride}, {stride}]) + 1"
        );
        let number = |value: f64| Scalar::from_f64(dtype, value);
        let x = Tensor::from_fn(dtype, &[2, 19, 20, 32], |_| number(0.125)).unwrap();
        let w =
            Tensor::from_fn(dtype, &[32, 32, 3, 3], |at| number(if at == 0 { f64::INFINITY } else { 1.0 }));
        let inputs = [("x", x.as_ref()), ("w", w.as_ref().unwrap().as_ref())];
        let verification = compile(&text(&program, dtype.name()), &on_gpu()).verify(&inputs).unwrap();
        assert!(verification.matches(), "{dtype} by {stride}: {verification}");
    }
}
