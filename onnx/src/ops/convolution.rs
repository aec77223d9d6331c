//! Convolutions and poolings.

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::builder::expand::{Edge, Filter, PadCount, PoolAxis, Rounding};
use tensmith_ir::{ConvSpec, DType, Dim, Expr, Slide};

use super::{Row, many, one};
use crate::import::{Node, Result, Sign};

const MOST_WRITTEN_OUT_TAPS: i64 = 8;

pub const OPS: &[Row] = &[
    one("AveragePool", 1, |n| average_pool(n, n.input(0))),
    many("CausalConvWithState", 27, causal_conv),
    one("Col2Im", 18, col2im),
    one("Conv", 1, conv),
    one("ConvTranspose", 1, conv_transpose),
    one("DeformConv", 19, deform_conv),
    one("GlobalAveragePool", 1, |n| Ok(n.input(0).mean(&spatial_axes(n.input(0)), Keep))),
    one("GlobalLpPool", 2, |n| Ok(n.input(0).lp_norm(exponent(n), &spatial_axes(n.input(0)), Keep))),
    one("GlobalMaxPool", 1, |n| Ok(n.input(0).max(&spatial_axes(n.input(0)), Keep))),
    one("LpPool", 2, |n| Ok(n.input(0).lp_pool(&pool_axes(n, n.input(0))?, exponent(n)))),
    many("MaxPool", 1, max_pool),
    one("MaxUnpool", 9, max_unpool),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Explicit,
    Valid,
    SameUpper,
    SameLower,
}

impl AutoPad {
    fn of(n: &Node<'_, '_>) -> AutoPad {
        use AutoPad::*;
        n.choice(
            "auto_pad",
            &[("NOTSET", Explicit), ("VALID", Valid), ("SAME_UPPER", SameUpper), ("SAME_LOWER", SameLower)],
        )
    }

    fn is_same(self) -> bool {
        matches!(self, AutoPad::SameUpper | AutoPad::SameLower)
    }

    /// The padding before and after.
    fn split(self, total: Dim) -> (Dim, Dim) {
        let half = total.floor_div(2);
        if self == AutoPad::SameUpper { (half, total - half) } else { (total - half, half) }
    }
}

pub fn spatial_axes(x: Expr<'_>) -> Vec<isize> {
    (2..x.rank() as isize).collect()
}

fn spatial_sizes(x: Expr<'_>) -> Vec<Dim> {
    x.shape().into_iter().skip(2).collect()
}

fn exponent(n: &Node<'_, '_>) -> f64 {
    n.int("p").unwrap_or(2) as f64
}

fn span(taps: Dim, slide: &Slide) -> Dim {
    (taps - 1) * slide.dilation + 1
}

fn per_axis(n: &Node<'_, '_>, name: &str, len: usize, default: usize) -> Result<Vec<usize>> {
    let values = n.counts(name).filter(|values| !values.is_empty()).unwrap_or(vec![default; len]);
    ensure!(n, values.len() == len, "its `{name}` must have {len} entries, not {}", values.len());
    ensure!(n, values.iter().all(|&value| value >= default), "its `{name}` cannot hold 0");
    Ok(values)
}

/// The strides, dilations and explicit pads of `rank` axes.
fn stated_slides(n: &Node<'_, '_>, rank: usize) -> Result<Vec<Slide>> {
    let (strides, dilations) = (per_axis(n, "strides", rank, 1)?, per_axis(n, "dilations", rank, 1)?);
    let pads = per_axis(n, "pads", 2 * rank, 0)?;
    let slide = |at: usize| Slide {
        stride: strides[at],
        dilation: dilations[at],
        pad: (pads[at].into(), pads[rank + at].into()),
    };
    Ok((0..rank).map(slide).collect())
}

fn padded_slides(n: &Node<'_, '_>, x: Expr<'_>, taps: &[Dim]) -> Result<Vec<Slide>> {
    ensure!(n, x.rank() == taps.len() + 2, "a window of {} axes does not fit {}", taps.len(), x.ty());
    let (mut slides, auto) = (stated_slides(n, taps.len())?, AutoPad::of(n));
    for ((slide, &taps), size) in slides.iter_mut().zip(taps).zip(spatial_sizes(x)) {
        if auto.is_same() {
            let reach = (size.ceil_div(slide.stride) - 1) * slide.stride + span(taps, slide);
            slide.pad = auto.split((reach - size).maximum(0));
        } else if auto == AutoPad::Valid {
            slide.pad = Slide::DENSE.pad;
        }
    }
    Ok(slides)
}

/// The window of a convolution. The weights decide it, and the attribute must agree.
fn kernel(n: &Node<'_, '_>, weights: Expr<'_>) -> Result<Vec<Dim>> {
    let (taps, stated) = (spatial_sizes(weights), n.ints("kernel_shape").unwrap_or_default());
    let agrees =
        taps.iter().zip(&stated).all(|(taps, &stated)| taps.as_const().is_none_or(|taps| taps == stated));
    ensure!(n, agrees, "its kernel_shape {stated:?} is not that of its weights, {}", weights.ty());
    Ok(taps)
}

