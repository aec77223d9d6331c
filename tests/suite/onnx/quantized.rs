//! Quantized models give the right numbers, and their products stay products of bytes.

use tensmith::{Device, Listing, Numerics, Options};

use super::{Written, check, compile};

/// Twenty repeats of the product of `[1, 2]` and `[[1, 0], [2, -4]]`, plus a bias.
const OPERANDS: &str = "weight w i8[40,2] 3 0 5 -2; weight w_scale f32[2] 0.5 2; weight w_zero i8[2] 1 0
                        weight step f32[] 0.5; weight zero u8[] 100; weight bias f32[2] 10 20
                        y = Add product bias; out y f32[2,2] 110 -140";

#[test]
fn each_spelling_of_a_quantized_product_multiplies_bytes() {
    for spelling in [
        "in q u8[n=2,40] 102 104; sums = MatMulInteger q w zero w_zero
         wide = Cast sums to=1; scale = Mul step w_scale; product = Mul wide scale",
        "in x f32[n=2,40] 1 2; q = QuantizeLinear x step zero; a = DequantizeLinear q step zero
         b = DequantizeLinear w w_scale w_zero; product = MatMul a b",
        "in q u8[n=2,40] 102 104; product = com.microsoft.MatMulIntegerToFloat q w step w_scale zero w_zero",
    ] {
        let text = format!("{OPERANDS}; {spelling}");
        check(&text);
        let plan = compile(&text, &Options::new()).unwrap().explain().unwrap();
        let listing = plan.listing(Listing::Optimized).unwrap();
        assert!(listing.lines().any(|line| line.contains("matmul(") && line.contains("i32")), "{listing}");
    }
}

#[test]
fn a_dynamically_quantized_layer_is_dequantized_in_the_epilogue() {
    // The range of `x` gives a step of 0.5 and a zero point of 55.
    let text =
        "in x f32[n=2,2] -27.5 100 1 2; weight w i8[2,80] 3; weight w_zero i8[80] 0; weight w_scale f32[80] 2
                q step zero = DynamicQuantizeLinear x; sums = MatMulInteger q w zero w_zero
                wide = Cast sums to=1; scale = Mul step w_scale; y = Mul wide scale";
    check(&format!("{text}; out y f32[2,80] {}{}", "435 ".repeat(80), "18 ".repeat(80)));
    let plan = compile(&format!("{text}; out y f32[] 0"), &Options::new()).unwrap().explain().unwrap();
    assert_eq!(plan.launches().last().unwrap().ops, ["matmul", "sub", "cast", "mul"]);
}

#[test]
fn the_padding_of_an_integer_convolution_is_its_zero_point() {
    // The sums of the deep one are odd and beyond 2²⁴, so f32 could not hold them.
    for channels in [1, 301] {
        let (edge, middle) = (channels * 245 * 253, 2 * channels * 245 * 253);
        check(&format!(
            "in x u8[1,{channels},2] 255; weight w u8[1,{channels},2] 255; weight xz u8[] 10; weight wz u8[] 2
             y = ConvInteger x w xz wz pads=1,1; out y i32[1,1,3] {edge} {middle} {edge}"
        ));
    }
}

#[test]
fn a_half_model_computes_in_its_own_dtype() {
    for dtype in ["f16", "bf16"] {
        check(&format!(
            "in x {dtype}[1,1,3] 1 2 4; weight k {dtype}[2,1,2] 1 1 2 -1; weight w {dtype}[2,2] 1 0 1 2
             c = Conv x k; p = MatMul c w; y = Relu p; out y {dtype}[1,2,2] 9 12 0 0"
        ));
    }
}

/// The encodings of the operands of a model's products.
fn encodings(text: &str, options: &Options) -> Vec<&'static str> {
    let plan = compile(text, options).unwrap().explain().unwrap();
    plan.launches().into_iter().flat_map(|launch| launch.encodings).collect()
}

#[test]
fn weights_in_blocks_stay_narrow_in_each_spelling() {
    // Along the sum, the weights are 1 and -0.5 in turn, and the activations 127 and 2.
    for (spelling, encoding) in [
        (
            "weight w u8[16,2,16] 122; weight s f32[32] 0.5
             y = com.microsoft.MatMulNBits x w s K=64 N=16 bits=4 block_size=32",
            "scaled u4",
        ),
        (
            "weight w u8[16,1,16] 51; weight s f32[16] 0.5; weight z u8[16] 1
             y = com.microsoft.MatMulNBits x w s z K=64 N=16 bits=2 block_size=64",
            "scaled u2",
        ),
        (
            "opset 21; weight t i8[16,64] 5 2; weight s f32[2,16] 0.5; weight z i8[2,16] 3; w = Transpose t
             b = DequantizeLinear w s z axis=0 block_size=32; y = MatMul x b",
            "scaled u8",
        ),
        // The codes are 3 and 13.
        (
            "weight w u8[512] 61; weight s f32[16] 1
             y = com.microsoft.MatMulBnb4 x w s K=64 N=16 block_size=64 quant_type=0",
            "scaled u4",
        ),
    ] {
        let text = format!("in x f32[n=2,64] 127 2; {spelling}; out y f32[2,16] 4032");
        check(&text);
        assert_eq!(encodings(&text, &Options::new()), ["f32", encoding], "{spelling}");
    }
}

#[test]
fn activations_are_rounded_only_where_the_model_allows_it_and_that_pays() {
    let model = |level: usize, sum: f64| {
        format!(
            "in x f32[n=2,64] 127 2.25; weight w u8[16,2,16] 122; weight s f32[32] 0.5
             y = com.microsoft.MatMulNBits x w s K=64 N=16 bits=4 block_size=32 accuracy_level={level}
             out y f32[2,16] {sum}"
        )
    };
    let (rounded, unrounded) = (4032.0, 4028.0);
    for (level, options, sum, left) in [
        (4, Options::new(), rounded, "scaled i8"),
        (1, Options::new(), unrounded, "f32"),
        (4, Options::new().numerics(Numerics::Exact), unrounded, "f32"),
        (4, Options::new().device(Device::soft()), unrounded, "f32"),
    ] {
        let text = model(level, sum);
        let written = Written::new(&text);
        let outputs = compile(&text, &options).unwrap().run(&written.inputs.as_inputs()).unwrap();
        assert_eq!(outputs["y"], written.expected["y"]);
        assert_eq!(encodings(&text, &options)[0], left);
    }
}
