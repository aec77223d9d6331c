mod extremes;

use tensmith_ir::{Case, DType, Numerics, Refusal, Tensor, text};

use super::*;
use crate::RuleSet;
use crate::guards::Parameter;

/// Fewer than the command tries, since tests are built without optimization.
const QUICK: Effort = Effort { programs: 24, work: 1 << 15, patience: Effort::PATIENCE, inquires: false };
const PROGRAMS: usize = 200;

fn checked(mut set: RuleSet, class: &str, body: &str) -> RuleCheck {
    let rules = set.add_text("test.rules", &format!("rule planted: {class} {{ {body} }}")).unwrap();
    check_with(
        rules,
        Effort { programs: PROGRAMS, work: 1 << 17, patience: 2000, inquires: body.contains("is_positive") },
    )
    .remove(0)
}

#[test]
fn the_library_is_right() {
    let checks = check_with(RuleSet::builtin().rules(), QUICK);
    let failed: Vec<String> =
        checks.iter().filter(|check| !check.passed()).map(RuleCheck::to_string).collect();
    assert!(failed.is_empty(), "\n{}", failed.join("\n\n"));
}

#[test]
fn each_planted_mistake_is_caught_with_a_small_program() {
    let unfuse = "match baddbmm(bias, a, b, alpha, beta)";
    #[rustfmt::skip]
    let cases = [
        ("alpha dropped", "reassociate", &*format!("{unfuse} when beta != 0, not is_half(a) rewrite beta * bias + bmm(a, b)")),
        ("beta dropped", "reassociate", &format!("{unfuse} when beta != 0, not is_half(a) rewrite bias + alpha * bmm(a, b)")),
        ("bias read when beta is 0", "reassociate", &format!("{unfuse} when not is_half(a), alpha == 1, beta == 0 or beta == 1 rewrite beta * bias + bmm(a, b)")),
        ("reassociation declared exact", "exact", &format!("{unfuse} when alpha == 1, beta == 1 rewrite bias + bmm(a, b)")),
        ("an addend that widens the result", "reassociate", "match bmm(a, b) + c when is_float(a) rewrite baddbmm(c, a, b)"),
        ("any permutation as a transpose", "exact", "match y = permute(x, _) when rank(x) >= 2, shape(y) == shape(x), dim(x, -1) == dim(x, -2) rewrite transpose(x)"),
        ("softmax over another axis", "reassociate", "match e = exp(x - max(x, [a])), e / sum(e, [b]) rewrite softmax(x, a)"),
        ("times zero", "reassociate", "match x * 0 rewrite 0"),
        ("a mask that spreads NaN", "reassociate", "match select(m, x, 0) when is_float(x) rewrite x * cast(m, dtype(x))"),
        ("a NaN dropped after a product", "reassociate", "match y = a @ b, relu(y) when is_float(a) rewrite select(y > 0, y, 0)"),
        ("a far bound dropped", "finite", "match maximum(x, -100.0) when is_float(x) rewrite x"),
        ("a rare value ignored", "exact", "match x == 77 when is_integer(x) rewrite x != x"),
        ("plus zero", "exact", "match x + 0 rewrite x"),
        ("minus itself", "reassociate", "match x - x rewrite 0"),
        ("equal to itself", "exact", "match x == x rewrite true"),
        ("a cast round trip", "reassociate", "match cast(cast(x, _), back) when back == dtype(x) rewrite x"),
        ("integer division distributed", "reassociate", "match (a + b) / c when is_integer(a) rewrite a / c + b / c"),
        ("any reciprocal", "exact", "match x / const(c) when is_float(x) rewrite x * (1 / c)"),
        ("the root of a square", "finite", "match sqrt(x * x) rewrite x"),
        ("a comparison negated", "exact", "match !(a < b) rewrite b <= a"),
        ("factors swapped", "finite", "match a @ b when shape(a) == shape(b) rewrite b @ a"),
        ("a maximum scaled", "finite", "match max(x * const(c), axes) when is_float(x) rewrite max(x, axes) * c"),
        ("a sum that may be empty", "reassociate", "match mean(x, [a]) * const(n) when n == dim(x, a) rewrite sum(x, [a])"),
        ("a slice across a softmax", "exact", "match slice(softmax(x, a), b, start, len) rewrite softmax(slice(x, b, start, len), a)"),
        ("another GELU", "reassociate", "match gelu(x) rewrite gelu_tanh(x)"),
        ("a bound too tight", "approximate within 1e-5", "match gelu(x) rewrite gelu_tanh(x)"),
        ("wrong only for long rows", "exact", "match abs(x) when dim(x, -1) > 12 rewrite x"),
        ("wrong on one device", "exact", "match abs(x) when on_xpu rewrite x"),
    ];
    let mut missed = Vec::new();
    for (mistake, class, body) in cases {
        let check = checked(RuleSet::empty(), class, body);
        let is_small = check.counterexample().is_some_and(|program| {
            let program = text::parse(program).unwrap();
            let largest = program.nodes().filter_map(|(_, node)| node.ty.element_count().as_const()).max();
            program.len() <= 12 && largest <= Some(16)
        });
        missed.extend((!is_small).then(|| format!("{mistake}: {check}")));
    }
    assert!(missed.is_empty(), "\n{}", missed.join("\n\n"));
}

