//! Each main loop of attention, on plain data and at the edges.

use tensmith::{DType, Listing, Model, Numerics, Options, Scalar, Tensor};

use crate::numbers::{assert_no_faults, errors};
use crate::programs::{on_gpu, text};
use crate::{Test, compile};

pub const TESTS: &[Test] = tests![
    every_main_loop_agrees_with_the_cpu,
    what_a_query_does_not_see_does_not_reach_it,
    large_values_do_not_overflow,
    rows_with_no_softmax_are_nan_or_zero,
];

/// An H100's plan needs no GPU.
pub const PLANNING_TESTS: &[Test] = tests![each_program_gets_its_method];

/// Programs with their dtype, and the words of the method that an H100 uses for each.
#[rustfmt::skip]
pub const ATTENTIONS: &[(&str, &str, &str)] = &[
    ("bf16", "wgmma 128x128", "q: T[20, 700, 128], k: T[20, 701, 128], v: T[20, 701, 128]) { return attention(q, k, v)"),
    ("f16", "wgmma 128x128", "q: T[2, 12, 600, 40], k: T[2, 3, 900, 40], v: T[2, 3, 900, 72]) { return attention(q, k, v, causal = true)"),
    ("bf16", "wgmma 128x128", "q: T[16, 1000, 64], k: T[16, 1000, 64], bias: T[1000, 1000]) { return attention(q, k, k, bias)"),
    ("bf16", "wgmma 128x64", "q: T[16, 1000, 256], k: T[16, 600, 256], v: T[16, 600, 192], gate: T[16, 1000, 192]) { return attention(q, k, v) * sigmoid(gate)"),
    ("f16", "wgmma 128x64", "q: T[16, 1000, 96], k: T[16, 1000, 96], v: T[16, 1000, 96]) { behind = unsqueeze(iota(1000), 1) - iota(1000) \n return softmax(select(behind >= 0 and behind < 700, tanh(q @ transpose(k) / 16) * 4, -inf)) @ v"),
    ("bf16", "wgmma 128x128", "q: T[16, 1000, 37], k: T[16, 999, 37], keep: bool[16, 1, 999]) { return softmax(select(keep, q @ transpose(k) * 0.125, -inf)) @ k"),
    ("bf16", "mma.sync 64x64", "q: T[6, 50, 6, 32], k: T[6, 6, 77, 32], bias: T[6, 77, 50]) { return transpose(attention(transpose(q, 1, 2), k, k, transpose(bias), scale = -0.2), 1, 2)"),
    ("f16", "mma.sync 64x64", "q: T[34, 60, 256], k: T[34, 130, 256]) { return attention(q, k, k, scale = -0.05, causal = true)"),
    ("bf16", "split over keys", "q: T[2, 8, 1, 128], k: T[2, 2, 5001, 128], v: T[2, 2, 5001, 128]) { return attention(q, k, v)"),
    ("f16", "split over keys", "q: T[3, 40, 64], k: T[3, 2000, 64], bias: T[3, 40, 2000]) { return attention(q, k, k, bias, causal = true)"),
    ("f32", "split over keys", "q: T[6, 2, 96], k: T[2, 3000, 96], v: f16[2, 3000, 96]) { return attention(q, dequantize(quantize(k, q8_0), q8_0), cast(v, T))"),
    ("f32", "3xTF32 64x32", "q: T[2, 4, 300, 64], k: T[2, 4, 333, 64], keep: bool[2, 1, 1, 333]) { return attention(q, k, k, select(keep, 0.0, -inf), causal = true)"),
    ("bf16", "log_total", "q: T[16, 1000, 64], k: T[16, 900, 64], bias: T[1000, 900]) { s = attention_scores(q, k) + cast(bias, f32) \n top = max(s, [2]) \n shift = select(abs(top) == inf, 0, top) \n return log(sum(exp(s - shift), [2])) + shift"),
    ("f32", "log_total", "q: T[2, 70, 24], k: T[2, 131, 24]) { s = q @ transpose(k) \n top = max(s, [2]) \n shift = select(abs(top) == inf, 0, top) \n return log(sum(exp(s - shift), [2])) + shift"),
    ("bf16", "exponential", "q: T[16, 1000, 64], k: T[16, 1000, 64], g: T[16, 1000, 64], t: f32[16, 1000, 1]) { s = select(iota(1000) <= unsqueeze(iota(1000), 1), attention_scores(q, k), -inf) \n return transpose(cast(exp(s - t - 4), T)) @ g"),
    ("f16", "gate_offsets", "q: T[3, 300, 64], k: T[3, 333, 64], v: T[3, 333, 40], g: T[3, 300, 40], t: f32[3, 300, 1], bias: T[300, 333]) { p = exp(attention_scores(q, k) + cast(select(bias < 1, bias, -inf), f32) - 5) \n d = cast(p * (matmul(g, transpose(v), out = f32) - t), T) \n return concat(d @ k, transpose(d) @ q, axis = 1)"),
    ("f32", "gate_offsets", "q: T[2, 100, 32], k: T[2, 90, 32], t: T[2, 100, 1]) { return (exp(attention_scores(q, k)) * (-q @ transpose(k) - t)) @ k"),
    ("f32", "3xTF32 64x32", "q: T[19, 100, 250], k: T[19, 90, 250], v: T[19, 90, 131]) { return attention(q, k, v) + 1"),
];

