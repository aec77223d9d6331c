"""CUDA tensors stay on the GPU, and follow PyTorch's streams and graphs."""

import gc
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import nn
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


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_form_of_attention_trains(kernel: str, dynamic: bool) -> None:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)

    operands = [torch.randn(2, 70, 4, 64).half().cuda().transpose(1, 2).requires_grad_() for _ in range(3)]
    incoming = torch.randn_like(operands[0])
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        runs = (compiled(attend, dynamic), attend)
        gradients = [torch.autograd.grad(run(*operands), operands, incoming) for run in runs]
    assert_close(*gradients, atol=1e-2, rtol=1e-2)


def test_layers_with_kernels_of_their_own_train() -> None:
    layers = [nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 3, 2), nn.MaxPool2d(2)]
    model = nn.ModuleList([nn.Sequential(*layers), nn.LSTMCell(8, 8), nn.GRUCell(8, 8), nn.RMSNorm(8)]).cuda()

    def loss(x: torch.Tensor) -> torch.Tensor:
        features = model[0](x).mean((2, 3))
        return F.normalize(model[3](model[2](model[1](features)[0])))[:, 0].sum()

    x = torch.randn(5, 4, 12, 12).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        gradients = [torch.autograd.grad(run(x), list(model.parameters())) for run in (compiled(loss), loss)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_the_workspace_is_pytorchs() -> None:
    x, w = torch.randn(4096, 8).cuda(), torch.randn(8, 4096).cuda()
    run = compiled(lambda x, w: (x @ w).tanh().cumsum(0) @ w.T)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run(x, w)
    assert torch.cuda.max_memory_allocated() >= before + 4096 * 4096 * 4
    assert torch.cuda.memory_allocated() <= before


def test_tf32_follows_pytorchs_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    def products(image: torch.Tensor, filters: torch.Tensor, a: torch.Tensor) -> list[torch.Tensor]:
        return [F.conv2d(image, filters), a @ a]

    operands = [torch.randn(shape).cuda() for shape in [(8, 64, 30, 30), (64, 64, 3, 3), (1024, 1024)]]
    precise = products(*(x.double() for x in operands))
    run = compiled(products)
    for settings in itertools.product(["ieee", "tf32"], repeat=2):
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", settings[0])
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", settings[1])
        for setting, actual, expected in zip(settings, run(*operands), precise, strict=True):
            error = (actual - expected).norm() / expected.norm()
            assert 5e-5 < error < 1e-3 if setting == "tf32" else error < 5e-6, settings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tuning_is_right_and_is_remembered(
    dtype: torch.dtype, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def products(image: torch.Tensor, filters: torch.Tensor, a: torch.Tensor) -> list[torch.Tensor]:
        heads = a.view(1, 4, -1, 64)
        attention = F.scaled_dot_product_attention(heads, heads, heads)
        return [F.conv2d(image, filters).relu(), (a @ a.T).sigmoid(), a[:5] @ a[:, :77], attention]

    monkeypatch.setenv("TENSMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    shapes = [(8, 32, 30, 30), (48, 32, 3, 3), (512, 512)]
    operands = [torch.randn(shape).div(4).to("cuda", dtype) for shape in shapes]

    def entries_after_a_run() -> dict[str, int]:
        tolerance = 2e-2 if dtype == torch.bfloat16 else 1e-4
        actual = compiled(products, tune=True)(*operands)
        assert_close(actual, products(*operands), atol=tolerance, rtol=tolerance)
        torch._dynamo.reset()
        gc.collect()
        return {path.name: path.stat().st_ino for path in tmp_path.iterdir()}

    written = entries_after_a_run()
    assert written and entries_after_a_run() == written
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert entries_after_a_run() != written
