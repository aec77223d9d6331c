"""The table from ATen ops to their lowerings, and what a lowering knows of its node."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverloadPacket
from torch.fx import Node

from tensmith.errors import UnsupportedError
from tensmith.pytorch.expr import Expr, Graph, Operand, Size
from tensmith.pytorch.symbols import Dims, Symbols

aten = torch.ops.aten
prims = torch.ops.prims

#: A lowering takes a `Site`, then the op's arguments. Its result is cast to the dtype that is due.
LOWERINGS: dict[object, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def lowers(*ops: object) -> Callable[[Function], Function]:
    """Registers a lowering. An op stands for all of its overloads that write to no argument."""

    def register(lowering: Function) -> Function:
        for op in ops:
            if isinstance(op, OpOverloadPacket):
                overloads = (getattr(op, name) for name in op.overloads())
                LOWERINGS.update((each, lowering) for each in overloads if not each._schema.is_mutable)
            else:
                LOWERINGS[op] = lowering
        return lowering

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


@dataclass(frozen=True)
class Site:
    """The node that is being lowered."""

    graph: Graph
    node: Node
    dims: Dims
    symbols: Symbols

    def result(self, index: int = 0) -> torch.Tensor:
        """What PyTorch inferred for a result."""
        value = self.node.meta["val"]
        result: torch.Tensor = value if isinstance(value, torch.Tensor) else value[index]
        return result

    def argument(self, index: int) -> Any:
        """What PyTorch inferred for an argument."""
        argument = self.node.args[index]
        return argument.meta["val"] if isinstance(argument, Node) else argument

    def shape_of(self, index: int) -> list[Size]:
        return [self.dims.of(size) for size in self.result(index).shape]

    @property
    def shape(self) -> list[Size]:
        return self.shape_of(0)

    @property
    def dtype(self) -> torch.dtype:
        return self.result().dtype

    def full(self, value: Operand) -> Expr:
        """`value`, with the result's dtype and shape."""
        return self.graph.full(self.shape, value, self.dtype)
