//! The transposed convolution, as ordinary convolutions whose outputs are interleaved.
//!
//! Tap `t` carries input `i` to output `i · stride + t · dilation`. So the outputs of one *phase*, which is
//! a position modulo the stride, are an ordinary convolution with every few taps.
//!
//! Invariant: no input meets a weight that was not given, so a NaN reaches only what its taps reach. The
//! convolutions are padded, so unless the weights are known to be finite, they must leave out those terms.

use std::sync::Arc;

use crate::infer::LONGEST_STEP;
use crate::{Arrange, ConvSpec, Dim, Expr, Op, Relation, Slide};

impl<'g> Expr<'g> {
    /// The transposed convolution of `[n, c, spatial..]` with `weights[c, o / groups, taps..]`.
    ///
    /// Each slide's `pad` is cut off the full result, and a negative one extends it with zeros.
    #[track_caller]
    pub fn conv_transpose(self, weights: Expr<'g>, bias: Option<Expr<'g>>, spec: ConvSpec) -> Expr<'g> {
        let _call = self.builder.enter();
        let sums = self.move_axis(1, -1).conv_transposed(weights, spec);
        bias.map_or(sums, |bias| sums + bias).move_axis(-1, 1)
    }

    /// As [`Expr::conv_transpose`], with the channels last in this value and in the result, and no bias.
    #[track_caller]
    pub fn conv_transposed(self, weights: Expr<'g>, spec: ConvSpec) -> Expr<'g> {
        let _call = self.builder.enter();
        let rank = spec.slides.len();
        if self.rank() != rank + 2 || weights.rank() != rank + 2 {
            return self.fail(format!("{} and {} must have {rank} spatial axes", self.ty(), weights.ty()));
        }
        if spec.slides.iter().any(|slide| slide.stride == 0 || slide.dilation == 0) {
            return self.fail("the strides and dilations of a transposed convolution must be at least 1");
        }
        if spec.slides.iter().any(|slide| slide.stride.max(slide.dilation) > LONGEST_STEP) {
            return self.fail(format!("a transposed convolution takes steps of {LONGEST_STEP} at most"));
        }
        let mut shape = self.shape();
        shape[rank + 1] = weights.dim(0);
        let x = self.coerce(&shape);
        let op = Op::ConvTransposed(Arc::new(spec.clone()));
        let has_known_taps =
            weights.shape().iter().skip(2).all(|taps| taps.as_const().is_some_and(i64::is_positive));
        if has_known_taps && let Err(mistake) = op.infer(&[&x.ty(), &weights.ty()]) {
            return self.fail(mistake);
        }
        let are_weights_finite = is_finite(weights);
        if !has_known_taps || are_weights_finite == Some(false) {
            return conv_by_scattering(x, weights, &spec);
        }
        if let Some((kernel, ordinary)) = as_ordinary_conv(weights, &spec)
            && (are_weights_finite == Some(true) || !ordinary.is_padded())
        {
            return x.conv_channels_last(kernel, ordinary);
        }
        let result = self.builder.apply(op, &[x, weights]);
        for size in result.shape() {
            // The typing rule has refused a size that is certainly negative.
            let _ = self.builder.require(Dim::ZERO, Relation::AtMost, size);
        }
        result
    }

    /// What the slides leave of the `full` result.
    fn cut(self, full: Expr<'g>, weights: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
        let mut crops = vec![(Dim::ZERO, Dim::ZERO); spec.slides.len() + 2];
        for (at, slide) in (1..).zip(&spec.slides) {
            let unused = full.dim(at) - slide.spread(self.dim(at), weights.dim(at + 1));
            crops[at as usize] = (-slide.pad.0, -unused - slide.pad.1);
        }
        full.pad_or_crop(&crops, full.scalar_like(0.0))
    }

    /// The full result as it is defined, with channels first: each input times each tap, added in its place.
    /// `kernel` is `[groups, depth, filters, taps..]`.
    fn scattered_products(self, kernel: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
        let columns = self.flatten_from(2).unflatten(1, &[kernel.dim(0), kernel.dim(1)]);
        let rows = kernel.flatten_from(2).transpose(1, 2);
        let products = rows.matmul_to(columns, spec.out.widened());
        let blocks = products.reshape([self.dim(0), rows.dim(0) * rows.dim(1), columns.dim(3)]);
        let taps: Vec<Dim> = kernel.shape().into_iter().skip(3).collect();
        let size = |(at, (&taps, slide)): (isize, (&Dim, &Slide))| slide.spread(self.dim(at), taps);
        let image: Vec<Dim> = (2..).zip(taps.iter().zip(&spec.slides)).map(size).collect();
        let slides: Vec<Slide> =
            spec.slides.iter().map(|&slide| Slide { pad: Slide::DENSE.pad, ..slide }).collect();
        blocks.col2im(&image, &taps, &slides).cast(spec.out)
    }
}

