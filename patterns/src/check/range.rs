//! Tells whether a rewrite may be forgiven for overflowing or underflowing.
//!
//! Sums and products that are grouped otherwise pass through other values. A rule is forgiven where the original could
//! come near the limit of a dtype itself: with no cancellation, and with no operand that pulls the others back.

use tensmith_ir::interpret::{self, evaluate};
use tensmith_ir::{BinaryOp, Bindings, DType, Graph, Node, Op, ReduceOp, Scalar, Tensor, UnaryOp, Value};

use super::leeway::{is_arithmetic, is_finite, is_sum};

/// Within this factor of a dtype's limit, four binades, a value is near it.
const NEAR: f64 = 16.0;

/// A program, and every tensor of one run of it.
pub(super) struct Run<'a> {
    pub graph: &'a Graph,
    pub values: Vec<Option<Tensor>>,
    pub outputs: Vec<Tensor>,
    pub sizes: Bindings,
}

/// The least and the greatest magnitude that a value may have, zeros, NaN and infinity aside.
#[derive(Clone, Copy, Debug)]
pub(super) struct Magnitudes {
    pub least: f64,
    pub greatest: f64,
}

/// Which limits of a dtype a program could come near.
#[derive(Default)]
pub(super) struct Limits {
    pub upper: bool,
    pub lower: bool,
}

impl Magnitudes {
    const ONE: Magnitudes = Magnitudes { least: 1.0, greatest: 1.0 };

    pub fn of(tensor: &Tensor) -> Option<Magnitudes> {
        Magnitudes::among(tensor.iter().map(Scalar::to_f64))
    }

    pub fn among(numbers: impl Iterator<Item = f64>) -> Option<Magnitudes> {
        let sizes = numbers.map(f64::abs).filter(|&size| size != 0.0 && size.is_finite());
        sizes.map(|size| Magnitudes { least: size, greatest: size }).reduce(Magnitudes::or)
    }

    pub fn or(self, other: Magnitudes) -> Magnitudes {
        Magnitudes { least: self.least.min(other.least), greatest: self.greatest.max(other.greatest) }
    }

    fn times(self, other: Magnitudes) -> Magnitudes {
        Magnitudes { least: self.least * other.least, greatest: self.greatest * other.greatest }
    }

    fn plus(self, other: Magnitudes) -> Magnitudes {
        Magnitudes { least: self.least.min(other.least), greatest: self.greatest + other.greatest }
    }

    fn summed(self, terms: f64) -> Magnitudes {
        Magnitudes { greatest: self.greatest * terms, ..self }
    }

    /// Times a factor that may be applied before or after the value is stored.
    fn scaled(self, factor: f64) -> Magnitudes {
        let size = if factor != 0.0 && factor.is_finite() { factor.abs() } else { 1.0 };
        self.or(self.times(Magnitudes { least: size, greatest: size }))
    }
}

