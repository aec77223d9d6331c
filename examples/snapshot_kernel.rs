//! Pins down a model's numbers, the rules that fire on it and its generated code, with insta.
//!
//! `cargo test --example snapshot_kernel`, then `cargo insta review` after a change that is meant.
//! `cargo run --example snapshot_kernel` prints the assembly.

use tensmith::{Listing, Model, Options, Processor, Program};

fn swiglu() -> tensmith::Result<Program> {
    let model = Model::parse(
        "fn main(gate: f32[n], up: f32[n]) {
           y = gate / (1.0 + exp(-gate)) * up
           return y
         }",
    )?;
    tensmith::compile(model, &Options::new())
}

fn main() -> tensmith::Result<()> {
    println!("{}", swiglu()?.explain()?.listing(Listing::Asm(Processor::Avx2))?);
    Ok(())
}

#[test]
fn swiglu_is_one_kernel() -> tensmith::Result<()> {
    use tensmith::TensorRef;

    let program = swiglu()?;
    let (gate, up) = (TensorRef::new(&[2], &[0f32, 1.0])?, TensorRef::new(&[2], &[5f32, 2.0])?);
    let outputs = program.run(&[("gate", gate), ("up", up)])?;
    approx::assert_relative_eq!(outputs["y"].as_slice::<f32>()?, &[0.0, 1.462_117][..], max_relative = 1e-6);

    let explanation = program.explain()?;
    insta::assert_debug_snapshot!(explanation.kept(), @r#"
    {
        "recognize_silu": 1,
    }
    "#);
    insta::assert_snapshot!(explanation.listing(Listing::Kernels)?, @r"
    # silu, mul
    kernel(b0: f32, b1: f32, b2: f32) parallel i0 < n {
      v0: f32 = b0[i0]
      v1: f32 = silu(v0)
      v2: f32 = b1[i0]
      v3: f32 = mul(v1, v2)
      b2[i0] = v3
    }
    ");
    Ok(())
}
