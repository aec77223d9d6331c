//! The functions of the text form: one row each, with how it is built.

use super::function::Call;
use super::{Arity, Attribute, AttributeKind as Kind, Datum, Function, weights};
use crate::{
    Answer, AttentionSpec, BinaryOp, BlockFormat, CompareOp, ConvSpec, DType, Dim, Expr, Op, ReduceOp,
    ReducedDim, Relation, Slide, SortOrder, Span, UnaryOp, View,
};

fn row(
    name: &'static str,
    operands: &'static [&'static str],
    attributes: &[Attribute],
    build: impl for<'g> Fn(&Call<'_, 'g>) -> Expr<'g> + Send + Sync + 'static,
) -> Function {
    Function { name, operands, arity: Arity::Fixed, attributes: attributes.to_vec(), build: Box::new(build) }
}

fn needs(name: &'static str, kind: Kind) -> Attribute {
    Attribute { name, kind, default: None }
}

fn takes(name: &'static str, kind: Kind, default: Datum) -> Attribute {
    Attribute { name, kind, default: Some(default) }
}

fn may(name: &'static str, kind: Kind) -> Attribute {
    takes(name, kind, Datum::Absent)
}

fn axis_or(default: i128) -> Attribute {
    takes("axis", Kind::Axis, Datum::Integer(default))
}

fn count(name: &'static str) -> Attribute {
    takes(name, Kind::Count, Datum::Integer(1))
}

fn flag(name: &'static str) -> Attribute {
    takes(name, Kind::Flag, Datum::Bool(false))
}

pub(super) fn functions() -> Vec<Function> {
    [sources(), pointwise(), movement(), rows(), products()].into_iter().flatten().collect()
}

fn sources() -> Vec<Function> {
    let ty = || needs("type", Kind::Type);
    let weight = [
        ty(),
        may("seed", Kind::Integer),
        may("scale", Kind::Real),
        may("name", Kind::Name),
        may("data", Kind::Name),
    ];
    vec![
        row("constant", &[], &[ty(), needs("elements", Kind::Elements)], weights::constant),
        row("weight", &[], &weight, weights::weight),
        row("iota", &[], &[needs("len", Kind::Size)], |c| c.g.iota(c.size(0))),
        row("size", &[], &[needs("of", Kind::Size)], |c| c.g.size(c.size(0))),
        row("bind_dim", &["count"], &[needs("symbol", Kind::Size)], |c| match c.size(0).as_symbol() {
            Some(symbol) => c.x[0].cast(DType::I64).apply(Op::BindDim(symbol)),
            None => c.g.fail("`symbol` must be the name of a size that `where` declares"),
        }),
    ]
}

fn pointwise() -> Vec<Function> {
    let of = |op: Op, operands| row(op.name(), operands, &[], move |c| c.g.pointwise(op.clone(), c.x));
    let (dtype, format) = ([needs("dtype", Kind::DType)], [needs("format", Kind::Name)]);
    let mut rows: Vec<Function> = UnaryOp::ALL.iter().map(|&op| of(Op::Unary(op), &["x"])).collect();
    rows.extend(BinaryOp::ALL.iter().map(|&op| match op {
        BinaryOp::Pow => row(op.name(), &["a", "b"], &[], |c| c.x[0].pow(c.x[1])),
        _ => of(Op::Binary(op), &["a", "b"]),
    }));
    rows.extend(CompareOp::ALL.iter().map(|&op| of(Op::Compare(op), &["a", "b"])));
    rows.extend([
        row("gt", &["a", "b"], &[], |c| c.x[0].gt(c.x[1])),
        row("ge", &["a", "b"], &[], |c| c.x[0].ge(c.x[1])),
        row("is_nan", &["x"], &[], |c| c.x[0].is_nan()),
        of(Op::Select, &["condition", "if_true", "if_false"]),
        row("cast", &["x"], &dtype, |c| c.x[0].cast(c.dtype(0))),
        row("bitcast", &["x"], &dtype, |c| c.x[0].bitcast(c.dtype(0))),
        row("quantize", &["x"], &format, |c| with_format(c, Expr::quantize)),
        row("dequantize", &["blocks"], &format, |c| with_format(c, Expr::dequantize)),
    ]);
    rows
}

