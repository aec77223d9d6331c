//! Half floats and quantized blocks reach matmul and attention as they are stored.

use tensmith::{
    AttentionSpec, BlockFormat, DType, Device, Expr, Model, Numerics, Options, Scalar, Tensor, dims,
};

type Conversion = fn(Expr<'_>) -> Expr<'_>;

/// How a test's weights or keys are stored and expanded, with the bits that each value then takes.
const STORAGES: [(Conversion, Conversion, f64); 3] = [
    (|x| x.cast(DType::F16), |x| x.cast(DType::F32), 16.0),
    (|x| x.quantize(BlockFormat::Q8_0), |x| x.dequantize(BlockFormat::Q8_0), 8.5),
    (|x| x.quantize(BlockFormat::Q4_0), |x| x.dequantize(BlockFormat::Q4_0), 4.5),
];

fn waves(shape: &[usize], pace: f64) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |at| Scalar::from_f64(DType::F32, (at as f64 * pace).sin())).unwrap()
}

fn devices() -> Vec<(Device, bool)> {
    let always =
        [(Device::cpu(), true), (Device::soft(), true), (Device::soft().without_expanding_loads(), false)];
    always.into_iter().chain(crate::cuda::has_gpu().then(|| (Device::cuda(0), true))).collect()
}

#[test]
fn weights_stay_narrow_even_when_products_are_merged() {
    for (store, expand, bits) in STORAGES {
        let model = Model::build(|g| {
            let x = g.input("x", DType::F32, dims![1, "m", 64]);
            let weights = |n, pace| expand(store(g.weight("w", waves(&[n, 64], pace)))).transpose(0, 1);
            g.output("y", x.matmul(weights(37, 0.3)).relu());
            g.output("z", x.matmul(weights(59, 0.7)) * 2.0);
            let bias = g.weight("bias", waves(&[32], 0.9));
            g.output("biased", bias.addmm(x.squeeze(0).abs(), weights(32, 1.1), 0.5, 2.0));
        })
        .unwrap();
        for (device, stays_narrow) in devices() {
            let options = Options::new().device(device.clone()).force_rule("merge_projections");
            let program = tensmith::compile(&model, &options).unwrap();
            for m in [1, 3, 9] {
                let verification = program.verify(&[("x", waves(&[1, m, 64], 0.13).as_ref())]).unwrap();
                assert!(verification.matches(), "{device}, {bits} bits, {m} rows: {verification}");
            }
            let held = program.explain().unwrap().planned_bytes(&[]).unwrap().pop().unwrap().weights as f64;
            let expected = 128.0 * 64.0 * if stays_narrow { bits } else { 32.0 } / 8.0;
            assert!((expected..expected + 1024.0).contains(&held), "{device}, {bits} bits: {held} bytes");
        }
    }
}

#[test]
fn weights_rounded_for_one_program_do_not_reach_another() {
    let model = Model::build(|g| {
        g.output("y", g.input("x", DType::F32, [9, 65]).matmul(g.weight("w", waves(&[65, 40], 0.3))));
    });
    let (model, x) = (model.unwrap(), waves(&[9, 65], 0.13));
    let programs = [Numerics::Approximate, Numerics::Finite]
        .map(|numerics| tensmith::compile(&model, &Options::new().numerics(numerics)).unwrap());
    for program in &programs {
        let verification = program.verify(&[("x", x.as_ref())]).unwrap();
        assert!(verification.matches(), "{verification}");
    }
}

#[test]
fn quantized_weights_may_be_an_input() {
    let model = Model::build(|g| {
        let w = g.input("w", DType::F32, [21, 96]).quantize(BlockFormat::Q4_0);
        let x = g.input("x", DType::F32, [2, 96]);
        g.output("y", x.matmul(w.dequantize(BlockFormat::Q4_0).transpose(0, 1)));
    });
    let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
    let (w, x) = (waves(&[21, 96], 0.3), waves(&[2, 96], 0.4));
    let verification = program.verify(&[("w", w.as_ref()), ("x", x.as_ref())]).unwrap();
    assert!(verification.matches(), "{verification}");
}

#[test]
fn attention_on_narrow_keys_needs_no_workspace_for_them() {
    for (store, expand, bits) in &STORAGES[..2] {
        let stored = |shape: &[usize], pace| {
            let model = Model::build(|g| g.output("y", store(g.input("x", DType::F32, shape.to_vec()))));
            let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
            program.run(&[("x", waves(shape, pace).as_ref())]).unwrap().remove("y").unwrap()
        };
        let (k, v) = (stored(&[2, 21, 64], 0.3), stored(&[2, 21, 32], 0.7));
        let model = Model::build(|g| {
            let q = g.input("q", DType::F32, dims![4, "queries", 64]);
            let [k, v] = [("k", &k), ("v", &v)]
                .map(|(name, rows)| expand(g.input(name, rows.dtype(), dims![2, "keys", rows.shape()[2]])));
            let spec = AttentionSpec::new(0.125).causal(true);
            g.output("y", q.attention(k, v, None, spec));
        })
        .unwrap();
        for (device, stays_narrow) in
            [(Device::cpu(), true), (Device::cpu().without_expanding_loads(), false)]
        {
            let program = tensmith::compile(&model, &Options::new().device(device)).unwrap();
            for queries in [1, 3, 19] {
                let q = waves(&[4, queries, 64], 0.13);
                let verification =
                    program.verify(&[("q", q.as_ref()), ("k", k.as_ref()), ("v", v.as_ref())]).unwrap();
                assert!(verification.matches(), "{bits} bits, {queries} queries: {verification}");
            }
            let workspace = program.explain().unwrap().planned_bytes(&[]).unwrap()[0].workspace;
            assert_eq!(workspace == 0, stays_narrow);
        }
    }
}
