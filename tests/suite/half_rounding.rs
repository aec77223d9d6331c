//! A kernel may skip a rounding to half, but not where that would change a decision or hide an overflow.

use tensmith::{Device, Model, Options, Tensor, f16};

/// The outputs of a body on `x`, as `f64`, on each kind of device.
#[track_caller]
fn check(body: &str, x: &[f32], expected: &[&[f64]]) {
    let halves: Vec<f16> = x.iter().copied().map(f16::from_f32).collect();
    let x = Tensor::new(&[x.len()], &halves).unwrap();
    for device in [Device::cpu(), Device::soft_hopper()] {
        let model = Model::parse(&format!("fn main(x: f16[n]) {{ {body} }}")).unwrap();
        let program = tensmith::compile(model, &Options::new().device(device)).unwrap();
        let inputs = [("x", x.as_ref())];
        let outputs = program.run(&inputs).unwrap();
        let outputs: Vec<Vec<f64>> = outputs
            .iter()
            .map(|(_, output)| output.iter().map(|element| element.to_f64()).collect())
            .collect();
        assert_eq!(outputs, expected, "{body}");
        let verification = program.verify(&inputs).unwrap();
        assert!(verification.matches(), "{body}: {verification}");
    }
}

#[test]
fn an_overflow_is_seen_however_far_back_it_is() {
    check("return abs(x * x) == inf", &[400.0, 2.0], &[&[1.0, 0.0]]);
    check("return f32(x * x / 1024 + 1) == inf", &[400.0, 2.0], &[&[1.0, 0.0]]);
    check("return mean(x * x) == inf", &[300.0, 2.0], &[&[1.0]]);
    check("s = x + x; return select(s == inf, 65504, s) * 0.5", &[50000.0, 2.0], &[&[32752.0, 2.0]]);
}

#[test]
fn widening_keeps_an_overflow() {
    check("return cast(exp(x), f64)", &[12.0, 0.0], &[&[f64::INFINITY, 1.0]]);
    check("return f32(x * x) / 4", &[400.0, 2.0], &[&[f64::INFINITY, 1.0]]);
}

#[test]
fn decisions_are_made_on_rounded_values() {
    // 2048 + 1 rounds back to 2048, and 1023.5 + 0.4 to 1024.
    check("return x + 1 > x", &[2048.0, 2.0], &[&[0.0, 1.0]]);
    check("return floor(x + 0.4), i32(x + 0.4)", &[1023.5], &[&[1024.0], &[1024.0]]);
    check("return (x + 1) % 2", &[2048.0], &[&[0.0]]);
}

#[test]
fn the_readers_of_a_stored_value_see_what_was_stored() {
    check("y = x + 1; return y, y - x", &[2048.0], &[&[2048.0], &[0.0]]);
}

#[test]
fn elsewhere_a_rounding_is_skipped_and_still_verifies() {
    check("return x + 1 - x", &[2048.0], &[&[1.0]]);
    check("return x * x / x", &[400.0], &[&[400.0]]);
    // The epilogue gets the sum before it would overflow.
    check("return (unsqueeze(x, 0) @ unsqueeze(x, 1)) / 1000", &[300.0, 400.0], &[&[250.0]]);
}
