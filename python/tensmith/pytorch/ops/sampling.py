"""`grid_sample` on images.

Invariant: a pixel outside the image is selected away, never multiplied by zero, so a NaN reaches only the
samples around it.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from tensmith.pytorch.expr import Expr, Size

from .resizing import cubic_weights
from .table import Site, aten, lowers


class _Filter(enum.IntEnum):
    LINEAR = 0
    NEAREST = 1
    CUBIC = 2


class _Padding(enum.IntEnum):
    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


@dataclass(frozen=True)
class _Tap:
    """For each sample, one of the rows or columns that it is made of."""

    pixels: Expr
    is_inside: Expr
    weights: Expr


@dataclass(frozen=True)
class _Axis:
    size: Size
    padding: _Padding
    aligns_corners: bool

    def taps(self, grid: Expr, kind: _Filter) -> list[_Tap]:
        points = self._in_pixels(grid)
        if kind is _Filter.NEAREST:
            return [self._tap(self._folded(points).call("round"), points.like(1))]
        if kind is _Filter.LINEAR:
            points = self._folded(points)
            first = points.call("floor")
            return [self._tap(first, 1 - (points - first)), self._tap(first + 1, points - first)]
        first = points.call("floor")
        weights = enumerate(cubic_weights(points - first), start=-1)
        return [self._tap(self._folded(first + offset), weight) for offset, weight in weights]

    def _in_pixels(self, grid: Expr) -> Expr:
        """The casts keep each of PyTorch's roundings, which decide on which side of a tie a point is."""
        shifted = (grid + 1).cast(torch.float64)
        if self.aligns_corners:
            return (shifted * (shifted.like(self.size - 1) / 2)).cast(grid.dtype)
        return (shifted * (shifted.like(self.size) / 2) - 0.5).cast(grid.dtype)

    def _folded(self, points: Expr) -> Expr:
        """The points, brought into the image unless it is padded with zeros."""
        if self.padding is _Padding.ZEROS:
            return points
        if self.padding is _Padding.REFLECTION:
            edge = 0 if self.aligns_corners else -0.5
            period = points.like(2 * (self.size - 1 if self.aligns_corners else self.size))
            phase = (points - edge).call("abs") % period
            points = phase.minimum(period - phase) + edge
        # This takes NaN to the first pixel, as PyTorch does.
        return (points > 0).select(points.minimum(self.size - 1), 0)

    def _tap(self, pixels: Expr, weights: Expr) -> _Tap:
        is_inside = (pixels >= 0) & (pixels < self.size)
        return _Tap(is_inside.select(pixels, 0).cast(torch.int64), is_inside, weights)


def _total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


@lowers(aten.grid_sampler_2d.default)
def grid_sample(site: Site, image: Expr, grid: Expr, kind: int, padding: int, aligns_corners: bool) -> Expr:
    batch, channels, height, width = image.shape
    count = grid.shape[1] * grid.shape[2]
    planes = image.widen().reshape([batch, channels, height * width])
    points = grid.cast(planes.dtype).reshape([batch, 1, count, 2])

    def taps(component: int, size: Size) -> list[_Tap]:
        axis = _Axis(size, _Padding(padding), aligns_corners)
        return axis.taps(points.slice(3, component, 1).squeeze(3), _Filter(kind))

    def values(row: _Tap, column: _Tap) -> Expr:
        places = (row.pixels * width + column.pixels).broadcast([batch, channels, count])
        return (row.is_inside & column.is_inside).select(site.graph.call("gather", [planes, places], 2), 0)

    columns = taps(0, width)
    lines = (_total(values(row, x) * x.weights for x in columns) * row.weights for row in taps(1, height))
    return _total(lines).reshape(site.shape)


@lowers(aten.cudnn_grid_sampler.default)
def cudnn_grid_sample(site: Site, image: Expr, grid: Expr) -> Expr:
    """What PyTorch calls on CUDA for these settings."""
    return grid_sample(site, image, grid, _Filter.LINEAR, _Padding.ZEROS, True)
