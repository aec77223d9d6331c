//! A few very long rows are reduced and scanned in parts, whatever their length and wherever their axes lie.

use tensmith::{Device, Options};

use crate::harness::compile;

/// A prime, so that no parts are equal.
const LONG: usize = 131_101;

#[track_caller]
fn check(program: &str, device: &Device) {
    let text = format!("fn main({program} }}");
    let options = || Options::new().device(device.clone());
    let planned_for_long = compile(&text, &options().typical_dim("n", LONG));
    for length in [1, 37, LONG, 1 << 17] {
        let fixed = compile(&text, &options().dim("n", length));
        let inputs = fixed.sample_inputs(1).unwrap();
        for compiled in [&fixed, &planned_for_long] {
            let verification = compiled.verify(&inputs.as_inputs()).unwrap();
            assert!(verification.matches(), "{program} at {length}: {verification}");
        }
        let steps = fixed.explain().unwrap().launches().iter().filter(|launch| launch.kind != "copy").count();
        assert_eq!(steps > 1, length > 37, "{program} at {length}");
    }
}

#[test]
fn reductions_and_norms_are_done_in_parts() {
    for device in [Device::cpu(), Device::soft()] {
        check("x: f32[3, n]) { return mean(x * x)", &device);
        check("x: i32[n, 2]) { return max(x, [0])", &device);
        check("x: f32[n]) { return softmax(layer_norm(x))", &device);
    }
}

#[test]
fn a_gpu_scans_in_parts() {
    check("x: f32[2, n]) { return cumsum(abs(x))", &Device::soft());
    check("x: i16[n, 2]) { return cummin(x, 0)", &Device::soft());
}
