"""Times one engine on one workload, in a process of its own, and prints the figures as JSON.

Usage: engines.py ENGINE FOLDER THREADS RUNS
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
# An engine is a generator. It yields once when its imports are done, and then a result for each run.
Engine = Callable[[Path, Arrays, int], Iterator[Any]]


def onnxruntime_session(path: Path, threads: int) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, settings)


def with_onnxruntime(folder: Path, inputs: Arrays, threads: int) -> Iterator[Any]:
    __import__("onnxruntime")
    yield None
    session = onnxruntime_session(folder / "model.onnx", threads)
    while True:
        yield session.run(None, inputs)[0]


def with_openvino(folder: Path, inputs: Arrays, threads: int) -> Iterator[Any]:
    import openvino

    yield None
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        # Its default is bf16 on processors that have it.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(folder / "model.onnx", "CPU", settings).create_infer_request()
    while True:
        yield request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def with_pytorch(transform: Callable[[Any], Any]) -> Engine:
    def engine(folder: Path, inputs: Arrays, threads: int) -> Iterator[Any]:
        import torch
        import workloads

        torch.set_num_threads(threads)
        forward, tensors = workloads.make(folder.name).forward, [*map(torch.from_numpy, inputs.values())]
        yield None
        forward = transform(forward)
        with torch.no_grad():
            while True:
                yield forward(*tensors).numpy()

    return engine


def frozen_by_inductor(module: Any) -> Any:
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return torch.compile(module)


ENGINES: dict[str, Engine] = {
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
    "eager": with_pytorch(lambda module: module),
    "inductor": with_pytorch(frozen_by_inductor),
}


def relative_error(result: Any, folder: Path) -> float:
    expected = next(iter(np.load(folder / "expected.npz").values()))
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def measure(engine: Engine, folder: Path, threads: int, runs: int) -> dict[str, float]:
    results = engine(folder, dict(np.load(folder / "inputs.npz")), threads)
    result, times_ms = next(results), []
    for _ in range(1 + 2 + runs):
        start = time.perf_counter()
        result = next(results)
        times_ms.append(1000 * (time.perf_counter() - start))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "first_result_ms": times_ms[0],
        "median_ms": statistics.median(times_ms[-runs:]),
        "peak_rss_bytes": 1024 * int(status["VmHWM"].split()[0]),
        "error": relative_error(result, folder),
    }


if __name__ == "__main__":
    name, place, *counts = sys.argv[1:]
    print(json.dumps(measure(ENGINES[name], Path(place), *map(int, counts))))
