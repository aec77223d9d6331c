//! Convolution, pooling and batch normalisation.

use super::products::unless_same;
use super::*;
use crate::builder::expand::{PadCount, PoolAxis, Rounding};
use crate::registry::reading::ReadOp;
use crate::{ConvSpec, Slide};

const CONVS: &[&str] = &[
    "conv(image, filters, before = [1, 1], after = [1, 1])",
    "conv(image, depthwise, [1, 2], [2, 1], [1, 0], [0, 1], groups = 4)",
];
const BY_WEIGHTS: &[&str] = &[
    "conv(image, weight(T[18, 3, 3, 4], seed = 1))",
    "conv(image, weight(T[5, 1, 1, 4], seed = 1), [2, 2])",
];

const TRANSPOSED: &[&str] = &[
    "conv_transposed(image, permute(filters, [3, 0, 1, 2]), [2, 2], before = [1, 0], after = [0, 1])",
    "conv_transposed(image, permute(depthwise, [0, 3, 1, 2]), [3, 2], [2, 1], groups = 4)",
];

pub(super) fn entries() -> Vec<Function> {
    let of_conv = conv_attributes();
    let read_conv: ReadOp = read!(Op::Conv(spec) | Op::ConvTransposed(spec), first => [
        unless_dense(spec, |slide| slide.stride.into()),
        unless_dense(spec, |slide| slide.dilation.into()),
        unless_dense(spec, |slide| slide.pad.0.into()),
        unless_dense(spec, |slide| slide.pad.1.into()),
        spec.groups,
        unless_same(spec.out, first),
    ]);
    let of_pool = [&[needs("taps", Kind::Counts)], &slide_attributes()[..], &[flag("ceil")]].concat();
    let of_average = [&of_pool[..], &[flag("count_padding")]].concat();
    let biased = &["x", "w", "bias"];
    let normalised = &["x", "gain", "shift", "mean", "variance"];
    vec![
        Function::new("conv", &["x", "w"], &of_conv, |c| {
            convolution(c, |spec| c.x[0].conv_channels_last(c.x[1], spec))
        })
        .op(Fit::Convolution, read_conv)
        .sample(OnEach(Domain::Number, CONVS))
        .sample(On(DType::F32, BY_WEIGHTS)),
        Function::new("conv_transposed", &["x", "w"], &of_conv, |c| {
            convolution(c, |spec| c.x[0].conv_transposed(c.x[1], spec))
        })
        .op(Fit::Convolution, read_conv)
        .sample(OnEach(Domain::Number, TRANSPOSED)),
        Function::new("conv_channels_first", biased, &of_conv, |c| {
            convolution(c, |spec| c.x[0].conv(c.x[1], c.x.get(2).copied(), spec))
        })
        .arity(Arity::LastOptional)
        .expansion("conv_channels_first(f32([[[1, 2, 3]]]), [[[1, 10]]], [100])", "f32([[[121, 132]]])"),
        Function::new("conv_transpose", biased, &of_conv, |c| {
            convolution(c, |spec| c.x[0].conv_transpose(c.x[1], c.x.get(2).copied(), spec))
        })
        .arity(Arity::LastOptional)
        .expansion(
            "conv_transpose(f32([[[1, 2]]]), [[[1, 10, 100]]], strides = [2])",
            "f32([[[1, 10, 102, 20, 200]]])",
        ),
        Function::new("max_pool", &["x"], &of_pool, |c| pooling(c, |axes| c.x[0].max_pool(axes)))
            .expansion("max_pool(f32([[[1, 5, 2, 3, 4]]]), [2], [2], ceil = true)", "f32([[[5, 3, 4]]])"),
        Function::new("max_pool_labels", &["x", "labels"], &of_pool, |c| {
            pooling(c, |axes| c.x[0].max_pool_labels(axes, c.x[1]))
        })
        .expansion("max_pool_labels(f32([[[1, 5, 5]]]), [[[7, 8, 9]]], [2])", "i64([[[8, 8]]])"),
        Function::new("average_pool", &["x"], &of_average, |c| {
            let padding = if c.flag("count_padding") { PadCount::Include } else { PadCount::Exclude };
            pooling(c, |axes| c.x[0].average_pool(axes, padding))
        })
        .expansion(
            "average_pool(f32([[[2, 4]]]), [2], before = [1], count_padding = true)",
            "f32([[[1, 3]]])",
        ),
        Function::new("batch_norm", normalised, &[real("epsilon", 1e-5)], |c| {
            c.x[0].batch_norm([c.x[1], c.x[2], c.x[3], c.x[4]], c.real("epsilon"))
        })
        .expansion("batch_norm(f32([[5, 7]]), [3, 1], [10, 0], [1, 1], [3, 8], 1)", "f32([[16, 2]])"),
    ]
}

