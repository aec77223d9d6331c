//! The CUDA back end. What needs a GPU or NVRTC says that it was skipped where there is none.

use tensmith::{
    DType, Device, ErrorKind, Listing, Model, Numerics, Options, Program, RunOptions, Tensor, TensorRef,
};

use crate::harness::{compile, numbers, skip, snapshot};

/// Each runs with `T` as every float dtype but `f64`, and with `n` at each of [`SIZES`].
#[rustfmt::skip]
const PROGRAMS: &[(&str, &str)] = &[
    ("swiglu", "x: T[n, 96], y: T[n, 96]) { return silu(x) * y"),
    ("softmax", "x: T[n, 4096]) { return softmax(x)"),
    ("layer_norm", "x: T[n, 768], y: T[n, 768], g: T[768]) { return layer_norm(x + y) * g"),
    ("ragged_rows", "x: T[5, n], y: T[n, 1001], z: T[2, 40000]) { return softmax(x), rms_norm(y), sum(y, [0]), softmax(y, 0), log_softmax(z), cumsum(x)"),
    ("embedding", "ids: i64[n], table: T[50, 24]) { return take(table, ids), argsort(table)"),
    ("attention", "q: T[2, 4, n, 64], k: T[2, 2, n, 64], v: T[2, 2, n, 64], mask: T[2, 1, 1, n]) { return attention(q, k, v, mask)"),
    ("causal", "q: T[3, n, 40], k: T[3, n + 70, 40], v: T[3, n + 70, 24]) { return attention(q, k, v, causal = true), attention(slice(k, 1, 0, 1), k, k)"),
    ("odd_masks", "q: T[2, n, 5], by_query: T[n, 1], full: T[2, n, n]) { return attention(q, q, q, by_query), attention(q, q, q, transpose(full), causal = true)"),
    ("transposes", "x: T[3, n, 37], y: T[3, 37, n], z: T[40, 2, n]) { return transpose(x) + y, x * transpose(y), permute(z, [2, 1, 0])"),
    ("column_bias", "c: T[2, n, 1], a: T[2, n, 8], b: T[2, 8, 24]) { return baddbmm(c, a, b), broadcast(c, [2, n, 21])"),
    ("wide_heads", "q: T[1, n, 192], k: T[1, 9, 192], w: T[1, n, 200]) { return attention(q, k, k), attention(w, w, w)"),
    ("baddbmm_gelu", "c: T[3, 1, 72], a: T[3, n, 40], b: T[3, 40, 72]) { return gelu(baddbmm(c, a, b))"),
    ("epilogues", "c: T[24], d: T[n, 1], a: T[n, 16], b: T[16, 24]) { return relu(addmm(c, a, b)), gelu_tanh(addmm(c, a, b, 0.5)), relu(addmm(c, a, b, 0.8, 0.2)), addmm(d, a, b), relu(a @ b), matmul(a, b, out = f16), matmul(a, b, out = f32)"),
    ("odd_products", "c: T[2, 1, 7], a: T[2, n, 5], b: T[2, 7, 5]) { return relu(baddbmm(c, a, transpose(b))), transpose(a) @ a, flip(a, 1) @ transpose(b), gelu(baddbmm(c, transpose(a) @ a, transpose(b), 2.0, 3.0))"),
    ("narrow_weights", "x: f32[2, n, 160], y: f32[37, n], w: T[21, 160], u: T[37, 5]) { return relu(x @ transpose(dequantize(quantize(w, q8_0), q8_0))), slice(x, 2, 1, 32) @ transpose(dequantize(quantize(slice(w, 1, 0, 32), q4_0), q4_0)), x @ transpose(cast(cast(w, bf16), f32)), transpose(y) @ cast(cast(u, f16), f32)"),
    ("narrow_keys", "q: f32[4, n, 64], k: T[2, 45, 64]) { wide = dequantize(quantize(k, q8_0), q8_0) \n return attention(q, wide, wide), attention(q, cast(cast(k, f16), f32), cast(cast(k, bf16), f32))"),
    ("many_products", "a: T[70000, 1, 2], b: T[70000, 2, 1], c: T[n]) { return a @ b, -c"),
    ("convolution", "x: T[n, 5, 9, 8], w: T[16, 3, 3, 8]) { return relu(conv(x, w, before = [1, 1], after = [1, 1]))"),
];
const SIZES: [usize; 4] = [1, 0, 64, 131];

fn on_gpu() -> Options {
    Options::new().device(Device::cuda(0)).strict_device().min_batch(0)
}

fn text(program: &str, dtype: &str) -> String {
    format!("fn main({} }}", program.replace('T', dtype))
}

