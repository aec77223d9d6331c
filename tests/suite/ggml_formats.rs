//! ggml's formats expand to ggml's values.

use tensmith::{DType, GgmlFormat, Model, Options, Tensor};

/// For a block of arbitrary bytes, by llama.cpp's `gguf` package: the sum of each value times the sine of its
/// position, over the mean size of a value; and that mean.
const EXPECTED: [(u32, f64, f64); 12] = [
    (2, 2.62966, 1.624878e+00),
    (3, 1.79319, 4.171967e+00),
    (6, -7.36316, 3.655975e+00),
    (7, 5.15760, 7.659851e+00),
    (8, 7.64246, 3.048047e+01),
    (10, 3.61076, 2.076063e+04),
    (11, 12.47071, 3.052899e+03),
    (12, -14.59641, 1.190499e+02),
    (13, 4.85768, 2.701411e+02),
    (14, -1.37035, 1.618373e+01),
    (20, 1.95375, 2.242612e+01),
    (23, -55.05190, 3.400005e+02),
];

/// The weights of a matrix whose blocks are all `block`, as a product gives them, and how that reads them.
fn through_a_product(format: GgmlFormat, block: &[u8]) -> (Vec<f64>, &'static str) {
    const ROWS: usize = 32;
    let model = Model::build(|g| {
        let blocks = g.weight("w", Tensor::new(&[ROWS, format.block_bytes()], &block.repeat(ROWS)).unwrap());
        let x = g.input("x", DType::F32, [format.block_values(); 2]);
        g.output("y", x.matmul(format.expand(blocks).transpose(0, 1)));
    });
    let program = tensmith::compile(model.unwrap(), &Options::new().threads(1)).unwrap();
    let identity: Vec<f32> = (0..format.block_values().pow(2))
        .map(|at| f32::from(at % (format.block_values() + 1) == 0))
        .collect();
    let y =
        program.run(&[("x", Tensor::new(&[format.block_values(); 2], &identity).unwrap().as_ref())]).unwrap();
    let values = y["y"].iter().step_by(ROWS).map(|value| value.to_f64()).collect();
    (values, program.explain().unwrap().launches()[0].encodings[1])
}

#[test]
fn each_format_has_the_values_of_ggml_and_stays_narrow() {
    for (kind, sum, mean) in EXPECTED {
        let format = GgmlFormat::from_number(kind).unwrap();
        let block: Vec<u8> =
            (0..format.block_bytes()).map(|at| ((at * at * 37 + at * 102 + 44) % 251) as u8).collect();
        let (values, encoding) = through_a_product(format, &block);
        let own: f64 =
            values.iter().zip(1..).map(|(value, position)| value * f64::from(position).sin()).sum();
        assert!((own / mean - sum).abs() < 1e-4, "type {kind}: {}", own / mean);
        assert_ne!(encoding, "f32", "type {kind}");
    }
}

#[test]
fn a_scale_of_zero_leaves_the_minimum() {
    let block = [&[0, 0][..], &tensmith::f16::from_f32(-2.5).to_le_bytes(), &[0xf7; 16]].concat();
    assert_eq!(through_a_product(GgmlFormat::from_number(3).unwrap(), &block).0, [-2.5; 32]);
}

#[test]
fn what_is_not_whole_blocks_is_refused() {
    let format = GgmlFormat::from_name("q6_K").unwrap();
    for (dtype, bytes) in [(DType::U8, 200), (DType::I8, 210)] {
        let model = Model::build(|g| g.output("y", format.expand(g.input("x", dtype, [2, bytes]))));
        assert!(model.unwrap_err().to_string().contains("whole blocks of q6_K"));
    }
}
