"""Tensors under construction, as a thin layer over the Rust builder.

Invariant: nothing here promotes. A number takes the dtype of the expression beside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from tensmith._native import Builder, Dim
from tensmith.errors import UnsupportedError

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "Sequence[Size]"
Operand: TypeAlias = "Expr | Dim | float"

DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.bool: "bool",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch does arithmetic on `dtype`."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def product(sizes: Shape) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


class Graph:
    """A graph under construction."""

    def __init__(self) -> None:
        self.builder = Builder()

    def call(self, name: str, operands: Sequence[Expr], *attributes: object) -> Expr:
        return Expr(self, self.builder.call(name, [x.handle for x in operands], attributes))

    def operand(self, value: Operand, dtype: torch.dtype) -> Expr:
        """`value` as a tensor of `dtype`."""
        if isinstance(value, Expr):
            return value.cast(dtype)
        if isinstance(value, Dim):
            return self.call("size", [], value).cast(dtype)
        return Expr(self, self.builder.scalar(DTYPE_NAMES[dtype], value))

    def full(self, shape: Shape, value: Operand, dtype: torch.dtype) -> Expr:
        return self.operand(value, dtype).broadcast(shape)

    def iota(self, length: Size) -> Expr:
        return self.call("iota", [], length)


class Expr:
    """A tensor in a `Graph`. Operators broadcast, and integer `/` and `%` round toward zero."""

    __slots__ = ("dtype", "graph", "handle", "shape")

    def __init__(self, graph: Graph, handle: int) -> None:
        self.graph, self.handle = graph, handle
        dtype, self.shape = graph.builder.type_of(handle)
        self.dtype = _DTYPES[dtype]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        """The axis counted from the front."""
        return axis % max(self.rank, 1)

    def call(self, name: str, *attributes: object) -> Expr:
        """Applies the function `name` of the text form, which takes no other tensor."""
        return self.graph.call(name, [self], *attributes)

    def combine(self, name: str, other: Operand) -> Expr:
        """Applies the function `name` of the text form to two tensors."""
        return self.graph.call(name, [self, self.like(other)])

    def like(self, other: Operand) -> Expr:
        return other if isinstance(other, Expr) else self.graph.operand(other, self.dtype)

    def cast(self, dtype: torch.dtype) -> Expr:
        return self if dtype == self.dtype else self.call("cast", DTYPE_NAMES[dtype])

    def widen(self) -> Expr:
        return self.cast(widened(self.dtype))

    def select(self, if_true: Operand, if_false: Operand) -> Expr:
        """Chooses by this mask. At least one of the choices is a tensor."""
        typed = if_true if isinstance(if_true, Expr) else self.like(if_false)
        return self.graph.call("select", [self, typed.like(if_true), typed.like(if_false)])

    def eq(self, other: Operand) -> Expr:
        return self.combine("eq", other)

    def ne(self, other: Operand) -> Expr:
        return self.combine("ne", other)

    def maximum(self, other: Operand) -> Expr:
        return self.combine("maximum", other)

    def minimum(self, other: Operand) -> Expr:
        return self.combine("minimum", other)

    def is_nan(self) -> Expr:
        return self.ne(self)

    def matmul(self, other: Expr) -> Expr:
        return self.combine("matmul", other)

    def reduce(self, name: str, *axes: int) -> Expr:
        """The `sum`, `prod`, `max`, `min` or `mean` along `axes`, which stay with size 1."""
        return self.call(name, axes)

    def reshape(self, shape: Shape) -> Expr:
        return self.call("reshape", shape)

    def broadcast(self, shape: Shape) -> Expr:
        return self.call("broadcast", shape)

    def permute(self, order: Sequence[int]) -> Expr:
        return self.call("permute", [self.axis(axis) for axis in order])

    def transpose(self, a: int = -2, b: int = -1) -> Expr:
        return self.call("transpose", a, b)

    def move_axis(self, source: int, destination: int) -> Expr:
        order = [axis for axis in range(self.rank) if axis != source]
        return self.permute([*order[:destination], source, *order[destination:]])

    def unsqueeze(self, axis: int) -> Expr:
        return self.call("unsqueeze", axis)

    def squeeze(self, axis: int) -> Expr:
        return self.call("squeeze", axis)

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Expr:
        return self.call("slice", axis, start, length, step)

    def at_least_1d(self) -> Expr:
        """PyTorch lets a tensor of rank 0 have an axis 0."""
        return self if self.rank else self.unsqueeze(0)

    def along(self, axis: int, rank: int) -> Expr:
        """This vector, laid along `axis` of a tensor of `rank`."""
        return self.reshape([self.shape[0] if at == axis % rank else 1 for at in range(rank)])

    def positions(self, axis: int) -> Expr:
        """Each element's index along `axis`, ready to broadcast."""
        return self.graph.iota(self.shape[axis]).along(axis, self.rank)

    def __add__(self, other: Operand) -> Expr:
        return self.combine("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.combine("sub", other)

    def __rsub__(self, other: Operand) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self.combine("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.combine("div", other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Expr:
        return self.combine("rem", other)

    def __and__(self, other: Operand) -> Expr:
        return self.combine("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.combine("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self.combine("xor", other)

    def __lt__(self, other: Operand) -> Expr:
        return self.combine("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self.combine("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.like(other) <= self

    def __neg__(self) -> Expr:
        return self.call("neg")

    def __invert__(self) -> Expr:
        return self.call("not")

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError("an attribute is known only at run time")

    __bool__ = __float__ = __index__ = _refuse
