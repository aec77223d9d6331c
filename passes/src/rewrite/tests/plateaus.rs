//! Gains that show only at the end of a chain of rewrites, and what weights cost.

use super::*;

/// Small steps with no guard against a loss, so that extraction alone decides.
const STEPS: &str = "
rule rows_before_matmul: exact {
  match   whole = a @ b, part = rows(whole, picks)
  when    discards(part, whole), rank(b) == 2
  rewrite rows(a, picks) @ b
}
rule view_before_unary: exact {
  match   whole = unary(x, op), part = viewed(whole, layout)
  when    discards(part, whole)
  rewrite unary(viewed(x, layout), op)
}
rule view_before_binary: exact {
  match   whole = binary(a, b, op), part = viewed(whole, layout)
  when    discards(part, whole)
  rewrite binary(viewed(a, layout), viewed(b, layout), op)
}
rule rows_before_norm: exact {
  match   whole = layer_norm(x, -1, epsilon), part = rows(whole, picks)
  when    discards(part, whole)
  rewrite layer_norm(rows(x, picks), -1, epsilon)
}
rule mean_before_add: reassociate { match mean(a + b, [0])  rewrite mean(a, [0]) + mean(b, [0]) }
rule mean_before_matmul: reassociate { match mean(a @ b, [0])  rewrite mean(a, [0]) @ b }
rule scale_into_matrix: reassociate {
  match   (a @ b) * s
  when    is_constant(s), varies_only_along(s, -1)
  rewrite a @ (b * line(s, -1))
}
rule sum_of_products: reassociate { match x @ u + x @ v  rewrite x @ (u + v) }
rule join_products: reassociate { match (x @ u) @ v  when is_constant(u), is_constant(v)  rewrite x @ (u @ v) }
rule two_siblings: exact {
  match   x @ u, x @ v
  when    used_once(u), used_once(v)
  let     all = x @ concat(u, v, axis = 1)
  rewrite slice(all, -1, 0, dim(u, 1)), slice(all, -1, dim(u, 1), dim(v, 1))
}";

pub(super) fn steps() -> RuleSet {
    let mut rules = RuleSet::empty();
    rules.add_text("steps.rules", STEPS).unwrap();
    rules
}

/// The multiply-adds of the products that each run computes.
fn multiply_adds(graph: &Graph) -> i64 {
    let each_run = graph.nodes().zip(graph.constant_values()).filter(|(_, is_constant)| !is_constant);
    let products = each_run.map(|((_, node), _)| node).filter(|node| matches!(node.op, Op::MatMul { .. }));
    let depth = |node: &Node| graph[node.operands[1]].ty.shape[0];
    products.map(|node| (node.ty.element_count() * depth(node)).as_const().unwrap()).sum()
}

/// `body` sees `x` of 128 rows of 32, and each `W` in it is another matrix and each `B` another row.
fn program(body: &str) -> String {
    let mut text = String::new();
    for (seed, letter) in body.chars().enumerate() {
        match letter {
            'W' => text += &format!("weight(f32[32, 32], {seed}, scale = 0.2)"),
            'B' => text += &format!("weight(f32[32], {seed})"),
            _ => text.push(letter),
        }
    }
    format!("fn main(x: f32[128, 32], w: f32[32, 32], v: f32[32, 32]) {{ {text} }}")
}

#[test]
fn a_chain_is_followed_to_its_end() {
    const ROW: i64 = 32 * 32;
    let layer = "h = layer_norm(x @ W + B + x) * B + B; x = layer_norm(relu(h @ W + B) @ W + B + h) * B + B;";
    let cases = [
        ("a row of a block", "return slice(layer_norm(x @ W + x) * B + B, 0, 0, 1)", ROW),
        (
            "a row of a layer, which reads a value twice",
            &format!("{layer} return slice(x, 0, 0, 1)"),
            3 * ROW,
        ),
        (
            "two outputs, of which neither gains alone",
            "y = relu(x @ W + B); return slice(y, 0, 0, 1), slice(y, 0, 15, 1)",
            2 * ROW,
        ),
        (
            "a value that stays whole is not computed again",
            "h = relu(x @ W); return h, slice(layer_norm(h @ W + h), 0, 0, 1)",
            129 * ROW,
        ),
        ("a mean through biases", "return mean(x @ W + B + B + x, [0])", ROW),
        ("scaled branches", "return (x @ W) * B + (x @ W) * B + (x @ W) * B", 128 * ROW),
        ("weights that are inputs", "return x @ w + x @ v", 128 * ROW),
    ];
    for (claim, body, expected) in cases {
        let (graph, _) = optimized(&program(body), &steps(), &on_cpu());
        assert_eq!(multiply_adds(&graph), expected, "{claim}\n{graph}");
    }
}

