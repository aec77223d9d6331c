//! Every pointwise operation, reduction and conversion, on the awkward values of every dtype.

use tensmith_ir::{BinaryOp, CompareOp, DType, ReduceOp, Scalar, UnaryOp, dims};
use tensmith_schedule::kernel::{InstrKind, Reg};

use super::math::DOUBLE_BOUNDS;
use super::{Case, affine, check};

pub(super) fn awkward(dtype: DType) -> Vec<Scalar> {
    let reals = [
        0.0,
        0.5,
        1.0,
        1.5,
        2.5,
        3.0,
        0.1,
        127.5,
        255.9,
        2049.0,
        65519.0,
        65520.0,
        6e-8,
        2.9e-8,
        1e-40,
        2147483520.0,
        2147483648.0,
        4294967296.0,
        1e19,
        2e19,
        3.4e38,
    ];
    let integers = [
        0,
        1,
        2,
        7,
        8,
        15,
        16,
        31,
        32,
        63,
        64,
        127,
        128,
        255,
        32767,
        32768,
        16_777_217,
        (1 << 31) - 1,
        1 << 31,
        (1 << 53) + 1,
        (1 << 63) - 1,
        1 << 63,
    ];
    let mut values: Vec<Scalar> = match dtype.is_float() {
        true => reals
            .into_iter()
            .chain([f64::INFINITY, f64::NAN])
            .flat_map(|x| [x, -x])
            .map(|x| Scalar::from_f64(dtype, x))
            .collect(),
        false => {
            integers.into_iter().flat_map(|x: i128| [x, -x]).map(|x| Scalar::from_int(dtype, x)).collect()
        }
    };
    values.sort_unstable();
    values.dedup();
    values
}

/// The operations whose results are the interpreter's, bit for bit.
pub(super) const EXACT_UNARY: [UnaryOp; 9] = {
    use UnaryOp::*;
    [Neg, Abs, Not, Floor, Ceil, Trunc, Round, Sqrt, Relu]
};

/// Checks the results of `build` on every pair of awkward values, each result in a kernel of its own
/// so that none holds the others back from vectors.
fn check_pairs(dtype: DType, build: &dyn Fn(&mut Case, Reg, Reg) -> Vec<Reg>) {
    let values = awkward(dtype);
    // An odd count leaves a tail, and a long one lets bytes have lanes of their own size.
    let mut case = Case::new(&dims![(values.len() * values.len()).max(300) | 1], &[]);
    let a = case.load(dtype, affine(&[1]), &mut |at| values[at % values.len()]);
    let b = case.load(dtype, affine(&[1]), &mut |at| values[at / values.len() % values.len()]);
    for result in build(&mut case, a, b) {
        let mut single = case.clone();
        single.kernel.body.splice(2.., [case.kernel.body[result.0].clone()]);
        single.store(Reg(2), affine(&[1]));
        check(&single);
    }
}

#[test]
fn exact_operations_give_the_interpreters_bits() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_half()) {
        let build = |case: &mut Case, a, b| {
            let unary = EXACT_UNARY
                .iter()
                .filter(|op| op.domain().contains(dtype))
                .map(|&op| (dtype, InstrKind::Unary(op, a)));
            let binary =
                BinaryOp::ALL.iter().filter(|&&op| op.domain().contains(dtype) && op != BinaryOp::Pow);
            let compare = CompareOp::ALL.iter().map(|&op| (DType::Bool, InstrKind::Compare(op, a, b)));
            let all = unary.chain(binary.map(|&op| (dtype, InstrKind::Binary(op, a, b)))).chain(compare);
            all.map(|(dtype, kind)| case.push(dtype, kind)).collect()
        };
        check_pairs(dtype, &build);
    }
}

#[test]
fn every_called_function_of_f64_is_the_interpreters() {
    let values = awkward(DType::F64);
    let mut case = Case::new(&dims![values.len()], &[]);
    let x = case.load(DType::F64, affine(&[1]), &mut |at| values[at]);
    let is_expanded = |op: UnaryOp| DOUBLE_BOUNDS.iter().any(|bound| bound.0 == op);
    for &op in UnaryOp::ALL.iter().filter(|&&op| op.domain().contains(DType::F64) && !is_expanded(op)) {
        let result = case.unary(op, x);
        case.store(result, affine(&[1]));
    }
    let power = case.binary(BinaryOp::Pow, x, x);
    case.store(power, affine(&[1]));
    check(&case);
}

