//! The builder's ops that the text form has no function for, by name.

use tensmith::front_end::{ConvSpec, Datum, PadCount, PoolAxis, Rounding, Slide};
use tensmith::{Dim, Expr, ReduceOp, ReducedDim};

/// The op `name`, or `None` if there is none that takes these operands and attributes.
pub fn expand<'g>(name: &str, operands: &[Expr<'g>], attributes: &[Datum]) -> Option<Expr<'g>> {
    Some(match (name, operands, attributes) {
        ("coerce", [x], [shape]) => x.coerce(&sizes(shape)?),
        ("tile", [x], [counts]) => x.tile(&sizes(counts)?),
        ("floor_mod", &[a, b], []) => a.floor_mod(b),
        ("pad_or_crop", &[x, fill], [before, after]) => x.pad_or_crop(&widths(before, after)?, fill),
        ("arg_extreme", [x], [at, op]) => x.arg_extreme(reduction(op)?, axis(at)?, ReducedDim::Keep),
        ("gather_elements", &[x, indices], [at]) => x.gather_elements(axis(at)?, indices),
        ("scatter_elements", &[x, indices, updates], [at, op]) => {
            x.scatter_elements(axis(at)?, indices, updates, reduction(op))
        }
        ("batch_norm", [x, rest @ ..], [epsilon]) => x.batch_norm(rest.try_into().ok()?, epsilon.as_real()?),
        ("conv_channels_first", &[x, w, ref bias @ ..], _) => {
            x.conv(w, bias.first().copied(), convolution(x, attributes)?)
        }
        ("conv_transpose", &[x, w, ref bias @ ..], _) => {
            x.conv_transpose(w, bias.first().copied(), convolution(x, attributes)?)
        }
        ("max_pool", [x], _) => x.max_pool(&pooling(attributes)?),
        ("max_pool_labels", &[x, labels], _) => x.max_pool_labels(&pooling(attributes)?, labels),
        ("average_pool", [x], [windows @ .., Datum::Bool(counts_padding)]) => x.average_pool(
            &pooling(windows)?,
            if *counts_padding { PadCount::Include } else { PadCount::Exclude },
        ),
        _ => return None,
    })
}

fn axis(datum: &Datum) -> Option<isize> {
    datum.as_integer()?.try_into().ok()
}

fn count(datum: &Datum) -> Option<usize> {
    datum.as_integer()?.try_into().ok().filter(|&count| count > 0)
}

fn sizes(datum: &Datum) -> Option<Vec<Dim>> {
    datum.as_list()?.iter().map(Datum::as_size).collect()
}

fn widths(before: &Datum, after: &Datum) -> Option<Vec<(Dim, Dim)>> {
    Some(sizes(before)?.into_iter().zip(sizes(after)?).collect())
}

fn reduction(datum: &Datum) -> Option<ReduceOp> {
    if let Datum::Name(name) = datum { ReduceOp::from_name(name) } else { None }
}

fn slides(attributes: &[Datum]) -> Option<Vec<Slide>> {
    let [strides, dilations, before, after] = attributes else { return None };
    let axes = strides.as_list()?.iter().zip(dilations.as_list()?).zip(widths(before, after)?);
    axes.map(|((stride, dilation), pad)| {
        Some(Slide { stride: count(stride)?, dilation: count(dilation)?, pad })
    })
    .collect()
}

fn convolution(x: Expr<'_>, attributes: &[Datum]) -> Option<ConvSpec> {
    let [moves @ .., groups] = attributes else { return None };
    Some(ConvSpec { slides: slides(moves)?, groups: count(groups)?, out: x.dtype() })
}

fn pooling(attributes: &[Datum]) -> Option<Vec<PoolAxis>> {
    let [moves @ .., taps, Datum::Bool(ceil)] = attributes else { return None };
    let rounding = if *ceil { Rounding::Ceil } else { Rounding::Floor };
    let axes = slides(moves)?.into_iter().zip(taps.as_list()?);
    axes.map(|(slide, taps)| Some(PoolAxis { taps: count(taps)?, slide, rounding })).collect()
}
