"""Chooses what a forward pass saves for its backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .ops import LOWERINGS

aten = torch.ops.aten

# Their results are unspecified, so a second call may give others.
_UNFILLED = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
# The partitioner takes it that these need their second operand in memory. They read only its shape.
_READING_A_SHAPE = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
# The partitioner never computes these again.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)


def split_passes(joint: GraphModule, *arguments: Any, **keywords: Any) -> tuple[GraphModule, GraphModule]:
    """Pointwise work costs less to do again in the backward pass, where it fuses, than to save.

    What depends on no input costs nothing, and a mask that is saved could no longer be seen to be causal.
    """
    constants: set[Node] = set()
    for node in joint.graph.nodes:
        if _is_repeatable(node) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
            _compute_again(node)
        elif node.target is aten.detach.default:
            _compute_again(node)
        elif node.target in _READING_A_SHAPE and _follows_from_products(node.args[1]):
            _compute_again(node.args[1])
    return min_cut_rematerialization_partition(joint, *arguments, **keywords)


def _compute_again(node: Node) -> None:
    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def _follows_from_products(node: Any) -> bool:
    """Whether it is pointwise, and needs no input to be computed again. The call might change an input."""
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    pending, seen = [node], {node}
    while pending:
        source = pending.pop()
        if source.op == "placeholder" and isinstance(source.meta.get("val"), torch.Tensor):
            return False
        if source.target not in _PRODUCTS:
            operands = set(source.all_input_nodes) - seen
            seen |= operands
            pending += operands
    return True


def _is_repeatable(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op not in LOWERINGS:
        return False
    return torch.Tag.nondeterministic_seeded not in op.tags and op.overloadpacket not in _UNFILLED
