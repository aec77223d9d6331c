//! What saturation and extraction do with the options, and with rules that misbehave.

mod exhaustive;
mod library;
mod plateaus;
mod properties;
mod savings;

use tensmith_ir::interpret::{self, Reference, Values, sample_inputs};
use tensmith_ir::{GpuKind, Numerics, text};

use super::*;

fn on_cpu() -> RewriteOptions {
    RewriteOptions::new(tensmith_codegen::backends::cpu())
}

fn with_library(text: &str) -> RuleSet {
    let mut rules = RuleSet::builtin();
    rules.add_text("mine.rules", text).unwrap();
    rules
}

/// Optimizes a program, and asserts that its answer stays what it was.
#[track_caller]
fn optimized(program: &str, rules: &RuleSet, options: &RewriteOptions) -> (Graph, Trace) {
    let before = text::parse(program).unwrap();
    let (after, trace) = optimize(&before, rules, options);
    after.verify().unwrap();
    let small: Vec<_> = before.symbols().iter().map(|symbol| (symbol.name().to_owned(), 3)).collect();
    let inputs = sample_inputs(&before, &before.typical_sizes(&small), 1, Values::Plain).unwrap();
    let answer = interpret::run(&after, &inputs).unwrap().outputs;
    if let Some((_, comparison)) = Reference::new(&before, &inputs).unwrap().first_wrong(&answer, 1e-6) {
        panic!("{comparison}\n{before}\n{after}");
    }
    (after, trace)
}

/// The ops that each run computes, views aside.
fn ops(graph: &Graph) -> String {
    let each_run = graph.nodes().zip(graph.constant_values()).filter(|(_, is_constant)| !is_constant);
    let nodes = each_run.map(|((_, node), _)| node);
    let computed = nodes.filter(|node| !node.operands.is_empty() && !matches!(node.op, Op::View(_)));
    computed.map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_rule_that_grows_without_end_is_stopped_and_named() {
    let runaways = [
        ("match exp(x) rewrite exp(x + 1) * exp(-1)", "was still adding forms"),
        ("match exp(x) rewrite exp(x * 0.25) * exp(x * 0.75)", "fired"),
        ("match a + b rewrite (a + 1) + (b - 1)", ""),
    ];
    for (body, cause) in runaways {
        let rules = with_library(&format!("rule runaway: reassociate {{ {body} }}"));
        let (graph, trace) =
            optimized("fn main(x: f32[4], y: f32[4]) { return exp(x) + y }", &rules, &on_cpu());
        let warning = format!("rule `runaway` {cause}");
        assert!(trace.warnings.iter().any(|x| x.starts_with(&warning)), "{body}: {:?}", trace.warnings);
        assert_eq!(ops(&graph), "exp add");
    }
}

#[test]
fn an_ill_typed_replacement_is_left_out_with_a_warning() {
    let rules = with_library("rule narrow: exact { match exp(x) rewrite exp(f16(x)) }");
    let (graph, trace) = optimized("fn main(x: f32[4]) { y = exp(x); return y }", &rules, &on_cpu());
    assert_eq!(ops(&graph), "exp");
    assert!(trace.warnings[0].contains("rule `narrow` is ill-typed at node `y`"), "{:?}", trace.warnings);
}

#[test]
fn a_rule_can_be_disabled_forced_or_allowed() {
    let rules = with_library("rule by_parts: reassociate { match tanh(x) rewrite sinh(x) / cosh(x) }");
    let program = "fn main(x: f32[64]) { return tanh(x * 1.0) + 0.0 }";
    let named = |name: &str| vec![name.to_owned()];
    let cases = [
        (on_cpu(), "tanh add"),
        (RewriteOptions { disabled: named("mul_one"), ..on_cpu() }, "mul tanh add"),
        (RewriteOptions { disabled: named("identities"), ..on_cpu() }, "mul tanh add"),
        (RewriteOptions { forced: named("by_parts"), ..on_cpu() }, "sinh cosh div add"),
        (RewriteOptions { allowed: named("add_zero"), ..on_cpu() }, "tanh"),
        (RewriteOptions { numerics: Numerics::Finite, ..on_cpu() }, "tanh"),
    ];
    for (options, expected) in cases {
        assert_eq!(ops(&optimized(program, &rules, &options).0), expected, "{options:?}");
    }
}

#[test]
fn the_trace_says_why_a_rule_was_not_kept() {
    let rules = with_library("rule by_parts: reassociate { match tanh(x) rewrite sinh(x) / cosh(x) }");
    let program =
        "fn main(x: f32[64]) { third = tanh(x) / 3.0; near = 1.0 / (2.0 + exp(-x)); return third, near }";
    let (_, trace) = optimized(program, &rules, &on_cpu());
    let costlier = trace.applications.iter().find(|x| &*x.rule == "by_parts").unwrap();
    assert!(matches!(costlier.outcome, Outcome::Costlier { by_picoseconds: 1.. }), "{costlier:?}");
    let refused = trace.refusals.iter().find(|x| &*x.rule == "div_to_mul").unwrap();
    assert_eq!((&*refused.node, &*refused.reason), ("third", "`c` is 3.0, not a power of two"));
    let miss = trace.near_misses.iter().find(|x| &*x.rule == "recognize_sigmoid").unwrap();
    assert_eq!((&*miss.node, &*miss.reason), ("near", "wanted `1`, but found the number 2.0"));
}
