"""Reductions, scans and sorts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from tensmith.pytorch.expr import Expr, Size, product

from .table import Site, aten, lowers, prims

Axes = Sequence[int] | int | None


def _axes(x: Expr, axes: Axes) -> list[int]:
    """No axes means all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted({x.axis(axis) for axis in listed}) if x.rank else []


def _in_result_dtype(name: str, site: Site, x: Expr) -> tuple[str, Expr]:
    """A sum of `bool` is whether any holds, and a product whether all do."""
    return {"sum": "max", "prod": "min"}.get(name, name) if site.dtype == torch.bool else name, x.cast(
        site.dtype
    )


def _reduce(
    name: str, site: Site, x: Expr, axes: Axes = None, _keep: bool = False, dtype: object = None
) -> Expr:
    name, x = _in_result_dtype(name, site, x)
    return x.reduce(name, *_axes(x, axes)).reshape(site.shape)


def _quantify(name: str, site: Site, x: Expr, axes: Axes = None, _keep: bool = False) -> Expr:
    x = x.cast(torch.bool)
    return x if axes == [] else x.reduce(name, *_axes(x, axes)).reshape(site.shape)


def _extreme(name: str, site: Site, x: Expr, axis: int | None = None, _keep: bool = False) -> list[Expr]:
    """The extreme along an axis, and the index at which it first occurs."""
    x, axis = (x.reshape([product(x.shape)]), 0) if axis is None else (x.at_least_1d(), axis)
    return [x.reduce(name, axis).reshape(site.shape), x.call("arg_extreme", axis, name).reshape(site.shape)]


def _index_of_extreme(name: str, site: Site, x: Expr, axis: int | None = None, _keep: bool = False) -> Expr:
    return _extreme(name, site, x, axis)[1]


def _scan(name: str, site: Site, x: Expr, axis: int, dtype: object = None) -> Expr:
    name, x = _in_result_dtype(name, site, x)
    return x.call(f"cum{name}", axis) if x.rank else x


def _running_extreme(name: str, site: Site, x: Expr, axis: int) -> list[Expr]:
    x = x.at_least_1d()
    best = x.call(f"cum{name}", axis)
    index = (x.eq(best) | x.is_nan()).select(x.positions(axis), 0).call("cummax", axis)
    return [best.reshape(site.shape), index.reshape(site.shape)]


for _lowering, _name, _ops in (
    (_reduce, "sum", [aten.sum.default, aten.sum.dim_IntList]),
    (_reduce, "prod", [aten.prod.default, aten.prod.dim_int]),
    (_reduce, "mean", [aten.mean.default, aten.mean.dim]),
    (_reduce, "max", [aten.amax, aten.max.default]),
    (_reduce, "min", [aten.amin, aten.min.default]),
    (_quantify, "max", [aten.any.default, aten.any.dim, aten.any.dims]),
    (_quantify, "min", [aten.all.default, aten.all.dim, aten.all.dims]),
    (_extreme, "max", [aten.max.dim]),
    (_extreme, "min", [aten.min.dim]),
    (_index_of_extreme, "max", [aten.argmax]),
    (_index_of_extreme, "min", [aten.argmin]),
    (_scan, "sum", [aten.cumsum.default]),
    (_scan, "prod", [aten.cumprod.default]),
    (_running_extreme, "max", [aten.cummax.default]),
    (_running_extreme, "min", [aten.cummin.default]),
):
    lowers(*_ops)(functools.partial(_lowering, _name))


@lowers(prims.sum)
def sum_along(site: Site, x: Expr, axes: Sequence[int]) -> Expr:
    return x.reduce("sum", *axes).reshape(site.shape)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    site: Site, x: Expr, order: float = 2, axes: Axes = None, _keep: bool = False, dtype: object = None
) -> Expr:
    sizes, axes = x.cast(site.dtype).widen().call("abs"), _axes(x, axes)
    if order in (math.inf, -math.inf):
        return sizes.reduce("max" if order > 0 else "min", *axes).reshape(site.shape)
    if order == 0:
        norm = sizes.ne(0).cast(sizes.dtype).reduce("sum", *axes)
    elif order == 1 or all(x.shape[axis] == 1 for axis in axes):
        norm = sizes.reduce("sum", *axes)
    elif order == 2:
        signed = x.cast(sizes.dtype)
        norm = (signed * signed).reduce("sum", *axes).call("sqrt")
    else:
        norm = sizes.combine("pow", order).reduce("sum", *axes).combine("pow", 1 / order)
    return norm.reshape(site.shape)


@lowers(aten.var_mean.correction)
def var_mean(
    site: Site, x: Expr, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> list[Expr]:
    x, axes = x.widen(), _axes(x, axes)
    mean = x.reduce("mean", *axes)
    count = x.like(product([x.shape[axis] for axis in axes])) - (1 if correction is None else correction)
    variance = ((x - mean) * (x - mean)).reduce("sum", *axes) / count.maximum(0)
    return [variance.reshape(site.shape), mean.reshape(site.shape)]


@lowers(aten.var.correction)
def var(
    site: Site, x: Expr, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Expr:
    return var_mean(site, x, axes, correction)[0]


def _sorted(site: Site, x: Expr, axis: int, descending: bool, first: Size = 0) -> list[Expr]:
    """As many of the sorted elements as the result has, from `first`, and their indices."""
    x = x.at_least_1d()
    count = site.shape[axis] if len(site.shape) == x.rank else 1
    indices = x.call("argsort", axis, descending).slice(axis, first, count)
    return [site.graph.call("gather", [x, indices], axis).reshape(site.shape), indices.reshape(site.shape)]


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    site: Site, x: Expr, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Expr]:
    return _sorted(site, x, dim, descending)


@lowers(aten.topk)
def topk(
    site: Site, x: Expr, _k: Size, axis: int = -1, largest: bool = True, _sorted_: bool = True
) -> list[Expr]:
    return sort(site, x, axis, largest)


@lowers(aten.kthvalue.default)
def kthvalue(site: Site, x: Expr, k: Size, axis: int = -1, _keep: bool = False) -> list[Expr]:
    return _sorted(site, x, axis, False, k - 1)
