use std::collections::BTreeSet;

use tensmith_ir::interpret::{Reference, Tolerance, compare_tensors};
use tensmith_ir::registry::{Function, Language};
use tensmith_ir::text::{Detail, parse, print};
use tensmith_ir::{Op, UnaryOp};

use super::*;

#[test]
fn text_round_trips_and_keeps_the_answer() {
    let mut seen = BTreeSet::new();
    for seed in 0..400 {
        let case = small_case(seed);
        seen.extend(case.graph.nodes().map(|(_, node)| node.op.name()));
        let text = print(&case.graph, Detail::Weights);
        let parsed = parse(&text).unwrap_or_else(|error| panic!("seed {seed}: {error}\n{text}"));
        assert_eq!(print(&parsed, Detail::Weights), text, "seed {seed}");
        let [before, after] =
            [&case.graph, &parsed].map(|graph| interpret::run(graph, &case.inputs).unwrap().outputs);
        let is_same = |(a, b)| compare_tensors(a, b, Tolerance::Exact).agrees();
        assert!(before.iter().zip(&after).all(is_same), "seed {seed}\n{text}");
    }
    for op in
        ["conv", "attention", "baddbmm", "scatter", "pad", "argsort", "layer_norm", "if", "loop", "bind_dim"]
    {
        assert!(seen.contains(op), "no program has `{op}`");
    }
}

#[test]
fn damaged_text_is_refused_without_a_panic() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut words: Vec<&str> = Function::all(Language::Programs).map(|function| function.name).collect();
    words.extend(
        ["0", "-1", "9223372036854775807", "-9223372036854775808", "[]", "nan", "x", "\"", "}", ""]
            .repeat(20),
    );
    let mut refused = 0;
    for seed in 0..40 {
        let text = print(&small_case(seed).graph, Detail::Weights);
        let pieces: Vec<&str> = text.split_inclusive(|c: char| !c.is_alphanumeric()).collect();
        for _ in 0..25 {
            let (at, word) =
                (random.random_range(0..pieces.len()), words[random.random_range(0..words.len())]);
            let separator = pieces[at].trim_start_matches(char::is_alphanumeric);
            let damaged = [&pieces[..at], &[word, separator], &pieces[at + 1..]].concat().concat();
            refused += usize::from(parse(&damaged).is_err());
        }
    }
    assert!(refused > 800, "{refused}");
}

#[test]
fn the_allowance_for_rounding_does_not_hide_a_wrong_index() {
    let (mut wrong, mut caught) = (0, 0);
    for case in (0..120).map(small_case).filter(|case| case.inputs.iter().all(|input| input.len() < 40)) {
        let mut reference = Reference::new(&case.graph, &case.inputs).unwrap();
        let mut outputs = reference.expected().to_vec();
        let right = outputs[0].clone();
        outputs[0] =
            Tensor::from_fn(right.dtype(), right.shape(), |i| right.at((i + 1) % right.len())).unwrap();
        if right.len() < 100 && !compare_tensors(&outputs[0], &right, Tolerance::Relative(0.1)).agrees() {
            wrong += 1;
            caught += usize::from(reference.first_wrong(&outputs, 0.0).is_some());
        }
    }
    assert!(wrong >= 20 && caught * 10 >= wrong * 9, "{caught} of {wrong}");
}

#[test]
fn shrinking_leaves_only_what_the_failure_needs() {
    let has_relu = |case: &Case| case.graph.nodes().any(|(_, node)| node.op == Op::Unary(UnaryOp::Relu));
    let case = (0..).map(small_case).find(|case| has_relu(case) && case.graph.len() > 10).unwrap();
    let shrunk = case.shrunk(&mut |case| has_relu(case));
    assert_eq!(shrunk.graph.len() - shrunk.inputs.len(), 1, "{shrunk}");
}