/// [`Op::ConvTransposed`] as ordinary convolutions.
pub fn conv_by_phases<'g>(x: Expr<'g>, weights: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
    if let Some((kernel, ordinary)) = as_ordinary_conv(weights, spec) {
        return x.conv_channels_last(kernel, ordinary);
    }
    let axis = |(at, &slide): (isize, &Slide)| Axis::new(x.dim(at), weights.dim(at + 1), slide);
    let axes: Option<Vec<Axis>> = (1..).zip(&spec.slides).map(axis).collect();
    let Some(axes) = axes else { return conv_by_scattering(x, weights, spec) };
    let phases = Phases { x, kernel: by_group(weights, spec.groups), axes: &axes, spec };
    let sizes = axes.iter().map(|axis| axis.positions * axis.slide.stride);
    let shape: Vec<Dim> = [x.dim(0)].into_iter().chain(sizes).chain([weights.dim(1) * spec.groups]).collect();
    let sums = phases.joined(&[]);
    // Phases that are cut must be interleaved in memory, or each read of them would divide its index.
    let is_cut = |axis: &Axis| axis.slide.stride > 1 && axis.slide.pad != Slide::DENSE.pad;
    let is_view = matches!(sums.definition(), Some((Op::View(_), _)));
    let sums = if is_view && axes.iter().any(is_cut) { sums.apply(Op::Concat { axis: 0 }) } else { sums };
    x.cut(sums.reshape(shape), weights, spec)
}

/// [`Op::ConvTransposed`] as it is defined, with no convolution.
pub fn conv_by_scattering<'g>(x: Expr<'g>, weights: Expr<'g>, spec: &ConvSpec) -> Expr<'g> {
    let full = x.move_axis(-1, 1).scattered_products(by_group(weights, spec.groups), spec);
    x.cut(full.move_axis(1, -1), weights, spec)
}

/// With a stride of 1 there is one phase, and what is cut off it need not be computed.
fn as_ordinary_conv<'g>(weights: Expr<'g>, spec: &ConvSpec) -> Option<(Expr<'g>, ConvSpec)> {
    let mut kernel = filters_first(weights, spec.groups);
    let mut slides = Vec::new();
    for (at, slide) in (1..).zip(&spec.slides) {
        let reach = (kernel.dim(at) - 1) * slide.dilation;
        let is_padding = |cut: Dim| cut.at_least(0).is_yes() && cut.at_most(reach).is_yes();
        if slide.stride > 1 || !is_padding(slide.pad.0) || !is_padding(slide.pad.1) {
            return None;
        }
        kernel = kernel.flip(at);
        slides.push(Slide { pad: (reach - slide.pad.0, reach - slide.pad.1), ..*slide });
    }
    Some((kernel, ConvSpec { slides, ..*spec }))
}

