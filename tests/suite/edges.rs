//! Programs at which a simplification that is nearly always right would be wrong.

use tensmith::{Device, ErrorKind, Options, TensorRef};

use crate::harness::{compile, numbers};

#[test]
fn an_index_is_checked_on_an_axis_that_has_no_stride() {
    let bodies = [
        "take(two_rows, at)",
        "take(one_row, at)",
        "take(broadcast(one_row, [3, 4]), at)",
        "take(slice(one_row, 0, 0, 0), at)",
        "scatter(slice(reshape(one_row, [4]), 0, 0, 1), at, f32([5.0]))",
        "take(one_row, at * 0 + 7)",
    ];
    let row = [1f32, 2.0, 3.0, 4.0];
    for (body, device) in bodies.iter().flat_map(|body| [(body, Device::cpu()), (body, Device::soft())]) {
        let text = format!(
            "fn main(one_row: f32[1, 4], at: i64[1]) {{ two_rows = concat(one_row, one_row, axis = 0)\n return {body} }}"
        );
        let inputs = [
            ("one_row", TensorRef::new(&[1, 4], &row).unwrap()),
            ("at", TensorRef::new(&[1], &[7i64]).unwrap()),
        ];
        let outcome = compile(&text, &Options::new().device(device)).run(&inputs);
        assert_eq!(outcome.err().map(|error| error.kind()), Some(ErrorKind::Index), "{body}");
    }
}

#[test]
fn scales_and_brackets_that_keep_f16_in_range_stay() {
    let cases = [
        // The unscaled product would be 102,400.
        ("q = x * 40.0\n return y = (q * 0.125) @ transpose(q)", 12800.0),
        // The scaled operand would be 2^-26, which rounds to 0.
        (
            "a = x * 0.0009765625\n b = broadcast(transpose(slice(x, 0, 0, 1)), [64, 512]) * 16384.0\n return y = (a @ b) * 0.0000152587890625",
            0.015625,
        ),
        // The product of the last two would be 65,536.
        (
            "a = x * 0.0009765625\n b = transpose(x) * 1024.0\n return y = (a @ b) @ (slice(x, 1, 0, 1) * 8.0)",
            4096.0,
        ),
    ];
    let ones = [tensmith::f16::ONE; 8 * 64];
    for (body, expected) in cases {
        let program = compile(&format!("fn main(x: f16[8, 64]) {{ {body} }}"), &Options::new());
        let outputs = program.run(&[("x", TensorRef::new(&[8, 64], &ones).unwrap())]).unwrap();
        assert!(numbers(&outputs["y"]).iter().all(|&y| y == expected), "{body}: {:?}", outputs["y"].at(0));
    }
}

#[test]
fn a_softmax_gives_subnormal_weights_their_values() {
    let scores = [0.0f32, 0.0, 0.0, -80.0, -87.0, -88.0, -95.0, -102.0, -110.0, f32::NEG_INFINITY];
    let program = compile("fn main(x: f32[10]) { return y = softmax(x) }", &Options::new());
    let weights = program.run(&[("x", TensorRef::new(&[10], &scores).unwrap())]).unwrap();
    for (score, weight) in scores.into_iter().zip(numbers(&weights["y"])) {
        let expected = f64::from(score).exp() / 3.0;
        let least_step = f64::from(f32::from_bits(1));
        assert!((weight - expected).abs() <= 1e-6 * expected + least_step, "{score}: {weight:e}");
    }
}
