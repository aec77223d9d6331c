"""Draws the README's chart from the figures of `compare.py --json`.

Usage: chart.py FIGURES.json CHART.svg
"""

import html
import json
import sys
from pathlib import Path

ENGINES = {
    "tensmith": ("tensmith", "#d9480f"),
    "onnxruntime": ("ONNX Runtime", "#364fc7"),
    "openvino": ("OpenVINO", "#74a3e8"),
    "inductor": ("torch.compile", "#adb5bd"),
}
WIDTH, LEFT, TOP, BAR, GAP = 720, 130, 62, 9, 12


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{html.escape(words)}</text>'
    )


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def draw(models: dict[str, dict[str, dict[str, float]]]) -> str:
    engines = [engine for engine in ENGINES if all(engine in row for row in models.values())]
    pitch = len(engines) * BAR + GAP
    height = TOP + pitch * len(models)
    parts = [box(0, 0, WIDTH, height, "white"), text(LEFT, 20, "Time for one run, in ms. Shorter is faster.")]
    for place, engine in enumerate(engines):
        label, colour = ENGINES[engine]
        parts += [box(LEFT + 130 * place, 34, 10, 10, colour), text(LEFT + 130 * place + 15, 44, label)]
    for line, (name, row) in enumerate(models.items()):
        top, slowest = TOP + pitch * line, max(row[engine]["median_ms"] for engine in engines)
        parts.append(text(LEFT - 10, top + (pitch - GAP) / 2 + 4, name, "end"))
        for place, engine in enumerate(engines):
            time_ms, y = row[engine]["median_ms"], top + BAR * place
            length = (WIDTH - LEFT - 50) * time_ms / slowest
            parts.append(box(LEFT, y, length, BAR - 1, ENGINES[engine][1]))
            parts.append(text(LEFT + length + 4, y + BAR - 1, f"{time_ms:.3g}", size=9))
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif"'
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


if __name__ == "__main__":
    figures, chart = map(Path, sys.argv[1:])
    chart.write_text(draw(json.loads(figures.read_text())["models"]))
