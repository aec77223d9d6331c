//! Weights that a program computes from small integers reach the CPU's matmul as those integers.

use tensmith::{DType, Device, Expr, Model, Numerics, Options, Program, Scalar, Tensor, dims};
use tensmith_ir::builder::round_to_scaled_bytes;

const COLS: usize = 37;
const DEPTH: usize = 128;

/// A weight whose elements run through `count` values from `first` on, in no order.
fn weight<'g>(like: Expr<'g>, dtype: DType, shape: &[usize], first: f64, count: usize) -> Expr<'g> {
    let element = |at: usize| Scalar::from_f64(dtype, first + ((at * at * 31 + at * 17) / 7 % count) as f64);
    like.builder().weight("w", Tensor::from_fn(dtype, shape, element).unwrap())
}

fn bytes(x: Expr<'_>, per_row: usize) -> Expr<'_> {
    weight(x, DType::U8, &[COLS, per_row], 0.0, 256)
}

/// A scale for each group, as `[COLS, DEPTH]`.
fn scales(x: Expr<'_>, group: usize) -> Expr<'_> {
    (weight(x, DType::F32, &[COLS, DEPTH / group], -20.0, 41) * 0.001).repeat_each(1, group)
}

fn float(x: Expr<'_>) -> Expr<'_> {
    x.cast(DType::F32)
}

type Spelling = fn(Expr<'_>) -> Expr<'_>;

/// Weights `[COLS, DEPTH]`, and how the CPU reads them.
const SPELLINGS: &[(Spelling, &str)] = &[
    (|x| (float(bytes(x, DEPTH / 2).unpack_bits(4)) - 8.0) * scales(x, 32), "scaled u4"),
    (|x| scales(x, 64) * float(bytes(x, DEPTH / 4).unpack_bits(2)), "scaled u2"),
    (
        |x| float(weight(x, DType::I8, &[DEPTH, COLS], -128.0, 256).transpose(0, 1)) * scales(x, DEPTH),
        "scaled u8",
    ),
    (|x| float(weight(x, DType::I8, &[COLS, DEPTH], -128.0, 256)), "scaled u8"),
    (
        |x| {
            let zeros = weight(x, DType::I8, &[COLS, DEPTH / 32], -8.0, 16).repeat_each(1, 32);
            let signed = bytes(x, DEPTH).bitcast(DType::I8) >> 4;
            float(signed.cast(DType::I32) - zeros.cast(DType::I32)) * scales(x, 64)
        },
        "scaled u4",
    ),
    (
        |x| {
            let packed = bytes(x, DEPTH / 2);
            let zeros = (weight(x, DType::F32, &[COLS, 1], 0.0, 50) * 0.3).broadcast([COLS, DEPTH]);
            (float(x.builder().concat(1, &[packed >> 4, packed & 15])) - zeros) * scales(x, 32)
        },
        "scaled u4",
    ),
    (
        |x| {
            let codes = bytes(x, DEPTH / 2).unpack_bits(4).flatten();
            weight(x, DType::F32, &[16], -9.0, 19).gather(0, codes).reshape([COLS, DEPTH]) * scales(x, 64)
        },
        "scaled u4",
    ),
    // A difference that wraps is no zero point.
    (|x| float(bytes(x, DEPTH / 2).unpack_bits(4) - 8) * scales(x, 32), "scaled u8"),
    (|x| float(bytes(x, DEPTH)) * scales(x, 16), "scaled u8"),
    // Groups that are too short, or run across the sum, and codes that are too wide.
    (|x| float(bytes(x, DEPTH)) * scales(x, 8), "f32"),
    (|x| float(bytes(x, DEPTH)) * weight(x, DType::F32, &[DEPTH], 1.0, 5), "f32"),
    (|x| float(weight(x, DType::I16, &[COLS, DEPTH], -300.0, 600)) * scales(x, 32), "f32"),
];

fn linear(activations: Spelling, weights: Spelling) -> Model {
    Model::build(|g| {
        let x = g.input("x", DType::F32, dims![2, "m", DEPTH]);
        g.output("y", activations(x).matmul(weights(x).transpose(0, 1)) + x.slice(2, 0, COLS));
    })
    .unwrap()
}

/// Checks the results against the interpreter's, and gives the encodings of the product's operands.
#[track_caller]
fn check(program: &Program) -> Vec<&'static str> {
    for m in [0, 1, 3, 11] {
        let wave = |at: usize| Scalar::from_f64(DType::F32, (at as f64 * 0.37).sin());
        let x = Tensor::from_fn(DType::F32, &[2, m, DEPTH], wave).unwrap();
        let verification = program.verify(&[("x", x.as_ref())]).unwrap();
        assert!(verification.matches(), "{m} rows: {verification}");
    }
    program.explain().unwrap().launches().into_iter().flat_map(|launch| launch.encodings).collect()
}

#[test]
fn each_spelling_stays_narrow_on_the_cpu_and_is_expanded_elsewhere() {
    for (position, &(weights, encoding)) in SPELLINGS.iter().enumerate() {
        let model = linear(|x| x, weights);
        for (device, encoding) in [(Device::cpu(), encoding), (Device::soft(), "f32")] {
            let program = tensmith::compile(&model, &Options::new().device(device)).unwrap();
            assert_eq!(check(&program), ["f32", encoding], "spelling {position}");
        }
    }
}

#[test]
fn only_the_codes_and_their_scales_are_held() {
    let program = tensmith::compile(linear(|x| x, SPELLINGS[0].0), &Options::new()).unwrap();
    let held = program.explain().unwrap().planned_bytes(&[]).unwrap()[0].weights as usize;
    assert!(held <= COLS * DEPTH * 5 / 8 + 512, "{held} bytes");
}

#[test]
fn the_product_is_of_integers_if_the_program_rounds_its_activations_or_the_user_allows_it() {
    let encodings = |activations: Spelling, spelling: usize, numerics: Numerics| {
        let model = linear(activations, SPELLINGS[spelling].0);
        check(&tensmith::compile(model, &Options::new().numerics(numerics)).unwrap())
    };
    for (spelling, &(_, encoding)) in SPELLINGS.iter().enumerate().take(6) {
        assert_eq!(encodings(round_to_scaled_bytes, spelling, Numerics::Exact), ["scaled i8", encoding]);
    }
    assert_eq!(encodings(|x| x, 0, Numerics::Approximate), ["scaled i8", "scaled u4"]);
    assert_eq!(encodings(|x| x, 0, Numerics::Finite), ["f32", "scaled u4"]);
    // A group is shorter than that of the bytes, and the levels of a table are not integers.
    assert_eq!(encodings(round_to_scaled_bytes, 8, Numerics::Exact), ["f32", "scaled u8"]);
    assert_eq!(encodings(round_to_scaled_bytes, 6, Numerics::Exact), ["f32", "scaled u4"]);
}

#[test]
fn rounding_to_bytes_hides_no_nan_or_infinity_and_makes_none_of_zeros() {
    let model = linear(round_to_scaled_bytes, SPELLINGS[0].0);
    let program = tensmith::compile(model, &Options::new()).unwrap();
    let mut x = vec![0f32; 4 * DEPTH];
    x[DEPTH + 100] = f32::NAN;
    x[2 * DEPTH + 100] = f32::INFINITY;
    let y = program.run(&[("x", Tensor::new(&[2, 2, DEPTH], &x).unwrap().as_ref())]).unwrap();
    let rows: Vec<&[f32]> = y["y"].as_slice().unwrap().chunks(COLS).collect();
    assert!([0, 3].iter().all(|&row| rows[row].iter().all(|&y| y == 0.0)));
    assert!([1, 2].iter().all(|&row| rows[row].iter().all(|y| y.is_nan())));
}

#[test]
fn a_product_of_constants_is_done_once() {
    let constant: Spelling = |x| weight(x, DType::F32, &[1, DEPTH], -3.0, 7);
    assert!(check(&tensmith::compile(linear(constant, SPELLINGS[0].0), &Options::new()).unwrap()).is_empty());
}
