"""Seeded expressions in PyTorch, with their inputs, that go looking for edges.

An expression is a few ops whose results are exact, then any op, and then perhaps one that does not magnify
rounding errors. So it has one right answer, up to the rounding of a single op.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

FLOATS = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SCALES = [0.2, 1 / 3, 0.5, 0.6, 0.7, 1.0, 1.1, 1.2, 1.5, 1.7, 2.0, 2.1, 2.5, 3.0]

#: The names in an expression: two images of one shape, a mask of that shape, indices into their last axis,
#: a number, and weights with three taps by three.
PARAMETERS = ["x", "y", "mask", "i", "s", "w"]

# `$` stands for the operand.
EXACT = """
    $; $; $; -$; $.abs(); $.flip(-1); $.roll(1, 2); $.round(); torch.where(mask, $, y); $.maximum(y);
    $.contiguous()
"""
HARMLESS = "$; $; $; -$; $.relu(); $.flatten(); $.isnan(); $.double()"
WITH_A_NUMBER = """
    $ + s; s - $; $ * s; $ / s; $ // s; $ % s; $.fmod(s); $.div(s, rounding_mode='trunc'); $ ** s;
    s ** $; $.add(y, alpha=s); $ < s; $ >= s; $ == s; $ & s; $ ^ s; $ << s; $ >> s; $.clamp(min=s);
    $.clamp(max=s); $.clamp(0, s); $.clamp_min(s); $.clamp_max(s); F.hardtanh($, -1, abs(s));
    $.masked_fill(mask, s); torch.where(mask, $, s); torch.full_like($, s); F.pad($, (1, 2), value=s);
    $.index_fill(-1, i, s); $.scatter(-1, i.view(1, 1, 1, -1), s); F.threshold($, s, 1); $.copysign(s)
"""
WITH_A_TENSOR = """
    $ + y; $ - y; $ * y; $ / y; $ // y; $ % y; $.fmod(y); $.div(y, rounding_mode='trunc'); $ ** y;
    $ <= y; $ != y; $.minimum(y); $.fmax(y); $ | y; $ << y; $ >> y; $.clamp(min=y); $ * mask;
    $ + y.flatten()[0]; $.logical_xor(y); torch.cat([$, y], 2); $.atan2(y)
"""
INDEXED = """
    $[..., i]; $.index_select(-1, i); $.gather(-1, i.expand(1, 1, 2, -1)); $.take(i);
    $.index_add(-1, i, y[..., :2]); $.index_copy(-1, i, y[..., :2]); $.index_fill(-1, i, 1);
    $.scatter_add(-1, i.view(1, 1, 1, -1), y); $.scatter_reduce(-1, i.view(1, 1, 1, -1), y, 'amax');
    F.embedding(i, $[0, 0].T); $.index_put((i * 0, i * 0, i * 0, i), y[0, 0, 0, :2]);
    F.nll_loss($[0, 0, :2], i, reduction='none')
"""
ALONE = """
    $.sum(-1); $.mean(2); $.amax((1, 2)); $.argmax(-1); $.min(2).indices; $.cumsum(-1); $.var(-1);
    $.cummax(2).values; $.sort(stable=True).indices; $.any(1); $.softmax(-1); $.log_softmax(2);
    $.logsumexp(-1); $.exp(); $.log(); $.sqrt(); $.tanh(); $.sigmoid(); $.sign(); $.floor();
    $.reciprocal(); $.nan_to_num(); F.softplus($); F.elu($); F.leaky_relu($); F.hardswish($);
    F.layer_norm($, $.shape[-1:]); $.tril(); $.bool(); $.half(); $.bfloat16(); $ @ y.mT;
    F.pad($, (2, 1, 0, 1), mode='reflect'); F.unfold($, 2, padding=1); $[..., : int($.shape[-1] * 0.7)];
    $.new_ones(math.ceil($.shape[2] / 3), round($.shape[3] * 1.5))
