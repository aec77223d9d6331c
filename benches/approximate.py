"""What `--numerics approximate` gains on each model, and what it costs in accuracy.

Usage: approximate.py TENSMITH FOLDER...
"""

import argparse
import sys
from pathlib import Path

from compare import compare, table


def main(tensmith: str, *folders: str) -> None:
    options = argparse.Namespace(tensmith=tensmith, threads=2, runs=15, rounds=2)
    lines = []
    for folder in map(Path, folders):
        default, approximate = compare(folder, ["tensmith", "approximate"], options).values()
        gain = default["median_ms"] / approximate["median_ms"]
        times = [f"{figures['median_ms']:.3g}" for figures in (default, approximate)]
        lines.append([folder.name, *times, f"{gain:.2f}×", f"{approximate['error']:.1e}"])
    print(table(["", "default, ms", "approximate", "gain", "relative error"], lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
