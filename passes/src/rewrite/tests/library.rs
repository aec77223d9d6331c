//! The forms in which parts of models come out of the built-in rules, under the default options.

use super::*;

/// What a program shows, the program, and the ops that each run computes after rewriting.
pub(super) const PROGRAMS: &[(&str, &str, &str)] = &[
    (
        "constants and sizes fold",
        "fn main(x: f32[n, 4]) { return x * sqrt(f32(4)) + f32(size(n) + size(n)) }",
        "mul cast add",
    ),
    ("identities", "fn main(x: f32[n]) { return -(-(x * 1.0)) / 4.0 - 0.0 }", "mul"),
    ("what only looks like an identity", "fn main(x: f32[n]) { return x * 0.0 + 0.0 }", "mul add"),
    (
        "a scale on zeros, which could be taken off them for ever",
        "fn main(c: f32[2], b: f32[2, 2]) { return addmm(c, broadcast(f32(0), [2, 2]) * 3.0, b) }",
        "addmm",
    ),
    (
        "two weights in a row",
        "fn main(x: f32[n, 8]) { return x @ weight(f32[8, 8], 1) @ weight(f32[8, 8], 2) }",
        "matmul",
    ),
    ("a lossless cast", "fn main(x: f16[n]) { return f64(f32(x)) }", "cast"),
    ("a cast that rounds", "fn main(x: f32[n]) { return f32(f16(x)) }", "cast cast"),
    (
        "GELU by a divisor",
        "fn main(x: f32[n]) { return x * (erf(x / 1.4142135381698608) + 1.0) * 0.5 }",
        "gelu",
    ),
    (
        "GELU by tanh",
        "fn main(x: f32[n]) { return 0.5 * x * (1.0 + tanh(0.7978845608 * (x + 0.044715 * pow(x, 3.0)))) }",
        "gelu_tanh",
    ),
    ("SiLU", "fn main(x: f32[n]) { return x * (1.0 / (1.0 + exp(-x))) }", "silu"),
    (
        "log-softmax",
        "fn main(x: f32[n, 8]) { d = x - max(x, [1]); return d - log(sum(exp(d), [1])) }",
        "log_softmax",
    ),
    (
        "RMS norm",
        "fn main(x: f32[n, 8]) { return x * (1.0 / sqrt(mean(pow(x, 2.0), [1]) + 1e-6)) }",
        "rms_norm",
    ),
    (
        "layer norm",
        "fn main(x: f32[n, 8]) { d = x - sum(x, [1]) / 8.0; return d / sqrt(mean(d * d, [1]) + 1e-5) }",
        "layer_norm",
    ),
    (
        "rotary embedding",
        "fn main(x: f32[n, 8], c: f32[n, 8], s: f32[n, 8]) {
           return x * c + concat(-slice(x, 1, 4, 4), slice(x, 1, 0, 4), axis = 1) * s
         }",
        "mul mul mul add",
    ),
    (
        "queries, keys and values",
        "fn main(x: f32[1, n, 16]) {
           q = x @ weight(f32[16, 16], 1) + weight(f32[16], 4)
           k = x @ weight(f32[16, 16], 2) + weight(f32[16], 5)
           v = x @ weight(f32[16, 16], 3) + weight(f32[16], 6)
           return attention(q, k, v)
         }",
        "matmul add attention",
    ),
    (
        "padding into a convolution",
        "fn main(x: f32[1, 4, 4, 2]) { return conv(pad(x, 0.0, [0, 1, 1, 0], [0, 1, 1, 0]), weight(f32[2, 3, 3, 2], 1)) }",
        "conv",
    ),
    (
        "batch norm into a convolution",
        "fn main(x: f32[1, 24, 24, 1]) {
           y = permute(conv(x, weight(f32[2, 2, 2, 1], 1)), [0, 3, 1, 2])
           return (y + weight(f32[2, 1, 1], 2)) * weight(f32[2, 1, 1], 3) + weight(f32[2, 1, 1], 4)
         }",
        "conv add",
    ),
    (
        "a strided convolution that would be many short products",
        "fn main(x: f32[1, 6, 6, 16]) { return conv(x, weight(f32[32, 1, 1, 16], 1), [2, 2]) }",
        "conv",
    ),
    (
        "the last token's logits",
        "fn main(x: f32[1, n, 8]) where n in 1.. {
           return slice((rms_norm(x) * weight(f32[8], 1)) @ weight(f32[8, 32], 2), 1, n - 1, 1)
         }",
        "rms_norm mul matmul",
    ),
];

#[test]
fn each_program_comes_out_in_its_best_form() {
    let wrong = PROGRAMS.iter().filter_map(|(claim, program, expected)| {
        let (graph, _) = optimized(program, &RuleSet::builtin(), &on_cpu());
        (ops(&graph) != *expected).then(|| format!("{claim}: expected `{expected}`\n{graph}"))
    });
    let wrong: Vec<String> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn work_is_moved_to_where_there_is_least_of_it() {
    let largest = |program: &str| {
        let options = RewriteOptions { numerics: Numerics::Finite, ..on_cpu() };
        let (graph, _) = optimized(program, &RuleSet::builtin(), &options);
        let products = graph.nodes().filter(|(_, node)| matches!(node.op, Op::MatMul { .. }));
        products.map(|(_, node)| node.ty.element_count().as_const().unwrap()).max().unwrap()
    };
    assert_eq!(largest("fn main(a: f32[32, 2], b: f32[2, 32], c: f32[32, 1]) { return a @ b @ c }"), 32);
    assert_eq!(largest("fn main(a: f32[1, 32], b: f32[32, 2], c: f32[2, 32]) { return a @ (b @ c) }"), 32);
    assert_eq!(largest("fn main(x: f32[16, 8], w: f32[8, 32]) { return slice(relu(x @ w), 0, 15, 1) }"), 32);
    assert_eq!(largest("fn main(x: f32[64, 8], w: f32[8, 32], i: i64[1]) { return take(x @ w, i) }"), 32);
}

#[test]
fn gate_and_up_are_merged_unless_an_epilogue_can_join_them() {
    let program =
        "fn main(x: f32[n, 8]) { return silu(x @ weight(f32[8, 16], 1)) * (x @ weight(f32[8, 16], 2)) }";
    let on = |target| ops(&optimized(program, &RuleSet::builtin(), &RewriteOptions::new(target)).0);
    assert_eq!(on(tensmith_codegen::backends::soft(GpuKind::Cuda)), "matmul silu mul");
    assert_eq!(on(tensmith_codegen::backends::cpu()), "matmul silu matmul mul");
}

#[test]
fn a_long_chain_of_equal_matrices_is_left_alone() {
    let program = format!("fn main(x: f32[2, 2], y: f32[2, 2]) {{ {} return x }}", "x = x @ y;".repeat(100));
    let (_, trace) = optimize(&text::parse(&program).unwrap(), &RuleSet::builtin(), &on_cpu());
    assert!(trace.applications.is_empty(), "{:?}", trace.fired());
}
