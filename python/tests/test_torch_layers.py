"""Ops that PyTorch picks for whole layers, or that tracing brings in, are not left to it."""

from __future__ import annotations

import math

import pytest
import torch
import torch.nn.functional as F
from harness import check
from torch import Tensor, nn

aten = torch.ops.aten


def _masks(kind: int | None) -> Tensor | None:
    if kind is None:
        return None
    mask = torch.rand([(5, 5), (3, 5), (3, 2, 5, 5)][kind]) < 0.4
    mask[..., 0] = False
    return mask


@pytest.mark.parametrize(("mask_type", "is_modern"), [(None, False), (0, True), (1, False), (2, True)])
@torch.no_grad()
def test_a_fused_encoder_layer(mask_type: int | None, is_modern: bool) -> None:
    in_weight, in_bias, out_weight, out_bias, *rest = (
        x.normal_(std=0.3) for x in nn.TransformerEncoderLayer(8, 2, 12).parameters()
    )
    attention = [in_weight, in_bias, out_weight, out_bias]
    settings = [is_modern, is_modern, 1e-5]
    arguments = [
        torch.randn(3, 5, 8),
        8,
        2,
        *attention,
        *settings,
        *rest[4:],
        *rest[:4],
        _masks(mask_type),
        mask_type,
    ]
    check(lambda: aten._transformer_encoder_layer_fwd(*arguments), fallback=False, tolerance=1e-5)


@pytest.mark.parametrize("averages", [False, True])
@torch.no_grad()
def test_fused_multi_head_attention(averages: bool) -> None:
    weights = [x.normal_(std=0.3) for x in nn.MultiheadAttention(8, 2).parameters()]
    arguments = [*torch.randn(3, 3, 5, 8), 8, 2, *weights, _masks(1), True, averages, 1]
    check(lambda: aten._native_multi_head_attention(*arguments), fallback=False, tolerance=1e-5)


def test_recurrent_cells() -> None:
    lstm, gru = nn.LSTMCell(4, 6), nn.GRUCell(6, 5, bias=False)

    def step(x: Tensor, hidden: Tensor, cell: Tensor, state: Tensor) -> list[Tensor]:
        hidden, cell = lstm(x, (hidden, cell))
        return [cell, gru(hidden, state)]

    check(step, *(torch.randn(3, width) for width in (4, 6, 6, 5)), fallback=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_vector_norms(dtype: torch.dtype) -> None:
    def norms(x: Tensor) -> list[Tensor]:
        orders = [0, 1, 2, 3, 0.5, -1, math.inf, -math.inf]
        along_rows = [torch.linalg.vector_norm(x, order, -1) for order in orders]
        others = [
            x.norm(),
            x.norm(dim=(0, 2), keepdim=True),
            x.norm(dim=1, dtype=torch.float64),
            x[0, 0, 1].norm(),
        ]
        return along_rows + others

    x = torch.randn(3, 4, 9).mul(200).to(dtype)
    x[0, 0, 0] = 0
    check(norms, x, fallback=False)


def test_a_write_through_strides() -> None:
    def write(x: Tensor) -> list[Tensor]:
        views = [((3, 2), (5, 2), 1), ((2, 3), (1, 2), 4), ((6, 4), (1, 6), 0)]
        written = [x.T + 1 for _ in views]
        for y, view in zip(written, views, strict=True):
            y.as_strided(*view).mul_(-2)
        return written

    check(write, torch.randn(4, 6), fallback=False)


def test_an_activation_in_place_after_a_global_pool() -> None:
    image = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.adaptive_avg_pool2d(x, 1).relu_() * x, image, fallback=False)
