//! Placement over several devices, and the memory that each of them holds.

use tensmith::{DType, Device, ErrorKind, Model, Options, Program, Tensor, TensorRef};

use crate::harness::{compile, numbers};

/// The kind and the device of each step that computes.
fn placement(program: &Program) -> Vec<String> {
    let launches = program.explain().unwrap().launches();
    let computed = launches.iter().filter(|launch| launch.kind != "copy");
    computed.map(|launch| format!("{} on {}", launch.ops.join(" "), launch.device)).collect()
}

#[test]
fn devices_are_tried_in_the_order_of_the_list() {
    let text = "fn main(x: f32[8]) { a = exp(x); return b = sin(a) }";
    let limited = || Device::soft().without_op("sin");
    let cases: [(Vec<Device>, &[&str], usize); 4] = [
        (vec![Device::cpu(), Device::soft()], &["exp sin on cpu"], 0),
        (vec![limited(), Device::soft_xpu()], &["exp on soft", "sin on soft:xpu"], 1),
        (vec![limited(), Device::cpu(), Device::soft_xpu()], &["exp on soft", "sin on cpu"], 1),
        (vec![Device::soft().without_dtype(DType::F32)], &["exp sin on cpu"], 2),
    ];
    for (devices, expected, fallbacks) in cases {
        let program = compile(text, &Options::new().devices(devices));
        assert_eq!(placement(&program), expected);
        assert_eq!(program.explain().unwrap().fallbacks().len(), fallbacks);
    }
}

#[test]
fn a_small_matmul_stays_with_its_weights_on_the_host() {
    let text = "fn main(x: f32[8, 256], w: f32[256, 256]) { y = x @ w; return y }";
    let options = Options::new().device(Device::soft());
    let program = compile(text, &options);
    assert_eq!(placement(&program), ["matmul on cpu"]);
    assert!(program.notes()[0].contains("a batch of 8, under 32"), "{:?}", program.notes());
    assert_eq!(placement(&compile(text, &options.min_batch(8))), ["matmul on soft"]);
}

