"""Ops that move elements without computing on them. Where PyTorch inferred a shape, it is used as it is."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith._native import is_at_most, maximum, minimum
from tensmith.pytorch.expr import Expr, Operand, Shape, Size, product

from .table import Site, aten, lowers, prims


@lowers(aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy, aten.lift_fresh, prims.view_of)
def identity(site: Site, x: Expr, memory_format: object = None) -> Expr:
    return x


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, prims.squeeze, prims.split_dim)
def reshape(site: Site, x: Expr, *_shape: object) -> Expr:
    return x.reshape(site.shape)


@lowers(aten.expand)
def expand(site: Site, x: Expr, _shape: Shape, implicit: bool = False) -> Expr:
    return x.broadcast(site.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(site: Site, x: Expr, shape: Shape, axes: list[int]) -> Expr:
    aligned = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]
    return x.reshape(aligned).broadcast(site.shape)


@lowers(aten.permute)
def permute(site: Site, x: Expr, order: Sequence[int]) -> Expr:
    return x.permute(order)


@lowers(aten.transpose.int, aten.t)
def transpose(site: Site, x: Expr, a: int = 0, b: int = -1) -> Expr:
    return x.transpose(a, b) if x.rank else x


def from_front(index: Size, size: Size) -> Size:
    """An index that counts from the end if it is negative."""
    return index + size * minimum(maximum(-index, 0), 1)


def _clamped(index: Size, size: Size) -> Size:
    return minimum(maximum(from_front(index, size), 0), size)


@lowers(aten.slice.Tensor)
def slice_(
    site: Site, x: Expr, axis: int = 0, start: Size | None = None, _end: object = None, step: int = 1
) -> Expr:
    length, size = site.shape[axis], x.shape[axis]
    # A slice that is not empty starts inside the axis.
    first = maximum(from_front(start or 0, size), 0) if is_at_most(1, length) else _clamped(start or 0, size)
    return x.slice(axis, first, length, step)


@lowers(aten.select.int)
def select(site: Site, x: Expr, axis: int, index: Size) -> Expr:
    return x.slice(axis, from_front(index, x.shape[axis]), 1).squeeze(axis)


@lowers(aten.split.Tensor, aten.split_with_sizes)
def split(site: Site, x: Expr, _sizes: object, axis: int = 0) -> list[Expr]:
    pieces: list[Expr] = []
    start: Size = 0
    for index in range(len(site.node.meta["val"])):
        pieces.append(x.slice(axis, start, site.shape_of(index)[axis]))
        start += pieces[-1].shape[axis]
    return pieces


@lowers(aten.unbind.int)
def unbind(site: Site, x: Expr, axis: int = 0) -> list[Expr]:
    return [select(site, x, axis, index) for index in range(len(site.node.meta["val"]))]


@lowers(aten.unfold)
def unfold(site: Site, x: Expr, axis: int, size: Size, step: int) -> Expr:
    return x.call("windows", axis, size, step, 1) if x.rank else x.reshape(site.shape)


def _diagonal(x: Expr, shape: Shape, offset: int = 0, row_axis: int = 0, column_axis: int = 1) -> Expr:
    axes = [x.axis(row_axis), x.axis(column_axis)]
    x = x.permute([axis for axis in range(x.rank) if axis not in axes] + axes)
    *batch, _, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    strides = [product(x.shape[axis + 1 :]) for axis in range(len(batch))]
    return x.call("view", shape, [*strides, columns + 1], start)


@lowers(aten.diagonal.default)
def diagonal(site: Site, x: Expr, *which: int) -> Expr:
    return _diagonal(x, site.shape, *which)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(site: Site, x: Expr, patch: Expr, *which: int) -> Expr:
    if 0 in patch.shape:
        return x
    positions = _diagonal(site.graph.iota(product(x.shape)).reshape(x.shape), patch.shape, *which)
    operands = [each.reshape([product(each.shape)]) for each in (x, positions, patch.cast(x.dtype))]
    return site.graph.call("scatter", operands, 0, None).reshape(x.shape)


@lowers(aten.flip, prims.rev)
def flip(site: Site, x: Expr, axes: Sequence[int]) -> Expr:
    for axis in axes if x.rank else ():
        x = x.call("flip", axis)
    return x


@lowers(aten.repeat)
def repeat(site: Site, x: Expr, counts: Shape) -> Expr:
    return x.reshape([1] * (len(counts) - x.rank) + x.shape).call("tile", counts)


@lowers(aten.cat.default)
def cat(site: Site, pieces: Sequence[Expr], axis: int = 0) -> Expr:
    # An empty vector joins tensors of any rank.
    return site.graph.call("concat", [x.cast(site.dtype) for x in pieces if x.shape != [0]], axis)


@lowers(aten.constant_pad_nd)
def pad(site: Site, x: Expr, widths: Shape, fill: Operand = 0) -> Expr:
    before, after = ([*side, *[0] * (x.rank - len(side))][::-1] for side in (widths[::2], widths[1::2]))
    return site.graph.call("pad_or_crop", [x, site.graph.operand(fill, x.dtype)], before, after)


@lowers(aten.slice_scatter)
def slice_scatter(
    site: Site,
    x: Expr,
    patch: Expr,
    axis: int = 0,
    start: Size | None = None,
    _end: object = None,
    step: int = 1,
) -> Expr:
    first, patch = _clamped(start or 0, x.shape[axis]), patch.cast(x.dtype)
    if step == 1:
        return site.graph.call("update", [x, patch], axis, first)
    positions = (patch.positions(axis) * step + first).broadcast(patch.shape)
    return site.graph.call("scatter", [x, positions, patch], axis, None)


@lowers(aten.select_scatter)
def select_scatter(site: Site, x: Expr, patch: Expr, axis: int, index: Size) -> Expr:
    patch = patch.cast(x.dtype).unsqueeze(x.axis(axis))
    return site.graph.call("update", [x, patch], axis, from_front(index, x.shape[axis]))
