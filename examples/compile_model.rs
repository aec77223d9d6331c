//! Compiles a model through the API, and runs it at two batch sizes.
//!
//! `cargo run --release --example compile_model [MODEL.onnx]`

use tensmith::{DType, Model, Options, Scalar, Tensor, TensorMut, TensorRef, dims};

fn main() -> tensmith::Result<()> {
    if let Some(path) = std::env::args().nth(1) {
        let program = tensmith::compile(Model::open(path)?, &Options::new())?;
        println!("{:?} -> {:?}", program.inputs(), program.outputs());
        println!("{:#?}", program.run(&program.sample_inputs(0)?.as_inputs())?);
        return Ok(());
    }

    let weights = Tensor::from_fn(DType::F32, &[4, 8], |at| Scalar::from_f64(DType::F32, at as f64 / 32.0))?;
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, dims!["batch", 4]);
        g.output("y", (x.matmul(g.weight("w", weights)) - 1.0).gelu());
    })?;
    let program = tensmith::compile(model, &Options::new())?;
    println!("{}", program.explain()?);

    let outputs = program.run(&[("x", TensorRef::new(&[1, 4], &[1f32, 2.0, 3.0, 4.0])?)])?;
    println!("one row: {:?}", outputs["y"]);

    // The same program serves any batch, and can write into the caller's memory.
    let (x, mut y) = ([0.5f32; 12], [0f32; 24]);
    program
        .run_into(&[("x", TensorRef::new(&[3, 4], &x)?)], &mut [("y", TensorMut::new(&[3, 8], &mut y)?)])?;
    println!("the last of three rows: {:?}", &y[16..]);
    Ok(())
}
