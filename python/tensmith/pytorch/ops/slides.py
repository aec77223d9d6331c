"""How convolutions and pools move over their spatial axes, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith._native import is_at_most, maximum
from tensmith.pytorch.expr import DTYPE_NAMES, Expr, Shape, Size, product

Values = Sequence[int] | int

# A batch of this many half floats makes a whole vector.
_LARGE_BATCH = 8


def for_each_axis(values: Values, count: int) -> list[int]:
    """PyTorch lets one value stand for every spatial axis."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def _padded(image: Expr, fill: int, before: Shape, after: Shape) -> Expr:
    return image.graph.call("pad", [image, image.like(fill)], [0, 0, *before], [0, 0, *after])


class Slides:
    """How a convolution or a pool moves over its spatial axes."""

    def __init__(
        self, taps: Shape, strides: Values, padding: Values, dilations: Values, groups: int = 1
    ) -> None:
        self.strides, self.padding, self.dilations = (
            for_each_axis(x, len(taps)) for x in (strides, padding, dilations)
        )
        self.taps, self.groups = taps, groups

    @classmethod
    def of_pool(
        cls, rank: int, taps: list[int], strides: Values, padding: Values, dilations: Values
    ) -> Slides:
        return cls(for_each_axis(taps, rank), strides or taps, padding, dilations)

    def _reach(self, at: int) -> Size:
        """The positions from a window's first tap to its last, both included."""
        return (self.taps[at] - 1) * self.dilations[at] + 1

    def windows(self, image: Expr, shape: Shape, fill: int) -> Expr:
        """The windows that give a result of `shape`, with their taps along new last axes."""
        after = [
            maximum(
                0, (shape[2 + at] - 1) * stride + self._reach(at) - self.padding[at] - image.shape[2 + at]
            )
            for at, stride in enumerate(self.strides)
        ]
        image = _padded(image, fill, self.padding, after)
        for at, taps in enumerate(self.taps):
            image = image.call("windows", 2 + at, taps, self.strides[at], self.dilations[at])
            image = image.slice(2 + at, 0, shape[2 + at])
        return image

    def windows_over(self, result: Expr, shape: Shape, fill: int) -> Expr:
        """For each pixel of `shape`, the `result` of each window that may hold it, along new last axes."""
        # Each run of `stride` pixels lies in the same few windows, counted from that of the run's number.
        runs, counts, before, after = [], [], [], []
        for at, (stride, padding) in enumerate(zip(self.strides, self.padding, strict=True)):
            latest = (stride - 1 + padding) // stride
            runs.append((shape[2 + at] + stride - 1) // stride)
            before.append(maximum(0, (self._reach(at) - 1 - padding) // stride))
            counts.append(before[at] + latest + 1)
            after.append(maximum(0, runs[at] + latest - result.shape[2 + at]))
        result = _padded(result, fill, before, after)
        for at, stride in enumerate(self.strides):
            axis = 2 + at
            result = result.call("windows", axis, counts[at], 1, 1).slice(axis, 0, runs[at])
            outer, inner = result.shape[:axis], result.shape[axis + 1 :]
            repeated = result.unsqueeze(axis + 1).broadcast([*outer, runs[at], stride, *inner])
            result = repeated.reshape([*outer, runs[at] * stride, *inner]).slice(axis, 0, shape[axis])
        return result

    def forward(self, x: Expr, w: Expr, *bias: Expr) -> Expr:
        attributes = (self.strides, self.dilations, self.padding, self.padding, self.groups)
        return x.graph.call("conv_channels_first", [x, w, *bias], *attributes)

    def transposed(self, shape: Shape, x: Expr, w: Expr, *bias: Expr) -> Expr:
        """The transposed convolution, cut or extended at its far end to `shape`. A bias sets its dtype."""
        after = [
            (x.shape[2 + at] - 1) * self.strides[at] + self._reach(at) - self.padding[at] - shape[2 + at]
            for at in range(len(self.taps))
        ]
        out = DTYPE_NAMES[bias[0].dtype if bias else x.dtype]
        attributes = (self.strides, self.dilations, self.padding, after, self.groups, out)
        return x.graph.call("conv_transpose", [x, w, *bias], *attributes)

    def weight_gradient(self, image: Expr, gradient: Expr, on_gpu: bool) -> Expr:
        """Each window of `image` times the `gradient` at its position, summed over positions."""
        if on_gpu and self.groups == 1 and is_at_most(_LARGE_BATCH, image.shape[0]):
            # With the batch in the place of the channels this is a convolution, which stores no windows.
            attributes = (self.dilations, self.strides, self.padding, self.padding, 1)
            operands = [image.transpose(0, 1), gradient.transpose(0, 1)]
            sums = image.graph.call("conv_channels_first", operands, *attributes).transpose(0, 1)
            for at, taps in enumerate(self.taps):
                sums = sums.slice(2 + at, 0, taps)
            return sums
        image = self.windows(image, gradient.shape, 0)
        channels, filters = image.shape[1] // self.groups, gradient.shape[1] // self.groups
        count = gradient.shape[0] * product(gradient.shape[2:])
        windows = image.move_axis(1, gradient.rank - 1).reshape(
            [count, self.groups, channels * product(self.taps)]
        )
        sums = gradient.move_axis(1, 0).reshape([self.groups, filters, count]).matmul(windows.transpose(0, 1))
        return sums.reshape([gradient.shape[1], channels, *self.taps])
