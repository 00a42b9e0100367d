"""Slices of a scan: the reference in green, the prediction in red, their overlap in yellow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from autoseg.datasets.cases import Case
from autoseg.datasets.labels import Labels, Structure
from autoseg.evaluation.masks import select
from autoseg.evaluation.pictures import font, side_by_side
from autoseg.volumes.boxes import Box, crop_box
from autoseg.volumes.io import read_label_maps, read_volume
from autoseg.volumes.orientation import Orientation

# By reference + 2 * prediction: neither, reference only, prediction only, both.
COLOURS = np.array([(0, 0, 0), (30, 220, 70), (255, 50, 50), (255, 225, 30)], np.uint8)
OPACITY = 0.38
# The sides of the patient at the top and on the left of an axial, coronal and sagittal slice.
SIDES = (("A", "R"), ("S", "R"), ("S", "A"))
MARGIN = 1.5  # a zoomed view's width over the structure's
MIN_VOXELS = 40  # across a zoomed view, so that a tiny structure keeps its surroundings


@dataclass(frozen=True, eq=False)
class Scene:
    """One structure of one case. Axes run to inferior, posterior and left, as they are read."""

    image: np.ndarray | None  # (Z, Y, X), the first channel
    reference: np.ndarray  # boolean
    predictions: list[np.ndarray]
    spacing_mm: np.ndarray

    @property
    def axes(self) -> list[int]:
        """The axes that can be sliced, the best resolved view first. A 2D picture has one."""
        shape = self.reference.shape
        axes = [shape.index(1)] if 1 in shape else [0, 1, 2]
        return sorted(axes, key=lambda axis: -round(self.spacing_mm[axis], 1))

    @cached_property
    def consensus(self) -> np.ndarray:
        """What most predictions mark. Views follow it, so one wild method does not set them."""
        return np.stack(self.predictions).sum(0, np.uint8) > len(self.predictions) // 2

    @cached_property
    def box(self) -> Box:
        """Round the reference and the consensus; the whole scan if both are empty."""
        return crop_box(self.reference | self.consensus)

    @cached_property
    def window(self) -> tuple[float, float] | None:
        """Round the bulk of the intensities in `box`, so that air and bone do not set it."""
        assert self.image is not None
        near = self.image[self.box]
        sample = near[(slice(None, None, 1 + max(near.shape) // 64),) * 3].astype(np.float32)
        least, low, high, most = np.quantile(sample, (0, 0.15, 0.85, 1)).tolist()
        spread = high - low
        window = (
            max(least - spread / 2, low - 2 * spread),
            min(most + spread / 2, high + 2 * spread),
        )
        return window if spread else None


@dataclass(frozen=True)
class View:
    axis: int
    index: int
    box: tuple[int, int, int, int]  # left, top, right, bottom in voxels
    pixels: tuple[int, int]  # width, height, in the ratio of the box in mm


def load_scene(
    case: Case, predictions: Sequence[Path], structure: Structure, labels: Labels
) -> Scene:
    assert case.label is not None
    scan = read_volume(case.images[0]) if case.images else None
    reference, *predicted = read_label_maps([case.label, *predictions], scan, case.segments)
    orientation = Orientation.of(reference.affine)

    def as_shown(data: np.ndarray) -> np.ndarray:
        return np.flip(orientation.apply(data[0]))

    def mask(label_map: np.ndarray) -> np.ndarray:
        chosen = select(labels.as_declared(label_map), structure.values)
        if labels.ignore is not None:
            chosen &= reference.data != labels.ignore
        return as_shown(chosen)

    return Scene(
        as_shown(scan.data) if scan else None,
        mask(reference.data),
        [mask(prediction.data) for prediction in predicted],
        np.array(orientation.permute(reference.spacing_mm)),
    )


def choose_view(scene: Scene, axis: int, pixels: int, *, zoom: bool = True) -> View:
    """The slice with the most wrong voxels, preferring one that shows the reference too."""
    others = tuple(other for other in range(3) if other != axis)
    reference, prediction = scene.reference[scene.box], scene.consensus[scene.box]
    wrong, true = (reference ^ prediction).sum(others), reference.sum(others)
    worth = np.where(true, 2, 1) * wrong + true
    index = scene.box[axis].start + int(worth.argmax())
    marked = _slice(scene.reference, axis, index) | _slice(scene.consensus, axis, index)
    shape, spacing = np.array(marked.shape), scene.spacing_mm[list(others)]
    size, start = shape, np.zeros(2, int)
    if zoom and marked.any():
        low, high = np.array([(s.start, s.stop) for s in crop_box(marked[None])[1:]]).T
        side_mm = max(MARGIN * ((high - low) * spacing).max(), MIN_VOXELS * spacing.min())
        size = np.minimum(np.ceil(side_mm / spacing).astype(int), shape)
        start = np.clip((low + high - size) // 2, 0, shape - size)
    (top, left), (bottom, right) = start.tolist(), (start + size).tolist()
    return View(axis, index, (left, top, right, bottom), fit_pixels(size * spacing, pixels))


def fit_pixels(extent_mm: np.ndarray, longest: int) -> tuple[int, int]:
    """The width and height of a picture of (rows, columns) that is to scale."""
    height, width = np.ceil(longest * (extent_mm / extent_mm.max())).astype(int).tolist()
    return width, height


def draw_view(
    scene: Scene, view: View, reference: np.ndarray | None, prediction: np.ndarray | None
) -> Image.Image:
    """The scan under those of the scene's masks that are given."""
    left, top, right, bottom = view.box

    def cut(volume: np.ndarray) -> np.ndarray:
        return _slice(volume, view.axis, view.index)[top:bottom, left:right]

    kinds = np.zeros((bottom - top, right - left), np.uint8)
    for weight, mask in ((1, reference), (2, prediction)):
        if mask is not None:
            kinds[cut(mask)] += weight
    plain = np.full_like(kinds, 30)
    grey = plain if scene.image is None else to_grey(cut(scene.image), scene.window)
    picture = Image.fromarray(grey).resize(view.pixels, Image.Resampling.BICUBIC).convert("RGB")
    _paint(
        picture, np.asarray(Image.fromarray(kinds).resize(view.pixels, Image.Resampling.NEAREST))
    )
    if len(scene.axes) == 3:
        pen, places = ImageDraw.Draw(picture), ((picture.width / 2, 11), (10, picture.height / 2))
        for place, side in zip(places, SIDES[view.axis], strict=True):
            pen.text(place, side, "white", font(15), "mm", stroke_width=1, stroke_fill="black")
    return picture


