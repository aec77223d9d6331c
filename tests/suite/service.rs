//! What a service needs: many callers, bounded memory, deadlines, state, and editing a model.

use std::time::{Duration, Instant};

use approx::assert_abs_diff_eq;
use rand::{Rng, SeedableRng};
use tensmith::{
    CancelToken, Device, ErrorKind, Model, Options, RunOptions, Tensor, TensorMut, TensorRef, ThreadPool,
};

use crate::harness::{compile, numbers};

/// Its intermediate values are square, so its workspace grows quickly.
const SIMILARITIES: &str = "fn main(x: f32[n, 4]) {
  scores = matmul(x, transpose(x, 0, 1))
  y = matmul(relu(scores), x)
  return y
}";

fn similarities(x: &[f32]) -> Vec<f32> {
    let score = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>().max(0.0);
    let row = |a| (0..4).map(move |column| x.chunks(4).map(|b| score(a, b) * b[column]).sum());
    x.chunks(4).flat_map(row).collect()
}

#[test]
fn thirty_two_threads_get_right_answers_and_memory_comes_back() {
    const CAP: u64 = 64 << 10;
    let pool = ThreadPool::new(3).unwrap();
    for device in [Device::cpu(), Device::soft()] {
        let program =
            compile(SIMILARITIES, &Options::new().device(device).thread_pool(&pool).idle_memory_limit(CAP));
        let start = std::sync::Barrier::new(32);
        let caller = |seed| {
            let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
            start.wait();
            for _ in 0..6 {
                let n = random.random_range(0..90);
                // Small integers, so that every order of summation gives the same bits.
                let x: Vec<f32> = (0..4 * n).map(|_| random.random_range(-3..=3) as f32).collect();
                let outputs = program.run(&[("x", TensorRef::new(&[n, 4], &x).unwrap())]).unwrap();
                assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), similarities(&x));
            }
        };
        std::thread::scope(|scope| (0..32).for_each(|seed| drop(scope.spawn(move || caller(seed)))));
        assert!((1..=CAP).contains(&program.idle_bytes()), "{}", program.idle_bytes());
        program.release_idle();
        assert_eq!(program.idle_bytes(), 0);
    }
}

#[test]
fn a_run_that_is_stopped_leaves_the_program_usable() {
    let text = "fn main(count: i64[]) {
      total = loop(count, bool(true), i64(0), carried = 1) (i: i64[], total: i64[]) {
        return again = bool(true), more = total + i
      }
      return total
    }";
    let program = compile(text, &Options::new());
    let run = |count: i64, options: RunOptions<'_>| {
        let outputs =
            program.run_with(&[("count", TensorRef::new(&[], &[count]).unwrap())], &mut [], &options);
        outputs.map(|outputs| numbers(&outputs["total"])).map_err(|error| error.kind())
    };
    let soon = Instant::now() + Duration::from_millis(20);
    assert_eq!(run(i64::MAX, RunOptions::new().deadline(soon)), Err(ErrorKind::DeadlinePassed));
    let token = CancelToken::new();
    std::thread::scope(|scope| {
        scope.spawn(|| token.cancel());
        assert_eq!(run(i64::MAX, RunOptions::new().cancel(&token)), Err(ErrorKind::Cancelled));
    });
    assert_eq!(run(5, RunOptions::new()), Ok(vec![10.0]));
}

