//! Tests an identity of sums and products with no tolerance, by running both sides in a finite field.
//!
//! Every float is a fraction over a power of two, and so has an exact image in the integers modulo a prime. Each
//! element of an input is given a random one. Two different polynomials of degree `d` then agree with a chance of
//! `d` in 2⁶¹ (Schwartz and Zippel), however long the sums and however small the term that differs.
//!
//! Any other pointwise function stands for an arbitrary one. The two sides can then be shown equal, but not to differ.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use tensmith_ir::interpret::evaluate;
use tensmith_ir::{BinaryOp, Bindings, DType, Graph, Node, Op, ReduceOp, Scalar, Tensor, UnaryOp, Value};

use super::random::scrambled;
use super::residue::{self, Residue, Residues};

/// What the field says of two programs.
pub(super) enum Identity {
    Holds,
    /// They are different functions, with the element that shows it.
    Broken(String),
    /// They differ as they are written, but a rounded constant or a property of some function may make up for that.
    Undecided,
    /// They are not made of sums and products, for this reason.
    Beyond(String),
}

/// One run of a program in the field.
struct Evaluation<'a> {
    graph: &'a Graph,
    sizes: &'a Bindings,
    /// The value of each node that depends on no float data: masks, indices and literals.
    concrete: Vec<Option<Tensor>>,
    /// The value of each float node.
    images: Vec<Option<Residues>>,
    /// Whether a difference could come of a rounded constant, or of a function that the field does not know.
    is_vague: bool,
}

/// `inputs` gives the integers and the `bool`s. The floats among them are not read.
pub(super) fn compare(before: &Graph, after: &Graph, inputs: &[Tensor], sizes: &Bindings) -> Identity {
    let run = |graph| Evaluation::new(graph, before, inputs, sizes);
    let (given, rewritten) = match run(before).and_then(|given| Ok((given, run(after)?))) {
        Ok(both) => both,
        Err(reason) => return reason,
    };
    let mut identity = Identity::Beyond("it has no floats".into());
    for (expected, actual) in before.outputs.iter().zip(&after.outputs) {
        let (Some(a), Some(b)) = (&given.images[expected.value.0], &rewritten.images[actual.value.0]) else {
            continue;
        };
        let wrong = a.elements.iter().zip(&b.elements).filter(|(a, b)| a != b).count();
        if wrong > 0 && (given.is_vague || rewritten.is_vague) {
            return Identity::Undecided;
        } else if wrong > 0 {
            let (name, count) = (&expected.name, a.elements.len());
            return Identity::Broken(format!(
                "in `{name}`, {wrong} of {count} elements are other sums of products, as exact arithmetic in a finite field shows"
            ));
        }
        identity = Identity::Holds;
    }
    identity
}

