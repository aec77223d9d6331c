//! Channels-first convolutions, on the channels-last primitive.

use crate::{ConvSpec, DType, Dim, Expr, Slide};

impl<'g> Expr<'g> {
    /// Convolves `[n, c, spatial..]` with `weights[o, c / groups, taps..]`, and adds `bias[o]`.
    #[track_caller]
    pub fn conv(self, weights: Expr<'g>, bias: Option<Expr<'g>>, spec: ConvSpec) -> Expr<'g> {
        let _call = self.builder.enter();
        let sums = self.move_axis(1, -1).conv_channels_last(weights.move_axis(1, -1), spec);
        bias.map_or(sums, |bias| sums + bias).move_axis(-1, 1)
    }

    /// Sums the blocks `[n, c · taps, positions]` back into images of the size `image`.
    #[track_caller]
    pub fn col2im(self, image: &[Dim], taps: &[Dim], slides: &[Slide]) -> Expr<'g> {
        let _call = self.builder.enter();
        let padded: Vec<Dim> =
            image.iter().zip(slides).map(|(&size, slide)| slide.pad.0 + size + slide.pad.1).collect();
        let mut targets = self.builder.iota(Dim::product(&padded)).reshape(&padded);
        for (axis, (&taps, slide)) in (0..).zip(taps.iter().zip(slides)) {
            targets = targets.windows(axis, taps, slide.stride, slide.dilation);
        }
        let (batch, block) = (self.dim(0), Dim::product(taps));
        let channels = self.dim(1).floor_div(block);
        let blocks = self.reshape([batch, channels, block * self.dim(2)]);
        let targets =
            targets.reshape([self.dim(2), block]).transpose(0, 1).flatten().broadcast(blocks.shape());
        let zeros = self.scalar_like(0.0).broadcast([batch, channels, Dim::product(&padded)]);
        let sums = zeros.scatter_with(2, targets.cast(DType::I64), blocks, Some(crate::ReduceOp::Sum));
        let crop =
            |x: Expr<'g>, (axis, (&size, slide)): (isize, (&Dim, &Slide))| x.slice(axis, slide.pad.0, size);
        (2..).zip(image.iter().zip(slides)).fold(sums.unflatten(2, &padded), crop)
    }
}