pub fn conv_spec(n: &Node<'_, '_>, x: Expr<'_>, weights: Expr<'_>, out: DType) -> Result<ConvSpec> {
    Ok(ConvSpec { slides: padded_slides(n, x, &kernel(n, weights)?)?, groups: groups(n, weights)?, out })
}

fn groups(n: &Node<'_, '_>, weights: Expr<'_>) -> Result<usize> {
    let groups = n.count("group").unwrap_or(1);
    n.divisible(weights.dim(0), groups.into())?;
    Ok(groups)
}

pub fn conv<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, weights) = (n.input(0), n.input(1));
    Ok(x.conv(weights, n.optional(2), conv_spec(n, x, weights, x.dtype())?))
}

fn conv_transpose<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, weights, auto) = (n.input(0), n.input(1), AutoPad::of(n));
    let taps = kernel(n, weights)?;
    let (mut slides, extras) = (stated_slides(n, taps.len())?, per_axis(n, "output_padding", taps.len(), 0)?);
    // Some exporters put the batch and the channels first.
    let wanted = n.counts("output_shape").unwrap_or_default();
    let wanted = wanted.len().checked_sub(taps.len()).map(|skipped| &wanted[skipped..]);
    for (at, (slide, size)) in slides.iter_mut().zip(spatial_sizes(x)).enumerate() {
        let full = (size - 1) * slide.stride + span(taps[at], slide) + extras[at];
        if let Some(target) =
            wanted.map(|sizes| Dim::from(sizes[at])).or(auto.is_same().then(|| size * slide.stride))
        {
            let (before, _) = auto.split((full - target).maximum(0));
            slide.pad = (before, full - target - before);
        }
        slide.pad.1 = slide.pad.1 - extras[at];
    }
    Ok(x.conv_transpose(
        weights,
        n.optional(2),
        ConvSpec { slides, groups: groups(n, weights)?, out: x.dtype() },
    ))
}

fn causal_conv<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, weights) = (n.input(0), n.input(1));
    let ([_, channels, length], slide) =
        (n.shape(x)?, Slide { dilation: n.count("dilation").unwrap_or(1), ..Slide::DENSE });
    let history = span(weights.dim(2), &slide) - 1;
    let joined = n
        .optional(3)
        .map_or_else(|| x.pad_axis(2, history, 0, x.scalar_like(0.0)), |past| n.g.concat(2, &[past, x]));
    let y = match weights.dim(2).as_const() {
        // These terms fuse in the layout that the input has, where a convolution wants the channels last.
        Some(taps @ 1..=MOST_WRITTEN_OUT_TAPS) => joined.widely(|joined| {
            let weights = weights.coerce(&[channels, Dim::ONE, taps.into()]).widen();
            let term =
                |tap: i64| joined.slice(2, Dim::from(tap) * slide.dilation, length) * weights.at(2, tap);
            let sum = (1..taps).fold(term(0), |sum, tap| sum + term(tap));
            n.optional(2).map_or(sum, |bias| sum + bias.widen().aligned_with(sum, 1))
        }),
        _ => joined.conv(
            weights,
            n.optional(2),
            ConvSpec { slides: vec![slide], groups: n.fixed(channels)?, out: x.dtype() },
        ),
    };
    let is_gated = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)]);
    Ok(vec![if is_gated { y.silu() } else { y }, joined.slice(2, length, history)])
}

fn deform_conv<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, weights, offsets) = (n.input(0), n.input(1), n.input(2));
    let ConvSpec { slides, groups, .. } = conv_spec(n, x, weights, x.dtype())?;
    let (batch, sets, rank) = (x.dim(0), Dim::from(n.count("offset_group").unwrap_or(1)), slides.len());
    let (taps, places) = (spatial_sizes(weights), spatial_sizes(offsets));
    let (tap_count, place_count) = (Dim::product(&taps), Dim::product(&places));
    let offsets = offsets.widen().reshape([batch * sets, tap_count, rank.into(), place_count]);
    let grid = n.g.size(0).broadcast([&taps[..], &places].concat());
    let coordinate = |(axis, slide): (isize, &Slide)| {
        let regular = grid.positions(axis) * Dim::from(slide.dilation)
            + grid.positions(rank as isize + axis) * Dim::from(slide.stride);
        (regular - slide.pad.0).broadcast(grid.shape()).flatten().cast(offsets.dtype())
            + offsets.at(2, axis as i64).flatten_from(1)
    };
    let images = x.reshape([&[batch * sets, x.dim(1).floor_div(sets)], &spatial_sizes(x)[..]].concat());
    let mut columns =
        images.sample(&(0..).zip(&slides).map(coordinate).collect::<Vec<_>>(), Filter::Linear, Edge::Zero);
    if let Some(mask) = n.optional(4) {
        columns = columns * mask.reshape([batch * sets, Dim::ONE, tap_count * place_count]);
    }
    let (groups, depth) = (Dim::from(groups), weights.dim(1) * tap_count);
    let matrices = weights.reshape([groups, weights.dim(0).floor_div(groups), depth]);
    let y = matrices.matmul(columns.reshape([batch, groups, depth, place_count]));
    let y = y.reshape([&[batch, weights.dim(0)], &places[..]].concat());
    Ok(n.optional(3).map_or(y, |bias| y + bias.aligned_with(y, 1)))
}

