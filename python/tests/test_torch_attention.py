"""Attention that PyTorch does not hand over whole is still one step, with eager mode's NaNs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from harness import assert_same, check, compiled
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from tensmith import FallbackWarning
from tensmith.pytorch import Record, record

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

BATCH, HEADS, QUERIES, KEYS = 2, 4, 19, 23


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _operands(groups: int = HEADS, queries: int = QUERIES, keys: int = KEYS) -> list[torch.Tensor]:
    return [
        _random(BATCH, HEADS, queries, 8),
        _random(BATCH, groups, keys, 8),
        _random(BATCH, groups, keys, 5),
    ]


def _products(compiles: Record) -> list[str]:
    kinds = [step["kind"] for region in compiles.regions for step in region.data["kernels"]]
    return [kind for kind in kinds if kind in ("attention", "matmul")]


SLOPES = _random(HEADS)
BIAS = _random(KEYS + 2, HEADS, QUERIES)
BY_DISTANCE = _random(HEADS, QUERIES + KEYS)
DOCUMENTS = torch.arange(BATCH * KEYS, dtype=torch.int32).reshape(BATCH, KEYS) // 7

SCORE_MODS: dict[str, Callable[..., torch.Tensor] | None] = {
    "plain": None,
    "soft cap": lambda score, b, h, q, k: 2 * torch.tanh(score / 2),
    "slopes": lambda score, b, h, q, k: score + SLOPES[h] * (k - q),
    "slopes from the head": lambda score, b, h, q, k: score - torch.exp2(-(h + 1.0)) * (q - k).abs(),
    "bias": lambda score, b, h, q, k: score + BIAS[k][h, q],
    "bias by distance": lambda score, b, h, q, k: score + BY_DISTANCE[h, q - k],
    "hidden by its score": lambda score, b, h, q, k: torch.where(score > 1.5, score, -math.inf),
}

MASK_MODS: dict[str, Callable[..., torch.Tensor]] = {
    "window with empty rows": and_masks(lambda b, h, q, k: q > k + 1, lambda b, h, q, k: q - k < 6),
    "documents": lambda b, h, q, k: DOCUMENTS[b, q] == DOCUMENTS[b, k],
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_flex_attention_with_a_score_function(name: str) -> None:
    def attend(*operands: torch.Tensor) -> Any:
        return flex_attention(*operands, score_mod=SCORE_MODS[name], enable_gqa=True)

    assert _products(check(attend, *_operands(groups=2), fallback=False)) == ["attention"]


@pytest.mark.parametrize("name", MASK_MODS)
def test_flex_attention_with_a_block_mask(name: str) -> None:
    mask = create_block_mask(MASK_MODS[name], BATCH, None, QUERIES, KEYS, device="cpu")
    q, k, v = _operands()
    q[0, 1, 9, 0] = math.nan
    k[1, 2, -1] = math.nan

    def attend(*operands: torch.Tensor) -> Any:
        return flex_attention(*operands, block_mask=mask, scale=0.3)

    assert _products(check(attend, q, k, v, fallback=False)) == ["attention"]


def test_flex_attention_on_half_floats_keeps_its_scores_wide() -> None:
    def attend(*operands: torch.Tensor) -> Any:
        return flex_attention(*operands, score_mod=lambda score, b, h, q, k: score + (k + 4096) * 1.0)

    operands = [x.bfloat16() for x in _operands()]
    assert _products(check(attend, *operands, tolerance=0.02, fallback=False)) == ["attention"]


def test_flex_attention_at_any_length() -> None:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor) -> Any:
        past = k.shape[2] - q.shape[2]
        return flex_attention(
            q, k, v, lambda score, b, h, i, j: torch.where(j <= i + past, score + bias[j], -math.inf)
        )

    function = compiled(attend, dynamic=True, fallback=False)
    with record() as compiles:
        for queries, keys in [(QUERIES, KEYS), (7, 40)]:
            arguments = [*_operands(queries=queries, keys=keys), _random(keys)]
            assert_same(function(*arguments), attend(*arguments))
    assert _products(compiles) == ["attention"]


def test_the_statistics_of_flex_attention() -> None:
    def attend(*operands: torch.Tensor) -> Any:
        score_mod = SCORE_MODS["hidden by its score"]
        return flex_attention(*operands, score_mod=score_mod, return_aux=AuxRequest(lse=True))

    check(attend, *_operands(), fallback=False)


def test_a_score_function_that_is_not_pointwise_is_left_to_pytorch() -> None:
    def attend(*operands: torch.Tensor) -> Any:
        return -flex_attention(
            *operands, score_mod=lambda score, b, h, q, k: score + BY_DISTANCE[h].sum() * q
        )

    with pytest.warns(FallbackWarning, match="one of its functions uses `aten.sum"):
        check(attend, *_operands())


def test_attention_that_pytorch_spells_out_is_one_step() -> None:
    q, k, v = (x[0] for x in _operands())
    q[1, 3, 0] = math.nan
    mask = _random(QUERIES, KEYS) > 0
    mask[5] = False
    assert _products(check(scaled_dot_product_attention, q, k, v, mask, fallback=False)) == ["attention"]
