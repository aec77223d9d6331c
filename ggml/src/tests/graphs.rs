//! Whole graphs. Elements are small integers, so that sums and products are exact.

use std::ffi::c_void;

use super::mock::{Client, Node};
use crate::abi;
use crate::backend::Outcome;

fn pattern(seed: usize) -> impl Fn(usize) -> f32 {
    move |position| ((position * 7 + seed) % 11) as f32 - 5.0
}

fn product(x: &[f32], weights: &[f32], depth: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    x.chunks(depth).flat_map(|row| weights.chunks(depth).map(move |column| dot(row, column))).collect()
}

fn relu(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| value.max(0.0)).collect()
}

/// Runs and checks `relu(x * weights)`.
#[track_caller]
fn check_layer(client: &mut Client, tokens: usize, weights: Node) {
    let depth = weights.tensor().shape()[3];
    let x = Node::input(&[tokens, depth], pattern(tokens));
    let sums = x.times(weights);
    let y = Node::op("RELU", &[sums]);
    client.compute(&[sums, y]).unwrap();
    assert_eq!(y.values(), relu(&product(&x.values(), &weights.values(), depth)));
}

#[test]
fn a_new_token_count_compiles_nothing() {
    let (mut client, weights) = (Client::new(), Node::weight(&[64, 64], pattern(1)));
    [64, 33, 2, 100].into_iter().for_each(|tokens| check_layer(&mut client, tokens, weights));
    assert_eq!(client.programs_and_runs(), (1, 4));
    assert!(client.report.counts().unwrap().to_string().contains("ran MUL_MAT f32: 4"));
}

#[test]
fn a_changed_weight_is_packed_again_for_every_program() {
    let (mut client, weights) = (Client::new(), Node::weight(&[48, 32], pattern(1)));
    // A single token has a program of its own, which shares the packed weight.
    for (seed, programs) in [(1, 2), (1, 2), (2, 4), (1, 6)] {
        weights.filled(|position| pattern(if position == 777 { seed } else { 1 })(position));
        [40, 1].into_iter().for_each(|tokens| check_layer(&mut client, tokens, weights));
        assert_eq!(client.programs_and_runs().0, programs);
    }
}

#[test]
fn alternating_thread_counts_keep_their_programs() {
    let (mut client, weights) = (Client::new(), Node::weight(&[48, 32], pattern(1)));
    for threads in [1, 2, 1, 2] {
        client.backend.programs.threads = Some(threads);
        check_layer(&mut client, 40, weights);
    }
    assert_eq!(client.programs_and_runs(), (2, 4));
}

#[test]
fn only_what_something_else_reads_is_written() {
    let x = Node::input(&[4, 8], pattern(0));
    let doubled = |x: Node| Node::op("ADD", &[x, x]);
    let (inner, flagged) = (doubled(x), doubled(x).with(|raw| raw.flags |= abi::TENSOR_FLAG_OUTPUT));
    let read_later = Node::op("ADD", &[inner, flagged]);
    let last = doubled(read_later);
    Client::new().compute_first(4, &[inner, flagged, read_later, last, doubled(read_later)]).unwrap();
    assert!(inner.values().iter().all(|value| value.is_nan()));
    for (node, factor) in [(flagged, 2.0), (read_later, 4.0), (last, 8.0)] {
        assert_eq!(node.values(), Vec::from_iter(x.values().iter().map(|value| value * factor)));
    }
}

#[test]
fn a_result_may_have_the_memory_of_an_input() {
    let x = Node::input(&[40, 40], pattern(0));
    let before = x.values();
    let positive = Node::op("RELU", &[x]);
    let transposed = positive.view(&[40, 40], 0, [40, 1, 1600, 1600]);
    let y = Node::op("CONT", &[transposed]).recycling(x);
    Client::new().compute(&[positive, transposed, y]).unwrap();
    assert_eq!(y.values(), relu(&Vec::from_iter((0..1600).map(|at| before[at % 40 * 40 + at / 40]))));
}

#[test]
fn views_of_a_result_are_read_rightly() {
    // A slice of each row and every other row stay in the segment. Overlapping windows end it.
    for (offset, row_stride, runs) in [(2, 8, 1), (8, 16, 1), (1, 2, 2)] {
        let x = Node::input(&[6, 8], pattern(3));
        let positive = Node::op("RELU", &[x]);
        let view = positive.view(&[3, 4], offset, [1, row_stride, 48, 48]);
        let (y, mut client) = (Node::op("CONT", &[view]), Client::new());
        client.compute(&[positive, view, y]).unwrap();
        let expected = (0..12).map(|at| x.values()[offset + at / 4 * row_stride + at % 4].max(0.0));
        assert_eq!(y.values(), Vec::from_iter(expected));
        assert_eq!(client.programs_and_runs().1, runs);
    }
}

