//! Shapes that the plain method would be slow on: each takes a better one, and still agrees with the interpreter.

use tensmith::{Listing, Options};

use crate::harness::compile;

/// Checks the results at each of `sizes` for `n`, and gives the listing of the program that takes any.
#[track_caller]
fn check(program: &str, sizes: &[usize], listing: Listing) -> String {
    let text = format!("fn main({program} }}");
    let general = compile(&text, &Options::new());
    for &size in sizes {
        let fixed = compile(&text, &Options::new().dim("n", size));
        let inputs = fixed.sample_inputs(1).unwrap();
        for compiled in [&fixed, &general] {
            let verification = compiled.verify(&inputs.as_inputs()).unwrap();
            assert!(verification.matches(), "{program} at {size}: {verification}");
        }
    }
    general.explain().unwrap().listing(listing).unwrap()
}

#[track_caller]
fn check_schedule(program: &str, sizes: &[usize], expected: &str) {
    let schedule = check(program, sizes, Listing::Schedule);
    assert!(schedule.contains(expected), "{schedule}");
}

#[test]
fn the_start_of_a_sort_is_selected() {
    for (count, dtype) in [(1, "f32"), (5, "i8"), (40, "f64"), (40, "bf16")] {
        let sorted = format!("argsort({dtype}(floor(x * 9)), descending = true)");
        let program = format!("x: f32[2, n]) {{ return slice({sorted}, 1, 0, {count})");
        check_schedule(&program, &[40, 81, 700], &format!("first {count})"));
    }
    let two_readers = "x: f32[n, 2]) { s = argsort(x, 0); return slice(s, 0, 0, 2), slice(s, 0, 3, 4) + 1";
    check_schedule(two_readers, &[7, 50], "first 7)");
}

#[test]
fn elements_that_lie_a_few_apart_are_loaded_and_stored_at_any_length() {
    let lengths = [1, 7, 8, 17, 67];
    for step in 2..=4 {
        let last = step - 1;
        check(&format!("x: f32[n, {step}]) {{ return slice(x, 1, {last}, 1) * 2"), &lengths, Listing::Ir);
        check(&format!("x: i32[n, {step}]) {{ return flip(slice(x, 1, 0, 1), 0) + 1"), &lengths, Listing::Ir);
        check_schedule(&format!("x: f32[{step}, n]) {{ return transpose(x)"), &lengths, "over [n]");
        check_schedule(&format!("x: f32[n, {step}]) {{ return softmax(x)"), &lengths, "over [n] ");
    }
    check("x: f32[3, n]) { return flip(x, 1)", &lengths, Listing::Ir);
    check("x: f32[n]) { return broadcast(unsqueeze(x, 1), [n, 3])", &lengths, Listing::Ir);
}

#[test]
fn the_taps_of_a_small_window_are_written_out() {
    for pooling in ["max_pool", "average_pool"] {
        let program = format!("x: f32[1, 2, 5, n]) {{ return {pooling}(x, [3, 3], [2, 2])");
        let schedule = check(&program, &[3, 20, 45], Listing::Schedule);
        assert!(!schedule.contains("] x ["), "{schedule}");
    }
}

#[test]
fn rows_that_are_stored_as_columns_pass_through_a_tile() {
    for width in [33, 300, 2100] {
        check(
            &format!("x: f32[2, n, {width}]) {{ return permute(softmax(x), [0, 2, 1])"),
            &[1, 21],
            Listing::Ir,
        );
    }
    check(
        "x: f32[19, n]) { return transpose(cumsum(x, 1)), transpose(rms_norm(x))",
        &[0, 5, 70],
        Listing::Ir,
    );
}

#[test]
fn a_convolution_of_few_filters_is_no_product() {
    for (channels, filter, groups) in [(3, "3, 5, 5, 1", 3), (1, "2, 3, 3, 1", 1), (8, "1, 3, 3, 8", 1)] {
        let program = format!(
            "x: f32[2, 6, n, {channels}], w: f32[{filter}]) {{
               return conv(x, w, [1, 2], before = [2, 2], after = [1, 2], groups = {groups})"
        );
        let schedule = check(&program, &[1, 37], Listing::Schedule);
        assert!(!schedule.contains("conv("), "{schedule}");
    }
    let doubled = "x: f32[1, 5, n, 4], w: f32[8, 3, 3, 1]) { return conv(x, w, groups = 4)";
    check_schedule(doubled, &[3, 12], "by depthwise");
    let grouped =
        "x: f32[2, 5, n, 15], w: f32[10, 2, 4, 3]) { return conv(x, w, before = [1, 2], groups = 5)";
    check_schedule(grouped, &[2, 19], "by depthwise");
}

