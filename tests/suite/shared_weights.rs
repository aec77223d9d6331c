//! Packed weights are shared exactly where their contents are the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensmith::{DType, Model, Options, Program, Scalar, StoredBytes, Tensor, TensorError, dims};

use crate::harness::numbers;

const SIDE: usize = 64;

fn filled(rows: usize, value: f64) -> Tensor {
    Tensor::from_fn(DType::F32, &[rows, SIDE], |_| Scalar::from_f64(DType::F32, value)).unwrap()
}

/// A square matrix of ones, which counts how often it is read to its end.
#[derive(Default)]
struct Counted(AtomicUsize);

impl StoredBytes for Counted {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), TensorError> {
        self.0.fetch_add((offset + into.len() == 4 * SIDE * SIDE).into(), Ordering::Relaxed);
        filled(SIDE, 1.0).read_bytes(offset, into)
    }

    fn keep(&self, _: std::ops::Range<usize>) -> Result<Tensor, TensorError> {
        panic!("a weight that is only packed was kept")
    }

    fn kept(&self, _: std::ops::Range<usize>) -> Option<Tensor> {
        None
    }
}

/// Compiles `x @ weight`, with the weight raised by `shift` beforehand, and checks it on rows of ones.
#[track_caller]
fn product(weight: &Tensor, shift: Option<f64>, rows: usize) -> Program {
    product_with(&Options::new(), weight, shift, rows)
}

#[track_caller]
fn product_with(options: &Options, weight: &Tensor, shift: Option<f64>, rows: usize) -> Program {
    let model = Model::build(|g| {
        let weight = g.weight(&format!("weight_for_{rows}"), weight.clone());
        let x = g.input("x", DType::F32, dims![rows, SIDE]);
        g.output("y", x.matmul(shift.map_or(weight, |shift| weight + shift)));
    });
    let program = tensmith::compile(model.unwrap(), options).unwrap();
    let y = program.run(&[("x", filled(rows, 1.0).as_ref())]).unwrap();
    assert_eq!(numbers(&y["y"]), vec![SIDE as f64 * (1.0 + shift.unwrap_or(0.0)); rows * SIDE]);
    program
}

#[test]
fn live_programs_pack_a_weight_once_even_if_it_is_prepared_first() {
    let file = Arc::new(Counted::default());
    let weight = Tensor::stored(DType::F32, &[SIDE, SIDE], file.clone(), 0..4 * SIDE * SIDE).unwrap();
    let reads = || file.0.swap(0, Ordering::Relaxed);
    let mut programs = Vec::new();
    for shift in [None, Some(1.0), Some(2.0)] {
        programs.push(product(&weight, shift, 3));
        assert_eq!(reads(), 1, "{shift:?}");
        programs.push(product(&weight, shift, 5));
        assert_eq!(reads(), 0, "{shift:?}");
    }

    programs.clear();
    product(&weight, None, 3);
    assert_eq!(reads(), 1);
    drop(weight);
    assert_eq!(Arc::strong_count(&file), 1);
}

#[test]
fn on_request_equal_weights_of_separate_files_are_packed_once() {
    let sharing = Options::new().share_packed_weights();
    let mut programs = Vec::new();
    // Each is read for its hash, and only the first is read to be packed.
    for reads in [2, 1] {
        let file = Arc::new(Counted::default());
        let weight = Tensor::stored(DType::F32, &[SIDE, SIDE], file.clone(), 0..4 * SIDE * SIDE).unwrap();
        programs.push(product_with(&sharing, &weight, None, 3));
        assert_eq!(file.0.load(Ordering::Relaxed), reads);
    }

    let other = Model::build(|g| {
        g.output("y", g.input("x", DType::F32, [3, SIDE]).matmul(g.weight("w", filled(SIDE, 2.0))));
    });
    let y = tensmith::compile(other.unwrap(), &sharing).unwrap().run(&[("x", filled(3, 1.0).as_ref())]);
    assert_eq!(numbers(&y.unwrap()["y"]), vec![2.0 * SIDE as f64; 3 * SIDE]);
}

#[test]
fn misaligned_weights_that_pass_through_the_same_memory_are_told_apart() {
    let layers = 1..=6;
    let model = Model::build(|g| {
        let x = g.input("x", DType::F32, [2, SIDE]);
        for layer in layers.clone() {
            let file = Arc::new([&[0], filled(SIDE, layer.into()).bytes()].concat());
            let weight = Tensor::shared(DType::F32, &[SIDE, SIDE], file, 1..1 + 4 * SIDE * SIDE).unwrap();
            let weight = g.weight("weight", weight);
            // A product of constants is prepared from an aligned copy, which is freed before the next is made.
            let prepared = g.weight("rows", filled(2, 1.0)).matmul(weight);
            g.output(&format!("y{layer}"), x.matmul(weight) + prepared);
        }
    });
    let program = tensmith::compile(model.unwrap(), &Options::new().no_rewrite()).unwrap();
    let outputs = program.run(&[("x", filled(2, 1.0).as_ref())]).unwrap();
    for layer in layers {
        assert_eq!(numbers(&outputs[&format!("y{layer}")]), [2.0 * SIDE as f64 * f64::from(layer); 2 * SIDE]);
    }
}

#[test]
fn projections_can_keep_their_own_weights() {
    let source = "fn main(x: f32[8, 64]) {
        return x @ weight(f32[64, 32], seed = 1), relu(x * 1) @ weight(f32[64, 8], seed = 2), x @ weight(f32[64, 16], seed = 3)
    }";
    let model = Model::parse(source).unwrap();
    let merges = |options: Options| {
        let explanation = tensmith::explain(&model, &options).unwrap();
        assert!(!explanation.fired().is_empty());
        explanation.fired().contains_key("merge_projections")
    };
    assert!(merges(Options::new()));
    assert!(!merges(Options::new().no_merging()));
}
