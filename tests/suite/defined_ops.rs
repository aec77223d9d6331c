//! Ops that users define: what they compute, how reports name them, and how rules match them.

use tensmith::{DType, Datum, Model, Options, Rules, TensorRef};

use crate::harness::{compile, numbers};

const OPS: &str = "
    op square(x) { return x * x }
    op distance(a, b, axis) {
      gap = a - b
      return sqrt(sum(square(gap), axes = [axis]))
    }";

#[test]
fn a_call_computes_the_body_and_is_named_in_reports() {
    let text = format!(
        "{OPS} fn main(x: f32[n, 2], go: bool[]) {{
           d = distance(x, axis = -1, b = 1.0)
           y = if(go, d) (d: f32[n, 1]) {{ return square(d) }} else (d: f32[n, 1]) {{ return d }}
           return d, y
         }}"
    );
    let program = compile(&text, &Options::new());
    let x = TensorRef::new(&[1, 2], &[4f32, 5.0]).unwrap();
    let outputs = program.run(&[("x", x), ("go", TensorRef::new(&[], &[true]).unwrap())]).unwrap();
    assert_eq!([numbers(&outputs["d"]), numbers(&outputs["y"])], [[5.0], [25.0]]);
    assert!(program.explain().unwrap().to_string().contains("`distance in d`"));
}

#[test]
fn the_builder_calls_them_with_operands_and_then_attributes() {
    let build = |attributes: &[Datum]| {
        Model::build(|g| {
            g.define(OPS);
            let x = g.input("x", DType::F32, [2]);
            g.output("y", g.call("distance", &[x, -x], attributes));
        })
    };
    let program = tensmith::compile(build(&[Datum::Integer(0)]).unwrap(), &Options::new()).unwrap();
    let outputs = program.run(&[("x", TensorRef::new(&[2], &[3f32, 4.0]).unwrap())]).unwrap();
    assert_eq!(numbers(&outputs["y"]), [10.0]);
    for (attributes, cause) in [
        (&[][..], "call it as `distance(a, b, axis)`"),
        (&[Datum::Integer(1)], "in `distance`: f32[2] has no axis 1"),
    ] {
        let error = build(attributes).unwrap_err().to_string();
        assert!(error.starts_with(file!()) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_rule_matches_the_op_however_the_model_spells_it() {
    let rule = "rule square_of_neg: exact { match square(-x)  when is_float(x)  rewrite square(x) }
                rule swap: exact { match abs(distance(a, b, axis))  when is_float(a)  rewrite distance(b, a, axis) }";
    let with_rules =
        |rules: Rules| rules.with_text(OPS).unwrap().with_text(&format!("{OPS} {rule}")).unwrap();
    for (body, rule, times) in [
        ("square(-x)", "square_of_neg", 1),
        ("(-x) * (-x)", "square_of_neg", 1),
        ("(-x) * (-y)", "square_of_neg", 0),
        ("abs(distance(x, y, 0))", "swap", 1),
    ] {
        let text = format!("{OPS} fn main(x: f32[64], y: f32[64]) {{ return {body} }}");
        let explanation =
            compile(&text, &Options::new().rules(with_rules(Rules::empty()))).explain().unwrap();
        assert_eq!(explanation.fired().get(rule).copied().unwrap_or(0), times, "{body}");
    }
    for check in with_rules(Rules::empty()).check_on(40) {
        assert!(check.passed(), "{check}");
    }
    let wrong =
        Rules::empty().with_text(&format!("{OPS} rule wrong: exact {{ match square(x)  rewrite x }}"));
    assert!(!wrong.unwrap().check_on(40)[0].passed());
}

#[test]
fn mistakes_are_explained() {
    let doubling = format!("op big(x) {{ {} return x }}", "x = x + x\n".repeat(40));
    let deep = format!("op deep(x) {{ {} return x }}", "x = -x\n".repeat(200));
    for (text, cause) in [
        ("op relu(x) { return x }", "already a function named `relu`"),
        ("op square(x) { return x + x }", "`square` is already defined otherwise"),
        ("op f(x) { return f(x) }", "unknown function `f`"),
        ("op f(x) { return y }", "`y` is not bound"),
        ("op f(x, x) { return x }", "already a parameter named `x`"),
        ("op f(x: f32[2]) { return x }", "have no types"),
        ("op f(x) { return x, x }", "an op has one result"),
        ("op f(x) { return x * weight(f32[2], seed = 1) }", "cannot call `weight`"),
        ("op f(x) { return square(x, x) }", "no place for this argument"),
        ("op f(x) { return distance(x, x) }", "`distance` needs `axis`"),
        (&doubling, "over the limit"),
        (&deep, "over the limit"),
    ] {
        let in_a_program = Model::parse(&format!("{OPS} {text} fn main() {{ return 1 }}")).unwrap_err();
        let in_rules = Rules::empty().with_text(&format!("{OPS} {text}")).unwrap_err();
        assert!(in_a_program.to_string().contains(cause), "{in_a_program}");
        assert_eq!(in_rules.to_string().lines().next(), in_a_program.to_string().lines().next());
    }
    for operand in ["_", "exp(either(x, -x))", "reshape(x)"] {
        let rule = format!("{OPS} rule r: exact {{ match square({operand}) < 0  rewrite false }}");
        let error = Rules::empty().with_text(&rule).unwrap_err();
        assert!(error.to_string().contains("must match one value"), "{error}");
    }
}