#[test]
fn rows_set_in_a_cache_are_seen_by_the_nodes_after() {
    let (cache, rows) = (Node::cache(&[3, 2]), Node::input(&[2, 2], |at| at as f32 - 1.0));
    let set = cache.set_rows(rows, Node::indices(&[2, 0]));
    let y = Node::op("RELU", &[cache]);
    Client::new().compute(&[set, y]).unwrap();
    assert_eq!(cache.values(), [1.0, 2.0, 9.0, 9.0, -1.0, 0.0]);
    assert_eq!(y.values(), [1.0, 2.0, 9.0, 9.0, 0.0, 0.0]);
}

#[test]
fn activations_follow_their_definitions() {
    type Definition = fn(f32) -> f32;
    let cases: [(&str, Definition); 6] = [
        ("ELU", |x| if x > 0.0 { x } else { x.exp_m1() }),
        ("GELU_QUICK", |x| x / (1.0 + (-1.702 * x).exp())),
        ("HARDSIGMOID", |x| ((x + 3.0) / 6.0).clamp(0.0, 1.0)),
        ("HARDSWISH", |x| x * ((x + 3.0) / 6.0).clamp(0.0, 1.0)),
        ("LEAKY_RELU", |x| x.max(0.25 * x)),
        ("SOFTPLUS", |x| x.exp().ln_1p()),
    ];
    for (name, definition) in cases {
        let x = Node::input(&[11], pattern(0));
        let y = Node::op(name, &[x]).with(|raw| raw.op_params[0] = 0.25f32.to_bits().cast_signed());
        Client::new().compute(&[y]).unwrap();
        let agrees = |(&y, x): (&f32, f32)| (y - definition(x)).abs() < 1e-5;
        assert!(y.values().iter().zip(x.values()).all(agrees), "{name}: {:?}", y.values());
    }
}

/// ggml 1 can leave some features before those that turn.
#[test]
fn a_rotation_may_start_within_a_row() {
    for (mode, pairs) in [(abi::ROPE_TYPE_NORMAL, [(2, 3), (4, 5)]), (abi::ROPE_TYPE_NEOX, [(2, 4), (3, 5)])]
    {
        let x = Node::input(&[2, 1, 8], pattern(0));
        let y = Node::op("ROPE", &[x, Node::indices(&[3, 5])]).with(|raw| {
            let [base, one] = [4f32, 1.0].map(|value| value.to_bits().cast_signed());
            raw.op_params = [0, 4, mode, 0, 0, base, one, 0, one, 0, 0, 0, 0, 0, 0, 2];
        });
        Client::new().compute(&[y]).unwrap();
        let mut expected = x.values();
        for (row, position) in expected.chunks_mut(8).zip([3f32, 5.0]) {
            for ((a, b), frequency) in pairs.into_iter().zip([1.0, 0.5]) {
                let (sin, cos) = (position * frequency).sin_cos();
                (row[a], row[b]) = (row[a] * cos - row[b] * sin, row[a] * sin + row[b] * cos);
            }
        }
        assert!(
            y.values().iter().zip(&expected).all(|(y, expected)| (y - expected).abs() < 1e-5),
            "mode {mode}"
        );
    }
}

#[test]
fn bad_graphs_are_errors() {
    let error = |node: Node| Client::new().compute(&[node]).unwrap_err().to_string();
    let x = Node::input(&[2, 2], pattern(0));
    assert!(
        error(Node::input(&[3, 2], pattern(0)).set_rows(x, Node::indices(&[0, 3]))).contains("sets row 3")
    );
    assert!(error(Node::op("SSM_SCAN", &[x])).contains("(SSM_SCAN) was not claimed"));
    assert!(
        error(Node::op("RELU", &[x]).with(|raw| raw.data = std::ptr::null_mut())).contains("has no memory")
    );
}

#[test]
fn the_abort_callback_stops_a_graph() {
    extern "C" fn always(_: *mut c_void) -> bool {
        true
    }
    let (mut client, y) = (Client::new(), Node::op("RELU", &[Node::input(&[2], pattern(0))]));
    client.backend.abort = Some((always, std::ptr::null_mut()));
    assert_eq!(client.compute(&[y]).unwrap(), Outcome::Aborted);
    assert_eq!(client.programs_and_runs(), (0, 0));
}
