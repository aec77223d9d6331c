"""Max and average pooling, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from tensmith._native import is_at_most
from tensmith.pytorch.expr import Expr, Size, product

from .slides import Slides, for_each_axis
from .table import Site, aten, lowers, require


def _batched(rank: int, x: Expr) -> Expr:
    return x if x.rank == rank + 2 else x.unsqueeze(0)


def _windows(
    rank: int, taps: list[int], strides: Sequence[int], padding: int, dilations: int, ceil: bool
) -> list[object]:
    return [*(for_each_axis(x, rank) for x in (taps, strides or taps, dilations, padding, padding)), ceil]


def _max_pool(
    rank: int,
    site: Site,
    x: Expr,
    taps: list[int],
    strides: Sequence[int] = (),
    padding: int = 0,
    dilations: int = 1,
    ceil: bool = False,
) -> list[Expr]:
    x = _batched(rank, x)
    for size, dilation, width in zip(
        x.shape[2:], for_each_axis(dilations, rank), for_each_axis(padding, rank), strict=True
    ):
        require(dilation == 1 or width == 0 or is_at_most(dilation, size), "a window may hold only padding")
    windows = _windows(rank, taps, strides, padding, dilations, ceil)
    greatest = x.call("max_pool", *windows)
    slides = Slides.of_pool(rank, taps, strides, padding, dilations)
    labels = _labels(x)
    values, labels = (slides.windows(image, greatest.shape, fill) for image, fill in ((x, 0), (labels, -1)))
    tap_axes = range(x.rank, x.rank + rank)
    is_greatest = values.eq(greatest.reshape([*greatest.shape, *[1] * rank])) & (labels >= 0)
    indices = is_greatest.select(labels, product(x.shape[2:])).reduce("min", *tap_axes)
    if x.dtype.is_floating_point:
        # Of equal elements PyTorch takes the first, but of NaNs the last.
        last_nan = values.is_nan().select(labels, -1).reduce("max", *tap_axes)
        indices = (last_nan >= 0).select(last_nan, indices)
    return [greatest.reshape(site.shape), indices.reshape(site.shape).cast(torch.int64)]


def _labels(images: Expr) -> Expr:
    """Each pixel's index in its plane, in the narrowest dtype that holds it."""
    pixels = product(images.shape[2:])
    labels = images.graph.iota(pixels).reshape([1, 1, *images.shape[2:]])
    return labels.cast(torch.int32) if is_at_most(pixels, torch.iinfo(torch.int32).max) else labels


def _max_pool_backward(
    rank: int,
    site: Site,
    gradient: Expr,
    x: Expr,
    taps: list[int],
    strides: Sequence[int],
    padding: int,
    dilations: int,
    _ceil: bool,
    indices: Expr,
) -> Expr:
    """Each pixel sums the gradients of those windows over it that chose it."""
    gradient, x, indices = (_batched(rank, each) for each in (gradient, x, indices))
    slides = Slides.of_pool(rank, taps, strides, padding, dilations)
    labels = _labels(x)
    chosen = slides.windows_over(indices, x.shape, -1).cast(labels.dtype)
    is_chosen = chosen.eq(labels.reshape([*labels.shape, *[1] * rank]))
    terms = is_chosen.select(slides.windows_over(gradient, x.shape, 0).widen(), 0)
    return terms.reduce("sum", *range(x.rank, x.rank + rank)).reshape(site.shape)


def _average_pool(
    rank: int,
    site: Site,
    x: Expr,
    taps: list[int],
    strides: Sequence[int] = (),
    padding: int = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: Size | None = None,
) -> Expr:
    windows = _windows(rank, taps, strides, padding, 1, ceil)
    if divisor is None:
        return _batched(rank, x).call("average_pool", *windows, count_padding).reshape(site.shape)
    require(not ceil, "it has both a divisor and a partial window")
    means = _batched(rank, x).widen().call("average_pool", *windows, True)
    return (means * product(for_each_axis(taps, rank)) / divisor).reshape(site.shape)


def _average_pool_backward(
    rank: int,
    site: Site,
    gradient: Expr,
    x: Expr,
    taps: list[int],
    strides: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
    divisor: Size | None,
) -> Expr:
    require(
        divisor is not None or (not ceil and (count_padding or not any(padding))),
        "its windows differ in size",
    )
    window = site.graph.full([1, 1, *for_each_axis(taps, rank)], 1, gradient.widen().dtype)
    planes = gradient.widen().reshape([product(x.shape[:-rank]), 1, *gradient.shape[-rank:]])
    slides = Slides.of_pool(rank, taps, strides, padding, 1)
    sums = slides.transposed([1, 1, *x.shape[-rank:]], planes, window)
    return (sums / (divisor or product(window.shape))).reshape(site.shape)


for _rank in (2, 3):
    for _name, _lowering in (
        ("max_pool{}d_with_indices", _max_pool),
        ("max_pool{}d_with_indices_backward", _max_pool_backward),
        ("avg_pool{}d", _average_pool),
        ("avg_pool{}d_backward", _average_pool_backward),
    ):
        lowers(getattr(aten, _name.format(_rank)))(functools.partial(_lowering, _rank))