#[test]
fn work_on_weights_that_are_inputs_is_paid_in_each_run() {
    let rewritten = |parameters: &str, weights: &str| {
        let text = format!("fn main(x: f32[1, 256], {parameters}) {{ {weights} return (x @ u) @ v }}");
        let mut rules = RuleSet::empty();
        rules.add_text("", "rule join: reassociate { match (x @ u) @ v  rewrite x @ (u @ v) }").unwrap();
        optimize(&text::parse(&text).unwrap(), &rules, &on_cpu()).1.kept().len()
    };
    assert_eq!(rewritten("u: f32[256, 32], v: f32[32, 32]", ""), 0);
    assert_eq!(rewritten("", "u = weight(f32[256, 32], 1); v = weight(f32[32, 32], 2);"), 1);
}

#[test]
fn weights_pay_for_their_memory() {
    let kept = |text: &str| optimize(&text::parse(text).unwrap(), &steps(), &on_cpu()).1.kept().len();
    // The product of these factors is a little larger than both, and saves a launch.
    let factors =
        "fn main(x: f32[1, 256]) { return (x @ weight(f32[256, 100], 1)) @ weight(f32[100, 256], 2) }";
    assert_eq!(kept(factors), 0);
    let scaled = |other: &str| {
        let weights = "w = weight(f32[256, 256], 1); s = weight(f32[256], 2)";
        format!("fn main(x: f32[256, 256], y: f32[256, 256]) {{ {weights}; return (x @ w) * s, {other} }}")
    };
    assert_eq!(kept(&scaled("y")), 1);
    assert_eq!(kept(&scaled("y @ w")), 0, "both forms of the weights would be held");
}

#[test]
fn many_siblings_merge_and_so_does_the_work_on_each() {
    for count in [12, 100] {
        let list = |item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
        let weight = |head: usize| format!("weight(f32[16, 2], {head})");
        // One rule with this many roots would be too long, so each head is led to the wide product alone.
        let all = format!("x @ concat({}, axis = 1)", list(&weight));
        let text = format!(
            "fn main(x: f32[8, 16]) {{ all = {all}; return {} }}",
            list(&|head| format!("sigmoid(slice(all, 1, {}, 2))", 2 * head))
        );
        let mut rules = RuleSet::empty();
        let lift = "rule lift: exact {
          match unary(slice(all, axis, start, len), op)  rewrite slice(unary(all, op), axis, start, len)
        }";
        rules.add_text("", lift).unwrap();
        assert_eq!(ops(&optimized(&text, &rules, &on_cpu()).0), "matmul sigmoid", "{count} heads");
    }
}

/// How many nodes extraction has the planner look at.
fn nodes_planned(program: &str) -> usize {
    let (graph, options, sizes) = (text::parse(program).unwrap(), on_cpu(), Bindings::new());
    let mut forms = Forms::new(&graph);
    saturate::saturate(&mut forms, &steps(), &options, &mut Trace::default());
    let requests = Requests::default();
    let mut extractor = Extractor::new(Selection::new(&forms), &requests, &options, &sizes);
    extractor.improve();
    extractor.nodes_in_windows
}

#[test]
fn only_a_large_graph_of_plain_gains_is_spared_the_estimate_of_the_whole() {
    let is_in_doubt = |layers: usize, last: &str| {
        let body = "x = x * sigmoid(x);".repeat(layers);
        let graph = text::parse(&format!("fn main(x: f32[64, 64]) {{ {body} return {last} }}")).unwrap();
        let (options, sizes, requests) = (on_cpu(), Bindings::new(), Requests::default());
        let mut forms = Forms::new(&graph);
        saturate::saturate(&mut forms, &RuleSet::builtin(), &options, &mut Trace::default());
        let mut extractor = Extractor::new(Selection::new(&forms), &requests, &options, &sizes);
        extractor.improve();
        assert!(extractor.moves >= layers);
        extractor.is_in_doubt
    };
    assert!(is_in_doubt(10, "x"));
    assert!(!is_in_doubt(1100, "x"));
    assert!(is_in_doubt(1100, "max(exp(x), axes = [1])"));
}

#[test]
fn the_work_grows_no_faster_than_the_program() {
    let deep = |count: usize| program(&format!("{} return x", "x = tanh(x @ W) * (x @ W);".repeat(count)));
    let wide = |count: usize| {
        let heads: Vec<String> = (0..count).map(|row| format!("slice(tanh(x + B), 0, {row}, 1)")).collect();
        program(&format!("return concat({})", heads.join(", ")))
    };
    for [small, large] in [[deep(16), deep(48)], [wide(40), wide(120)]] {
        let [small, large] = [small, large].map(|text| nodes_planned(&text));
        assert!(small > 0 && large <= 4 * small, "{small} nodes, and {large} for three times the program");
    }
}
