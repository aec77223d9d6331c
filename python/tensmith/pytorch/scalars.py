"""The numbers that eager mode refuses, because an op's dtype cannot hold them.

An operand of arithmetic wraps or rounds, as in `x + 300` on bytes. A number that is to be stored, or that is
a setting of the op, is checked.

Invariant: a check is made at each call, so it also holds for a number that Dynamo has made symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from .expr import DTYPE_NAMES, widened

aten = torch.ops.aten

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)

# The checked arguments of the ops that have a lowering. These are stored as elements of the result.
_ELEMENTS = {
    aten.constant_pad_nd: ["value"],
    aten.fill: ["value"],
    aten.full: ["fill_value"],
    aten.full_like: ["fill_value"],
    aten.index_fill: ["value"],
    aten.masked_fill: ["value"],
    aten.scalar_tensor: ["s"],
    aten.scatter: ["value"],
}
# These take part in arithmetic, which a GPU does in `f32` for half floats.
_SETTINGS = {
    aten.add: ["alpha"],
    aten.clamp: ["min", "max"],
    aten.clamp_max: ["max"],
    aten.clamp_min: ["min"],
    aten.hardtanh: ["min_val", "max_val"],
    aten.index_add: ["alpha"],
    aten.pow: ["exponent"],
    aten.rsub: ["alpha"],
    aten.sub: ["alpha"],
}
_FILLS = (aten.fill, aten.full, aten.full_like, aten.scalar_tensor)


@dataclass(frozen=True)
class Conversion:
    """The numbers that one argument may be."""

    argument: str
    dtype: torch.dtype
    least: float
    greatest: float

    @staticmethod
    def to(dtype: torch.dtype, argument: str, is_integer: bool) -> Conversion:
        if dtype == torch.bool:
            return Conversion(argument, dtype, -math.inf, math.inf)
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        # A negative integer stands for its two's complement, so that -1 is every bit.
        least = -limits.max if is_integer and not dtype.is_signed else limits.min
        return Conversion(argument, dtype, least, limits.max)

    def accepts(self, number: float) -> bool:
        if not math.isfinite(number):
            return self.dtype.is_floating_point or self.dtype == torch.bool
        return self.least <= number <= self.greatest

    def check(self, number: float) -> None:
        if not self.accepts(number):
            raise RuntimeError(
                f"{self.argument} is {number}, which cannot be converted to {self.dtype} without overflow\n"
                f"help: use a number from {self.least} to {self.greatest}, or a wider dtype"
            )


def conversions(node: Node) -> Iterator[tuple[Node | float, Conversion]]:
    """The numbers among the arguments of `node` that eager mode checks."""
    op, result = node.target, node.meta.get("val")
    if not isinstance(op, OpOverload) or not isinstance(result, torch.Tensor):
        return
    given = _by_name(op, node.args, node.kwargs)
    for name in [*_ELEMENTS.get(op.overloadpacket, []), *_SETTINGS.get(op.overloadpacket, [])]:
        number: Any = given.get(name)
        value = number.meta.get("val") if isinstance(number, Node) else number
        if isinstance(value, _NUMBERS):
            is_integer = isinstance(value, int | torch.SymInt)
            conversion = Conversion.to(_checked_dtype(op, result), f"`{name}` of `{node.name}`", is_integer)
            yield number, conversion if result.is_floating_point() else _on_integers(op, name, conversion)


def _checked_dtype(op: OpOverload, result: torch.Tensor) -> torch.dtype:
    if not result.is_floating_point():
        return result.dtype
    # These let a number round to infinity: powers, and the filling of one half float.
    is_lone = all(isinstance(size, int) and size == 1 for size in result.shape)
    if op.overloadpacket is aten.pow and result.dtype == torch.float32:
        return torch.float64
    if op.overloadpacket in _FILLS and is_lone and result.dtype != torch.float32:
        return torch.float64
    return widened(result.dtype) if result.is_cuda and op.overloadpacket in _SETTINGS else result.dtype


def _on_integers(op: OpOverload, name: str, conversion: Conversion) -> Conversion:
    """A bound that no element can pass is no error. A negative power is one."""
    if op.overloadpacket is aten.pow:
        return replace(conversion, least=0)
    if name in ("min", "min_val"):
        return replace(conversion, least=-math.inf)
    if name in ("max", "max_val"):
        least = conversion.least if conversion.dtype.is_signed else 0
        return replace(conversion, least=least, greatest=math.inf)
    return conversion


def has_misfit(op: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    """Whether a fixed `Scalar` among the arguments does not fit the dtype that is given, or the first's."""
    x = arguments[0] if arguments else None
    if not isinstance(x, torch.Tensor):
        return False
    dtype = keywords.get("dtype") or x.dtype
    if dtype not in DTYPE_NAMES:
        return False
    # Gradients follow a forward op that has been checked, and a GPU computes half floats in `f32`.
    if x.is_cuda or "backward" in op.name():
        dtype = widened(dtype)
    given = _by_name(op, arguments, keywords)
    for parameter in op._schema.arguments:
        number: Any = given.get(parameter.name)
        is_fixed_scalar = isinstance(parameter.type, torch.NumberType) and isinstance(number, int | float)
        if is_fixed_scalar and not Conversion.to(dtype, parameter.name, isinstance(number, int)).accepts(
            number
        ):
            return True
    return False


def _by_name(op: OpOverload, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    names = (parameter.name for parameter in op._schema.arguments)
    return {**dict(zip(names, arguments, strict=False)), **keywords}
