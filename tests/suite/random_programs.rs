//! Random programs give the interpreter's answer, however they are compiled.
//!
//! `TENSMITH_TEST_SEEDS=5000..9000` tries other programs than the usual ones.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensmith::{Device, Options, Tensor, TensorRef};
use tensmith_ir::interpret::{Reference, lay_out, run};
use tensmith_ir::random_program::Case;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(asked) = std::env::var("TENSMITH_TEST_SEEDS") else { return usual };
    let (first, end) = asked.split_once("..").expect("a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

fn compiled_outputs(case: &Case, options: &Options) -> tensmith::Result<Vec<Tensor>> {
    let sizes = run(&case.graph, &case.inputs).unwrap().sizes;
    let declared = || case.graph.signature().zip(&case.inputs);
    let stored: Vec<(Tensor, Option<Vec<usize>>)> = declared()
        .map(|(input, tensor)| {
            let strides = input.strides.as_ref().map(|strides| sizes.eval_shape(strides).unwrap());
            (lay_out(input, tensor, &sizes).unwrap(), strides)
        })
        .collect();
    let mut inputs = Vec::new();
    for ((input, tensor), (memory, strides)) in declared().zip(&stored) {
        inputs.push(match strides {
            Some(strides) => {
                (&*input.name, TensorRef::strided(tensor.dtype(), tensor.shape(), strides, memory.bytes())?)
            }
            None => (&*input.name, tensor.as_ref()),
        });
    }
    let outputs = tensmith::compile(case.graph.clone(), options)?.run(&inputs)?;
    Ok(case.graph.outputs.iter().map(|output| outputs[&*output.name].clone()).collect())
}

fn fault(case: &Case, options: &Options) -> Option<String> {
    match catch_unwind(AssertUnwindSafe(|| compiled_outputs(case, options))) {
        Err(_) => Some("it panics".into()),
        Ok(Err(error)) => Some(error.to_string()),
        Ok(Ok(outputs)) => {
            let (output, comparison) =
                Reference::new(&case.graph, &case.inputs).unwrap().first_wrong(&outputs, 0.0)?;
            Some(format!("`{}`: {comparison}", case.graph.outputs[output].name))
        }
    }
}

fn check(options: Options, usual: Range<u64>) {
    const SHOWN: usize = 5;
    let failing = seeds(usual)
        .map(|seed| (seed, Case::random(seed)))
        .filter(|(_, case)| fault(case, &options).is_some());
    let report = |(seed, case): (u64, Case)| {
        let small = case.shrunk(&mut |case| fault(case, &options).is_some());
        format!(
            "seed {seed}: {}\n{small}",
            fault(&small, &options).unwrap_or("it fails only now and then".into())
        )
    };
    let failures: Vec<String> = failing.take(SHOWN).map(report).collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn on_the_cpu() {
    check(Options::new(), 0..150);
}

#[test]
fn on_the_soft_gpu() {
    check(Options::new().device(Device::soft()), 100..200);
}

#[test]
fn without_rewriting() {
    check(Options::new().no_rewrite(), 200..260);
}

#[test]
fn without_fusion() {
    check(Options::new().no_fuse(), 260..300);
}

#[test]
fn without_either_on_the_soft_gpu() {
    check(Options::new().device(Device::soft()).no_rewrite().no_fuse(), 300..330);
}
