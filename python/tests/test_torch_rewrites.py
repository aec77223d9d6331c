"""The rules that remove work fire on programs as PyTorch spells them, and keep their answers."""

# The table has one case a line.
# ruff: noqa: E501

import pytest
import torch
import torch.nn.functional as F
from harness import check
from torch import nn


class Formula(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.parts = body, nn.ModuleDict(parts)
        for part in self.modules():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                part.running_mean.normal_()
                part.running_var.uniform_(0.5, 2)

    def forward(self, *inputs):
        return self.body(self.parts, *inputs)


def conv(taps=3, outputs=32, **settings):
    return nn.Conv2d(16, outputs, taps, **{"padding": taps // 2} | settings)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, activation=F.silu)
    return nn.Sequential(layer)


IMAGE, TOKENS = (2, 16, 24, 24), (4, 32, 64)

# Each is a rule, the shapes of the inputs, the program, and a function that makes its layers.
CASES = {
    "mean of linear": ("sum_before_matmul", [TOKENS], lambda p, x: p.a(x).mean(1), lambda: dict(a=nn.Linear(64, 96))),
    "sum of features": ("sum_before_matmul", [(128, 64)], lambda p, x: (p.a(x) / 2).sum(1), lambda: dict(a=nn.Linear(64, 96))),
    "pooled features": ("sum_before_matmul", [(128, 64)], lambda p, x: F.avg_pool1d(p.a(x)[:, None], 8), lambda: dict(a=nn.Linear(64, 96))),
    "global pool": ("sum_before_conv", [IMAGE], lambda p, x: F.adaptive_avg_pool2d(p.n(p.a(x)), 1), lambda: dict(a=conv(stride=2), n=nn.BatchNorm2d(32))),
    "mean of one axis": ("sum_before_conv", [IMAGE], lambda p, x: p.a(x).mean(2), lambda: dict(a=conv(dilation=2, groups=2))),
    "mean of flattened pixels": ("sum_before_conv", [IMAGE], lambda p, x: p.a(x).flatten(2).mean(-1), lambda: dict(a=conv())),
    "sliding pool": ("sum_before_conv", [IMAGE], lambda p, x: F.avg_pool2d(p.a(x), 4), lambda: dict(a=conv())),
    "global pool of transposed": ("sum_before_conv_transposed", [IMAGE], lambda p, x: (p.a(x) * 0.5).mean((2, 3)), lambda: dict(a=nn.ConvTranspose2d(16, 32, 3, 2, 1, 1))),
    "pools of transposed": ("sum_before_conv_transposed", [(2, 4, 9, 9, 9)], lambda p, x: F.avg_pool3d(F.avg_pool3d(p.n(p.a(x)), 2), 2), lambda: dict(a=nn.ConvTranspose3d(4, 16, 3, 2, 1), n=nn.BatchNorm3d(16))),
    "max of tanh": ("extreme_before_increasing", [IMAGE], lambda _, x: F.max_pool2d(x.tanh() * 3, 4), dict),
    "padded max of sigmoid": ("padded_max_before_increasing", [IMAGE], lambda _, x: F.max_pool2d(x.sigmoid().exp(), 3, 2, 1), dict),
    "argmax of softmax": ("argmax_before_softmax", [TOKENS], lambda _, x: x.softmax(-1).argmax(-1), dict),
    "adapter": ("merge_parallel_products", [TOKENS], lambda p, x: p.w(x) + p.b(p.a(x)) * 0.5, lambda: dict(w=nn.Linear(64, 64), a=nn.Linear(64, 16, bias=False), b=nn.Linear(16, 64, bias=False))),
    "three branches": ("merge_parallel_convs", [IMAGE], lambda p, x: (p.i(x) + p.n(p.b(x)) + p.m(p.a(x))).relu(), lambda: dict(a=conv(3, 16, bias=False), b=conv(1, 16, bias=False), i=nn.BatchNorm2d(16), m=nn.BatchNorm2d(16), n=nn.BatchNorm2d(16))),
    "heads": ("merge_activated_projections", [(256, 64)], lambda p, x: torch.stack([head(x).sigmoid() for head in p.heads]), lambda: dict(heads=nn.ModuleList(nn.Linear(64, 3) for _ in range(20)))),
    "sibling convolutions": ("merge_activated_convs", [IMAGE], lambda p, x: torch.cat([branch(x).relu() for branch in p.all], 1), lambda: dict(all=nn.ModuleList(conv(3, outputs) for outputs in (3, 5, 4, 4)))),
    "shared context": ("split_joined_product", [(256, 8), (1, 120)], lambda p, x, user: p.a(torch.cat([user.expand(256, -1), x], -1)), lambda: dict(a=nn.Linear(128, 64))),
    "diagonal": ("diagonal_times_matrix", [(64,), (64, 48)], lambda _, v, m: torch.diag(v) @ m, dict),
    "batch of diagonals": ("matrix_times_diagonal", [(3, 64), (3, 48, 64)], lambda _, v, m: m @ torch.diag_embed(v), dict),
    "identity": ("identity_product", [(48, 64)], lambda _, m: (m @ torch.eye(64)).exp(), dict),
    "trace": ("diagonal_of_product", [(96, 64), (64, 96)], lambda _, a, b: torch.diagonal(a @ b).sum(), dict),
    "one hot": ("one_hot_product", [TOKENS, (64, 96)], lambda _, x, w: (x.argmax(-1)[..., None] == torch.arange(64)).float() @ w, dict),
    "upsampling": ("upsampling_into_conv", [(2, 16, 8, 8)], lambda p, x: p.a(F.interpolate(x, scale_factor=4.0)), lambda: dict(a=conv())),
    "norm before linear": ("scale_into_next_weights", [(512, 64)], lambda p, x: p.a(p.n(x)), lambda: dict(n=nn.BatchNorm1d(64), a=nn.Linear(64, 8))),
    "first token": ("narrow_to_demand", [TOKENS], lambda p, x: p.e(x)[:, 0], lambda: dict(e=encoder())),
    "last token of causal attention": ("narrow_to_demand", [(2, 4, 32, 16)] * 3, lambda _, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, -1], dict),
    "crop of convolutions": ("narrow_to_demand", [IMAGE], lambda p, x: p.b(p.a(x).relu())[:, :4, :6, 10:20:2], lambda: dict(a=conv(3, 16), b=conv())),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_rule_is_kept_and_the_answer_stays(name):
    rule, shapes, body, parts = CASES[name]
    torch.manual_seed(0)
    model = Formula(body, **parts()).eval()
    with torch.no_grad():
        (region,) = check(
            model, *map(torch.randn, shapes), tolerance=1e-4, freeze=True, fallback=False
        ).regions
    assert rule in region.data["kept"], region.listing("ir") + repr(region)