fn listing(text: &str) -> String {
    tensmith::explain(Model::parse(text).unwrap(), &on_gpu()).unwrap().listing(Listing::Cuda).unwrap()
}

pub fn has_gpu() -> bool {
    let model = Model::parse("fn main(x: f32[1]) { return -x }").unwrap();
    let absent = tensmith::compile(model, &on_gpu()).err();
    absent
        .inspect(|error| assert!(error.to_string().contains("help: "), "{error}"))
        .map(|error| skip("cuda", error))
        .is_none()
}

#[test]
fn listings_need_no_gpu() {
    for (name, program) in PROGRAMS {
        if ["swiglu", "layer_norm", "embedding", "attention", "baddbmm_gelu"].contains(name) {
            snapshot(&format!("cuda_{name}"), &listing(&text(program, "bf16")));
        }
    }
}

/// `benches/gpu.py rewrite` has the times that these choices follow.
#[test]
fn the_bias_leaves_the_call_only_if_the_library_would_need_a_copy_of_it() {
    for (dtype, consumer) in
        ["f32", "bf16"].into_iter().flat_map(|dtype| ["relu", "gelu", "gelu_tanh"].map(|op| (dtype, op)))
    {
        for (bias, stays) in [("1, 512", true), ("160, 1", false)] {
            let program = format!(
                "c: T[16, {bias}], a: T[16, 160, 64], b: T[16, 64, 512]) {{ return {consumer}(baddbmm(c, a, b))"
            );
            let planned =
                tensmith::explain(Model::parse(&text(&program, dtype)).unwrap(), &on_gpu().unfuse_half());
            let optimized = planned.unwrap().listing(Listing::Optimized).unwrap();
            assert_eq!(optimized.contains("baddbmm"), stays, "{dtype}: {program}");
        }
    }
}

#[cfg(feature = "cuda")]
#[test]
fn nvrtc_compiles_what_is_generated() {
    use tensmith_ir::{BinaryOp, ReduceOp, UnaryOp};
    use tensmith_runtime::device::cuda::compile_source;

    if compile_source("", "sm_80").is_none() {
        return skip("nvrtc", "NVRTC was not found");
    }
    let mut sources = Vec::new();
    for (_, program) in PROGRAMS {
        sources.extend(
            [("bf16", "sm_90a"), ("f32", "sm_80")]
                .map(|(dtype, architecture)| (text(program, dtype), architecture)),
        );
    }
    // Every operation on every dtype, in a few kernels for each.
    for &dtype in DType::ALL {
        let unary = UnaryOp::ALL
            .iter()
            .filter(|op| op.domain().contains(dtype))
            .map(|op| format!("{}(x)", op.name()));
        let binary = BinaryOp::ALL
            .iter()
            .filter(|op| op.domain().contains(dtype))
            .map(|op| format!("{}(x, y)", op.name()));
        let reductions = ReduceOp::ALL
            .iter()
            .filter(|op| op.domain().contains(dtype))
            .map(|op| format!("{}(z)", op.name()));
        let casts = DType::ALL.iter().map(|to| format!("cast(x, {to})"));
        let all = unary
            .chain(binary)
            .chain(reductions)
            .chain(casts)
            .chain(["select(x < y, x, 1)".into()])
            .collect::<Vec<_>>()
            .join(", ");
        sources.push((text(&format!("x: T[3], y: T[3], z: T[n]) {{ return {all}"), dtype.name()), "sm_80"));
    }
    std::thread::scope(|scope| {
        for share in sources.chunks(sources.len().div_ceil(4)) {
            scope.spawn(move || {
                for (text, architecture) in share {
                    let code = compile_source(&listing(text), architecture)
                        .unwrap()
                        .unwrap_or_else(|log| panic!("{text}\n{log}"));
                    assert!(code.starts_with(b"\x7fELF"));
                }
            });
        }
    });
}

fn verify(program: &Program, what: &str) -> Result<(), String> {
    let inputs = program.sample_inputs(1).unwrap();
    let verification = program.verify(&inputs.as_inputs()).map_err(|error| format!("{what}: {error}"))?;
    if verification.matches() { Ok(()) } else { Err(format!("{what}: {verification}")) }
}

