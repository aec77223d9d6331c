//! Fused kernels in the layouts and at the sizes where their threads are laid out differently.

use std::ops::Range;

use tensmith::{Device, Options};

use crate::numbers::{assert_no_faults, errors};
use crate::programs::{on_gpu, text};
use crate::{Test, compile};

pub const TESTS: &[Test] = tests![kernels_agree_with_the_cpu];
pub const PLANNING_TESTS: &[Test] = tests![plans_for_a_gpu_agree_with_the_cpu];

/// Each runs with `n` at each of its sizes, both fixed and left open.
#[rustfmt::skip]
pub const KERNELS: &[(&str, [usize; 2], &str)] = &[
    // Transposes.
    ("bf16", [64, 1001], "x: T[3, 64, n]) { return transpose(x)"),
    ("bf16", [72, 515], "x: T[2, n, 3]) { return transpose(x) * 2"),
    ("f16", [256, 333], "x: T[2, 3, n], y: T[2, n, 3]) { return transpose(x) + y"),
    ("f32", [128, 131], "x: T[n, 200], y: T[200, n]) { return x + transpose(y)"),
    ("f64", [96, 77], "x: T[5, n, 65]) { return permute(x, [2, 0, 1])"),
    ("i8", [160, 45], "x: T[n, 272]) { return transpose(x)"),
    ("bf16", [16, 13], "x: T[2, n, 33, 2, 2, 24], b: T[24]) { return permute(x + b, [0, 5, 1, 3, 2, 4])"),
    // Positions that take divisions.
    ("bf16", [12, 9], "x: T[4, n, 10, 64], w: T[64, 32, 4, 4]) { return conv_transposed(x, w, strides = [2, 2], before = [1, 1])"),
    ("f32", [600, 501], "x: T[n, 6, 24]) { return slice(reshape(permute(x, [1, 0, 2]), [144 * n]), 0, 8, 100 * n)"),
    // Rows that are not aligned.
    ("bf16", [1030, 517], "x: T[600, n]) { return slice(x, 1, 1, 511) * 3"),
    ("f32", [9000, 9001], "x: T[n, 3], b: T[3]) { return x * b"),
    // Windows and pads.
    ("bf16", [64, 33], "x: T[2, n, 20, 16]) { return max(windows(pad(permute(x, [0, 3, 1, 2]), 0, [0, 0, 1, 0], [0, 0, 2, 0]), 2, 3), [4])"),
    ("bf16", [32, 27], "x: T[4, 40, n, 31]) { return max_pool(x, [3, 3], before = [1, 1], after = [1, 1])"),
    ("bf16", [16, 23], "x: T[3, n, 30, 48]) { return average_pool(permute(x, [0, 3, 1, 2]), [3, 2], strides = [2, 2], before = [1, 0], after = [1, 1])"),
    ("f32", [32, 29], "x: T[3, 33, n, 64]) { return permute(max_pool(x, [4, 4], strides = [4, 4]), [0, 2, 3, 1])"),
    ("f32", [64, 9], "x: T[7, n], f: T[]) { return exp(pad(x, f, [2, 3], [0, 5]))"),
    // Reductions of columns.
    ("bf16", [64, 5001], "x: T[3, n, 200]) { return sum(x * x, [1])"),
    ("f32", [40, 700], "x: T[2, n, 1023]) { return softmax(x, 1)"),
    ("bf16", [64, 200], "x: T[50, n, 64]) { return transpose(layer_norm(x, 1))"),
    ("f32", [48, 300], "x: T[n, 130]) { return min(select(x == max(x, [0]), reshape(iota(n), [n, 1]), 9999), [0])"),
    // Scans of columns.
    ("f32", [1024, 1031], "x: T[n, 1040]) { return cumsum(abs(x), 0)"),
    ("bf16", [5, 20], "x: T[n, 66000]) { return cummax(x, 0)"),
    // Rows that are stored transposed.
    ("bf16", [128, 200], "x: T[3, 1500, n]) { return transpose(softmax(x))"),
    ("f32", [24, 700], "x: T[2, 2100, n]) { return transpose(layer_norm(x))"),
    // Statistics of parts, with the channels last and first.
    ("bf16", [9216, 9001], "x: T[2, n, 32], g: T[32, 1]) { return reshape(layer_norm(reshape(transpose(x), [2, 8, 4 * n])), [2, 32, n]) * g"),
    ("f32", [12_000, 11_987], "x: T[2, n, 24]) { return layer_norm(reshape(transpose(x) + 100, [2, 8, 3 * n]))"),
    ("f32", [4096, 4099], "x: T[2, n, 16]) { d = x - mean(x, [1]) \n return d * rsqrt(mean(d * d, [1]))"),
    ("bf16", [2048, 2053], "x: T[2, n, 72]) { return transpose(log_softmax(x, 1))"),
    ("f32", [98_304, 70_001], "x: T[2, n]) { return softmax(select(iota(n) < 40000, -inf, x))"),
    ("f32", [640, 641], "x: T[n, 16, 49]) { return sum(x * x, [0, 2])"),
    ("f32", [512, 401], "x: T[n, 768], y: T[n, 768]) { d = abs(x - y) \n return mean(select(d < 1, d * d, d))"),
    // Scatters that are sorted.
    ("f32", [600, 131], "x: T[37, 80], at: T[n, 1], u: T[n, 80]) { return scatter(x, broadcast(cast(tanh(at) * 36, i64), [n, 80]), u, 0, sum)"),
    ("f32", [5000, 200], "x: T[3, 50], at: T[3, n], u: T[3, n]) { return scatter(x, cast(tanh(at) * 49, i32), u, 1)"),
    // Indices that need no check.
    ("f32", [600, 131], "x: T[37, 80], at: T[n, 1], u: T[n, 80]) { return scatter(x, broadcast(minimum(maximum(cast(at * 30, i64), -37), 36), [n, 80]), u, 0, sum)"),
    ("bf16", [20_000, 70_001], "x: T[3, n]) { return gather(x, slice(argsort(x, descending = true), 1, 0, 50), 1)"),
    // Products that are many and tiny, that slide, and that read planes.
    ("bf16", [2000, 3], "a: T[n, 2, 3], b: T[n, 3, 40]) { return a @ b"),
    ("bf16", [28, 13], "x: T[6, 20, n, 96], w: T[96, 7, 7, 1]) { return conv(x, w, before = [3, 3], after = [3, 3], groups = 96) + x"),
    ("bf16", [32, 19], "x: T[2, 40, n, 24], w: T[48, 1, 1, 40]) { return permute(conv(permute(x, [0, 2, 3, 1]), w), [0, 3, 1, 2])"),
    ("bf16", [32, 19], "x: T[2, 16, n, 24], w: T[16, 3, 3, 1]) { return conv(permute(x, [0, 2, 3, 1]), w, before = [1, 1], after = [1, 1], groups = 16)"),
];