/// A dtype, numerics, and numbers of heads, queries and keys, for each main loop.
const LOOPS: [(DType, Numerics, [usize; 3]); 6] = [
    (DType::BF16, Numerics::Reassociate, [16, 900, 900]),
    (DType::BF16, Numerics::Reassociate, [2, 60, 90]),
    (DType::BF16, Numerics::Reassociate, [2, 8, 1500]),
    (DType::F32, Numerics::Reassociate, [2, 100, 100]),
    (DType::F32, Numerics::Reassociate, [2, 8, 100]),
    (DType::F32, Numerics::Exact, [2, 100, 100]),
];
const FEATURES: usize = 64;

fn each_program_gets_its_method() {
    for &(dtype, method, program) in ATTENTIONS {
        let planned = tensmith::explain(Model::parse(&text(program, dtype)).unwrap(), &on_gpu()).unwrap();
        let schedule = planned.listing(Listing::Schedule).unwrap();
        assert!(schedule.contains(method), "{program}\n{schedule}");
    }
}

fn every_main_loop_agrees_with_the_cpu() {
    assert_no_faults(ATTENTIONS, |&(dtype, _, program)| {
        let cpu = compile(&text(program, dtype), &Options::new());
        let inputs = cpu.sample_inputs(1).unwrap();
        let expected = cpu.run(&inputs.as_inputs()).unwrap();
        let check = |options: Options| {
            let gpu = compile(&text(program, dtype), &options);
            let [actual, again] = [(); 2].map(|()| gpu.run(&inputs.as_inputs()).unwrap());
            let [overall, worst] = errors(&actual["output"], &expected["output"]);
            let tolerance = if dtype == "f32" { 2e-6 } else { 6e-3 };
            let repeats = actual["output"].bytes() == again["output"].bytes();
            let is_right = overall < tolerance && worst < 4.0 * tolerance && repeats;
            (!is_right).then(|| format!("{program}: off by {overall} and {worst}; repeats: {repeats}"))
        };
        // Exact numerics round the scores of a softmax that is spelled out.
        let exact = (!program.contains("softmax")).then(|| on_gpu().numerics(Numerics::Exact));
        [on_gpu()].into_iter().chain(exact).filter_map(check).collect()
    });
}

/// An element of the queries, the keys or the values, from its position and its feature.
type Fill<'a> = &'a (dyn Fn(usize, usize) -> f64 + Sync);

