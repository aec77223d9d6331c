//! The discrete Fourier transform, as one matrix product.
//!
//! A complex tensor has a last axis of size 2, and a real one a last axis of size 1.

use crate::{DType, Dim, Expr};

#[doc(hidden)]
impl<'g> Expr<'g> {
    /// `Σₙ x[n] · exp(direction · 2πi · k·n / period)` along the second last axis, for `k` in `0..bins`.
    pub fn fourier_sum(self, period: Dim, bins: Dim, direction: f64) -> Expr<'g> {
        let (g, len, parts) = (self.builder, self.dim(-2), self.dim(-1));
        let turns = (g.iota(len).unsqueeze(1) * g.iota(bins) % period.maximum(1)).cast(DType::F64) / period;
        let angle = (turns * (direction * std::f64::consts::TAU)).reshape([len, Dim::ONE, bins, Dim::ONE]);
        let (cos, sin) = (angle.cos(), angle.sin());
        let rotations =
            g.concat(1, &[g.concat(3, &[cos, sin]), g.concat(3, &[-sin, cos])]).slice(1, 0, parts);
        self.widely(|x| {
            let matrix = rotations.cast(x.dtype()).reshape([len * parts, bins * 2]);
            x.flatten_from(x.rank().saturating_sub(2)).matmul(matrix).unflatten(-1, &[bins, 2.into()])
        })
    }
}
