//! Pointwise ops, with NumPy's broadcasting. Dtypes never promote: mixing them is a mistake.

use std::ops;

use super::{Expr, IntoExpr};
use crate::{BinaryOp, CompareOp, DType, Op, UnaryOp};

macro_rules! unary_methods {
    ($($method:ident $op:ident $doc:literal,)*) => { $(
        #[doc = $doc]
        #[track_caller]
        pub fn $method(self) -> Expr<'g> {
            self.apply(Op::Unary(UnaryOp::$op))
        }
    )* };
}

macro_rules! binary_methods {
    ($($method:ident $op:expr, $doc:literal,)*) => { $(
        #[doc = $doc]
        #[track_caller]
        pub fn $method(self, other: impl IntoExpr<'g>) -> Expr<'g> {
            self.builder.pointwise($op, &[self, other.into_expr(self)])
        }
    )* };
}

impl<'g> Expr<'g> {
    unary_methods! {
        abs Abs "The absolute value.",
        floor Floor "Rounds down.",
        ceil Ceil "Rounds up.",
        trunc Trunc "Rounds toward zero.",
        round Round "Rounds to nearest, ties to even.",
        sqrt Sqrt "The square root.",
        rsqrt Rsqrt "`1 / sqrt(x)`.",
        exp Exp "`eˣ`.",
        expm1 Expm1 "`eˣ - 1`, accurate near 0.",
        log Log "The natural logarithm.",
        log1p Log1p "`log(1 + x)`, accurate near 0.",
        sin Sin "The sine.",
        cos Cos "The cosine.",
        tan Tan "The tangent.",
        asin Asin "The inverse sine.",
        acos Acos "The inverse cosine.",
        atan Atan "The inverse tangent.",
        sinh Sinh "The hyperbolic sine.",
        cosh Cosh "The hyperbolic cosine.",
        tanh Tanh "The hyperbolic tangent.",
        asinh Asinh "The inverse hyperbolic sine.",
        acosh Acosh "The inverse hyperbolic cosine.",
        atanh Atanh "The inverse hyperbolic tangent.",
        erf Erf "The error function.",
        relu Relu "Replaces negative values by 0.",
        sigmoid Sigmoid "`1 / (1 + e⁻ˣ)`.",
        silu Silu "`x · sigmoid(x)`.",
        gelu Gelu "GELU, by the error function.",
        gelu_tanh GeluTanh "GELU, by its tanh approximation.",
    }

    binary_methods! {
        atan2 Op::Binary(BinaryOp::Atan2), "The angle of the point `(other, self)`.",
        maximum Op::Binary(BinaryOp::Max), "The greater of each pair, or NaN if either is.",
        minimum Op::Binary(BinaryOp::Min), "The lesser of each pair, or NaN if either is.",
        eq Op::Compare(CompareOp::Eq), "`self == other`, as `bool`.",
        ne Op::Compare(CompareOp::Ne), "`self != other`, as `bool`.",
        lt Op::Compare(CompareOp::Lt), "`self < other`, as `bool`.",
        le Op::Compare(CompareOp::Le), "`self <= other`, as `bool`.",
    }

    /// Raises to a power. A power of integers is exact, and wraps as their product does; with a negative
    /// exponent it is 0, unless the base is 1 or -1.
    #[track_caller]
    pub fn pow(self, other: impl IntoExpr<'g>) -> Expr<'g> {
        let exponent = other.into_expr(self);
        if self.dtype().is_integer() && self.dtype() == exponent.dtype() {
            return self.integer_power(exponent);
        }
        self.builder.pointwise(Op::Binary(BinaryOp::Pow), &[self, exponent])
    }

    /// `self > other`, as `bool`.
    #[track_caller]
    pub fn gt(self, other: impl IntoExpr<'g>) -> Expr<'g> {
        other.into_expr(self).lt(self)
    }

    /// `self >= other`, as `bool`.
    #[track_caller]
    pub fn ge(self, other: impl IntoExpr<'g>) -> Expr<'g> {
        other.into_expr(self).le(self)
    }

    /// Which elements are NaN.
    #[track_caller]
    pub fn is_nan(self) -> Expr<'g> {
        self.ne(self)
    }

    /// `if_true` where this `bool` tensor holds, and `if_false` elsewhere.
    #[track_caller]
    pub fn select(self, if_true: Expr<'g>, if_false: impl IntoExpr<'g>) -> Expr<'g> {
        self.builder.pointwise(Op::Select, &[self, if_true, if_false.into_expr(if_true)])
    }

    /// A number of rank 0 with this tensor's dtype.
    #[track_caller]
    pub fn scalar_like(self, value: f64) -> Expr<'g> {
        value.into_expr(self)
    }

    /// Converts to `dtype`. Floats round to nearest; to integers they truncate and saturate, with NaN
    /// giving 0. Integers wrap.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Expr<'g> {
        match self.definition() {
            _ if self.dtype() == dtype => self,
            Some((Op::Scalar(value), _)) => self.builder.literal(value.cast(dtype)),
            _ => self.apply(Op::Cast(dtype)),
        }
    }

    /// Reads the bits of each element as `dtype`, which has the same size.
    #[track_caller]
    pub fn bitcast(self, dtype: DType) -> Expr<'g> {
        if self.dtype() == dtype { self } else { self.apply(Op::Bitcast(dtype)) }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident,)*) => { $(
        impl<'g, T: IntoExpr<'g>> ops::$trait<T> for Expr<'g> {
            type Output = Expr<'g>;
            #[track_caller]
            fn $method(self, other: T) -> Expr<'g> {
                self.builder.pointwise(Op::Binary(BinaryOp::$op), &[self, other.into_expr(self)])
            }
        }

        impl<'g> ops::$trait<Expr<'g>> for f64 {
            type Output = Expr<'g>;
            #[track_caller]
            fn $method(self, other: Expr<'g>) -> Expr<'g> {
                ops::$trait::$method(self.into_expr(other), other)
            }
        }
    )* };
}

operators! {
    Add add Add,
    Sub sub Sub,
    Mul mul Mul,
    Div div Div,
    Rem rem Rem,
    BitAnd bitand And,
    BitOr bitor Or,
    BitXor bitxor Xor,
    Shl shl Shl,
    Shr shr Shr,
}

impl<'g> ops::Neg for Expr<'g> {
    type Output = Expr<'g>;
    #[track_caller]
    fn neg(self) -> Expr<'g> {
        self.apply(Op::Unary(UnaryOp::Neg))
    }
}

impl<'g> ops::Not for Expr<'g> {
    type Output = Expr<'g>;
    #[track_caller]
    fn not(self) -> Expr<'g> {
        self.apply(Op::Unary(UnaryOp::Not))
    }
}
