//! Kernels of the shapes that models have, and of the shapes that strain the generator.

use tensmith_ir::{BinaryOp, DType, Dim, ReduceOp, Scalar, UnaryOp, dims};
use tensmith_schedule::kernel::{Address, InstrKind, Reg, Store};

use super::run::{Split, run};
use super::{Case, affine, check, check_with, naive, same, unknown};
use crate::{FailedCheck, Isa, Module, host_isa};

fn wave(at: usize) -> f64 {
    (at as f64 * 0.7).sin() * 6.0
}

fn check_close(case: &Case, tolerance: f64) {
    check_with(case, &|_, actual, expected| {
        same(actual, expected) || (actual.to_f64() / expected.to_f64() - 1.0).abs() < tolerance
    });
}

pub(super) fn softmax(rows: Dim, length: Dim, strides: [i64; 2]) -> Case {
    let mut case = Case::new(&[rows], &[length]);
    let x = case.load_f32(&strides, |at| if at % 11 == 5 { f64::NEG_INFINITY } else { wave(at) });
    let greatest = case.reduce(ReduceOp::Max, x);
    let shifted = case.binary(BinaryOp::Sub, x, greatest);
    let exp = case.unary(UnaryOp::Exp, shifted);
    let sum = case.reduce(ReduceOp::Sum, exp);
    let result = case.binary(BinaryOp::Div, exp, sum);
    case.store(result, affine(&strides));
    case
}

#[test]
fn softmax_is_right_along_either_axis_and_in_place() {
    for (rows, length, strides) in
        [(3, 1, [1, 1]), (5, 47, [47, 1]), (2, 5000, [5000, 1]), (1100, 3, [1, 1100]), (20, 300, [1, 20])]
    {
        for mut case in
            [softmax(rows.into(), length.into(), strides), softmax(unknown(rows), unknown(length), strides)]
        {
            case.kernel.stores[0].address.buffer = 0;
            check_close(&case, 2e-6);
        }
    }
}

#[test]
fn long_sums_stay_accurate() {
    // One `f32` total would be wrong in the third digit.
    for (rows, length, strides) in [(1, 300_000, [0, 1]), (8, 40_000, [1, 8])] {
        let mut case = Case::new(&dims![rows], &dims![length]);
        let x = case.load_f32(&strides, |_| 0.1);
        let sum = case.reduce(ReduceOp::Sum, x);
        case.store(sum, affine(&[1, 0]));
        check_close(&case, 3e-6);
    }
}

#[test]
fn transposes_are_right_at_the_edges_of_tiles() {
    for (dtype, rows, columns) in [
        (DType::F32, 70, 135),
        (DType::F32, 43, 141),
        (DType::F32, 8, 9),
        (DType::F32, 3, 5),
        (DType::U8, 35, 130),
        (DType::U8, 3, 130),
        (DType::U8, 130, 3),
        (DType::F64, 33, 9),
    ] {
        let mut case = Case::new(&[2.into(), unknown(rows), unknown(columns)], &[]);
        let (straight, transposed) = ([rows * columns, columns, 1], [rows * columns, 1, rows]);
        let [a, b] = [straight, transposed]
            .map(|strides| case.load(dtype, affine(&strides), &mut |at| Scalar::from_int(dtype, at as i128)));
        let difference = case.binary(BinaryOp::Sub, a, b);
        case.store(difference, affine(&straight));
        case.store(difference, affine(&transposed));
        check(&case);
    }
}

#[test]
fn neighbours_that_lie_two_apart_share_their_loads() {
    for (taps, lanes) in [2, 3, 4].into_iter().flat_map(|taps| [1, 7, 16, 28, 77].map(|lanes| (taps, lanes)))
    {
        let mut case = Case::new(&[3.into(), unknown(lanes)], &[]);
        let first = case.buffer(DType::F32, affine(&[2 * lanes + 5, 2]), taps - 1, &mut |at| {
            Scalar::from_int(DType::F32, (at * at % 101) as i128)
        });
        let mut value = case.constant(Scalar::from_int(DType::F32, 0));
        for tap in 0..taps {
            let mut address = first.clone();
            address.affine.offset = address.affine.offset + tap;
            let element = case.push(DType::F32, InstrKind::Load(address));
            let doubled = case.binary(BinaryOp::Add, value, value);
            value = case.binary(BinaryOp::Sub, doubled, element);
        }
        case.store(value, affine(&[lanes, 1]));
        check(&case);
    }
}