def draw_overlay(scene: Scene, pixels: int = 240) -> Image.Image:
    """Zoomed axial, coronal and sagittal slices of the first prediction."""
    views = [choose_view(scene, axis, pixels) for axis in sorted(scene.axes)]
    pictures = [draw_view(scene, view, scene.reference, scene.predictions[0]) for view in views]
    return side_by_side(pictures, 4, "black")


def to_grey(intensities: np.ndarray, window: tuple[float, float] | None = None) -> np.ndarray:
    """By default, windowed to the range in view."""
    values = intensities.astype(np.float32)
    low, high = window or (values.min(), values.max())
    return (255 * np.clip((values - low) / ((high - low) or 1), 0, 1)).astype(np.uint8)


def _slice(volume: np.ndarray, axis: int, index: int) -> np.ndarray:
    return np.moveaxis(volume, axis, 0)[index]


def _paint(picture: Image.Image, kinds: np.ndarray) -> None:
    """Tint each area, and draw its outline solid."""
    padded = np.pad(kinds, 1, "edge")
    around = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    outline = np.any([kinds != neighbour for neighbour in around], axis=0)
    alpha = np.where(outline, np.uint8(255), np.uint8(255 * OPACITY)) * (kinds > 0)
    colours = Image.fromarray(kinds)
    colours.putpalette(COLOURS.tobytes())
    picture.paste(colours.convert("RGB"), mask=Image.fromarray(alpha))
