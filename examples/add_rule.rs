//! Adds a rule with a guard written in Rust, and shows where it fires and why it does not elsewhere.
//!
//! `cargo run --example add_rule`

use tensmith::guard::{Arguments, Parameter, Refusal};
use tensmith::{Model, Options, Program, Rules};

const RULE: &str = "
# Two exponentials cost more than one.
rule merge_exps: finite {
  match   exp(a) * exp(b)
  when    full_precision(a)
  rewrite exp(a + b)
}";

/// In a half type, rounding the sum would cost the result most of its digits.
fn full_precision(arguments: &Arguments<'_>) -> Result<(), Refusal> {
    let value = arguments.value(0)?;
    if value.dtype().is_half() {
        return Err(Refusal::new(format!("`{}` is {}", value.name(), value.dtype())));
    }
    Ok(())
}

fn compile_with_the_rule() -> tensmith::Result<Program> {
    let rules = Rules::builtin()
        .with_guard("full_precision", &[Parameter::Value], full_precision)?
        .with_text(RULE)?;
    let model = Model::parse(
        "fn main(a: f32[n], b: f32[n], c: f16[n], d: f16[n]) {
           single = exp(a) * exp(b)
           half = exp(c) * exp(d)
           return single, half
         }",
    )?;
    // The rule assumes that nothing overflows, which is more than the default numerics allow.
    tensmith::compile(model, &Options::new().rules(rules).allow_rule("merge_exps"))
}

fn main() -> tensmith::Result<()> {
    let program = compile_with_the_rule()?;
    println!("{}", program.explain()?);
    println!("{}", program.verify(&program.sample_inputs(0)?.as_inputs())?);
    Ok(())
}

#[test]
fn the_rule_fires_on_single_precision_alone() -> tensmith::Result<()> {
    let program = compile_with_the_rule()?;
    let explanation = program.explain()?;
    assert_eq!(explanation.kept()["merge_exps"], 1);
    assert!(
        explanation.refused().iter().any(|refused| refused.rule == "merge_exps" && refused.node == "half")
    );
    assert!(program.verify(&program.sample_inputs(0)?.as_inputs())?.matches());
    Ok(())
}