/// Rows of a table with `length` rows, of 24 elements.
pub(super) fn embedding(indices: &[i64], length: i64) -> Case {
    let mut case = Case::new(&dims![indices.len(), 24], &[]);
    let index =
        case.load(DType::I64, affine(&[1, 0]), &mut |at| Scalar::from_int(DType::I64, indices[at].into()));
    let checked = case.push(DType::I64, InstrKind::CheckedIndex { index, size: unknown(length) });
    let width = case.constant(Scalar::from_int(DType::I64, 24));
    let indirect = Some(case.binary(BinaryOp::Mul, checked, width));
    let table = case.buffer(DType::F32, affine(&[0, 1]), 24 * (length - 1), &mut |at| {
        Scalar::from_int(DType::F32, at as i128)
    });
    let row = case.push(DType::F32, InstrKind::Load(Address { indirect, ..table }));
    case.store(row, affine(&[24, 1]));
    case
}

#[test]
fn a_bad_index_is_reported_and_not_followed() {
    for (index, size) in [(9, 9), (-10, 9), (i64::MIN, 9), (i64::MAX, 9), (0, 0), (-1, 0)] {
        let case = embedding(&if size == 0 { vec![index] } else { vec![8, index, -9] }, size);
        assert_eq!(naive::evaluate(&case), Err(FailedCheck { instr: 1, index, size }));
        check(&case);
    }
    check(&embedding(&[8, 0, -9, -1].repeat(70), 9));
}

#[test]
fn stores_that_collide_keep_their_order() {
    let mut case = Case::new(&dims![3], &dims![40]);
    let x = case.load_f32(&[40, 1], wave);
    let address = case.buffer(DType::F32, affine(&[50, 1]), 1, &mut |_| Scalar::from_int(DType::F32, 1));
    let next = Address { indirect: Some(case.constant(Scalar::from_int(DType::I64, 1))), ..address.clone() };
    case.kernel.stores.push(Store { address, value: x, combine: Some(ReduceOp::Sum), is_sorted: false });
    case.kernel.stores.push(Store {
        address: next,
        value: x,
        combine: Some(ReduceOp::Prod),
        is_sorted: false,
    });
    check(&case);
}

#[test]
fn a_huge_body_spills_registers_and_pointers() {
    let mut case = Case::new(&dims![2, 37], &[]);
    let leaves: Vec<Reg> =
        (0..40).map(|leaf| case.load_f32(&[37, i64::from(leaf % 4 != 0)], |at| wave(at + leaf))).collect();
    let mut layer: Vec<Reg> =
        (0..200).map(|at| case.binary(BinaryOp::Mul, leaves[at % 40], leaves[at / 5])).collect();
    for step in 1..10 {
        layer = (0..200)
            .map(|at| {
                case.binary([BinaryOp::Sub, BinaryOp::Add][at % 2], layer[at], layer[(at + 17 * step) % 200])
            })
            .collect();
    }
    let total = layer[1..].iter().fold(layer[0], |total, &next| case.binary(BinaryOp::Add, total, next));
    case.store(total, affine(&[37, 1]));
    check(&case);
}

#[test]
fn many_reductions_share_a_pass() {
    for count in [5, 8, 12] {
        let mut case = Case::new(&dims![2], &dims![77]);
        for leaf in 0..count {
            let x = case.load_f32(&[77, 1], |at| wave(at + leaf).round() + 0.5);
            let total = case.reduce([ReduceOp::Sum, ReduceOp::Max][leaf % 2], x);
            case.store(total, affine(&[1, 0]));
        }
        check(&case);
    }
}

#[test]
fn a_module_compiled_on_threads_keeps_its_order_and_runs_on_any() {
    let cases: Vec<Case> = (1..9).map(|count| embedding(&vec![1; count], 2)).collect();
    let kernels: Vec<_> = cases.iter().map(|case| case.kernel.clone()).collect();
    let module = Module::compile(&kernels, host_isa(), 3).unwrap();
    std::thread::scope(|scope| {
        for (case, code) in cases.iter().zip(module.kernels()) {
            scope.spawn(|| assert_eq!(run(code, case, Split::Pieces), naive::evaluate(case)));
        }
    });
}

#[test]
fn what_cannot_be_compiled_is_an_error() {
    let foreign = if cfg!(target_arch = "x86_64") { Isa::Neon } else { Isa::Avx2 };
    assert!(Module::compile(&[], foreign, 1).unwrap_err().to_string().contains("lacks the instruction set"));
    let deep = Case::new(&[Dim::ONE; 65], &[]);
    assert!(
        Module::compile(&[deep.kernel], host_isa(), 1)
            .unwrap_err()
            .to_string()
            .contains("65 loops, and the limit is 64")
    );
}
