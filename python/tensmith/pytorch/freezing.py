"""Keeps one compiled form of a graph for each set of parameters that it is frozen with.

Dynamo reuses a graph for every instance of a module, so the graph alone does not say which weights
a call means.

Invariant: a frozen form runs only on the tensors that it was made from, only while they are unchanged, and
is dropped with them.
"""

from __future__ import annotations

import collections
import operator
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from .weights import FrozenWeight, Watch, Weight, can_be_watched, is_large

aten = torch.ops.aten

Driver = Callable[..., Any]
Build = Callable[[Mapping[Node, Weight]], Driver]

# Parameters that change this often are being trained or streamed, and packing them is a loss.
_MOST_CHANGES = 8
# The ops whose constant operands are packed, and which of their arguments those are.
_PACKED_OPERANDS = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.mv.default: (0,),
    aten._int_mm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.baddbmm.default: (1, 2),
    aten.addbmm.default: (1, 2),
    aten.convolution.default: (1,),
}

_version = operator.attrgetter("_version")
_is_stale = operator.attrgetter("is_stale")


def freezable_inputs(module: GraphModule) -> dict[int, Node]:
    """The parameters and buffers of the graph being compiled that gain from freezing, by position.

    A small one may let rules merge the weights around it. A large one gains only by being packed.
    """
    metadata: Any = TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    first = len(inputs) - len(metadata.input_info)
    read_only = {
        first + index: inputs[first + index]
        for index in metadata.static_input_indices
        if _has_fixed_size(inputs[first + index].meta.get("val"))
        and not (metadata.input_info[index].mutates_data or metadata.input_info[index].mutates_metadata)
    }
    packed = _packed(module.graph, set(read_only.values()))
    return {at: node for at, node in read_only.items() if node in packed or not is_large(node.meta["val"])}


def _has_fixed_size(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return all(isinstance(size, int) for size in value.shape)


def _packed(graph: torch.fx.Graph, parameters: set[Node]) -> set[Node]:
    """The nodes that go into an operand of a product which is made of nothing but `parameters`."""
    varying: set[Node] = set()
    for node in graph.nodes:
        is_data = node.op == "placeholder" and node not in parameters
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        if not is_size and (is_data or not varying.isdisjoint(node.all_input_nodes)):
            varying.add(node)

    packed: set[Node] = set()
    for node in reversed(graph.nodes):
        operands = [node.args[at] for at in _PACKED_OPERANDS.get(node.target, ())]
        if node in packed:
            operands = node.all_input_nodes
        packed.update(operand for operand in operands if operand not in varying)
    return packed


class Frozen:
    """A graph's drivers, by the parameters in them."""

    def __init__(self, inputs: dict[int, Node], build: Build) -> None:
        self._inputs = inputs
        self._build = build
        self._forms: dict[tuple[int, ...], _Form] = {}

    def driver(self, arguments: Sequence[Any]) -> Driver:
        tensors = [arguments[position] for position in self._inputs]
        key = tuple(map(id, tensors))
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = _Form(lambda _: self._forms.pop(key, None))
        if not form.is_current(tensors):
            form.freeze(list(self._inputs.values()), tensors, self._build)
        return form.driver()


class _Form:
    """The graph, compiled for one set of tensors as they were when it was last frozen."""

    def __init__(self, forget: Callable[[Any], object]) -> None:
        self._forget = forget
        self._driver: Driver | None = None
        self._builds = 0
        # A CUDA graph holds addresses in the memory of the driver that it captured, however stale that gets.
        self._captured: set[Driver] = set()

    def is_current(self, tensors: list[torch.Tensor]) -> bool:
        if self._driver is None:
            return False
        if not self._weights:
            return True
        # Addresses come first: memory that has moved must not be read, and may be without a version.
        return (
            self._addresses == [*map(torch.Tensor.data_ptr, tensors)]
            and self._versions == [_version(tensors[position]) for position in self._large]
            and not any(map(_is_stale, self._weights))
            and not self._watch.has_changed()
        )

    def freeze(self, nodes: list[Node], tensors: list[torch.Tensor], build: Build) -> None:
        # The old packed weights go before the new ones come.
        self._driver = None
        self._lifetimes = [weakref.ref(_token(tensor), self._forget) for tensor in tensors]
        positions = [position for position, tensor in enumerate(tensors) if can_be_watched(tensor)]
        if self._builds >= _MOST_CHANGES:
            warnings.warn(
                "tensmith: frozen parameters keep changing, so they are now read live", stacklevel=2
            )
            positions = []
        weights = {nodes[position]: FrozenWeight.of(tensors[position]) for position in positions}

        self._weights: list[FrozenWeight] = list(weights.values())
        self._addresses: list[int] = [*map(torch.Tensor.data_ptr, tensors)]
        self._large: list[int] = [position for position in positions if is_large(tensors[position])]
        self._versions: list[int] = [_version(tensors[position]) for position in self._large]
        self._watch: Watch = Watch(piece for weight in self._weights for piece in weight.pieces)
        self._is_on_gpu = any(weight.tensor.is_cuda for weight in self._weights)
        self._driver = build(weights)
        self._builds += 1

    def driver(self) -> Driver:
        assert self._driver is not None
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():
            self._captured.add(self._driver)
        return self._driver


def _token(tensor: torch.Tensor) -> object:
    """An object that lives as long as `tensor` has its present contents, and can be referred to weakly.

    A weak reference to the tensor itself would make `torch.utils.swap_tensors` fail. The token is of a type
    that `torch.load` accepts, since a tensor is saved with its attributes.
    """
    return vars(tensor).setdefault("_tensmith_token", collections.OrderedDict())
