"""Finds the mutated inputs that a region can write where they lie.

AOTAutograd makes a graph return the new value of each, and copies that back. A copy onto itself costs
nothing, so a region that writes in place returns the input.

Invariant: once a region has run, nothing else needs the old value, or a tensor of its own for the new one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from .partition import Partition, Region


def mutated_inputs(module: GraphModule) -> dict[Node, Node]:
    """The inputs whose elements the graph being compiled changes, by the node of their new value."""
    metadata: Any = TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    results: Any = module.graph.output_node().args[0]
    # Tokens for effects, and the parts of tensor subclasses, shift the positions.
    if len(inputs) != len(metadata.input_info) or metadata.tokens:
        return {}
    if len(results) != len(metadata.mutated_inp_runtime_indices) + len(metadata.output_info):
        return {}
    mutated = {}
    for result, index in zip(results, metadata.mutated_inp_runtime_indices, strict=False):
        info = metadata.input_info[index]
        is_plain = info.mutates_data and not (info.mutates_metadata or info.mutates_storage_metadata)
        if is_plain and not info.requires_grad and results.count(result) == 1:
            mutated[result] = inputs[index]
    return mutated


def written_in_place(partition: Partition, region: Region, mutated: Mapping[Node, Node]) -> dict[Node, Node]:
    """Those of `mutated` that `region` can write over their inputs."""
    earlier = partition.steps[: next(at for at, step in enumerate(partition.steps) if step is region) + 1]
    done = {node for step in earlier if isinstance(step, Region) for node in step.nodes}

    def is_last_read_here(node: Node) -> bool:
        """Whether regions up to this one are all that read the elements of `node`, through any views."""
        return all(map(is_read_by_now, node.users))

    def is_read_by_now(user: Node) -> bool:
        if user in partition.floating:
            return not _is_tensor(user) or is_last_read_here(user)
        return user in done

    def can_overwrite(new: Node, old: Node) -> bool:
        others = (user for user in new.users if user.op != "output")
        has_same_dtype = bool(old.meta["val"].dtype == new.meta["val"].dtype)
        return has_same_dtype and is_last_read_here(old) and all(map(is_read_by_now, others))

    return {
        new: mutated[new] for new in region.outputs if new in mutated and can_overwrite(new, mutated[new])
    }


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
