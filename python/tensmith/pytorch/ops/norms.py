"""Softmax and the norms, which stay whole. The statistics for a backward pass cost nothing unless used."""

from __future__ import annotations

import torch

from tensmith.pytorch.expr import Expr, Shape, product

from .table import Site, aten, lowers


@lowers(aten._softmax)
def softmax(site: Site, x: Expr, axis: int, _half_to_float: bool) -> Expr:
    return x.cast(site.dtype).at_least_1d().call("softmax", axis).reshape(site.shape)


@lowers(aten._log_softmax)
def log_softmax(site: Site, x: Expr, axis: int, _half_to_float: bool) -> Expr:
    return x.cast(site.dtype).at_least_1d().call("log_softmax", axis).reshape(site.shape)


@lowers(aten._safe_softmax)
def safe_softmax(site: Site, x: Expr, axis: int, _dtype: object = None) -> Expr:
    return x.cast(site.dtype).at_least_1d().call("safe_softmax", axis).reshape(site.shape)


def _affine(x: Expr, gain: Expr | None, shift: Expr | None) -> Expr:
    x = x if gain is None else x * gain.cast(x.dtype)
    return x if shift is None else x + shift.cast(x.dtype)


def _per_channel(vector: Expr | None, x: Expr) -> Expr | None:
    return None if vector is None else vector.along(1, x.rank)


def _rows(x: Expr, row: Shape) -> Expr:
    return x.widen().reshape([*x.shape[: x.rank - len(row)], product(row)])


def _standardize(site: Site, rows: Expr, epsilon: float) -> list[Expr]:
    """The normalized rows in the result's shape, their means, and their inverse deviations."""
    mean = rows.reduce("mean", -1)
    inverse = (((rows - mean) * (rows - mean)).reduce("mean", -1) + epsilon).call("rsqrt")
    results = [rows.call("layer_norm", -1, epsilon), mean, inverse]
    return [x.reshape(site.shape_of(at)) for at, x in enumerate(results) if site.result(at) is not None]


@lowers(aten.native_layer_norm)
def layer_norm(
    site: Site, x: Expr, row: Shape, gain: Expr | None, shift: Expr | None, epsilon: float
) -> list[Expr]:
    normalized, *statistics = _standardize(site, _rows(x, row), epsilon)
    return [_affine(normalized, gain, shift), *statistics]


@lowers(aten.native_group_norm)
def group_norm(
    site: Site,
    x: Expr,
    gain: Expr | None,
    shift: Expr | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> list[Expr]:
    normalized, *statistics = _standardize(
        site, x.widen().reshape([batch, groups, channels // groups * area]), epsilon
    )
    return [_affine(normalized, _per_channel(gain, x), _per_channel(shift, x)), *statistics]


@lowers(aten._fused_rms_norm)
def rms_norm(site: Site, x: Expr, row: Shape, gain: Expr | None, epsilon: float | None) -> list[Expr]:
    rows = _rows(x, row)
    epsilon = torch.finfo(rows.dtype).eps if epsilon is None else epsilon
    inverse = ((rows * rows).reduce("mean", -1) + epsilon).call("rsqrt")
    return [
        _affine(rows.call("rms_norm", -1, epsilon).reshape(x.shape), gain, None),
        inverse.reshape(site.shape_of(1)),
    ]


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm(
    site: Site,
    x: Expr,
    gain: Expr | None,
    shift: Expr | None,
    mean: Expr,
    variance: Expr,
    _momentum: float,
    epsilon: float,
) -> list[Expr]:
    gain, shift = (
        mean.like(default).broadcast(mean.shape) if given is None else given
        for given, default in ((gain, 1), (shift, 0))
    )
    result = site.graph.call("batch_norm", [x, gain, shift, mean, variance], epsilon)
    # On the CPU the saved statistics are empty.
    saved = [mean, (variance.widen() + epsilon).call("rsqrt")]
    return [result, *(each.slice(0, 0, site.shape_of(at)[0]) for at, each in enumerate(saved, start=1))]