#[test]
fn the_plan_says_what_fits() {
    const LIMIT: u64 = 100_000;
    let soft = Device::soft().memory(LIMIT);
    let options = Options::new().device(soft.clone()).min_batch(0);
    let explanation = tensmith::explain(Model::parse(SIMILARITIES).unwrap(), &options).unwrap();
    assert_eq!(soft.high_water_bytes(), None, "explaining opens no device");
    let n = explanation.fit("n", &[], &[u64::MAX, LIMIT]).unwrap().unwrap();
    assert_eq!(explanation.fit("n", &[], &[0, 0]).unwrap(), Some(0));

    let program = compile(SIMILARITIES, &options);
    let run =
        |n: usize| program.run(&[("x", Tensor::zeros(tensmith::DType::F32, &[n, 4]).unwrap().as_ref())]);
    assert_eq!(run(n + 1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    run(n).unwrap();
    assert_eq!(soft.high_water_bytes(), Some(explanation.planned_bytes(&[("n", n)]).unwrap()[1].total));

    let bounded =
        tensmith::explain(Model::parse(SIMILARITIES).unwrap(), &Options::new().max_dim("n", 77)).unwrap();
    assert_eq!(bounded.fit("n", &[], &[]).unwrap(), Some(77));
}

#[test]
fn each_instance_has_its_own_state() {
    let text = "fn main(x: f32[1], at: i64[1], cache: f32[room]) {
      stored = scatter(cache, at, x)
      next cache = stored
      return total = sum(stored, [0])
    }";
    let program = compile(text, &Options::new());
    assert_eq!(format!("{:?}", program.inputs()), "[x: f32[1], at: i64[1]]");
    let (mut first, mut second) = (program.instance().unwrap(), program.instance().unwrap());
    let push = |instance: &mut tensmith::Instance, at: i64, x: f32| {
        instance.set_dim("room", 4).unwrap();
        let (x, at) = (Tensor::new(&[1], &[x]).unwrap(), Tensor::new(&[1], &[at]).unwrap());
        numbers(&instance.run(&[("x", x.as_ref()), ("at", at.as_ref())]).unwrap()["total"])[0]
    };
    assert_eq!(
        [push(&mut first, 0, 1.0), push(&mut second, 1, 10.0), push(&mut first, 3, 2.0)],
        [1.0, 10.0, 3.0]
    );
    second.set_state("cache", first.state("cache").unwrap().as_ref()).unwrap();
    first.reset_state();
    assert_eq!([push(&mut first, 2, 4.0), push(&mut second, 2, 4.0)], [4.0, 7.0]);
}

#[test]
fn outputs_can_be_chosen_and_placed() {
    let model = Model::parse("fn main(x: f32[2]) { return a = x + 1.0, b = exp(x), c = x * 2.0 }").unwrap();
    let program = tensmith::compile(model.select_outputs(&["c", "a"]).unwrap(), &Options::new()).unwrap();
    assert!(program.explain().unwrap().launches().iter().all(|launch| !launch.ops.contains(&"exp")));

    let (inputs, mut c) = ([("x", TensorRef::new(&[2], &[1f32, 2.0]).unwrap())], [0f32; 2]);
    let mut places = [("c", TensorMut::new(&[2], &mut c).unwrap())];
    assert!(
        program.run_into(&inputs, &mut places).unwrap_err().to_string().contains("output `a` has no place")
    );
    let others = program.run_with(&inputs, &mut places, &RunOptions::new()).unwrap();
    assert_eq!((others.len(), numbers(&others["a"])), (1, vec![2.0, 3.0]));
    assert_abs_diff_eq!(c[..], [2.0, 4.0][..]);
}

#[test]
fn an_op_that_leaves_the_device_is_reported_or_refused() {
    let text = "fn main(x: f32[8]) {\n a = exp(x)\n b = sin(a)\n return c = b + a\n}";
    let options = Options::new().device(Device::soft().without_op("sin"));
    let program = compile(text, &options);
    assert!(
        matches!(&program.notes()[..], [note] if note.contains("`b`") && note.contains("soft has no `sin`"))
    );
    assert!(program.verify(&program.sample_inputs(0).unwrap().as_inputs()).unwrap().matches());
    let refused = tensmith::compile(Model::parse(text).unwrap(), &options.strict_device()).unwrap_err();
    assert!(refused.to_string().starts_with(&program.notes()[0]), "{refused}");
}
