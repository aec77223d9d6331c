//! Pointwise functions made of the primitive ones. All of them keep NaN.

use crate::{DType, Expr, IntoExpr};

impl<'g> Expr<'g> {
    /// Applies a function of several steps, rounding to a half dtype only at its end.
    #[track_caller]
    pub fn widely(self, function: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        function(self.widen()).cast(self.dtype())
    }

    /// Applies a function of floats. Integers go through `f64`, and are truncated on the way back.
    #[track_caller]
    pub fn as_reals(self, function: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        function(if self.dtype().is_float() { self } else { self.cast(DType::F64) }).cast(self.dtype())
    }

    /// Casts a half dtype to `f32`, and leaves any other as it is.
    #[track_caller]
    pub fn widen(self) -> Expr<'g> {
        self.cast(self.dtype().widened())
    }

    /// Limits each element to `low..=high`. If they cross, `high` wins.
    #[track_caller]
    pub fn clamp(self, low: impl IntoExpr<'g>, high: impl IntoExpr<'g>) -> Expr<'g> {
        self.maximum(low).minimum(high)
    }

    /// -1, 0 or 1.
    #[track_caller]
    pub fn sign(self) -> Expr<'g> {
        let positive = self.gt(0).select(self.scalar_like(1.0), self);
        if self.dtype().is_unsigned() {
            positive
        } else {
            self.lt(0).select(self.scalar_like(-1.0), positive)
        }
    }

    /// The remainder with the divisor's sign, as Python's `%`.
    #[track_caller]
    pub fn floor_mod(self, divisor: impl IntoExpr<'g>) -> Expr<'g> {
        let divisor = divisor.into_expr(self);
        let rest = self % divisor;
        if self.dtype().is_unsigned() {
            return rest;
        }
        let rest = (rest.ne(0) & rest.lt(0).ne(divisor.lt(0))).select(rest + divisor, rest);
        if !self.dtype().is_float() {
            return rest;
        }
        rest.eq(0).select(divisor.lt(0).select(self.scalar_like(-0.0), 0.0), rest)
    }

    /// `slope · x` below 0, and `x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(self, slope: impl IntoExpr<'g>) -> Expr<'g> {
        self.lt(0).select(self * slope, self)
    }

    /// `alpha · (eˣ - 1)` below 0, and `x` elsewhere.
    #[track_caller]
    pub fn elu(self, alpha: f64) -> Expr<'g> {
        self.scaled_elu(alpha, 1.0, 1.0)
    }

    /// `scale · alpha · (exp(input_scale · x) - 1)` below 0, and `scale · x` elsewhere.
    #[track_caller]
    pub fn scaled_elu(self, alpha: f64, scale: f64, input_scale: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        let times = |x: Expr<'g>, factor: f64| if factor == 1.0 { x } else { x * factor };
        self.widely(|x| {
            let below = times(times(x, input_scale).expm1(), alpha * scale);
            x.lt(0).select(below, times(x, scale))
        })
    }

    /// `max(0, x) + min(0, alpha · (exp(x / alpha) - 1))`.
    #[track_caller]
    pub fn celu(self, alpha: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| x.relu() + ((x / alpha).expm1() * alpha).minimum(0))
    }

    /// `alpha · x + beta`, limited to 0 and 1.
    #[track_caller]
    pub fn hard_sigmoid(self, alpha: f64, beta: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| (x * alpha + beta).clamp(0, 1))
    }

    /// `x · hard_sigmoid(x)` with a slope of 1/6.
    #[track_caller]
    pub fn hard_swish(self) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| x * x.hard_sigmoid(1.0 / 6.0, 0.5))
    }

    /// `x · sigmoid(alpha · x)`.
    #[track_caller]
    pub fn swish(self, alpha: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        if alpha == 1.0 { self.silu() } else { self.widely(|x| x * (x * alpha).sigmoid()) }
    }

    /// `log(1 + eˣ)`, which does not overflow.
    #[track_caller]
    pub fn softplus(self) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| x.relu() + (-x.abs()).exp().log1p())
    }

    /// `x / (1 + |x|)`.
    #[track_caller]
    pub fn softsign(self) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| x / (x.abs() + 1))
    }

    /// `x · tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(self) -> Expr<'g> {
        let _call = self.builder.enter();
        /// From here on the hyperbolic tangent rounds to 1, even in `f64`.
        const SATURATED: f64 = 20.0;

        // With n = eˣ(eˣ + 2), the tangent is n / (n + 2), which takes one exponential and no logarithm.
        self.widely(|x| {
            let power = x.minimum(SATURATED).exp();
            let n = power * (power + 2);
            x * (n / (n + 2))
        })
    }

    /// `log(eˣ + eʸ)`, which does not overflow.
    #[track_caller]
    pub fn log_add_exp(self, other: Expr<'g>) -> Expr<'g> {
        // Equal infinities would give a gap of NaN.
        let gap = self.ne(other).select((self - other).abs(), 0);
        self.maximum(other) + (-gap).exp().log1p()
    }
}
