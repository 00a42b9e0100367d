"""Distances between two masks, in mm, under the grid's true affine."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

# Headers hold float32, so a step of 3 mm may read as 3.0000002. It is still within 3 mm.
HEADER_ROUNDING = 1e-5
# Past this many queries, and this share of the box, one distance transform beats the tree.
DENSE_QUERIES, DENSE_SHARE = 100_000, 0.05


class Distances(NamedTuple):
    nsd: float
    adb: float
    asd: float
    hd: float
    hd95: float
    avd: float


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of a whole image. Masks may be any box cut from it."""

    steps: np.ndarray  # (3, 3): column i is one voxel's step along array axis i, in mm
    shape: tuple[int, ...]

    @cached_property
    def axes(self) -> list[int]:
        """The axes along which voxels have neighbours: in a 2D picture, a surface is an outline."""
        return [axis for axis, size in enumerate(self.shape) if size > 1] or [0, 1, 2]

    @cached_property
    def diagonal_mm(self) -> float:
        """The longest diagonal; on a sheared grid they differ."""
        edges = (self.steps * self.shape)[:, self.axes]
        signs = np.array(list(itertools.product((1, -1), repeat=len(self.axes))))
        return float(np.linalg.norm(signs @ edges.T, axis=1).max())

    @cached_property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.steps, axis=0)

    @cached_property
    def skew(self) -> float:
        """0 for right angles; the sine of the tilt for a tilted gantry."""
        directions = self.steps / self.spacing_mm
        return 1 - float(np.linalg.eigvalsh(directions.T @ directions)[0])


def distances(
    reference: np.ndarray, prediction: np.ndarray, grid: Grid, tolerance_mm: float
) -> Distances:
    """All NaN if both boolean masks are empty. If only one is, each takes its worst value."""
    present = int(reference.any()) + int(prediction.any())
    if present < 2:
        return Distances(0.0, *[grid.diagonal_mm] * 5) if present else Distances(*[math.nan] * 6)
    shapes = [(mask, surface(mask, grid)) for mask in (reference, prediction)]
    forth, forth_avd = _directed(*shapes[0], *shapes[1], grid)
    back, back_avd = _directed(*shapes[1], *shapes[0], grid)
    pooled = np.concatenate([forth, back])
    return Distances(
        nsd=float(np.mean(pooled <= tolerance_mm * (1 + HEADER_ROUNDING))),
        adb=float(forth.mean() + back.mean()) / 2,
        asd=float(pooled.mean()),
        hd=float(pooled.max()),
        hd95=float(max(np.quantile(forth, 0.95), np.quantile(back, 0.95))),
        avd=(forth_avd + back_avd) / 2,
    )


def surface(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """The voxels of `mask` with background, or the array's edge, across one of their faces."""
    inner = mask.copy()
    for axis in grid.axes:
        kept, around = inner.swapaxes(0, axis), mask.swapaxes(0, axis)
        kept[1:] &= around[:-1]
        kept[:-1] &= around[1:]
        kept[0] = kept[-1] = False
    return mask ^ inner


def _directed(
    source: np.ndarray,
    source_surface: np.ndarray,
    target: np.ndarray,
    target_surface: np.ndarray,
    grid: Grid,
) -> tuple[np.ndarray, float]:
    """The distances from surface to surface, and the mean one from all voxels to the target."""
    # One search serves both. Voxels on the target's surface are at 0 and need none.
    asked = np.flatnonzero((source_surface & ~target_surface) | (source & ~target))
    found = _nearest(asked, target_surface, grid)
    on_surface = found[source_surface.ravel()[asked]]
    shared = np.zeros(np.count_nonzero(source_surface) - len(on_surface))
    outside = ~target.ravel()[asked]
    # Below 30 degrees of shear, an outside voxel is always nearest to one on the surface.
    to_target = found[outside] if grid.skew < 0.5 else _nearest(asked[outside], target, grid)
    return np.concatenate([on_surface, shared]), float(to_target.sum() / np.count_nonzero(source))


def _nearest(asked: np.ndarray, target: np.ndarray, grid: Grid) -> np.ndarray:
    """The distance from each flat index in `asked` to the nearest voxel of `target`."""

    def positions(flat: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(flat, target.shape), axis=1) @ grid.steps.T

    if grid.skew < HEADER_ROUNDING and len(asked) > max(DENSE_QUERIES, DENSE_SHARE * target.size):
        nearest = ndimage.distance_transform_edt(
            ~target, grid.spacing_mm, return_distances=False, return_indices=True
        )
        offsets = nearest.reshape(3, -1)[:, asked] - np.unravel_index(asked, target.shape)
        return np.linalg.norm(grid.steps @ offsets, axis=0)
    tree = KDTree(positions(np.flatnonzero(target)), 32, compact_nodes=False, balanced_tree=False)
    return tree.query(positions(asked))[0]