#[test]
fn programs_agree_with_the_interpreter() {
    if !has_gpu() {
        return;
    }
    let check = |(name, program): &(&str, &str)| {
        let mut faults = Vec::new();
        for dtype in ["f32", "bf16", "f16"] {
            let (text, mut compiled) = (text(program, dtype), Vec::new());
            let options =
                SIZES.map(|size| on_gpu().typical_dim("n", size)).into_iter().chain([on_gpu().dim("n", 128)]);
            for (position, options) in options.enumerate() {
                compiled.push(compile(&text, &options));
                faults.extend(
                    verify(&compiled[position], &format!("{name} on {dtype}, size {position}")).err(),
                );
            }
        }
        faults
    };
    let faults: Vec<String> = std::thread::scope(|scope| {
        let threads: Vec<_> = PROGRAMS.iter().map(|program| scope.spawn(move || check(program))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// `‖actual - expected‖ / ‖expected‖`, and the largest difference over the largest magnitude.
fn errors(actual: &Tensor, expected: &Tensor) -> [f64; 2] {
    let (mut squares, mut peaks) = ([0.0; 2], [0f64; 2]);
    for (actual, expected) in actual.iter().zip(expected.iter()) {
        let pair = [(actual.to_f64() - expected.to_f64()).abs(), expected.to_f64().abs()];
        (0..2).for_each(|side| {
            (squares[side], peaks[side]) =
                (squares[side] + pair[side] * pair[side], peaks[side].max(pair[side]))
        });
    }
    [(squares[0] / squares[1]).sqrt(), peaks[0] / peaks[1]]
}

/// These are too large for the interpreter, so the CPU is the reference.
#[test]
fn products_that_fill_the_gpu_agree_with_the_cpu() {
    if !has_gpu() {
        return;
    }
    let programs = [
        (
            "bf16",
            "c: T[5, 1, 760], a: T[5, 2000, 200], b: T[5, 200, 760]) { return gelu(baddbmm(c, a, b, 0.1))",
        ),
        (
            "f16",
            "c: T[2040], a: T[264, 2040], b: T[2040, 264]) { return relu(addmm(c, transpose(a), transpose(b), 0.8, 0.2))",
        ),
        ("f16", "c: T[1024], a: T[6143, 256], b: T[256, 1024]) { return gelu_tanh(addmm(c, a, b))"),
        ("bf16", "a: T[6143, 200], b: T[200, 1024]) { return silu(a @ b)"),
        ("bf16", "a: T[6143, 192], b: T[1024, 192]) { return gelu(a @ transpose(b))"),
    ];
    std::thread::scope(|scope| {
        for (dtype, program) in programs {
            scope.spawn(move || {
                let [gpu, cpu] =
                    [on_gpu(), Options::new()].map(|options| compile(&text(program, dtype), &options));
                let inputs = cpu.sample_inputs(1).unwrap();
                let [actual, expected] = [gpu, cpu].map(|program| program.run(&inputs.as_inputs()).unwrap());
                let errors = errors(&actual["output"], &expected["output"]);
                assert!(errors[0] < 5e-3 && errors[1] < 1e-2, "{program}: {errors:?}");
            });
        }
    });
}

#[test]
fn only_approximate_numerics_lose_the_precision_of_f32() {
    if !has_gpu() {
        return;
    }
    let text =
        "fn main(c: f32[256], a: f32[256, 256], b: f32[256, 256]) { return gelu_tanh(addmm(c, a, b, 0.05)) }";
    let cpu = compile(text, &Options::new());
    let inputs = cpu.sample_inputs(1).unwrap();
    let expected = cpu.run(&inputs.as_inputs()).unwrap();
    let error = |numerics| {
        errors(
            &compile(text, &on_gpu().numerics(numerics)).run(&inputs.as_inputs()).unwrap()["output"],
            &expected["output"],
        )[0]
    };
    let errors = [error(Numerics::Finite), error(Numerics::Approximate)];
    assert!(errors[0] < 2e-6 && (2e-5..2e-3).contains(&errors[1]), "{errors:?}");
}

#[test]
fn the_error_of_a_sum_does_not_grow_with_its_length() {
    if !has_gpu() {
        return;
    }
    let x = vec![0.1f32; 1 << 22];
    let program = compile("fn main(x: f32[n]) { return total = sum(x), running = cumsum(x) }", &on_gpu());
    let sums = program.run(&[("x", TensorRef::new(&[x.len()], &x).unwrap())]).unwrap();
    for sum in [sums["total"].at(0), sums["running"].at(x.len() - 1)] {
        approx::assert_relative_eq!(sum.to_f64(), 0.1 * x.len() as f64, max_relative = 1e-6);
    }
}

#[test]
fn epilogues_keep_nan() {
    if !has_gpu() {
        return;
    }
    let mut lost = Vec::new();
    for (dtype, size) in [DType::F32, DType::BF16, DType::F16]
        .into_iter()
        .flat_map(|dtype| [3, 64, 1024].map(|size| (dtype, size)))
    {
        let program =
            "c: T[n], a: T[n, n]) { return relu(a @ a), relu(addmm(c, a, a, 2.0)), gelu_tanh(addmm(c, a, a))";
        let nan = |shape: &[usize]| {
            Tensor::from_fn(dtype, shape, |_| tensmith::Scalar::from_f64(dtype, f64::NAN)).unwrap()
        };
        let (c, a) = (nan(&[size]), nan(&[size, size]));
        let outputs = compile(&text(program, dtype.name()), &on_gpu())
            .run(&[("c", c.as_ref()), ("a", a.as_ref())])
            .unwrap();
        lost.extend(
            outputs
                .iter()
                .filter(|(_, tensor)| !tensor.at(1).to_f64().is_nan())
                .map(|(name, _)| format!("{name} of {dtype}[{size}]")),
        );
    }
    assert!(lost.is_empty(), "{lost:?}");
}

#[test]
fn replays_see_new_inputs_and_sizes_from_many_threads() {
    if !has_gpu() {
        return;
    }
    let program = compile(
        "fn main(x: f32[n, 4]) { return abs(abs(x) @ f32([[1], [1], [1], [1]]) + 1) * 2 }",
        &on_gpu(),
    );
    let run = |thread: usize| {
        for (round, rows) in [3, 3, 3, 500, 3, 500, 500, 500, 3].into_iter().enumerate() {
            let (shape, x) = ([rows, 4], vec![(thread + round) as f32; rows * 4]);
            let y = program.run(&[("x", TensorRef::new(&shape, &x).unwrap())]).unwrap();
            assert_eq!(numbers(&y["output"]), vec![(8 * (thread + round) + 2) as f64; rows]);
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || run(thread)))));
}

#[test]
fn a_bad_index_and_a_full_gpu_are_errors_that_pass() {
    if !has_gpu() {
        return;
    }
    let program =
        compile("fn main(at: i64[1]) { picked = take(f32([5, 6]), at) \n return picked }", &on_gpu());
    let pick = |index: i64| program.run(&[("at", TensorRef::new(&[1], &[index]).unwrap())]);
    let error = pick(2).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Index && error.to_string().contains("index 2 is out of range"),
        "{error}"
    );
    let error = program.allocate(DType::U8, &[1 << 42]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory
            && error.to_string().contains("4398046511104 bytes are needed, and"),
        "{error}"
    );
    assert_eq!(numbers(&pick(-1).unwrap()["picked"]), [6.0]);
}

#[test]
fn tensors_stay_on_the_device() {
    let text = "fn main(x: f32[n], negate: bool[]) { y = if(negate, x + 1) (x: f32[n]) { return -x } else (x: f32[n]) { return x } \n return y, same = x }";
    for device in [Device::cpu(), Device::soft()].into_iter().chain(has_gpu().then(|| Device::cuda(0))) {
        let program = compile(text, &Options::new().device(device.clone()).tensors_on_device());
        let all = program.upload(TensorRef::new(&[4], &[1f32, 2.0, 3.0, 4.0]).unwrap()).unwrap();
        let negate = program.upload(TensorRef::from_bytes(DType::Bool, &[], &[1]).unwrap()).unwrap();
        let [mut y, mut same] = [(); 2].map(|()| program.allocate(DType::F32, &[2]).unwrap());
        // SAFETY: these are elements of `all`, which is only read.
        let [misaligned, gapped] = [None, Some(&[2][..])].map(|strides| unsafe {
            tensmith::DeviceTensor::from_raw(all.address() + 4, DType::F32, &[2], strides)
        });
        let mut instance = program.instance().unwrap();
        let mut run = |x| {
            instance.run_on_device(
                &[("x", x), ("negate", &negate)],
                &mut [("y", &mut y), ("same", &mut same)],
                &RunOptions::new(),
            )
        };

        assert!(run(&gapped).unwrap_err().to_string().contains("at the strides [2]"));
        assert!(run(&all).unwrap_err().to_string().contains("output `y` must be f32[4]"));
        let foreign =
            compile(text, &Options::new().device(Device::soft())).allocate(DType::F32, &[2]).unwrap();
        assert!(run(&foreign).unwrap_err().to_string().contains("another device"));
        run(&misaligned).unwrap();
        let contents = [&y, &same, &gapped].map(|tensor| numbers(&program.download(tensor).unwrap()));
        assert_eq!(contents, [[-3.0, -4.0], [2.0, 3.0], [2.0, 4.0]], "{device}");
        if device.to_string() != "cpu" {
            assert!(program.run(&[]).unwrap_err().to_string().contains("run_on_device"));
        }
    }
}