#[test]
fn the_phases_of_a_transposed_convolution_are_interleaved_with_no_division() {
    for (filter, attributes) in [("8, 16, 4, 4", ", before = [1, 1], after = [1, 1]"), ("8, 1, 2, 2", "")] {
        let program = format!(
            "x: f32[1, 5, n, 8], w: f32[{filter}]) {{ return relu(conv_transposed(x, w, [2, 2]{attributes}))"
        );
        let kernels = check(&program, &[1, 19], Listing::Kernels);
        assert!(!kernels.contains("div"), "{kernels}");
    }
}

#[test]
fn a_filter_that_varies_is_packed_in_each_run() {
    let flat = "x: f32[4, 14, n, 32], w: f32[33, 3, 3, 32]) { return conv(x, w, before = [1, 0])";
    check_schedule(flat, &[3, 7], "by winograd");
    let solid = "x: f32[2, 5, 7, n, 20], w: f32[48, 2, 3, 3, 20]) {
      return conv(x, w, [2, 1, 1], [2, 1, 1], before = [3, 1, 1], after = [1, 1, 0])";
    check_schedule(solid, &[2, 7], "by winograd");
    let strided = "x: f16[1, 140, n, 2], w: f16[6, 2, 1, 1]) { return conv(x, w, [2, 1], groups = 2)";
    check(strided, &[31], Listing::Ir);
    check(
        "x: f32[1, 140, n, 4], w: f32[6, 2, 1, 2]) { return conv(x, w, [2, 1], groups = 2)",
        &[31],
        Listing::Ir,
    );
}

#[test]
fn a_product_in_f64_has_a_main_loop() {
    check_schedule("a: f64[2, n, 260], b: f64[2, 260, 11]) { return a @ b", &[3, 13], "by panels");
    let turned = "a: f64[5, n], b: f64[70, 5]) { return relu(transpose(a) @ transpose(b))";
    check_schedule(turned, &[0, 200], "by panels then");
}

#[test]
fn groups_of_channels_are_normalized_with_channels_in_lanes() {
    let program = "x: f32[2, 2, 3, n], w: f32[12, 2, 1, 1]) {
      y = conv_channels_first(x, w)
      return layer_norm(reshape(y, [2, 3, 12*n]))";
    check_schedule(program, &[1, 5, 400], "concat");
}

#[test]
fn halving_and_doubling_an_image_divides_no_index() {
    let program = "x: f32[1, 2, n, n], w: f32[8, 2, 1, 1], v: f32[8, 16, 1, 1]) {
      y = conv_channels_first(x, w)
      half = max_pool(y, [2, 2], [2, 2])
      twice = reshape(broadcast(reshape(half, [1, 8, n / 2, 1, n / 2, 1]), [1, 8, n / 2, 2, n / 2, 2]), [1, 8, 2*(n / 2), 2*(n / 2)])
      return conv_channels_first(concat(y, twice, axis = 1), v), max_pool(max_pool(half, [2, 2], [2, 2]), [2, 2], [2, 2])";
    let kernels = check(program, &[8, 22], Listing::Kernels);
    assert!(!kernels.contains("div"), "{kernels}");
}

#[test]
fn indices_that_fit_are_compared_in_32_bits() {
    let kernels =
        check("x: f32[n, 70]) { return arg_extreme(floor(x * 3), 1, max)", &[0, 9], Listing::Kernels);
    assert!(kernels.contains("i32"), "{kernels}");
    check(
        "x: f32[n, 70]) { return select(unsqueeze(iota(n), 1) * 3 - 40 < iota(70), x, 0)",
        &[50],
        Listing::Ir,
    );
}

#[test]
fn a_running_sum_across_rows_keeps_its_small_terms() {
    let text = "fn main(x: f32[3, 16]) { return cumsum(x, 0) }";
    let rows = [[1e8, f32::INFINITY], [1.0, 1.0], [-1e8, 1.0]].map(|pair| pair.repeat(8)).concat();
    let x = tensmith::Tensor::new(&[3, 16], &rows).unwrap();
    let sums = compile(text, &Options::new()).run(&[("x", x.as_ref())]).unwrap();
    assert_eq!(sums["output"].as_slice::<f32>().unwrap()[32..34], [1.0, f32::INFINITY]);
}
