//! The handle to a value under construction, and what can stand in for one.

use std::fmt;

use super::Builder;
use crate::{DType, Dim, Node, Scalar, Type, Value};

/// A tensor in a [`Builder`]. Axes count from the front, or from the back if negative.
#[derive(Clone, Copy)]
pub struct Expr<'g> {
    pub(super) builder: &'g Builder,
    /// `None` after a mistake.
    pub(super) value: Option<Value>,
}

impl<'g> Expr<'g> {
    pub(super) fn failed(builder: &'g Builder) -> Expr<'g> {
        Expr { builder, value: None }
    }

    pub(super) fn read<T>(self, read: impl FnOnce(&Node) -> T) -> Option<T> {
        self.value.map(|value| self.builder.inspect(|graph| read(&graph[value])))
    }

    /// The builder that this belongs to.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// The dtype and shape.
    pub fn ty(self) -> Type {
        self.read(|node| node.ty.clone()).unwrap_or(Type::scalar(DType::F32))
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.read(|node| node.ty.dtype).unwrap_or(DType::F32)
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<Dim> {
        self.ty().shape
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.read(|node| node.ty.rank()).unwrap_or(0)
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(self, axis: isize) -> Dim {
        self.axis(axis).and_then(|axis| self.read(|node| node.ty.shape[axis])).unwrap_or(Dim::ONE)
    }

    /// A handle that does not borrow the builder, unless this is a placeholder.
    pub fn value(self) -> Option<Value> {
        self.value
    }
}

impl fmt::Debug for Expr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Expr({})", self.ty())
    }
}

/// An expression, or a number or dim that takes the dtype of the expression beside it.
pub trait IntoExpr<'g> {
    /// The operand, as it is to be combined with `beside`.
    #[track_caller]
    fn into_expr(self, beside: Expr<'g>) -> Expr<'g>;
}

impl<'g> IntoExpr<'g> for Expr<'g> {
    fn into_expr(self, _: Expr<'g>) -> Expr<'g> {
        self
    }
}

impl<'g> IntoExpr<'g> for f64 {
    fn into_expr(self, beside: Expr<'g>) -> Expr<'g> {
        exactly(Scalar::from_f64(DType::F64, self), beside)
    }
}

impl<'g> IntoExpr<'g> for i64 {
    fn into_expr(self, beside: Expr<'g>) -> Expr<'g> {
        exactly(Scalar::from_int(DType::I64, self.into()), beside)
    }
}

impl<'g> IntoExpr<'g> for Dim {
    fn into_expr(self, beside: Expr<'g>) -> Expr<'g> {
        beside.builder.size_as(self, beside.dtype())
    }
}

/// Floats round, but `x * 0.5` on integers would silently multiply by 0.
#[track_caller]
fn exactly(number: Scalar, beside: Expr<'_>) -> Expr<'_> {
    let converted = number.cast(beside.dtype());
    if !beside.dtype().is_float() && converted.to_f64() != number.to_f64() {
        return beside
            .fail(format!("{number} is not a value of {}; cast the other operand first", beside.dtype()));
    }
    beside.builder.literal(converted)
}
