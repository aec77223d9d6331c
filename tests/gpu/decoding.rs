//! What a decoder is made of: products by weights in every format, and a cache that grows.

use tensmith::{Listing, Model, Numerics, Options, Program, Tensor};

use crate::numbers::{assert_no_faults, errors};
use crate::programs::on_gpu;
use crate::{Test, compile};

pub const TESTS: &[Test] = tests![
    products_agree_with_the_cpu_for_any_number_of_rows,
    rows_of_any_size_fit_the_tensor_cores,
    rows_of_any_size_are_rounded_to_integers,
    a_recorded_graph_follows_a_growing_cache,
];
pub const PLANNING_TESTS: &[Test] = tests![few_rows_are_streamed_and_many_are_halved];

/// The left operand's dtype, the weights' columns and depth, and how `w` is stored.
const PRODUCTS: &[(&str, usize, usize, &str)] = &[
    ("f32", 2048, 2048, "cast(cast(w, f16), f32)"),
    ("f32", 1001, 8200, "cast(cast(w, f16), f32)"),
    ("f32", 1531, 576, "cast(cast(w, bf16), f32)"),
    ("f32", 3003, 2080, "dequantize(quantize(w, q4_0), q4_0)"),
    ("f32", 777, 8192, "dequantize(quantize(w, q4_0), q4_0)"),
    ("f32", 2501, 1056, "dequantize(quantize(w, q8_0), q8_0)"),
    ("f32", 4099, 2112, "dequantize(quantize(w, q4_0), q4_0)"),
    ("f32", 2501, 1088, "dequantize(quantize(w, q8_0), q8_0)"),
    ("f32", 2050, 1032, "w"),
    ("bf16", 1283, 3080, "cast(w, bf16)"),
];
const ROWS: [usize; 6] = [1, 3, 14, 0, 130, 700];

pub const CACHE: &str = "fn main(q: f16[2, n, 64], past: f16[2, p, 64]) {
    present = concat(past, q, axis = 1)
    return output = attention(q, present, present, causal = true), present
}";

pub fn with_cache(options: Options) -> Options {
    options.carry("present", "past").capacity(1300)
}

/// The program works out its weights, which is quicker than to draw them.
fn product(&(dtype, columns, depth, stored): &(&str, usize, usize, &str)) -> String {
    format!(
        "fn main(x: {dtype}[n, {depth}], r: {dtype}[n, {columns}]) {{
            at = reshape(iota({columns} * {depth}), [{columns}, {depth}])
            w = cast(at * at % 10007 % 251 - 125, f32) / 128
            return x @ transpose({stored}) + r
        }}"
    )
}

pub fn products() -> impl Iterator<Item = String> {
    PRODUCTS.iter().map(product)
}

pub fn approximately() -> Options {
    on_gpu().numerics(Numerics::Approximate)
}

fn few_rows_are_streamed_and_many_are_halved() {
    for case @ &(dtype, columns, depth, stored) in PRODUCTS {
        let steps = |options: &Options| {
            let planned = tensmith::explain(Model::parse(&product(case)).unwrap(), options).unwrap();
            planned.listing(Listing::Schedule).unwrap()
        };
        let (exact, approximate) = (steps(&on_gpu()), steps(&approximately()));
        assert!(exact.contains("by streaming") && !exact.contains("in half floats"), "{exact}");
        assert_eq!(approximate.contains("in half floats"), dtype == "f32" && stored != "w", "{approximate}");
        // With few columns, rounding the row takes longer than it saves.
        let is_rounded = stored.contains("quantize") && depth % 64 == 0 && columns > 1000;
        assert_eq!((exact.contains("in integers"), approximate.contains("in integers")), (false, is_rounded));
    }
}

fn products_agree_with_the_cpu_for_any_number_of_rows() {
    assert_no_faults(PRODUCTS, |case| {
        let text = product(case);
        let exact_tolerance = if case.0 == "f32" { 1e-5 } else { 5e-3 };
        let sides = [(on_gpu(), exact_tolerance), (approximately(), 5e-3)];
        let sides = sides.map(|(options, tolerance)| (compile(&text, &options), tolerance));
        let mut faults = Vec::new();
        for rows in ROWS {
            let cpu = compile(&text, &Options::new().dim("n", rows));
            let inputs = cpu.sample_inputs(1).unwrap();
            let run = |program: &Program| program.run(&inputs.as_inputs()).unwrap();
            let expected = run(&cpu);
            for (gpu, tolerance) in &sides {
                let [overall, worst] = errors(&run(gpu)["output"], &expected["output"]);
                if rows > 0 && !(overall < *tolerance && worst < 4.0 * tolerance) {
                    faults.push(format!("{case:?} with {rows} rows: off by {overall} and {worst}"));
                }
            }
        }
        faults
    });
}