"""


@dataclass(frozen=True)
class Case:
    expression: str
    #: The values of `PARAMETERS`, for each call.
    calls: list[list[Any]]

    def __str__(self) -> str:
        x, y, _, i, s, _ = zip(*self.calls, strict=True)
        shapes = [f"{list(each.shape)} by {each.stride()}" for each in x]
        indices = [each.tolist() for each in i]
        specials = [each[~each.isfinite()].tolist() for each in x]
        return (
            f"{self.expression} with x: {x[0].dtype} {shapes} {specials}, y: {y[0].dtype}, {s=}, i={indices}"
        )


class Generator:
    """Draws cases. Some of them are invalid, which eager mode is left to tell."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._tensors = torch.Generator().manual_seed(seed)

    def case(self, calls: int) -> Case:
        choose = self._random.choice
        families: list[tuple[Callable[[], str], list[torch.dtype]]] = [
            (lambda: self._one_of(WITH_A_NUMBER), INTEGERS),
            (lambda: self._one_of(WITH_A_NUMBER), FLOATS + INTEGERS),
            (lambda: self._one_of(WITH_A_TENSOR), [*FLOATS, *INTEGERS, torch.bool]),
            (lambda: self._one_of(INDEXED), [*FLOATS, torch.int32, torch.bool]),
            (lambda: self._one_of(ALONE), [*FLOATS, *FLOATS, *INTEGERS]),
            (self._resize, [*FLOATS, torch.uint8]),
            (self._window, FLOATS),
        ]
        family, dtypes = choose(families)
        expression = "x"
        for op in (self._one_of(EXACT), family(), self._one_of(HARMLESS)):
            expression = op.replace("$", expression if expression == "x" else f"({expression})")

        dtype = choose(dtypes)
        other = choose([dtype, dtype, dtype, choose(FLOATS + INTEGERS)])
        numbers = self._numbers(dtype)
        channels = choose([1, 2, 4])
        layout = choose([torch.contiguous_format, torch.channels_last])
        return Case(
            expression, [self._call(dtype, other, channels, layout, choose(numbers)) for _ in range(calls)]
        )

    def _one_of(self, ops: str) -> str:
        return self._random.choice(ops.split(";")).strip()

    def _resize(self) -> str:
        choose = self._random.choice
        rank = choose([1, 2, 2, 2, 3])
        operand = {1: "$[0]", 2: "$", 3: "$[None]"}[rank]
        linear = {1: "linear", 2: "bilinear", 3: "trilinear"}[rank]
        mode = choose(["nearest", "nearest", "nearest-exact", linear, "bicubic" if rank == 2 else linear])
        if self._random.random() < 0.7:
            target = f"scale_factor={[choose(SCALES) for _ in range(rank)]}"
            target += choose(["", "", ", recompute_scale_factor=True"])
        else:
            # A long last axis takes the CPU to another kernel.
            target = (
                f"size={[self._random.randint(1, 12) for _ in range(rank - 1)] + [choose([3, 7, 14, 133])]}"
            )
        corners = "" if mode.startswith("nearest") else f", align_corners={choose([False, True])}"
        return f"F.interpolate({operand}, {target}, mode='{mode}'{corners})"

    def _window(self) -> str:
        choose = self._random.choice
        stride = choose([1, 2, 3])
        padding = choose([0, 1])
        dilation = choose([1, 2])
        grid = "torch.stack([y[:, 0], y[:, 0].flip(1)], 3).float() / 2"
        pooling = f"{choose([2, 3])}, {stride}, {padding}, ceil_mode={choose([False, True])}"
        size = (choose([1, 2, 3]), choose([1, 4, 5]))
        sampling = f"'{choose(['bilinear', 'nearest'])}', '{choose(['zeros', 'border', 'reflection'])}'"
        return choose(
            [
                f"F.max_pool2d($, {pooling}, dilation={dilation}, return_indices=True)[{choose([0, 1])}]",
                f"F.avg_pool2d($, {pooling}, count_include_pad={choose([False, True])})",
                f"F.adaptive_avg_pool2d($, {size})",
                f"F.conv2d($, w, stride={stride}, padding={padding})",
                f"F.conv_transpose2d($, w, stride={stride}, padding={padding})",
                f"F.grid_sample($.float(), {grid}, {sampling}, {bool(padding)})",
            ]
        )

    def _numbers(self, dtype: torch.dtype) -> list[float]:
        """Numbers of one Python type, so that Dynamo makes one symbol of two of them."""
        if dtype in INTEGERS and self._random.random() < 0.8:
            least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            beyond = [] if dtype == torch.int64 else [least - 1, greatest + 1, greatest + 45, -greatest - 45]
            return [-1, 0, 2, 3, 7, least + 1, greatest, *beyond]
        greatest = torch.finfo(dtype if dtype in FLOATS else torch.float32).max
        return [-1.5, 0.0, 0.1, 0.5, 2.0, 3.0, 300.0, greatest, -2 * greatest, math.inf, math.nan]

    def _call(
        self,
        dtype: torch.dtype,
        other: torch.dtype,
        channels: int,
        layout: torch.memory_format,
        number: float,
    ) -> list[Any]:
        shape = [2, channels, self._random.randint(3, 9), self._random.randint(3, 12)]
        x = self._tensor(shape, dtype)
        if dtype in FLOATS and self._random.random() < 0.7:
            # The first element is where a formula looks when it has nowhere to look.
            place = self._random.choice(
                [0, self._random.randrange(x.numel()), self._random.randrange(x.numel())]
            )
            x.view(-1)[place] = self._random.choice([math.nan, math.inf, -math.inf])
        y = self._tensor(shape, other)
        if self._random.random() < 0.8:
            y.masked_fill_(y == 0, 1)
        mask = self._tensor(shape, torch.bool)
        indices = self._random.sample(range(shape[-1]), 2)
        indices[1] -= self._random.choice([0, 0, 0, 0, shape[-1], shape[-1], -shape[-1]])
        weights = self._tensor([channels, channels, 3, 3], dtype)
        return [x.contiguous(memory_format=layout), y, mask, torch.tensor(indices), number, weights]

    def _tensor(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        values = torch.randn(shape, generator=self._tensors)
        if dtype == torch.bool:
            return values > 0
        if dtype in FLOATS:
            # Eighths are exact in every dtype, and make ties.
            return ((values * 12).round() / 8).to(dtype)
        small = (values * 5).long().to(dtype)
        return small.masked_fill(values > 1.5, torch.iinfo(dtype).max).masked_fill(
            values < -1.5, torch.iinfo(dtype).min + 1
        )
