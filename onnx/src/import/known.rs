//! Evaluates small tensors at import time, on numbers and on symbolic sizes.
//!
//! This is what makes a model's shape arithmetic fold away: `Shape` gives sizes, they flow through
//! the IR that ordinary ops build, and `Reshape` asks what arrived.
//!
//! Invariant: a known element is the value that a run would compute, for sizes that its dtype holds.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tensmith_ir::{
    Answer, BinaryOp, Bindings, Builder, CompareOp, Constant, DType, Dim, Expr, Graph, Node, Op, Scalar,
    Tensor, Type, UnaryOp, Value, interpret,
};

/// The most elements that are tracked one by one: the pads of a tensor of the highest rank.
pub const SMALL: usize = 2 * tensmith_ir::MAX_RANK;

/// What is known of one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Known {
    Number(Scalar),
    /// A quotient with a positive divisor, which is 1 in an integer dtype.
    Ratio(Dim, Dim),
    /// The element at this position of this value, wherever it has been moved since.
    Late(Value, usize),
}

type Elements = Rc<[Known]>;

/// A tensor as `(codes - zero) · scale`.
#[derive(Clone, Copy)]
pub struct Quantized<'g> {
    pub codes: Expr<'g>,
    pub scale: Expr<'g>,
    pub zero: Option<Expr<'g>>,
}

/// What is known of the values of one IR graph.
pub struct Facts<'g> {
    pub g: &'g Builder,
    /// `None` for a value that is not small.
    elements: RefCell<FxHashMap<Value, Option<Elements>>>,
    /// The late elements that have been bound to symbols.
    pub bound: RefCell<FxHashMap<(Value, usize), Dim>>,
    /// For each size whose sign has been guessed, whether it is taken to be 0 or more.
    pub guessed: RefCell<FxHashMap<Dim, bool>>,
    /// The values that were dequantized, so that a product can use their codes.
    pub quantized: RefCell<FxHashMap<Option<Value>, Quantized<'g>>>,
}

impl<'g> Facts<'g> {
    pub fn new(g: &'g Builder) -> Facts<'g> {
        Facts {
            g,
            elements: RefCell::default(),
            bound: RefCell::default(),
            guessed: RefCell::default(),
            quantized: RefCell::default(),
        }
    }

    /// The elements of a small value, in row-major order.
    pub fn elements(&self, value: Expr<'g>) -> Option<Elements> {
        let (root, memo) = (value.value()?, &mut *self.elements.borrow_mut());
        self.g.inspect(|graph| {
            let mut pending = vec![root];
            while let Some(&value) = pending.last() {
                let (node, waiting) = (&graph[value], pending.len());
                let len = small_len(&node.ty).filter(|_| !memo.contains_key(&value));
                if len.is_some() {
                    pending.extend(node.operands.iter().filter(|operand| !memo.contains_key(operand)));
                }
                if pending.len() == waiting {
                    pending.pop();
                    let elements = len.map(|len| evaluate(graph, value, len, memo));
                    memo.entry(value).or_insert(elements);
                }
            }
        });
        memo[&root].clone()
    }

    /// The value as a literal or a size, if it is one, so that what computed it is not needed.
    pub fn folded(&self, value: Expr<'g>) -> Expr<'g> {
        let ty = value.ty();
        if small_len(&ty).is_none_or(|len| len > Constant::LITERAL_LIMIT) {
            return value;
        }
        match self.elements(value).as_deref() {
            Some(elements @ [first, rest @ ..]) if rest.iter().all(|other| other == first) => {
                rebuilt(self.g, &elements[..1], &Type::scalar(ty.dtype)).map(|one| one.broadcast(ty.shape))
            }
            Some(elements) => tensor_of(elements, &ty).map(|tensor| self.g.weight("", tensor)),
            None => None,
        }
        .unwrap_or(value)
    }
}

/// A value with these elements, unless one of them is late or a fraction.
pub fn rebuilt<'g>(g: &'g Builder, elements: &[Known], ty: &Type) -> Option<Expr<'g>> {
    if let Some(tensor) = tensor_of(elements, ty) {
        return Some(g.weight("constant", tensor));
    }
    let piece = |element: &Known| match *element {
        Known::Number(number) => Some(g.literal(number).reshape([1])),
        Known::Ratio(size, Dim::ONE) => Some(g.size(size).cast(ty.dtype).reshape([1])),
        _ => None,
    };
    Some(g.concat(0, &elements.iter().map(piece).collect::<Option<Vec<_>>>()?).reshape(&ty.shape))
}

