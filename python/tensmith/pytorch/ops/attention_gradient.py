"""The gradient of attention, as products that recompute the weights, and each row's log-sum-exp.

Invariant: scores are never saved. A GPU fuses them into each product, and otherwise they exist for one band
of queries at a time.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tensmith._native import minimum
from tensmith.pytorch import attention_backward  # noqa: F401  (It defines the op.)
from tensmith.pytorch.expr import DTYPE_NAMES, Expr, Size, widened

from .table import Site, lowers

# Scores in one band. They then take a GiB in `f32`, and a launch costs nothing beside their products.
_BAND_SCORES = 1 << 28
# Each band is more code to compile.
_MOST_BANDS = 32


@dataclass(frozen=True)
class Attention:
    """The operands, as `[batch, heads, positions, features]`. A causal mask starts at the top left."""

    q: Expr
    k: Expr
    v: Expr
    mask: Expr | None
    is_causal: bool
    scale: float


@dataclass(frozen=True)
class _Band:
    """Consecutive queries, and how many keys they may see."""

    first: Size
    queries: Size
    keys: Size

    def of_queries(self, x: Expr) -> Expr:
        return x.slice(2, self.first, self.queries)

    def of_keys(self, x: Expr) -> Expr:
        return x.slice(2, 0, self.keys)

    def scores(self, of: Attention) -> Expr:
        graph = of.q.graph
        scores = graph.call("attention_scores", [self.of_queries(of.q), self.of_keys(of.k)], of.scale)
        if of.mask is not None:
            mask = of.mask.broadcast([*of.q.shape[:3], of.k.shape[2]])
            scores = scores + self.of_queries(mask).slice(3, 0, self.keys).cast(scores.dtype)
        if of.is_causal:
            scores = (scores.positions(3) <= scores.positions(2) + self.first).select(scores, -math.inf)
        return scores


def _bands(site: Site, of: Attention, q_position: int) -> Iterator[_Band]:
    q, k = site.argument(q_position), site.argument(q_position + 1)
    usual_scores = math.prod(map(site.symbols.hint, [*q.shape[:3], k.shape[2]]))
    count = max(1, min(math.ceil(usual_scores / _BAND_SCORES), _MOST_BANDS, site.symbols.hint(q.shape[2])))
    queries, keys = of.q.shape[2], of.k.shape[2]
    for band in range(count):
        first, end = queries * band // count, queries * (band + 1) // count
        yield _Band(first, end - first, minimum(end, keys) if of.is_causal else keys)


def log_totals(site: Site, of: Attention) -> Expr:
    """Each row's log-sum-exp, or 0 if it is masked everywhere. The queries are the op's first argument."""
    totals = []
    for band in _bands(site, of, 0):
        totals.append(_log_total(band.scores(of)).squeeze(-1))
    return _joined(totals)


def _log_total(scores: Expr) -> Expr:
    top = scores.reduce("max", -1)
    shift = top.call("abs").eq(math.inf).select(0, top)
    total = (scores - shift).call("exp").reduce("sum", -1).call("log") + shift
    return total.eq(-math.inf).select(0, total)


def _is_fused(site: Site) -> bool:
    """A GPU has steps that never hold the scores, for weights that are exponentials less a log-sum-exp."""
    is_on_gpu: bool = site.argument(1).is_cuda
    return is_on_gpu


@lowers(torch.ops.tensmith.attention_backward.default)
def gradients(
    site: Site,
    gradient: Expr,
    q: Expr,
    k: Expr,
    v: Expr,
    result: Expr,
    mask: Expr | None,
    is_causal: bool,
    scale: float,
) -> list[Expr]:
    of = Attention(q, k, v, mask, is_causal, scale)
    dtype, heads = q.dtype, q.shape[1]
    mean_effect = (gradient.widen() * result.widen()).reduce("sum", -1)
    keys, values = (x.call("repeat_heads", heads) for x in (of.k, of.v))

    of_queries, of_keys, of_values, of_mask = [], [], [], []
    for band in _bands(site, of, 1):
        # As in PyTorch's kernels, the operands of each product are as narrow as the inputs.
        scores = band.scores(of)
        if _is_fused(site):
            weights = (scores - _log_total(scores)).call("exp").cast(dtype)
        else:
            weights = scores.call("softmax" if mask is None else "safe_softmax", -1).cast(dtype)
        of_weights = _product(band.of_queries(gradient), band.of_keys(values).transpose())
        of_scores = (weights.widen() * (of_weights - band.of_queries(mean_effect))).cast(dtype)
        of_queries.append(_product(of_scores, band.of_keys(keys)) * of.scale)
        of_keys.append(_for_all_keys(_product(of_scores.transpose(), band.of_queries(of.q)), 2, of))
        of_values.append(_for_all_keys(_product(weights.transpose(), band.of_queries(gradient)), 2, of))
        of_mask.append(_for_all_keys(of_scores, 3, of))
    return [
        _joined(of_queries),
        _per_group(of_keys, of) * of.scale,
        _per_group(of_values, of),
        _joined(of_mask),
    ]


def _product(a: Expr, b: Expr) -> Expr:
    return a.graph.call("matmul", [a, b], DTYPE_NAMES[widened(a.dtype)])


def _joined(bands: list[Expr]) -> Expr:
    return bands[0] if len(bands) == 1 else bands[0].graph.call("concat", bands, 2)


def _for_all_keys(x: Expr, axis: int, of: Attention) -> Expr:
    """With zeros for the keys that its band does not see."""
    unseen = of.k.shape[2] - x.shape[axis]
    after = [unseen if at == axis else 0 for at in range(x.rank)]
    return x if unseen == 0 else x.graph.call("pad", [x, x.like(0)], [0] * x.rank, after)


def _per_group(bands: list[Expr], of: Attention) -> Expr:
    """The sum over the bands, and over the heads that share their keys."""
    x: Expr = functools.reduce(operator.add, bands)
    batch, heads, *rest = x.shape
    groups = of.k.shape[1]
    if heads == groups:
        return x
    return x.reshape([batch, groups, heads // groups, *rest]).reduce("sum", 2).squeeze(2)
