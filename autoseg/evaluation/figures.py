"""The figures that set several methods beside each other."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

from autoseg.evaluation.curves import TITLES, read_curves
from autoseg.evaluation.overlays import Scene, choose_view, draw_view

PIXELS = 256  # of a panel's longer side
PANEL_INCHES = 1.7


@dataclass(frozen=True)
class Picture:
    name: str  # part of a file name
    title: str
    caption: str
    png: bytes
    is_overlay: bool = False


def slice_row(scene: Scene, *, zoom: bool) -> list[Image.Image]:
    """The scan, the reference and each prediction over the reference, all on one slice."""
    view = choose_view(scene, scene.axes[0], PIXELS, zoom=zoom)
    masks = [
        (None, None),
        (scene.reference, None),
        *((scene.reference, p) for p in scene.predictions),
    ]
    return [draw_view(scene, view, *pair) for pair in masks]


def panel_grid(columns: Sequence[str], rows: Mapping[str, Sequence[Image.Image]]) -> bytes:
    size = PANEL_INCHES * len(columns) + 0.5, PANEL_INCHES * len(rows) + 0.5
    figure = Figure(size, layout="compressed")
    grid = figure.subplots(len(rows), len(columns), squeeze=False)
    for axes_row, (name, pictures) in zip(grid, rows.items(), strict=True):
        axes_row[0].set_ylabel(_wrapped(name), fontsize=9, parse_math=False)
        for axes, picture in zip(axes_row, pictures, strict=True):
            axes.imshow(picture.convert("RGB"))
            axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, name in zip(grid[0], columns, strict=True):
        axes.set_title(_wrapped(name), fontsize=9, parse_math=False)
    return _png(figure)


def loss_curves(log_files: Mapping[str, Path]) -> bytes:
    """The supervised, consistency and validation loss of each method that logged them."""
    curves = {method: read_curves(path) for method, path in log_files.items()}
    figure = Figure((12, 4), layout="constrained")
    styles = cycler(linestyle=["-", "--", ":"]) * cycler(color=colormaps["tab10"](range(10)))
    keys = "supervised", "consistency", "validation"
    for axes, key in zip(figure.subplots(1, 3), keys, strict=True):
        axes.set(title=TITLES[key], xlabel="step", prop_cycle=styles)
        axes.grid(alpha=0.3)
        # An empty line still takes its turn, so a method has one colour in all panels.
        lines = [
            axes.plot(*own.get(key, np.empty((0, 2))).T, marker=".", markevery=-1)[0]
            for own in curves.values()
        ]
    legend = figure.legend(lines, list(curves), loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return _png(figure)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 22)


def _png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=130)
    return stream.getvalue()
