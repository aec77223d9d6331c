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
