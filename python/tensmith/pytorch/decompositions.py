"""The ops that PyTorch takes apart before tensmith sees them.

Invariant: an op that has a lowering is never decomposed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from .ops import LOWERINGS

aten = torch.ops.aten

# What PyTorch can decompose but counts as part of its core.
_BEYOND_THE_CORE = [
    aten._adaptive_avg_pool2d,
    aten._batch_norm_no_update,
    aten._batch_norm_with_update,
    aten._batch_norm_with_update_functional,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._upsample_nearest_exact1d,
    aten._upsample_nearest_exact2d,
    aten._upsample_nearest_exact3d,
    aten.adaptive_max_pool2d,
    aten.addmv,
    aten.batch_norm_backward,
    aten.dist,
    aten.grid_sampler_2d,
    aten.narrow_copy,
    aten.native_batch_norm,
    aten.permute_copy,
    aten.unbind_copy,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.upsample_trilinear3d,
    aten.view_copy,
]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = _core_aten_decompositions_post_autograd() | get_decompositions(_BEYOND_THE_CORE)
    # Decomposed, a random op would draw other numbers than in eager mode.
    random = torch.Tag.nondeterministic_seeded
    kept = {
        op: rule
        for op, rule in table.items()
        if op not in LOWERINGS and random not in getattr(op, "tags", ())
    }
    return kept | {aten.native_dropout.default: _dropout}


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Draws the mask apart from the data, so that PyTorch can do it ahead of the compiled region."""
    if train is False or not 0 < p < 1 or x.device.type != "cpu":
        return NotImplemented
    mask = aten.bernoulli.p(torch.empty_like(x), 1 - p)
    return x * (mask / (1 - p)), mask.bool()