#[test]
fn constant_operands_change_no_result() {
    use BinaryOp::*;
    let cases: [(DType, &[BinaryOp], &[f64]); 5] = [
        (DType::F32, &[Max, Min, Div], &[0.0, -0.0, 3.0, -0.25, f64::NAN]),
        (DType::I8, &[Shl, Shr, Div, Rem], &[0.0, 7.0, 8.0, -1.0]),
        (DType::I32, &[Div, Rem, Mul, Min], &[0.0, 1.0, 7.0, -1.0]),
        (DType::U32, &[Div, Shr, Min], &[1.0, 31.0, 4294967295.0]),
        (DType::I64, &[Div, Rem, Shl], &[0.0, 63.0, -1.0]),
    ];
    for (dtype, ops, constants) in cases {
        let values = awkward(dtype);
        for (&op, &constant) in ops.iter().flat_map(|op| constants.iter().map(move |constant| (op, constant)))
        {
            let mut case = Case::new(&dims![values.len()], &[]);
            let x = case.load(dtype, affine(&[1]), &mut |at| values[at]);
            let constant = case.constant(Scalar::from_f64(dtype, constant));
            for (a, b) in [(x, constant), (constant, x), (constant, constant)] {
                let result = case.binary(op, a, b);
                case.store(result, affine(&[1]));
            }
            check(&case);
        }
    }
}

#[test]
fn casts_and_bitcasts_give_the_interpreters_bits() {
    for (&from, &to) in DType::ALL.iter().flat_map(|from| DType::ALL.iter().map(move |to| (from, to))) {
        let values = awkward(from);
        let mut case = Case::new(&dims![67], &[]);
        let x = case.load(from, affine(&[1]), &mut |at| values[at % values.len()]);
        let there = case.cast(x, to);
        case.store(there, affine(&[1]));
        // Using the result shows whether it is held as its dtype should be.
        let back = case.cast(there, DType::F32);
        case.store(back, affine(&[1]));
        if from.size_bytes() == to.size_bytes() && ![from, to].contains(&DType::Bool) {
            let bits = case.push(to, InstrKind::Bitcast(x));
            let value = case.cast(bits, DType::F32);
            case.store(value, affine(&[1]));
        }
        check(&case);
        // A result that is only stored may stay in the lanes that it was made in.
        case.kernel.stores.truncate(1);
        check(&case);
    }
}

#[test]
fn masks_choose_between_values_of_every_dtype() {
    for &dtype in DType::ALL {
        let values = awkward(dtype);
        let mut case = Case::new(&dims![3, 301], &[]);
        let mask = case.load(DType::Bool, affine(&[301, 1]), &mut |at| {
            Scalar::from_int(DType::Bool, at as i128 % 7 % 2)
        });
        let each = case.load(dtype, affine(&[301, 1]), &mut |at| values[at % values.len()]);
        let of_row = case.load(dtype, affine(&[1, 0]), &mut |at| values[(at * 5 + 1) % values.len()]);
        let chosen = case.push(dtype, InstrKind::Select(mask, each, of_row));
        case.store(chosen, affine(&[301, 1]));
        check(&case);
    }
}

#[test]
fn half_floats_widen_exactly_and_ties_round_to_even() {
    for dtype in [DType::F16, DType::BF16] {
        let mut case = Case::new(&dims![1 << 14], &[]);
        let pattern = |at: usize| Scalar::from_bits(dtype, 4 * at as u64 + at as u64 / 3 % 4);
        let half = case.load(dtype, affine(&[1]), &mut |at| pattern(at));
        let widened = case.cast(half, DType::F32);
        case.store(widened, affine(&[1]));
        let near_tie = case.load(DType::F32, affine(&[1]), &mut |at| {
            let tie =
                (pattern(at).to_f64() + Scalar::from_bits(dtype, pattern(at).bits() + 1).to_f64()) / 2.0;
            Scalar::from_bits(DType::F32, Scalar::from_f64(DType::F32, tie).bits() + at as u64 % 3 - 1)
        });
        let rounded = case.cast(near_tie, dtype);
        case.store(rounded, affine(&[1]));
        check(&case);
    }
}

#[test]
fn extremes_and_integer_totals_are_exact_along_either_axis() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_half()) {
        // With one zero, no result depends on which zero wins.
        let values: Vec<Scalar> =
            awkward(dtype).into_iter().filter(|x| x.bits() == 0 || x.to_f64() != 0.0).collect();
        for (strides, length) in [([1, 50], 3), ([1, 50], 0), ([3, 1], 43), ([3, 1], 0)] {
            let mut case = Case::new(&dims![50], &[super::unknown(length)]);
            let x = case.load(dtype, affine(&strides), &mut |at| values[at * at / 97 % values.len()]);
            for &op in ReduceOp::ALL
                .iter()
                .filter(|op| dtype.is_integer() || matches!(op, ReduceOp::Max | ReduceOp::Min))
            {
                let total = case.reduce(op, x);
                case.store(total, affine(&[1, 0]));
            }
            check(&case);
        }
    }
}
