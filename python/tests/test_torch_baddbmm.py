"""The four cases of the rewrite that takes a broadcast bias out of `baddbmm`, written in PyTorch."""

from collections.abc import Callable

import pytest
import torch
from harness import check
from torch.nn.functional import gelu, relu

from tensmith import Explanation

RULE = "unfuse_baddbmm_bias"


def explain(function: Callable[..., torch.Tensor], bias: torch.Tensor, device: str = "soft") -> Explanation:
    [region] = check(function, bias, torch.randn(2, 3, 4), torch.randn(2, 4, 5), device=device).regions
    return region


def work(region: Explanation) -> list[tuple[str, list[str]]]:
    """The kind and the ops of each launch that is not a copy between devices."""
    return [(launch["kind"], launch["ops"]) for launch in region.data["kernels"] if launch["kind"] != "copy"]


def refusals(region: Explanation) -> list[str]:
    return [refused["guard"] for refused in region.data["refused"] if refused["rule"] == RULE]


def test_a_standalone_product_keeps_its_bias() -> None:
    region = explain(lambda c, a, b: torch.baddbmm(c, a, b), torch.randn(2, 1, 5))
    assert refusals(region) == ["users_pointwise(y)"]
    assert "baddbmm(" in region.listing("optimized")


@pytest.mark.parametrize("strides", [(5, 5, 1), (5, 0, 1)], ids=["broadcast", "stride 0"])
def test_the_bias_joins_the_gelu(strides: tuple[int, ...]) -> None:
    bias = torch.randn(10).as_strided((2, 1 if strides[1] else 3, 5), strides)
    region = explain(lambda c, a, b: gelu(torch.baddbmm(c, a, b)), bias)
    assert region.data["kept"][RULE] == 1
    assert work(region) == [("matmul", ["matmul"]), ("kernel", ["add", "gelu"])]


def test_alpha_and_beta_join_the_relu() -> None:
    region = explain(lambda c, a, b: relu(torch.baddbmm(c, a, b, alpha=0.8, beta=0.2)), torch.randn(2, 1, 5))
    assert region.data["kept"][RULE] == 1
    assert work(region) == [("matmul", ["matmul"]), ("kernel", ["mul", "mul", "add", "relu"])]
    assert all(factor in region.listing("kernels") for factor in ("0.8", "0.2"))


def test_a_bias_that_is_computed_at_full_size_stays_in_the_product() -> None:
    region = explain(lambda c, a, b: gelu(torch.baddbmm(c.exp(), a, b)), torch.randn(2, 3, 5))
    assert refusals(region) == ["bias_like(bias)"]
