//! Runs that are repeated, shared between threads, or end in an error.

use tensmith::{DType, ErrorKind, Tensor, TensorRef};

use crate::programs::on_gpu;
use crate::{Test, compile};

pub const TESTS: &[Test] = tests![
    replays_see_new_inputs_and_sizes_from_many_threads,
    a_bad_index_and_a_full_gpu_are_errors_that_pass,
];

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.iter().map(|element| element.to_f64()).collect()
}

fn replays_see_new_inputs_and_sizes_from_many_threads() {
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

fn a_bad_index_and_a_full_gpu_are_errors_that_pass() {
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
