//! Normalisations and norms, in terms of the composites where one fits.

use crate::ReducedDim::{self, Keep};
use crate::{Dim, Expr};

impl<'g> Expr<'g> {
    /// Applies a function of the last axis to `axis` and all later axes, taken as one.
    #[track_caller]
    pub fn over_trailing(self, axis: isize, function: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        let Some(axis) = self.axis(axis) else { return self.placeholder() };
        function(self.flatten_from(axis)).reshape(self.shape())
    }

    /// Gives each of `groups` groups of channels mean 0 and variance 1, in each image by itself.
    #[track_caller]
    pub fn group_norm(self, groups: impl Into<Dim>, epsilon: f64) -> Expr<'g> {
        let groups = groups.into();
        let grouped = self.unflatten(1, &[groups, self.dim(1).floor_div(groups)]);
        grouped.flatten_from(2).layer_norm(-1, epsilon).reshape(self.shape())
    }

    /// `self · gain + shift`, with one of each for every channel.
    #[track_caller]
    pub fn channel_affine(self, gain: Expr<'g>, shift: Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        let axis = isize::from(self.rank() > 1);
        let [gain, shift] = [gain, shift].map(|list| list.cast(self.dtype()).aligned_with(self, axis));
        self * gain + shift
    }

    /// Batch normalisation of `[n, c, ..]` with a given gain, shift, mean and variance for each channel. It is
    /// one product and one sum, which can join a convolution.
    #[track_caller]
    pub fn batch_norm(self, [gain, shift, mean, variance]: [Expr<'g>; 4], epsilon: f64) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| {
            let [gain, shift, mean, variance] =
                [gain, shift, mean, variance].map(|list| list.cast(x.dtype()));
            let gain = gain / (variance + epsilon).sqrt();
            x.channel_affine(gain, shift - mean * gain)
        })
    }

    /// The mean of the squared deviations along `axes`.
    #[track_caller]
    pub fn variance(self, axes: &[isize], dim: ReducedDim) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| {
            let deviation = x - x.mean(axes, Keep);
            (deviation * deviation).mean(axes, dim)
        })
    }

    /// `(Σ |x|ᵖ)^(1/p)` along `axes`.
    #[track_caller]
    pub fn lp_norm(self, p: f64, axes: &[isize], dim: ReducedDim) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| match p {
            1.0 => x.abs().sum(axes, dim),
            2.0 => (x * x).sum(axes, dim).sqrt(),
            _ => x.abs().pow(p).sum(axes, dim).pow(1.0 / p),
        })
    }

    /// `log(Σ eˣ)` along `axes`, which does not overflow.
    #[track_caller]
    pub fn log_sum_exp(self, axes: &[isize], dim: ReducedDim) -> Expr<'g> {
        let _call = self.builder.enter();
        self.widely(|x| {
            let largest = x.max(axes, Keep);
            let shift = largest.abs().lt(f64::INFINITY).select(largest, 0);
            let logs = (x - shift).exp().sum(axes, dim).log();
            logs + shift.reshape(logs.shape())
        })
    }
}