fn small_len(ty: &Type) -> Option<usize> {
    let len =
        ty.shape.iter().try_fold(1usize, |len, size| len.checked_mul(size.as_const()?.try_into().ok()?));
    len.filter(|&len| len <= SMALL)
}

fn tensor_of(elements: &[Known], ty: &Type) -> Option<Tensor> {
    let numbers: Vec<Scalar> = elements.iter().map(|element| element.number()).collect::<Option<_>>()?;
    Tensor::from_fn(ty.dtype, &Bindings::new().eval_shape(&ty.shape).ok()?, |position| numbers[position]).ok()
}

fn evaluate(graph: &Graph, value: Value, len: usize, memo: &FxHashMap<Value, Option<Elements>>) -> Elements {
    let node = &graph[value];
    let operands: Option<Vec<&[Known]>> =
        node.operands.iter().map(|operand| memo[operand].as_deref()).collect();
    let types = graph.types(&node.operands);
    let known = operands.filter(|_| len > 0).and_then(|operands| {
        moved(node, &operands, &types, len).or_else(|| computed(node, &operands, &types, len))
    });
    let at = |position: usize| known.as_ref().and_then(|known| *known.get(position)?);
    (0..len).map(|position| at(position).unwrap_or(Known::Late(value, position))).collect()
}

/// Leaves, and ops that only move elements. Moves are followed along the one long axis that shapes have.
fn moved(node: &Node, operands: &[&[Known]], types: &[&Type], len: usize) -> Option<Vec<Option<Known>>> {
    let is_list_along = |ty: &Type, axis: usize| ty.shape[axis] == ty.element_count();
    let pick = |from: &[Known], position: i64| from.get(usize::try_from(position).ok()?).copied();
    Some(match (&node.op, operands) {
        (Op::Scalar(number), _) => vec![Some(Known::Number(*number))],
        (Op::Constant(constant), _) => {
            constant.tensor().iter().map(|number| Some(Known::Number(number))).collect()
        }
        (Op::Size(size), _) => vec![Known::ratio(*size, Dim::ONE, DType::I64)],
        (Op::Iota(_), _) => (0..len).map(|index| Known::ratio(index.into(), Dim::ONE, DType::I64)).collect(),
        (Op::View(view), [source]) => {
            view.positions(&Bindings::new()).ok()?.map(|at| pick(source, at)).collect()
        }
        (Op::Concat { axis }, pieces) if Dim::product(&node.ty.shape[..*axis]) == Dim::ONE => {
            pieces.concat().into_iter().map(Some).collect()
        }
        (Op::Gather { axis }, [data, indices]) if is_list_along(types[0], *axis) => {
            let position = |index: &Known| Some(from_front(index.size()?.as_const()?, data.len()));
            indices.iter().map(|index| pick(data, position(index)?)).collect()
        }
        (Op::Scatter { axis, combine: None }, [data, indices, updates]) if is_list_along(types[0], *axis) => {
            let mut result: Vec<_> = data.iter().copied().map(Some).collect();
            for (index, &update) in indices.iter().zip(*updates) {
                let position = from_front(index.size()?.as_const()?, data.len());
                *result.get_mut(usize::try_from(position).ok()?)? = Some(update);
            }
            result
        }
        _ => return None,
    })
}

fn from_front(index: i64, len: usize) -> i64 {
    if index < 0 { index + len as i64 } else { index }
}

