"""Times `torch.compile` with tensmith, frozen, beside the same model through ONNX and Inductor with freezing.

Every measurement has a process and an empty cache to itself. For `torch.compile`, the time to the first
result includes tracing. It needs the `tensmith` package, and a C++ compiler for Inductor.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from compare import ERROR_LIMIT, Figures, Row, last_json, table
from engines import Arrays, Engine, frozen_by_inductor, measure, with_pytorch


def frozen_by_tensmith(module: Any) -> Any:
    import torch

    return torch.compile(module, backend="tensmith", options={"freeze": True, "fallback": False})


def through_onnx(folder: Path, inputs: Arrays, threads: int) -> Iterator[Any]:
    import tensmith

    yield None
    program = tensmith.compile(folder / "model.onnx", threads=threads)
    while True:
        yield next(iter(program.run(inputs).values()))


ENGINES: dict[str, Engine] = {
    "frozen": with_pytorch(frozen_by_tensmith),
    "onnx": through_onnx,
    "inductor": with_pytorch(frozen_by_inductor),
}
# Each ratio is a figure of another engine over that of `frozen`, so more is better.
RATIOS = [
    ("speed against", "onnx", "median_ms"),
    ("speed against", "inductor", "median_ms"),
    ("first result against", "inductor", "first_result_ms"),
]


def from_cold(engine: str, name: str, options: argparse.Namespace) -> Figures:
    settings = ["--folder", options.folder, "--threads", options.threads, "--runs", options.runs]
    # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache),
    ):
        figures: Figures = last_json(sys.executable, __file__, name, "--only", engine, *settings)
    if not figures["error"] < ERROR_LIMIT:
        sys.exit(f"{engine} is wrong on {name}: its relative error is {figures['error']:.1e}")
    print(name, engine, json.dumps(figures), file=sys.stderr, flush=True)
    return figures


def report(rows: dict[str, Row], engines: list[str]) -> str:
    columns = [(engine, key) for key in ("median_ms", "first_result_ms") for engine in engines]
    ratios = {
        f"{label} {engine}": {name: row[engine][key] / row["frozen"][key] for name, row in rows.items()}
        for label, engine, key in RATIOS
        if engine in engines
    }
    lines = [
        [name, *(f"{row[engine][key]:.1f}" for engine, key in columns)]
        + [f"{ratio[name]:.2f}×" for ratio in ratios.values()]
        for name, row in rows.items()
    ]
    means = [f"**{statistics.geometric_mean(ratio.values()):.2f}×**" for ratio in ratios.values()]
    lines.append(["geometric mean", *[""] * len(columns), *means])
    return table(["", *(f"{engine}, {key.replace('_', ' ')}" for engine, key in columns), *ratios], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads; the eight models by default")
    parser.add_argument("--folder", type=Path, default=Path("target/benchmarks"), help="for the models")
    parser.add_argument("--peers", default="onnx,inductor")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--only", choices=list(ENGINES), help="time one engine here, and print JSON")
    options = parser.parse_args()
    if options.only:
        for name in options.names:
            figures = measure(ENGINES[options.only], options.folder / name, options.threads, options.runs)
            print(json.dumps(figures))
        return

    import workloads

    engines, rows = ["frozen", *options.peers.split(",")], {}
    for name in options.names or workloads.GROUPS["models"]:
        if not (options.folder / name / "expected.npz").exists():
            workloads.save(name, options.folder / name)
        rows[name] = {engine: from_cold(engine, name, options) for engine in engines}
    print(report(rows, engines))


if __name__ == "__main__":
    main()
