//! What a warm run costs beyond its kernels: the time of a program with one element, by each way to run.
//!
//! `cargo bench --bench overhead`

use std::hint::black_box;
use std::time::Instant;

use tensmith::{Model, Options, Result, TensorMut, TensorRef};

/// A clock cannot time one run, so each sample is the mean of this many.
const RUNS_PER_SAMPLE: u32 = 10_000;
const SAMPLES: usize = 31;

fn main() -> Result<()> {
    println!("ns for a warm run, with its inputs wrapped anew: the median of {SAMPLES} samples");
    println!("{:8} {:>14} {:>19} {:>20}", "input", "Program::run", "Program::run_into", "Instance::run_into");
    for size in ["1", "n"] {
        let model = Model::parse(&format!("fn main(x: f32[{size}]) {{ return y = x + 1.0 }}"))?;
        let program = tensmith::compile(model, &Options::new())?;
        let mut instance = program.instance()?;
        let returned = median_ns(|x, y| {
            y[0] = program.run(&[("x", TensorRef::new(&[1], x)?)])?["y"].as_slice()?[0];
            Ok(())
        })?;
        let placed = median_ns(|x, y| {
            program.run_into(&[("x", TensorRef::new(&[1], x)?)], &mut [("y", TensorMut::new(&[1], y)?)])
        })?;
        let private = median_ns(|x, y| {
            instance.run_into(&[("x", TensorRef::new(&[1], x)?)], &mut [("y", TensorMut::new(&[1], y)?)])
        })?;
        println!("f32[{size}]   {returned:14.0} {placed:19.0} {private:20.0}");
    }
    Ok(())
}

/// Each run's input is the last one's output, so the final value shows that every run was made.
fn median_ns(mut add_one: impl FnMut(&[f32], &mut [f32]) -> Result<()>) -> Result<f64> {
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        let (mut value, start) = ([0f32], Instant::now());
        for _ in 0..RUNS_PER_SAMPLE {
            add_one(&black_box(value), &mut value)?;
        }
        samples.push(start.elapsed().as_secs_f64() * 1e9 / f64::from(RUNS_PER_SAMPLE));
        assert_eq!(value, [RUNS_PER_SAMPLE as f32]);
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[SAMPLES / 2])
}
