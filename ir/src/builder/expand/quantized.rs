//! Products of integers with zero points, kept as 8-bit products.

use crate::DType::I32;
use crate::Expr;
use crate::ReducedDim::Keep;

#[doc(hidden)]
impl<'g> Expr<'g> {
    /// `(self - zero) @ (other - other_zero)` as `i32`. The zero points broadcast against their
    /// matrices: one for each row of this one, and one for each column of the other.
    pub fn matmul_integer(
        self,
        zero: Option<Expr<'g>>,
        other: Expr<'g>,
        other_zero: Option<Expr<'g>>,
    ) -> Expr<'g> {
        match (self.rank(), other.rank()) {
            (1.., 1) => return self.matmul_integer(zero, other.unsqueeze(-1), other_zero).squeeze(-1),
            (1, 2..) => return self.unsqueeze(0).matmul_integer(zero, other, other_zero).squeeze(-2),
            _ => {}
        }
        let mut product = self.matmul_to(other, I32);
        if let Some(zero) = zero {
            product = product - zero.cast(I32) * other.cast(I32).sum(&[-2], Keep);
        }
        if let Some(other_zero) = other_zero {
            product = product - self.centred(zero).sum(&[-1], Keep) * other_zero.cast(I32);
        }
        product
    }

    /// `self - zero` as `i32`.
    pub fn centred(self, zero: Option<Expr<'g>>) -> Expr<'g> {
        zero.map_or(self.cast(I32), |zero| self.cast(I32) - zero.cast(I32))
    }
}
