"""Distances between two masks, in mm, under the grid's true affine."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import edt
import numpy as np
from scipy.spatial import KDTree

from autoseg.evaluation.masks import Cut, Planes
from autoseg.volumes.boxes import slabs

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
    """The geometry of a whole image. Masks may be cut from it."""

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


def distances(cut: Cut, grid: Grid, tolerance_mm: float) -> Distances:
    """From a reference and a prediction. All NaN if both are empty, or if the annotated voxels
    show no border of the reference. Otherwise, an empty surface gives each its worst value.
    """
    shapes = [(mask, off_surface(mask, cut.ignored, grid)) for mask in cut.masks]
    lacking = [off.all() for _, off in shapes]
    if lacking[0] and (cut.masks[0].any() or not cut.masks[1].any()):
        return Distances(*[math.nan] * 6)
    if any(lacking):
        return Distances(0.0, *[grid.diagonal_mm] * 5)
    # Below 30 degrees of shear, an outside voxel is always nearest to one on a closed surface.
    by_surface = grid.skew < 0.5 and (cut.ignored is None or not cut.ignored.any())
    forth, forth_avd = _directed(*shapes[0], *shapes[1], cut.planes, grid, by_surface)
    back, back_avd = _directed(*shapes[1], *shapes[0], cut.planes, grid, by_surface)
    pooled = np.concatenate([forth, back])
    return Distances(
        nsd=float(np.mean(pooled <= tolerance_mm * (1 + HEADER_ROUNDING))),
        adb=float(forth.mean() + back.mean()) / 2,
        asd=float(pooled.mean()),
        hd=float(pooled.max()),
        hd95=float(max(np.quantile(forth, 0.95), np.quantile(back, 0.95))),
        avd=(forth_avd + back_avd) / 2,
    )


def off_surface(mask: np.ndarray, ignored: np.ndarray | None, grid: Grid) -> np.ndarray:
    """False for the voxels of `mask` with background, or the array's edge, across a face."""
    inner, not_background = mask.copy(), mask if ignored is None else mask | ignored
    for axis in grid.axes:
        kept, around = inner.swapaxes(0, axis), not_background.swapaxes(0, axis)
        kept[1:] &= around[:-1]
        kept[:-1] &= around[1:]
        kept[:1] = kept[-1:] = False
    return np.equal(mask, inner, out=inner)


def _directed(
    source: np.ndarray,
    off_source: np.ndarray,
    target: np.ndarray,
    off_target: np.ndarray,
    planes: Planes,
    grid: Grid,
    by_surface: bool,
) -> tuple[np.ndarray, float]:
    """The distances from surface to surface, and the mean one from all voxels to the target."""
    parts = slabs(source.shape)
    queries = sum(int(np.count_nonzero(source[rows] > target[rows])) for rows in parts)
    to_surface = _search(off_target, planes, grid, queries)
    to_target = None if by_surface else _search(~target, planes, grid, queries)
    on_surface, total = [], 0.0
    for rows in parts:  # or the positions of a large structure's voxels would fill the memory
        surface, outside = ~off_source[rows], source[rows] > target[rows]
        # One search serves both. Voxels on the target's surface are at 0 and need none.
        asked = np.flatnonzero((surface & off_target[rows]) | outside)
        flat = asked + rows.start * source[0].size
        found, is_outside = to_surface(flat), outside.ravel()[asked]
        apart = found[surface.ravel()[asked]]
        on_surface += [apart, np.zeros(np.count_nonzero(surface) - len(apart))]
        total += (to_target(flat[is_outside]) if to_target else found[is_outside]).sum()
    return np.concatenate(on_surface), float(total / np.count_nonzero(source))


def _search(
    others: np.ndarray, planes: Planes, grid: Grid, queries: int
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from flat indices to their distances from the nearest voxel not in `others`."""
    offsets = [kept - kept[0] for kept in planes]
    box = tuple(int(kept[-1]) + 1 for kept in offsets)

    def voxels(flat: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(np.take, offsets, np.unravel_index(flat, others.shape)))

    def positions(flat: np.ndarray) -> np.ndarray:
        return np.stack(voxels(flat), axis=1) @ grid.steps.T

    if grid.skew < HEADER_ROUNDING and queries > max(DENSE_QUERIES, DENSE_SHARE * math.prod(box)):
        whole = others
        if box != others.shape:
            whole = np.ones(box, bool)
            whole[voxels(np.flatnonzero(~others))] = False
        field = edt.edt(np.ascontiguousarray(whole), anisotropy=grid.spacing_mm)
        return lambda flat: field[voxels(flat)].astype(float)
    tree = KDTree(positions(np.flatnonzero(~others)), 32, compact_nodes=False, balanced_tree=False)
    return lambda flat: tree.query(positions(flat))[0]
