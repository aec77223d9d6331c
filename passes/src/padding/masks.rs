//! Reads masks: what is added to the scores of a softmax, and the factors and conditions that go with tokens.
//!
//! Every expression here is seen in a [`Frame`], as `[sequences, tokens, features..]`, and has size 1 on each
//! axis along which it repeats.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use tensmith_ir::{
    BinaryOp, Builder, Dim, Expr, Graph, Op, ReduceOp, ReducedDim, UnaryOp, Value, View, contiguous_strides,
};

use super::flow;
use super::rows::{Frame, Rows};

/// The most ops between a product and its softmax, and the depth to which a mask is searched for repeats.
const MOST_STEPS: usize = 48;

/// A graph, and a builder that holds a copy of it in which expressions for its masks are made.
pub(super) struct Masks<'g> {
    pub graph: &'g Graph,
    pub g: &'g Builder,
    is_activation: Vec<bool>,
    /// For each value of the builder, as far as anyone has asked, whether it depends on an input.
    is_given: RefCell<Vec<bool>>,
    narrowed: RefCell<FxHashMap<Value, Expr<'g>>>,
}

/// What to make of a term that is the same for every token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Biases {
    /// It may be a mask on the queries, and swallow that on the keys.
    Counted,
    /// It is the shift of a feature, and no larger than that.
    Moderate,
}

struct Search {
    steps: usize,
    biases: Biases,
}

/// The part of some scores that is known before any product is.
enum Offset<'g> {
    Zero,
    Of(Expr<'g>),
}

