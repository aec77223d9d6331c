//! Spells an op as a call, which is the inverse of building one.

use super::{Datum, Function};
use crate::{Dim, Layer, Op, Slide, SortOrder, Type, View};

/// A function with a value for each of its attributes. `Absent` is what the function would work out.
pub type Described = (&'static Function, Vec<Datum>);

fn call(name: &str, attributes: Vec<Datum>) -> Described {
    (Function::named(name).expect("every op has a function"), attributes)
}

fn sizes(dims: &[Dim]) -> Datum {
    Datum::list(dims.iter().copied())
}

/// The call that builds `op`, whose first operand has the type `source`. Inputs, constants, control
/// flow and views of several layers are not one call.
pub fn describe(op: &Op, source: Option<&Type>) -> Option<Described> {
    let unless_same =
        |out| if source.is_some_and(|ty| ty.dtype == out) { Datum::Absent } else { Datum::DType(out) };
    let attributes = match op {
        Op::Input(_) | Op::Scalar(_) | Op::Constant(_) | Op::If(_) | Op::Loop(_) | Op::Result { .. } => {
            return None;
        }
        Op::View(view) => return describe_view(view, &source?.shape),
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select => vec![],
        Op::Iota(dim) | Op::Size(dim) => vec![(*dim).into()],
        Op::BindDim(symbol) => vec![Datum::Size((*symbol).into())],
        Op::Cast(dtype) | Op::Bitcast(dtype) => vec![Datum::DType(*dtype)],
        Op::Dequantize(format) => vec![Datum::Name(format.name().into())],
        Op::Reduce { axes, .. } | Op::Mean { axes } => {
            vec![Datum::list(axes.iter().copied()), Datum::Bool(true)]
        }
        Op::Scan { axis, .. }
        | Op::Gather { axis }
        | Op::Concat { axis }
        | Op::Softmax { axis }
        | Op::LogSoftmax { axis } => {
            vec![(*axis).into()]
        }
        Op::ArgSort { axis, order } => vec![(*axis).into(), Datum::Bool(*order == SortOrder::Descending)],
        Op::Scatter { axis, combine } => {
            vec![(*axis).into(), combine.map_or(Datum::Absent, |op| Datum::Name(op.name().into()))]
        }
        Op::Pad { widths } => vec![
            Datum::list(widths.iter().map(|width| width.0)),
            Datum::list(widths.iter().map(|width| width.1)),
        ],
        Op::Update { axis, start } => vec![(*axis).into(), (*start).into()],
        Op::LayerNorm { axis, epsilon } | Op::RmsNorm { axis, epsilon } => {
            vec![(*axis).into(), Datum::Float(*epsilon)]
        }
        Op::MatMul { out } => vec![unless_same(*out)],
        Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => {
            vec![Datum::Float(*alpha), Datum::Float(*beta)]
        }
        Op::Attention(spec) => {
            let flags = [spec.causal, spec.zero_nan_rows, spec.mask_fills].map(Datum::Bool);
            [Datum::Float(spec.scale)].into_iter().chain(flags).collect()
        }
        Op::Conv(spec) => {
            let fields: [fn(&Slide) -> Datum; 4] =
                [|s| s.stride.into(), |s| s.dilation.into(), |s| s.pad.0.into(), |s| s.pad.1.into()];
            let list = |field: fn(&Slide) -> Datum| match spec
                .slides
                .iter()
                .all(|slide| field(slide) == field(&Slide::DENSE))
            {
                true => Datum::Absent,
                false => Datum::list(spec.slides.iter().map(field)),
            };
            fields.into_iter().map(list).chain([spec.groups.into(), unless_same(spec.out)]).collect()
        }
    };
    Some(call(op.name(), attributes))
}

fn describe_view(view: &View, source: &[Dim]) -> Option<Described> {
    Some(if view.is_reshape(source) {
        call("reshape", vec![sizes(view.shape())])
    } else if view.as_broadcast(source).is_some() {
        call("broadcast", vec![sizes(view.shape())])
    } else if let Some(order) = view.as_permutation(source) {
        call("permute", vec![Datum::list(order)])
    } else if let Some((axis, span)) = view.as_slice(source) {
        call("slice", vec![axis.into(), span.start.into(), span.len.into(), Datum::Integer(span.step.into())])
    } else {
        describe_layer(view.as_strided()?)
    })
}

pub(super) fn describe_layer(layer: &Layer) -> Described {
    call("view", vec![sizes(&layer.shape), sizes(&layer.strides), layer.offset.into()])
}
