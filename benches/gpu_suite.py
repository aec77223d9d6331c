#!/usr/bin/env python3
"""Times many programs on a CUDA GPU through tensmith, beside Inductor and eager PyTorch.

    gpu_suite.py models KernelBench/level2 KernelBench/level3 --jobs 12 --json figures.jsonl

Several processes compile. When all have finished, one at a time checks and times its programs, so nothing
else runs meanwhile. A gain is the time of the faster peer over tensmith's.
Given only `--json`, it sums that file up.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from gpu_figures import Row, gain, read_rows, summary
from gpu_programs import MODELS, load, names_in
from torch.utils._pytree import tree_leaves

from tensmith.pytorch import backend, record

SIDES: dict[str, Callable[[Any], Any]] = {
    "tensmith": lambda module: torch.compile(module, backend=backend, dynamic=False),
    "no-rules": lambda module: torch.compile(
        module, backend=backend, dynamic=False, options={"rewrite": False}
    ),
    "inductor": lambda module: torch.compile(module, dynamic=False),
    "autotune": lambda module: torch.compile(module, dynamic=False, mode="max-autotune-no-cudagraphs"),
    "eager": lambda module: module,
}
ROUNDS = 5
#: Each round calls a side for about this long.
ROUND_MS = 4.0
#: A call that takes longer than this gains nothing from being a graph.
LONGEST_REPLAYED_MS = 30.0
#: Errors are summed over this many elements at a time, to bound their memory.
PIECE = 1 << 26


def converted(values: list[Any], dtype: torch.dtype) -> list[Any]:
    return [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in values]


def relative_error(actual: Any, expected: Any) -> float:
    """Of all outputs together, by their 2-norm."""
    distance = size = 0.0
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if ours.shape != theirs.shape:
            return math.inf
        for piece, wanted in zip(ours.flatten().split(PIECE), theirs.flatten().split(PIECE), strict=True):
            distance = math.hypot(distance, float((piece.double() - wanted).norm()))
            size = math.hypot(size, float(wanted.double().norm()))
    return distance / max(size, sys.float_info.min)


def milliseconds(call: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / calls


def median_milliseconds(call: Callable[[], object]) -> float:
    calls = math.ceil(ROUND_MS / milliseconds(call, 1))
    return statistics.median(milliseconds(call, calls) for _ in range(ROUNDS))


class Entry:
    """One program, compiled for each side. Its weights wait on the host until its turn."""

    def __init__(self, name: str, sides: list[str], dtype: torch.dtype) -> None:
        group = "models" if name in MODELS else Path(name).parent.name
        self.row: Row = {"group": group, "program": Path(name).stem, "dtype": str(dtype), "failed": {}}
        self.dtype, self.sides = dtype, {}
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.program = load(name)
        self.program.module.to(dtype)
        inputs = self.inputs()
        for side in sides:
            torch.cuda.empty_cache()
            compiled = SIDES[side](self.program.module)
            try:
                with record() as report:
                    self.step(compiled, inputs)
            except Exception as error:
                self.row["failed"][side] = repr(error)[:300]
                continue
            self.sides[side] = compiled
            if side == "tensmith":
                self.row["left_to_pytorch"] = sorted(report.fallbacks)
        self.program.module.cpu()

    def inputs(self) -> list[Any]:
        with torch.device("cuda"):
            inputs = converted(self.program.draw_inputs(), self.dtype)
        torch.cuda.empty_cache()
        return inputs

    def step(self, module: Any, inputs: list[Any]) -> Any:
        with torch.set_grad_enabled(self.program.trains):
            result = module(*inputs)
        return torch.autograd.grad(result, list(module.parameters())) if self.program.trains else result

    def seeded_step(self, module: Any, inputs: list[Any]) -> Any:
        torch.manual_seed(1)
        return self.step(module, inputs)

    def time_of(self, module: Any, inputs: list[Any]) -> float:
        """The better of plain calls and a replayed graph."""
        plain = median_milliseconds(lambda: self.step(module, inputs))
        if self.program.trains or plain > LONGEST_REPLAYED_MS:
            return plain
        # Some programs wait for the GPU, which a graph cannot.
        with contextlib.suppress(RuntimeError):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.step(module, inputs)
            return min(plain, median_milliseconds(graph.replay))
        return plain

    def measure(self) -> Row:
        """The reference is eager PyTorch in a wider dtype, on new inputs."""
        module, inputs = self.program.module.cuda(), self.inputs()
        wide = torch.float64 if self.dtype == torch.float32 else torch.float32
        try:
            expected = self.seeded_step(copy.deepcopy(module).to(wide), converted(inputs, wide))
        except RuntimeError as error:
            self.row["failed"]["reference"] = repr(error)[:300]
        else:
            sides = self.sides.items()
            errors = {name: relative_error(self.seeded_step(side, inputs), expected) for name, side in sides}
            del expected
            self.row |= {"error": errors, "ms": {name: self.time_of(side, inputs) for name, side in sides}}
        module.cpu()
        return self.row


def work(names: list[str], taken: Any, arguments: argparse.Namespace, parent: Connection) -> None:
    """Compiles the programs that no other process has taken, and then waits for its turn."""
    warnings.simplefilter("ignore")
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    entries = []
    while True:
        with taken.get_lock():
            position, taken.value = taken.value, taken.value + 1
        if position >= len(names):
            break
        entries.append(Entry(names[position], arguments.sides.split(","), getattr(torch, arguments.dtype)))
        torch.cuda.empty_cache()
    parent.send("compiled")
    parent.recv()
    for entry in entries:
        parent.send(entry.measure())
        torch.cuda.empty_cache()


def measure_all(names: list[str], arguments: argparse.Namespace) -> list[Row]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    taken, pipes = context.Value("i", 0), []
    for _ in range(min(arguments.jobs, len(names))):
        ours, theirs = context.Pipe()
        context.Process(target=work, args=(names, taken, arguments, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    # A pipe ends when its process does, early or not. The caller counts the rows.
    for pipe in pipes:
        with contextlib.suppress(EOFError):
            pipe.recv()
    rows = []
    for pipe in pipes:
        with contextlib.suppress(EOFError, BrokenPipeError):
            pipe.send("your turn")
            while True:
                rows.append(pipe.recv())
                report(rows[-1], arguments.json)
    return rows


def report(row: Row, figures: Path | None) -> None:
    times = "  ".join(f"{side} {ms:.3f} ms" for side, ms in row.get("ms", {}).items())
    verdict = f"{gain(row):.2f}×" if gain(row) else f"no gain: {row['failed'] or row['error']}"
    print(f"{row['program'][:48]:48}  {times}  {verdict}", flush=True)
    if figures:
        with figures.open("a") as lines:
            lines.write(json.dumps(row) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "programs", nargs="*", help="`models` or one of them, or KernelBench's files or folders"
    )
    parser.add_argument("--sides", default="tensmith,inductor,eager", help=f"some of {', '.join(SIDES)}")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--every", type=int, default=1, help="take every Nth program")
    parser.add_argument(
        "--jobs", type=int, default=4, help="processes; level 1 needs 13 GB of the GPU for each"
    )
    parser.add_argument("--json", type=Path, help="gets a line for each program")
    arguments = parser.parse_args()
    if not arguments.programs and arguments.json:
        return print(summary(read_rows(arguments.json)))
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU, and PyTorch built for it")

    names = [name for group in arguments.programs for name in names_in(group)][:: arguments.every]
    rows = measure_all(names, arguments)
    print(summary(rows))
    if len(rows) < len(names):
        sys.exit(f"{len(names) - len(rows)} programs were lost with their process: try fewer --jobs")


if __name__ == "__main__":
    main()
