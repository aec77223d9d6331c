//! What goes around attention: heads and masks.

use crate::{DType, Dim, Expr};

impl<'g> Expr<'g> {
    /// `[batch, positions, heads · features]` as `[batch, heads, positions, features]`.
    #[track_caller]
    pub fn split_heads(self, heads: impl Into<Dim>) -> Expr<'g> {
        let heads = heads.into();
        self.unflatten(2, &[heads, self.dim(2).floor_div(heads)]).permute(&[0, 2, 1, 3])
    }

    /// The inverse of [`Expr::split_heads`].
    #[track_caller]
    pub fn merge_heads(self) -> Expr<'g> {
        self.permute(&[0, 2, 1, 3]).flatten_from(2)
    }

    /// What to add to scores: 0 where this `bool` tensor holds, and `hidden` elsewhere.
    #[track_caller]
    pub fn additive_mask(self, dtype: DType, hidden: f64) -> Expr<'g> {
        self.select(self.builder.scalar(dtype, 0.0), hidden)
    }
}
