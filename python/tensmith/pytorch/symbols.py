"""PyTorch's symbolic integers, as tensmith's dims and as values at run time.

Invariant: nothing here asks PyTorch a question about a symbolic value, since that would add a guard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node, Proxy
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from tensmith import _native
from tensmith.errors import UnsupportedError

from .expr import Size

# Stands in for a size that depends on data, where only costs or the order of strides are at stake.
_UNKNOWN_SIZE = 64
_LARGEST_SIZE = 1 << 48
_LARGEST_HALF = 1 << 62

_OPERATIONS: dict[type, Callable[[Any, Any], Size]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Max: _native.maximum,
    functions.Min: _native.minimum,
}


def expression(value: int | torch.SymInt) -> sympy.Expr:
    return value.node.expr if isinstance(value, torch.SymInt) else sympy.Integer(value)


class _Printer(PythonPrinter):
    def _print_Float(self, expr: sympy.Expr) -> str:
        """Every digit counts where a size is rounded down."""
        return repr(float(expr))


def as_function(size: sympy.Expr, symbols: Sequence[sympy.Symbol]) -> Callable[..., int]:
    """Computes `size` from the values of `symbols`, as PyTorch's guards do: also by way of floats."""
    source = f"lambda {', '.join(map(str, symbols))}: int({_Printer().doprint(size)})"
    function: Callable[..., int] = eval(source, {"__name__": __name__, "math": math, "torch": torch})
    function.__name__ = function.__qualname__ = "size"
    return function


@dataclass(frozen=True)
class Source:
    """Where a symbol's value is read: `read(node)` is `scale * symbol + shift`."""

    node: Node
    read: Callable[[Proxy], Any]
    scale: int
    shift: int


class Symbols:
    """The symbols of one ATen graph."""

    def __init__(self) -> None:
        self.sources: dict[sympy.Symbol, Source] = {}
        self.hints: dict[sympy.Symbol, int] = {}
        self.shape_env: Any = None

    def learn(self, node: Node) -> None:
        """Notes the symbols that can be read off `node`, whose value PyTorch will hold."""
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            for axis, (size, stride) in enumerate(zip(value.shape, value.stride(), strict=True)):
                self._learn(node, size, operator.methodcaller("size", axis))
                self._learn(node, stride, operator.methodcaller("stride", axis))
            self._learn(node, value.storage_offset(), operator.methodcaller("storage_offset"))
        else:
            self._learn(node, value, lambda integer: integer)

    def _learn(self, node: Node, value: object, read: Callable[[Proxy], Any]) -> None:
        if not isinstance(value, torch.SymInt):
            return
        self.shape_env = value.node.shape_env
        shift, term = value.node.expr.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self.sources:
            self.sources[symbol] = Source(node, read, int(scale), int(shift))
            if value.node.hint is not None:
                self.hints[symbol] = (int(value.node.hint) - int(shift)) // int(scale)

    def are_known(self, value: sympy.Expr) -> bool:
        return bool(value.free_symbols <= self.sources.keys())

    def hint(self, value: int | torch.SymInt | sympy.Expr) -> int:
        """The value in the call that was traced."""
        if isinstance(value, int):
            return value
        value = value.node.expr if isinstance(value, torch.SymInt) else value
        sizes = {
            symbol: sympy.Integer(self.hints.get(symbol, _UNKNOWN_SIZE)) for symbol in value.free_symbols
        }
        return int(value.xreplace(sizes))

    def memory_order(self, tensor: torch.Tensor) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        axes = [axis for axis, size in enumerate(tensor.shape) if self.hint(size) != 1]
        ordered = iter(sorted(axes, key=lambda axis: -self.hint(tensor.stride(axis))))
        return [next(ordered) if axis in axes else axis for axis in range(tensor.ndim)]

    def is_dense(self, tensor: torch.Tensor) -> bool:
        """Whether the elements fill a block of memory, each once."""
        step = 1
        for axis in reversed(self.memory_order(tensor)):
            size = self.hint(tensor.shape[axis])
            if size != 1 and self.hint(tensor.stride(axis)) != step:
                return False
            step *= max(size, 1)
        return True


class Dims:
    """The dims of one compiled region. What tensmith cannot express becomes a size of its own."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._translated: dict[sympy.Expr, Size] = {}
        #: What each named size of the region is, in PyTorch's terms.
        self.named: dict[_native.Dim, sympy.Expr] = {}
        #: The value of each at which costs are compared.
        self.typical: dict[str, int] = {}

    def of(self, value: int | torch.SymInt) -> Size:
        return value if isinstance(value, int) else self._translate(value.node.expr)

    def declare(self, symbol: sympy.Symbol, name: str, least: int, greatest: int) -> None:
        """Gives a symbol its name and its range, unless it has been used."""
        if symbol not in self._translated:
            self._translated[symbol] = self._name(symbol, least, greatest, name)

    def _translate(self, value: sympy.Expr) -> Size:
        if value not in self._translated:
            self._translated[value] = self._translate_new(value)
        return self._translated[value]

    def _translate_new(self, value: sympy.Expr) -> Size:
        if value.is_Integer:
            return int(value)
        if value.is_Pow and value.exp.is_Integer and 0 < value.exp <= 8:
            return functools.reduce(operator.mul, [self._translate(value.base)] * int(value.exp))
        if type(value) in _OPERATIONS and all(argument.is_integer for argument in value.args):
            return functools.reduce(_OPERATIONS[type(value)], map(self._translate, value.args))
        if not self._symbols.are_known(value):
            raise UnsupportedError(f"the size {value} cannot be worked out from the graph's inputs")
        bounds = self._symbols.shape_env.bound_sympy(value)
        if bounds.lower >= 0:
            return self._name(value, int(bounds.lower), int(min(bounds.upper, _LARGEST_SIZE)))
        # A named size is never negative, so an integer that may be is the difference of two. They are of
        # its half, since no axis can be as long as the greatest `i64`.
        half = functions.FloorDiv(value, 2)
        above, below = (self._name(functions.Max(side, 0), 0, _LARGEST_HALF) for side in (half, -half))
        return 2 * (above - below) + self._name(value - 2 * half, 0, 1)

    def _name(self, value: sympy.Expr, least: int, greatest: int, name: str = "") -> Size:
        if value.is_Integer:
            return int(value)
        name = name or (str(value) if value.is_Symbol else f"size{len(self.named)}")
        dim = _native.Dim(name, least, greatest)
        self.named[dim] = value
        self.typical[name] = min(max(self._symbols.hint(value), least), greatest)
        return dim
