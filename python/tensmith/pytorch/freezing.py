"""Keeps one compiled form of a graph for each set of parameters that it is frozen with.

Dynamo reuses a graph for every instance of a module, so the graph alone does not say which weights
a call means.

Invariant: a frozen form runs only on the tensors that it was made from, and is dropped with them.
"""

from __future__ import annotations

import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

Driver = Callable[..., Any]

# Parameters that change this often are being trained or streamed, and packing them is a loss.
_MOST_CHANGES = 8
_version = operator.attrgetter("_version")


def freezable_inputs(module: GraphModule) -> list[int]:
    """The positions of the parameters and buffers that the graph being compiled only reads."""
    metadata: Any = TracingContext.get().fw_metadata
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    first = len(inputs) - len(metadata.input_info)
    return [
        first + index
        for index in metadata.static_input_indices
        if isinstance(value := inputs[first + index], torch.Tensor)
        and all(isinstance(size, int) for size in value.shape)
        and not (metadata.input_info[index].mutates_data or metadata.input_info[index].mutates_metadata)
    ]


class Frozen:
    """A graph's drivers, by the parameters in them."""

    def __init__(self, inputs: dict[int, Node], build: Callable[[dict[Node, torch.Tensor]], Driver]) -> None:
        self._inputs, self._build = inputs, build
        self._forms: dict[tuple[int, ...], _Form] = {}

    def driver(self, arguments: Sequence[Any]) -> Driver:
        tensors = [arguments[position] for position in self._inputs]
        key = tuple(map(id, tensors))
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = _Form(tensors, lambda _: self._forms.pop(key, None))
        if form.changes > _MOST_CHANGES:
            return form.driver
        stamp = form.stamp(tensors)
        if stamp != form.frozen_at:
            weights = dict(zip(self._inputs.values(), tensors, strict=True))
            if form.changes == _MOST_CHANGES:
                warnings.warn(
                    "tensmith: frozen parameters keep changing, so they are now read live", stacklevel=2
                )
                weights = {}
            form.driver, form.frozen_at = self._build(weights), stamp
            form.changes += 1
        return form.driver


class _Form:
    driver: Driver

    def __init__(self, tensors: list[torch.Tensor], forget: Callable[[Any], object]) -> None:
        self.changes = 0
        self.frozen_at: list[int] | None = None
        self._watchers = [weakref.ref(tensor, forget) for tensor in tensors]
        self._has_versions = not any(tensor.is_inference() for tensor in tensors)

    def stamp(self, tensors: list[torch.Tensor]) -> list[int]:
        """Differs after each change that PyTorch records, such as `load_state_dict`."""
        return [*map(torch.Tensor.data_ptr, tensors), *map(_version, tensors if self._has_versions else ())]
