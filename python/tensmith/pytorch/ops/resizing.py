"""`interpolate` and its gradient.

Which pixel an output falls in depends on how its coordinate is rounded. PyTorch's kernels round in `f32`,
and each has short cuts of its own, so this follows them step by step (see ATen's `UpSample.h`).

Invariant: coordinates are held in `f64`, and rounded by explicit casts, which no rule moves or skips.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensmith.pytorch.expr import Expr, Graph, Shape, Size, product, widened

from .table import Site, aten, lowers, require

# On the CPU, nearest resizing has a kernel for images whose height and width add up to no more than this,
# and for those with more than so many channels, if these are last.
_SMALL_IMAGE = 128
_FEW_CHANNELS = 3
# The parameter of Keys's cubic filter.
_CUBIC = -0.75


class Filter(enum.Enum):
    NEAREST = enum.auto()
    NEAREST_EXACT = enum.auto()
    LINEAR = enum.auto()
    CUBIC = enum.auto()


RESIZES = {
    **{f"upsample_nearest{rank}d": Filter.NEAREST for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": Filter.NEAREST_EXACT for rank in (1, 2, 3)},
    "upsample_linear1d": Filter.LINEAR,
    "upsample_bilinear2d": Filter.LINEAR,
    "upsample_trilinear3d": Filter.LINEAR,
    "upsample_bicubic2d": Filter.CUBIC,
}
_PICKS_ONE = (Filter.NEAREST, Filter.NEAREST_EXACT)


class Tap(NamedTuple):
    """For each output along an axis, one of the pixels that it is made of, and that pixel's weight."""

    pixels: Expr
    weights: Expr


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` pixels to `new`."""

    graph: Graph
    position: int
    old: Size
    new: Size
    scale: float | None
    aligns_corners: bool

    @property
    def outputs(self) -> Expr:
        return self.graph.iota(self.new)

    def grows_by(self, factor: int) -> Expr:
        return self.graph.operand(self.new, torch.int64).eq(self.old * factor)

    def repeats(self) -> int | None:
        """The factor, if it is a power of two, by which no kernel's coordinates are rounded."""
        factors = (1, 2, 4, 8, 16, 32)
        return next((x for x in factors if self.new == self.old * x and self.scale in (None, x)), None)

    def step(self, dtype: torch.dtype) -> Expr:
        """The distance between two outputs, in pixels of the input."""
        old = self.graph.operand(self.old, torch.float64)
        new = self.graph.operand(self.new, torch.float64)
        if self.aligns_corners:
            return (new > 1).select(_rounded((old - 1) / (new - 1), dtype), 0)
        if self.scale is not None and self.scale > 0:
            return _rounded(old.like(1 / self.scale), dtype)
        return _rounded(old / new, dtype)

    def centres(self, dtype: torch.dtype, *, fused: bool) -> Expr:
        """Where each output's centre lies. A `fused` multiply-add rounds once."""
        outputs = self.outputs.cast(torch.float64)
        if self.aligns_corners:
            return _rounded(outputs * self.step(dtype), dtype)
        scaled = (outputs + 0.5) * self.step(dtype)
        return _rounded((scaled if fused else _rounded(scaled, dtype)) - 0.5, dtype)

    def pixels_at(self, coordinates: Expr) -> Expr:
        return coordinates.cast(torch.float32).call("floor").cast(torch.int64).minimum(self.old - 1)


def _rounded(x: Expr, dtype: torch.dtype) -> Expr:
    return x.cast(dtype).cast(torch.float64)


def _nearest_in_f32(axis: _Axis, kind: Filter) -> Expr:
    offset = 0.5 if kind is Filter.NEAREST_EXACT else 0
    return axis.pixels_at((axis.outputs.cast(torch.float64) + offset) * axis.step(torch.float32))


def _nearest_with_short_cuts(axis: _Axis, kind: Filter) -> Expr:
    """The CPU's special kernel and gradients ignore the scale of an axis that keeps or doubles its size."""
    pixels = _nearest_in_f32(axis, kind)
    if kind is Filter.NEAREST_EXACT:
        return pixels
    pixels = axis.grows_by(2).select(axis.outputs.combine("shr", 1), pixels)
    return axis.grows_by(1).select(axis.outputs, pixels)


def _nearest_in_general(axis: _Axis, kind: Filter, dtype: torch.dtype) -> Expr:
    if kind is Filter.NEAREST_EXACT:
        return axis.pixels_at(axis.centres(dtype, fused=True).maximum(0) + 0.5)
    return axis.pixels_at(axis.outputs.cast(torch.float64) * axis.step(dtype))


def _nearest_on_gpu(axis: _Axis, kind: Filter, rank: int) -> Expr:
    pixels = _nearest_in_f32(axis, kind)
    return axis.grows_by(1).select(axis.outputs, pixels) if rank == 2 else pixels


def _takes_special_kernel(site: Site) -> Expr:
    """Whether the CPU runs the nearest resize at `site` with short cuts."""
    x, shape = site.argument(0), site.shape
    order = [axis for axis in site.symbols.memory_order(x) if site.symbols.hint(x.shape[axis]) != 1]
    channels_last = [axis for axis in (0, *range(2, x.ndim), 1) if axis in order]
    has_channels_last = x.ndim > 3 and order == channels_last and site.symbols.is_dense(x)
    special = (site.graph.operand(shape[1], torch.int64) > _FEW_CHANNELS) & has_channels_last
    if x.ndim == 4:
        special = special | (site.graph.operand(shape[2] + shape[3], torch.int64) <= _SMALL_IMAGE)
    return special


def cubic_weights(fraction: Expr) -> list[Expr]:
    """The weights of the four pixels around a point that lies `fraction` past the second."""

    def near(distance: Expr) -> Expr:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Expr) -> Expr:
        return ((distance * _CUBIC - 5 * _CUBIC) * distance + 8 * _CUBIC) * distance - 4 * _CUBIC

    return [far(fraction + 1), near(fraction), near(1 - fraction), far(2 - fraction)]


def _taps(axis: _Axis, kind: Filter, dtype: torch.dtype, copies: Expr, *, fused: bool) -> list[Tap]:
    """If the axis `copies`, every tap is the output's own pixel."""
    centres = axis.centres(dtype, fused=fused)
    if kind is Filter.LINEAR:
        centres = centres.maximum(0)
    first = axis.pixels_at(centres)
    fraction = copies.select(0, (centres - first.cast(torch.float64)).maximum(0).minimum(1))
    if kind is Filter.LINEAR:
        weights = {0: 1 - fraction, 1: fraction}
    else:
        weights = dict(enumerate(cubic_weights(fraction), start=-1))
    return [
        Tap(
            copies.select(axis.outputs, (first + offset).maximum(0).minimum(axis.old - 1)), weight.cast(dtype)
        )
        for offset, weight in weights.items()
    ]


def _axes(graph: Graph, kind: Filter, old: Shape, new: Shape, settings: Sequence[Any]) -> list[_Axis]:
    """The spatial axes, from the last. `settings` are the op's arguments after the sizes."""
    aligns_corners, *scales = [False, *settings] if kind in _PICKS_ONE else settings
    scales += [None] * (len(old) - 2 - len(scales))
    positions = reversed(range(2, len(old)))
    return [_Axis(graph, at, old[at], new[at], scales[at - 2], aligns_corners) for at in positions]


def _keeps_size(axes: Sequence[_Axis]) -> Expr:
    return functools.reduce(operator.and_, (axis.grows_by(1) for axis in axes))


def _with_axis(shape: Shape, position: int, *sizes: Size) -> Shape:
    return [*shape[:position], *sizes, *shape[position + 1 :]]


def _resize_nearest(kind: Filter, site: Site, x: Expr, _size: Shape, *settings: Any) -> Expr:
    """One gather serves all axes, so nothing is stored in between."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    rank = x.rank - 2
    axes = _axes(site.graph, kind, x.shape, site.shape, settings)
    if all(axis.repeats() for axis in axes):
        # As a view, it can fold into a convolution that follows.
        for axis in axes:
            copies = _with_axis(x.shape, axis.position, axis.old, axis.repeats() or 1)
            x = (
                x.unsqueeze(axis.position + 1)
                .broadcast(copies)
                .reshape(_with_axis(x.shape, axis.position, axis.new))
            )
        return x
    places = []
    for axis in axes:
        if site.result().is_cuda:
            pixels = _nearest_on_gpu(axis, kind, rank)
        else:
            special = _nearest_with_short_cuts(axis, kind)
            pixels = _takes_special_kernel(site).select(special, _nearest_in_general(axis, kind, dtype))
        places.append((pixels * product(x.shape[axis.position + 1 :])).along(axis.position - 2, rank))
    planes = x.reshape([*x.shape[:2], product(x.shape[2:])])
    return site.graph.call("take", [planes, functools.reduce(operator.add, places)], 2)


def _resize_filtered(kind: Filter, site: Site, x: Expr, _size: Shape, *settings: Any) -> Expr:
    require(x.dtype.is_floating_point, "PyTorch resizes bytes in fixed point")
    axes = _axes(site.graph, kind, x.shape, site.shape, settings)
    is_on_gpu = site.result().is_cuda
    x = x.widen()
    for axis in axes:
        copies = _keeps_size(axes) if is_on_gpu else axis.grows_by(1) & (kind is Filter.LINEAR)
        taps = _taps(axis, kind, x.dtype, copies, fused=is_on_gpu or kind is Filter.CUBIC)
        at = axis.position
        terms = [site.graph.call("take", [x, tap.pixels], at) * tap.weights.along(at, x.rank) for tap in taps]
        x = functools.reduce(operator.add, terms)
    return x


def _add_at(sums: Expr, position: int, pixels: Expr, terms: Expr) -> Expr:
    places = pixels.along(position, terms.rank).broadcast(terms.shape)
    return sums.graph.call("scatter", [sums, places, terms], position, "sum")


def _gradient_of_nearest(
    kind: Filter, site: Site, gradient: Expr, _size: Shape, _shape: Shape, *settings: Any
) -> Expr:
    gradient = gradient.widen()
    for axis in _axes(site.graph, kind, site.shape, gradient.shape, settings):
        at = axis.position
        if factor := axis.repeats():
            groups = gradient.reshape(_with_axis(gradient.shape, at, axis.old, factor))
            gradient = groups.reduce("sum", at + 1).squeeze(at + 1)
            continue
        if site.result().is_cuda:
            pixels = _nearest_on_gpu(axis, kind, gradient.rank - 2)
        else:
            pixels = _nearest_with_short_cuts(axis, kind)
        zeros = site.graph.full(_with_axis(gradient.shape, at, axis.old), 0, gradient.dtype)
        gradient = _add_at(zeros, at, pixels, gradient)
    return gradient


def _gradient_of_filtered(
    kind: Filter, site: Site, gradient: Expr, _size: Shape, _shape: Shape, *settings: Any
) -> Expr:
    axes = _axes(site.graph, kind, site.shape, gradient.shape, settings)
    is_on_gpu = site.result().is_cuda
    dtype = widened(gradient.dtype)
    gradient = gradient.cast(dtype)
    for axis in axes:
        copies = _keeps_size(axes) if is_on_gpu or kind is Filter.CUBIC else axis.grows_by(1)
        at = axis.position
        sums = site.graph.full(_with_axis(gradient.shape, at, axis.old), 0, dtype)
        for tap in _taps(axis, kind, dtype, copies, fused=is_on_gpu):
            sums = _add_at(sums, at, tap.pixels, gradient * tap.weights.along(at, gradient.rank))
        gradient = sums
    return gradient


for _name, _kind in RESIZES.items():
    _forward = _resize_nearest if _kind in _PICKS_ONE else _resize_filtered
    _backward = _gradient_of_nearest if _kind in _PICKS_ONE else _gradient_of_filtered
    lowers(getattr(aten, _name).default)(functools.partial(_forward, _kind))
    lowers(getattr(aten, f"{_name}_backward").default)(functools.partial(_backward, _kind))
