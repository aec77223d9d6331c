//! `verify` lets a rule leave out a term that is zero by structure, and lets none make a NaN.

use tensmith::{Options, Rules, Tensor, Verification};

use crate::harness::compile;

const NAN: f32 = f32::NAN;

fn verified(program: &str, rule: &str, inputs: &[(&str, Tensor)]) -> Verification {
    let rules = Rules::empty().with_text(&format!("rule mine: reassociate {{ {rule} }}")).unwrap();
    let program = compile(program, &Options::new().rules(rules).force_rule("mine"));
    assert_eq!(program.explain().unwrap().kept()["mine"], 1);
    let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (*name, tensor.as_ref())).collect();
    program.verify(&inputs).unwrap()
}

#[test]
fn a_masked_nan_may_be_left_out_but_not_brought_in() {
    let inputs = [
        ("x", Tensor::new(&[3], &[1.0, NAN, 4.0]).unwrap()),
        ("keep", Tensor::new(&[3], &[true, false, true]).unwrap()),
    ];
    let masked = |value: &str| format!("fn main(x: f32[3], keep: bool[3]) {{ return tanh(sum({value})) }}");
    let (product, choice) = (masked("x * f32(keep)"), masked("select(keep, x, 0)"));
    assert!(verified(&product, "match x * cast(m, f32) rewrite select(m, x, 0)", &inputs).matches());

    let wrong = [
        verified(&choice, "match select(m, x, 0) rewrite x * cast(m, f32)", &inputs),
        verified(&product, "match x * cast(m, f32) rewrite select(m, -x, 0)", &inputs),
    ];
    for verification in wrong {
        assert_eq!(verification.rule_at_fault(), Some("mine"), "{verification}");
    }
}

#[test]
fn a_plain_zero_keeps_its_nan() {
    let inputs = [("x", Tensor::new(&[2], &[1.0, NAN]).unwrap())];
    assert!(!verified("fn main(x: f32[2]) { return x * 0 }", "match x * 0 rewrite 0", &inputs).matches());
}

#[test]
fn the_rows_that_are_not_picked_may_be_left_out() {
    let program = "fn main(i: i64[2, 1], w: f32[3, 2]) { return f32(i == iota(3)) @ w }";
    let rule = "match cast(i == j, f32) @ w when counts_along(j, -1) rewrite take(w, line(i, 0))";
    let w = Tensor::new(&[3, 2], &[1.0, 2.0, NAN, f32::INFINITY, 5.0, NAN]).unwrap();
    let inputs = [("i", Tensor::new(&[2, 1], &[2i64, 0]).unwrap()), ("w", w)];
    assert!(verified(program, rule, &inputs).matches());
}

#[test]
fn a_sum_that_is_not_finite_may_be_nan_or_infinite() {
    let program = "fn main(x: f32[1, 1], u: f32[1, 1], v: f32[1, 1]) { return sigmoid(x @ u + x @ v) }";
    let number = |x: f32| Tensor::new(&[1, 1], &[x]).unwrap();
    let inputs = [("x", number(f32::INFINITY)), ("u", number(2.0)), ("v", number(-1.0))];
    assert!(verified(program, "match x @ u + x @ v rewrite x @ (u + v)", &inputs).matches());
}

#[test]
fn a_key_that_a_mask_hides_may_be_left_out() {
    let spelled = "softmax(q @ transpose(k) + mask) @ v";
    for attention in [spelled, "attention(q, k, v, mask)"] {
        let program = format!(
            "fn main(q: f32[1, 2, 1], k: f32[1, 3, 1], v: f32[1, 3, 1], keep: bool[3]) {{
               mask = select(keep, f32(0), -inf)
               return {attention}
             }}"
        );
        let q = Tensor::new(&[1, 2, 1], &[1f32, 2.0]).unwrap();
        let keys = Tensor::new(&[1, 3, 1], &[1.0, 2.0, NAN]).unwrap();
        let keep = Tensor::new(&[3], &[true, true, false]).unwrap();
        let inputs = [("q", q.as_ref()), ("k", keys.as_ref()), ("v", keys.as_ref()), ("keep", keep.as_ref())];
        let verification = compile(&program, &Options::new()).verify(&inputs).unwrap();
        assert!(verification.matches(), "{verification}");
    }
}
