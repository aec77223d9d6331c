"""CUDA tensors stay on the GPU, and follow PyTorch's streams and graphs."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tensmith import OptionsError
from tensmith.pytorch import backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compiled(function: Callable[..., Any], dynamic: bool = False, **options: Any) -> Callable[..., Any]:
    torch._dynamo.reset()
    options |= {"fallback": False, "strict_device": True}
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)


def layer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (x.tanh() @ w).softmax(-1)


def test_nothing_passes_through_the_host() -> None:
    run, x, w = compiled(layer), torch.randn(9, 64).cuda(), torch.randn(64, 64).cuda().T
    run(x, w)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        y = run(x, w)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert "kernel" in names and not any("Memcpy" in name for name in names)
    assert_close(y, layer(x, w))


def test_work_goes_on_the_current_stream_and_is_not_waited_for() -> None:
    run, x, w = compiled(layer), torch.zeros(9, 64).cuda(), torch.randn(64, 64).cuda()
    run(x, w)
    for stream in [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)
            y = run(x.normal_(), w)
            is_still_going = not stream.query()
            assert_close(y, layer(x, w))
    # The first calls on a stream allocate, which may wait.
    assert is_still_going


def test_a_captured_graph_outlives_a_larger_call() -> None:
    run, x, w = compiled(layer, dynamic=True), torch.randn(9, 64).cuda(), torch.randn(64, 32).cuda()
    run(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x, w)
    large = torch.randn(1 << 16, 64).cuda()
    assert_close(run(large, w), layer(large, w))
    x.normal_()
    graph.replay()
    assert_close(y, layer(x, w))


def test_two_sizes_can_be_warmed_up_and_then_captured() -> None:
    run, w = compiled(layer, dynamic=True), torch.randn(64, 32).cuda()
    inputs = [torch.randn(rows, 64).cuda() for rows in (9, 700)]
    for x in inputs:
        run(x, w)
    graphs, results = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            results.append(run(x, w))
    for graph, x, y in zip(graphs, inputs, results, strict=True):
        x.normal_()
        graph.replay()
        assert_close(y, layer(x, w))


@torch.no_grad()
def test_a_frozen_model_follows_writes_and_can_be_captured() -> None:
    model, x = torch.nn.Linear(256, 256).cuda(), torch.randn(4, 256).cuda()
    run = compiled(model, freeze=True)
    run(x)
    for part in (model.weight.data, model.bias.data[7]):
        part.mul_(2)
        assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    graph.replay()
    assert_close(y, model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("rank", "modes"),
    [
        (1, "nearest nearest-exact linear"),
        (2, "nearest nearest-exact bilinear bicubic"),
        (3, "nearest trilinear"),
    ],
)
def test_resizing_picks_the_pixels_of_eager_mode(rank: int, modes: str) -> None:
    def resized(x: torch.Tensor) -> dict[str, torch.Tensor]:
        scales = [(1.1, 1.1, 1.1), (1.1, 2.1, 0.6), (0.7, 1.1, 2.1), (1 / 3, 2, 1.7)]
        return {
            f"{mode} {scale}": F.interpolate(x, scale_factor=scale[:rank], mode=mode)
            for mode in modes.split()
            for scale in scales
        }

    x = torch.randn(2, 3, *[9, 7, 6][:rank]).cuda()
    assert_close(compiled(resized)(x), resized(x), atol=1e-5, rtol=1e-5)


def test_one_graph_may_have_tensors_on_the_cpu_too() -> None:
    def mixed(x: torch.Tensor, scale: torch.Tensor, other: torch.Tensor) -> list[torch.Tensor]:
        return [x[1:] * (scale + 1), other.exp()]

    arguments = torch.randn(8).cuda()[1:], torch.tensor(2.0), torch.randn(4, 6)[:, ::2]
    assert_close(compiled(mixed)(*arguments), mixed(*arguments))
    with pytest.raises(OptionsError, match="the tensors are on cuda:0, not soft"):
        compiled(mixed, device="soft")(*arguments)


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@torch.no_grad()
def test_each_form_of_attention_compiles(kernel: str) -> None:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)

    operands = [torch.randn(2, 70, 4, 64).half().cuda().transpose(1, 2) for _ in range(3)]
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        assert_close(compiled(attend)(*operands), attend(*operands), atol=4e-3, rtol=4e-3)


def test_gradients_match() -> None:
    x, w = torch.randn(9, 64).cuda(), torch.randn(64, 8).cuda().requires_grad_()
    gradients = [torch.autograd.grad(run(x, w).square().sum(), w) for run in (compiled(layer), layer)]
    assert_close(*gradients)
