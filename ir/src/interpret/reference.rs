//! Decides whether an answer is the interpreter's up to rounding, however ill-conditioned the program.
//!
//! The program is run again with a few units of noise in the last place wherever it rounds. An element
//! may differ by a small multiple of what that noise does to it, and by nothing else. So an element
//! that is only moved must be exact, and one that rounding can flip is not held to either side.

use super::compare::compare_by;
use super::{Comparison, Fault, InterpretError, evaluate, rows, run, run_with};
use crate::{BinaryOp, Bindings, DType, Graph, Op, ReduceOp, Scalar, Tensor, UnaryOp};

/// Noisy runs before a difference counts as wrong. They stop as soon as it is explained.
const TRIALS: u64 = 128;

/// How far beyond the noisy runs an element may lie.
const MARGIN: f64 = 3.0;

/// The interpreter's answer for some inputs, and what is known of its sensitivity to rounding.
pub struct Reference<'a> {
    graph: &'a Graph,
    inputs: &'a [Tensor],
    expected: Vec<Tensor>,
    /// For each element, the most that noise has moved it: infinite if it jumped.
    spread: Vec<Vec<f64>>,
    trials: u64,
}

impl<'a> Reference<'a> {
    /// Runs `graph` on `inputs`.
    pub fn new(graph: &'a Graph, inputs: &'a [Tensor]) -> Result<Reference<'a>, InterpretError> {
        let expected = run(graph, inputs)?.outputs;
        let spread = expected.iter().map(|output| vec![0.0; output.len()]).collect();
        Ok(Reference { graph, inputs, expected, spread, trials: 0 })
    }

    /// The outputs.
    pub fn expected(&self) -> &[Tensor] {
        &self.expected
    }

    /// The first output that rounding cannot explain, by position. `slack` is allowed on top,
    /// times 1 plus the element's magnitude. The two zeros count as equal.
    pub fn first_wrong(&mut self, actual: &[Tensor], slack: f64) -> Option<(usize, Comparison)> {
        assert_eq!(actual.len(), self.expected.len(), "one tensor for each output");
        loop {
            let mut comparisons =
                actual.iter().enumerate().map(|(at, tensor)| (at, self.compare(at, tensor, slack)));
            let wrong = comparisons.find(|(_, comparison)| !comparison.agrees())?;
            if self.trials >= TRIALS || wrong.1.types.is_some() {
                return Some(wrong);
            }
            (0..self.trials.max(1)).for_each(|_| self.trial());
        }
    }

    fn compare(&self, output: usize, actual: &Tensor, slack: f64) -> Comparison {
        compare_by(actual, &self.expected[output], &|position, actual, expected| {
            let (spread, error) = (self.spread[output][position], distance(actual, expected));
            if error == 0.0 || spread.is_infinite() {
                return 0.0;
            }
            error / (MARGIN * spread + slack * (1.0 + expected.to_f64().abs()))
        })
    }

    fn trial(&mut self) {
        self.trials += 1;
        let mut noise = Noise(self.trials << 40);
        let mut evaluator =
            |op: &Op, operands: &[&Tensor], sizes: &Bindings| noise.evaluate(op, operands, sizes);
        // Noise that turns an index bad says nothing about the elements.
        let Ok(noisy) = run_with(self.graph, self.inputs, Bindings::new(), &mut evaluator, &mut |_, _| {})
        else {
            return;
        };
        for ((spread, expected), noisy) in self.spread.iter_mut().zip(&self.expected).zip(&noisy.outputs) {
            for ((spread, expected), noisy) in spread.iter_mut().zip(expected.iter()).zip(noisy.iter()) {
                *spread = spread.max(distance(noisy, expected));
            }
        }
    }
}

/// Infinite between unequal elements unless both are finite floats.
fn distance(a: Scalar, b: Scalar) -> f64 {
    match (a.to_f64(), b.to_f64()) {
        (x, y) if a == b || (x.is_nan() && y.is_nan()) => 0.0,
        (x, y) if a.dtype().is_float() && x.is_finite() && y.is_finite() => (x - y).abs(),
        _ => f64::INFINITY,
    }
}