/// Each row is far outside the range of `f16` in one direction or the other.
fn rows_of_any_size_fit_the_tensor_cores() {
    let (rows, depth) = (600, 256);
    let text = format!(
        "fn main(x: f32[{rows}, {depth}]) {{ return x @ transpose(cast(weight(f16[1024, {depth}], seed = 1), f32)) }}"
    );
    let size = |row: usize| [1e25f32, 1.0, 1e-25][row % 3];
    let x: Vec<f32> = (0..rows * depth).map(|at| size(at / depth) * (at as f32).sin()).collect();
    let x = Tensor::new(&[rows, depth], &x).unwrap();
    let [actual, expected] = [approximately(), Options::new()].map(|options| {
        let outputs = compile(&text, &options).run(&[("x", x.as_ref())]).unwrap();
        let sums = outputs["output"].as_slice::<f32>().unwrap().iter().enumerate();
        let unscaled: Vec<f32> = sums.map(|(at, sum)| sum / size(at / 1024)).collect();
        Tensor::new(&[unscaled.len()], &unscaled).unwrap()
    });
    let [overall, worst] = errors(&actual, &expected);
    assert!((1e-5..1e-3).contains(&overall) && worst < 2e-3, "off by {overall} and {worst}");
}

fn rows_of_any_size_are_rounded_to_integers() {
    let text = product(&("f32", 4099, 2112, "dequantize(quantize(w, q4_0), q4_0)"));
    let sides = [approximately(), Options::new()].map(|options| compile(&text, &options.dim("n", 1)));
    let r = Tensor::new(&[1, 4099], &[0f32; 4099]).unwrap();
    let sums = |side: &Program, size: f32, last: f32| {
        // One block is all zeros.
        let term = |at: usize| if at < 32 { 0.0 } else { size * (at as f32).sin() };
        let x: Vec<f32> = (0..2111).map(term).chain([last]).collect();
        let x = Tensor::new(&[1, 2112], &x).unwrap();
        let outputs = side.run(&[("x", x.as_ref()), ("r", r.as_ref())]).unwrap();
        outputs["output"].as_slice::<f32>().unwrap().iter().map(|sum| sum / size).collect::<Vec<f32>>()
    };
    for size in [1e25, 1.0, 1e-25] {
        let [actual, expected] =
            sides.each_ref().map(|side| Tensor::new(&[4099], &sums(side, size, 0.0)).unwrap());
        let [overall, worst] = errors(&actual, &expected);
        assert!((2e-6..1e-4).contains(&overall) && worst < 4e-4, "{size}: off by {overall} and {worst}");
    }
    for last in [f32::NEG_INFINITY, f32::NAN] {
        assert!(sums(&sides[0], 1.0, last).iter().all(|sum| sum.is_nan()), "{last}");
    }
}

/// The keys pass several of the counts at which attention's grid changes.
fn a_recorded_graph_follows_a_growing_cache() {
    let [mut gpu, mut cpu] =
        [on_gpu(), Options::new()].map(|options| compile(CACHE, &with_cache(options)).instance().unwrap());
    let runs = [(1, 4), (240, 1), (1, 30), (230, 1), (1, 20), (3, 5), (470, 1), (1, 30)];
    for (step, tokens) in runs.into_iter().flat_map(|(tokens, times)| vec![tokens; times]).enumerate() {
        let q: Vec<_> =
            (0..tokens * 128).map(|at| tensmith::f16::from_f32(((at + 77 * step) as f32).sin())).collect();
        let q = Tensor::new(&[2, tokens, 64], &q).unwrap();
        let [actual, expected] = [&mut gpu, &mut cpu].map(|side| side.run(&[("q", q.as_ref())]).unwrap());
        let [overall, _] = errors(&actual["output"], &expected["output"]);
        assert!(overall < 2e-3, "step {step} is off by {overall}");
    }
}
