"""Turns ATen nodes into a tensmith graph, through the tables in `ops`.

Invariant: each node's result has the dtype and shape that PyTorch inferred for it. A lowering that
disagrees makes the node unsupported, never wrong.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tensmith.errors import UnsupportedError

from .expr import DTYPE_NAMES, Expr, Graph, Size, product
from .launch import check_tensor
from .ops import LOWERINGS, Site
from .symbols import Dims, Symbols
from .weights import Weight

_SCALARS = (torch.SymFloat, torch.SymBool)


class Translation:
    """A graph in which the nodes that were not lowered are inputs, or weights if they have a value."""

    def __init__(self, symbols: Symbols, weights: Mapping[Node, Weight], floating: set[Node]) -> None:
        self.graph = Graph()
        self.dims = Dims(symbols)
        self.inputs: list[Node] = []
        self._symbols, self._weights, self._floating = symbols, weights, floating
        self._values: dict[Node, Any] = {}
        self._row_major: set[Node] = set()

    def lower(self, node: Node) -> None:
        """Adds `node`, or raises `UnsupportedError` with the reason."""
        arguments, keywords = map_arg((node.args, node.kwargs), self.value)
        if node.target is operator.getitem:
            self._values[node] = operator.getitem(*arguments)
            return
        lowering = LOWERINGS.get(node.target)
        if lowering is None:
            raise UnsupportedError("tensmith has no such op")
        expected = node.meta.get("val")
        self.graph.builder.set_origin(node.name)
        site = Site(self.graph, node, self.dims, self._symbols)
        if isinstance(expected, torch.Tensor):
            check_tensor(expected)
            is_empty = 0 in site.shape
            result = site.full(0) if is_empty else lowering(site, *arguments, **keywords)
            self._values[node] = self._conform(result, expected)
            return
        results = lowering(site, *arguments, **keywords)
        used = {user.args[1] for user in node.users if user.target is operator.getitem}
        self._values[node] = {
            index: self._conform(results[index] if index < len(results) else None, user_value(node, index))
            for index in used
            if isinstance(index, int)
        }

    def output(self, node: Node) -> None:
        """Makes `node` an output, with its axes in the order in which PyTorch has them in memory."""
        value = self.value(node).permute(self._symbols.memory_order(node.meta["val"]))
        self.graph.builder.output(node.name, value.handle)

    def overwrite(self, old: Node, new: Node) -> bool:
        """Makes `new` the next value of the input `old`, if that is row-major and has its shape."""
        before, after = self.value(old), self.value(new)
        if old not in self._row_major or before.shape != after.shape:
            return False
        self.graph.builder.update_state(before.handle, after.handle)
        return True

    def declare_sizes(self) -> dict[str, sympy.Expr]:
        """Adds an empty input, of shape `[size, 0]`, for each named size that no input has as an axis."""
        axes = {size for node in self.inputs for size in self._values[node].shape}
        unbound = [dim for dim in self.dims.named if dim not in axes]
        for dim in unbound:
            self.graph.builder.input(f"size {dim}", "u8", [dim, 0], None)
        return {f"size {dim}": self.dims.named[dim] for dim in unbound}

    def _conform(self, result: Expr | None, expected: object) -> Expr:
        if result is None or not isinstance(expected, torch.Tensor):
            raise UnsupportedError("tensmith does not compute one of the results that are used")
        check_tensor(expected)
        shape = [self.dims.of(size) for size in expected.shape]
        result = result.cast(expected.dtype)
        return result if result.shape == shape else result.call("coerce", shape)

    def value(self, node: Node) -> Any:
        """What stands for `node` in the graph: an `Expr`, a size or a number."""
        if node in self._values:
            return self._values[node]
        if node.op == "get_attr":
            # A function that a higher-order op calls.
            attribute = getattr(node.graph.owning_module, str(node.target))
            if isinstance(attribute, GraphModule):
                return attribute
        value = self._weights[node].tensor if node in self._weights else node.meta.get("val")
        if isinstance(value, torch.SymInt):
            return self.dims.of(value)
        if isinstance(value, int | float):
            return value
        if isinstance(value, _SCALARS):
            self._values[node] = self._input(node, "f64" if isinstance(value, torch.SymFloat) else "bool", [])
        elif node in self._floating:
            self.lower(node)
        elif isinstance(value, torch.Tensor):
            check_tensor(value)
            self._values[node] = (
                self._weight(node) if node in self._weights else self._tensor_input(node, value)
            )
        else:
            raise UnsupportedError(f"an operand is a {type(value).__name__}")
        return self._values[node]

    def _tensor_input(self, node: Node, value: torch.Tensor) -> Expr:
        shape = [self.dims.of(size) for size in value.shape]
        strides = [self.dims.of(stride) for stride in value.stride()]
        row_major = all(
            size == 1 or strides[axis] == product(shape[axis + 1 :]) for axis, size in enumerate(shape)
        )
        if row_major:
            self._row_major.add(node)
        return self._input(
            node, DTYPE_NAMES[value.dtype], shape, None if row_major or 0 in shape else strides
        )

    def _input(self, node: Node, dtype: str, shape: list[Size], strides: list[Size] | None = None) -> Expr:
        self.inputs.append(node)
        return Expr(self.graph, self.graph.builder.input(node.name, dtype, shape, strides))

    def _weight(self, node: Node) -> Expr:
        weight = self._weights[node]
        handle = self.graph.builder.weight(node.name, weight.native)
        return Expr(self.graph, handle).permute(
            [weight.order.index(axis) for axis in range(len(weight.order))]
        )


def user_value(node: Node, index: int) -> object:
    """What PyTorch inferred for one of the several results of `node`."""
    return next(user.meta.get("val") for user in node.users if user.args[1:] == (index,))
