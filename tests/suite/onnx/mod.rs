//! ONNX models, from the bytes of their files to their results.

mod attention;
mod control;
mod files;
mod fused;
mod images;
mod notation;
mod quantized;
mod random;
mod sizes;
mod spreading;
mod table;
mod traps;

use notation::Written;
use tensmith::{Device, Model, Options, Program, Tensors};

use crate::harness::numbers;

/// Runs a model in the [notation](notation) on `cpu` and `soft`, and compares its outputs with those stated.
#[track_caller]
fn check(text: &str) {
    let written = Written::new(text);
    check_model(&Model::from_bytes(written.file()).unwrap(), &written);
}

#[track_caller]
fn check_model(model: &Model, written: &Written) {
    for device in [Device::cpu(), Device::soft()] {
        let program = tensmith::compile(model, &Options::new().device(device.clone())).unwrap();
        assert_close(&program.run(&written.inputs.as_inputs()).unwrap(), &written.expected, &device);
    }
}

#[track_caller]
fn assert_close(actual: &Tensors, expected: &Tensors, device: &Device) {
    assert_eq!(actual.len(), expected.len());
    for (name, expected) in expected.iter() {
        let actual = &actual[name];
        assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{name}");
        let tolerance = if expected.dtype().is_float() { 1e-5 } else { 0.0 };
        let agree = |(&a, &e): (&f64, &f64)| match e.is_finite() {
            true => (a - e).abs() <= tolerance * e.abs().max(0.1),
            false => a == e || (a.is_nan() && e.is_nan()),
        };
        let (actual, expected) = (numbers(actual), numbers(expected));
        assert!(actual.iter().zip(&expected).all(agree), "{name} on {device}: {actual:?}, not {expected:?}");
    }
}

fn compile(text: &str, options: &Options) -> tensmith::Result<Program> {
    tensmith::compile(Model::from_bytes(Written::new(text).file())?, options)
}
