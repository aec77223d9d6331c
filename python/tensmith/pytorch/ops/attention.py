"""Scaled dot-product attention, which stays whole.

PyTorch's causal mask starts at the top left, where tensmith's ends at the bottom right. A row that is
masked everywhere gives zeros, and any other NaN is kept.
"""

from __future__ import annotations

import math

import torch

from tensmith.errors import UnsupportedError
from tensmith.pytorch.expr import Expr, Shape, widened

from .attention_gradient import Attention, log_totals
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


def _operands(
    q: Expr, k: Expr, v: Expr, mask: Expr | None, dropout: float, causal: bool, scale: float | None
) -> Attention:
    require(dropout == 0, "it has dropout")
    return Attention(q, k, v, mask, causal, _scale(q, scale))


def _results(site: Site, of: Attention) -> list[Expr | None]:
    """The result, the log-sum-exp of each row, and zeros for what only PyTorch's gradient would read."""
    results: list[Expr | None] = [_attend(of.q, of.k, of.v, of.mask, of.is_causal, of.scale)]
    used = {user.args[1] for user in site.node.users}
    for index, value in enumerate(site.node.meta["val"][1:], start=1):
        if index not in used or not isinstance(value, torch.Tensor):
            results.append(None)
        elif index == 1 and 0 not in site.shape_of(1):
            results.append(_padded(log_totals(site, of), site.shape_of(1)))
        else:
            results.append(site.graph.full(site.shape_of(index), 0, value.dtype))
    return results


def _padded(totals: Expr, shape: Shape) -> Expr:
    """One kernel rounds the number of rows up, and another adds an axis."""
    after = [0, 0, shape[2] - totals.shape[2]]
    return totals.graph.call("pad_or_crop", [totals, totals.like(0)], [0, 0, 0], after).reshape(shape)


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
) -> list[Expr | None]:
    return _results(site, _operands(q, k, v, attn_mask, dropout, causal, scale))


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
) -> list[Expr | None]:
    require(not causal or q.shape[-2] == k.shape[-2], "its causal mask is not square")
    return masked_attention(site, q, k, v, None, False, dropout, causal, debug, scale)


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
) -> list[Expr | None]:
    require(not debug, "it returns its weights")
    return _results(site, _operands(q, k, v, mask, dropout, causal, scale))
