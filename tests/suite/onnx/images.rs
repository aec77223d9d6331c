//! Resizing and pooling pick the pixels that ONNX Runtime picks.

use super::check;

/// The numbers from 0 to `len - 1` as the input `x`, with a size that is fixed and one that is named.
fn ramps(len: usize) -> [String; 2] {
    let values: Vec<String> = (0..len).map(|value| value.to_string()).collect();
    ["", "n="].map(|name| format!("in x f32[1,1,{name}{len}] {}", values.join(" ")))
}

#[test]
fn a_scale_that_is_not_exact_picks_the_pixels_that_it_was_meant_to() {
    let nearest = "coordinate_transformation_mode=asymmetric nearest_mode=floor";
    for (len, scale, picked) in [(15, "0.2", "f32[1,1,3] 0 5 10"), (9, "0.33333334", "f32[1,1,3] 0 3 6")] {
        for x in ramps(len) {
            check(&format!("{x}; weight s f32[3] 1 1 {scale}; y = Resize x _ s {nearest}; out y {picked}"));
        }
    }
}

#[test]
fn a_resize_that_changes_no_size_changes_nothing() {
    for x in ramps(4) {
        check(&format!(
            "{x}; weight s f32[3] 1 1 1.2; y = Resize x _ s mode=linear; out y f32[1,1,4] 0 1 2 3"
        ));
    }
}

#[test]
fn antialiasing_leaves_an_axis_that_keeps_its_size() {
    check(
        "in x f32[2,2] 0 2 4 6; weight s f32[2] 1.2 0.5
         y = Resize x _ s mode=linear antialias=1; out y f32[2,1] 1 5",
    );
}

#[test]
fn a_scale_may_come_of_a_size_that_data_decides() {
    let rows = "in all f32[3,4] 0 2 4 6 9 9 9 9 2 4 6 8; in kept bool[3] 1 0 1; x = Compress all kept axis=0";
    // Half the size, with the weights 1, 3, 3 and 1 over 8, and the edges repeated.
    let halved = "out y f32[1,2] 2.25 5.75";
    let resize = "y = Resize x _ _ sizes mode=linear antialias=1";
    check(&format!("{rows}; weight sizes i64[2] 1 2; {resize}; {halved}"));
    check(&format!(
        "{rows}; weight sizes i64[2] 1 9; {resize} keep_aspect_ratio_policy=not_larger; {halved}"
    ));
    check(&format!(
        "{rows}; weight sizes i64[2] 1 1; {resize} keep_aspect_ratio_policy=not_smaller; {halved}"
    ));
}

#[test]
fn an_input_that_is_a_little_shorter_than_a_window_has_one() {
    for x in ramps(2) {
        check(&format!(
            "{x}; a = AveragePool x kernel_shape=3, strides=3, count_include_pad=1
             b = MaxPool x kernel_shape=3, strides=2,; c = MaxPool x kernel_shape=5, strides=2,
             out a f32[1,1,1] 0.5; out b f32[1,1,1] 1; out c f32[1,1,0]"
        ));
    }
}

#[test]
fn automatic_padding_heeds_ceil_mode_and_centres_windows_that_are_far_apart() {
    for x in ramps(8) {
        check(&format!(
            "{x}; a = MaxPool x kernel_shape=3, strides=3, auto_pad=VALID ceil_mode=1
             b = AveragePool x kernel_shape=1, strides=4, auto_pad=SAME_UPPER
             c = AveragePool x kernel_shape=2, strides=4, auto_pad=SAME_LOWER
             out a f32[1,1,3] 2 5 7; out b f32[1,1,2] 1 5; out c f32[1,1,2] 0.5 4.5"
        ));
    }
}

#[test]
fn windows_whose_sizes_are_too_intricate_to_name_still_pool() {
    check(
        "in x f32[n=1,1,h=6,w=8] 1; y = LpPool x kernel_shape=2,2 strides=4,4 auto_pad=SAME_UPPER
         out y f32[1,1,2,2] 2",
    );
}
