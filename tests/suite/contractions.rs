//! Products take any pointwise epilogue, and the schedule says by which method they run.

use tensmith::{Device, Listing, Model, Numerics, Options};

use crate::harness::compile;

#[test]
fn an_epilogue_takes_any_side_inputs_and_outputs() {
    let products = [
        ("x: T[2, n, 24], w: T[24, 40], r: T[2, n, 40], g: T[2, n, 1]", "x @ w"),
        ("x: T[2, n, 9, 8], w: T[40, 3, 3, 8], r: T[2, 1, 7, 40], g: T[2, 1, 1, 1]", "conv(x, w)"),
    ];
    for device in [Device::cpu(), Device::soft_hopper()] {
        for (inputs, product) in products {
            for dtype in ["f32", "f16"] {
                let text = format!(
                    "fn main({inputs}) {{ p = {product}; h = sigmoid(p) * r; return p, h, y = f32(h * g + r) }}"
                );
                let options = Options::new().device(device.clone()).typical_dim("n", 13);
                let program = compile(&text.replace('T', dtype), &options);
                let explanation = program.explain().unwrap();
                let computing = explanation.launches().into_iter().filter(|launch| launch.kind != "copy");
                assert_eq!(computing.count(), 1, "{explanation}");

                let inputs = program.sample_inputs(3).unwrap();
                let verification = program.verify(&inputs.as_inputs()).unwrap();
                assert!(verification.matches(), "{product} in {dtype} on {device}: {verification}");
            }
        }
    }
}

#[test]
fn the_method_of_a_convolution_is_chosen_by_its_cost_and_the_numerics() {
    let schedule = |side: usize, weight: &str, attributes: &str, numerics: Numerics| {
        let text = format!(
            "fn main(x: f32[1, {side}, {side}, 64]) {{ return conv(x, weight(f32[{weight}], seed = 1){attributes}) }}"
        );
        let explanation = tensmith::explain(Model::parse(&text).unwrap(), &Options::new().numerics(numerics));
        explanation.unwrap().listing(Listing::Schedule).unwrap()
    };
    for (listing, method) in [
        (schedule(58, "64, 3, 3, 64", "", Numerics::Reassociate), "by winograd 4x4"),
        (schedule(58, "64, 3, 3, 64", "", Numerics::Exact), "by panels"),
        // One output cannot repay transforming the whole tile.
        (schedule(3, "64, 3, 3, 64", "", Numerics::Reassociate), "by panels"),
        (schedule(58, "64, 3, 3, 1", ", groups = 64", Numerics::Reassociate), "by depthwise"),
    ] {
        assert!(listing.contains(method), "no `{method}` in\n{listing}");
    }
}

#[test]
fn a_constant_bias_is_not_stored_at_the_size_of_the_result() {
    for device in [Device::cpu(), Device::soft_hopper()] {
        for (dtype, beta) in [("bf16", 1.0), ("f32", 0.5)] {
            let text = format!(
                "fn main(x: T[512, 8], w: T[8, 64]) {{ return addmm(weight(T[64], seed = 1), x, w, beta = {beta}) }}"
            );
            let model = Model::parse(&text.replace('T', dtype)).unwrap();
            let explanation = tensmith::explain(model, &Options::new().device(device.clone())).unwrap();
            let schedule = explanation.listing(Listing::Schedule).unwrap();
            let is_large = |line: &str| line.contains("[32768]") && line.contains("prepared");
            assert!(!schedule.lines().any(is_large), "{schedule}");
        }
    }
}