/// How an op on floats may differ from one correct implementation to another.
#[derive(Clone, Copy, PartialEq)]
enum Freedom {
    None,
    /// In the sign of a zero.
    Zeros,
    /// In its rounding, and in that of its operands if it is merged with their ops.
    Rounding,
    /// Also in whether a value inside it overflows.
    Accumulation,
}

fn freedom(op: &Op) -> Freedom {
    use UnaryOp::{Abs, Ceil, Floor, Neg, Relu, Round, Trunc};
    let of = |op: &ReduceOp| {
        if matches!(op, ReduceOp::Sum | ReduceOp::Prod) { Freedom::Accumulation } else { Freedom::Zeros }
    };
    match op {
        Op::Unary(Neg | Abs | Floor | Ceil | Trunc | Round | Relu) => Freedom::None,
        Op::Binary(BinaryOp::Max | BinaryOp::Min | BinaryOp::Rem) => Freedom::None,
        Op::Unary(_) | Op::Binary(_) => Freedom::Rounding,
        Op::Reduce { op, .. } | Op::Scan { op, .. } | Op::Scatter { combine: Some(op), .. } => of(op),
        Op::MatMul { .. } | Op::Conv(_) | Op::AddMm { .. } | Op::BAddBmm { .. } | Op::Attention(_) => {
            Freedom::Accumulation
        }
        Op::ConvTransposed(_) | Op::Mean { .. } | Op::LayerNorm { .. } | Op::RmsNorm { .. } => {
            Freedom::Accumulation
        }
        Op::Softmax { .. } | Op::LogSoftmax { .. } => Freedom::Rounding,
        _ => Freedom::None,
    }
}

/// The noise on a float, relative to its magnitude. Half floats are computed wide, and only rounded.
fn amplitude(dtype: DType) -> f64 {
    let unit = libm::exp2(1.0 - f64::from(dtype.significand_bits().unwrap_or(1)));
    if dtype.is_half() { unit } else { 4.0 * unit }
}

/// What underflow can lose: fast code may flush what is subnormal in the dtype that it computes in.
fn underflow(dtype: DType) -> f64 {
    let least_normal = if dtype == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    least_normal.max(Scalar::from_bits(dtype, 1).to_f64())
}

/// Whether a product of two such elements could overflow the dtype that they are summed in.
fn is_huge(element: Scalar) -> bool {
    let limit = -Scalar::least_finite(element.dtype().widened()).to_f64();
    element.dtype().is_float() && element.to_f64().is_finite() && element.to_f64().abs() > limit.sqrt() / 64.0
}

/// Whether a sum may meet an infinity that the interpreter's does not: from an overflow, or from a
/// value that causal attention hides and that an implementation gives a weight of 0.
fn is_unspecified(op: &Op, operands: &[&Tensor]) -> bool {
    let is_causal = matches!(op, Op::Attention(spec) if spec.causal);
    operands.iter().any(|x| x.iter().any(is_huge))
        || (is_causal && operands[2].iter().any(|x| !x.to_f64().is_finite()))
}

/// A counter, scrambled into random numbers. It is drawn from for every element, so it has to be cheap.
struct Noise(u64);

