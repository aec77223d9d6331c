"""Sums up the figures of `gpu_suite.py`, and draws them.

Usage: gpu_figures.py FIGURES.jsonl CHART.svg
"""

from __future__ import annotations

import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

from chart import ENGINES, box, text

Row = dict[str, Any]

PEERS = ("inductor", "autotune", "eager")
#: A result is right if its error is under this, or under `TIMES_EAGER` times that of eager PyTorch.
TOLERANCE = {"torch.float32": 1e-4, "torch.float16": 2e-2, "torch.bfloat16": 2e-2}
TIMES_EAGER = 3

WIDTH, LEFT, TOP, PANEL, GAP = 720, 46, 52, 210, 14
#: The gains that have a line. Those beyond the last are drawn on it.
LINES = [0.5, 1, 2, 4, 8]
FAINT, LOSS = "#dee2e6", ENGINES["onnxruntime"][1]


def read_rows(figures: Path) -> list[Row]:
    """The last row of each program."""
    rows = map(json.loads, figures.read_text().splitlines())
    return list({(row["group"], row["program"]): row for row in rows}.values())


def gain(row: Row) -> float | None:
    """The time of the faster peer over tensmith's, if tensmith's result is right."""
    times, errors = row.get("ms", {}), row.get("error", {})
    peers = [times[peer] for peer in PEERS if peer in times]
    allowed = max(TOLERANCE[row["dtype"]], TIMES_EAGER * errors.get("eager", 0))
    is_right = errors.get("tensmith", math.inf) <= allowed
    return min(peers) / times["tensmith"] if peers and is_right else None


def by_group(rows: list[Row]) -> dict[str, list[Row]]:
    """Without the programs that PyTorch itself cannot run in their dtype, or in the reference's."""
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["group"]):
        if not {"eager", "reference"} & set(row["failed"]):
            groups.setdefault(row["group"], []).append(row)
    return groups


def gains_of(rows: list[Row]) -> list[float]:
    return sorted(filter(None, map(gain, rows)))


def summary(rows: list[Row]) -> str:
    lines = []
    for name, members in by_group(rows).items():
        gains = gains_of(members)
        left = sum(bool(row.get("left_to_pytorch")) for row in members)
        line = f"{name}: {len(gains)} of {len(members)} right, {left} partly left to PyTorch"
        if gains:
            line += f"; geometric mean {statistics.geometric_mean(gains):.2f}×"
            line += f", median {statistics.median(gains):.2f}×"
            line += f", worst {gains[0]:.2f}×, {sum(each < 1 for each in gains)} under 1×"
        lines.append(line)
    return "\n".join(lines)


def draw(rows: list[Row]) -> str:
    """A panel for each group, with a bar for each program, from the worst to the best."""

    def height_of(gain: float) -> float:
        return TOP + PANEL * math.log(LINES[-1] / min(gain, LINES[-1])) / math.log(LINES[-1] / LINES[0])

    groups, height = by_group(rows), TOP + PANEL + 20
    parts = [box(0, 0, WIDTH, height, "white")]
    parts.append(text(LEFT, 18, "Each program's speed, against the faster of Inductor and eager PyTorch"))
    for line in LINES:
        parts += [box(LEFT, height_of(line), WIDTH - LEFT, 1, FAINT)]
        parts += [text(LEFT - 6, height_of(line) + 4, f"{line}×", "end", size=11)]
    pitch = (WIDTH - LEFT) / len(groups)
    for place, (name, members) in enumerate(groups.items()):
        gains, left = gains_of(members), LEFT + pitch * place
        parts.append(text(left, TOP - 10, f"{name}: {statistics.geometric_mean(gains):.2f}×"))
        edges = [round(left + (pitch - GAP) * at / len(gains)) for at in range(len(gains) + 1)]
        for start, end, each in zip(edges, edges[1:], gains, strict=False):
            top, bottom = sorted([round(height_of(each)), round(height_of(1))])
            parts.append(
                box(start, top, end - start, bottom - top, LOSS if each < 1 else ENGINES["tensmith"][1])
            )
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


if __name__ == "__main__":
    figures, chart = map(Path, sys.argv[1:])
    chart.write_text(draw(read_rows(figures)), encoding="utf-8")
