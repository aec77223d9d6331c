"""Splits an ATen graph into regions that tensmith compiles and the ops that PyTorch runs between them.

Views and arithmetic on sizes *float*: they belong to no region, and are redone wherever they are
used. So a view is never copied out of a region, and outputs alias each other as they do in eager mode.
The exception is a slice that is all that a graph returns of a value: the region computes that alone.

Invariant: the ops left to PyTorch keep their order, so random numbers are drawn as in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch._ops import OpOverload
from torch.fx import Node

from tensmith.errors import Error, UnsupportedError

from .symbols import Symbols
from .translate import Translation
from .weights import Weight

aten = torch.ops.aten

#: Ops that read only a tensor's metadata.
QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)
_UNINITIALIZED = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
_READ_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)
_PICKS = (
    aten._unsafe_view.default,
    aten.alias.default,
    aten.diagonal.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
    aten.view.default,
)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


@dataclass
class Region:
    """Nodes that compile to one program, and those of them that are used elsewhere."""

    nodes: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)


class Partition:
    """The steps that run an ATen graph."""

    def __init__(self, graph: torch.fx.Graph, constants: Mapping[Node, Weight]) -> None:
        self.symbols = Symbols()
        self.floating: set[Node] = set()
        #: Why each op that is left to PyTorch is.
        self.unsupported: dict[Node, str] = {}
        self.steps: list[Node | Region] = []
        self._reads_storage = any(node.target in _READ_STORAGE for node in graph.nodes)
        compiled = self._classify(graph, constants)
        #: The views that regions compute in place of what they are views of.
        self.slices = set() if self._reads_storage else self._returned_slices(graph, compiled)
        self.floating -= self.slices
        self._schedule(graph, compiled | self.slices)

    def _classify(self, graph: torch.fx.Graph, constants: Mapping[Node, Weight]) -> set[Node]:
        """Finds the nodes that compile by trying each, so that there is no second table to keep right."""
        trial = Translation(self.symbols, constants, self.floating)
        compiled: set[Node] = set()
        for node in graph.nodes:
            if node.op != "call_function" or node.meta.get("val") is None:
                self.symbols.learn(node)
            elif node.target is operator.getitem:
                self._follow(node, trial, compiled)
            elif _is_arithmetic_on_sizes(node):
                self.floating.add(node)
            elif reason := self._refusal(node, trial):
                self.unsupported[node] = reason
                self.symbols.learn(node)
            else:
                (self.floating if _is_free(node) else compiled).add(node)
        return compiled

    def _follow(self, item: Node, trial: Translation, compiled: set[Node]) -> None:
        """One of several results goes where the op that made them went."""
        group = next((group for group in (compiled, self.floating) if item.args[0] in group), None)
        if group is None:
            self.symbols.learn(item)
        else:
            group.add(item)
            trial.lower(item)

    def _refusal(self, node: Node, trial: Translation) -> str | None:
        try:
            self._check_storage(node)
            trial.lower(node)
        # The last two are how a lowering meets an argument that it has no parameter or no type for.
        except (Error, TypeError, OverflowError) as error:
            return str(error)
        return None

    def _check_storage(self, node: Node) -> None:
        """A region's output has no memory around its elements, where `as_strided` could look."""
        value = node.meta["val"]
        if not self._reads_storage or _is_free(node) or not isinstance(value, torch.Tensor):
            return
        if not self.symbols.is_dense(value) or self.symbols.hint(value.storage_offset()) != 0:
            raise UnsupportedError("`as_strided` may read the memory around the result")

    def _returned_slices(self, graph: torch.fx.Graph, compiled: set[Node]) -> set[Node]:
        """The returned views that are a small part of a compiled value, and all that PyTorch sees of it."""
        seen: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if node not in compiled and node not in self.floating:
                for operand in node.all_input_nodes:
                    for source in self._sources([operand]):
                        seen.setdefault(source, []).append(operand if node.op == "output" else source)
        only = (
            (source, views[0]) for source, views in seen.items() if source in compiled and len(views) == 1
        )
        return {view for source, view in only if self._is_small_part(view, source)}

    def _is_small_part(self, view: Node, whole: Node) -> bool:
        part, source = view.meta["val"], whole.meta["val"]
        if view is whole or not isinstance(part, torch.Tensor) or not isinstance(source, torch.Tensor):
            return False
        # Other views may give one element several places.
        while view is not whole and view.target in _PICKS and isinstance(view.args[0], Node):
            view = view.args[0]
        return view is whole and 0 < 2 * self.symbols.hint(part.numel()) <= self.symbols.hint(source.numel())

    def _schedule(self, graph: torch.fx.Graph, compiled: set[Node]) -> None:
        """Keeps a region open until PyTorch needs one of its values, or may write to one of its inputs."""
        homes: dict[Node, Region] = {}
        exported: set[Node] = set()
        region = Region()
        for node in graph.nodes:
            if node in self.floating:
                continue
            sources = [source for source in self._sources(node.all_input_nodes) if source in homes]
            if node in compiled:
                region.nodes.append(node)
                homes[node] = region
                sources = [source for source in sources if homes[source] is not region]
            else:
                if region.nodes and (_may_write(node) or any(homes[source] is region for source in sources)):
                    self.steps.append(region)
                    region = Region()
                self.steps.append(node)
            for source in sources:
                if source not in exported:
                    exported.add(source)
                    homes[source].outputs.append(source)

    def _sources(self, operands: Iterable[Node]) -> list[Node]:
        """The nodes whose values `operands` are made from, looking through those that float."""
        sources, waiting, seen = [], list(operands)[::-1], set()
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            if node not in self.floating:
                sources.append(node)
            elif not self.is_known_size(node):
                waiting.extend(node.all_input_nodes)
        return sources

    def is_known_size(self, node: Node) -> bool:
        """Whether `node` asks a tensor for a size that can be worked out without the tensor."""
        value = node.meta.get("val")
        return node.target in QUERIES and (
            not isinstance(value, torch.SymInt) or self.symbols.are_known(value.node.expr)
        )


def _is_arithmetic_on_sizes(node: Node) -> bool:
    values = [node.meta["val"], *(operand.meta.get("val") for operand in node.all_input_nodes)]
    return node.target in QUERIES or all(isinstance(value, _NUMBERS) for value in values)


def _is_free(node: Node) -> bool:
    """Whether PyTorch runs the op without touching an element."""
    op = node.target
    return isinstance(op, OpOverload) and (
        op.is_view or op is aten._unsafe_view.default or op in _UNINITIALIZED
    )


def _may_write(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return node.op == "output"
    return not isinstance(node.target, OpOverload) or node.target._schema.is_mutable
