"""A mutated input is written where it lies, unless something could tell."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from harness import assert_same, compiled
from torch import Tensor

from tensmith.pytorch import record


def attend(cache: Tensor, x: Tensor) -> Tensor:
    cache.index_copy_(1, torch.tensor([2, 5]), x)
    return (x @ cache.mT).softmax(-1) @ cache


def assign(cache: Tensor, x: Tensor) -> Tensor:
    cache[:, torch.tensor([2, 5])] = x
    return cache.sum(1)


def read_first(cache: Tensor, x: Tensor) -> Tensor:
    before = cache.flip(1) + 1
    cache.copy_(before * 2)
    return before[:, :2] + x


def return_the_new_value(cache: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    new = cache + x.sum()
    cache.copy_(new)
    return new, new[0]


def return_the_input(cache: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    return cache.add_(x.sum()), cache[1]


def read_after_pytorch(cache: Tensor, x: Tensor) -> Tensor:
    old = cache.clone()
    cache.mul_(2)
    return torch.special.bessel_j0(cache[:, :2] + x) + old[:, :2]


FUNCTIONS = [attend, assign, read_first, return_the_new_value, return_the_input, read_after_pytorch]


@pytest.mark.filterwarnings("ignore::tensmith.FallbackWarning")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.mT.contiguous().mT])
def test_mutation_is_as_in_eager_mode(
    function: Callable[..., Any], layout: Callable[[Tensor], Tensor]
) -> None:
    ours, x = layout(torch.randn(3, 8, 4)), torch.randn(3, 2, 4)
    theirs, run = ours.clone(), compiled(function)
    for _ in range(2):
        version = ours._version
        results = run(ours, x), function(theirs, x)
        assert ours._version > version
        # This shows in the results that alias the input, and only in those.
        ours += 1
        theirs += 1
        assert_same((results[0], ours), (results[1], theirs), 1e-4)


@pytest.mark.parametrize("function", [attend, assign])
def test_a_cache_is_not_copied(function: Callable[..., Any]) -> None:
    with record() as compiles:
        compiled(function)(torch.zeros(3, 1000, 4), torch.randn(3, 2, 4))
    steps = compiles.regions[0].listing("schedule").split("steps:")[1]
    assert "scatter" in steps
    assert "12000" not in steps


def test_an_input_may_lie_around_one_that_is_mutated() -> None:
    def add(middle: Tensor, ends: Tensor) -> Tensor:
        return middle.add_(ends.sum(0)) * 2

    run, rows = compiled(add), torch.arange(12.0).view(3, 4)
    run(torch.zeros(4), torch.zeros(3, 4)[::2])
    assert run(rows[1], rows[::2]).tolist() == [24, 30, 36, 42]
    assert rows[1].tolist() == [12, 15, 18, 21]


@pytest.mark.parametrize("loss", [torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_buffer_that_feeds_a_loss_may_be_updated(loss: Callable[..., Tensor], dynamic: bool) -> None:
    def centred(x: Tensor, centre: Tensor) -> Tensor:
        result = loss(x - centre, torch.tensor([0, 1, -100, 4]))
        centre.add_(x.detach().mean(0))
        return result

    x, centre = torch.randn(4, 5, requires_grad=True), torch.rand(5)
    sides = (compiled(centred, dynamic), centred)
    ours, theirs = (torch.autograd.grad(side(x, centre.clone()), x) for side in sides)
    assert_same(ours, theirs)