fn col2im<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (image, block) = (n.sizes(n.input(1), Sign::Unsigned)?, n.sizes(n.input(2), Sign::Unsigned)?);
    ensure!(n, image.len() == block.len(), "its image and its block differ in rank");
    Ok(n.input(0).col2im(&image, &block, &stated_slides(n, image.len())?))
}

/// The windows that the attributes state.
fn stated_windows(n: &Node<'_, '_>, x: Expr<'_>) -> Result<Vec<PoolAxis>> {
    let taps = n.required("kernel_shape", Node::counts)?;
    let slides = padded_slides(n, x, &taps.iter().map(|&taps| taps.into()).collect::<Vec<_>>())?;
    let rounding = if rounds_up(n) { Rounding::Ceil } else { Rounding::Floor };
    Ok(taps.into_iter().zip(slides).map(|(taps, slide)| PoolAxis { taps, slide, rounding }).collect())
}

fn rounds_up(n: &Node<'_, '_>) -> bool {
    n.flag("ceil_mode") && !AutoPad::of(n).is_same()
}

/// The windows that pool `x`. Where the standard leaves them open, they are those of ONNX Runtime.
fn pool_axes(n: &Node<'_, '_>, x: Expr<'_>) -> Result<Vec<PoolAxis>> {
    let auto = AutoPad::of(n);
    let mut axes = stated_windows(n, x)?;
    for (axis, size) in axes.iter_mut().zip(spatial_sizes(x)) {
        let slide = &mut axis.slide;
        let span = span(axis.taps.into(), slide);
        if auto.is_same() && span.at_most(Dim::from(slide.stride) - 2).is_yes() {
            // The windows may not reach the end, and then about half of what they miss is skipped first.
            let missed = size - (size.ceil_div(slide.stride) - 1) * slide.stride - span;
            let shared = if auto == AutoPad::SameUpper { missed } else { missed - 1 };
            slide.pad.0 = slide.pad.0 - shared.maximum(0).floor_div(2);
        } else if !auto.is_same() && axis.rounding == Rounding::Floor && slide.stride > 1 {
            // The count rounds toward zero, so an input that is a little shorter than a window has one.
            if !n.guess_nonnegative(size + slide.pad.0 + slide.pad.1 - span) {
                axis.rounding = Rounding::Ceil;
            }
        }
    }
    Ok(axes)
}

pub fn average_pool<'g>(n: &Node<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let padding = if n.flag("count_include_pad") { PadCount::Include } else { PadCount::Exclude };
    let axes = pool_axes(n, x)?;
    // PyTorch, which has no dilated average, settles the divisor of the other windows that stick out.
    let is_disputed = |axis: &PoolAxis| rounds_up(n) && axis.slide.dilation > 1;
    ensure!(
        n,
        padding == PadCount::Exclude || !axes.iter().any(is_disputed),
        "with dilations, ceil_mode and count_include_pad, the standard and ONNX Runtime disagree on the \
         divisor\nhelp: pad the input explicitly, and turn ceil_mode off"
    );
    Ok(x.average_pool(&axes, padding))
}

fn max_pool<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axes, is_column_major) = (n.input(0), pool_axes(n, n.input(0))?, n.flag("storage_order"));
    let mut results = vec![x.max_pool(&axes)];
    if n.wants(1) {
        let mut order: Vec<usize> = (0..x.rank()).collect();
        if is_column_major {
            order[2..].reverse();
        }
        let positions = n.g.iota(x.ty().element_count()).reshape(x.permute(&order).shape()).permute(&order);
        results.push(x.max_pool_labels(&axes, positions));
    }
    Ok(results)
}

fn max_unpool<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axes) = (n.input(0), stated_windows(n, n.input(0))?);
    let full = |(size, PoolAxis { taps, slide, .. }): (Dim, PoolAxis)| {
        (size - 1) * slide.stride + taps - slide.pad.0 - slide.pad.1
    };
    let shape = match n.optional(2) {
        Some(shape) => n.sizes(shape, Sign::Unsigned)?,
        None => {
            [x.dim(0), x.dim(1)].into_iter().chain(spatial_sizes(x).into_iter().zip(axes).map(full)).collect()
        }
    };
    let zeros = x.scalar_like(0.0).broadcast([Dim::product(&shape)]);
    Ok(zeros.scatter(0, n.input(1).flatten(), x.flatten()).reshape(shape))
}