fn movement() -> Vec<Function> {
    let (axis, shape) = (|| needs("axis", Kind::Axis), || needs("shape", Kind::Sizes));
    let swapped =
        [takes("first", Kind::Axis, Datum::Integer(-2)), takes("second", Kind::Axis, Datum::Integer(-1))];
    let span = [
        axis(),
        needs("start", Kind::Size),
        needs("len", Kind::Size),
        takes("step", Kind::Integer, Datum::Integer(1)),
    ];
    let layer = [shape(), needs("strides", Kind::Sizes), takes("offset", Kind::Size, Datum::Integer(0))];
    let window = [axis(), needs("taps", Kind::Size), count("stride"), count("dilation")];
    let concat = row("concat", &["piece"], &[axis_or(0)], |c| c.g.concat(c.integer(0), c.x));
    vec![
        row("reshape", &["x"], &[shape()], |c| c.x[0].reshape(c.sizes(0))),
        row("broadcast", &["x"], &[shape()], |c| c.x[0].broadcast(c.sizes(0))),
        row("permute", &["x"], &[needs("order", Kind::Axes)], |c| {
            let order: Option<Vec<usize>> = c.integers(0).into_iter().map(|axis| c.x[0].axis(axis)).collect();
            order.map_or(c.x[0].placeholder(), |order| c.x[0].permute(&order))
        }),
        row("transpose", &["x"], &swapped, |c| c.x[0].transpose(c.integer(0), c.integer(1))),
        row("unsqueeze", &["x"], &[axis()], |c| c.x[0].unsqueeze(c.integer(0))),
        row("squeeze", &["x"], &[axis()], |c| c.x[0].squeeze(c.integer(0))),
        row("flip", &["x"], &[axis()], |c| c.x[0].flip(c.integer(0))),
        row("slice", &["x"], &span, slice),
        row("windows", &["x"], &window, |c| c.x[0].windows(c.integer(0), c.size(1), c.count(2), c.count(3))),
        row("view", &["x"], &layer, view),
        Function { arity: Arity::LastRepeats, ..concat },
        row("pad", &["x", "fill"], &[needs("before", Kind::Sizes), needs("after", Kind::Sizes)], |c| {
            let (before, after) = (c.sizes(0), c.sizes(1));
            if before.len() != after.len() {
                return c.g.fail("`before` and `after` need one width for each axis");
            }
            c.x[0].pad(&before.into_iter().zip(after).collect::<Vec<_>>(), c.x[1])
        }),
        row("update", &["base", "patch"], &[axis(), needs("start", Kind::Size)], |c| {
            c.x[0].update(c.integer(0), c.size(1), c.x[1])
        }),
        row("gather", &["data", "indices"], &[axis_or(0)], |c| c.x[0].gather(c.integer(0), c.x[1])),
        row("take", &["data", "indices"], &[axis_or(0)], |c| c.x[0].take(c.integer(0), c.x[1])),
        row(
            "scatter",
            &["data", "indices", "updates"],
            &[axis_or(0), may("combine", Kind::Name)],
            |c| match c.name(1).map(ReduceOp::from_name) {
                Some(None) => c.g.fail("`combine` must be `sum`, `prod`, `max` or `min`"),
                combine => c.x[0].scatter_with(c.integer(0), c.x[1], c.x[2], combine.flatten()),
            },
        ),
    ]
}

fn slice<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let (x, axis) = (c.x[0], c.integer(0));
    let span = Span { start: c.size(1), len: c.size(2), step: c.integer(3) as i64 };
    let (presence, last) = (span.len.minimum(1), span.start + (span.len - 1) * span.step);
    let (low, high) = if span.step < 0 { (last, span.start) } else { (span.start, last) };
    // Every run tests that a view stays inside its source, but a view of a view becomes one view
    // of the larger source, so its own limits have to be stated.
    let holds = |margin: Dim| match x.definition() {
        Some((Op::View(_), _)) => c.g.require(Dim::ZERO, Relation::AtMost, margin * presence),
        _ => (margin * presence).at_least(0) != Answer::No,
    };
    if span.step == 0 || !last.is_valid() || !holds(low) || !holds(x.dim(axis) - 1 - high) {
        return x.fail(format!(
            "axis {axis} of {} has no {} elements from {}, {} apart",
            x.ty(),
            span.len,
            span.start,
            span.step
        ));
    }
    x.slice_span(axis, span)
}

fn view<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let (shape, strides) = (c.sizes(0), c.sizes(1));
    if shape.len() != strides.len() {
        return c.g.fail("`strides` needs one stride for each axis of `shape`");
    }
    let view = View::strided(shape, strides, c.size(2));
    let (first, last) = view.top().reach();
    let strays = |margin: Dim| !margin.is_valid() || margin.at_least(0) == Answer::No;
    if Dim::product(view.shape()).at_least(1).is_yes()
        && (strays(first) || strays(c.x[0].ty().element_count() - 1 - last))
    {
        return c.g.fail(format!(
            "this view reads positions {first} to {last}, which are not all in {}",
            c.x[0].ty()
        ));
    }
    c.x[0].view(view)
}

