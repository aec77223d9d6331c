#!/usr/bin/env python3
"""Times tensmith beside Inductor on a CUDA GPU, and the bias rewrite on and off.

Every side is a replayed CUDA graph on random data, and is checked against the same work in float64.
Several copies of this script may run at once: they compile side by side, and time one at a time.
"""

from __future__ import annotations

import argparse
import copy
import fcntl
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensmith.pytorch import backend, record

Function = Callable[..., Tensor]

CALLS_PER_GRAPH = 8
ROUNDS = 15
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
RULE = "unfuse_baddbmm_bias"


@dataclass
class Work:
    function: Function
    inputs: list[Tensor]
    #: The compiled forms of `function`. The others are compared with the first.
    sides: dict[str, Function]
    #: Less work, which bounds the time from below.
    floors: dict[str, Function] = field(default_factory=dict)


def ours(function: Function, **options: Any) -> Function:
    options |= {"fallback": False, "strict_device": True}
    return torch.compile(function, backend=backend, dynamic=False, fullgraph=True, options=options)


def inductor(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)


def normal(*shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def factors(bias: tuple[int, ...], sizes: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    count, m, k, n = sizes
    c, a, b = normal(bias, (count, m, k), (count, k, n), dtype=dtype)
    return [c, a, b / k**0.5]


CONSUMERS: dict[str, Function] = {
    "gelu": lambda c, a, b: F.gelu(torch.baddbmm(c, a, b)),
    "gelu-tanh": lambda c, a, b: F.gelu(torch.baddbmm(c, a, b), approximate="tanh"),
    "relu-scaled": lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.8, beta=0.2).relu(),
    "silu": lambda c, a, b: F.silu(torch.baddbmm(c, a, b)),
}


def product(function: Function) -> Work:
    inputs = factors((32, 1, 2048), (32, 640, 1024, 2048), torch.bfloat16)
    sides = {"tensmith": ours(function), "inductor": inductor(function)}
    return Work(function, inputs, sides, {"bmm": lambda c, a, b: torch.bmm(a, b)})


def rows(function: Function, matrices: int, vectors: int = 0) -> Work:
    inputs = normal(*[(16384, 4096)] * matrices, *[(4096,)] * vectors)
    # A copy of this reads and writes as many bytes as the function does.
    [same_traffic] = normal((8192 * (matrices + 1), 4096))
    sides = {"tensmith": ours(function), "inductor": inductor(function)}
    return Work(function, inputs, sides, {"copy": lambda *_: same_traffic.clone()})


class Bert(torch.nn.Module):
    """BERT-base with random weights."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        with torch.device("cuda"):
            self.model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        self.to(torch.bfloat16).eval()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask)[0]


def sentences(batch: int) -> list[Tensor]:
    ids = torch.randint(1000, 20000, (batch, 128), device="cuda")
    mask = torch.ones_like(ids)
    mask[-1, -16:] = 0
    return [ids, mask]


def bert(batch: int, freeze: bool) -> Work:
    model = Bert()
    sides = {"tensmith": ours(model, freeze=freeze), "inductor": inductor(model)}
    work = Work(copy.deepcopy(model).double(), sentences(batch), sides)
    # Dynamo too reads this setting, when it traces.
    with torch._inductor.config.patch(freezing=freeze):
        sides["inductor"](*work.inputs)
    return work


def other(function: Function, *shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Work:
    sides = {"tensmith": ours(function), "inductor": inductor(function)}
    return Work(function, normal(*shapes, dtype=dtype), sides)


def convolution(x: Tensor, w: Tensor) -> Tensor:
    """With the channels last, as both sides prefer."""
    x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    return F.conv2d(x, w, padding=1, groups=x.shape[1] // w.shape[1]).relu()


def rewrite(function: Function, bias: str, sizes: tuple[int, ...], dtype: torch.dtype) -> Work:
    count, m, _, n = sizes
    inputs = factors((count, 1, n) if bias == "row" else (count, m, 1), sizes, dtype)
    forms: dict[str, dict[str, str]] = {"on": {"force": RULE}, "off": {"disable": RULE}, "chosen": {}}
    sides = {name: ours(function, unfuse_half=True, **options) for name, options in forms.items()}
    return Work(function, inputs, sides)


def workloads() -> Iterator[tuple[str, Callable[[], Work]]]:
    for name in ["gelu", "gelu-tanh", "relu-scaled"]:
        yield f"product/{name}", partial(product, CONSUMERS[name])
    yield "rows/swiglu", partial(rows, lambda x, y: F.silu(x) * y, 2)
    yield "rows/softmax", partial(rows, lambda x: x.softmax(-1), 1)
    yield "rows/layer-norm", partial(rows, lambda x, y, w, b: F.layer_norm(x + y, (4096,), w, b), 2, 2)
    for batch, freeze in itertools.product([1, 32], [False, True]):
        yield f"bert/{batch}/{'frozen' if freeze else 'live'}", partial(bert, batch, freeze)
    causal = partial(F.scaled_dot_product_attention, is_causal=True)
    yield "other/transpose", partial(other, lambda x, y: x + y.T, (8192, 8192), (8192, 8192))
    yield "other/column-sums", partial(other, lambda x: x.sum(0), (16384, 4096))
    yield "other/convolution", partial(other, convolution, (32, 28, 28, 128), (128, 3, 3, 128))
    yield "other/depthwise", partial(other, convolution, (32, 56, 56, 128), (128, 3, 3, 1))
    yield "other/attention", partial(other, lambda *qkv: causal(*qkv), *[(4, 16, 2048, 128)] * 3)
    yield (
        "other/attention-f32",
        partial(other, lambda *qkv: causal(*qkv), *[(4, 16, 1024, 64)] * 3, dtype=torch.float32),
    )
    shapes = [(32, 640, 1024, 2048), (64, 512, 64, 512), (16, 160, 64, 512), (4, 32, 256, 64)]
    dtypes = {"f32": torch.float32, "bf16": torch.bfloat16}
    for dtype, bias, name, sizes in itertools.product(dtypes, ["row", "column"], CONSUMERS, shapes):
        title = f"rewrite/{dtype}/{bias}/{name}/{'x'.join(map(str, sizes))}"
        yield title, partial(rewrite, CONSUMERS[name], bias, sizes, dtypes[dtype])


class Replay:
    """Several calls of a function, as one CUDA graph."""

    def __init__(self, function: Function, inputs: list[Tensor]) -> None:
        with record() as compiled:
            function(*inputs)
        self.reports = [str(region) for region in compiled.regions]
        function(*inputs)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for _ in range(CALLS_PER_GRAPH):
                self._output = function(*inputs)

    def check(self, expected: Tensor) -> float:
        self._output.fill_(torch.nan)
        self._graph.replay()
        error = float((self._output - expected).norm() / expected.norm())
        if not error < TOLERANCE[self._output.dtype]:
            raise ArithmeticError(f"the relative error is {error:.3g}")
        return error

    def microseconds(self) -> float:
        """Of one call. The first replay keeps the GPU busy while the second is launched."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            self._graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / CALLS_PER_GRAPH

    def kernels(self) -> str:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graph.replay()
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_time > 0]
        last_call = events[-(len(events) // CALLS_PER_GRAPH) :]
        return "".join(f"  {event.device_time:8.1f}  {event.name[:90]}\n" for event in last_call)


class Contest:
    """The sides of one workload, compiled and checked."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.replays = {name: Replay(side, work.inputs) for name, side in (work.sides | work.floors).items()}
        expected = work.function(*(x.double() if x.is_floating_point() else x for x in work.inputs))
        self._errors = {name: self.replays[name].check(expected) for name in work.sides}
        del expected
        torch.cuda.empty_cache()

    def result(self) -> str:
        """The sides take turns, so that a change in the GPU's clock hits them all."""
        rounds = [[replay.microseconds() for replay in self.replays.values()] for _ in range(ROUNDS)]
        times = [statistics.median(side) for side in zip(*rounds, strict=True)]
        cells = [
            f"{name} {t:.1f} µs ({t / times[0]:.2f}×)" for name, t in zip(self.replays, times, strict=True)
        ]
        return ", ".join([*cells, "errors " + " ".join(f"{error:.1e}" for error in self._errors.values())])


def first_result(side: str) -> float:
    """Seconds from a model on the GPU to its first output, tracing included."""
    model, inputs = Bert(), sentences(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    (ours if side == "tensmith" else inductor)(model)(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare_first_results(exported: Path) -> str:
    """Each side is a new process, with empty caches."""

    def measure(*command: str | Path) -> Any:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"], empty)
            return json.loads(subprocess.check_output([sys.executable, *command], env=os.environ | caches))

    seconds = {side: measure(__file__, "--first-result-of", side) for side in ["inductor", "tensmith"]}
    from_file = measure("-m", "tensmith", "bench", exported, "--device", "cuda", "--strict-device", "--json")
    seconds["tensmith from ONNX"] = from_file["first_result_ms"] / 1000
    return ", ".join(f"{side} {t:.2f} s ({seconds['inductor'] / t:.1f}×)" for side, t in seconds.items())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="prefixes: product, rows, bert, other, rewrite, first-result"
    )
    parser.add_argument("--explain", action="store_true", help="list the kernels of each side")
    parser.add_argument("--first-result-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU, and PyTorch built for it")
    if arguments.first_result_of:
        return print(first_result(arguments.first_result_of))

    wanted = tuple(arguments.names or [""])
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    lock = Path(tempfile.gettempdir()) / "tensmith-cuda-bench.lock"
    with lock.open("a") as turn, tempfile.TemporaryDirectory() as folder:
        fcntl.flock(turn, fcntl.LOCK_SH)
        contests = {name: Contest(make()) for name, make in workloads() if name.startswith(wanted)}
        exported = Path(folder) / "bert.onnx"
        if "first-result".startswith(wanted):
            torch.onnx.export(Bert(), tuple(sentences(1)), exported, verbose=False)
        fcntl.flock(turn, fcntl.LOCK_EX)
        print(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        for name, contest in contests.items():
            print(f"{name}: {contest.result()}", flush=True)
            for side, replay in contest.replays.items() if arguments.explain else ():
                print(side, *replay.reports, replay.kernels(), sep="\n")
        if exported.exists():
            print(f"first-result: {compare_first_results(exported)}")


if __name__ == "__main__":
    main()
