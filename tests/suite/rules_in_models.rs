//! Rules are tested where they fire in a model, on its own sizes and weights.

use tensmith::{Options, RuleCheck, Rules};

use crate::harness::compile;

fn checked(model: &str, rule: &str) -> RuleCheck {
    let program = compile(model, &Options::new());
    let rules = Rules::empty().with_text(&format!("rule mine: reassociate {{ {rule} }}")).unwrap();
    rules.check_in(&program, &program.sample_inputs(1).unwrap().as_inputs()).unwrap().remove(0)
}

#[test]
fn the_weights_decide_whether_a_rule_overflows() {
    let rule = "match log(1 + exp(-abs(x))) + relu(x) rewrite log(1 + exp(x))";
    let model = |scale: f64| {
        format!(
            "fn main(x: f32[n, 8]) {{
               h = x @ weight(f32[8, 8], seed = 1, scale = {scale:?})
               y = log(1 + exp(-abs(h))) + relu(h)
               return y
             }}"
        )
    };
    let (mild, steep) = (checked(&model(0.1), rule), checked(&model(50.0), rule));
    assert!(mild.passed() && mild.programs() == 1, "{mild}");
    assert!(steep.to_string().contains("it is not `reassociate`\n  at `y`"), "{steep}");
    assert!(steep.counterexample().unwrap().contains("fn main(h: f32[1, 8])"), "{steep}");
}

#[test]
fn a_rule_is_tested_on_what_other_rules_made() {
    let model = "fn main(x: f32[4], y: f32[4]) { return 1 / (1 + exp(-x)), sigmoid(y) }";
    let right = checked(model, "match sigmoid(x) rewrite tanh(x * 0.5) * 0.5 + 0.5");
    assert!(right.passed() && right.programs() == 2, "{right}");
    let spelled = "fn main(x: f32[4]) { return 1 / (1 + exp(-x)) }";
    assert!(!checked(spelled, "match sigmoid(x) rewrite tanh(x) * 0.5 + 0.5").passed());
}

#[test]
fn a_rule_is_tested_inside_a_branch() {
    let model = "fn main(x: f32[16], c: bool[]) {
      y = if(c, x) (x: f32[16]) { return abs(x) } else (x: f32[16]) { return x }
      return y
    }";
    assert!(!checked(model, "match abs(x) rewrite x").passed());
}

#[test]
fn a_replacement_that_does_not_fit_fails_and_a_rule_that_is_not_used_says_so() {
    let model = "fn main(x: f32[4, 3]) { return exp(x) }";
    let ill_typed = checked(model, "match exp(x) rewrite exp(transpose(x))");
    assert!(ill_typed.to_string().contains("its replacement does not fit"), "{ill_typed}");
    let unused = checked(model, "match tanh(x) rewrite x");
    assert_eq!(unused.to_string(), "unused  mine: it does not fire in the model");
}
