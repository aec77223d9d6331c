"""Scaled dot-product attention, which stays whole, and its gradient.

PyTorch's causal mask starts at the top left, where tensmith's ends at the bottom right. A row that is
masked everywhere gives zeros, and any other NaN is kept.
"""

from __future__ import annotations

import math

from tensmith.errors import UnsupportedError
from tensmith.pytorch.expr import Expr, widened

from .table import Site, aten, lowers, require


def _scale(q: Expr, scale: float | None) -> float:
    if scale is not None:
        return scale
    depth = q.shape[-1]
    if not isinstance(depth, int):
        raise UnsupportedError("the scale depends on a symbolic number of features")
    return 1 / math.sqrt(max(depth, 1))


def _with_causality(q: Expr, k: Expr, mask: Expr | None) -> Expr:
    sees = q.graph.iota(k.shape[-2]) <= q.graph.iota(q.shape[-2]).unsqueeze(1)
    return sees.select(q.like(0) if mask is None else mask, -math.inf)


def _attend(q: Expr, k: Expr, v: Expr, mask: Expr | None, causal: bool, scale: float | None) -> Expr:
    if mask is not None and mask.dtype != q.dtype:
        q, k, v, mask = (x.cast(widened(q.dtype)) for x in (q, k, v, mask))
    if causal and (mask is not None or q.shape[-2] != k.shape[-2]):
        mask, causal = _with_causality(q, k, mask), False
    if mask is None:
        return q.graph.call("attention", [q, k, v], _scale(q, scale), causal)
    result = q.graph.call("attention", [q, k, v, mask], _scale(q, scale), causal)
    return mask.reduce("max", -1).eq(-math.inf).select(0, result)


def _per_query_head(x: Expr, q: Expr) -> Expr:
    """Keys or values, repeated for each head of the group that they serve."""
    return x.widen().call("repeat_heads", q.shape[1])


def _scores(q: Expr, k: Expr, mask: Expr | None, causal: bool, scale: float | None) -> Expr:
    scores = q.graph.call("attention_scores", [q, k], _scale(q, scale))
    mask = _with_causality(q, k, mask) if causal else mask
    return scores if mask is None else scores + mask.cast(scores.dtype)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    site: Site,
    q: Expr,
    k: Expr,
    v: Expr,
    dropout: float = 0,
    causal: bool = False,
    attn_mask: Expr | None = None,
    scale: float | None = None,
) -> list[Expr]:
    require(dropout == 0, "it has dropout")
    scores = _scores(q, k, attn_mask, causal, scale)
    top = scores.reduce("max", -1)
    log_total = top.eq(-math.inf).select(0, (scores - top).call("exp").reduce("sum", -1).call("log") + top)
    return [_attend(q, k, v, attn_mask, causal, scale), log_total.squeeze(-1)]


# The forms for CUDA have more results, in layouts of their own. Only a gradient uses those.
@lowers(aten._scaled_dot_product_flash_attention.default)
def flash_attention(
    site: Site,
    q: Expr,
    k: Expr,
    v: Expr,
    dropout: float = 0,
    causal: bool = False,
    debug: bool = False,
    scale: float | None = None,
) -> list[Expr]:
    require(not causal or q.shape[-2] == k.shape[-2], "its causal mask is not square")
    return masked_attention(site, q, k, v, None, False, dropout, causal, scale=scale)


@lowers(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def masked_attention(
    site: Site,
    q: Expr,
    k: Expr,
    v: Expr,
    mask: Expr | None,
    with_log_total: bool,
    dropout: float = 0,
    causal: bool = False,
    debug: bool = False,
    scale: float | None = None,
) -> list[Expr]:
    require(dropout == 0, "it has dropout")
    return [_attend(q, k, v, mask, causal, scale)]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    site: Site,
    gradient: Expr,
    q: Expr,
    k: Expr,
    v: Expr,
    result: Expr,
    log_total: Expr,
    dropout: float,
    causal: bool,
    attn_mask: Expr | None = None,
    scale: float | None = None,
) -> list[Expr]:
    require(dropout == 0, "it has dropout")
    gradient = gradient.widen()
    weights = (_scores(q, k, attn_mask, causal, scale) - log_total.cast(gradient.dtype).unsqueeze(-1)).call(
        "exp"
    )
    of_weights = gradient.matmul(_per_query_head(v, q).transpose())
    of_scores = weights * (of_weights - (gradient * result.widen()).reduce("sum", -1)) * _scale(q, scale)

    def per_group(x: Expr) -> Expr:
        batch, heads, *rest = x.shape
        groups = k.shape[1]
        return (
            x
            if heads == groups
            else x.reshape([batch, groups, heads // groups, *rest]).reduce("sum", 2).squeeze(2)
        )

    return [
        of_scores.matmul(_per_query_head(k, q)),
        per_group(of_scores.transpose().matmul(q.widen())),
        per_group(weights.transpose().matmul(gradient)),
    ]
