//! Outputs that are the next run's inputs are held by an instance, and updated where they lie.

use tensmith::{DType, Device, ErrorKind, Model, Options, Program, Scalar, Tensor, TensorMut, Tensors};

use crate::harness::{compile, numbers};

/// Ways to make `present` of `past: f32[2, p, 4]` and `x: f32[2, n, 4]`, and whether they only add to it.
const GROWTHS: [(&str, bool); 5] = [
    ("concat(past, x * 2.0, axis = 1)", true),
    ("concat(past, x, -x, axis = 1)", true),
    ("update(pad(past, 7.0, before = [0, 0, 0], after = [0, n + 1, 0]), x, axis = 1, start = p)", true),
    (
        "scatter(pad(past, 0.0, before = [0, 0, 0], after = [0, n, 0]),
                 broadcast(reshape(-1 - iota(n), [1, n, 1]), [2, n, 4]), x, axis = 1)",
        true,
    ),
    ("concat(x, flip(past, 1) * 0.5, axis = 1)", false),
];

fn decoder(growth: &str) -> String {
    format!(
        "fn main(x: f32[2, n, 4], past: f32[2, p, 4]) {{
           present = {growth}
           y = softmax(x @ transpose(present, 1, 2)) @ present
           return y, present
         }}"
    )
}

fn tokens(count: usize, pace: f64) -> Tensor {
    Tensor::from_fn(DType::F32, &[2, count, 4], |at| Scalar::from_f64(DType::F32, (at as f64 * pace).sin()))
        .unwrap()
}

fn carrying(capacity: usize) -> Options {
    Options::new().carry("pres*", "past").capacity(capacity)
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.shape(), expected.shape());
    assert!(
        numbers(actual).iter().zip(numbers(expected)).all(|(a, b)| (a - b).abs() < 1e-5),
        "{actual:?}, {expected:?}"
    );
}

fn workspace_bytes(program: &Program) -> u64 {
    let planned = program.explain().unwrap().planned_bytes(&[("n", 1), ("p", 1000)]).unwrap();
    planned.iter().map(|device| device.workspace).sum()
}

#[test]
fn carrying_gives_what_feeding_back_does_and_copies_no_cache() {
    for (growth, only_adds) in GROWTHS {
        let plain = compile(&decoder(growth), &Options::new());
        for device in [Device::cpu(), Device::soft()] {
            let program = compile(&decoder(growth), &carrying(2000).device(device.clone()));
            assert_eq!((program.inputs().len(), program.outputs().len()), (1, 1));
            if only_adds {
                assert!(workspace_bytes(&program) < 2 * 1000 * 4 * 4, "{growth} on {device}");
            }
            let mut instance = program.instance().unwrap();
            for _ in 0..2 {
                let mut past = tokens(0, 0.0);
                for (count, pace) in [(3, 0.3), (1, 0.7), (9, 1.1), (1, 1.3)] {
                    let x = tokens(count, pace);
                    let mut expected = plain.run(&[("x", x.as_ref()), ("past", past.as_ref())]).unwrap();
                    assert_close(&instance.run(&[("x", x.as_ref())]).unwrap()["y"], &expected["y"]);
                    past = expected.remove("present").unwrap();
                }
                instance.reset_state();
            }
        }
    }
}

#[test]
fn a_first_run_can_be_verified_and_a_wrong_rule_is_found() {
    let x = tokens(3, 0.3);
    let verified = |growth: &str, options: &Options| {
        compile(&decoder(growth), options).verify(&[("x", x.as_ref())]).unwrap()
    };
    assert!(GROWTHS.iter().all(|(growth, _)| verified(growth, &carrying(10)).matches()));
    let wrong = tensmith::Rules::builtin().with_text("rule skip: exact { match softmax(x, _) rewrite x }");
    let options = carrying(10).rules(wrong.unwrap()).force_rule("skip");
    assert_eq!(verified(GROWTHS[0].0, &options).rule_at_fault(), Some("skip"));
}

#[test]
fn a_run_past_the_capacity_fails_and_leaves_the_cache_as_it_was() {
    let program = compile(&decoder(GROWTHS[0].0), &carrying(4));
    let run = |counts: &[usize]| -> Vec<tensmith::Result<Tensors>> {
        let mut instance = program.instance().unwrap();
        counts.iter().map(|&count| instance.run(&[("x", tokens(count, 0.3).as_ref())])).collect()
    };
    let (with_failure, without) = (run(&[3, 2, 1]), run(&[3, 1]));
    let error = with_failure[1].as_ref().unwrap_err().to_string();
    assert!(error.contains("the capacity of past") && error.contains("n + p <= 4"), "{error}");
    assert_eq!(with_failure[2].as_ref().unwrap()["y"], without[1].as_ref().unwrap()["y"]);
}

#[test]
fn an_index_within_the_capacity_but_past_the_length_is_an_error() {
    let growth = "scatter(concat(past, x, axis = 1), broadcast(i64(5), [2, n, 4]), x, axis = 1)";
    let mut instance = compile(&decoder(growth), &carrying(100)).instance().unwrap();
    let mut run =
        |count| instance.run(&[("x", tokens(count, 0.3).as_ref())]).map(drop).map_err(|error| error.kind());
    assert_eq!([run(5), run(6)], [Err(ErrorKind::Index), Ok(())]);
}

#[test]
fn a_value_of_one_size_starts_at_zero_and_needs_no_capacity() {
    let text = "fn main(x: f32[2], h: f32[2]) { later = h * 2.0 + x\n y = later + 1.0\n return y, later }";
    let mut instance = compile(text, &Options::new().carry("later", "h")).instance().unwrap();
    let x = Tensor::new(&[2], &[1f32, 10.0]).unwrap();
    let ys = [(); 3].map(|()| numbers(&instance.run(&[("x", x.as_ref())]).unwrap()["y"]));
    assert_eq!(ys, [[2.0, 11.0], [4.0, 31.0], [8.0, 71.0]]);
}

#[test]
fn what_cannot_be_carried_is_refused() {
    let model = Model::parse(&decoder(GROWTHS[0].0)).unwrap();
    for (options, cause) in [
        (Options::new().carry("present", "past"), "give a capacity"),
        (Options::new().capacity(8), "nothing is carried"),
        (Options::new().carry("gift*", "past"), "gift*"),
        (Options::new().carry("pres*", "past*"), "pastent"),
        (Options::new().carry("*", "past"), "both `y` and `present`"),
        (carrying(8).dim("p", 3), "only one named size may change"),
    ] {
        let error = tensmith::compile(&model, &options).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_state_may_be_the_callers_own_memory() {
    let model = Model::build(|g| {
        let (x, total) = (g.input("x", DType::F32, ["n"]), g.input("total", DType::F32, ["n"]));
        g.output("before", -total);
        g.update_state(total, total + x);
    });
    let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
    let (x, mut total) = (Tensor::new(&[2], &[1f32, 2.0]).unwrap(), [10f32, 20.0]);
    let run = |total: &mut [f32]| {
        let shape = [total.len()];
        let mut places = [("total", TensorMut::new(&shape, total).unwrap())];
        program.run_with(&[("x", x.as_ref())], &mut places, &Default::default())
    };
    assert_eq!(numbers(&run(&mut total).unwrap()["before"]), [-10.0, -20.0]);
    assert_eq!(total, [11.0, 22.0]);
    assert_eq!(run(&mut [0.0; 3]).unwrap_err().kind(), ErrorKind::Input);
    assert!(program.run(&[("x", x.as_ref())]).is_err());
}
