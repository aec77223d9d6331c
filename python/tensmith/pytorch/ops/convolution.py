"""Convolution and pooling, and their gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensmith._native import is_at_most
from tensmith.pytorch.expr import DTYPE_NAMES, Expr, Shape, Size, product

from .table import Site, aten, lowers, require


def _each(values: Sequence[int] | int, count: int) -> list[int]:
    """PyTorch lets one value stand for every spatial axis."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


class _Slides:
    """How a convolution moves over its spatial axes."""

    def __init__(
        self, w: Expr, strides: list[int], padding: list[int], dilations: list[int], groups: int
    ) -> None:
        self.strides, self.padding, self.dilations = (
            _each(x, w.rank - 2) for x in (strides, padding, dilations)
        )
        self.taps, self.groups = w.shape[2:], groups

    def forward(self, x: Expr, w: Expr, *bias: Expr) -> Expr:
        attributes = (self.strides, self.dilations, self.padding, self.padding, self.groups)
        return x.graph.call("conv_channels_first", [x, w, *bias], *attributes)

    def transposed(self, shape: Shape, x: Expr, w: Expr, *bias: Expr) -> Expr:
        """The transposed convolution, cut or extended at its far end to `shape`."""
        after = [
            (x.shape[2 + at] - 1) * self.strides[at]
            + (taps - 1) * self.dilations[at]
            + 1
            - self.padding[at]
            - shape[2 + at]
            for at, taps in enumerate(self.taps)
        ]
        # With a bias the sums are wide, or a half result would be rounded before it is added.
        bias = tuple(map(Expr.widen, bias))
        out = DTYPE_NAMES[bias[0].dtype if bias else x.dtype]
        attributes = (self.strides, self.dilations, self.padding, after, self.groups, out)
        return x.graph.call("conv_transpose", [x, w, *bias], *attributes)

    def weight_gradient(self, image: Expr, gradient: Expr) -> Expr:
        """Each window of `image` times the `gradient` at its position, summed over positions."""
        widths = [0, 0, *self.padding]
        image = image.graph.call("pad", [image, image.like(0)], widths, widths)
        for at, taps in enumerate(self.taps):
            image = image.call("windows", 2 + at, taps, self.strides[at], self.dilations[at])
            image = image.slice(2 + at, 0, gradient.shape[2 + at])
        channels, filters = image.shape[1] // self.groups, gradient.shape[1] // self.groups
        count = gradient.shape[0] * product(gradient.shape[2:])
        windows = image.move_axis(1, gradient.rank - 1).reshape(
            [count, self.groups, channels * product(self.taps)]
        )
        sums = gradient.move_axis(1, 0).reshape([self.groups, filters, count]).matmul(windows.transpose(0, 1))
        return sums.reshape([gradient.shape[1], channels, *self.taps])


@lowers(aten.convolution.default)
def convolution(
    site: Site,
    x: Expr,
    w: Expr,
    bias: Expr | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
) -> Expr:
    slides, operands = (
        _Slides(w, strides, padding, dilations, groups),
        [x, w] if bias is None else [x, w, bias],
    )
    return slides.transposed(site.shape, *operands) if transposed else slides.forward(*operands)


@lowers(aten.convolution_backward.default)
def convolution_backward(site: Site, gradient: Expr, x: Expr, w: Expr, *attributes: Any) -> list[Expr]:
    _bias_shape, strides, padding, dilations, transposed, _output_padding, groups, _wanted = attributes
    slides = _Slides(w, strides, padding, dilations, groups)
    of_bias = gradient.reduce("sum", 0, *range(2, x.rank)).reshape([gradient.shape[1]])
    if not transposed:
        return [slides.transposed(x.shape, gradient, w), slides.weight_gradient(x, gradient), of_bias]
    of_input = slides.forward(gradient, w)
    for axis in range(2, x.rank):
        of_input = of_input.slice(axis, 0, x.shape[axis])
    return [of_input, slides.weight_gradient(gradient, x), of_bias]


def _batched(rank: int, x: Expr) -> Expr:
    return x if x.rank == rank + 2 else x.unsqueeze(0)


def _windows(
    rank: int, taps: list[int], strides: Sequence[int], padding: int, dilations: int, ceil: bool
) -> list[object]:
    return [*(_each(x, rank) for x in (taps, strides or taps, dilations, padding, padding)), ceil]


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
    for size, dilation, width in zip(x.shape[2:], _each(dilations, rank), _each(padding, rank), strict=True):
        require(dilation == 1 or width == 0 or is_at_most(dilation, size), "a window may hold only padding")
    windows = _windows(rank, taps, strides, padding, dilations, ceil)
    greatest = x.call("max_pool", *windows)
    labels = site.graph.iota(product(x.shape[2:])).reshape(x.shape[2:]).broadcast(x.shape)
    indices = site.graph.call("max_pool_labels", [x, labels], *windows)
    if x.dtype.is_floating_point:
        # Of equal elements PyTorch takes the first, but of NaNs the last.
        last_nan = x.is_nan().select(labels, 0).call("max_pool", *windows)
        indices = greatest.is_nan().select(last_nan, indices)
    return [greatest.reshape(site.shape), indices.reshape(site.shape)]


def _max_pool_backward(rank: int, site: Site, gradient: Expr, x: Expr, *rest: Expr) -> Expr:
    def flat(image: Expr) -> Expr:
        return image.reshape([*image.shape[:-rank], product(image.shape[-rank:])])

    zeros = flat(site.full(0).widen())
    return site.graph.call("scatter", [zeros, flat(rest[-1]), flat(gradient.widen())], -1, "sum").reshape(
        site.shape
    )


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
    return (means * product(_each(taps, rank)) / divisor).reshape(site.shape)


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
    window = site.graph.full([1, 1, *_each(taps, rank)], 1, gradient.widen().dtype)
    planes = gradient.widen().reshape([product(x.shape[:-rank]), 1, *gradient.shape[-rank:]])
    slides = _Slides(window, strides or taps, padding, [1], 1)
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
