"""How one model scales with the number of threads, beside ONNX Runtime.

Usage: scaling.py FOLDER [TENSMITH]
"""

import argparse
import os
import sys
from pathlib import Path

from compare import compare, speedup, table

ENGINES = ["tensmith", "onnxruntime"]


def main(folder: str, tensmith: str = "target/release/tensmith") -> None:
    lines, threads = [], 1
    while threads <= len(os.sched_getaffinity(0)):
        options = argparse.Namespace(tensmith=tensmith, threads=threads, runs=15, rounds=2)
        row = compare(Path(folder), ENGINES, options)
        times = [f"{row[engine]['median_ms']:.3g}" for engine in ENGINES]
        lines.append([str(threads), *times, f"{speedup(row):.2f}×"])
        threads *= 2
    print(table(["threads", *(f"{engine}, ms" for engine in ENGINES), "ratio"], lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
