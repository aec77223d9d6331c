//! The functions that rules have beyond those of programs.

use super::views::at_most_one;
use super::*;
use crate::registry::reading::Readings;
use crate::registry::{Language, Movement};
use crate::{BinaryOp, Layer, Scalar, UnaryOp, View, contiguous_strides};

/// The longest axis that is searched for repeats.
const REPEAT_LIMIT: i64 = 4096;

pub(super) fn entries() -> Vec<Function> {
    let layout = [needs("layout", Kind::View)];
    let unary_op = [among(needs("op", Kind::Name), UnaryOp::ALL.iter().map(|op| op.name()))];
    let binary_op = [among(needs("op", Kind::Name), BinaryOp::ALL.iter().map(|op| op.name()))];
    let entries = [
        Function::new("unary", &["x"], &unary_op, unary).covering(
            |op| matches!(op, Op::Unary(_)),
            Fit::Elementwise,
            read!(Op::Unary(function) => [function.name()]),
        ),
        Function::new("binary", &["a", "b"], &binary_op, binary).covering(
            |op| matches!(op, Op::Binary(_)),
            Fit::Elementwise,
            read!(Op::Binary(function) => [function.name()]),
        ),
        // A run spans several nodes, so the matcher reads it.
        Function::new("pointwise", &["x"], &[needs("f", Kind::Run)], pointwise).covering(
            Op::is_pointwise,
            Fit::Elementwise,
            |_, _| Vec::new(),
        ),
        Function::new("viewed", &["x"], &layout, |c| c.x[0].view(c.view("layout").clone()))
            .view(Movement::Any, |view, _| vec![vec![Datum::View(view.clone())]]),
        Function::new("rows", &["x"], &layout, |c| {
            c.x[0].view(with_rows_of(c.view("layout"), c.x[0].dim(-1)))
        })
        .view(Movement::Rows, |view, source| {
            at_most_one(row_picks(view, source).map(|picks| vec![Datum::View(picks)]))
        }),
        Function::new("diagonal", &["x"], &[], |c| match diagonal(&c.x[0].shape()) {
            Some(view) => c.x[0].view(view),
            None => c.x[0].fail(format!("{} is not a matrix", c.x[0].ty())),
        })
        .view(Movement::Strided, |view, source| {
            at_most_one(diagonal(source).filter(|x| x == view).map(|_| Vec::new()))
        }),
        Function::new("once", &["x"], &layout, |c| c.x[0].view(without_repeats(c.view("layout"), None))),
        Function::new("rows_once", &["x"], &layout, |c| {
            let layout = c.view("layout");
            c.x[0].view(without_repeats(layout, layout.shape().len().checked_sub(1)))
        }),
        Function::new("terms", &["x"], &[needs("axes", Kind::Axes)], |c| {
            let sizes: Vec<Dim> = c.integers("axes").into_iter().map(|axis| c.x[0].dim(axis)).collect();
            c.g.size(Dim::product(&sizes)).cast(c.x[0].dtype().widened())
        }),
        Function::new("widen", &["x"], &[], |c| c.x[0].widen()),
        Function::new("repeat", &["x"], &[axis(), needs("times", Kind::Count)], |c| {
            along_axis(c, |shape, axis| repeated(shape, axis, c.size("times")))
        })
        .view(Movement::Repeat, repeating_axes),
        Function::new("unflatten", &["x"], &[axis(), needs("parts", Kind::Count)], |c| {
            let parts = c.size("parts");
            c.x[0].unflatten(c.axis(), &[parts, c.x[0].dim(c.axis()).floor_div(parts)])
        }),
        Function::new("like", &["number", "other"], &[], |c| c.x[0]),
        Function::new("least", &["x"], &[], |c| c.g.apply(Op::Scalar(Scalar::least(c.x[0].dtype())), &[])),
        Function::new("line", &["x"], &[axis()], |c| {
            along_axis(c, |shape, axis| {
                View::strided(vec![shape[axis]], vec![contiguous_strides(shape)[axis]], Dim::ZERO)
            })
        }),
    ];
    let mut entries = Vec::from(entries);
    entries.iter_mut().for_each(|entry| entry.language = Language::Rules);
    entries
}

