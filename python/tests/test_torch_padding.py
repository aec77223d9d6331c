"""Padded tokens are left out under `torch.compile`, whether the weights are frozen or live."""

from __future__ import annotations

import pytest
import torch
from harness import check, compiled
from torch import nn

from tensmith.pytorch import Record, record

WIDTH = 128
REAL = torch.arange(12) < torch.tensor([5, 12, 1])[:, None]


class Encoder(nn.Module):
    def __init__(self, pools: bool) -> None:
        super().__init__()
        self.pools = pools
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH)

    def forward(self, x: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        tokens: torch.Tensor = self.layer(x.transpose(0, 1), src_key_padding_mask=~real).transpose(0, 1)
        return (tokens * real[..., None]).sum(1) if self.pools else tokens


def _drops_padding(compiles: Record) -> bool:
    return "drop_padding" in compiles.regions[0].data["kept"]


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_pooling_drops_the_padding(freeze: bool) -> None:
    torch.manual_seed(0)
    x = torch.randn(3, 12, WIDTH)
    assert _drops_padding(check(Encoder(pools=True).eval(), x, REAL, tolerance=1e-4, freeze=freeze))


@torch.no_grad()
def test_an_option_zeroes_the_padded_rows() -> None:
    torch.manual_seed(0)
    encoder, x = Encoder(pools=False).eval(), torch.randn(3, 12, WIDTH)
    with record() as compiles:
        actual = compiled(encoder, zero_padding=True)(x, REAL)
    assert _drops_padding(compiles)
    torch.testing.assert_close(actual, encoder(x, REAL) * REAL[..., None], rtol=1e-4, atol=1e-4)