#[test]
fn a_counterexample_shows_the_program_its_inputs_and_the_answer() {
    let expected = "\
FAILED  planted: it is not `exact`
  on cpu, this program
    # x: f32[] = [-0.0]
    fn main(x: f32[]) {
      result: f32[] = x + 0.0
      return result
    }
  becomes
    fn main(x: f32[]) {
      return result = x
    }
  and then in `result`, element [] is -0.0, but should be 0.0 (1 wrong in all, relative error 0.0e0)";
    assert_eq!(checked(RuleSet::empty(), "exact", "match x + 0 rewrite x").to_string(), expected);
}

#[test]
fn the_same_rules_pass_under_the_right_class() {
    let cases = [
        ("finite", "match x * 0 rewrite 0"),
        ("exact", "match -(-x) when dim(x, -1) % 64 == 0, dim(x, -1) > 0 rewrite x"),
        ("exact", "match -(-dequantize(x, format)) rewrite dequantize(x, format)"),
        ("approximate within 1e-3", "match gelu(x) rewrite gelu_tanh(x)"),
        ("reassociate", "match (a + b) + c rewrite a + (b + c)"),
        ("reassociate", "match x * cast(m, _) when dtype(m) == bool, is_float(x) rewrite select(m, x, 0)"),
        ("reassociate", "match x @ u + x @ v when shape(u) == shape(v) rewrite x @ (u + v)"),
        (
            "reassociate",
            "match (a @ b) @ c when is_float(a), rank(b) == 2, rank(c) == 2, dim(b, 0) > 0, dim(b, 1) > 0 rewrite a @ (b @ c)",
        ),
        ("reassociate", "match mean(x @ w, [0]) when rank(w) == 2, dim(x, 0) > 0 rewrite mean(x, [0]) @ w"),
        (
            "exact",
            "match slice(softmax(x, a), b, start, len) when a != b rewrite softmax(slice(x, b, start, len), a)",
        ),
    ];
    for (class, body) in cases {
        let check = checked(RuleSet::empty(), class, body);
        assert!(check.passed() && check.programs() > PROGRAMS / 2, "{check}");
    }
}

#[test]
fn only_an_exact_rule_must_overflow_where_the_program_did() {
    let program = |result| text::parse(&format!("fn main(x: f16[1]) {{ return {result} }}")).unwrap();
    let inputs = vec![Tensor::new(&[1], &[6e4f32]).unwrap().cast(DType::F16).unwrap()];
    let case = Case { graph: program("x * 4.0 * 0.25"), inputs };
    assert!(matches!(difference(Numerics::Exact, None, &case, &program("x")), Some(Some(_))));
    assert_eq!(difference(Numerics::Reassociate, None, &case, &program("x")), None);
}

#[test]
fn a_rule_that_never_fires_fails_with_the_reason() {
    let check = checked(RuleSet::empty(), "exact", "match exp(x) when is_integer(x) rewrite x");
    assert!(
        !check.passed() && check.to_string().contains("`is_integer(x)` refused, because `x` is"),
        "{check}"
    );
}

#[test]
fn each_guard_is_dropped_in_turn_rust_guards_included() {
    let mut set = RuleSet::empty();
    let is_positive = |arguments: &crate::guards::Arguments<'_>| match arguments.number(0)? {
        number if number > 0.0 && number.is_finite() => Ok(()),
        number => Err(Refusal::new(format!("{number} is not positive"))),
    };
    set.add_guard("is_positive", &[Parameter::Number], is_positive).unwrap();
    let check = checked(
        set,
        "finite",
        "match exp(max(x * const(c), axes)) when is_positive(c), on_gpu, is_float(x) rewrite exp(max(x, axes) * c)",
    );
    let roles: Vec<GuardRole> = check.guards().map(|(_, role)| role).collect();
    assert_eq!(roles, [GuardRole::Protects, GuardRole::Policy, GuardRole::Untested], "{check}");
}
