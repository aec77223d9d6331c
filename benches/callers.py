"""Many callers at once on MiniLM, with padded batches of mixed lengths, beside ONNX Runtime.

Usage: callers.py MODEL.onnx
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from compare import last_json, table
from engines import Arrays, onnxruntime_session

CALLERS, REQUESTS, THREADS, ROUNDS = 16, 320, 2, 3


def request(random: np.random.Generator) -> Arrays:
    lengths = random.integers(8, 97, random.integers(1, 5))
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = random.integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def with_onnxruntime(model: Path, requests: list[Arrays]) -> dict[str, float]:
    session = onnxruntime_session(model, THREADS)

    def latency_ms(inputs: Arrays) -> float:
        start = time.perf_counter()
        session.run(None, inputs)
        return 1000 * (time.perf_counter() - start)

    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(latency_ms, requests[:CALLERS]))
        start = time.perf_counter()
        latencies = sorted(callers.map(latency_ms, requests))
    seconds = time.perf_counter() - start
    return {"requests_per_s": len(requests) / seconds, "p99_ms": latencies[len(latencies) * 99 // 100]}


def main(model: Path, *command: str) -> None:
    random = np.random.default_rng(0)
    requests = [request(random) for _ in range(REQUESTS)]
    command = command or ("cargo", "bench", "--bench", "callers", "--")
    rounds: dict[str, list[dict[str, float]]] = {"tensmith": [], "onnxruntime": []}
    with tempfile.TemporaryDirectory() as folder:
        for number, inputs in enumerate(requests):
            np.savez(f"{folder}/{number}.npz", **inputs)
        for _ in range(ROUNDS):
            rounds["tensmith"].append(last_json(*command, model.absolute(), folder, CALLERS, THREADS))
            rounds["onnxruntime"].append(with_onnxruntime(model, requests))
    best = {engine: max(all, key=lambda one: one["requests_per_s"]) for engine, all in rounds.items()}
    lines = [[engine, f"{one['requests_per_s']:.1f}", f"{one['p99_ms']:.0f}"] for engine, one in best.items()]
    print(table([f"{CALLERS} callers", "requests a second", "p99, ms"], lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
