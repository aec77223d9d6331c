"""Corrects the few ops that PyTorch traces differently from how it runs them.

While it traces, PyTorch replaces some ops with formulas in Python, before a back end has any say. Those for
resizing pick other pixels than its kernels do. And a draw in place becomes one into a row-major tensor, which
puts the same numbers elsewhere. On CUDA a recurrent cell would become a fused kernel of PyTorch's, and a
boolean mask of attention a finite one.

Invariant: PyTorch's tables are as they were once a graph is traced. Dynamo traces one graph at a time.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from .fused_layers import gru_cell, lstm_cell
from .ops.resizing import RESIZES

aten = torch.ops.aten

#: An op's kernels in Python, by key. `None` takes one away.
_Kernels = dict[DispatchKey, Callable[..., Any] | None]
_BEFORE_BACK_ENDS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def faithful_tracing() -> Iterator[None]:
    """Inside the block, resizing stays whole and draws keep their places."""
    corrections = _corrections()
    before = {op: {key: op.py_kernels.get(key) for key in kernels} for op, kernels in corrections.items()}
    _install(corrections)
    try:
        yield
    finally:
        _install(before)


def keep_masks_exact(module: torch.fx.GraphModule) -> None:
    """For cuDNN, PyTorch may turn `False` into -65504. No key could then be skipped."""
    calls = module.graph.find_nodes(
        op="call_function", target=torch.nn.functional.scaled_dot_product_attention
    )
    for node in calls:
        node.target = _attention
    if calls:
        module.recompile()


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *rest: Any,
    **keywords: Any,
) -> torch.Tensor:
    # With dropout the op is left to PyTorch.
    if attn_mask is not None and attn_mask.dtype == torch.bool and not dropout_p and not query.is_nested:
        zero, hidden = (
            torch.scalar_tensor(x, dtype=query.dtype, device=query.device) for x in (0, -math.inf)
        )
        attn_mask = torch.where(attn_mask, zero, hidden)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, *rest, **keywords
    )


def _install(table: dict[OpOverload, _Kernels]) -> None:
    for op, kernels in table.items():
        for key, kernel in kernels.items():
            if kernel is None:
                op.py_kernels.pop(key, None)
            else:
                op.py_kernels[key] = kernel
        op._dispatch_cache.clear()


@functools.cache
def _corrections() -> dict[OpOverload, _Kernels]:
    table: dict[OpOverload, _Kernels] = {aten.bernoulli_.float: {DispatchKey.Autograd: _bernoulli_in_place}}
    for op, cell in ((aten.lstm_cell.default, lstm_cell), (aten.gru_cell.default, gru_cell)):
        table[op] = dict.fromkeys(_BEFORE_BACK_ENDS, cell)
    for name in RESIZES:
        resize = getattr(aten, name)
        table[resize.vec] = dict.fromkeys(_BEFORE_BACK_ENDS, functools.partial(_resize, resize.default))
        table[resize.default] = dict.fromkeys(_BEFORE_BACK_ENDS)
        table[getattr(aten, f"{name}_backward").default] = {DispatchKey.Meta: _gradient_of_resize}
    return table


def _resize(op: OpOverload, x: torch.Tensor, size: Sequence[int] | None, *settings: Any) -> Any:
    """What `interpolate` calls. PyTorch's own in C++ would fix the sizes."""
    *align_corners, scales = settings
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or [None] * len(size)))


def _gradient_of_resize(gradient: torch.Tensor, _size: object, shape: Sequence[int], *_: Any) -> torch.Tensor:
    """Infers the result, for symbolic sizes too."""
    layout = suggest_memory_format(gradient)
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


def bernoulli_like(x: torch.Tensor, p: float, **generator: Any) -> torch.Tensor:
    """What `empty_like(x).bernoulli_(p)` draws: in the order of memory, not of indices."""
    order = x.dim_order()
    drawn: torch.Tensor = aten.bernoulli.p(x.new_empty([x.shape[axis] for axis in order]), p, **generator)
    return drawn.permute([order.index(axis) for axis in range(x.ndim)])


def _bernoulli_in_place(x: torch.Tensor, p: float = 0.5, **generator: Any) -> torch.Tensor:
    return x.copy_(bernoulli_like(x, p, **generator))
