//! Attention in stages, for those who do something of their own between the scores and the weights.
//!
//! Operands are `[.., heads, positions, features]`. Keys and values may have fewer heads than the queries.
//!
//! Invariant: with only pointwise work between them, the stages are a form that the compiler fuses again.

use crate::ReducedDim::Keep;
use crate::{Dim, Expr};

/// The weights of a row whose softmax is NaN: one whose scores are all `-inf`, or include NaN or `inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NanRows {
    /// They stay NaN.
    Keep,
    /// They are 0 if every score is `-inf`, and otherwise stay NaN.
    ZeroIfHidden,
    /// They are 0.
    Zero,
}

impl From<crate::AttentionSpec> for NanRows {
    fn from(spec: crate::AttentionSpec) -> NanRows {
        if spec.zero_nan_rows { NanRows::Zero } else { NanRows::Keep }
    }
}

/// The stages of attention, given the two ops that are not pointwise.
#[derive(Clone, Copy)]
pub struct AttentionStages<'s, 'g> {
    /// A matrix product with a wide result.
    pub matmul: &'s dyn Fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
    /// Softmax along the last axis.
    pub softmax: &'s dyn Fn(Expr<'g>) -> Expr<'g>,
}

impl<'g> AttentionStages<'_, 'g> {
    /// With the builder's own two ops.
    pub const PLAIN: Self =
        AttentionStages { matmul: &|a, b| a.matmul_to(b, a.dtype().widened()), softmax: &|x| x.softmax(-1) };

    /// `scale · q @ kᵀ`, in a wide dtype.
    pub fn scores(self, q: Expr<'g>, k: Expr<'g>, scale: f64) -> Expr<'g> {
        (self.matmul)(q, k.repeat_heads(q.dim(-3)).transpose(-1, -2)) * scale
    }

    /// The softmax of the scores over the keys.
    pub fn weights(self, scores: Expr<'g>, nan_rows: NanRows) -> Expr<'g> {
        let weights = (self.softmax)(scores);
        match nan_rows {
            NanRows::Keep => weights,
            NanRows::ZeroIfHidden => zero_if_hidden(weights, scores, -1),
            NanRows::Zero => weights.eq(weights).select(weights, 0),
        }
    }

    /// `weights @ v`, in the dtype of `v`.
    pub fn result(self, weights: Expr<'g>, v: Expr<'g>) -> Expr<'g> {
        let values = v.cast(weights.dtype()).repeat_heads(weights.dim(-3));
        (self.matmul)(weights, values).cast(v.dtype())
    }
}

fn zero_if_hidden<'g>(weights: Expr<'g>, scores: Expr<'g>, axis: isize) -> Expr<'g> {
    scores.max(&[axis], Keep).ne(f64::NEG_INFINITY).select(weights, 0)
}

impl<'g> Expr<'g> {
    /// Softmax along `axis`, in which a row of nothing but `-inf` gives zeros. Any other NaN is kept.
    #[track_caller]
    pub fn safe_softmax(self, axis: isize) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| zero_if_hidden(x.softmax(axis), x, axis))
    }

    /// Keys or values, repeated for each of the `heads` of the queries that they serve.
    #[track_caller]
    pub fn repeat_heads(self, heads: Dim) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(axis) = self.axis(-3) else { return self.placeholder() };
        let mut shape = self.shape();
        let groups = std::mem::replace(&mut shape[axis], heads);
        if groups == heads {
            return self;
        }
        self.repeat_each(-3, heads.floor_div(groups.maximum(1))).coerce(&shape)
    }
}
