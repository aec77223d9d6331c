//! Models that tempt an optimizer into a wrong answer, a test for each kind of mistake.
//! The expected values are worked out from the definitions of the ops.

use super::check;

/// `a @ b` is `[[4, 5], [10, 11]]`.
const FACTORS: &str = "in a f32[2,3] 1 2 3 4 5 6; in b f32[3,2] 1 0 0 1 1 1";

#[test]
fn the_scales_of_a_product_stay_with_their_terms() {
    for case in [
        "g = Gemm a b c alpha=0.5 beta=-2.0; y = Relu g; out y f32[2,2] 0 6.5 0 9.5",
        "g = Gemm a b alpha=3.0 beta=0.0; y = Add g c; out y f32[2,2] 15 13 33 31",
        "p = MatMul a b; s = Add p c; weight k f32[] 2; y = Mul s k; out y f32[2,2] 14 6 26 18",
        "weight w f32[2,3] 1 0 1 0 1 1; weight d f32[2] 1 2; g = Gemm a w d alpha=2.0 beta=3.0 transB=1
         weight gain f32[2] 2 3; weight shift f32[2] 1 -1; weight mean f32[2] 1 0; weight var f32[2] 4 1
         y = BatchNormalization g gain shift mean var epsilon=0.0; out y f32[2,2] 11 47 23 83",
        "in wild f32[2] inf 7; weight zero f32[] 0; none = Mul zero wild; p = MatMul a b; y = Add p none
         out y f32[2,2] nan 5 nan 11",
    ] {
        check(&format!("{FACTORS}; in c f32[2] 3 -2; {case}"));
    }
}

#[test]
fn an_addend_or_a_factor_broadcasts_as_it_is_written() {
    for case in [
        "weight c f32[2,1] 100 200; y = Add p c; out y f32[2,2] 104 105 210 211",
        "in c f32[2,1,1] 0 -4; y = Add c p; out y f32[2,2,2] 4 5 10 11 0 1 6 7",
        "weight k f32[1,1,1] 2; y = Mul p k; out y f32[1,2,2] 8 10 20 22",
    ] {
        check(&format!("{FACTORS}; p = MatMul a b; {case}"));
    }
}

#[test]
fn a_sum_of_no_products_is_zero() {
    for depth in ["0", "k=0"] {
        check(&format!(
            "in a f32[3,{depth}]; in b f32[{depth},2]; in c f32[2] 5 -7
             y = Gemm a b c; z = MatMul a b; out y f32[3,2] 5 -7; out z f32[3,2] 0"
        ));
    }
}

#[test]
fn a_product_is_rounded_only_where_the_model_rounds_it() {
    // 4097 is not a value of f16.
    check(
        "in a f16[1,2] 64 1; in b f16[2,1] 64 1; in c f16[1] -4096
         wa = Cast a to=1; wb = Cast b to=1; wc = Cast c to=1; g = Gemm wa wb wc; y = Cast g to=10
         out y f16[1,1] 1",
    );
    // Nor is 1025.5 one of bf16.
    check(&format!(
        "{FACTORS}; in c f32[2] 1025.5 0.001; na = Cast a to=16; nb = Cast b to=16; p = MatMul na nb
         wide = Cast p to=1; y = Add wide c; out y f32[2,2] 1029.5 5.001 1035.5 11.001"
    ));
}

#[test]
fn a_transpose_is_read_from_its_permutation() {
    for (order, product) in [("0,1", "1 3 3 7"), ("1,0", "1 4 2 6")] {
        check(&format!(
            "in a f32[2,2] 1 2 3 4; in b f32[2,2] 1 1 0 1
             t = Transpose a perm={order}; y = MatMul t b; out y f32[2,2] {product}"
        ));
    }
}

#[test]
fn attention_keeps_its_axis_and_its_guard() {
    // The exponentials of the scores are [[1, 3], [1, 9]].
    let scores = "in q f32[1,1,2,1] 1 2; in k f32[1,1,2,1] 0 1.0986123; in v f32[1,1,2,1] 20 40
                  kt = Transpose k perm=0,1,3,2; s = MatMul q kt";
    for (weights, result) in [
        ("p = Softmax s axis=3", "35 38"),
        ("p = Softmax s axis=2", "20 40"),
        (
            "in mask f32[2,2] -inf -inf 0 0; m = Add s mask; raw = Softmax m; bad = IsNaN raw
             weight zero f32[] 0; p = Where bad zero raw",
            "0 38",
        ),
        ("in mask f32[2,2] -inf -inf 0 0; m = Add s mask; p = Softmax m", "nan 38"),
    ] {
        check(&format!("{scores}; {weights}; y = MatMul p v; out y f32[1,1,2,1] {result}"));
    }
}

#[test]
fn large_arguments_do_not_overflow() {
    check(
        "in x f32[4] -1e20 -200 200 1e20; a = Softplus x; b = Tanh x; c = Sigmoid x
         out a f32[4] 0 0 200 1e20; out b f32[4] -1 -1 1 1; out c f32[4] 0 0 1 1",
    );
    check("in x f32[3] 0.3 0.7 -0.1; weight k f32[] 7e14; s = Mul x k; y = Softmax s; out y f32[3] 0 1 0");
    check(
        "in x f32[1,4] 29999 30001; weight gain f32[4] 1; y = LayerNormalization x gain epsilon=0.0
         out y f32[1,4] -1 1",
    );
}

