"""Where the patches of a batch lie in the scans. All are drawn at once, and no voxel is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from autoseg.trainers.augmentation import Augmentation, is_flat
from autoseg.trainers.data.store import Store

# Of each class in each case, this many voxels are kept to place patches on: fewer in a large set.
MOST_SPOTS, FEWEST_SPOTS, SPOTS_IN_ALL = 2048, 32, 2**20


class Places(NamedTuple):
    """Voxel `offset` from a patch's middle shows the scan at centre + matrix @ offset."""

    cases: np.ndarray  # (B,)
    centres: np.ndarray  # (B, 3)
    matrices: np.ndarray  # (B, 3, 3), with rotation, scaling and flips


class _Spots(NamedTuple):
    voxels: np.ndarray  # (rows, spots, 3), a row for each class of each case
    first: np.ndarray  # (cases,): the row of a case's first class
    classes: np.ndarray  # (cases,): how many it has
    annotated: np.ndarray  # (cases,): with an ignore label the row of what is drawn, else -1


@dataclass(frozen=True)
class Sampler:
    store: Store
    patch: tuple[int, ...]
    spacing_mm: tuple[float | None, ...]
    foreground: float = 0.0
    mirror_axes: tuple[int, ...] = ()
    augmentation: Augmentation = field(default_factory=Augmentation)
    position_axis: int | None = None

    def draw(self, rng: Generator, count: int, before: int) -> Places:
        """`before` counts the run's earlier patches, to spread the foreground ones evenly."""
        cases = rng.integers(len(self.store.cases), size=count)
        due = np.diff(np.floor(np.arange(before, before + count + 1) * self.foreground)) > 0
        centres = self._corners(rng, cases, due) + (np.array(self.patch) - 1) / 2
        matrices = draw_matrices(rng, count, self.augmentation, self.patch, self.spacing_mm)
        flipped = (rng.random((count, 3)) < 0.5) & [a in self.mirror_axes for a in range(3)]
        return Places(cases, centres, matrices * np.where(flipped, -1, 1)[:, None])

    def _corners(self, rng: Generator, cases: np.ndarray, on_foreground: np.ndarray) -> np.ndarray:
        patch, spots = np.array(self.patch), self._spots
        slack = self.store.shapes[cases] - patch  # negative where the scan is padded
        low, high = np.minimum(slack, 0), np.maximum(slack, 0)
        classes = spots.classes[cases]
        rows = np.where(
            on_foreground & (classes > 0),
            spots.first[cases] + rng.integers(np.maximum(classes, 1)),
            spots.annotated[cases],
        )
        voxels = spots.voxels[rows, rng.integers(spots.voxels.shape[1], size=len(cases))]
        corners = np.where(
            rows[:, None] >= 0,
            # Off-centre, or the network would learn that structures lie in the middle of a tile.
            voxels - rng.integers(patch // 4, patch - patch // 4, slack.shape),
            # Drawn past the edges and pushed back, or border voxels would hardly ever be seen.
            rng.integers(low - patch // 4, high + patch // 4 + 1),
        )
        # A patch that just fits would show a scan in the same place each time.
        past = np.maximum(self.augmentation.leeway * patch - np.abs(slack), 0).astype(int) // 2
        anywhere = rng.integers(low - past, high + past + 1)
        return np.where((slack > 0) & (past == 0), np.clip(corners, low, high), anywhere)

    @cached_property
    def _spots(self) -> _Spots:
        store, rng = self.store, np.random.default_rng(0)
        rows = sum(len(case.counts) for case in store.cases)
        kept = min(max(SPOTS_IN_ALL // (rows + 1), FEWEST_SPOTS), MOST_SPOTS)
        voxels = [np.zeros((kept, 3), np.int32)]  # so that there is a row even without labels
        first, classes, annotated = np.zeros((3, len(store.cases)), int)
        for number in range(len(store.cases)):
            found = store.locations(number)
            annotated[number] = len(voxels) if 0 in found else -1
            first[number], classes[number] = len(voxels) + (0 in found), len(found.keys() - {0})
            voxels += [rng.choice(found[index], kept) for index in sorted(found)]
        return _Spots(np.stack(voxels), first, classes, annotated)


def draw_matrices(
    rng: Generator,
    count: int,
    augmentation: Augmentation,
    patch: Sequence[int],
    spacing_mm: Sequence[float | None],
) -> np.ndarray:
    """(count, 3, 3) maps from offsets in a patch to offsets in its scan, in voxels."""
    rotated = rng.random((count, 1)) < augmentation.rotation_chance
    scaled = rng.random((count, 1)) < augmentation.scaling_chance
    angles = rng.uniform(-1, 1, (count, 3)) * augmentation.rotation_degrees * rotated
    zooms = np.where(scaled, rng.uniform(*augmentation.scaling, (count, 1)), np.ones(3))
    if is_flat(patch, spacing_mm):
        angles[:, 1:], zooms[:, 0] = 0, 1
    turns = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * zooms[:, None]
    mm = np.array([s or 1.0 for s in spacing_mm])  # the turn is rigid in mm, not in voxels
    return (turns * mm / mm[:, None]).round(12)  # an axis that does not turn stays exact
