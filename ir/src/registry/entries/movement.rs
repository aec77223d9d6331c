//! Functions that copy elements to other places: joins, pads, gathers and scatters.

use super::*;
use crate::ReduceOp;

const CONCATS: &[&str] = &["concat(x, column, transpose(turned), axis = 1)", "concat(x, repeated, axis = 0)"];
const PADS: &[&str] = &["pad(x, 1, [0, 2], [0, 1])", "pad(transpose(turned), 0, [1, 0], [2, 3])"];
const UPDATES: &[&str] = &["update(table, x, 1, 1)", "update(table, column, 1, n / 2)"];
const SCATTERS: &[&str] = &[
    "scatter(table, indices, broadcast(column, [m, 7]), 1)",
    "scatter(table, indices, broadcast(column, [m, 7]), 1, max)",
];

pub(super) fn entries() -> Vec<Function> {
    let widths = [needs("before", Kind::Sizes), needs("after", Kind::Sizes)];
    let indexed = &["data", "indices"];
    let scattered = &["data", "indices", "updates"];
    let combined = [axis_or(0), among(may("combine", Kind::Name), ReduceOp::ALL.iter().map(|op| op.name()))];
    vec![
        Function::new("concat", &["piece"], &[axis_or(0)], |c| c.g.concat(c.axis(), c.x))
            .arity(Arity::LastRepeats)
            .op(Fit::Concat, read!(Op::Concat { axis } => [*axis]))
            .sample(OnEach(Domain::Any, CONCATS)),
        Function::new("pad", &["x", "fill"], &widths, |c| {
            with_widths(c, |widths| c.x[0].pad(widths, c.x[1]))
        })
        .op(
            Fit::Pad,
            read!(Op::Pad { widths } => [
                Datum::list(widths.iter().map(|width| width.0)),
                Datum::list(widths.iter().map(|width| width.1)),
            ]),
        )
        .sample(OnEach(Domain::Any, PADS)),
        Function::new("pad_or_crop", &["x", "fill"], &widths, |c| {
            with_widths(c, |widths| c.x[0].pad_or_crop(widths, c.x[1]))
        })
        .expansion("pad_or_crop(i32([1, 2, 3]), 9, [-1], [2])", "i32([2, 3, 9, 9])"),
        Function::new("update", &["base", "patch"], &[axis(), needs("start", Kind::Size)], |c| {
            c.x[0].update(c.axis(), c.size("start"), c.x[1])
        })
        .op(Fit::Update, read!(Op::Update { axis, start } => [*axis, *start]))
        .sample(OnEach(Domain::Any, UPDATES)),
        Function::new("gather", indexed, &[axis_or(0)], |c| c.x[0].gather(c.axis(), c.x[1]))
            .op(Fit::Gather, read!(Op::Gather { axis } => [*axis]))
            .sample(OnEach(Domain::Any, &["gather(table, indices, 1)", "take(table, picks, 1)"])),
        Function::new("take", indexed, &[axis_or(0)], |c| c.x[0].take(c.axis(), c.x[1])),
        Function::new("gather_elements", indexed, &[axis_or(0)], |c| {
            c.x[0].gather_elements(c.axis(), c.x[1])
        })
        .expansion("gather_elements(i32([[1, 2], [3, 4]]), [[1, 0, 1]], 1)", "i32([[2, 1, 2]])"),
        Function::new("scatter", scattered, &combined, |c| {
            with_combine(c, |combine| c.x[0].scatter_with(c.axis(), c.x[1], c.x[2], combine))
        })
        .op(Fit::Scatter, read!(Op::Scatter { axis, combine } => [*axis, combine.map(|op| op.name())]))
        .sample(OnEach(Domain::Any, SCATTERS))
        .sample(On(DType::F32, &["scatter(table, indices, broadcast(column, [m, 7]), 1, sum)"]))
        .sample(On(DType::I32, &["scatter(table, indices, broadcast(column, [m, 7]), 1, prod)"])),
        Function::new("scatter_elements", scattered, &combined, |c| {
            with_combine(c, |combine| c.x[0].scatter_elements(c.axis(), c.x[1], c.x[2], combine))
        })
        .expansion(
            "scatter_elements(i32([[1, 2], [3, 4]]), [[1, 1]], [[10, 20]], 1, sum)",
            "i32([[1, 32], [3, 4]])",
        ),
    ]
}

fn with_widths<'g>(c: &Call<'_, 'g>, build: impl FnOnce(&[(Dim, Dim)]) -> Expr<'g>) -> Expr<'g> {
    let before = c.sizes("before");
    let after = c.sizes("after");
    if before.len() != after.len() {
        return c.g.fail("`before` and `after` need one width for each axis");
    }
    build(&Vec::from_iter(before.into_iter().zip(after)))
}

fn with_combine<'g>(c: &Call<'_, 'g>, build: impl FnOnce(Option<ReduceOp>) -> Expr<'g>) -> Expr<'g> {
    match c.name("combine").map(ReduceOp::from_name) {
        Some(None) => c.g.fail("`combine` must be `sum`, `prod`, `max` or `min`"),
        combine => build(combine.flatten()),
    }
}
