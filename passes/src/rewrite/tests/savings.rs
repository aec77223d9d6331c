//! The work that narrowing and the library remove, on seeded programs with every kind of window and crop.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tensmith_ir::{Builder, Case, Dim, Span};
use tensmith_patterns::NARROW_TO_DEMAND;
use tensmith_random::small_case;

use super::*;

fn is_kept(trace: &Trace, rule: &str) -> bool {
    trace.applications.iter().any(|x| &*x.rule == rule && x.outcome == Outcome::Kept)
}

fn forcing(name: &str) -> RewriteOptions {
    RewriteOptions { forced: vec![name.into()], ..on_cpu() }
}

/// A call of `function` on `x: f64[2, 4, 11, 12]`, with random settings.
fn random_conv(function: &str, random: &mut ChaCha8Rng) -> String {
    let mut pair =
        |range: std::ops::RangeInclusive<usize>| [(); 2].map(|()| random.random_range(range.clone()));
    let [taps, strides, before, after] = [1..=3, 1..=3, 0..=2, 0..=2].map(&mut pair);
    let dilations = pair(0..=2).map(|dilation| dilation.max(1));
    let groups = *[1, 1, 2].choose(random).unwrap();
    let channels = if function == "conv_transpose" { [4, 6 / groups] } else { [6, 4 / groups] };
    let shape = [channels, taps].concat();
    format!(
        "{function}(x, weight(f64{shape:?}, 1), weight(f64[6], 2), strides = {strides:?}, dilations = {dilations:?},
                    before = {before:?}, after = {after:?}, groups = {groups})"
    )
}

#[test]
fn sums_go_ahead_of_any_convolution_and_keep_their_values() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut kept = [0, 0];
    for round in 0..120 {
        let function = ["conv_channels_first", "conv_transpose"][round % 2];
        let pooled = [
            "mean(y, [2, 3])",
            "sum(y, [0, 3])",
            "sum(y, [1, 2])",
            "mean(slice(y, 2, 1, 2), [2])",
            "sum(slice(y, 3, 0, (dim(y, 3) + 1) / 2, 2), [2, 3])",
            "average_pool(y, [2, 3], [2, 3])",
            "average_pool(y, [3, 2], [6, 6])",
        ];
        let (conv, pooled) = (random_conv(function, &mut random), pooled.choose(&mut random).unwrap());
        let program = format!("fn main(x: f64[2, 4, 11, 12]) {{ y = {conv}; return {pooled} }}");
        let (_, trace) = optimized(&program, &RuleSet::builtin(), &forcing("reductions"));
        assert_eq!(trace.warnings, [""; 0], "{program}");
        kept[0] += usize::from(is_kept(&trace, "sum_before_conv"));
        kept[1] += usize::from(is_kept(&trace, "sum_before_conv_transposed"));
    }
    assert!(kept[0] >= 30 && kept[1] >= 10, "{kept:?}");
}

#[test]
fn upsampling_folds_into_any_dense_convolution() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..20 {
        let [down, across, taps, before, after] =
            [2..4, 1..4, 1..5, 0..3, 0..3].map(|x| random.random_range(x));
        let program = format!(
            "fn main(x: f64[2, 4, 3, 4]) {{
               copies = broadcast(reshape(x, [2, 4, 3, 1, 4, 1]), [2, 4, 3, {down}, 4, {across}])
               large = reshape(copies, [2, 4, 3 * {down}, 4 * {across}])
               w = weight(f64[6, 2, {taps}, 3], 1)
               return conv_channels_first(large, w, before = [{before}, 1], after = [{after}, 0], groups = 2)
             }}"
        );
        let (_, trace) = optimized(&program, &RuleSet::builtin(), &forcing("upsampling_into_conv"));
        assert!(is_kept(&trace, "upsampling_into_conv"), "{program}");
    }
}

