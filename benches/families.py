"""Prints a Markdown table of the run time of models with and without each family of rules.

Each cell is `tensmith bench --ablate FAMILY`, in which the two programs take turns in one process. A
family whose absence leaves the schedule as it was is not timed.
"""

import argparse
import json
from pathlib import Path

from compare import output_of

LIBRARY = Path(__file__).resolve().parent.parent / "patterns" / "rules"
UNCHANGED = "–"


def column(folder: Path, families: list[str], options: argparse.Namespace) -> list[str]:
    """The time with every rule, and then for each family the time without it, as a ratio to that."""
    model = [folder / "model.onnx", "--inputs", folder / "inputs.npz"]
    threads = ["--threads", options.threads] if options.threads else []
    bench = [options.tensmith, "bench", *model, *threads, "--runs", options.runs, "--json"]
    explain = [options.tensmith, "explain", *model, "--emit", "schedule"]
    schedule = output_of(*explain)
    cells = [f"{json.loads(output_of(*bench))['median_ms']:.3g}"]
    for family in families:
        if output_of(*explain, "--disable", family) == schedule:
            cells.append(UNCHANGED)
            continue
        ablation = json.loads(output_of(*bench, "--ablate", family))["ablation"]
        low, high = ablation["gain_quartiles"]
        cells.append(f"{ablation['gain']:.2f}× ({low:.2f}–{high:.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tensmith", type=Path, help="the command, from a release build")
    parser.add_argument("models", type=Path, nargs="+", help="folders with model.onnx and inputs.npz")
    parser.add_argument("--runs", type=int, default=20, help="timed runs of each program")
    parser.add_argument("--threads", type=int, help="the default is one for each core")
    options = parser.parse_args()

    families = [*sorted(path.stem for path in LIBRARY.glob("*.rules")), "fold_constants"]
    labels = ["every rule, ms", *(f"without `{family}`" for family in families)]
    columns = [column(folder, families, options) for folder in options.models]
    heading = ["", *(folder.name for folder in options.models)]
    for cells in [heading, ["---"] + ["---:"] * len(columns), *zip(labels, *columns, strict=True)]:
        print(f"| {' | '.join(cells)} |")
    print(f"\nRatios are medians, with their quartiles. {UNCHANGED} means that the schedule is the same.")


if __name__ == "__main__":
    main()
