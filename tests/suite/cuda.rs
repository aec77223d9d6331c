//! The CUDA back end, as far as it can be tested with no GPU. `tests/gpu` has the rest.

#[path = "../gpu/programs.rs"]
#[allow(dead_code, reason = "some of it is for runs on a GPU")]
mod programs;

use programs::{PRODUCTS, PROGRAMS, on_gpu, text};
use tensmith::{DType, Device, Listing, Model, Options, RunOptions, TensorRef};

use crate::harness::{compile, numbers, snapshot};

fn listing(text: &str, listing: Listing) -> String {
    tensmith::explain(Model::parse(text).unwrap(), &on_gpu()).unwrap().listing(listing).unwrap()
}

/// Whether tests that go through several devices can include a GPU.
pub fn has_gpu() -> bool {
    let model = Model::parse("fn main(x: f32[1]) { return -x }").unwrap();
    let absent = tensmith::compile(model, &on_gpu()).err();
    absent.inspect(|error| assert!(error.to_string().contains("help: "), "{error}")).is_none()
}

#[test]
fn listings_need_no_gpu() {
    for (name, program) in PROGRAMS {
        if ["swiglu", "layer_norm", "embedding", "attention", "baddbmm_gelu"].contains(name) {
            snapshot(&format!("cuda_{name}"), &listing(&text(program, "bf16"), Listing::Cuda));
        }
    }
}

#[test]
fn the_tested_products_reach_their_methods() {
    let mut missed = Vec::new();
    for (dtype, method, program) in PRODUCTS {
        let schedule = listing(&text(program, dtype), Listing::Schedule);
        missed.extend((!schedule.contains(method)).then(|| format!("no `{method}` in\n{schedule}")));
    }
    assert!(missed.is_empty(), "{}", missed.join("\n"));
}

#[test]
fn ragged_rows_that_only_products_read_are_stored_aligned() {
    let program = "a: T[1501, 1003], b: T[1003, 1504]) { return exp(a) @ b";
    let schedule = listing(&text(program, "bf16"), Listing::Schedule);
    assert!(
        schedule.contains("[1501, 1003] by [1008, 1]") && !schedule.contains("after a copy"),
        "{schedule}"
    );
}

/// These have tiles enough to fill the GPU. With fewer, split-K may add a launch that joins the parts.
#[test]
fn a_product_and_its_epilogue_are_one_launch() {
    let programs = [
        "x: T[64, 28, 28, 64], w: T[64, 3, 3, 64], r: T[64, 26, 26, 64]) { return relu(conv(x, w) + r)",
        "x: T[8, 28, 28, 64], w: T[64, 3, 3, 1]) { return silu(conv(x, w, groups = 64))",
        "x: T[1024, 256], w: T[256, 1024], r: T[1024, 1024]) { return sigmoid(x @ w) * r",
    ];
    for program in programs {
        for dtype in ["f32", "f16", "bf16"] {
            let source = listing(&text(program, dtype), Listing::Cuda);
            assert_eq!(source.matches("KERNEL(").count(), 1, "{source}");
        }
    }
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

#[test]
fn a_run_may_borrow_its_workspace() {
    let text = "fn main(x: f32[n, 2], w: f32[2, 2]) { y = x @ w @ w @ w \n return y }";
    for device in [Device::cpu(), Device::soft()].into_iter().chain(has_gpu().then(|| Device::cuda(0))) {
        let program = compile(text, &Options::new().device(device.clone()).tensors_on_device());
        let w = program.upload(TensorRef::new(&[2, 2], &[0f32, 2.0, 1.0, 0.0]).unwrap()).unwrap();
        let mut instance = program.instance().unwrap();
        let options = RunOptions::new();
        for rows in [3, 3, 500, 3] {
            let x = program.upload(TensorRef::new(&[rows, 2], &vec![1f32; 2 * rows]).unwrap()).unwrap();
            let mut y = program.allocate(DType::F32, &[rows, 2]).unwrap();
            let inputs = [("x", &x), ("w", &w)];
            let bytes = instance.workspace_bytes(&inputs, &options).unwrap() as usize;
            let mut run = |dtype, len| {
                let mut workspace = program.allocate(dtype, &[len]).unwrap();
                instance
                    .run_in_workspace(&inputs, &mut [("y", &mut y)], &mut workspace, &options)
                    .map(|()| workspace)
            };
            assert!(run(DType::U8, bytes - 1).unwrap_err().to_string().contains("too small"));
            assert!(run(DType::F32, bytes).unwrap_err().to_string().contains("a vector of `u8`"));
            let used = program.download(&run(DType::U8, bytes).unwrap()).unwrap();
            assert!(used.bytes().iter().any(|&byte| byte != 0));
            assert_eq!(numbers(&program.download(&y).unwrap()), [2.0, 4.0].repeat(rows), "{device}");
            if rows > 3 {
                instance.run_on_device(&inputs, &mut [("y", &mut y)], &options).unwrap();
                assert_eq!(numbers(&program.download(&y).unwrap()), [2.0, 4.0].repeat(rows), "{device}");
            }
        }
    }
}

#[test]
fn tf32_is_allowed_for_matmuls_and_convolutions_apart() {
    // A rule makes a matmul of the last.
    let programs = [
        (false, "x: T[1024, 256], w: T[256, 1024]) { return sigmoid(x @ w)"),
        (true, "x: T[64, 28, 28, 64], w: T[64, 3, 3, 64]) { return sigmoid(conv(x, w))"),
        (true, "x: T[64, 28, 28, 64], w: T[64, 1, 1, 64]) { return sigmoid(conv(x, w))"),
    ];
    for (is_convolution, program) in programs {
        let uses_tf32 = |options: Options| {
            let options = options.force_rule("pointwise_conv_to_matmul");
            let explanation =
                tensmith::explain(Model::parse(&text(program, "f32")).unwrap(), &options).unwrap();
            explanation.listing(Listing::Schedule).unwrap().contains("TF32")
        };
        assert!(!uses_tf32(on_gpu()));
        assert_eq!(uses_tf32(on_gpu().tf32_matmuls()), !is_convolution, "{program}");
        assert_eq!(uses_tf32(on_gpu().tf32_convolutions()), is_convolution, "{program}");
    }
}

#[test]
fn only_products_of_fixed_sizes_are_tuned() {
    let has_rivals = |rows: &str, options: Options| {
        let program = text(&format!("x: T[{rows}, 256], w: T[256, 1024]) {{ return sigmoid(x @ w)"), "bf16");
        let explanation = tensmith::explain(Model::parse(&program).unwrap(), &options).unwrap();
        explanation.listing(Listing::Schedule).unwrap().contains("or a faster of")
    };
    assert!(has_rivals("1024", on_gpu().tune()));
    assert!(!has_rivals("1024", on_gpu()));
    assert!(!has_rivals("n", on_gpu().tune()));
}
