//! Views that no loop order makes affine, so that kernels divide to find an element.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tensmith::{Device, Options, TensorRef};

use crate::harness::{compile, numbers};

#[test]
fn slices_that_cut_across_reordered_windows() {
    // The rows of `image` lie in windows of 3 by 3, so these slices are not affine.
    let bodies = [
        "concat(slice(image, 0, 1, 5), slice(image, 0, 0, 1), axis = 0)",
        "exp(slice(image, 0, 1, 4))",
        "sum(slice(slice(image, 0, 2, 3), 2, 3, 17))",
        "softmax(flip(slice(slice(image, 0, 1, 5), 1, 1, 4), 2))",
        "slice(reshape(image, [-1]), 0, 7, 500) * 2.0",
        "slice(image, 0, 1, 4) + reshape(slice(reshape(image, [-1]), 0, 0, 888), [4, 6, 37])",
    ];
    let gpu = crate::cuda::has_gpu().then(|| Device::cuda(0));
    for (body, device) in [Device::cpu(), Device::soft()]
        .into_iter()
        .chain(gpu)
        .flat_map(|device| bodies.map(|body| (body, device.clone())))
    {
        let text = format!(
            "fn main(windows: f32[2, 2, 3, 3, 37]) {{
                image = reshape(permute(windows, [0, 2, 1, 3, 4]), [6, 6, 37])
                return {body} }}"
        );
        let program = compile(&text, &Options::new().device(device.clone()));
        let verification = program.verify(&program.sample_inputs(1).unwrap().as_inputs()).unwrap();
        assert!(verification.matches(), "{body} on {device}: {verification}");
    }
}

#[test]
fn a_repeated_iota_that_is_sliced_across_its_repeats() {
    let text = "fn main(x: i64[5, 2, n]) {
        rows = reshape(broadcast(reshape(iota(3), [1, 3, 1]), [2, 3, n]), [6, n])
        return y = x + unsqueeze(slice(rows, 0, 1, 5), 1) }";
    let zeros = [0i64; 5 * 2 * 4];
    let outputs = compile(text, &Options::new()).run(&[("x", TensorRef::new(&[5, 2, 4], &zeros).unwrap())]);
    assert_eq!(numbers(&outputs.unwrap()["y"]), [1.0, 2.0, 0.0, 1.0, 2.0].map(|row| [row; 8]).concat());
}

/// Reorders and repeats an input or an iota, flattens that, cuts across its rows, and uses the result.
fn random_program(rng: &mut ChaCha8Rng) -> String {
    let [a, b, repeats] = [(); 3].map(|()| rng.random_range(2..5));
    let (start, mut pick) = (rng.random_range(1..a * b - 1), |choices: &[&str]| {
        choices[rng.random_range(0..choices.len())].to_owned()
    });
    let (run, len) = (pick(&["n", "n", "5"]), a * b - start);
    let source = pick(&[
        &format!("slice(x, 2, 0, {run})"),
        "slice(x, 2, 0, 1)",
        &format!("reshape(cast(iota({}), f32), [{a}, {b}, 1])", a * b),
        &format!("reshape(cast(iota({a}), f32), [{a}, 1, 1])"),
        &format!("reshape(cast(iota({} * {run}), f32), [{a}, {b}, {run}])", a * b),
    ]);
    let reordered = pick(&["permute(full, [1, 0, 2])", "flip(permute(full, [1, 0, 2]), 2)", "flip(full, 1)"]);
    let result = pick(&[
        "wide * 2.0",
        "sum(wide, [1])",
        "sum(wide, [2])",
        "cumsum(wide, 2)",
        "concat(wide, wide, axis = 1)",
    ]);
    let (axis, mut shape) = (rng.random_range(0..3), vec![len.to_string(), run.clone()]);
    shape.insert(axis, repeats.to_string());
    let shape = shape.join(", ");
    let last = if run == "n" { "n" } else { "7" };
    format!(
        "fn main(x: f32[{a}, {b}, {last}], other: f32[{shape}]) {{
            full = broadcast({source}, [{a}, {b}, {run}])
            cut = slice(reshape({reordered}, [{rows}, {run}]), 0, {start}, {len})
            wide = other + unsqueeze(cut, {axis})
            return {result} }}",
        rows = a * b
    )
}

#[test]
fn random_cuts_agree_with_the_interpreter() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let gpu = crate::cuda::has_gpu().then(|| Device::cuda(0));
    for device in [Device::cpu(), Device::soft()].into_iter().chain(gpu) {
        for _ in 0..100 {
            let text = random_program(&mut rng);
            let program = compile(&text, &Options::new().device(device.clone()));
            let verification = program.verify(&program.sample_inputs(1).unwrap().as_inputs()).unwrap();
            assert!(verification.matches(), "{text} on {device}: {verification}");
        }
    }
}