#[test]
fn a_request_that_would_have_no_effect_is_refused() {
    let cases = [
        (Options::new().device(Device::soft().without_op("matmull")), "no op named `matmull`"),
        (Options::new().device(Device::cpu().without_op("exp")), "can lack no op"),
        (Options::new().device(Device::soft()).pin("layer", 0), "no node's name starts so"),
        (Options::new().device(Device::soft()).pin("y", 1), "the list has 1"),
    ];
    for (options, expected) in cases {
        let model = Model::parse("fn main(x: f32[8]) { y = exp(x); return y }").unwrap();
        let error = tensmith::compile(model, &options).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// Two layers, each with a cache of `context` rows that a run updates at `past`.
const CACHED_LAYERS: &str =
    "fn main(x: f32[1, n, 16], first: f32[1, context, 16], second: f32[1, context, 16], seen: u8[past, 0]) {
  a_keys = update(first, x @ weight(f32[16, 16], seed = 1), 1, past)
  a_out = attention(x, slice(a_keys, 1, 0, past + n), slice(a_keys, 1, 0, past + n), causal = true)
  b_keys = update(second, a_out @ weight(f32[16, 16], seed = 2), 1, past)
  b_out = attention(a_out, slice(b_keys, 1, 0, past + n), slice(b_keys, 1, 0, past + n), causal = true)
  next first = a_keys
  next second = b_keys
  return b_out
}";

#[test]
fn each_device_is_held_to_its_own_limit_and_uses_what_was_planned() {
    for limits in [[40_000, 90_000], [90_000, 30_000]] {
        let devices = limits.map(|limit| Device::soft().memory(limit));
        let options = Options::new().devices(devices.clone()).pin("b_", 1);
        let plan = tensmith::explain(Model::parse(CACHED_LAYERS).unwrap(), &options).unwrap();
        let sizes = [("n", 4), ("past", 0)];
        let context = plan.fit("context", &sizes, &[u64::MAX, limits[0], limits[1]]).unwrap().unwrap();

        let (program, x) =
            (compile(CACHED_LAYERS, &options), Tensor::zeros(DType::F32, &[1, 4, 16]).unwrap());
        let mut instance = program.instance().unwrap();
        let mut run = |context: usize, past: usize| {
            instance.set_dim("context", context)?;
            let seen = Tensor::zeros(DType::U8, &[past, 0])?;
            instance.run(&[("x", x.as_ref()), ("seen", seen.as_ref())])
        };
        let refusal = run(context + 1, 0).unwrap_err();
        let limiting = if limits[0] < limits[1] { "on soft#1" } else { "on soft#2" };
        assert!(
            refusal.kind() == ErrorKind::OutOfMemory && refusal.to_string().contains(limiting),
            "{refusal}"
        );
        run(context, 0).unwrap();
        run(context, context - 4).unwrap();
        assert_eq!(run(context, context - 3).unwrap_err().kind(), ErrorKind::Input);

        let planned = plan.planned_bytes(&[("n", 4), ("context", context)]).unwrap();
        assert_eq!(
            devices.map(|device| device.high_water_bytes().unwrap()),
            [planned[1].total, planned[2].total]
        );
        assert!(planned[1..].iter().all(|used| used.state >= 64 * context as u64 && used.workspace <= 1024));
    }
}

#[test]
fn state_is_updated_in_place_unless_its_old_contents_are_still_needed() {
    // The statements, the state after two runs from 1, 2, 3, 4, and whether no copy of the state is made.
    let cases: [(&str, [f64; 4], bool); 7] = [
        ("next s = s * 2.0 + 1.0", [7.0, 11.0, 15.0, 19.0], true),
        ("next s = update(update(s, x, 0, 0), x * 2.0, 0, 3)", [5.0, 2.0, 3.0, 10.0], true),
        ("next s = scatter(s, i64([1]), x, 0, sum)", [1.0, 12.0, 3.0, 4.0], true),
        ("next s = s - min(s)", [0.0, 1.0, 2.0, 3.0], true),
        ("next s = flip(s, 0) * 2.0", [4.0, 8.0, 12.0, 16.0], false),
        ("next s = concat(x, slice(s, 0, 0, 3))", [5.0, 5.0, 1.0, 2.0], false),
        ("next s = update(s, slice(s, 0, 0, 2), 0, 1)", [1.0, 1.0, 1.0, 4.0], false),
    ];
    for (statements, expected, is_in_place) in cases {
        for device in [Device::cpu(), Device::soft()] {
            let text = format!("fn main(x: f32[1], s: f32[4]) {{ {statements}; return x }}");
            let program = compile(&text, &Options::new().device(device));
            let mut instance = program.instance().unwrap();
            instance.set_state("s", TensorRef::new(&[4], &[1f32, 2.0, 3.0, 4.0]).unwrap()).unwrap();
            for _ in 0..2 {
                instance.run(&[("x", TensorRef::new(&[1], &[5f32]).unwrap())]).unwrap();
            }
            assert_eq!(numbers(&instance.state("s").unwrap()), expected, "{statements}");
            let schedule = program.explain().unwrap().listing(tensmith::Listing::Schedule).unwrap();
            assert_eq!(schedule.matches(": f32[4] on").count() == 1, is_in_place, "{schedule}");
        }
    }
}

#[test]
fn a_full_device_says_what_is_needed_and_free_and_goes_on() {
    let options = Options::new().device(Device::soft().memory(10_240));
    let [first, second] =
        [(); 2].map(|()| compile("fn main(x: f32[n]) { return y = cumsum(flip(x, 0)) }", &options));
    let x = |n: usize| Tensor::zeros(DType::F32, &[n]).unwrap();
    let run = |program: &Program, n| {
        program.run(&[("x", x(n).as_ref())]).map_err(|error| (error.kind(), error.to_string()))
    };

    let (kind, message) = run(&first, 2048).unwrap_err();
    assert!(
        message.contains("needs 16384 bytes on soft, and the limit is 10240, of which 10240 are free"),
        "{message}"
    );
    assert_eq!(kind, ErrorKind::OutOfMemory);
    let mut holder = first.instance().unwrap();
    holder.run(&[("x", x(1024).as_ref())]).unwrap();
    let (kind, message) = run(&second, 512).unwrap_err();
    assert!(message.contains("4096 bytes are needed, and 2048 are free"), "{message}");
    assert_eq!(kind, ErrorKind::OutOfMemory);
    drop(holder);
    run(&second, 512).unwrap();
}

#[test]
fn memory_that_is_kept_from_earlier_runs_makes_way() {
    // The first part of the workspace has the size of `x`, and the second that of the count.
    let text = "fn main(x: f32[n], count: i64[]) where k in 0.. {
      bound = bind_dim(count, k)
      return y = sum(x) + sum(flip(cumsum(f32(iota(k))), 0) * f32(iota(k)))
    }";
    let program = compile(text, &Options::new().device(Device::soft().memory(10_240)));
    for (n, count) in [(2000, 1i64), (1, 2000), (2000, 1)] {
        let x = Tensor::zeros(DType::F32, &[n]).unwrap();
        program.run(&[("x", x.as_ref()), ("count", TensorRef::new(&[], &[count]).unwrap())]).unwrap();
    }
}

#[test]
fn one_programs_limit_does_not_bind_another_on_the_same_device() {
    let (text, options) = ("fn main(x: f32[1024]) { return y = -x }", Options::new().device(Device::soft()));
    let x = Tensor::zeros(DType::F32, &[1024]).unwrap();
    let limited = compile(text, &options.clone().memory_limit(1000));
    assert_eq!(limited.run(&[("x", x.as_ref())]).unwrap_err().kind(), ErrorKind::OutOfMemory);
    compile(text, &options).run(&[("x", x.as_ref())]).unwrap();
}

#[test]
fn a_branch_and_what_surrounds_it_share_one_limit() {
    let text = "fn main(x: f32[1024], flag: bool[]) {
      y = if(flag, -x) (x: f32[1024]) { return exp(x) } else (x: f32[1024]) { return x }
      return y
    }";
    let inputs = compile(text, &Options::new()).sample_inputs(0).unwrap();
    // The operand, the branch's result and the output have 4,096 bytes each.
    let run = |limit| compile(text, &Options::new().memory_limit(limit)).run(&inputs.as_inputs());
    assert_eq!(run(3 * 4096 - 1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    run(3 * 4096).unwrap();
}