#[test]
fn what_only_resembles_a_known_function_is_not_replaced_by_it() {
    for (axis, difference, result) in
        [("1,", "x m", "-1 1 1 -1"), ("0,", "x m", "-1 -1 1 1"), ("1,", "m x", "1 -1 -1 1")]
    {
        check(&format!(
            "opset 17; in x f32[2,2] 0 20 90 50; weight two f32[] 2; weight tiny f32[] 1e-5
             m = ReduceMean x axes={axis}; d = Sub {difference}; s = Pow d two; v = ReduceMean s axes={axis}
             e = Add v tiny; r = Sqrt e; y = Div d r; out y f32[2,2] {result}"
        ));
    }
    // erf(1) is 0.8427008.
    check(
        "in x f32[2] 1.41 -1.41; weight near f32[] 1.41; weight one f32[] 1; weight half f32[] 0.5
         s = Div x near; e = Erf s; g = Add e one; m = Mul x g; y = Mul m half
         out y f32[2] 1.2991041 -0.11089594",
    );
}

#[test]
fn written_padding_counts_and_a_pools_own_does_not() {
    check(
        "in x f32[1,1,2] -3 -5; weight pads i64[6] 0 0 1 0 0 1; p = Pad x pads
         y = MaxPool p kernel_shape=2,; z = MaxPool x kernel_shape=2, pads=1,1
         out y f32[1,1,3] 0 -3 0; out z f32[1,1,3] -3 -3 -5",
    );
}

#[test]
fn a_narrowing_cast_is_not_undone() {
    check(
        "in x f32[3] 2049 257 1e5; in n i32[2] 300 128
         h = Cast x to=10; a = Cast h to=1; bh = Cast x to=16; b = Cast bh to=1; s = Cast n to=3; c = Cast s to=6
         out a f32[3] 2048 257 inf; out b f32[3] 2048 256 99840; out c i32[2] 44 -128",
    );
}

#[test]
fn nan_and_infinity_survive_what_would_cancel() {
    check(
        "in x f32[4] 2 0 -inf nan; weight zero f32[] 0; a = Mul zero x; b = Sub x x; c = Div x x
         out a f32[4] 0 0 nan nan; out b f32[4] 0 0 nan nan; out c f32[4] 1 nan nan nan",
    );
}

#[test]
fn the_two_zeros_are_different_constants() {
    check(
        "in x f32[2] 3; weight p f32[] 0; weight m f32[] -0; weight both f32[2] 0 -0
         a = Div x p; b = Div x m; c = Div x both; out a f32[2] inf; out b f32[2] -inf; out c f32[2] inf -inf",
    );
}

#[test]
fn neighbouring_clips_keep_their_order_and_their_open_ends() {
    check(
        "in x f32[3] -9 -2 4; weight low f32[] -5; weight high f32[] -1
         r = Relu x; a = Clip r low; b = Clip r _ high; k = Clip x low high; c = Relu k
         out a f32[3] 0 0 4; out b f32[3] -1; out c f32[3] 0",
    );
}

#[test]
fn integer_quotients_truncate_and_remainders_follow_their_mode() {
    check(
        "in a i32[4] 9 -9; in b i32[4] 4 4 -4 -4; weight eight i32[] 8
         q = Div a b; e = Div a eight; m = Mod a b; f = Mod a b fmod=1
         out q i32[4] 2 -2 -2 2; out e i32[4] 1 -1; out m i32[4] 1 3 -3 -1; out f i32[4] 1 -1",
    );
}

#[test]
fn powers_keep_every_digit_of_an_integer() {
    check(
        "in x i32[3] 46341 -3 2; in e i64[3] 2 4294967297 4294967296; weight two f32[1] 2; weight half f32[] 0.5
         in minus f32[] -1; in odd i32[] 16777217
         a = Pow x two; b = Pow x e; c = Pow a half; d = Pow minus odd
         out a i32[3] -2147479015 9 4; out b i32[3] -2147479015 -3 0; out c i32[3] 0 3 2; out d f32[] -1",
    );
}

#[test]
fn the_unused_lanes_of_a_vector_join_no_reduction() {
    for length in [1, 5, 17, 35] {
        let log = -f64::from(length).ln();
        check(&format!(
            "in x f32[2,{length}] -4; weight last i64[1] 1; top = ReduceMax x last; logs = LogSoftmax x
             out top f32[2,1] -4; out logs f32[2,{length}] {log}"
        ));
    }
}

#[test]
fn every_output_is_written_whatever_else_it_is() {
    check(
        "in x f32[2] 0 1.0986123; weight w f32[2] 8 9
         gate = Sigmoid x; y = Mul x gate; twin = Sigmoid x; copy = Identity y
         out x f32[2] 0 1.0986123; out w f32[2] 8 9; out gate f32[2] 0.5 0.75; out twin f32[2] 0.5 0.75
         out y f32[2] 0 0.8239592; out copy f32[2] 0 0.8239592",
    );
}

#[test]
fn a_model_means_what_it_meant_when_it_was_written() {
    check("opset 12; in x f32[1,2,2] 3; y = Softmax x; out y f32[1,2,2] 0.25");
    check("opset 13; in x f32[1,2,2] 3; y = Softmax x; out y f32[1,2,2] 0.5");
    check("in x f32[2] 1 2; weight x f32[2] 0; y = Neg x; out y f32[2] -1 -2");

    let mut written = super::Written::new("in x f32[t=2] 1 2; y = Concat x x axis=0");
    let misdeclared = crate::onnx_files::input("y", crate::onnx_files::FLOAT, &["t"]);
    // The same `ValueInfoProto`, as field 12 of the graph instead of field 11.
    written.graph.extend([&[12 << 3 | 2], &misdeclared[1..]].concat());
    written.expected = super::Written::new("out y f32[4] 1 2").expected;
    super::check_model(&tensmith::Model::from_bytes(written.file()).unwrap(), &written);
}