/// Runs each main loop on causal attention, and compares every result with `expected(position)`.
/// Positions count back from the last query and the last key, so a query sees the keys from its own on.
fn check_loops(attributes: &str, fills: [Fill<'_>; 3], expected: Fill<'_>) {
    check_expression(&format!("attention(q, k, v, causal = true{attributes})"), fills, expected);
}

fn check_expression(expression: &str, fills: [Fill<'_>; 3], expected: Fill<'_>) {
    assert_no_faults(&LOOPS, |&(dtype, numerics, [heads, queries, keys])| {
        let program = format!(
            "q: T[{heads}, {queries}, {FEATURES}], k: T[{heads}, {keys}, {FEATURES}], v: T[{heads}, {keys}, {FEATURES}]) \
             {{ return {expression}"
        );
        let element =
            |fill: Fill<'_>, count: usize, at: usize| fill(count - 1 - at / FEATURES % count, at % FEATURES);
        let [q, k, v] = [(fills[0], queries), (fills[1], keys), (fills[2], keys)].map(|(fill, count)| {
            let scalar = |at| Scalar::from_f64(dtype, element(fill, count, at));
            Tensor::from_fn(dtype, &[heads, count, FEATURES], scalar).unwrap()
        });
        let compiled = compile(&text(&program, dtype.name()), &on_gpu().numerics(numerics));
        let outputs = compiled.run(&[("q", q.as_ref()), ("k", k.as_ref()), ("v", v.as_ref())]).unwrap();
        let fault = outputs["output"].iter().enumerate().find_map(|(at, actual)| {
            let actual = actual.to_f64();
            let expected = element(expected, queries, at);
            let is_close = approx::relative_eq!(actual, expected, max_relative = 1e-2);
            let is_right = is_close || (actual.is_nan() && expected.is_nan());
            (!is_right).then(|| format!("{dtype} {program}: element {at} is {actual}, not {expected}"))
        });
        Vec::from_iter(fault)
    });
}

fn varied(position: usize, feature: usize) -> f64 {
    ((position * 7 + feature * 3) % 11) as f64 / 8.0 - 0.6
}

fn what_a_query_does_not_see_does_not_reach_it() {
    let keys = |position, feature| if position == 1 { f64::NAN } else { varied(position, feature) };
    let values = |position, feature| match (position, feature) {
        (3, 5) => f64::INFINITY,
        (5, 9) => f64::NAN,
        _ => 2.0,
    };
    let expected = |position, feature| match (position, feature) {
        (..=1, _) | (..=5, 9) => f64::NAN,
        (..=3, 5) => f64::INFINITY,
        _ => 2.0,
    };
    check_loops("", [&varied, &keys, &values], &expected);
}

fn large_values_do_not_overflow() {
    check_loops("", [&varied, &varied, &|_, _| 1e38], &|_, _| 1e38);
    // These scores are too large for the exponential's factor to take in the scale.
    check_loops("", [&|position, feature| 3e9 * varied(position, feature), &varied, &|_, _| 2.0], &|_, _| {
        2.0
    });
}

fn rows_with_no_softmax_are_nan_or_zero() {
    let queries = |position, feature| match (position, feature) {
        (1, 0) => f64::NAN,
        (2, 0) => f64::INFINITY,
        (3, 0) => f64::NEG_INFINITY,
        _ => varied(position, feature),
    };
    for (attributes, spoiled) in [("", f64::NAN), (", zero_nan_rows = true", 0.0)] {
        let expected = |position, _| if (1..=3).contains(&position) { spoiled } else { 2.0 };
        check_loops(attributes, [&queries, &|_, _| 0.5, &|_, _| 2.0], &expected);
    }
    let zero_if_hidden = |position, _| match position {
        1 | 2 => f64::NAN,
        3 => 0.0,
        _ => 2.0,
    };
    let in_stages = "attention_result(attention_scores(q, k), v)";
    check_expression(in_stages, [&queries, &|_, _| 0.5, &|_, _| 2.0], &zero_if_hidden);
}
