//! The sum of two convolutions of one image, as one convolution.

use crate::{ConvSpec, Dim, Expr, Slide};

impl<'g> Expr<'g> {
    /// `conv(self, first) + conv(self, second)`, which have one shape, stride and number of groups. There is none
    /// unless the taps of one filter are among those of the other, since a new tap of weight 0 would spread NaN.
    pub(crate) fn conv_sum(
        self,
        first: (Expr<'g>, &ConvSpec),
        second: (Expr<'g>, &ConvSpec),
    ) -> Option<Expr<'g>> {
        [(first, second), (second, first)].into_iter().find_map(|((outer, spec), (inner, inner_spec))| {
            let mut widths = vec![(Dim::ZERO, Dim::ZERO); outer.rank()];
            for (at, (slide, inner_slide)) in (1..).zip(spec.slides.iter().zip(&inner_spec.slides)) {
                widths[at as usize] = margins((outer.dim(at), slide), (inner.dim(at), inner_slide))?;
            }
            Some(self.conv_channels_last(outer + inner.pad(&widths, 0), spec.clone()))
        })
    }

    /// The filter of one tap that changes no channel, with as many filters and channels as this one.
    pub(crate) fn identity_filter(self) -> Expr<'g> {
        let g = self.builder;
        let depth = self.dim(-1);
        let is_own = (g.iota(self.dim(0)) % depth).unsqueeze(1).eq(g.iota(depth));
        (2..self.rank()).fold(is_own.cast(self.dtype()), |filter, _| filter.unsqueeze(1))
    }
}

/// How many of the outer filter's taps lie before and after those of the inner one.
fn margins((taps, slide): (Dim, &Slide), (inner_taps, inner): (Dim, &Slide)) -> Option<(Dim, Dim)> {
    let before = (slide.pad.0 - inner.pad.0).exact_div(slide.dilation)?;
    let after = taps - inner_taps - before;
    let lines_up = inner_taps == Dim::ONE || inner.dilation == slide.dilation;
    (lines_up && before.at_least(0).is_yes() && after.at_least(0).is_yes()).then_some((before, after))
}