fn kernels_agree_with_the_cpu() {
    agree_with_the_cpu(&on_gpu(), 0..2);
}

/// The soft GPU gets the same parts and pads as a real one. It is slow, so it takes only the awkward sizes.
fn plans_for_a_gpu_agree_with_the_cpu() {
    agree_with_the_cpu(
        &Options::new().device("soft:hopper".parse::<Device>().unwrap()).strict_device().min_batch(0),
        1..2,
    );
}

fn agree_with_the_cpu(on_device: &Options, which_sizes: Range<usize>) {
    assert_no_faults(KERNELS, |&(dtype, sizes, program)| {
        let text = text(program, dtype);
        let tolerance = if dtype.ends_with("16") { 1e-2 } else { 3e-5 };
        let mut faults = Vec::new();
        let open = compile(&text, &on_device.clone().typical_dim("n", sizes[0]));
        for &size in &sizes[which_sizes.clone()] {
            let cpu = compile(&text, &Options::new().dim("n", size));
            let inputs = cpu.sample_inputs(1).unwrap();
            let expected = cpu.run(&inputs.as_inputs()).unwrap();
            let fixed = compile(&text, &on_device.clone().dim("n", size));
            for (kind, gpu) in [("open", &open), ("fixed", &fixed)] {
                let [actual, again] = [(); 2].map(|()| gpu.run(&inputs.as_inputs()).unwrap());
                let [overall, worst] = errors(&actual["output"], &expected["output"]);
                let is_right = overall < tolerance && worst < tolerance;
                if !is_right || actual["output"].bytes() != again["output"].bytes() {
                    faults.push(format!("{program} at {size}, {kind}: off by {worst}, or does not repeat"));
                }
            }
        }
        faults
    });
}
