//! A NaN or an infinity reaches the outputs that an op's definition gives it, and no others.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::check;

/// One spatial axis of a transposed convolution.
#[derive(Clone, Copy)]
struct Axis {
    inputs: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    /// What is cut off in front, and what is added at the end.
    cut: usize,
    added: usize,
}

impl Axis {
    fn outputs(self) -> usize {
        (self.inputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1 + self.added - self.cut
    }

    /// Each input and tap whose product is not cut off, and where it goes.
    fn terms(self) -> Vec<[usize; 3]> {
        let pairs = (0..self.inputs).flat_map(|input| (0..self.taps).map(move |tap| (input, tap)));
        let place = |input, tap| usize::checked_sub(input * self.stride + tap * self.dilation, self.cut);
        pairs.filter_map(|(input, tap)| Some([input, tap, place(input, tap)?])).collect()
    }
}

fn listed(numbers: &[f64]) -> String {
    numbers.iter().map(f64::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_transposed_convolution_keeps_to_its_taps() {
    const GROUPS: usize = 2;
    /// The channels of a group, on both sides.
    const DEPTH: usize = 2;
    const CHANNELS: usize = GROUPS * DEPTH;
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for trial in 0..48 {
        let [down, across] = [(); 2].map(|()| {
            let stride = random.random_range(1..=4);
            Axis {
                inputs: random.random_range(2..=4),
                taps: random.random_range(1..=5),
                stride,
                dilation: [1, 1, 2, 3][random.random_range(0..4)],
                cut: random.random_range(0..=1),
                added: random.random_range(0..stride),
            }
        });
        let mut draw = |len: usize, special: Option<f64>| {
            let mut numbers: Vec<f64> = (0..len).map(|_| random.random_range(-4..=4).into()).collect();
            numbers[random.random_range(0..len)] = special.unwrap_or(1.0);
            numbers
        };
        let special = [f64::NAN, f64::INFINITY][trial % 2];
        let x = draw(CHANNELS * down.inputs * across.inputs, Some(special));
        let w = draw(
            CHANNELS * DEPTH * down.taps * across.taps,
            (trial % 5 < 2 || trial >= 30).then_some(special),
        );

        let mut y = vec![0.0; CHANNELS * down.outputs() * across.outputs()];
        for (channel, filter) in (0..CHANNELS * DEPTH).map(|pair| (pair / DEPTH, pair % DEPTH)) {
            let out = channel / DEPTH * DEPTH + filter;
            for [line, tap_line, out_line] in down.terms() {
                for [col, tap_col, out_col] in across.terms() {
                    let input = x[(channel * down.inputs + line) * across.inputs + col];
                    let weight =
                        w[((channel * DEPTH + filter) * down.taps + tap_line) * across.taps + tap_col];
                    y[(out * down.outputs() + out_line) * across.outputs() + out_col] += input * weight;
                }
            }
        }

        let both = |of: fn(Axis) -> usize| format!("{},{}", of(down), of(across));
        let attributes = [
            format!("strides={}", both(|axis| axis.stride)),
            format!("dilations={}", both(|axis| axis.dilation)),
            format!("pads={},0,0", both(|axis| axis.cut)),
            format!("output_padding={}", both(|axis| axis.added)),
        ];
        let height = if trial % 3 == 0 { "height=" } else { "" };
        // The weights are given, are computed from constants, or come with the run.
        let (source, step) = [("weight", "Identity"), ("weight", "Floor"), ("in", "Identity")][trial / 16];
        let dtype = if trial % 7 == 0 { "f64" } else { "f32" };
        let epilogue = if trial % 4 < 2 { "Identity" } else { "Floor" };
        let statements = [
            format!("in x {dtype}[1,{CHANNELS},{height}{}] {}", both(|axis| axis.inputs), listed(&x)),
            format!("{source} v {dtype}[{CHANNELS},{DEPTH},{}] {}", both(|axis| axis.taps), listed(&w)),
            format!("w = {step} v; sums = ConvTranspose x w group={GROUPS} {}", attributes.join(" ")),
            format!("y = {epilogue} sums"),
            format!("out y {dtype}[1,{CHANNELS},{}] {}", both(Axis::outputs), listed(&y)),
        ];
        check(&statements.join("\n"));
    }
}

#[test]
fn a_transposed_convolution_with_any_number_of_taps() {
    check(
        "in x f32[1,1,3] 1 nan 2; in w f32[1,1,taps=3] 1 2 3
         y = ConvTranspose x w strides=2,; out y f32[1,1,7] 1 2 nan nan nan 4 6",
    );
}

#[test]
fn a_weight_meets_nothing_beyond_the_input() {
    check(
        "in x f32[1,1,3] 1 2 3; in w f32[1,1,2] inf 1
         y = ConvTranspose x w; out y f32[1,1,4] inf inf inf 3",
    );
}

#[test]
fn a_widened_filter_ends_where_its_weights_do() {
    // The outputs lie at 0.75 and 3.25, and reach 2.5 to each side.
    check(
        "in x f32[5] 1 1 1 1 nan; weight scales f32[1] 0.4
         y = Resize x _ scales mode=linear antialias=1; out y f32[2] 1 nan",
    );
    check(
        "in x f32[5] nan 1 1 1 1; weight scales f32[1] 0.4
         y = Resize x _ scales mode=linear antialias=1; out y f32[2] nan 1",
    );
}

#[test]
fn a_region_reads_only_its_own_pixels() {
    let node = "y = RoiAlign x regions images coordinate_transformation_mode=output_half_pixel";
    // The sample is on the first image's last row.
    check(&format!(
        "in x f32[2,1,2,2] 1 1 3 3 nan nan nan nan; in regions f32[1,4] 0 1 1 2; in images i64[1] 0
         {node}; out y f32[1,1,1,1] 3"
    ));
    // The second region takes four samples across, and the first only one.
    check(&format!(
        "in x f32[1,1,1,8] 2 2 nan 5 5 5 5 5; in regions f32[2,4] 0 0 1 1 3 0 7 1; in images i64[2] 0 0
         {node}; out y f32[2,1,1,1] 2 5"
    ));
}

#[test]
fn an_infinity_is_not_moved_into_a_sum() {
    // A variance of 0 makes the first channel's scale infinite.
    check(
        "in x f32[1,1,1,2] 1 1; weight w f32[2,1,1,2] 3 -1; weight gain f32[2] 1; weight shift f32[2] 0
         weight mean f32[2] -1; weight var f32[2] 0 4; weight bias f32[2] -1
         c = Conv x w bias; y = BatchNormalization c gain shift mean var epsilon=0.0; out y f32[1,2,1,1] inf 1",
    );
    let chain = "in a f32[8,2] 3 -1; p = MatMul a b; y = MatMul p c; out y f32[8,1] inf";
    check(&format!("in b f32[2,8] 1; in c f32[8,1] inf 1 1 1 1 1 1 1; {chain}"));
    check(&format!("weight b f32[2,8] 1; weight c f32[8,1] inf 1 1 1 1 1 1 1; {chain}"));
}

#[test]
fn a_scale_is_not_moved_to_where_it_overflows() {
    check(
        "in a f32[4,2] 1e20; weight b f32[2,2] 1e20; weight k f32[] 1e-10
         s = Mul a k; y = MatMul s b; out y f32[4,2] 2e30",
    );
    check(
        "weight a f32[1,2] 1e38; in b f32[2,40] 1e-10; weight k f32[] 100
         p = MatMul a b; y = Mul p k; out y f32[1,40] 2e30",
    );
}

#[test]
fn causal_attention_hides_later_values() {
    for dtype in ["f32", "f64"] {
        check(&format!(
            "opset 23; in q {dtype}[1,1,12,1] 0; in v {dtype}[1,1,12,1] 2 2 2 2 2 2 2 2 2 2 inf nan
             y = Attention q q v is_causal=1; out y {dtype}[1,1,12,1] 2 2 2 2 2 2 2 2 2 2 inf nan"
        ));
    }
}

#[test]
fn a_subnormal_probability_has_a_logarithm() {
    check("in x f32[1,2] -90 0; p = Softmax x; y = Log p; out y f32[1,2] -90 0");
}
