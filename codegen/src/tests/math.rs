//! The error of each `f32` function over its whole range, against the bounds in `docs/numerics.md`.
//!
//! `TENSMITH_SWEEP_STRIDE=1` tries every `f32`; `--nocapture` prints the worst errors.

use tensmith_ir::interpret::{binary, unary};
use tensmith_ir::{BinaryOp, DType, Scalar, UnaryOp};
use tensmith_schedule::kernel::Reg;

use super::operations::awkward;
use super::run::{Split, run};
use super::{Case, affine, check, check_with, same, unknown};
use crate::{Module, host_isas};

/// Where a function's bound is not in ULP of its result.
#[derive(Clone, Copy, PartialEq)]
enum Except {
    Nowhere,
    /// The bound is in ULP of the argument.
    RelativeToArgument,
}

const BOUNDS: &[(UnaryOp, f64, Except)] = {
    use Except::*;
    use UnaryOp::*;
    &[
        (Rsqrt, 1.5, Nowhere),
        (Exp, 3.0, Nowhere),
        (Expm1, 2.0, Nowhere),
        (Log, 1.5, Nowhere),
        (Log1p, 2.0, Nowhere),
        (Sin, 3.0, Nowhere),
        (Cos, 3.0, Nowhere),
        (Tan, 6.0, Nowhere),
        (Tanh, 7.0, Nowhere),
        (Atan, 2.0, Nowhere),
        (Asin, 4.0, Nowhere),
        (Acos, 4.0, Nowhere),
        (Sinh, 5.0, Nowhere),
        (Cosh, 5.0, Nowhere),
        (Asinh, 4.0, Nowhere),
        (Acosh, 4.0, Nowhere),
        (Atanh, 4.0, Nowhere),
        (Erf, 8.0, Nowhere),
        (Sigmoid, 4.5, Nowhere),
        (Silu, 4.5, Nowhere),
        (Gelu, 8.0, RelativeToArgument),
        (GeluTanh, 8.0, RelativeToArgument),
    ]
};
const POW: (f64, Except) = (3.5, Except::Nowhere);

fn stride() -> usize {
    std::env::var("TENSMITH_SWEEP_STRIDE").map_or(400_009, |stride| stride.parse().unwrap())
}

fn single(value: f64) -> Scalar {
    Scalar::from_f64(DType::F32, value)
}

/// Every `stride`th `f32`, as many again where the functions bend, and the awkward ones.
fn sweep(stride: usize) -> impl Iterator<Item = Scalar> {
    let everywhere = (0..1 << 32).step_by(stride).map(|bits| Scalar::from_bits(DType::F32, bits));
    let bend = (0..1u64 << 31)
        .step_by(stride)
        .flat_map(|at| [20.0, 230.0].map(|width| single((at as f64 / f64::from(1u32 << 31) - 0.5) * width)));
    let near_zeros_of_sin = (1..8000)
        .step_by(1 + stride / 50_000)
        .map(|count| single(f64::from(count) * std::f64::consts::FRAC_PI_2));
    everywhere.chain(bend).chain(near_zeros_of_sin).chain(awkward(DType::F32))
}