impl<'g> Masks<'g> {
    pub fn new(graph: &'g Graph, g: &'g Builder) -> Masks<'g> {
        let is_activation = flow::activations(graph);
        Masks { graph, g, is_activation, is_given: RefCell::default(), narrowed: RefCell::default() }
    }

    pub fn is_activation(&self, value: Value) -> bool {
        self.is_activation.get(value.0).is_some_and(|&is| is)
    }

    /// What is added to the products in `scores`, whose rows are keys, if that could hide padding.
    pub fn offset_of(&self, scores: Expr<'g>, keys: Rows, biases: Biases) -> Option<Expr<'g>> {
        let framed = scores.view(Frame::new(&scores.shape(), keys)?.view);
        let Offset::Of(offset) = self.offset(framed, &mut Search { steps: 0, biases })? else { return None };
        self.tells_of_padding(offset, keys).then(|| offset.cast(offset.dtype().widened()))
    }

    /// For each row, whether any element of `mask` there is other than `value`, if that could tell of padding.
    pub fn rows_other_than(&self, mask: Value, rows: Rows, value: f64) -> Option<Expr<'g>> {
        if self.is_activation(mask) {
            return None;
        }
        let frame = Frame::new(&self.graph[mask].ty.shape, rows)?;
        let mask = self.narrow(self.g.expr(mask).view(frame.view));
        self.tells_of_padding(mask, rows).then(|| over_features(ReduceOp::Max, mask.ne(value)))
    }

    /// Whether `x` comes from the inputs, and may differ for every token of every sequence.
    fn tells_of_padding(&self, x: Expr<'g>, rows: Rows) -> bool {
        let is_given = &mut *self.is_given.borrow_mut();
        self.g.inspect(|graph| {
            for node in (is_given.len()..graph.len()).map(|position| &graph[Value(position)]) {
                let follows = node.operands.iter().any(|operand| is_given[operand.0]);
                is_given.push(follows || matches!(node.op, Op::Input(_)));
            }
        });
        x.value().is_some_and(|value| is_given[value.0])
            && x.shape().starts_with(&[rows.sequence.size, rows.token.size])
    }

    /// `None` if `x` may be anything but a number of moderate size plus an offset.
    fn offset(&self, x: Expr<'g>, search: &mut Search) -> Option<Offset<'g>> {
        search.steps += 1;
        if search.steps > MOST_STEPS || !x.dtype().is_float() {
            return None;
        }
        let (base, view) = under_views(x);
        if !self.is_activation(base.value()?) {
            let term = self.narrow(x);
            let is_bias = term.shape().starts_with(&[Dim::ONE; 2]) && splat(x).is_none();
            return Some(if is_bias && search.biases == Biases::Moderate {
                Offset::Zero
            } else {
                Offset::Of(term)
            });
        }
        let (op, operands) = base.definition()?;
        let operand = |position: usize| operands[position].view(view.clone());
        let or_zero = |offset: Offset<'g>| match offset {
            Offset::Zero => x.scalar_like(0.0),
            Offset::Of(offset) => offset,
        };
        let offset = match op {
            Op::AddMm { beta, .. } | Op::BAddBmm { beta, .. } if beta.get() != 0.0 => {
                self.offset(operand(0), search)?.map(|bias| bias * beta.get())
            }
            Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. } => Offset::Zero,
            Op::LayerNorm { .. } | Op::RmsNorm { .. } => Offset::Zero,
            Op::Unary(UnaryOp::Tanh | UnaryOp::Sigmoid) => Offset::Zero,
            Op::Cast(dtype) => self.offset(operand(0), search)?.map(|offset| offset.cast(dtype)),
            Op::Gather { .. } => {
                let data = under_views(operands[0]).0.definition()?.0;
                flow::is_product(&data).then_some(Offset::Zero)?
            }
            Op::Select if !self.is_activation(operands[0].value()?) => {
                let if_true = or_zero(self.offset(operand(1), search)?);
                let if_false = or_zero(self.offset(operand(2), search)?);
                Offset::Of(self.narrow(operand(0)).select(if_true, if_false))
            }
            Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Max) => {
                match (self.offset(operand(0), search)?, self.offset(operand(1), search)?) {
                    (Offset::Zero, Offset::Zero) => Offset::Zero,
                    (Offset::Zero, only) | (only, Offset::Zero) if op == Op::Binary(BinaryOp::Add) => only,
                    (left, right) => Offset::Of(self.g.pointwise(op, &[or_zero(left), or_zero(right)])),
                }
            }
            Op::Binary(kind @ (BinaryOp::Mul | BinaryOp::Div)) => {
                let is_reversed = kind == BinaryOp::Mul && !self.is_activation(operands[0].value()?);
                let (scaled, factor) = if is_reversed { (1, 0) } else { (0, 1) };
                if self.is_activation(operands[factor].value()?) {
                    return None;
                }
                let factor = self.narrow(operand(factor));
                self.offset(operand(scaled), search)?.map(|offset| self.g.pointwise(op, &[offset, factor]))
            }
            _ => return None,
        };
        Some(offset)
    }

    /// `x`, which is no activation, with size 1 on each axis along which it repeats.
    pub fn narrow(&self, x: Expr<'g>) -> Expr<'g> {
        self.narrow_within(x, MOST_STEPS)
    }

    fn narrow_within(&self, x: Expr<'g>, depth: usize) -> Expr<'g> {
        let Some(value) = x.value() else { return x };
        if let Some(&narrowed) = self.narrowed.borrow().get(&value) {
            return narrowed;
        }
        let (base, view) = under_views(x);
        let mut narrowed = without_repeats(x);
        if let Some((op, operands)) = base.definition().filter(|(op, _)| op.is_pointwise() && depth > 0) {
            let narrow = |operand: Expr<'g>| self.narrow_within(operand.view(view.clone()), depth - 1);
            let anew = self.g.pointwise(op, &operands.into_iter().map(narrow).collect::<Vec<_>>());
            // The node that is there already is best, unless it repeats.
            if anew.shape() != narrowed.shape() {
                narrowed = anew;
            }
        }
        self.narrowed.borrow_mut().insert(value, narrowed);
        narrowed
    }
}

impl<'g> Offset<'g> {
    fn map(self, change: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Offset<'g> {
        match self {
            Offset::Zero => Offset::Zero,
            Offset::Of(offset) => Offset::Of(change(offset)),
        }
    }
}

/// Reduces every axis but the first two.
pub(super) fn over_features(op: ReduceOp, x: Expr<'_>) -> Expr<'_> {
    let shape = x.shape();
    if shape[2.min(shape.len())..].iter().all(|&size| size == Dim::ONE) {
        return x.reshape(shape.iter().take(2));
    }
    x.reduce(op, &(2..shape.len() as isize).collect::<Vec<_>>(), ReducedDim::Drop)
}

/// `x` with size 1 on each axis along which its view repeats.
pub(super) fn without_repeats(x: Expr<'_>) -> Expr<'_> {
    let (shape, view) = (x.shape(), under_views(x).1);
    let without = |may_go: &dyn Fn(Dim) -> bool| {
        let sizes = shape.iter().zip(&view.top().strides);
        let narrow =
            sizes.map(|(&size, &stride)| if stride == Dim::ZERO && may_go(size) { Dim::ONE } else { size });
        x.view(View::strided(narrow.collect(), contiguous_strides(&shape), Dim::ZERO))
    };
    // An axis that may be empty can be all that keeps a view from reading an empty tensor.
    let is_safe = |value| x.builder().inspect(|graph| graph.bounds_checks(value).is_empty());
    let narrowest = without(&|_| true);
    if narrowest.value().is_some_and(is_safe) {
        narrowest
    } else {
        without(&|size| size.at_least(1).is_yes())
    }
}

/// The value under `x` that is no view, and the view of it that `x` is.
pub(super) fn under_views(mut x: Expr<'_>) -> (Expr<'_>, View) {
    let mut view = View::contiguous(&x.shape());
    while let Some((Op::View(inner), operands)) = x.definition() {
        (x, view) = (operands[0], inner.then(&view));
    }
    (x, view)
}

/// The number that every element of `x` is.
pub(super) fn splat(x: Expr<'_>) -> Option<f64> {
    match under_views(x).0.definition()? {
        (Op::Scalar(number), _) => Some(number.to_f64()),
        _ => None,
    }
}
