"""The fast augmentations, in torch, so that they run on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

# A patch more than this much longer on one axis, in voxels or in mm a voxel, turns in-plane only.
ANISOTROPY = 3


@dataclass(frozen=True)
class Augmentation:
    """Flips along the plan's mirror axes are always on; all else is off by default."""

    rotation_chance: float = 0.0
    rotation_degrees: float = 0.0  # either way, about each axis
    scaling_chance: float = 0.0
    scaling: tuple[float, float] = (1.0, 1.0)  # above 1 zooms out
    intensity_chance: float = 0.0
    contrast: float = 0.0  # a channel is multiplied by up to 1 ± this
    brightness: float = 0.0  # and shifted by up to ± this
    noise: float = 0.0  # the largest standard deviation
    leeway: float = 0.0  # a patch moves by this share of its side, if need be past the scan's edges


def is_flat(patch: Sequence[int], spacing_mm: Sequence[float | None]) -> bool:
    """Whether slices are too few or too thick to be mixed with each other."""
    depth, *plane = spacing_mm
    return (
        depth is None
        or max(patch) > ANISOTROPY * patch[0]
        or depth > ANISOTROPY * min(s for s in plane if s)
    )


def draw_matrix(
    rng: np.random.Generator,
    augmentation: Augmentation,
    patch: Sequence[int],
    spacing_mm: Sequence[float | None],
) -> np.ndarray | None:
    """A (3, 3) map from patch to scan offsets, in voxels; None when there is nothing to warp."""
    rotate, scale = rng.random(2) < (augmentation.rotation_chance, augmentation.scaling_chance)
    if not (rotate or scale):
        return None
    angles = rng.uniform(-1, 1, 3) * augmentation.rotation_degrees * rotate
    zoom = np.full(3, rng.uniform(*augmentation.scaling) if scale else 1.0)
    if is_flat(patch, spacing_mm):
        angles[1:], zoom[0] = 0, 1
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * zoom
    mm = np.array([s or 1.0 for s in spacing_mm])  # the turn is rigid in mm, not in voxels
    return turn * mm / mm[:, None]


def warp(
    image: Tensor, labels: Tensor, matrix: np.ndarray, centre: np.ndarray, patch: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Sample `patch` voxels at centre + matrix @ offset: images linearly, labels by the nearest.

    `image` is (C, ...) and `labels` (L, ...) with L >= 0. Outside them, both are 0.
    """
    size = np.array(image.shape[1:])
    # grid_sample wants positions from -1 to 1, last axis first.
    theta = np.c_[2 * matrix, 2 * centre + 1 - size] / size[:, None]
    steps = torch.from_numpy(theta[::-1].T.astype(np.float32)).to(image.device, non_blocking=True)
    d, h, w = (
        (torch.arange(n, device=image.device)[:, None] - (n - 1) / 2) * step
        for n, step in zip(patch, steps[:3], strict=True)
    )
    grid = ((d + steps[3])[:, None] + (h[:, None] + w).view(1, -1, 3)).view(1, *patch, 3)
    warped = functional.grid_sample(image[None].float(), grid, align_corners=False)[0]
    if not len(labels):
        return warped, labels.new_empty((0, *patch))
    nearest = functional.grid_sample(labels[None].float(), grid, "nearest", align_corners=False)
    return warped, nearest[0].to(labels.dtype)


def vary_intensity(image: Tensor, rng: np.random.Generator, augmentation: Augmentation) -> Tensor:
    """Contrast, brightness and noise on one (C, D, H, W) patch, which may be changed in place."""
    if rng.random() < augmentation.intensity_chance:
        for channel in image:
            gain, shift = rng.uniform(-1, 1, 2)
            channel.mul_(1 + gain * augmentation.contrast).add_(shift * augmentation.brightness)
    if augmentation.noise and rng.random() < augmentation.intensity_chance:
        generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
        noise = torch.randn(image.shape, generator=generator, device=image.device)
        image.add_(noise, alpha=rng.uniform(0, augmentation.noise))
    return image