fn unary<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    match c.name("op").and_then(UnaryOp::from_name) {
        Some(op) => c.x[0].apply(Op::Unary(op)),
        None => c.x[0].fail(format!("`{}` is not a function of one element", c.value("op"))),
    }
}

fn binary<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    match c.name("op").and_then(BinaryOp::from_name) {
        Some(op) => c.g.pointwise(Op::Binary(op), c.x),
        None => c.x[0].fail(format!("`{}` is not a function of two elements", c.value("op"))),
    }
}

fn pointwise<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let Datum::Run(run) = c.value("f") else { unreachable!("the attribute is a run") };
    run.apply(c.x[0])
}

/// The diagonal of the last two axes of `source`.
fn diagonal(source: &[Dim]) -> Option<View> {
    let [batch @ .., rows, columns] = source else { return None };
    let strides = [&contiguous_strides(source)[..batch.len()], &[*columns + 1]].concat();
    Some(View::strided([batch, &[rows.minimum(*columns)]].concat(), strides, Dim::ZERO))
}

/// The view with size 1 on each axis that repeats, except `kept`.
fn without_repeats(view: &View, kept: Option<usize>) -> View {
    let Layer { shape, strides, .. } = view.top();
    let size =
        |axis: usize| if strides[axis] == Dim::ZERO && Some(axis) != kept { Dim::ONE } else { shape[axis] };
    view.then(&View::strided((0..shape.len()).map(size).collect(), contiguous_strides(shape), Dim::ZERO))
}

/// The view that is made from the operand's shape and the axis, counted from the front.
fn along_axis<'g>(c: &Call<'_, 'g>, view: impl Fn(&[Dim], usize) -> View) -> Expr<'g> {
    let x = c.x[0];
    x.axis(c.axis()).map_or(x.placeholder(), |axis| x.view(view(&x.shape(), axis)))
}

/// The view that picks whole rows of `width` as `picks` picks elements.
fn with_rows_of(picks: &View, width: Dim) -> View {
    let layers = picks.layers().iter().map(|layer| {
        let strides = layer.strides.iter().map(|&stride| stride * width).chain([Dim::ONE]);
        View::strided([&layer.shape[..], &[width]].concat(), strides.collect(), layer.offset * width)
    });
    layers.reduce(|below, above| below.then(&above)).expect("a view has a layer")
}

/// Each element along `axis` of `source`, `times` times in a row.
fn repeated(source: &[Dim], axis: usize, times: Dim) -> View {
    let mut spread = source.to_vec();
    spread.insert(axis + 1, times);
    let mut strides = contiguous_strides(source);
    strides.insert(axis + 1, Dim::ZERO);
    let mut shape = source.to_vec();
    shape[axis] = shape[axis] * times;
    View::strided(spread, strides, Dim::ZERO).then(&View::contiguous(&shape))
}

fn repeating_axes(view: &View, _: &[Dim]) -> Readings {
    let reading = |axis: usize| Some(vec![axis.into(), repeats(view, axis)?.into()]);
    (0..view.shape().len()).filter_map(reading).collect()
}

/// How the view picks rows, if it keeps the last axis of `source` whole and last.
fn row_picks(view: &View, source: &[Dim]) -> Option<View> {
    let (&width, Layer { shape, strides, offset }) = (source.last()?, view.as_strided()?);
    let leading = shape.len().checked_sub(1).filter(|_| width != Dim::ZERO)?;
    let strides = strides[..leading].iter().map(|stride| stride.exact_div(width)).collect::<Option<_>>()?;
    let picks = View::strided(shape[..leading].to_vec(), strides, offset.exact_div(width)?);
    (with_rows_of(&picks, width) == *view).then_some(picks)
}

/// The greatest number of times, if above 1, that each element along `axis` comes in a row.
fn repeats(view: &View, axis: usize) -> Option<Dim> {
    let size = view.shape()[axis].as_const().filter(|&size| size <= REPEAT_LIMIT && view.repeats())?;
    (2..=size).rev().filter(|times| size % times == 0).map(Dim::from).find(|&times| {
        let mut split = view.shape().to_vec();
        split.splice(axis..=axis, [Dim::from(size).floor_div(times), times]);
        view.then(&View::contiguous(&split)).top().strides[axis + 1] == Dim::ZERO
    })
}
