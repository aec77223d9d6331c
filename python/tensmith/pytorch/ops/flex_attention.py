"""`flex_attention`, as the stages of attention with the user's two functions between them.

PyTorch traces `score_mod` and `mask_mod` on one score. Here their graphs are lowered on all scores at once,
with indices that broadcast against them.

Invariant: as in eager mode, scores are wide, indices are `int64`, and of a block mask only the function
counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch._higher_order_ops.flex_attention
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from tensmith._native import Dim, is_at_most
from tensmith.errors import UnsupportedError
from tensmith.pytorch.expr import Expr, Operand, Size

from .indexing import index
from .table import LOWERINGS, Site, aten, lowers, prims, require

# On one element these do nothing.
_IDENTITIES = (
    aten._unsafe_view,
    aten.alias,
    aten.clone,
    aten.detach,
    aten.expand,
    aten.lift_fresh_copy,
    aten.view,
)
# These work on each element by itself, although PyTorch does not tag them as pointwise.
_ELEMENTWISE = (
    aten._to_copy,
    aten.floor_divide,
    aten.full_like,
    aten.new_ones,
    aten.new_zeros,
    aten.ones_like,
    aten.zeros_like,
    prims.convert_element_type,
)


@lowers(torch.ops.higher_order.flex_attention)
def flex_attention(
    site: Site,
    q: Expr,
    k: Expr,
    v: Expr,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: Operand,
    _kernel_options: object,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> list[Expr]:
    graph = site.graph
    products = graph.call("attention_scores", [q, k.cast(q.dtype)], 1.0)
    scaled = products * graph.operand(scale, products.dtype)
    positions = [products.positions(axis) for axis in range(products.rank)]
    inliner = _Inliner(site, positions, products.shape)
    modified = inliner.call(score_mod, [scaled, *positions], score_captures)
    is_seen = inliner.call(block_mask[-1], positions, mask_captures)
    scores = is_seen.cast(torch.bool).select(modified.cast(products.dtype), -math.inf)
    scores = scores.broadcast(products.shape)

    # The statistics cost nothing unless they are used. They are logarithms to the base 2.
    top = scores.reduce("max", -1)
    shift = (top.call("abs") < math.inf).select(top, 0)
    log_total = (scores - shift).call("exp").reduce("sum", -1).call("log") + shift
    statistics = [x.squeeze(-1) / math.log(2) for x in (log_total, top)]
    return [graph.call("attention_result", [scores, v]), *statistics]


@dataclass(frozen=True)
class _ForEachScore:
    """What the function takes for one element. It broadcasts against the scores."""

    elements: Expr


@dataclass(frozen=True)
class _PartlyIndexed:
    """A captured tensor whose leading axes have been indexed, by something that differs between scores."""

    tensor: Expr
    indices: tuple[Expr, ...] = ()


class _Inliner:
    """Lowers the graph of a function of one score."""

    def __init__(self, site: Site, positions: Sequence[Expr], shape: Sequence[Size]) -> None:
        self._site = site
        self._shape = shape
        self._axis_counted_by = {x.handle: axis for axis, x in enumerate(positions)}

    def call(self, function: GraphModule, for_each_score: Sequence[Expr], captures: Sequence[Any]) -> Expr:
        arguments = [*map(_ForEachScore, for_each_score), *captures]
        values: dict[Node, Any] = dict(
            zip(function.graph.find_nodes(op="placeholder"), arguments, strict=True)
        )
        for node in function.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._constant(getattr(function, node.target))
            elif node.op == "call_function":
                values[node] = self._lower(node, values)
        result = map_arg(function.graph.output_node().args[0], values.__getitem__)
        return _element(result[0] if isinstance(result, tuple | list) else result)

    def _constant(self, tensor: object) -> Expr:
        if not isinstance(tensor, torch.Tensor) or tensor.ndim > 0:
            raise UnsupportedError("one of its functions makes a constant that is not a number")
        return self._site.graph.operand(tensor.item(), tensor.dtype)

    def _lower(self, node: Node, values: dict[Node, Any]) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, int | torch.SymInt):
            return self._site.dims.of(traced)
        if not isinstance(traced, torch.Tensor) or node.target not in LOWERINGS:
            raise UnsupportedError(f"one of its functions uses `{node.target}`")
        arguments: Any
        keywords: Any
        arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        if any(isinstance(values[x], _ForEachScore | _PartlyIndexed) for x in node.all_input_nodes):
            return self._lower_for_each_score(node.target, arguments, keywords)
        site = replace(self._site, node=node)
        return (
            LOWERINGS[node.target](site, *arguments, **keywords).cast(site.dtype).call("coerce", site.shape)
        )

    def _lower_for_each_score(self, op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        first = arguments[0]
        if op is aten.index.Tensor and isinstance(first, Expr | _PartlyIndexed):
            return self._index(first, arguments[1])
        if op is aten.select.int and isinstance(first, _PartlyIndexed) and arguments[1] == 0:
            return self._index(first, [self._site.graph.operand(arguments[2], torch.int64)])
        if op.overloadpacket in _IDENTITIES and not any(arguments[1:]):
            return first
        is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE
        require(is_elementwise, f"one of its functions uses `{op}` on a score or an index")

        site = replace(self._site, node=_retyped(op, arguments, keywords))
        require(not site.shape, f"one of its functions makes a tensor for each score with `{op}`")
        operands = _mapped((arguments, keywords), _element)
        return _ForEachScore(LOWERINGS[op](site, *operands[0], **operands[1]).cast(site.dtype))

    def _index(self, source: Expr | _PartlyIndexed, indices: Sequence[Any]) -> _ForEachScore | _PartlyIndexed:
        require(None not in indices, "one of its functions skips an axis of a tensor that it indexes")
        partial = source if isinstance(source, _PartlyIndexed) else _PartlyIndexed(source)
        partial = replace(partial, indices=(*partial.indices, *map(_element, indices)))
        if len(partial.indices) < partial.tensor.rank:
            return partial
        view = self._as_view(partial)
        return _ForEachScore(index(self._site, partial.tensor, partial.indices) if view is None else view)

    def _as_view(self, indexed: _PartlyIndexed) -> Expr | None:
        """The tensor itself, if its indices are distinct positions, as in `bias[head, query, key]`."""
        tensor = indexed.tensor
        axes = [self._axis_counted_by.get(x.handle, -1) for x in indexed.indices]
        if -1 in axes or len(set(axes)) < len(axes):
            return None
        for own_axis, axis in enumerate(axes):
            if not is_at_most(self._shape[axis], tensor.shape[own_axis]):
                return None
            tensor = tensor.slice(own_axis, 0, self._shape[axis])
        in_order = tensor.permute([axes.index(axis) for axis in sorted(axes)])
        return in_order.reshape([size if axis in axes else 1 for axis, size in enumerate(self._shape)])


def _element(value: object) -> Expr:
    """What the function takes for a tensor of rank 0."""
    if isinstance(value, _ForEachScore):
        return value.elements
    if isinstance(value, Expr) and value.rank == 0:
        return value
    raise UnsupportedError("one of its functions computes with more than one element for each score")


def _mapped(arguments: Any, function: Callable[[Any], Any]) -> Any:
    """`arguments`, with `function` applied to each tensor in them."""
    tensors = (Expr, _ForEachScore, _PartlyIndexed)
    return map_aggregate(arguments, lambda x: function(x) if isinstance(x, tensors) else x)


def _retyped(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Node:
    """A node with the dtypes that eager mode has. PyTorch traced with narrower scores and indices."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, Expr):
            return torch.empty((), dtype=value.dtype, device="meta")
        if isinstance(value, torch.device):
            return torch.device("meta")
        return 1 if isinstance(value, Dim) else value

    typed_arguments, typed_keywords = map_aggregate(_mapped((tuple(arguments), keywords), _element), stand_in)
    node = torch.fx.Graph().call_function(op, typed_arguments, typed_keywords)
    node.meta["val"] = op(*typed_arguments, **typed_keywords)
    return node
