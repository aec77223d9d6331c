//! Sorts, scans and reductions at the lengths where their methods change.

use tensmith::{DType, Options, Scalar, Tensor, TensorRef};

use crate::numbers::{assert_no_faults, errors};
use crate::programs::{on_gpu, text};
use crate::{Test, compile};

pub const TESTS: &[Test] = tests![
    sorts_are_stable_at_every_length,
    scans_and_reductions_agree_with_the_cpu,
    a_running_product_stays_in_range_if_it_does_in_order,
];

/// Each runs with `n` at each of [`LENGTHS`], both fixed and left open.
#[rustfmt::skip]
pub const ROWS: &[(&str, &str)] = &[
    ("f32", "x: T[3, n]) { return cumsum(abs(x))"),
    ("bf16", "x: T[2, n]) { return flip(cumsum(abs(flip(x, 1))), 1)"),
    ("f16", "x: T[n, 3]) { return cummax(x, 0)"),
    ("i64", "x: T[n]) { return cumsum(x) * 2"),
    ("f64", "x: T[2, n]) { return cumprod(1 + x / 4096)"),
    ("f32", "x: T[2, n]) { return layer_norm(x) + softmax(x)"),
    ("f32", "x: T[3, n, 2]) { return mean(x * x, [0, 1]) + max(x)"),
];
const LENGTHS: [usize; 5] = [1, 19, 1000, 20_011, 140_009];

fn sorts_are_stable_at_every_length() {
    const SPECIAL: [f64; 6] = [f64::NAN, -0.0, 0.0, f64::INFINITY, f64::NEG_INFINITY, -f64::NAN];
    let dtypes = [DType::F32, DType::BF16, DType::F64, DType::I8, DType::U64, DType::Bool];
    assert_no_faults(&dtypes, |&dtype| {
        let program = "x: T[m, n]) { return up = argsort(x), down = argsort(transpose(x), 0, descending = true), top = slice(argsort(flip(x, 1)), 1, 0, min(n, 50))";
        let [gpu, cpu] =
            [on_gpu(), Options::new()].map(|options| compile(&text(program, dtype.name()), &options));
        // There are many ties, and every special value.
        let key = |at: usize| match at.wrapping_mul(2_654_435_761) % 1009 {
            special @ ..6 => Scalar::from_f64(dtype, SPECIAL[special]),
            other => Scalar::from_f64(dtype, other as f64 / 4.0 - 120.0),
        };
        let shapes = [[2, 0], [700, 5], [30, 201], [3, 4096], [2, 4097], [2, 16_385], [1, 70_001]];
        let check = |shape: [usize; 2]| {
            let x = Tensor::from_fn(dtype, &shape, key).unwrap();
            let [actual, expected] = [&gpu, &cpu].map(|program| program.run(&[("x", x.as_ref())]).unwrap());
            let agree =
                ["up", "down", "top"].into_iter().all(|name| actual[name].bytes() == expected[name].bytes());
            (!agree).then(|| format!("{dtype}{shape:?}"))
        };
        shapes.into_iter().filter_map(check).collect()
    });
}

fn scans_and_reductions_agree_with_the_cpu() {
    assert_no_faults(ROWS, |&(dtype, program)| {
        let text = text(program, dtype);
        let tolerance = if dtype.ends_with("16") { 5e-3 } else { 1e-5 };
        let mut faults = Vec::new();
        // Planned for long rows, it must still be right for short ones.
        let open = compile(&text, &on_gpu().typical_dim("n", 1 << 18));
        for length in LENGTHS {
            let cpu = compile(&text, &Options::new().dim("n", length));
            let inputs = cpu.sample_inputs(1).unwrap();
            let expected = cpu.run(&inputs.as_inputs()).unwrap();
            for gpu in [&open, &compile(&text, &on_gpu().dim("n", length))] {
                let [actual, again] = [(); 2].map(|()| gpu.run(&inputs.as_inputs()).unwrap());
                let [_, worst] = errors(&actual["output"], &expected["output"]);
                let is_right = worst < tolerance || actual["output"].bytes() == expected["output"].bytes();
                if !is_right || actual["output"].bytes() != again["output"].bytes() {
                    faults.push(format!("{program} at {length}: off by {worst}, or does not repeat"));
                }
            }
        }
        faults
    });
}

/// The product of the factors after a row's first overflows, or underflows.
fn a_running_product_stays_in_range_if_it_does_in_order() {
    let program = compile("fn main(x: f32[2, n]) { return cumprod(x) }", &on_gpu());
    let rows = [(0.0, 2.0, 3000), (2f32.powi(120), 0.5, 240)];
    let factors = |(first, next, count): (f32, f32, usize)| {
        (0..3001).map(move |at| {
            if at == 0 {
                first
            } else if at <= count {
                next
            } else {
                1.0
            }
        })
    };
    let x: Vec<f32> = rows.into_iter().flat_map(factors).collect();
    let outputs = program.run(&[("x", TensorRef::new(&[2, 3001], &x).unwrap())]).unwrap();
    assert_eq!(outputs["output"].at(3000).to_f64(), 0.0);
    assert_eq!(outputs["output"].at(6001).to_f64(), 0.5f64.powi(120));
}
