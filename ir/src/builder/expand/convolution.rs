//! Channels-first convolutions, on the channels-last primitive.

use crate::{ConvSpec, DType, Dim, Expr, Slide};

#[doc(hidden)]
impl<'g> Expr<'g> {
    /// Convolves `[n, c, spatial..]` with `weights[o, c / groups, taps..]`, and adds `bias[o]`.
    pub fn conv(self, weights: Expr<'g>, bias: Option<Expr<'g>>, spec: ConvSpec) -> Expr<'g> {
        let sums = self.move_axis(1, -1).conv_channels_last(weights.move_axis(1, -1), spec);
        bias.map_or(sums, |bias| sums + bias).move_axis(-1, 1)
    }

    /// The transposed convolution of `[n, c, spatial..]` with `weights[c, o / groups, taps..]`.
    ///
    /// Each slide's `pad` is cut off the full result, and a negative one extends it with zeros. No
    /// zeros are multiplied in between the inputs: one convolution computes every phase of the stride.
    pub fn conv_transpose(self, weights: Expr<'g>, bias: Option<Expr<'g>>, spec: ConvSpec) -> Expr<'g> {
        let rank = spec.slides.len();
        if self.rank() != rank + 2 || weights.rank() != rank + 2 {
            return self.fail(format!("{} and {} must have {rank} spatial axes", self.ty(), weights.ty()));
        }
        let (groups, filters, zero) = (Dim::from(spec.groups), weights.dim(1), weights.scalar_like(0.0));
        let depth = weights.dim(0).floor_div(groups);

        // Axes: groups, depth, filters, then the taps and the phases of each spatial axis.
        let mut kernel = weights.unflatten(0, &[groups, depth]);
        let (mut taps, mut slides, mut crops) = (Vec::new(), Vec::new(), vec![(Dim::ZERO, Dim::ZERO)]);
        for (axis, slide) in (0..).zip(&spec.slides) {
            let at = 3 + 2 * axis;
            let (given, stride) = (kernel.dim(at), Dim::from(slide.stride));
            let span = (given - 1) * slide.dilation + 1;
            let count = span.ceil_div(stride);
            let spread = kernel.unsqueeze(at + 1).pad_axis(at + 1, 0, Dim::from(slide.dilation) - 1, zero);
            let mut shape = kernel.shape();
            shape.iter_mut().skip(at as usize).take(1).for_each(|size| *size = given * slide.dilation);
            let filled =
                spread.reshape(shape).slice(at, 0, span).pad_axis(at, 0, count * stride - span, zero);
            kernel = filled.unflatten(at, &[count, stride]).flip(at);
            taps.push(count);
            slides.push(Slide { pad: (count - 1, count - 1), ..Slide::DENSE });
            crops.push((-slide.pad.0, span - count * stride - slide.pad.1));
        }
        let strides: Vec<Dim> = spec.slides.iter().map(|slide| slide.stride.into()).collect();
        let (tap_axes, phase_axes) = ((0..rank).map(|axis| 3 + 2 * axis), (0..rank).map(|axis| 4 + 2 * axis));
        let order: Vec<usize> =
            [0].into_iter().chain(phase_axes).chain([2]).chain(tap_axes).chain([1]).collect();
        let outputs = groups * Dim::product(&strides) * filters;
        let kernel = kernel.permute(&order).reshape([&[outputs], &taps[..], &[depth]].concat());
        let phases = self.move_axis(1, -1).conv_channels_last(kernel, ConvSpec { slides, ..spec });

        // Axes: batch, positions, groups, phases, filters. Each phase goes next to its position.
        let sizes = (1..).zip(&strides).map(|(axis, &stride)| phases.dim(axis) * stride);
        let shape: Vec<Dim> = [phases.dim(0)].into_iter().chain(sizes).chain([groups * filters]).collect();
        let paired = (0..rank).flat_map(|axis| [1 + axis, rank + 2 + axis]);
        let order: Vec<usize> = [0].into_iter().chain(paired).chain([rank + 1, 2 * rank + 2]).collect();
        let full = phases
            .unflatten(-1, &[&[groups], &strides[..], &[filters]].concat())
            .permute(&order)
            .reshape(shape);
        crops.push((Dim::ZERO, Dim::ZERO));
        let sums = full.pad_or_crop(&crops, full.scalar_like(0.0));
        bias.map_or(sums, |bias| sums + bias).move_axis(-1, 1)
    }

    /// Sums the blocks `[n, c · taps, positions]` back into images of the size `image`.
    pub fn col2im(self, image: &[Dim], taps: &[Dim], slides: &[Slide]) -> Expr<'g> {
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
