//! Convolutions and matmuls of operands that are both computed from bytes are done in integers on the CPU.

use tensmith::{Device, Numerics, Options};

use crate::harness::compile;

/// Ways to make `x` of `q: u8[..]`, and the encoding that the product reads it in.
const ACTIVATIONS: [(&str, &str); 9] = [
    ("cast(cast(q, i32) - 131, f32) * 0.02", "u8"),
    ("0.5 * (cast(bitcast(q, i8), f32) - -128.0)", "i8"),
    ("cast(q, f32)", "u8"),
    ("cast(cast(q, i32) - cast(zero, i32), f32) * scale", "u8"),
    // A zero point that no byte holds, or with a fraction, or for each channel; such a scale; wider codes.
    ("cast(cast(q, i32) - 256, f32)", "f32"),
    ("cast(q, f32) - 0.5", "f32"),
    ("cast(cast(q, i32) - cast(zeros, i32), f32)", "f32"),
    ("cast(q, f32) * cast(zeros, f32)", "f32"),
    ("cast(cast(q, i16) * 3, f32)", "f32"),
];

/// Ways to make `w` of `codes: i8[filters, ..]`, with `each: u8[filters, 1, ..]`.
const WEIGHTS: [&str; 3] = [
    "cast(codes, f32) * (cast(each, f32) * 0.001)",
    "cast(cast(bitcast(codes, u8), i32) - 120, f32) * 0.01",
    "cast(cast(bitcast(codes, u8), i32) - cast(each, i32), f32)",
];

/// Bytes of this shape that run through all their values in no order.
fn scrambled(shape: &[usize], dtype: &str) -> String {
    let count: usize = shape.iter().product();
    format!(
        "cast(reshape((iota({count}) * iota({count}) * 31 + iota({count}) * 17) / 7, {shape:?}), {dtype})"
    )
}

fn program(image: &[usize], filter: &[usize], x: &str, w: &str, y: &str) -> String {
    let mut column = vec![1; filter.len()];
    column[0] = filter[0];
    let (codes, each) = (scrambled(filter, "i8"), scrambled(&column, "u8"));
    format!(
        "fn main(q: u8{image:?}, zero: u8[], scale: f32[], zeros: u8[{channels}]) {{
           codes = {codes}
           each = {each}
           x = {x}
           w = {w}
           return y = {y}
         }}",
        channels = image[image.len() - 1],
    )
}

/// Checks the result against the interpreter's, and gives the schedule and the encoding of the left operand.
#[track_caller]
fn check(text: &str, options: &Options) -> (String, Option<&'static str>) {
    let program = compile(text, options);
    let mut inputs = program.sample_inputs(1).unwrap();
    let q = inputs.remove("q").unwrap();
    let any_byte = |at: usize| tensmith::Scalar::from_f64(q.dtype(), ((at * at * 13 + at) / 5 % 256) as f64);
    inputs.insert("q", tensmith::Tensor::from_fn(q.dtype(), q.shape(), any_byte).unwrap());
    let verification = program.verify(&inputs.as_inputs()).unwrap();
    assert!(verification.matches(), "{text}\n{verification}");
    let explanation = program.explain().unwrap();
    let encoding = explanation.launches().into_iter().find_map(|launch| launch.encodings.first().copied());
    (explanation.listing(tensmith::Listing::Schedule).unwrap(), encoding)
}

#[test]
fn each_spelling_of_a_padded_convolution_is_in_bytes_only_if_that_is_right() {
    let y = "conv(x, w, strides = [2, 1], dilations = [1, 2], before = [1, 2], after = [0, 1], groups = 2)";
    for (position, (x, encoding)) in ACTIVATIONS.into_iter().enumerate() {
        let weights = if encoding == "f32" { &WEIGHTS[position % 3..][..1] } else { &WEIGHTS };
        for w in weights {
            let text = program(&[2, 6, 7, 10], &[18, 3, 2, 5], x, w, y);
            assert_eq!(check(&text, &Options::new()).1, Some(encoding), "{text}");
        }
    }
}

#[test]
fn so_is_a_matmul() {
    for w in WEIGHTS {
        let text = program(&[2, 5, 70], &[19, 70], ACTIVATIONS[0].0, w, "x @ transpose(w)");
        assert_eq!(check(&text, &Options::new()).1, Some("u8"), "{text}");
    }
}

#[test]
fn winograd_takes_large_images_and_other_devices_and_exact_numerics_take_floats() {
    let y = "conv(x, w, before = [1, 1], after = [1, 1])";
    let text = program(&[1, 11, 13, 33], &[35, 3, 3, 33], ACTIVATIONS[0].0, WEIGHTS[1], y);
    let (schedule, encoding) = check(&text, &Options::new());
    assert!(schedule.contains("winograd 2x2") && encoding == Some("u8"), "{schedule}");
    for options in [Options::new().device(Device::soft()), Options::new().numerics(Numerics::Exact)] {
        assert_eq!(check(&text, &options).1, Some("f32"));
    }
}

#[test]
fn a_sum_that_could_overflow_stays_in_floats() {
    let (x, w) = ("cast(q | 255, f32)", "cast(bitcast(codes, u8) | 255, f32)");
    for (depth, is_in_bytes) in [(33_025, true), (33_026, false)] {
        let text = program(&[1, depth], &[3, depth], x, w, "x @ transpose(w)");
        assert_eq!(check(&text, &Options::new()).1 == Some("u8"), is_in_bytes);
    }
}