fn rows() -> Vec<Function> {
    let reduced = [may("axes", Kind::Axes), takes("keep", Kind::Flag, Datum::Bool(true))];
    let axes =
        |c: &Call<'_, '_>| if c.is_given(0) { c.integers(0) } else { (0..c.x[0].rank() as isize).collect() };
    let kept = |c: &Call<'_, '_>| if c.flag(1) { ReducedDim::Keep } else { ReducedDim::Drop };
    let norm = [axis_or(-1), takes("epsilon", Kind::Real, 1e-5.into())];
    let mut rows = Vec::new();
    for &op in ReduceOp::ALL {
        rows.push(row(op.name(), &["x"], &reduced, move |c| c.x[0].reduce(op, &axes(c), kept(c))));
        rows.push(row(Op::Scan { op, axis: 0 }.name(), &["x"], &[axis_or(-1)], move |c| {
            c.x[0].scan(op, c.integer(0))
        }));
    }
    rows.extend([
        row("mean", &["x"], &reduced, move |c| c.x[0].mean(&axes(c), kept(c))),
        row("argsort", &["x"], &[axis_or(-1), flag("descending")], |c| {
            c.x[0].argsort(c.integer(0), if c.flag(1) { SortOrder::Descending } else { SortOrder::Ascending })
        }),
        row("softmax", &["x"], &[axis_or(-1)], |c| c.x[0].softmax(c.integer(0))),
        row("log_softmax", &["x"], &[axis_or(-1)], |c| c.x[0].log_softmax(c.integer(0))),
        row("layer_norm", &["x"], &norm, |c| c.x[0].layer_norm(c.integer(0), c.real(1))),
        row("rms_norm", &["x"], &norm, |c| c.x[0].rms_norm(c.integer(0), c.real(1))),
    ]);
    rows
}

fn products() -> Vec<Function> {
    let out = || may("out", Kind::DType);
    let factors = [takes("alpha", Kind::Real, 1.0.into()), takes("beta", Kind::Real, 1.0.into())];
    let (steps, widths) = (|name| may(name, Kind::Counts), |name| may(name, Kind::Sizes));
    let slides =
        [steps("strides"), steps("dilations"), widths("before"), widths("after"), count("groups"), out()];
    let spec = [may("scale", Kind::Real), flag("causal"), flag("zero_nan_rows"), flag("mask_fills")];
    vec![
        row("matmul", &["a", "b"], &[out()], |c| c.x[0].matmul_to(c.x[1], c.dtype(0))),
        row("bmm", &["a", "b"], &[out()], |c| c.x[0].matmul_to(c.x[1], c.dtype(0))),
        row("addmm", &["bias", "a", "b"], &factors, |c| c.x[0].addmm(c.x[1], c.x[2], c.real(0), c.real(1))),
        row("baddbmm", &["bias", "a", "b"], &factors, |c| {
            c.x[0].baddbmm(c.x[1], c.x[2], c.real(0), c.real(1))
        }),
        row("conv", &["x", "w"], &slides, conv),
        Function {
            arity: Arity::LastOptional,
            ..row("attention", &["q", "k", "v", "mask"], &spec, attention)
        },
    ]
}

fn conv<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let rank = c.x[0].rank().saturating_sub(2);
    let list = |at: usize, default: Dim| if c.is_given(at) { c.sizes(at) } else { vec![default; rank] };
    let lists = [list(0, Dim::ONE), list(1, Dim::ONE), list(2, Dim::ZERO), list(3, Dim::ZERO)];
    if lists.iter().any(|list| list.len() != rank) {
        return c.g.fail(format!(
            "`strides`, `dilations`, `before` and `after` need one item for each of {rank} axes"
        ));
    }
    let step = |dim: Dim| dim.as_const().map_or(0, |step| step as usize);
    let slide = |i: usize| Slide {
        stride: step(lists[0][i]),
        dilation: step(lists[1][i]),
        pad: (lists[2][i], lists[3][i]),
    };
    c.x[0].conv_channels_last(
        c.x[1],
        ConvSpec { slides: (0..rank).map(slide).collect(), groups: c.count(4), out: c.dtype(5) },
    )
}

fn attention<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let scale = match c.x[0].dim(-1).as_const() {
        _ if c.is_given(0) => c.real(0),
        Some(depth) => 1.0 / (depth as f64).sqrt(),
        None => return c.g.fail("`attention` needs `scale` when the number of features is symbolic"),
    };
    let spec = AttentionSpec::new(scale).causal(c.flag(1)).zero_nan_rows(c.flag(2)).mask_fills(c.flag(3));
    c.x[0].attention(c.x[1], c.x[2], c.x.get(3).copied(), spec)
}

fn with_format<'g>(c: &Call<'_, 'g>, convert: fn(Expr<'g>, BlockFormat) -> Expr<'g>) -> Expr<'g> {
    let format = BlockFormat::ALL.iter().find(|format| Some(format.name()) == c.name(0));
    format.map_or_else(|| c.g.fail("`format` must be `q8_0` or `q4_0`"), |&format| convert(c.x[0], format))
}
