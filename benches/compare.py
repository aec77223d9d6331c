"""Times tensmith beside other engines, and prints the tables of docs/performance.md.

Every measurement has a process to itself, since an idle engine's threads go on spinning. The engines
take turns, round after round, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, relative_error

Figures = dict[str, float]
Row = dict[str, Figures]

ERROR_LIMIT = 1e-4
# A quantized model is held to the result of the model that it was made from.
QUANTIZED_ERROR_LIMIT = 0.3
# The engines that are tensmith, with their flags.
OWN_FLAGS = {"tensmith": [], "approximate": ["--numerics", "approximate"]}


def output_of(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"`{' '.join(map(str, command))}` failed:\n{done.stderr}")
    return done.stdout


def last_json(*command: object) -> Any:
    return json.loads(output_of(*command).splitlines()[-1])


def measure(engine: str, folder: Path, options: argparse.Namespace) -> Figures:
    if engine not in OWN_FLAGS:
        script = Path(__file__).with_name("engines.py")
        return dict(last_json(sys.executable, script, engine, folder, options.threads, options.runs))
    model = [folder / "model.onnx", "--inputs", folder / "inputs.npz", "--threads", options.threads]
    model += OWN_FLAGS[engine]
    figures = last_json(options.tensmith, "bench", *model, "--runs", options.runs, "--json")
    with tempfile.NamedTemporaryFile(suffix=".npz") as outputs:
        output_of(options.tensmith, "run", *model, "--outputs", outputs.name)
        error = relative_error(next(iter(np.load(outputs.name).values())), folder)
    return {key: figures[key] for key in ["first_result_ms", "median_ms", "peak_rss_bytes"]} | {
        "error": error
    }


def compare(folder: Path, engines: list[str], options: argparse.Namespace) -> Row:
    """For each engine, the best of each figure over the rounds, and the worst error."""
    rounds = [{name: measure(name, folder, options) for name in engines} for _ in range(options.rounds)]
    return {
        name: {
            key: (max if key == "error" else min)(one[name][key] for one in rounds) for key in rounds[0][name]
        }
        for name in engines
    }


def speedup(row: Row) -> float:
    """How many times faster tensmith is than the fastest other engine."""
    return min(row[name]["median_ms"] for name in row if name != "tensmith") / row["tensmith"]["median_ms"]


def table(heading: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(heading) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, rule, *lines])


def report(group: str, rows: dict[str, Row]) -> None:
    engines = list(next(iter(rows.values())))
    lines = [
        [name, *(f"{row[engine]['median_ms']:.3g}" for engine in engines), f"{speedup(row):.2f}×"]
        for name, row in rows.items()
    ]
    mean = statistics.geometric_mean(map(speedup, rows.values()))
    lines.append(["geometric mean", *[""] * len(engines), f"**{mean:.2f}×**"])
    print(table([f"{group}, ms", *engines, "against the fastest"], lines), end="\n\n", flush=True)
    if group == "models" and "onnxruntime" in engines:
        columns = [("first_result_ms", 1), ("peak_rss_bytes", 2**20)]
        pair = ["tensmith", "onnxruntime"]
        lines = [
            [name, *(f"{row[engine][key] / unit:.0f}" for key, unit in columns for engine in pair)]
            for name, row in rows.items()
        ]
        heading = ["", "first result, ms", "onnxruntime", "peak memory, MiB", "onnxruntime"]
        print(table(heading, lines), end="\n\n", flush=True)


def main() -> None:
    import workloads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(workloads.GROUPS)}; all by default")
    parser.add_argument("--folder", type=Path, default=Path("target/benchmarks"), help="for the models")
    parser.add_argument("--tensmith", type=Path, default=Path("target/release/tensmith"))
    parser.add_argument("--peers", default=",".join(ENGINES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()

    results: dict[str, dict[str, Row]] = {}
    for group in options.groups or workloads.GROUPS:
        quantized = group == "int8"
        engines = ["tensmith", *(["onnxruntime"] if quantized else options.peers.split(","))]
        results[group] = {}
        for name in workloads.GROUPS[group]:
            if not (options.folder / name / "expected.npz").exists():
                workloads.save(name, options.folder / name)
            results[group][name] = row = compare(options.folder / name, engines, options)
            for engine, figures in row.items():
                if not figures["error"] < (QUANTIZED_ERROR_LIMIT if quantized else ERROR_LIMIT):
                    sys.exit(f"{engine} is wrong on {name}: its relative error is {figures['error']:.1e}")
        report(group, results[group])
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
