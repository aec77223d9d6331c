//! Channels-first convolutions, on the channels-last primitive.

use crate::ReducedDim::Drop;
use crate::{ConvSpec, DType, Dim, Expr, Op, Slide, View, contiguous_strides};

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
        self.gather_blocks(image, taps, slides).unwrap_or_else(|| self.scatter_blocks(image, taps, slides))
    }

    /// Each pixel as a sum over the taps that reach it, which one skewed view of the blocks puts side by side.
    /// With a stride, the pixels of one phase are reached by every few taps.
    fn gather_blocks(self, image: &[Dim], taps: &[Dim], slides: &[Slide]) -> Option<Expr<'g>> {
        let rank = image.len();
        let counts: Vec<Dim> = (0..rank).map(|axis| slides[axis].count(image[axis], taps[axis])).collect();
        // The view then stays inside the blocks, even where a tap does not reach.
        let is_skewable = |axis: usize| {
            let Slide { stride, dilation, .. } = slides[axis];
            stride.min(dilation) == 1
                && counts[axis].at_least(dilation).is_yes()
                && taps[axis].at_least(stride).is_yes()
        };
        if !(0..rank).all(is_skewable) {
            return None;
        }
        let planes = [self.dim(0), self.dim(1).floor_div(Dim::product(taps))];
        let blocks = self.reshape([&planes, taps, &counts].concat());
        let reaching: Vec<Dim> = (0..rank).map(|axis| taps[axis].ceil_div(slides[axis].stride)).collect();
        let mut widths = vec![(Dim::ZERO, Dim::ZERO); blocks.rank()];
        (0..rank).for_each(|axis| widths[2 + axis].1 = reaching[axis] * slides[axis].stride - taps[axis]);
        let blocks = blocks.pad(&widths, self.scalar_like(0.0));

        // The axes are the planes, a position and a phase for each spatial axis, and then the taps.
        let units = blocks.read(|node| contiguous_strides(&node.ty.shape))?;
        let mut axes = vec![(planes[0], units[0]), (planes[1], units[1])];
        let mut tap_axes = Vec::new();
        let mut spread = planes.to_vec();
        let mut crops = vec![(Dim::ZERO, Dim::ZERO); 2];
        for (axis, &Slide { stride, dilation, pad }) in slides.iter().enumerate() {
            let (tap_unit, block_unit) = (units[2 + axis], units[2 + rank + axis]);
            let positions = counts[axis] + (reaching[axis] - 1) * dilation;
            axes.extend([(positions, block_unit), (stride.into(), tap_unit)]);
            tap_axes.push((reaching[axis], tap_unit * stride - block_unit * dilation));
            spread.push(positions * stride);
            crops.push((-pad.0, pad.0 + image[axis] - positions * stride));
        }
        let (shape, strides) = axes.into_iter().chain(tap_axes).unzip();
        let skewed = blocks.view(View::strided(shape, strides, Dim::ZERO));
        let summed: Vec<isize> = (-(rank as isize)..0).collect();
        let terms = (0..rank).fold(skewed, |terms, axis| {
            let block = skewed.positions(2 + 2 * axis as isize)
                - skewed.positions(summed[axis]) * Dim::from(slides[axis].dilation);
            (block.ge(0) & block.lt(counts[axis])).select(terms, self.scalar_like(0.0))
        });
        let sums = terms.sum(&summed, Drop).reshape(spread);
        // Phases must be interleaved in memory before they are cut, or each read would divide its index.
        let has_phases = slides.iter().any(|slide| slide.stride > 1);
        let is_cut = crops.iter().any(|&crop| crop != (Dim::ZERO, Dim::ZERO));
        let sums = if has_phases && is_cut { sums.apply(Op::Concat { axis: 0 }) } else { sums };
        Some(sums.pad_or_crop(&crops, self.scalar_like(0.0)))
    }

    fn scatter_blocks(self, image: &[Dim], taps: &[Dim], slides: &[Slide]) -> Expr<'g> {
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