fn ulp(value: f64) -> f64 {
    2f64.powi(((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(-126, 127) - 23)
}

fn error(argument: Scalar, actual: Scalar, exact: f64, except: Except) -> f64 {
    let value = actual.to_f64();
    match except {
        _ if !value.is_finite() || !exact.is_finite() => {
            if same(actual, single(exact)) {
                0.0
            } else {
                (value.clamp(-2f64.powi(128), 2f64.powi(128)) - exact).abs() / ulp(exact)
            }
        }
        Except::RelativeToArgument => (value - exact).abs() / ulp(argument.to_f64()),
        _ if value.is_sign_negative() != exact.is_sign_negative() => f64::INFINITY,
        _ => (value - exact).abs() / ulp(exact),
    }
}

#[track_caller]
fn check_bound<const N: usize>(
    name: &str,
    (bound, except): (f64, Except),
    mut arguments: impl Iterator<Item = [Scalar; N]>,
    build: &dyn Fn(&mut Case, [Reg; N]) -> Reg,
    exact: &dyn Fn([Scalar; N]) -> Scalar,
) {
    let mut worst = (0.0, String::new());
    for batch in std::iter::repeat_with(|| arguments.by_ref().take(1 << 18).collect::<Vec<_>>())
        .take_while(|batch| !batch.is_empty())
    {
        let mut case = Case::new(&[unknown(batch.len() as i64)], &[]);
        let loads = std::array::from_fn(|position| {
            case.load(DType::F32, affine(&[1]), &mut |at| batch[at][position])
        });
        let result = build(&mut case, loads);
        case.store(result, affine(&[1]));
        let expected: Vec<f64> =
            batch.iter().map(|arguments| exact(arguments.map(|x| x.cast(DType::F64))).to_f64()).collect();
        for isa in host_isas() {
            let module = Module::compile(std::slice::from_ref(&case.kernel), isa, 1).unwrap();
            let results = run(&module.kernels()[0], &case, Split::Pieces).unwrap().remove(N);
            for ((arguments, actual), &exact) in batch.iter().zip(results).zip(&expected) {
                let error = error(arguments[0], actual, exact, except);
                if error > worst.0 || error.is_nan() {
                    let error = if error.is_nan() { f64::INFINITY } else { error };
                    worst = (
                        error,
                        format!(
                            "{name}{arguments:?} is {actual}, not {exact:e}, under {isa:?}: {error:.2} ULP"
                        ),
                    );
                }
            }
        }
    }
    println!("{}", worst.1);
    assert!(worst.0 <= bound, "{}", worst.1);
}

fn check_unary(op: UnaryOp, bound: (f64, Except), stride: usize) {
    check_bound(op.name(), bound, sweep(stride).map(|x| [x]), &|case, [x]| case.unary(op, x), &|[x]| {
        unary(op, x)
    });
}

#[test]
fn expanded_functions_keep_their_bounds() {
    BOUNDS.iter().for_each(|&(op, bound, except)| check_unary(op, (bound, except), stride()));
}

/// Each `f64` function that is expanded, with how many floats it may be from `libm`'s result.
pub(super) const DOUBLE_BOUNDS: [(UnaryOp, u64); 8] = {
    use UnaryOp::*;
    [(Exp, 1), (Expm1, 2), (Log, 1), (Log1p, 1), (Tanh, 4), (Sigmoid, 4), (Silu, 4), (GeluTanh, 4)]
};

#[test]
fn expanded_functions_of_f64_stay_close_to_the_interpreters() {
    let count = (1 << 31) / stride() as u64;
    // An odd multiplier spreads the counts over all patterns of bits.
    let scattered = (0..count).map(|at| at.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let everywhere = scattered.clone().map(f64::from_bits);
    let bend = scattered
        .flat_map(|bits| [1e-6, 2.0, 45.0, 750.0].map(|width| bits as i64 as f64 / i64::MAX as f64 * width));
    let edges = [709.78, 709.79, -708.4, -745.1, -745.2, -1.0, 5e-324, -5e-324, f64::MIN_POSITIVE, f64::MAX];
    let values = everywhere.chain(bend).chain(edges).map(|x| Scalar::from_f64(DType::F64, x));
    let values: Vec<Scalar> = values.chain(awkward(DType::F64)).collect();
    for (op, bound) in DOUBLE_BOUNDS {
        let mut case = Case::new(&[values.len().into()], &[]);
        let x = case.load(DType::F64, affine(&[1]), &mut |at| values[at]);
        let result = case.unary(op, x);
        case.store(result, affine(&[1]));
        check_with(&case, &|_, actual, expected| {
            let is_close = actual.bits().abs_diff(expected.bits()) <= bound;
            same(actual, expected) || is_close && actual.to_f64().is_finite() && expected.to_f64().is_finite()
        });
    }
}

#[test]
fn remainders_are_exact_for_quotients_of_every_size() {
    for dtype in [DType::F32, DType::F64] {
        let mut case = Case::new(&[6000.into()], &[]);
        let divisor = |at: usize| Scalar::from_f64(dtype, (at as f64).sin() * 0.1f64.powi(at as i32 % 43));
        // Just under, at, and just over a multiple of the divisor.
        let x = case.load(dtype, affine(&[1]), &mut |at| {
            let multiple = Scalar::from_f64(dtype, divisor(at).to_f64() * 1.007f64.powi(at as i32).round());
            Scalar::from_bits(dtype, (multiple.bits() + at as u64 % 3).saturating_sub(1))
        });
        let y = case.load(dtype, affine(&[1]), &mut |at| divisor(at));
        let result = case.binary(BinaryOp::Rem, x, y);
        case.store(result, affine(&[1]));
        check(&case);
    }
}

#[test]
fn pow_keeps_its_bound() {
    let exact = |[x, y]: [Scalar; 2]| binary(BinaryOp::Pow, x, y);
    let edges = awkward(DType::F32);
    let pairs = edges.iter().flat_map(|&x| edges.iter().map(move |&y| [x, y]));
    // Exponents that spread the results over the whole range, some of them integers.
    let spread = sweep(stride()).zip(0..).map(|(x, at)| {
        let exponent = f64::from(at % 197 - 106) / x.to_f64().abs().ln();
        [x, single(if at % 2 == 0 { exponent.round() } else { exponent })]
    });
    check_bound("pow", POW, pairs.chain(spread), &|case, [x, y]| case.binary(BinaryOp::Pow, x, y), &exact);
    for exponent in [-1.0, 0.0, 0.5, 1.0, 2.0, 3.0, -0.75] {
        let build = |case: &mut Case, [x]: [Reg; 1]| {
            let exponent = case.constant(single(exponent));
            case.binary(BinaryOp::Pow, x, exponent)
        };
        check_bound("pow", POW, sweep(20 * stride() + 1).map(|x| [x]), &build, &|[x]| {
            exact([x, Scalar::from_f64(DType::F64, exponent)])
        });
    }
}

#[test]
fn functions_saturate_exactly_and_stay_in_range() {
    use UnaryOp::*;
    let (far, infinity) = ([10.0, 30.0, 1e9, 3e38], f64::INFINITY);
    type Range = fn(f64) -> [f64; 2];
    let cases: [(UnaryOp, Range); 6] = [
        (Tanh, |x| if x.abs() > 9.5 { [x.signum(); 2] } else { [-1.0, 1.0] }),
        (Erf, |x| if x.abs() > 4.5 { [x.signum(); 2] } else { [-1.0, 1.0] }),
        (Sigmoid, |_| [0.0, 1.0]),
        (Exp, |x| {
            if x == 0.0 {
                [1.0; 2]
            } else if x < -104.0 {
                [0.0; 2]
            } else {
                [0.0, f64::INFINITY]
            }
        }),
        (Gelu, |x| if x.abs() > 5.75 { [x.max(0.0); 2] } else { [-0.17, x.max(0.0)] }),
        (GeluTanh, |x| if x.abs() > 5.75 { [x.max(0.0); 2] } else { [-0.171, x.max(0.0)] }),
    ];
    let inputs: Vec<f64> = (-2000..2000)
        .map(|at| f64::from(at) / 200.0)
        .chain(far)
        .chain(far.map(|x| -x))
        .chain([infinity])
        .collect();
    for ((op, range), isa) in
        cases.into_iter().flat_map(|case| host_isas().into_iter().map(move |isa| (case, isa)))
    {
        let mut case = Case::new(&[inputs.len().into()], &[]);
        let x = case.load_f32(&[1], |at| inputs[at]);
        let result = case.unary(op, x);
        case.store(result, affine(&[1]));
        let module = Module::compile(std::slice::from_ref(&case.kernel), isa, 1).unwrap();
        let memory = run(&module.kernels()[0], &case, Split::Whole).unwrap();
        for (x, y) in memory[0].iter().zip(&memory[1]) {
            let [low, high] = range(x.to_f64());
            assert!((low..=high).contains(&y.to_f64()), "{}({x}) is {y} under {isa:?}", op.name());
        }
    }
}
