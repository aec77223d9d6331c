"""The ops that PyTorch takes apart before tensmith sees them.

Invariant: an op that has a lowering is decomposed only so that a backward pass can compute it again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from . import attention_backward
from .fused_layers import encoder_layer, multi_head_attention
from .ops import LOWERINGS
from .scalars import has_misfit
from .tracing import bernoulli_like

aten = torch.ops.aten

# What PyTorch can decompose but counts as part of its core.
_BEYOND_THE_CORE = [
    aten._adaptive_avg_pool2d,
    aten._batch_norm_no_update,
    aten._batch_norm_with_update,
    aten._batch_norm_with_update_functional,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.adaptive_max_pool2d,
    aten.addmv,
    aten.batch_norm_backward,
    aten.dist,
    aten.narrow_copy,
    aten.native_batch_norm,
    aten.permute_copy,
    aten.unbind_copy,
    aten.view_copy,
]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = _core_aten_decompositions_post_autograd() | get_decompositions(_BEYOND_THE_CORE)
    for op, position in {aten.threshold.default: 0, aten.threshold_backward.default: 1}.items():
        table[op] = _with_whole_threshold(table[op], position)
    # Decomposed, a random op would draw other numbers than in eager mode.
    random = torch.Tag.nondeterministic_seeded
    kept = {
        op: _unless_misfit(op, rule)
        for op, rule in table.items()
        if op not in LOWERINGS and random not in getattr(op, "tags", ())
    }
    smooth_l1 = aten.smooth_l1_loss_backward.default
    return (
        kept
        | attention_backward.DECOMPOSITIONS
        | {
            aten._native_multi_head_attention.default: multi_head_attention,
            aten._transformer_encoder_layer_fwd.default: encoder_layer,
            aten.native_dropout.default: _dropout,
            smooth_l1: functools.partial(_keeping_nan, kept[smooth_l1]),
        }
    )


@functools.cache
def training_decompositions() -> dict[Any, Callable[..., Any]]:
    """A loss's log-softmax is the largest value of many a step. Apart, only two numbers a row are saved."""
    return decompositions() | get_decompositions([aten._log_softmax.default])


def _keeping_nan(rule: Callable[..., Any], gradient: Any, x: Any, target: Any, *settings: Any) -> Any:
    """PyTorch's rule takes the sign of the error, which is 0 for NaN. A loss scaler has to see the NaN."""
    return torch.where((x - target).isnan(), math.nan, rule(gradient, x, target, *settings))


def _with_whole_threshold(rule: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Eager mode gives a threshold the dtype of the tensor before it, so beside integers -1.5 is -1."""

    def decompose(*arguments: Any) -> Any:
        x, threshold = arguments[position : position + 2]
        whole = threshold if x.is_floating_point() else math.trunc(threshold)
        return rule(*arguments[: position + 1], whole, *arguments[position + 2 :])

    return decompose


def _unless_misfit(op: Any, rule: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves to PyTorch a call with a number that its tensor's dtype cannot hold, which a rule would wrap."""
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return rule

    def decompose(*arguments: Any, **keywords: Any) -> Any:
        return NotImplemented if has_misfit(op, arguments, keywords) else rule(*arguments, **keywords)

    return decompose


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Draws the mask apart from the data, so that PyTorch can do it ahead of the compiled region."""
    if train is False or not 0 < p < 1 or x.device.type != "cpu":
        return NotImplemented
    mask = bernoulli_like(x, 1 - p)
    return x * (mask / (1 - p)), mask.bool()
