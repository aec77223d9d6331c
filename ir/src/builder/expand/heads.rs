//! What goes around attention: heads, masks and rotary embeddings.

use crate::{DType, Dim, Expr};

/// Which features a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// Feature `i` of the first half with feature `i` of the second.
    Halves,
    /// Features `2i` and `2i + 1`.
    Neighbours,
}

#[doc(hidden)]
impl<'g> Expr<'g> {
    /// `[batch, positions, heads · features]` as `[batch, heads, positions, features]`.
    pub fn split_heads(self, heads: impl Into<Dim>) -> Expr<'g> {
        let heads = heads.into();
        self.unflatten(2, &[heads, self.dim(2).floor_div(heads)]).permute(&[0, 2, 1, 3])
    }

    /// The inverse of [`Expr::split_heads`].
    pub fn merge_heads(self) -> Expr<'g> {
        self.permute(&[0, 2, 1, 3]).flatten_from(2)
    }

    /// What to add to scores: 0 where this `bool` tensor holds, and `hidden` elsewhere.
    pub fn additive_mask(self, dtype: DType, hidden: f64) -> Expr<'g> {
        self.select(self.builder.scalar(dtype, 0.0), hidden)
    }

    /// Turns pairs of the leading features by angles whose cosines and sines, one a pair, are given.
    pub fn rope(self, cos: Expr<'g>, sin: Expr<'g>, pairs: RopePairs) -> Expr<'g> {
        let (g, half) = (self.builder, cos.dim(-1));
        let turned = self.slice(-1, 0, half * 2).widely(|x| {
            let (sizes, axis) =
                if pairs == RopePairs::Halves { ([2.into(), half], -2) } else { ([half, 2.into()], -1) };
            let [cos, sin] = [cos, sin].map(|table| table.cast(x.dtype()).unsqueeze(axis));
            let paired = x.unflatten(-1, &sizes);
            let signs = (paired.positions(axis) * 2 - 1).cast(x.dtype());
            (paired * cos + paired.flip(axis) * (sin * signs)).reshape(x.shape())
        });
        g.concat(-1, &[turned, self.slice(-1, half * 2, self.dim(-1) - half * 2)])
    }
}