fn computed(node: &Node, operands: &[&[Known]], types: &[&Type], len: usize) -> Option<Vec<Option<Known>>> {
    let dtype = node.ty.dtype;
    if let Some(tensor) = interpreted(&node.op, operands, types) {
        return Some(tensor.iter().map(|number| Some(Known::Number(number))).collect());
    }
    match (&node.op, operands) {
        (op, _) if op.is_pointwise() => {
            let column =
                |position: usize| operands.iter().map(|operand| operand[position]).collect::<Vec<_>>();
            Some((0..len).map(|position| pointwise(op, &column(position), types[0].dtype, dtype)).collect())
        }
        (Op::Reduce { op, .. }, [[first, rest @ ..]]) if len == 1 => {
            let combine = |total, &next| pointwise(&Op::Binary(op.binary()), &[total, next], dtype, dtype);
            Some(vec![rest.iter().try_fold(*first, combine)])
        }
        _ => None,
    }
}

/// The result of an op on operands that hold nothing but numbers.
fn interpreted(op: &Op, operands: &[&[Known]], types: &[&Type]) -> Option<Tensor> {
    let tensors: Vec<Tensor> =
        operands.iter().zip(types).map(|(x, ty)| tensor_of(x, ty)).collect::<Option<_>>()?;
    let is_alone = !tensors.is_empty() && op.binds().is_empty() && op.regions().is_empty();
    is_alone.then(|| interpret::evaluate(op, &tensors.iter().collect::<Vec<_>>(), &Bindings::new()).ok())?
}

fn pointwise(op: &Op, operands: &[Known], from: DType, dtype: DType) -> Option<Known> {
    let truth = |holds: bool| Known::Number(Scalar::from_int(DType::Bool, holds.into()));
    match (op, operands) {
        (Op::Select, &[Known::Number(condition), a, b]) => Some(if condition.bits() != 0 { a } else { b }),
        (Op::Select, &[_, a, b]) => (a == b).then_some(a),
        (Op::Binary(BinaryOp::And), _) if operands.contains(&truth(false)) => Some(truth(false)),
        (Op::Binary(BinaryOp::Or), _) if operands.contains(&truth(true)) => Some(truth(true)),
        (Op::Cast(DType::I64), &[late @ Known::Late(..)]) if from == DType::I32 => Some(late),
        _ if operands.iter().all(|operand| operand.number().is_some()) => {
            let types: Vec<Type> = operands.iter().map(|_| Type::scalar(from)).collect();
            let operands: Vec<&[Known]> = operands.iter().map(std::slice::from_ref).collect();
            Some(Known::Number(interpreted(op, &operands, &types.iter().collect::<Vec<_>>())?.at(0)))
        }
        (Op::Cast(DType::Bool), [x]) => compared(CompareOp::Ne, x.size()?, Dim::ZERO).map(truth),
        (Op::Compare(op), [a, b]) => compared(*op, a.size()?, b.size()?).map(truth),
        _ => {
            let (top, bottom) = arithmetic(op, operands, dtype)?;
            Known::ratio(top, bottom, dtype)
        }
    }
}

fn compared(op: CompareOp, a: Dim, b: Dim) -> Option<bool> {
    let answer = match op {
        CompareOp::Eq | CompareOp::Ne => a.equals(b),
        CompareOp::Lt => (a + 1).at_most(b),
        CompareOp::Le => a.at_most(b),
    };
    (answer != Answer::Unknown).then(|| answer.is_yes() != (op == CompareOp::Ne))
}

