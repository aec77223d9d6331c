"""Gathers and scatters.

Invariant: an index that eager mode refuses fails the run here too.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tensmith.pytorch.expr import Expr, Operand, Shape, Size, product

from .table import Site, aten, lowers, require

_REDUCTIONS = {None: None, "add": "sum", "sum": "sum", "mean": "sum", "multiply": "prod", "prod": "prod"} | {
    "amax": "max",
    "amin": "min",
}
# How a loss is reduced, in ATen's `Reduction`.
_MEAN = 1


def _unsigned(indices: Expr) -> Expr:
    """Puts negative indices out of range, for the ops in which they do not count from the end."""
    return indices.cast(torch.uint64)


@lowers(aten.embedding)
def embedding(site: Site, table: Expr, indices: Expr, *_for_the_gradient: object) -> Expr:
    return site.graph.call("take", [table, _unsigned(indices)], 0)


@lowers(aten.index_select.default)
def index_select(site: Site, x: Expr, axis: int, indices: Expr) -> Expr:
    return site.graph.call("take", [x.at_least_1d(), _unsigned(indices)], axis).reshape(site.shape)


@lowers(aten.gather.default)
def gather(site: Site, x: Expr, axis: int, indices: Expr, sparse_grad: bool = False) -> Expr:
    return site.graph.call(
        "gather_elements", [x.at_least_1d(), _unsigned(indices.at_least_1d())], axis
    ).reshape(site.shape)


def _scatter(x: Expr, axis: int, indices: Expr, updates: Operand, reduction: str | None) -> Expr:
    if 0 in indices.shape:
        return x
    indices, updates = _unsigned(indices.at_least_1d()), x.graph.operand(updates, x.dtype)
    for other, size in enumerate(indices.shape if updates.rank else ()):
        updates = updates.slice(other, 0, size)
    operands = [x.at_least_1d(), indices, updates.broadcast(indices.shape)]
    return x.graph.call("scatter_elements", operands, axis, _on_dtype(reduction, x)).reshape(x.shape)


def _on_dtype(reduction: str | None, x: Expr) -> str | None:
    return (
        {"sum": "max", "prod": "min"}.get(reduction or "", reduction) if x.dtype == torch.bool else reduction
    )


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    site: Site, x: Expr, axis: int, indices: Expr, updates: Operand, reduce: str | None = None
) -> Expr:
    return _scatter(x.widen() if reduce else x, axis, indices, updates, _REDUCTIONS[reduce])


@lowers(aten.scatter_add.default)
def scatter_add(site: Site, x: Expr, axis: int, indices: Expr, updates: Expr) -> Expr:
    return _scatter(x.widen(), axis, indices, updates, "sum")


def _spread(indices: Expr, axis: int, x: Expr) -> Expr:
    """A vector of indices along `axis`, repeated along the other axes of `x`."""
    count = product(indices.shape)
    shape = [count if at == x.axis(axis) else size for at, size in enumerate(x.shape)]
    return indices.reshape([count]).along(axis, x.rank).broadcast(shape)


def _scatter_slices(x: Expr, axis: int, indices: Expr, updates: Expr, reduction: str | None) -> Expr:
    """Writes whole slices. A negative index counts from the end, unless the indices are unsigned."""
    if 0 in indices.shape:
        return x
    places = _spread(indices, axis, x.at_least_1d())
    operands = [x.at_least_1d(), places, updates.cast(x.dtype).broadcast(places.shape)]
    return x.graph.call("scatter", operands, axis, _on_dtype(reduction, x)).reshape(x.shape)


@lowers(aten.index_add.default)
def index_add(site: Site, x: Expr, axis: int, indices: Expr, updates: Expr, alpha: Operand = 1) -> Expr:
    updates = updates.widen()
    if alpha != 1:
        updates = updates.combine(
            "and" if x.dtype == torch.bool else "mul", updates.graph.operand(alpha, updates.dtype)
        )
    return _scatter_slices(x.widen(), axis, _unsigned(indices), updates, "sum")


@lowers(aten.index_copy.default)
def index_copy(site: Site, x: Expr, axis: int, indices: Expr, updates: Expr) -> Expr:
    return _scatter_slices(x, axis, _unsigned(indices), updates, None)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(site: Site, x: Expr, axis: int, indices: Expr, value: Operand) -> Expr:
    return _scatter_slices(x, axis, indices, site.graph.operand(value, x.dtype), None)


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(site: Site, x: Expr, indices: Expr, size: Shape, *_pooling: object) -> Expr:
    planes = x.shape[: -len(size)]
    flat = [*planes, product(x.shape[-len(size) :])]
    zeros = site.graph.full([*planes, product(size)], 0, x.dtype)
    return _scatter(zeros, -1, indices.reshape(flat), x.reshape(flat), None).reshape(site.shape)


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    site: Site,
    gradient: Expr,
    x: Expr,
    target: Expr,
    weight: Expr | None,
    reduction: int,
    ignored: Size,
    total_weight: Expr,
) -> Expr:
    """The other classes are selected away. A product with zero would give them a gradient that is NaN."""
    axis = min(x.rank - 1, 1)
    shape = [1 if at == axis else size for at, size in enumerate(x.shape)]
    target = target.cast(torch.int64).reshape(shape)
    gradient = -(gradient.reshape(shape) if gradient.rank else gradient).widen()
    if reduction == _MEAN:
        gradient = gradient / total_weight.widen()
    if weight is not None:
        gradient = gradient * weight.widen().along(axis, x.rank)
    return (target.eq(x.positions(axis)) & target.ne(ignored)).select(gradient, 0)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    site: Site, x: Expr, axis: int, indices: Expr, updates: Expr, reduce: str, include_self: bool = True
) -> Expr:
    x = x.widen()
    if not include_self:
        # Any one update is as good a start for an extreme as its identity.
        x = _scatter(x, axis, indices, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, updates), None)
    result = _scatter(x, axis, indices, updates, _REDUCTIONS[reduce])
    if reduce != "mean":
        return result
    require(x.dtype.is_floating_point, "it is a mean of integers")
    counts = _scatter(site.graph.full(x.shape, int(include_self), x.dtype), axis, indices, 1, "sum")
    return result / counts.maximum(1)


class _Selection:
    """NumPy's advanced indexing, as one index into a tensor whose indexed axes are merged."""

    def __init__(self, x: Expr, indices: Sequence[Expr | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        is_mask = any(index.dtype in (torch.bool, torch.uint8) for index in given.values())
        require(not is_mask, "the size of a selection by a mask depends on the data")
        axes, rest = list(given), [axis for axis in range(x.rank) if axis not in given]
        #: Where the indices' axes go: in place of the indexed ones if those are adjacent, or else first.
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self.order = rest[: self.axis] + axes + rest[self.axis :]
        self.before = [x.shape[axis] for axis in rest[: self.axis]]
        self.after = [x.shape[axis] for axis in rest[self.axis :]]
        sizes = [x.shape[axis] for axis in axes]
        self.merged = x.permute(self.order).reshape([*self.before, product(sizes), *self.after])
        self.index = given[axes[0]] if len(axes) == 1 else _merge(list(given.values()), sizes)


def _merge(indices: list[Expr], sizes: list[Size]) -> Expr:
    graph = indices[0].graph
    merged, valid = graph.operand(0, torch.int64), graph.operand(True, torch.bool)
    for index, size in zip(indices, sizes, strict=True):
        index = index.cast(torch.int64)
        index = (index < 0).select(index + size, index)
        merged, valid = merged * size + index, valid & (index >= 0) & (index < size)
    return valid.select(merged, product(sizes))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(site: Site, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    selection = _Selection(x, indices)
    return site.graph.call("take", [selection.merged, selection.index], selection.axis)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    site: Site, x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool = False
) -> Expr:
    x = x.widen() if accumulate else x
    values = values.cast(x.dtype)
    *skipped, mask = indices
    if (
        mask is not None
        and mask.dtype == torch.bool
        and skipped.count(None) == len(skipped)
        and values.rank == 0
    ):
        mask = mask.reshape(mask.shape + [1] * (x.rank - len(skipped) - mask.rank))
        return mask.select(x + values if accumulate else values, x)
    at = _Selection(x, indices)
    if site.node.target is aten._unsafe_index_put.default:
        # A forward pass has checked these. Clamped, they need no check, which the host would wait for.
        count = at.merged.shape[at.axis]
        at.index = at.index.cast(torch.int64).combine("maximum", -count).combine("minimum", count - 1)
    spread = [*at.before, product(at.index.shape), *at.after]
    selected = [*at.before, *at.index.shape, *at.after]
    values = (
        values.reshape(values.shape[max(values.rank - len(selected), 0) :])
        .broadcast(selected)
        .reshape(spread)
    )
    positions = at.index.reshape([spread[at.axis]]).along(at.axis, len(spread)).broadcast(spread)
    reduction = _on_dtype("sum" if accumulate else None, x)
    result = site.graph.call("scatter", [at.merged, positions, values], at.axis, reduction)
    return result.reshape([x.shape[axis] for axis in at.order]).permute(
        [at.order.index(a) for a in range(x.rank)]
    )
