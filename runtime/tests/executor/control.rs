//! Sizes that are bound during a run, branches, loops, and ways to stop a run.

use std::time::{Duration, Instant};

use tensmith_ir::DType::{Bool, F32, I64};
use tensmith_ir::{Branches, Dim, LoopSpec, Op, ReducedDim, Region, Scalar, Symbol, Type, dims};
use tensmith_runtime::CancelToken;

use super::*;

const SCALAR: [Dim; 0] = [];

fn count(value: i64) -> Tensor {
    Scalar::from_int(I64, value.into()).into()
}

fn floats(shape: &[usize]) -> Tensor {
    sample_tensor(F32, shape, 7, Values::Plain).unwrap()
}

#[test]
fn buffers_and_outputs_follow_a_size_that_comes_from_data() {
    let graph = graph(|g| {
        let x = g.input("x", F32, dims!["n", 3]);
        let len = g.bind_dim("len", g.input("k", I64, SCALAR) * 2.0, 0..=1000);
        vec![x.slice(0, 0, len).softmax(0).matmul(weight(g, F32, &[3, 9])), x.exp()]
    });
    check_on(&graph, &[2, 25, 0, 3].map(|k| vec![floats(&[50, 3]), count(k)]));
    let executable = load(&graph, &[]);
    for (k, expected) in [(26, "len = 52"), (-1, "`len` is -2, outside its limits")] {
        let error = run(&executable, &graph, &[floats(&[50, 3]), count(k)]).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_agrees(&executable, &graph, &[floats(&[50, 3]), count(4)]);
}

#[test]
fn branches_may_give_results_of_different_sizes() {
    let then = graph(|g| vec![g.input("x", F32, dims!["n"]).exp()]);
    let otherwise = graph(|g| {
        let x = g.input("x", F32, dims!["n"]);
        vec![g.concat(0, &[x, x.tanh()])]
    });
    let graph = graph(|g| {
        let (len, operands) =
            (Symbol::new("len"), [g.input("c", Bool, SCALAR), g.input("x", F32, dims!["n"])]);
        let (then, otherwise) = (Region::new("then", then), Region::new("else", otherwise));
        let branches = Branches { then, otherwise, results: vec![Type::new(F32, [len])], binds: vec![len] };
        vec![g.apply_region(Op::If(Arc::new(branches)), &operands)[0] * 2.0]
    });
    let case = |(holds, n): (i128, usize)| vec![Scalar::from_int(Bool, holds).into(), floats(&[n])];
    check_on(&graph, &[(1, 4), (0, 4), (0, 90), (1, 0)].map(case));
}

/// A recurrent cell with captured weights, which also grows a log and stacks its states. It stops at `stop`.
fn recurrence() -> Graph {
    let body = graph(|g| {
        let (iteration, state, log) = (
            g.input("i", I64, SCALAR),
            g.input("h", F32, dims!["n", 20]),
            g.input("log", F32, dims!["logged"]),
        );
        let (w, stop) = (g.input("w", F32, [20, 20]), g.input("stop", I64, SCALAR));
        let next = (state.matmul(w) * 0.1).tanh();
        vec![
            iteration.ne(stop),
            next,
            g.concat(0, &[log, next.exp().sum(&[0], ReducedDim::Drop)]),
            next + 1.0,
        ]
    });
    graph(|g| {
        let (trips, state, log) =
            (g.input("trips", I64, SCALAR), g.input("h", F32, dims!["n", 20]), g.input("log", F32, [1]));
        let operands =
            [trips, g.scalar(Bool, 1.0), state, log, weight(g, F32, &[20, 20]), g.input("stop", I64, SCALAR)];
        let binds = vec![Symbol::new("len"), Symbol::new("ran")];
        let results = vec![state.ty(), Type::new(F32, dims!["len"]), Type::new(F32, dims!["ran", "n", 20])];
        g.apply_region(
            Op::Loop(Arc::new(LoopSpec { body: Region::new("cell", body), carried: 2, results, binds })),
            &operands,
        )
    })
}

#[test]
fn loops_carry_grow_stack_and_stop_early() {
    let case = |(trips, stop, n)| vec![count(trips), floats(&[n, 20]), floats(&[1]), count(stop)];
    check_on(
        &recurrence(),
        &[(3, -1, 2), (0, -1, 2), (i64::MAX, 6, 5), (1, -1, 0), (-4, -1, 1), (4, -1, 2)].map(case),
    );
}

#[test]
fn an_endless_loop_stops_when_asked() {
    let body = graph(|g| vec![g.input("i", I64, SCALAR).ge(0.0), g.input("x", F32, [2]).tanh()]);
    let graph = graph(|g| {
        let operands = [g.input("trips", I64, SCALAR), g.scalar(Bool, 1.0), g.input("x", F32, [2])];
        let spec = LoopSpec {
            body: Region::new("body", body),
            carried: 1,
            results: vec![operands[2].ty()],
            binds: Vec::new(),
        };
        g.apply_region(Op::Loop(Arc::new(spec)), &operands)
    });
    let (executable, endless, token) =
        (load(&graph, &[]), [count(i64::MAX), floats(&[2])], CancelToken::new());
    let run_with =
        |options: RunOptions<'_>| executable.run(&named(&graph, &endless), &mut [], &options).unwrap_err();
    let deadline = Some(Instant::now() + Duration::from_millis(5));
    assert_eq!(run_with(RunOptions { deadline, ..RunOptions::default() }), RunError::DeadlinePassed);
    std::thread::scope(|scope| {
        let running = scope.spawn(|| run_with(RunOptions { cancel: Some(&token), ..RunOptions::default() }));
        token.cancel();
        assert_eq!(running.join().unwrap(), RunError::Cancelled);
    });
    assert_agrees(&executable, &graph, &[count(3), floats(&[2])]);
}