impl Noise {
    fn evaluate(&mut self, op: &Op, operands: &[&Tensor], sizes: &Bindings) -> Result<Tensor, Fault> {
        let freedom =
            if operands.first().is_some_and(|x| x.dtype().is_float()) { freedom(op) } else { Freedom::None };
        let mut shaken = Vec::with_capacity(operands.len());
        for (position, &operand) in operands.iter().enumerate() {
            // A negative base has a power only for exponents that are exactly whole.
            let is_exponent = position == 1 && *op == Op::Binary(BinaryOp::Pow);
            let stays = is_exponent
                || !operand.dtype().is_float()
                || matches!(freedom, Freedom::None | Freedom::Zeros);
            shaken.push(if stays {
                operand.clone()
            } else {
                map(operand, &mut |_, x| x * self.factor(operand.dtype()))?
            });
        }
        let result = evaluate(op, &shaken.iter().collect::<Vec<_>>(), sizes)?;
        let dtype = result.dtype();
        match freedom {
            Freedom::None => Ok(result),
            Freedom::Zeros => map(&result, &mut |_, x| if x == 0.0 && self.toss() { -x } else { x }),
            Freedom::Accumulation if self.toss() && is_unspecified(op, operands) => {
                map(&result, &mut |_, x| if x.is_nan() { 0.0 } else { f64::NAN })
            }
            _ => {
                let overflowed = overflows(op, operands, &result, sizes)?;
                let offsets = match op {
                    Op::LayerNorm { axis, epsilon } if !result.is_empty() => {
                        Some(rows::along_reals(operands[0], *axis, &|row| {
                            offset_in_deviations(row, epsilon.get())
                        })?)
                    }
                    _ => None,
                };
                map(&result, &mut |position, x| {
                    if overflowed(position) && self.toss() {
                        return Scalar::least_finite(dtype).to_f64().copysign(x);
                    }
                    // These add 1 to a small term on the way, and are accurate only to that sum.
                    let floor = match op {
                        Op::Unary(UnaryOp::Gelu | UnaryOp::GeluTanh) => {
                            operands[0].at(position).to_f64().abs().min(8.0) / 2.0
                        }
                        Op::LogSoftmax { .. } => 1.0,
                        _ => offsets.as_ref().map_or(0.0, |offsets| offsets.at(position).to_f64()),
                    };
                    // The sigmoid inside underflows while its factor is still large.
                    let factor = if *op == Op::Unary(UnaryOp::Silu) { 32.0 } else { 0.0 };
                    let lost =
                        floor * amplitude(dtype) + underflow(dtype) + factor * underflow(dtype.widened());
                    if x.abs() < lost && self.toss() {
                        return 0f64.copysign(x);
                    }
                    x * self.factor(dtype) + self.unit() * lost
                })
            }
        }
    }

    fn unit(&mut self) -> f64 {
        self.0 += 1;
        let mut bits = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits as i64 as f64 / -(i64::MIN as f64)
    }

    fn toss(&mut self) -> bool {
        self.unit() < 0.0
    }

    fn factor(&mut self, dtype: DType) -> f64 {
        1.0 + self.unit() * amplitude(dtype)
    }
}

/// Sets `row` to how far its mean is from 0, in deviations: that is what magnifies the mean's rounding.
fn offset_in_deviations(row: &mut [f64], epsilon: f64) {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / row.len() as f64;
    let offset = mean.abs() / (variance + epsilon).sqrt();
    row.fill(if offset.is_finite() { offset.min(1e4) } else { 0.0 });
}

/// Which elements of `result` are infinite only for lack of range, and so are not in a wider dtype.
fn overflows(
    op: &Op,
    operands: &[&Tensor],
    result: &Tensor,
    sizes: &Bindings,
) -> Result<impl Fn(usize) -> bool + use<>, Fault> {
    let (result, mut wide) = (result.clone(), None);
    if result.iter().any(|x| x.to_f64().is_infinite()) {
        let widen = |x: &&Tensor| if x.dtype().is_float() { x.cast(DType::F64) } else { Ok((*x).clone()) };
        let operands = operands.iter().map(widen).collect::<Result<Vec<_>, _>>()?;
        wide = Some(evaluate(op, &operands.iter().collect::<Vec<_>>(), sizes)?);
    }
    Ok(move |i| {
        result.at(i).to_f64().is_infinite()
            && wide.as_ref().is_some_and(|wide| wide.at(i).to_f64().is_finite())
    })
}

fn map(tensor: &Tensor, change: &mut dyn FnMut(usize, f64) -> f64) -> Result<Tensor, Fault> {
    Ok(Tensor::from_fn(tensor.dtype(), tensor.shape(), |i| {
        Scalar::from_f64(tensor.dtype(), change(i, tensor.at(i).to_f64()))
    })?)
}