/// `graph` with a random box of each output in its place.
fn cropped(graph: Graph, random: &mut ChaCha8Rng) -> Graph {
    let g = Builder::from_graph(graph);
    for (name, mut output) in g.take_outputs() {
        for (axis, size) in (0..).zip(output.shape()) {
            let Some(size) = size.as_const().filter(|&size| size > 1 && random.random_ratio(2, 3)) else {
                continue;
            };
            let (start, step) = (random.random_range(0..size), random.random_range(1..=2));
            let len = Dim::from(random.random_range(1..=(size - start + step - 1) / step));
            output = output.slice_span(axis, Span { start: start.into(), len, step });
        }
        g.output(&name, output);
    }
    g.finish().unwrap()
}

#[test]
fn narrowing_keeps_every_bit() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut programs: Vec<String> = (0..60)
        .map(|round| random_conv(["conv_channels_first", "conv_transpose"][round % 4 / 3], &mut random))
        .map(|conv| format!("fn main(x: f64[2, 4, 11, 12]) {{ x = tanh(softmax(x, 1)) + x; return {conv} }}"))
        .collect();
    for (causal, keys) in [(true, 9), (true, 4), (false, 5)].repeat(8) {
        programs.push(format!(
            "fn main(q: f32[2, 4, 6, 3], k: f32[2, 2, {keys}, 3], mask: f32[6, {keys}]) {{
               return attention(rms_norm(q), k, layer_norm(k), mask, causal = {causal})
             }}"
        ));
    }
    let written = programs.iter().map(|program| {
        let graph = text::parse(program).unwrap();
        Case { inputs: sample_inputs(&graph, &Bindings::new(), 1, Values::Plain).unwrap(), graph }
    });
    let mut count = 0;
    for Case { graph, inputs } in written.chain((0..400).map(small_case)) {
        let before = cropped(graph, &mut random);
        let Some((after, _)) = narrow::narrowed(&before, &before.typical_sizes(&[])) else { continue };
        after.verify().unwrap();
        let [expected, actual] =
            [&before, &after].map(|graph| interpret::run(graph, &inputs).unwrap().outputs);
        assert_eq!(actual, expected, "{before}\n{after}");
        count += 1;
    }
    assert!(count >= 100, "{count}");
}

#[test]
fn a_last_layer_runs_on_the_one_token_that_is_read() {
    for token in ["0", "n - 1"] {
        let program = format!(
            "fn main(x: f32[b, n, 16]) {{
               h = layer_norm(x)
               q = transpose(reshape(h @ weight(f32[16, 16], 1), [b, n, 2, 8]), 1, 2)
               k = transpose(reshape(h @ weight(f32[16, 16], 2), [b, n, 2, 8]), 1, 2)
               y = x + reshape(transpose(softmax(q @ transpose(k)) @ k, 1, 2), [b, n, 16])
               y = y + gelu(layer_norm(y) @ weight(f32[16, 64], 3)) @ weight(f32[64, 16], 4)
               return slice(y, 1, {token}, 1)
             }}"
        );
        let (graph, trace) = optimized(&program, &RuleSet::builtin(), &on_cpu());
        assert!(is_kept(&trace, NARROW_TO_DEMAND));
        let products = graph.nodes().filter(|(_, node)| matches!(node.op, Op::MatMul { .. }));
        let on_every_token = products.filter(|(_, node)| node.ty.shape[node.ty.rank() - 2] != Dim::ONE);
        assert_eq!(on_every_token.count(), 1, "only the keys are needed of every token\n{graph}");
    }
}

#[test]
fn a_hundred_siblings_become_one_product() {
    let heads = (0..100).map(|seed| format!("sigmoid(x @ weight(f32[32, {}], {seed}))", 1 + seed % 3));
    let program = format!("fn main(x: f32[64, 32]) {{ return {} }}", heads.collect::<Vec<_>>().join(", "));
    let (graph, trace) = optimized(&program, &RuleSet::builtin(), &on_cpu());
    assert_eq!((ops(&graph), trace.warnings), ("matmul sigmoid".into(), Vec::new()));
}

