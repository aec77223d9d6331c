//! Gathers, scatters, and ops that select by order or by condition.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::builder::expand::{Iteration, Trips};
use tensmith_ir::{DType, Dim, Expr, ReduceOp, SortOrder};

use super::{Row, many, one};
use crate::import::{Node, Result, Sign};

pub const OPS: &[Row] = &[
    one("Compress", 9, compress),
    one("Gather", 1, gather),
    one("GatherElements", 11, |n| Ok(n.input(0).gather_elements(n.axis(0), n.input(1)))),
    one("GatherND", 11, |n| Ok(n.input(0).gather_nd(n.input(1), n.count("batch_dims").unwrap_or(0)))),
    one("NonZero", 9, |n| Ok(n.input(0).nonzero())),
    one("OneHot", 9, one_hot),
    one("ReverseSequence", 10, reverse_sequence),
    one("Scatter", 9, scatter_elements),
    one("ScatterElements", 11, scatter_elements),
    one("ScatterND", 11, |n| scatter(n, &|x, updates, combine| x.scatter_nd(n.input(1), updates, combine))),
    one("TensorScatter", 24, tensor_scatter),
    many("TopK", 1, top_k),
    one("Trilu", 14, trilu),
    many("Unique", 11, unique),
];

fn gather<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, indices, axis) = (n.input(0), n.input(1), n.axis(0));
    // One constant index is a view, which costs nothing.
    let Some(index) = n.known_size(indices).and_then(Dim::as_const) else { return Ok(x.take(axis, indices)) };
    let position = if index < 0 { x.dim(axis) + index } else { index.into() };
    Ok(x.slice(axis, position, 1).unflatten(axis, &indices.shape()))
}

fn scatter_elements<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    scatter(n, &|x, updates, combine| x.scatter_elements(n.axis(0), n.input(1), updates, combine))
}

fn scatter<'g>(
    n: &Node<'_, 'g>,
    write: &dyn Fn(Expr<'g>, Expr<'g>, Option<ReduceOp>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    use ReduceOp::{Max, Min, Prod, Sum};
    let (x, updates) = (n.input(0), n.input(2));
    if n.string("reduction").is_some_and(|name| name == "mean") {
        let ones = |like: Expr<'g>| x.widen().scalar_like(1.0).broadcast(like.shape());
        let (sums, counts) =
            (write(x.widen(), updates.widen(), Some(Sum)), write(ones(x), ones(updates), Some(Sum)));
        // The mean of integers rounds down.
        let rest = if x.dtype().is_float() { sums.scalar_like(0.0) } else { sums.floor_mod(counts) };
        return Ok(((sums - rest) / counts).cast(x.dtype()));
    }
    let reductions =
        [("none", None), ("add", Some(Sum)), ("mul", Some(Prod)), ("max", Some(Max)), ("min", Some(Min))];
    Ok(write(x, updates, n.choice("reduction", &reductions)))
}

fn tensor_scatter<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (cache, update, axis) = (n.input(0), n.input(1), n.axis(-2));
    let steps = update.positions(axis);
    let positions = n.optional(2).map_or(steps, |starts| steps + starts.aligned_with(update, 0));
    let is_circular = n.choice("mode", &[("linear", false), ("circular", true)]);
    let positions = if is_circular { positions.floor_mod(cache.dim(axis)) } else { positions };
    Ok(cache.scatter(axis, positions.broadcast(update.shape()), update))
}

/// The input and its axis. Without an axis, the input is taken flat.
fn input_along<'g>(n: &Node<'_, 'g>) -> (Expr<'g>, isize) {
    n.int("axis").map_or_else(|| (n.input(0).flatten(), 0), |axis| (n.input(0), axis as isize))
}

fn compress<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, axis) = input_along(n);
    Ok(x.take(axis, n.input(1).flatten().true_positions()))
}

fn one_hot<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (depth, axis, values) =
        (n.size(n.input(1).cast(DType::I64), Sign::Unsigned)?, n.axis(-1), n.input(2));
    let indices = n.input(0).cast(DType::I64).unsqueeze(axis);
    let hit = indices.lt(0).select(indices + depth, indices).eq(n.g.iota(depth).aligned_with(indices, axis));
    Ok(hit.select(values.at(0, 1), values.at(0, 0)))
}

fn reverse_sequence<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, time_axis) = (n.input(0), n.int("time_axis").unwrap_or(0) as isize);
    let lengths = n.input(1).aligned_with(x, n.int("batch_axis").unwrap_or(1) as isize);
    let time = x.positions(time_axis);
    Ok(x.gather(time_axis, time.lt(lengths).select(lengths - time - 1, time).broadcast(x.shape())))
}

fn top_k<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    // A sorted result is always allowed.
    n.ignore(&["sorted"]);
    let count =
        if n.opset < 10 { n.required("k", Node::count)?.into() } else { n.size(n.input(1), Sign::Unsigned)? };
    let order = if n.int("largest") == Some(0) { SortOrder::Ascending } else { SortOrder::Descending };
    Ok(<[_; 2]>::from(n.input(0).top_k(n.axis(-1), count, order)).to_vec())
}

fn trilu<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (x, diagonal) = (n.input(0), n.optional(1).map_or(n.g.size(0), Expr::item));
    let offsets = x.diagonal_offsets();
    Ok(if n.int("upper") == Some(0) { offsets.le(diagonal) } else { offsets.ge(diagonal) }.select(x, 0))
}

fn unique<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis) = input_along(n);
    let rows = x.move_axis(axis, 0).flatten_from(1);
    let (order, zero) = (sorted_order(n, rows)?, n.g.size(0));
    let (sorted, position) = (rows.take(0, order), order.positions(0));
    let is_new = sorted.ne(sorted.take(0, position - 1)).max(&[1], Drop) | position.eq(0);
    let group = is_new.cast(DType::I64).cumsum(0) - 1;
    // The sort is stable, so a group starts with its first occurrence.
    let mut first = order.take(0, is_new.true_positions());
    let mut inverse = zero.broadcast(order.shape()).scatter(0, order, group);
    if n.int("sorted") == Some(0) {
        let by_occurrence = first.argsort(0, SortOrder::Ascending);
        (first, inverse) =
            (first.take(0, by_occurrence), by_occurrence.argsort(0, SortOrder::Ascending).take(0, inverse));
    }
    let ones = n.g.size(1).broadcast(order.shape());
    let counts = zero.broadcast(first.shape()).scatter_with(0, inverse, ones, Some(ReduceOp::Sum));
    Ok(vec![x.take(axis, first), first, inverse, counts])
}

/// The lexicographic order of the rows of a matrix: a stable sort by each column, from the last.
fn sorted_order<'g>(n: &Node<'_, 'g>, rows: Expr<'g>) -> Result<Expr<'g>> {
    if rows.dim(1) == Dim::ONE {
        return Ok(rows.flatten().argsort(0, SortOrder::Ascending));
    }
    let results =
        n.g.repeat(Trips::Exactly(rows.dim(1)), &[n.g.iota(rows.dim(0))], &[rows], &|step, order, rows| {
            let keys = rows[0].take(1, !step).take(0, order[0]);
            Result::Ok(Iteration::carrying(vec![order[0].take(0, keys.argsort(0, SortOrder::Ascending))]))
        })?;
    super::control::nth(n, &results, 0)
}