fn arithmetic(op: &Op, operands: &[Known], dtype: DType) -> Option<(Dim, Dim)> {
    let whole = |size: Dim| Some((size, Dim::ONE));
    let toward_zero = |a: Dim, b: Dim| a.maximum(0).floor_div(b) - (-a).maximum(0).floor_div(b);
    if let [x] = operands {
        let (top, bottom) = x.fraction()?;
        return match op {
            Op::Unary(UnaryOp::Neg) => Some((-top, bottom)),
            Op::Unary(UnaryOp::Abs) => Some((top.maximum(-top), bottom)),
            Op::Unary(UnaryOp::Relu) => Some((top.maximum(0), bottom)),
            Op::Unary(UnaryOp::Floor) => whole(top.floor_div(bottom)),
            Op::Unary(UnaryOp::Ceil) => whole(top.ceil_div(bottom)),
            Op::Unary(UnaryOp::Round) if bottom == Dim::ONE => whole(top),
            Op::Cast(_) if dtype.is_float() => Some((top, bottom)),
            Op::Unary(UnaryOp::Trunc) | Op::Cast(_) if bottom == Dim::ONE => whole(top),
            Op::Unary(UnaryOp::Trunc) | Op::Cast(_) => whole(toward_zero(top, bottom)),
            _ => None,
        };
    }
    let (Op::Binary(op), [left, right]) = (op, operands) else { return None };
    let ((a, b), (c, d)) = (left.fraction()?, right.fraction()?);
    // Any other quotient has been rounded, and only rounding it to an integer is sure to agree.
    let is_exact = |divisor: Dim| divisor.as_const().is_some_and(|divisor| divisor.count_ones() == 1);
    match op {
        _ if !is_exact(b) || !is_exact(d) => None,
        BinaryOp::Add => Some((a * d + c * b, b * d)),
        BinaryOp::Sub => Some((a * d - c * b, b * d)),
        BinaryOp::Mul => Some((a * c, b * d)),
        BinaryOp::Max => Some(((a * d).maximum(c * b), b * d)),
        BinaryOp::Min => Some(((a * d).minimum(c * b), b * d)),
        _ if c == Dim::ZERO || !c.at_least(0).is_yes() => None,
        BinaryOp::Div if dtype.is_float() => Some((a * d, c * b)),
        BinaryOp::Div => whole(a.exact_div(c).unwrap_or_else(|| toward_zero(a, c))),
        BinaryOp::Rem if dtype.is_integer() => whole(a - toward_zero(a, c) * c),
        _ => None,
    }
}

impl Known {
    /// Sizes are followed in the dtypes that exporters compute them in. Others would wrap or round.
    fn ratio(top: Dim, bottom: Dim, dtype: DType) -> Option<Known> {
        let holds_sizes = matches!(dtype, DType::I64 | DType::I32 | DType::F32 | DType::F64);
        let reduced = top.exact_div(bottom).filter(|_| bottom.as_const().is_some());
        let (top, bottom) = reduced.map_or((top, bottom), |quotient| (quotient, Dim::ONE));
        match top.as_const().filter(|_| bottom == Dim::ONE) {
            Some(value) => Some(Known::Number(Scalar::from_int(dtype, value.into()))),
            None => (holds_sizes && top.is_valid() && bottom.is_valid()).then_some(Known::Ratio(top, bottom)),
        }
    }

    pub fn number(self) -> Option<Scalar> {
        if let Known::Number(number) = self { Some(number) } else { None }
    }

    /// The value, if it is a whole number.
    pub fn size(self) -> Option<Dim> {
        self.fraction().filter(|&(_, bottom)| bottom == Dim::ONE).map(|(top, _)| top)
    }

    fn fraction(self) -> Option<(Dim, Dim)> {
        match self {
            Known::Ratio(top, bottom) => Some((top, bottom)),
            Known::Late(..) => None,
            Known::Number(number) => match number.as_int() {
                Some(integer) => Some((i64::try_from(integer).ok()?.into(), Dim::ONE)),
                None => short_fraction(number.to_f64()),
            },
        }
    }
}

/// A float with so few digits that multiplying a size by it does not round.
pub fn short_fraction(value: f64) -> Option<(Dim, Dim)> {
    let bottom = (0..=8).map(|shift| 1i64 << shift).find(|&bottom| (value * bottom as f64).fract() == 0.0)?;
    (value.abs() < 16_777_216.0).then(|| (((value * bottom as f64) as i64).into(), bottom.into()))
}