/// The weights with their first axis split into the groups, and the channels of one.
pub(super) fn by_group(weights: Expr<'_>, groups: usize) -> Expr<'_> {
    weights.unflatten(0, &[groups.into(), weights.dim(0).floor_div(groups)])
}

/// The weights `[c, o / groups, taps..]` of a transposed convolution as `[o, taps.., c / groups]`.
pub(super) fn filters_first(weights: Expr<'_>, groups: usize) -> Expr<'_> {
    let kernel = by_group(weights, groups).move_axis(1, -1);
    let shape = kernel.shape();
    kernel.reshape([weights.dim(1) * groups].into_iter().chain(shape.into_iter().skip(2)))
}

/// Whether every element of `weights` is finite, if that is known.
fn is_finite(weights: Expr<'_>) -> Option<bool> {
    match weights.definition()? {
        _ if !weights.dtype().is_float() => Some(true),
        // A file that cannot be read fails the compilation later.
        (Op::Constant(constant), _) => {
            Some(constant.tensor().loaded().ok()?.iter().all(|x| x.to_f64().is_finite()))
        }
        (Op::View(_), operands) => is_finite(operands[0]),
        // A narrowing may overflow.
        (Op::Cast(to), operands) => is_finite(operands[0])
            .filter(|&is_finite| !is_finite || to.size_bytes() > operands[0].dtype().size_bytes()),
        _ => None,
    }
}

/// One spatial axis.
struct Axis {
    slide: Slide,
    /// The outputs of each phase.
    positions: Dim,
    /// From one tap of a phase to its next.
    tap_step: usize,
    /// In order of their phases. A phase that is in none gets no tap.
    runs: Vec<Run>,
}

/// Neighbouring phases that have as many taps, and so are computed by one convolution.
#[derive(Clone, Copy)]
struct Run {
    /// That of the first phase. Each later phase starts one tap further on.
    first_tap: usize,
    phases: usize,
    /// Of each phase.
    taps: Dim,
}

impl Axis {
    /// There is none if the phases depend on a number of taps that is not known.
    fn new(inputs: Dim, taps: Dim, slide: Slide) -> Option<Axis> {
        let Slide { stride, dilation, .. } = slide;
        let tap_step = stride / greatest_common_divisor(stride, dilation);
        let mut runs = vec![Run { first_tap: 0, phases: 1, taps }];
        if tap_step > 1 {
            let taps = usize::try_from(taps.as_const()?).ok().filter(|&taps| taps > 0)?;
            let run = |first_tap: usize, end: usize| Run {
                first_tap,
                phases: end - first_tap,
                taps: (taps - first_tap).div_ceil(tap_step).into(),
            };
            let with_a_tap = taps.min(tap_step);
            let with_one_more = taps % tap_step;
            runs = if dilation == 1 {
                vec![run(0, with_one_more), run(with_one_more, with_a_tap)]
            } else {
                (0..with_a_tap).map(|tap| run(tap, tap + 1)).collect()
            };
            runs.retain(|run| run.phases > 0);
            runs.arrange_by_key(|run| run.first_tap * dilation % stride);
        }
        let positions = inputs + ((taps - 1) * dilation + 1).ceil_div(stride) - 1;
        Some(Axis { slide, positions, tap_step, runs })
    }

    /// How the convolution of a run moves over `inputs` inputs.
    fn slide_of(&self, run: Run, inputs: Dim) -> Slide {
        let dilation = self.tap_step * self.slide.dilation / self.slide.stride;
        let delay = Dim::from(run.first_tap * self.slide.dilation / self.slide.stride);
        Slide {
            stride: 1,
            dilation,
            pad: ((run.taps - 1) * dilation + delay, self.positions - inputs - delay),
        }
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Computes phases as `[n, (positions, phases) for each spatial axis, groups, filters]`.
struct Phases<'a, 'g> {
    /// With channels last.
    x: Expr<'g>,
    /// `[groups, depth, filters, taps..]`.
    kernel: Expr<'g>,
    axes: &'a [Axis],
    spec: &'a ConvSpec,
}

impl<'g> Phases<'_, 'g> {
    /// The phases of the `chosen` runs along the first axes, and all phases along the others.
    fn joined(&self, chosen: &[Run]) -> Expr<'g> {
        let Some(axis) = self.axes.get(chosen.len()) else { return self.convolved(chosen) };
        let Slide { stride, dilation, .. } = axis.slide;
        let phase_axis = 2 + 2 * chosen.len() as isize;
        let first_phase = |run: &Run| run.first_tap * dilation % stride;
        let ends = axis.runs.iter().skip(1).map(first_phase).chain([stride]);
        let part = |(&run, end): (&Run, usize)| {
            let sums = self.joined(&[chosen, &[run]].concat());
            let without_taps = end - first_phase(&run) - run.phases;
            sums.pad_axis(phase_axis, 0, without_taps, sums.scalar_like(0.0))
        };
        let parts: Vec<Expr<'g>> = axis.runs.iter().zip(ends).map(part).collect();
        if let [whole] = parts[..] { whole } else { self.x.builder.concat(phase_axis, &parts) }
    }

    /// The phases of one run along each axis.
    fn convolved(&self, runs: &[Run]) -> Expr<'g> {
        let rank = runs.len();
        let mut kernel = self.kernel;
        let mut slides = Vec::new();
        for (at, (axis, &run)) in (0..).zip(self.axes.iter().zip(runs)) {
            let used = kernel.slice(3 + at, run.first_tap, (run.taps - 1) * axis.tap_step + run.phases);
            kernel = used.windows(3 + at, run.phases, axis.tap_step, 1).flip(3 + at);
            slides.push(axis.slide_of(run, self.x.dim(1 + at)));
        }
        // The axes are now the groups, the depth, the filters, the taps and the phases.
        let [groups, depth, filters] = [0, 1, 2].map(|axis| kernel.dim(axis));
        let taps: Vec<Dim> = runs.iter().map(|run| run.taps).collect();
        let phases: Vec<Dim> = runs.iter().map(|run| run.phases.into()).collect();
        let order: Vec<usize> =
            [0].into_iter().chain(3 + rank..3 + 2 * rank).chain([2]).chain(3..3 + rank).chain([1]).collect();
        let outputs = groups * Dim::product(&phases) * filters;
        let kernel = kernel.permute(&order).reshape([&[outputs], &taps[..], &[depth]].concat());
        let sums = self.x.conv_channels_last(kernel, ConvSpec { slides, ..*self.spec });

        // The axes are the batch, the positions, the groups, the phases and the filters.
        let sums = sums.unflatten(-1, &[&[groups], &phases[..], &[filters]].concat());
        let paired = (0..rank).flat_map(|axis| [1 + axis, rank + 2 + axis]);
        let order: Vec<usize> = [0].into_iter().chain(paired).chain([rank + 1, 2 * rank + 2]).collect();
        sums.permute(&order)
    }
}
