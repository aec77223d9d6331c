//! Functions that only map indices. Each is read back from any view that does what it does.

use super::*;
use crate::registry::reading::{Readings, layer_attributes, sizes};
use crate::registry::{Movement, slice_attributes};
use crate::{Answer, Relation, Span, View};

const VIEWS: &[&str] = &[
    "x",
    "transpose(turned)",
    "permute(batch, [2, 0, 1])",
    "flip(gapped, 1)",
    "reshape(transpose(x), [m, n])",
    "repeated",
];

pub(super) fn entries() -> Vec<Function> {
    let shape = || needs("shape", Kind::Sizes);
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
    vec![
        Function::new("reshape", &["x"], &[shape()], |c| c.x[0].reshape(c.sizes("shape")))
            .view(Movement::Reshape, |view, source| {
                at_most_one(view.is_reshape(source).then(|| vec![sizes(view.shape())]))
            }),
        Function::new("broadcast", &["x"], &[shape()], |c| c.x[0].broadcast(c.sizes("shape")))
            .view(Movement::Broadcast, |view, source| {
                at_most_one(view.as_broadcast(source).map(|_| vec![sizes(view.shape())]))
            }),
        Function::new("permute", &["x"], &[needs("order", Kind::Axes)], permute)
            .view(Movement::Permute, |view, source| {
                at_most_one(view.as_permutation(source).map(|order| vec![Datum::list(order)]))
            }),
        Function::new("transpose", &["x"], &swapped, |c| {
            c.x[0].transpose(c.integer("first"), c.integer("second"))
        })
        .view(Movement::Transpose, swaps),
        Function::new("unsqueeze", &["x"], &[axis()], |c| c.x[0].unsqueeze(c.axis()))
            .view(Movement::Unsqueeze, |view, source| unit_axes(view, view.shape(), source)),
        Function::new("squeeze", &["x"], &[axis()], |c| c.x[0].squeeze(c.axis()))
            .view(Movement::Squeeze, |view, source| unit_axes(view, source, view.shape())),
        Function::new("flip", &["x"], &[axis()], |c| c.x[0].flip(c.axis())).view(Movement::Flip, flips),
        Function::new("slice", &["x"], &span, slice).view(Movement::Slice, |view, source| {
            at_most_one(view.as_slice(source).map(|(axis, span)| slice_attributes(axis, span)))
        }),
        Function::new("windows", &["x"], &window, |c| {
            c.x[0].windows(c.axis(), c.size("taps"), c.count("stride"), c.count("dilation"))
        }),
        Function::new("view", &["x"], &layer, strided)
            .view(Movement::Strided, |view, _| at_most_one(view.as_strided().map(layer_attributes)))
            .sample(OnEach(Domain::Any, VIEWS)),
        Function::new("coerce", &["x"], &[shape()], |c| c.x[0].coerce(&c.sizes("shape")))
            .expansion("coerce(i32([[1, 2]]), [1, 2])", "i32([[1, 2]])"),
        Function::new("tile", &["x"], &[needs("repeats", Kind::Sizes)], |c| c.x[0].tile(&c.sizes("repeats")))
            .expansion("tile(i32([[1, 2]]), [2, 2])", "i32([[1, 2, 1, 2], [1, 2, 1, 2]])"),
    ]
}

fn permute<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let x = c.x[0];
    let order: Option<Vec<usize>> = c.integers("order").into_iter().map(|axis| x.axis(axis)).collect();
    order.map_or(x.placeholder(), |order| x.permute(&order))
}

fn slice<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let x = c.x[0];
    let axis = c.axis();
    let span = Span { start: c.size("start"), len: c.size("len"), step: c.integer("step") as i64 };
    let presence = span.len.minimum(1);
    let last = span.start + (span.len - 1) * span.step;
    let (low, high) = if span.step < 0 { (last, span.start) } else { (span.start, last) };
    // Every run tests that a view stays inside its source, but a view of a view becomes one view
    // of the larger source, so its own limits have to be stated.
    let holds = |margin: Dim| match x.definition() {
        Some((Op::View(_), _)) => c.g.require(Dim::ZERO, Relation::AtMost, margin * presence),
        _ => (margin * presence).at_least(0) != Answer::No,
    };
    if span.step == 0 || !last.is_valid() || !holds(low) || !holds(x.dim(axis) - 1 - high) {
        let Span { start, len, step } = span;
        return x.fail(format!("axis {axis} of {} has no {len} elements from {start}, {step} apart", x.ty()));
    }
    x.slice_span(axis, span)
}

fn strided<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    let x = c.x[0];
    let shape = c.sizes("shape");
    let strides = c.sizes("strides");
    if shape.len() != strides.len() {
        return c.g.fail("`strides` needs one stride for each axis of `shape`");
    }
    let view = View::strided(shape, strides, c.size("offset"));
    let (first, last) = view.top().reach();
    let strays = |margin: Dim| !margin.is_valid() || margin.at_least(0) == Answer::No;
    let has_elements = Dim::product(view.shape()).at_least(1).is_yes();
    if has_elements && (strays(first) || strays(x.ty().element_count() - 1 - last)) {
        return c
            .g
            .fail(format!("this view reads positions {first} to {last}, which are not all in {}", x.ty()));
    }
    x.view(view)
}

pub(super) fn at_most_one(reading: Option<Vec<Datum>>) -> Readings {
    reading.into_iter().collect()
}

/// Each pair of axes whose exchange is this view.
fn swaps(view: &View, source: &[Dim]) -> Readings {
    let mut readings = Vec::new();
    for second in 0..source.len() {
        for first in 0..second {
            let mut order: Vec<usize> = (0..source.len()).collect();
            order.swap(first, second);
            let has_the_shape = view.shape().iter().eq(order.iter().map(|&axis| &source[axis]));
            if has_the_shape && View::permutation(source, &order) == *view {
                readings.push(vec![first.into(), second.into()]);
            }
        }
    }
    readings
}

/// Each axis of size 1 without which `long` is `short`, if the view moves no element.
fn unit_axes(view: &View, long: &[Dim], short: &[Dim]) -> Readings {
    let is_the_difference = |&axis: &usize| {
        long[axis] == Dim::ONE && [&long[..axis], &long[axis + 1..]].concat() == short && view.is_contiguous()
    };
    (0..long.len()).filter(is_the_difference).map(|axis| vec![axis.into()]).collect()
}

/// Each axis whose reversal is this view.
fn flips(view: &View, source: &[Dim]) -> Readings {
    let is_reversed = |&axis: &usize| {
        let backwards = Span { start: source[axis] - 1, len: source[axis], step: -1 };
        View::slice(source, axis, backwards) == *view
    };
    (0..source.len()).filter(is_reversed).map(|axis| vec![axis.into()]).collect()
}