#[test]
fn one_pattern_matches_every_spelling() {
    let rules = "rule on_linear: reassociate { match p = x @ w, tanh(p + b) when used_once(p) rewrite tanh(b + x @ (w * 1)) }
                 rule on_convs: reassociate { match abs(conv(x, u) + conv(x, v)) rewrite abs(conv(x, v) + conv(x * 1, u)) }
                 rule on_channels_first: exact { match max(abs(permute(x, order)), axes) rewrite max(abs(-permute(x, order)), axes) }
                 rule on_index: exact { match abs(i) when counts_along(i, -1) rewrite i }";
    let mut only_these = RuleSet::empty();
    only_these.add_text("mine.rules", rules).unwrap();
    let counting = (0..20).map(|index| index.to_string()).collect::<Vec<_>>().join(", ");
    let program = format!(
        "fn main(x: f32[3, 4], w: f32[4, 5], b: f32[5], image: f32[1, 2, 5, 5], u: f32[3, 2, 2, 2], v: f32[3, 2, 2, 2]) {{
           sums = conv_channels_first(image, u) + conv_channels_first(image, v)
           return tanh(addmm(b, x, w)), abs(sums), max(abs(conv_channels_first(image, -u)), [2]), abs(i32([{counting}]))
         }}"
    );
    let (graph, trace) = optimized(&program, &only_these, &on_cpu());
    let fired: Vec<String> = trace.fired().keys().map(ToString::to_string).collect();
    for rule in ["on_linear", "on_convs", "on_channels_first", "on_index"] {
        assert!(fired.iter().any(|name| name == rule), "{rule}: {fired:?}");
    }
    assert!(ops(&graph).contains("addmm"), "what no rule changed is as it was\n{graph}");
}

#[test]
fn forty_parallel_branches_become_one_product() {
    let branches: String =
        (1..40).map(|seed| format!("y = y + (x @ weight(f32[8, 8], {seed})) * 0.5;")).collect();
    let program = format!("fn main(x: f32[64, 8]) {{ y = x @ weight(f32[8, 8], 0); {branches} return y }}");
    let (graph, trace) = optimized(&program, &RuleSet::builtin(), &on_cpu());
    assert_eq!((ops(&graph).matches("matmul").count(), trace.warnings), (1, Vec::new()));
}

#[test]
fn a_sum_of_half_floats_is_rounded_once_wherever_it_moves() {
    let program = "fn main(x: bf16[512, 16]) {
        return sum((x * 0.1 + 3.0) @ (weight(bf16[16, 16], seed = 1, scale = 0.01) + 0.5) - 24.0)
    }";
    let (graph, trace) = optimized(program, &RuleSet::builtin(), &on_cpu());
    assert!(is_kept(&trace, "sum_before_matmul"));
    let is_sum = |op: &Op| matches!(op, Op::Reduce { .. } | Op::MatMul { .. });
    assert!(graph.nodes().all(|(_, node)| !is_sum(&node.op) || !node.ty.dtype.is_half()), "{graph}");
}

#[test]
fn what_would_lose_digits_or_memory_is_left_alone() {
    let programs = [
        (
            "fn main(x: f32[256, 16], w: f32[16, 16], t: f32[256, 16]) { return sum(x @ w - t) }",
            "matmul sub sum",
        ),
        (
            "fn main(x: f32[256, 16], w: f32[16, 16]) { return mean(cast(cast(x @ w, bf16), f32), [1]) }",
            "matmul cast cast mean",
        ),
        (
            "fn main(x: f32[512, 64]) {
               w = transpose(dequantize(quantize(weight(f32[64, 64], 1), q4_0), q4_0))
               return x @ w + x @ weight(f32[64, 64], 2)
             }",
            "matmul matmul add",
        ),
    ];
    for (program, expected) in programs {
        assert_eq!(ops(&optimized(program, &RuleSet::builtin(), &on_cpu()).0), expected);
    }
}

#[test]
fn merged_layers_of_half_floats_round_once() {
    let layer = |seed| format!("addmm(weight(bf16[32], {seed}), x, weight(bf16[32, 32], {seed}))");
    let program = format!("fn main(x: bf16[64, 32]) {{ return {}, {} }}", layer(1), layer(2));
    let (graph, _) = optimized(&program, &RuleSet::builtin(), &forcing("merge_activated_projections"));
    assert_eq!(ops(&graph), "matmul add cast");
}
