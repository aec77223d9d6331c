"""Each form of attention trains. Those for CUDA have no kernel on the CPU, but compile there all the same."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from harness import compiled
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tensmith.pytorch import record
from tensmith.pytorch.attention_backward import attention_backward
from tensmith.pytorch.ops import attention_gradient

aten = torch.ops.aten
SCALE = 0.3


def _flash(q: Tensor, k: Tensor, v: Tensor, _mask: None, causal: bool) -> Any:
    # PyTorch picks this form on the same condition.
    assert q.shape[2] == k.shape[2]
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=SCALE)


FORMS: dict[str, Callable[..., Any]] = {
    "cpu": lambda q, k, v, mask, causal: aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=mask, scale=SCALE
    ),
    "flash": _flash,
    "efficient": lambda q, k, v, mask, causal: aten._scaled_dot_product_efficient_attention(
        q, k, v, mask, True, 0.0, causal, scale=SCALE
    ),
    "cudnn": lambda q, k, v, mask, causal: aten._scaled_dot_product_cudnn_attention(
        q, k, v, mask, True, 0.0, causal, scale=SCALE
    ),
}


def _defined(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=SCALE, enable_gqa=True)


@pytest.mark.parametrize(
    ("form", "dtype", "groups", "extra_keys", "hides", "bands"),
    [
        ("cpu", torch.float32, 2, 3, "causal", 3),
        ("cpu", torch.bfloat16, 4, 3, "mask", 1),
        ("flash", torch.float16, 2, 0, "causal", 1),
        ("efficient", torch.float32, 4, 3, "trained mask", 3),
        ("efficient", torch.float32, 4, -4, "causal", 3),
        ("cudnn", torch.bfloat16, 4, 3, "mask", 1),
    ],
)
def test_gradients_match_the_definition(
    form: str,
    dtype: torch.dtype,
    groups: int,
    extra_keys: int,
    hides: str,
    bands: int,
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setattr(attention_gradient, "_BAND_SCORES", 2 * 4 * 11 * (11 + extra_keys) // bands + 1)
    attend = compiled(lambda *operands: FORMS[form](*operands)[0], fallback=False)
    for queries in (11, 14):
        keys = queries + extra_keys
        shapes = [(4, queries, 8), (groups, keys, 8), (groups, keys, 8)]
        operands = [torch.randn(2, *shape).to(dtype).requires_grad_() for shape in shapes]
        mask = None
        if hides != "causal":
            mask = torch.randn(2, 4, queries, keys).to(dtype)
            mask[0, 1, 2] = mask[1, :, :, 3] = -torch.inf
            mask.requires_grad_(hides == "trained mask")
        trained = [x for x in [*operands, mask] if x is not None and x.requires_grad]
        incoming = torch.randn(2, 4, queries, 8).to(dtype)

        def observe(function: Callable[..., Tensor]) -> list[Tensor]:
            result = function(*operands, mask, hides == "causal")  # noqa: B023
            return [result, *torch.autograd.grad(result, trained, incoming)]  # noqa: B023

        tolerance = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(observe(attend), observe(_defined), atol=tolerance, rtol=tolerance)


def test_scores_are_held_for_one_band_at_a_time(monkeypatch: pytest.MonkeyPatch) -> None:
    length, bands = 1024, 8
    monkeypatch.setattr(attention_gradient, "_BAND_SCORES", length * length // bands)
    operands = [torch.randn(1, 1, length, 8, requires_grad=True) for _ in range(3)]
    with record() as compiles:
        compiled(scaled_dot_product_attention)(*operands).sum().backward()
    all_scores_bytes = 4 * length * length
    for region in compiles.regions:
        assert region.data["planned_bytes"] < all_scores_bytes / 2


def test_a_gpu_holds_no_scores(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setattr(attention_gradient, "_is_fused", lambda _site: True)
    operands = [torch.randn(1, 2, 128, 32, requires_grad=True) for _ in range(3)]
    with record() as compiles:
        result = compiled(lambda *qkv: FORMS["cpu"](*qkv, None, True)[0])(*operands)
        actual = torch.autograd.grad(result.square().sum(), operands)
    expected = torch.autograd.grad(_defined(*operands, None, True).square().sum(), operands)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    backward = tmp_path / "backward.tir"
    backward.write_text(compiles.regions[-1].listing("ir"))
    command = [sys.executable, "-m", "tensmith", "explain", backward, "--device=cuda", "--emit=schedule"]
    steps = subprocess.check_output(command, text=True)
    assert (steps.count("= attention("), steps.count("= matmul(")) == (4, 0)


def test_a_mask_that_is_built_from_tables_is_causal_in_both_passes() -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        positions = torch.ones(9, dtype=torch.int64).cumsum(0)[torch.arange(9)]
        return scaled_dot_product_attention(q, k, v, positions <= positions[:, None], scale=SCALE)

    operands = [torch.randn(1, 2, 9, 8, requires_grad=True) for _ in range(3)]
    with record() as compiles:
        actual = torch.autograd.grad(compiled(attend)(*operands).square().sum(), operands)
    expected = torch.autograd.grad(_defined(*operands, None, True).square().sum(), operands)
    torch.testing.assert_close(actual, expected)
    forward, backward = compiles.regions
    assert "end_key = query + 1" in forward.listing("schedule")
    assert "9, 9]" not in backward.listing("ir").splitlines()[0], "the mask was saved"


def test_the_log_sum_exp_can_be_asked_for() -> None:
    q, k, v = torch.randn(3, 2, 4, 7, 8)
    expected = (q @ k.mT * SCALE).masked_fill(torch.ones(7, 7).triu(1).bool(), -torch.inf).logsumexp(-1)
    for form in FORMS.values():
        actual = compiled(lambda *operands, form=form: form(*operands)[1], fallback=False)(
            q, k, v, None, True
        )
        torch.testing.assert_close(actual.flatten(2)[..., :7], expected)


def test_the_op_is_right_in_eager_mode_too() -> None:
    operands = [torch.randn(2, heads, 7, 8, requires_grad=True) for heads in (4, 2, 2)]
    incoming = torch.randn(2, 4, 7, 8)
    result = _defined(*operands, None, True)
    with torch.no_grad():
        actual = attention_backward(incoming, *operands, result, None, True, SCALE)
    torch.testing.assert_close(actual[:3], torch.autograd.grad(result, operands, incoming))