fn slide_attributes() -> [Attribute; 4] {
    [
        may("strides", Kind::Counts),
        may("dilations", Kind::Counts),
        may("before", Kind::Sizes),
        may("after", Kind::Sizes),
    ]
}

pub(super) fn conv_attributes() -> Vec<Attribute> {
    [&slide_attributes()[..], &[count("groups"), may("out", Kind::DType)]].concat()
}

/// One field of each slide, unless a convolution that is given none has the same.
fn unless_dense(spec: &ConvSpec, field: fn(&Slide) -> Datum) -> Datum {
    let is_dense = spec.slides.iter().all(|slide| field(slide) == field(&Slide::DENSE));
    if is_dense { Datum::Absent } else { Datum::list(spec.slides.iter().map(field)) }
}

pub(super) fn convolution<'g>(c: &Call<'_, 'g>, build: impl FnOnce(ConvSpec) -> Expr<'g>) -> Expr<'g> {
    match slides(c, "") {
        Ok(slides) => build(ConvSpec { slides, groups: c.count("groups"), out: c.dtype("out") }),
        Err(cause) => c.g.fail(cause),
    }
}

fn pooling<'g>(c: &Call<'_, 'g>, build: impl FnOnce(&[PoolAxis]) -> Expr<'g>) -> Expr<'g> {
    let taps = c.integers("taps");
    let slides = match slides(c, "") {
        Ok(slides) if slides.len() == taps.len() => slides,
        Ok(slides) => return c.g.fail(format!("`taps` needs one item for each of {} axes", slides.len())),
        Err(cause) => return c.g.fail(cause),
    };
    let rounding = if c.flag("ceil") { Rounding::Ceil } else { Rounding::Floor };
    let axis = |(slide, taps): (Slide, isize)| PoolAxis { taps: taps.unsigned_abs(), slide, rounding };
    build(&Vec::from_iter(slides.into_iter().zip(taps).map(axis)))
}

/// How a window moves over each spatial axis of the first operand. The names of the dilations and the padding
/// start with `prefix`.
pub(super) fn slides(c: &Call<'_, '_>, prefix: &str) -> Result<Vec<Slide>, String> {
    let rank = c.x[0].rank().saturating_sub(2);
    let list = |name: &str, default: Dim| if c.is_given(name) { c.sizes(name) } else { vec![default; rank] };
    let strides = list("strides", Dim::ONE);
    let dilations = list(&format!("{prefix}dilations"), Dim::ONE);
    let before = list(&format!("{prefix}before"), Dim::ZERO);
    let after = list(&format!("{prefix}after"), Dim::ZERO);
    if [&strides, &dilations, &before, &after].iter().any(|list| list.len() != rank) {
        return Err(format!(
            "`strides`, `dilations`, `before` and `after` need one item for each of {rank} axes"
        ));
    }
    let step = |dim: Dim| dim.as_const().map_or(0, |step| step as usize);
    let slide = |axis: usize| Slide {
        stride: step(strides[axis]),
        dilation: step(dilations[axis]),
        pad: (before[axis], after[axis]),
    };
    Ok((0..rank).map(slide).collect())
}
