"""Rotation, scaling and flips of a whole batch, as one resampling."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.device import send


def reach(matrices: np.ndarray, patch: Sequence[int]) -> np.ndarray:
    """(B, 3): how far from its centre each patch reads, in voxels of the scan."""
    return np.abs(matrices) @ ((np.array(patch) - 1) / 2)


def warp(
    image: Tensor, maps: Tensor, matrices: np.ndarray, centres: np.ndarray, patch: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Sample `patch` voxels at centre + matrix @ offset: images linearly, maps by the nearest.

    `image` is (B, C, ...) and `maps` (B, L, ...) with L >= 0. Outside them, both are 0.
    """
    slices = centres[:, :1] + matrices[:, 0, :1] * (np.arange(patch[0]) - (patch[0] - 1) / 2)
    tilted = matrices[:, 0, 1:].any() or matrices[:, 1:, 0].any() or (slices % 1).any()
    # On a CPU, sampling planes is several times faster, and all slices of a patch share a grid.
    in_plane = image.is_cpu and not tilted
    axes = slice(in_plane, 3)
    grid = _grid(matrices[:, axes, axes], centres[:, axes], patch[axes], image)

    def sample(values: Tensor, mode: str) -> Tensor:
        shape = (*values.shape[:2], *patch)
        if not values.shape[1]:
            return values.new_empty(shape)
        if in_plane:
            values = _pick_slices(values, slices.astype(int)).flatten(1, 2)
        return functional.grid_sample(values.float(), grid, mode, align_corners=False).view(shape)

    return sample(image, "bilinear"), sample(maps, "nearest").to(maps.dtype)


def _grid(matrices: np.ndarray, centres: np.ndarray, patch: Sequence[int], image: Tensor) -> Tensor:
    """(B, *patch, axes) as grid_sample wants it: from -1 to 1, and the last axis first."""
    size = np.array(image.shape[-len(patch) :])
    theta = np.dstack([2 * matrices, 2 * centres + 1 - size]) / size[:, None]
    *steps, grid = send(theta[:, ::-1].transpose(2, 0, 1).astype(np.float32), image.device)
    # The last axis first, so that only the final sum is of full size.
    grid = grid[:, None]
    for count, step in zip(patch[::-1], steps[::-1], strict=True):
        offsets = torch.arange((1 - count) / 2, count / 2, device=image.device)
        grid = (offsets[:, None, None] * step[:, None, None] + grid[:, None]).flatten(1, 2)
    return grid.view(len(grid), *patch, -1)


def _pick_slices(values: Tensor, slices: np.ndarray) -> Tensor:
    """The (B, d) `slices` of (B, C, D, H, W), and zeros for those that are not there."""
    there = slices.clip(0, values.shape[2] - 1)
    picked = values[np.arange(len(values))[:, None], :, there]
    picked[torch.from_numpy(there != slices)] = 0
    return picked.transpose(1, 2)
