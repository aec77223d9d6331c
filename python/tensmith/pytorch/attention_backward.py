"""Traces each of PyTorch's gradients of attention as one op, which needs no log-sum-exp.

Nothing then asks the forward pass for that, so it stays one fused step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .launch import can_reach

aten = torch.ops.aten

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


@torch.library.custom_op("tensmith::attention_backward", mutates_args=())
def attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the queries, keys, values and scores. This body runs only if the lowering refuses."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (x.to(wide).repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    gradient = gradient.to(wide)
    scores = q.to(wide) @ keys.mT * scale + (0 if mask is None else mask)
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    of_scores = weights * (gradient @ values.mT - (gradient * result).sum(-1, keepdim=True))
    of_keys, of_values = (
        x.unflatten(1, (k.shape[1], -1)).sum(2)
        for x in (of_scores.mT @ q.to(wide) * scale, weights.mT @ gradient)
    )
    places = _places(gradient, q, k, v)
    for place, value in zip(places, (of_scores @ keys * scale, of_keys, of_values, of_scores), strict=True):
        place.copy_(value)
    return places


def _places(_gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Gradients:
    return (
        torch.empty_like(q),
        torch.empty_like(k),
        torch.empty_like(v),
        q.new_empty(*q.shape[:3], k.shape[2]),
    )


attention_backward.register_fake(_places)


def _decomposition(op: Any) -> Callable[..., Any]:
    """The forms differ in the order of their arguments, but hardly in the names."""
    names = [argument.name for argument in op._schema.arguments]

    def decompose(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        gradient, q, k, v = arguments[:4]
        is_causal, scale = given.get("is_causal", False), given.get("scale")
        if scale is None and isinstance(q.shape[-1], int):
            scale = 1 / math.sqrt(max(q.shape[-1], 1))
        # This kernel's causal mask ends at the bottom right.
        is_flash = op is aten._scaled_dot_product_flash_attention_backward.default
        is_shifted = is_flash and is_causal and q.shape[2] != k.shape[2]
        if given["dropout_p"] or scale is None or is_shifted or not can_reach(q):
            return NotImplemented
        mask: Any = given.get("attn_mask", given.get("attn_bias"))
        *of_operands, of_scores = attention_backward(gradient, q, k, v, given["out"], mask, is_causal, scale)
        if "grad_input_mask" not in given:
            return tuple(of_operands)
        is_mask_trained = mask is not None and given["grad_input_mask"][3]
        return *of_operands, of_scores.to(mask.dtype) if is_mask_trained else None

    return decompose


DECOMPOSITIONS = {
    op: _decomposition(op)
    for op in (
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        aten._scaled_dot_product_flash_attention_backward.default,
        aten._scaled_dot_product_efficient_attention_backward.default,
        aten._scaled_dot_product_cudnn_attention_backward.default,
    )
}
