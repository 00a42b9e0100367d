"""Loss curves from log.jsonl.

They are drawn inside a run's time budget, which importing matplotlib would eat into.
"""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from autoseg.evaluation.pictures import encode, font, side_by_side
from autoseg.files import atomic

TITLES = {
    "supervised": "Supervised loss",
    "consistency": "Consistency loss",
    "validation": "Validation loss",
    "rate": "Learning rate",
}
MAX_POINTS = 200
ZOOM = 2  # drawn larger and then reduced, since Pillow does not smooth lines
SIZE = 480 * ZOOM, 300 * ZOOM
LEFT, TOP, RIGHT, BOTTOM = 62 * ZOOM, 34 * ZOOM, 462 * ZOOM, 258 * ZOOM


def read_curves(log_file: Path) -> dict[str, np.ndarray]:
    """(points, 2) of step and value for each key of TITLES in the log, averaged down if long."""
    lines = log_file.read_text(encoding="utf-8").split("\n")[:-1]  # a kill may tear the last
    rows = [json.loads(line) for line in lines]
    curves = {}
    for key in TITLES:
        points = np.array([(row["step"], row.get(key)) for row in rows], float).reshape(-1, 2)
        points = points[np.isfinite(points[:, 1])]
        if len(points):
            groups = np.array_split(points, min(len(points), MAX_POINTS))
            curves[key] = np.array([group.mean(axis=0) for group in groups])
    return curves


def draw_curves(log_file: Path) -> bytes:
    """A PNG with a panel for each curve."""
    panels = [_panel(TITLES[key], points) for key, points in read_curves(log_file).items()]
    return encode(side_by_side(panels or [Image.new("RGB", (1, 1), "white")], 0, "white"), "png")


def plot_curves(log_file: Path, png: Path) -> None:
    with atomic(png) as partial:
        partial.write_bytes(draw_curves(log_file))


def _panel(title: str, points: np.ndarray) -> Image.Image:
    picture = Image.new("RGB", SIZE, "white")
    pen, small, gap = ImageDraw.Draw(picture), font(13 * ZOOM), 6 * ZOOM
    steps, values = points.T
    x_range, y_ticks = (0, max(steps[-1], 4)), _ticks(values.min(), values.max())

    def place(step: float, value: float) -> tuple[float, float]:
        x = np.interp(step, x_range, (LEFT, RIGHT))
        return float(x), float(np.interp(value, y_ticks[[0, -1]], (BOTTOM, TOP)))

    for tick in y_ticks:
        y = place(0, tick)[1]
        pen.line([(LEFT, y), (RIGHT, y)], "#dfe3e9", ZOOM)
        pen.text((LEFT - gap, y), f"{tick:.5g}", "#5d6877", small, "rm")
    for tick in _ticks(*x_range):
        if tick <= x_range[1]:
            pen.text((place(tick, 0)[0], BOTTOM + gap), f"{tick:,.0f}", "#5d6877", small, "ma")
    pen.text(((LEFT + RIGHT) / 2, SIZE[1] - gap), "step", "#5d6877", small, "ms")
    pen.text((LEFT, gap), title, "#1c2430", font(16 * ZOOM))
    line = [place(*point) for point in points]
    pen.line(line, "#2563b0", 2 * ZOOM)
    pen.circle(line[-1], 3 * ZOOM, "#2563b0")
    return picture.reduce(ZOOM)


def _ticks(low: float, high: float) -> np.ndarray:
    """Two to seven round values that enclose the range."""
    span = max(high - low, 0.01 * abs(high)) or 1.0
    decade = 10.0 ** math.floor(math.log10(span / 5))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= span / 5 * 0.999)
    first = math.floor(low / step)
    return step * np.arange(first, max(math.ceil(high / step), first + 1) + 1)