impl<'a> Evaluation<'a> {
    /// `original` is the program whose weights are not the rule's doing.
    fn new(
        graph: &'a Graph,
        original: &Graph,
        inputs: &[Tensor],
        sizes: &'a Bindings,
    ) -> Result<Evaluation<'a>, Identity> {
        let mut run = Evaluation { graph, sizes, concrete: Vec::new(), images: Vec::new(), is_vague: false };
        for (value, node) in graph.nodes() {
            let concrete = run.concrete(value, node, inputs);
            if !node.ty.dtype.is_float() && concrete.is_none() {
                return Err(Identity::Beyond(format!("`{}` of floats is no sum or product", node.op.name())));
            }
            if let Op::Constant(constant) = &node.op
                && !original.nodes().any(|(_, other)| other.op == node.op)
            {
                run.is_vague |= !constant.tensor().iter().all(is_round);
            }
            let image = node.ty.dtype.is_float().then(|| run.image(node, concrete.as_ref())).transpose()?;
            run.concrete.push(concrete);
            run.images.push(image);
        }
        Ok(run)
    }

    fn concrete(&self, value: Value, node: &Node, inputs: &[Tensor]) -> Option<Tensor> {
        match node.op {
            Op::Input(_) | Op::Constant(_) if node.ty.dtype.is_float() => None,
            Op::Input(_) => inputs.get(self.graph.inputs.iter().position(|&input| input == value)?).cloned(),
            _ => {
                let operands = node.operands.iter().map(|operand| self.concrete[operand.0].as_ref());
                evaluate(&node.op, &operands.collect::<Option<Vec<_>>>()?, self.sizes).ok()
            }
        }
    }

    fn image(&mut self, node: &Node, concrete: Option<&Tensor>) -> Result<Residues, Identity> {
        let shape = self.sizes.eval_shape(&node.ty.shape).map_err(|_| Identity::Undecided)?;
        let images: Vec<&Residues> = node.operands.iter().filter_map(|x| self.images[x.0].as_ref()).collect();
        let mut is_vague = false;
        let mut number = |dtype: DType, number: f64| {
            is_vague |=
                !is_round(Scalar::from_f64(dtype, number)) || !is_round(Scalar::from_f64(DType::F64, number));
            Residue::of(number)
        };
        let image = match (&node.op, &images[..]) {
            (Op::Input(input), _) => input.layout().positions(self.sizes).ok().map(|positions| {
                let elements = positions.map(|position| arbitrary((&input.name, position))).collect();
                Residues { shape, elements }
            }),
            (Op::Scalar(x), _) => {
                number(x.dtype(), x.to_f64()).map(|x| Residues { shape, elements: vec![x] })
            }
            (Op::Constant(constant), _) => constant.tensor().loaded().ok().and_then(|x| Residues::of(&x)),
            (Op::Cast(_), []) => {
                let integers = self.concrete[node.operands[0].0].as_ref().and_then(Residues::of);
                is_vague |= integers != concrete.and_then(Residues::of);
                integers
            }
            (Op::Cast(_), [x]) => Some((*x).clone()),
            (Op::View(_) | Op::Select | Op::Concat { .. } | Op::Pad { .. }, _) => self.moved(node),
            (Op::Update { .. } | Op::Gather { .. } | Op::Scatter { combine: None, .. }, _) => {
                self.moved(node)
            }
            (Op::Unary(UnaryOp::Neg), [x]) => Some(x.map(|x| -x)),
            (Op::Binary(BinaryOp::Add), [a, b]) => Some(a.zip(b, |a, b| a + b)),
            (Op::Binary(BinaryOp::Sub), [a, b]) => Some(a.zip(b, |a, b| a + -b)),
            (Op::Binary(BinaryOp::Mul), [a, b]) => Some(a.zip(b, |a, b| a * b)),
            (Op::Binary(BinaryOp::Div), [a, b]) => b.inverses().map(|b| a.zip(&b, |a, b| a * b)),
            (Op::Binary(BinaryOp::Pow), [a, _]) if let Some(exponent) = self.exponent(node.operands[1]) => {
                let base = if exponent < 0 { a.inverses() } else { Some((*a).clone()) };
                base.map(|base| base.map(|x| x.power(exponent.unsigned_abs())))
            }
            (Op::Unary(op), [x]) => {
                is_vague = true;
                Some(x.map(|x| arbitrary((op, x))))
            }
            (Op::Binary(op), [a, b]) => {
                is_vague = true;
                Some(a.zip(b, |a, b| {
                    arbitrary(if op.is_commutative() && b < a { (op, b, a) } else { (op, a, b) })
                }))
            }
            (Op::Reduce { op: ReduceOp::Sum, .. }, [x]) => {
                Some(x.reduced(shape, Residue::ZERO, |a, b| a + b))
            }
            (Op::Reduce { op: ReduceOp::Prod, .. }, [x]) => {
                Some(x.reduced(shape, Residue::ONE, |a, b| a * b))
            }
            (Op::Mean { axes }, [x]) => {
                let terms: usize = axes.iter().map(|&axis| x.shape[axis]).product();
                let share = Residue::from(terms as u64).inverse();
                share.map(|share| x.reduced(shape, Residue::ZERO, |a, b| a + b).map(|sum| sum * share))
            }
            (Op::Scan { op: ReduceOp::Sum, axis }, [x]) => Some(x.running_sums(*axis)),
            (Op::MatMul { .. }, [a, b]) => Some(residue::matmul(a, b, shape)),
            (Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta }, [bias, a, b]) => {
                let factors = number(DType::F64, alpha.get()).zip(number(DType::F64, beta.get()));
                let product = residue::matmul(a, b, shape);
                factors.map(|(alpha, beta)| product.zip(bias, |product, bias| alpha * product + beta * bias))
            }
            (Op::Conv(spec), [x, filters]) => residue::conv(x, filters, spec, shape, self.sizes),
            (op, _) => return Err(Identity::Beyond(format!("`{}` is no sum or product", op.name()))),
        };
        self.is_vague |= is_vague;
        image.ok_or(Identity::Undecided)
    }

    /// An op that only moves elements moves their images alike.
    fn moved(&self, node: &Node) -> Option<Residues> {
        let operand = |value: &Value| match &self.images[value.0] {
            Some(image) => image.to_tensor(),
            None => self.concrete[value.0].clone(),
        };
        let operands: Vec<Tensor> = node.operands.iter().map(operand).collect::<Option<_>>()?;
        Residues::of(&evaluate(&node.op, &operands.iter().collect::<Vec<_>>(), self.sizes).ok()?)
    }

    /// The whole number that every element of `value` is.
    fn exponent(&self, value: Value) -> Option<i64> {
        let mut elements = self.concrete[value.0].as_ref()?.iter().map(Scalar::to_f64);
        let first = elements.next().filter(|first| first.fract() == 0.0 && first.abs() <= u32::MAX.into())?;
        elements.all(|other| other == first).then_some(first as i64)
    }
}

/// An element that depends on `key` in no way that a sum or a product could undo.
fn arbitrary(key: impl Hash) -> Residue {
    Residue::from(scrambled(FxBuildHasher.hash_one(key), 0))
}

/// Whether a constant is so short that it cannot be what some other number was rounded to.
fn is_round(constant: Scalar) -> bool {
    let (step, greatest) = if constant.dtype().is_half() { (0.5, 2.0) } else { (1.0 / 64.0, 4096.0) };
    let number = constant.to_f64();
    !constant.dtype().is_float() || ((number / step).fract() == 0.0 && number.abs() <= greatest)
}
