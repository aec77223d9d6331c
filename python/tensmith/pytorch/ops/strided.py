"""Ops that address a tensor's memory by strides of their own.

Invariant: they reach no element but those of their operand.
"""

from __future__ import annotations

import operator

from torch.fx import Node

from tensmith._native import is_at_most
from tensmith.pytorch.expr import Expr, Shape, Size, product

from .table import Site, aten, lowers, require


def _is_computed(node: Node) -> bool:
    """Whether the graph itself makes the memory under `node`."""
    while node.op == "call_function":
        op = node.target
        if op not in (operator.getitem, aten._unsafe_view.default) and not getattr(op, "is_view", True):
            return True
        if not isinstance(node.args[0], Node):
            break
        node = node.args[0]
    return False


def _start(site: Site, x: Expr, shape: Shape, strides: Shape, offset: Size | None) -> Size:
    """Where the view starts, counted from the first element of `x`."""
    source = site.argument(0)
    # Dynamo does not guard where an input lies in its storage.
    is_known = offset is None or _is_computed(site.node.all_input_nodes[0])
    require(is_known, "the offset is into memory that PyTorch owns")
    start = 0 if offset is None else offset - site.dims.of(source.storage_offset())
    last = sum(((size - 1) * stride for size, stride in zip(shape, strides, strict=True)), start=start)
    is_inside = is_at_most(0, start) and is_at_most(last + 1, product(x.shape))
    require(site.symbols.is_dense(source) and is_inside, "it reaches around its operand")
    return start


@lowers(aten.as_strided.default)
def as_strided(site: Site, x: Expr, shape: Shape, strides: Shape, offset: Size | None = None) -> Expr:
    start = _start(site, x, shape, strides, offset)
    return x.permute(site.symbols.memory_order(site.argument(0))).call("view", shape, strides, start)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    site: Site, x: Expr, patch: Expr, shape: Shape, strides: Shape, offset: Size | None = None
) -> Expr:
    if 0 in shape:
        return x
    start = _start(site, x, shape, strides, offset)
    order = site.symbols.memory_order(site.argument(0))
    stored = x.permute(order)
    count = product(shape)
    memory = stored.reshape([product(x.shape)])
    patch = patch.cast(x.dtype)
    patch_order = _dense_order(shape, strides)
    if patch_order is None:
        positions = memory.positions(0).call("view", shape, strides, start)
        memory = site.graph.call(
            "scatter", [memory, positions.reshape([count]), patch.reshape([count])], 0, None
        )
    elif count == memory.shape[0]:
        memory = patch.permute(patch_order)
    else:
        memory = site.graph.call("update", [memory, patch.permute(patch_order).reshape([count])], 0, start)
    return memory.reshape(stored.shape).permute([order.index(axis) for axis in range(x.rank)])


def _dense_order(shape: Shape, strides: Shape) -> list[int] | None:
    """The axes from the outermost in memory, if the strides leave no gap."""
    order = [axis for axis, size in enumerate(shape) if size == 1]
    while len(order) < len(shape):
        step = product([shape[axis] for axis in order])
        outer = [axis for axis, stride in enumerate(strides) if stride == step and axis not in order]
        if not outer:
            return None
        order.insert(0, outer[0])
    return order
