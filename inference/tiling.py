"""Where the tiles of a sliding window lie, and how much each voxel of a tile counts."""

import math
from dataclasses import dataclass

import numpy as np

from autoseg.inference.card import ModelCard

SIGMAS_A_TILE = 8


@dataclass(frozen=True)
class AxisTiling:
    """The tiles along one axis. An axis shorter than its one tile is centred in it."""

    size: int
    tile: int
    starts: tuple[int, ...]

    @property
    def padding(self) -> tuple[int, int]:
        missing = max(0, self.tile - self.size)
        return missing // 2, missing - missing // 2

    def weights(self) -> dict[int, np.ndarray]:
        """Each tile's Gaussian weights by its start, scaled to sum to one at every position.

        The Gaussian and the grid of tiles are both products over the axes, so the products of
        these also sum to one, and blending needs neither a volume of weights nor a division.
        """
        length = min(self.tile, self.size)
        bell = np.exp(-0.5 * ((np.arange(length) - length // 2) * SIGMAS_A_TILE / length) ** 2)
        total = np.zeros(self.size)
        for start in self.starts:
            total[start : start + length] += bell
        return {start: bell / total[start : start + length] for start in self.starts}


def plan_tiles(card: ModelCard, shape: tuple[int, ...]) -> tuple[AxisTiling, ...]:
    largest = card.tile or card.patch
    return tuple(
        _plan_axis(*sizes, card.overlap)
        for sizes in zip(shape, card.patch, largest, _size_steps(card), strict=True)
    )


def _size_steps(card: ModelCard) -> list[int]:
    """By how much a tile may grow beyond the patch, and still pass the network's poolings."""
    strides = card.network.arguments.get("strides")
    if card.tile is None or strides is None:
        return list(card.patch)
    return [math.prod(along_axis) for along_axis in zip(*strides, strict=True)]


def _plan_axis(size: int, patch: int, largest: int, step: int, overlap: float) -> AxisTiling:
    """The fewest tiles, each as small as covers the axis, spread evenly from edge to edge."""
    largest -= (largest - patch) % step
    shared = min(overlap * patch, patch - 1)
    count = 1 + max(0, math.ceil((size - largest) / (largest - shared)))
    needed = (size + (count - 1) * shared) / count
    tile = min(largest, patch + step * max(0, math.ceil((needed - patch) / step)))
    if tile >= size:
        return AxisTiling(size, tile, (0,))
    stride = (size - tile) / (count - 1)
    return AxisTiling(size, tile, tuple(round(stride * index) for index in range(count)))
