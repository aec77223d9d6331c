"""Times each ONNX op beside ONNX Runtime on one thread, at a usual size and at ten times that.

It needs the Python package. It fails if a result differs, if a warm run takes over twice ONNX Runtime's time,
if the time to run or to compile grows faster than the job, or if an op has no case.
"""

import argparse
import math
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from sweep_cases import CASES, WITHOUT_WORK
from sweep_graphs import Graph, normal, op

import tensmith

GROWTH = 10
SLOWEST_RATIO = 2.0
#: Under this, a run is mostly the cost of a call.
SHORTEST_SECONDS = 50e-6
#: Ten times the job may take this many times as long, since it may no longer fit in the caches.
MOST_GROWTH = 4 * GROWTH
MOST_COMPILE_GROWTH = 1.5 * GROWTH
#: Of the largest element. ONNX Runtime's transform of 40,009 points is 1.2% off the true one.
TOLERANCE, FOURIER_TOLERANCE = 1e-2, 2e-2
#: The two sides take turns. A case that looks slow gets more, since other work shares the caches.
TURN_SECONDS = 0.01
FEWEST_TURNS, MOST_TURNS = 2, 12
SUSPECT_RATIO = 1.7
TICK_SECONDS = 1e-6
PATIENCE_SECONDS = 60
DRAWS = re.compile("Bernoulli|Multinomial|Random")


@dataclass
class Timing:
    compile_seconds: float
    seconds: float
    #: None if ONNX Runtime does not have the op.
    peer_seconds: float | None
    agrees: bool

    def without(self, call: "Timing") -> "Timing":
        peer_seconds = self.peer_seconds and max(self.peer_seconds - (call.peer_seconds or 0), TICK_SECONDS)
        return replace(
            self, seconds=max(self.seconds - call.seconds, TICK_SECONDS), peer_seconds=peer_seconds
        )

    @property
    def ratio(self) -> float | None:
        return self.seconds / self.peer_seconds if self.peer_seconds else None

    @property
    def is_slow(self) -> bool:
        return self.seconds > SHORTEST_SECONDS and (self.ratio or 0) > SLOWEST_RATIO


def least_seconds(run: Callable[[], object]) -> float:
    """Processor time, so that other work on the machine counts for less."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < TURN_SECONDS:
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def agree(got: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if got.shape != expected.shape:
        return False
    # A quantized code may round the other way.
    slack = 1 if got.dtype in (np.uint8, np.int8) else 0
    if got.dtype.kind == "f":
        slack = tolerance * np.abs(expected).max(initial=0)
    return np.allclose(got.astype(np.float64), expected.astype(np.float64), rtol=0, atol=slack)


def peer(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options)
    except Exception:
        return None


def measure(name: str, graph: Graph, symbolic: bool) -> Timing:
    model, inputs = graph.model(symbolic), graph.inputs()
    start = time.process_time()
    program = tensmith.compile(model, threads=1)
    results = program.run(inputs)
    first_seconds = time.process_time() - start
    seconds = least_seconds(lambda: program.run(inputs))
    timing = Timing(first_seconds - seconds, seconds, None, True)
    if session := peer(model):
        expected = session.run(graph.outputs, inputs)
        tolerance = FOURIER_TOLERANCE if name.startswith("DFT") else TOLERANCE
        pairs = zip(graph.outputs, expected, strict=True)
        timing.agrees = bool(DRAWS.match(name)) or all(agree(results[y], its, tolerance) for y, its in pairs)
        timing.peer_seconds = math.inf
        for turn in range(1, MOST_TURNS + 1):
            timing.peer_seconds = min(timing.peer_seconds, least_seconds(lambda: session.run(None, inputs)))
            timing.seconds = min(timing.seconds, least_seconds(lambda: program.run(inputs)))
            if turn >= FEWEST_TURNS and timing.seconds < SUSPECT_RATIO * timing.peer_seconds:
                break
    return timing


def report(name: str, symbolic: bool, parent: Connection) -> None:
    try:
        for scale in (1, GROWTH):
            parent.send(measure(name, CASES[name](scale), symbolic))
    except Exception as failure:
        parent.send(str(failure).splitlines()[0])


def in_child(name: str, symbolic: bool) -> tuple[list[Timing], list[str]]:
    """The timings and the faults of a case. It has its own process, since it may never end."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=report, args=(name, symbolic, theirs))
    child.start()
    theirs.close()
    timings: list[Timing] = []
    faults: list[str] = []
    while len(timings) < 2 and not faults:
        try:
            answer = ours.recv() if ours.poll(PATIENCE_SECONDS) else "timed out"
        except EOFError:
            answer = "its process died"
        if isinstance(answer, str):
            faults.append(answer)
        else:
            timings.append(answer)
    child.kill()
    child.join()
    return timings, faults


def faults_of(usual: Timing, large: Timing) -> list[str]:
    tests = {
        "differs": not (usual.agrees and large.agrees),
        "slow": usual.is_slow or large.is_slow,
        "its run grows": large.seconds > MOST_GROWTH * max(usual.seconds, SHORTEST_SECONDS),
        "its compilation grows": large.compile_seconds > MOST_COMPILE_GROWTH * usual.compile_seconds,
    }
    return [fault for fault, is_found in tests.items() if is_found]


def ops_without_a_case() -> list[str]:
    manual = (Path(__file__).parent.parent / "docs/onnx.md").read_text()
    supported = set()
    for domain, names in re.findall(r"^\| `(ai\.onnx\S*|com\.microsoft)` \| (.*) \|$", manual, re.MULTILINE):
        prefix = "" if domain == "ai.onnx" else f"{domain}."
        supported |= {prefix + name.split()[0] for name in names.split(", ")}
    covered = {name.split()[0] for name in CASES} | set(WITHOUT_WORK.split())
    # The two cases with sequences have all of their ops.
    return sorted(name for name in supported - covered if "Sequence" not in name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only the cases with this regular expression")
    parser.add_argument("--symbolic", action="store_true", help="only images, with open heights and widths")
    parser.add_argument("--net", action="store_true", help="leave out each side's time for an empty call")
    args = parser.parse_args()
    names = [name for name in CASES if re.search(args.match, name)]
    if args.symbolic:
        names = [name for name in names if CASES[name](1).open_axes]
    # This also parses the rules, which only the first compilation of a process does.
    call = measure("Relu", op("Relu", normal(1)), symbolic=False)

    print(f"{'':44}" + f"{'ms':>9}{'ratio':>7}{'compile':>9}" * 2)
    ratios, failed = [], 0
    for name in names:
        timings, faults = in_child(name, args.symbolic)
        if args.net:
            timings = [timing.without(call) for timing in timings]
        faults = faults or faults_of(*timings)
        cells = (f"{t.seconds * 1e3:9.3f}{t.ratio or np.nan:7.2f}{t.compile_seconds:8.2f}s" for t in timings)
        print(f"{name[:44]:44}{''.join(cells)}  {', '.join(faults)}".rstrip(), flush=True)
        ratios += [t.ratio for t in timings if t.ratio and t.seconds > SHORTEST_SECONDS]
        failed += bool(faults)
    mean = statistics.geometric_mean(ratios or [1])
    print(
        f"{mean:.2f} times ONNX Runtime's time (geometric mean); {failed} of {len(names)} cases have a fault"
    )
    if missing := ops_without_a_case():
        print("No case:", ", ".join(missing))
    sys.exit(bool(failed or missing))


if __name__ == "__main__":
    main()
