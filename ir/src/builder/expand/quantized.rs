//! Products of integers with zero points, kept as 8-bit products.

use crate::DType::I32;
use crate::ReducedDim::{Drop, Keep};
use crate::{ConvSpec, Dim, Expr, Slide};

impl<'g> Expr<'g> {
    /// `(self - zero) @ (other - other_zero)` as `i32`. The zero points broadcast against their
    /// matrices: one for each row of this one, and one for each column of the other.
    #[track_caller]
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

    /// [`Expr::conv`] of `self - zero` and `weights - weights_zero` as `i32`, so that padding stands for
    /// a real 0. There is one `zero`, and one `weights_zero` in all or for each filter.
    #[track_caller]
    pub fn conv_integer(
        self,
        zero: Option<Expr<'g>>,
        weights: Expr<'g>,
        weights_zero: Option<Expr<'g>>,
        mut spec: ConvSpec,
    ) -> Expr<'g> {
        let _call = self.builder.enter();
        let (zero, filters) = (zero.map(Expr::item), weights.dim(0).floor_div(spec.groups));
        if filters == Dim::ONE {
            // With one column a matrix product gains nothing, and the corrections would double the work.
            let weights = weights.centred(weights_zero.map(|zero| zero.aligned_with(weights, 0)));
            return self.centred(zero).conv(weights, None, spec);
        }
        let pads = spec.slides.iter_mut().map(|slide| std::mem::replace(&mut slide.pad, Slide::DENSE.pad));
        let widths: Vec<(Dim, Dim)> =
            [Slide::DENSE.pad].into_iter().chain(pads).chain([Slide::DENSE.pad]).collect();
        let padded = self.move_axis(1, -1).pad(&widths, zero.unwrap_or(self.scalar_like(0.0)));
        let convolved = |weights: Expr<'g>| {
            let sums = padded.conv_channels_last(weights, spec.clone());
            zero.map_or(sums, |zero| {
                sums - zero.cast(I32) * weights.flatten_from(1).cast(I32).sum(&[1], Drop)
            })
        };
        let weights = weights.move_axis(1, -1);
        let mut sums = convolved(weights);
        if let Some(weights_zero) = weights_zero {
            let window = [spec.groups.into()].into_iter().chain(weights.shape().into_iter().skip(1));
            let totals = convolved(weights.scalar_like(1.0).broadcast(window));
            sums = sums - totals.repeat_each(-1, filters) * weights_zero.flatten().cast(I32);
        }
        sums.move_axis(-1, 1)
    }

    /// `self - zero` as `i32`.
    #[track_caller]
    pub fn centred(self, zero: Option<Expr<'g>>) -> Expr<'g> {
        let _call = self.builder.enter();
        zero.map_or(self.cast(I32), |zero| self.cast(I32) - zero.cast(I32))
    }
}