impl<'a> Run<'a> {
    pub fn new(graph: &'a Graph, inputs: &[Tensor]) -> Result<Run<'a>, interpret::InterpretError> {
        let mut values = vec![None; graph.len()];
        let mut keep = |value: Value, tensor: &Tensor| values[value.0] = Some(tensor.clone());
        let interpret::Outcome { outputs, sizes, .. } = interpret::run_observed(graph, inputs, &mut keep)?;
        Ok(Run { graph, values, outputs, sizes })
    }

    pub fn is_finite(&self) -> bool {
        self.values.iter().flatten().all(is_finite)
    }

    /// Whether some op gives an infinity only for lack of range.
    pub fn overflows(&self) -> bool {
        self.graph.nodes().any(|(value, node)| {
            let is_suspect = self.values[value.0].as_ref().is_some_and(|result| !is_finite(result));
            is_suspect && self.on_ordinary_operands(node).is_some_and(|result| !is_finite(&result))
        })
    }

    /// Whether some op gives a subnormal number, or a zero only for lack of range.
    pub fn underflows(&self) -> bool {
        self.graph.nodes().filter(|(_, node)| can_leave_range(node)).any(|(value, node)| {
            let Some(result) = &self.values[value.0] else { return false };
            let is_lost = |result: &Tensor| result.iter().any(|x| x.to_f64().abs() < least_normal(x.dtype()));
            is_lost(result) && self.on_ordinary_operands(node).is_some_and(|result| is_lost(&result))
        })
    }

    /// The result of an op that can leave the range, with 1 for each zero, NaN and infinity in its operands.
    fn on_ordinary_operands(&self, node: &Node) -> Option<Tensor> {
        if !can_leave_range(node) {
            return None;
        }
        let ordinary = |operand: &Value| {
            let tensor = self.values[operand.0].as_ref()?;
            let element = |position| match tensor.at(position) {
                x if x.to_f64() != 0.0 && x.to_f64().is_finite() => x,
                _ => Scalar::from_int(tensor.dtype(), 1),
            };
            Tensor::from_fn(tensor.dtype(), tensor.shape(), element).ok()
        };
        let mut operands: Vec<Tensor> = node.operands.iter().map(ordinary).collect::<Option<_>>()?;
        if node.op == Op::Binary(BinaryOp::Pow) {
            // A negative base gives NaN whatever its size.
            operands[0] = evaluate(&Op::Unary(UnaryOp::Abs), &[&operands[0]], &Bindings::new()).ok()?;
        }
        let has_numbers = match node.op {
            Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => (alpha.get() * beta.get()).is_finite(),
            Op::Attention(spec) => spec.scale.get().is_finite() && !operands[1].is_empty(),
            Op::Mean { .. } => !operands[0].is_empty(),
            _ => true,
        };
        let operands: Vec<&Tensor> = operands.iter().collect();
        has_numbers.then(|| evaluate(&node.op, &operands, &self.sizes).ok())?
    }

    /// The limits that the program could come near. `is_operand` picks the values that the rewrite may regroup.
    pub fn nears(&self, is_operand: &dyn Fn(Value) -> bool) -> Limits {
        let mut limits = Limits::default();
        let mut bounds: Vec<Magnitudes> = Vec::with_capacity(self.graph.len());
        for (value, node) in self.graph.nodes() {
            let dtype = node.ty.dtype;
            let seen = self.values[value.0].as_ref().and_then(Magnitudes::of).unwrap_or(Magnitudes::ONE);
            let bound = match self.bound(value, node, &bounds) {
                _ if matches!(node.op, Op::Scalar(_)) && !is_operand(value) => seen,
                Some(bound) if !is_operand(value) => bound.or(seen),
                _ => seen.or(Magnitudes::ONE),
            };
            if dtype.is_float() {
                let margin = if can_leave_range(node) { NEAR } else { 1.0 };
                limits.upper |= bound.greatest * NEAR > -Scalar::least_finite(dtype).to_f64();
                limits.lower |= bound.least < least_normal(dtype) * margin;
            }
            bounds.push(bound);
        }
        limits
    }

    /// The magnitudes of a sum, a product or a copy, from those of its operands.
    fn bound(&self, value: Value, node: &Node, bounds: &[Magnitudes]) -> Option<Magnitudes> {
        let of = |position: usize| bounds[node.operands[position].0];
        let tensor = |position: usize| self.values[node.operands[position].0].as_ref();
        let depth = |position: usize| Some(*tensor(position)?.shape().last()? as f64);
        let terms = || Some(tensor(0)?.len() as f64 / self.values[value.0].as_ref()?.len().max(1) as f64);
        Some(match node.op {
            Op::View(_) | Op::Cast(_) | Op::Gather { .. } | Op::Unary(UnaryOp::Neg) => of(0),
            Op::Concat { .. } | Op::Pad { .. } => (0..node.operands.len()).map(of).reduce(Magnitudes::or)?,
            Op::Binary(BinaryOp::Add | BinaryOp::Sub) => of(0).plus(of(1)),
            Op::Binary(BinaryOp::Mul) => of(0).times(of(1)),
            Op::Binary(BinaryOp::Div) => {
                let divisor = Magnitudes::of(tensor(1)?)?;
                of(0).times(Magnitudes { least: divisor.greatest.recip(), greatest: divisor.least.recip() })
            }
            Op::Reduce { op: ReduceOp::Sum, .. } => of(0).summed(terms()?),
            Op::Scan { op: ReduceOp::Sum, axis } => of(0).summed(tensor(0)?.shape()[axis] as f64),
            Op::Mean { .. } => of(0),
            Op::MatMul { .. } => of(0).times(of(1)).summed(depth(0)?),
            Op::ConvTransposed(_) => {
                let filters = tensor(1)?;
                of(0).times(of(1)).summed(filters.len() as f64 / filters.shape()[1].max(1) as f64)
            }
            Op::Conv(_) => {
                let filters = tensor(1)?;
                of(0).times(of(1)).summed(filters.len() as f64 / filters.shape()[0].max(1) as f64)
            }
            Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => {
                let product = of(1).times(of(2)).summed(depth(1)?);
                of(0).scaled(beta.get()).plus(product.scaled(alpha.get()))
            }
            _ => return None,
        })
    }
}

fn can_leave_range(node: &Node) -> bool {
    use UnaryOp::{Cosh, Exp, Expm1, Sinh};
    let grows = matches!(
        node.op,
        Op::Unary(Exp | Expm1 | Sinh | Cosh)
            | Op::Binary(BinaryOp::Pow)
            | Op::Cast(_)
            | Op::Reduce { op: ReduceOp::Prod, .. }
            | Op::Scan { op: ReduceOp::Prod, .. }
    );
    node.ty.dtype.is_float() && (grows || is_sum(&node.op) || is_arithmetic(&node.op))
}

fn least_normal(dtype: DType) -> f64 {
    dtype.significand_bits().map_or(0.0, |bits| Scalar::from_bits(dtype, 1 << (bits - 1)).to_f64())
}
