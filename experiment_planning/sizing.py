"""nnU-Net's rules for spacing, patch and batch. They count feature voxels and measure nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.fingerprint import Fingerprint
from autoseg.experiment_planning.plan import Configuration, Shape, Spacing
from autoseg.experiment_planning.preprocess import tidy_mm
from autoseg.experiment_planning.topology import divisors, fit_topology
from autoseg.volumes.resample import ANISOTROPY

RESIDUAL_BLOCKS = (1, 3, 4, 6)  # a level; the last repeats
LOWRES_BELOW = 0.25  # of the median scan in one patch
LARGEST_BATCH = 4096


@dataclass(frozen=True)
class _Rule:
    side: int  # of the first patch that is tried
    widest: int
    batch: int  # that `budget` is meant for
    budget: float  # feature voxels of one sample on a card of 8 GB
    residual_budget: float


RULE_3D = _Rule(256, 320, 2, 560e6, 680e6)
RULE_2D = _Rule(2048, 512, 12, 85e6, 135e6)


def target_spacing(fingerprint: Fingerprint) -> tuple[tuple[float, ...], str]:
    """Along the canonical axes, with the reason."""
    spacings = np.array([facts.spacing_mm for facts in fingerprint.cases.values()])
    shape = np.median([facts.shape for facts in fingerprint.cases.values()], axis=0)
    target, reason = np.median(spacings, axis=0), "the median spacing of the labelled scans"
    coarsest = target.argmax()
    next_coarsest, others = np.delete(target, coarsest).max(), np.delete(shape, coarsest)
    if (
        target[coarsest] > ANISOTROPY * next_coarsest
        and ANISOTROPY * shape[coarsest] < others.min()
    ):
        thin = np.percentile(spacings[:, coarsest], 10)
        target[coarsest] = thin if thin >= next_coarsest else next_coarsest + 1e-5
        reason += ", but the 10th percentile across the slices, which are few and thick"
    return tuple(map(tidy_mm, target)), reason


@dataclass(frozen=True)
class Sizer:
    """Sizes configurations for one data set and card. Axes are the transposed ones."""

    spacing_mm: tuple[float, ...]  # at full resolution
    shape: tuple[float, ...]  # the median there
    cases: int
    classes: int
    memory_gb: float

    @classmethod
    def of(
        cls, fingerprint: Fingerprint, transpose: Sequence[int], labels: Labels, memory_gb: float
    ) -> "Sizer":
        target, _ = target_spacing(fingerprint)
        spacing = tuple(target[axis] for axis in transpose)
        classes = 1 + len(labels.structures) + (labels.ignore is not None)
        shape = fingerprint.median_shape(transpose, spacing)
        return cls(spacing, shape, len(fingerprint.cases), classes, memory_gb)

    def shape_at(self, spacing: Sequence[float | None]) -> np.ndarray:
        sizes = zip(self.shape, self.spacing_mm, spacing, strict=True)
        return np.array([old / (new or old) * size for size, old, new in sizes])

    def size(self, spacing: Spacing, *, residual: bool = False) -> Configuration:
        """The largest patch that fits the card, and the batch that fills it.

        No spacing along the first axis means 2D. `residual` is for the residual encoder.
        """
        flat = spacing[0] is None
        rule, axes = (RULE_2D, [1, 2]) if flat else (RULE_3D, [0, 1, 2])
        budget = (rule.residual_budget if residual else rule.budget) * self.memory_gb / 8
        exact = self.shape_at(spacing)
        shape = exact if tuple(exact) == self.shape else exact.round().clip(1)

        fineness = 1 / np.array([spacing[axis] for axis in axes])
        cube = fineness * (rule.side ** len(axes) / fineness.prod()) ** (1 / len(axes))
        wish = np.ones(3, int)
        wish[axes] = np.ceil(np.minimum(cube.round().clip(1), shape[axes]))
        while True:
            patch, kernels, strides = fit_topology(spacing, wish.tolist())
            cost = _cost(patch, strides, rule.widest, self.classes, residual)
            if cost * 2 / rule.batch <= budget:
                break
            # Shrink the axis that covers most of a scan; the last of several that tie.
            axis = max(axes, key=lambda axis: (patch[axis] > 1, patch[axis] / shape[axis], axis))
            wish = np.array(patch)
            wish[axis] -= divisors(strides)[axis]
            step = divisors(fit_topology(spacing, wish.tolist())[2])[axis]
            wish[axis] = patch[axis] - step

        covered = 1.0 if residual else 0.05  # of the data set in one batch, at most
        most = round(exact.prod() * self.cases * covered / math.prod(patch))
        batch = max(2, min(round(budget / cost * rule.batch), most, LARGEST_BATCH))
        return Configuration(spacing, patch, batch, kernels, strides)

    def share_seen(self, configuration: Configuration) -> float:
        """How much of the median scan one patch holds."""
        return math.prod(configuration.patch) / self.shape_at(configuration.spacing_mm).prod()

    def low_resolution(self, full: Configuration) -> Configuration | None:
        """A spacing at which a patch sees a quarter of a scan, if that halves the scan."""
        coarse, spacing = full, np.array(self.spacing_mm)
        while self.share_seen(coarse) < LOWRES_BELOW:
            fine = spacing.max() / spacing > 2
            spacing[fine if fine.any() else ...] *= 1.03
            depth, height, width = map(tidy_mm, spacing)
            coarse = self.size((depth, height, width))
        return coarse if spacing.prod() >= 2 * math.prod(self.spacing_mm) else None


def _cost(patch: Shape, strides: Sequence[Shape], widest: int, classes: int, residual: bool) -> int:
    """The output voxels of all the convolutions for one sample."""
    voxels = math.prod(patch)
    cost = classes * voxels
    for level, stride in enumerate(strides):
        voxels //= math.prod(stride)
        if residual:  # two convolutions a block, and the stem or a shortcut
            down, up = 2 * RESIDUAL_BLOCKS[min(level, len(RESIDUAL_BLOCKS) - 1)] + 1, 2
        else:
            down, up = 2, 3
        cost += min(32 * 2**level, widest) * voxels * (down + up * (level < len(strides) - 1))
    return cost
