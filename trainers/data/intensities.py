"""Changes of intensity. Each takes a whole batch, with its own random strength for every patch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from autoseg.device import send
from autoseg.networks.layers import SPACE

TINY = 1e-7
SHADING_KNOTS = 4


@dataclass(frozen=True)
class Change:
    chance: float  # for each patch

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        """A changed copy of every patch of (B, C, D, H, W)."""
        raise NotImplementedError


def vary(
    image: Tensor, changes: Sequence[Change], rng: Generator, masked: Sequence[int] = ()
) -> Tensor:
    """Apply each change to the patches that draw it."""
    image = image.clone()
    outside = [image[:, channel] == 0 for channel in masked]
    for change in changes:
        drawn = send(rng.random(len(image)) < change.chance, image.device)
        if not image.is_cpu:  # idle arithmetic costs a GPU less than picking patches would
            image = torch.where(drawn.view(-1, 1, 1, 1, 1), change(image, rng), image)
        elif drawn.any():
            image[drawn] = change(image[drawn], rng)
    for channel, zero in zip(masked, outside, strict=True):
        image[:, channel].masked_fill_(zero, 0)
    return image


@dataclass(frozen=True)
class Linear(Change):
    gain: float  # a channel is multiplied by up to 1 ± this
    shift: float = 0.0  # and moved by up to ± this

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        gain, shift = rng.uniform(-1, 1, (2, *image.shape[:2]))
        return image * _each(1 + self.gain * gain, image) + _each(self.shift * shift, image)


@dataclass(frozen=True)
class Noise(Change):
    deviation: float  # the largest

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        deviation = _each(rng.uniform(0, self.deviation, (len(image), 1)), image)
        generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**63)))
        noise = torch.randn(image.shape, generator=generator, device=image.device)
        return torch.addcmul(image, noise, deviation)


@dataclass(frozen=True)
class Contrast(Change):
    """Stretches a channel about its mean, within its old range."""

    factors: tuple[float, float]

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        factor = _each(_around_one(rng, self.factors, image), image)
        return torch.lerp(image.mean(SPACE, keepdim=True), image, factor).clamp_(*_range(image))


@dataclass(frozen=True)
class Gamma(Change):
    """A power of the channel scaled to 0..1. Its mean and deviation stay."""

    exponents: tuple[float, float]
    inverted: bool = False  # of the negated image

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        start, end = _range(image)[:: -1 if self.inverted else 1]
        scaled = (image - start).abs_().div_((end - start).abs_() + TINY)
        bent = scaled.pow_(_each(_around_one(rng, self.exponents, image), image))
        (deviation, mean), (new_deviation, new_mean) = (
            torch.std_mean(values, SPACE, correction=0, keepdim=True) for values in (image, bent)
        )
        gain = deviation / (new_deviation + TINY)
        return torch.addcmul(mean, bent.sub_(new_mean), -gain if self.inverted else gain)


@dataclass(frozen=True)
class Shading(Change):
    """A gain that drifts smoothly over the plane, as under an MR coil."""

    deviation: float  # the largest, of the gain's logarithm
    channels: tuple[int, ...]

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        logs = np.zeros((*image.shape[:2], SHADING_KNOTS, SHADING_KNOTS), np.float32)
        deviations = rng.uniform(0, self.deviation, (len(image), 1, 1, 1))
        logs[:, self.channels] = deviations * rng.normal(size=logs[:, :1].shape)
        field = functional.interpolate(
            send(logs, image.device), image.shape[3:], mode="bilinear", align_corners=True
        )
        return torch.lerp(image.amin(SPACE, keepdim=True), image, field.exp_()[:, :, None])


@dataclass(frozen=True)
class Blur(Change):
    """A Gaussian with its own width along each axis."""

    sigmas: tuple[float, float]  # in voxels
    axes: tuple[int, ...] = (0, 1, 2)
    channel_chance: float = 1.0

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        drawn = rng.random(image.shape[:2]) < self.channel_chance

        def weights(voxels: Tensor) -> Tensor:
            sigma = np.where(drawn, rng.uniform(*self.sigmas, drawn.shape), TINY)
            sharpness = _each(-0.5 / sigma**2, image)[..., 0]
            # Cut off before the weights become subnormal numbers, on which a CPU is slow.
            exponents = (voxels[:, None] - voxels).square() * sharpness
            return exponents.masked_fill_(exponents < -20, -torch.inf).softmax(-1)

        return filter_axes(image, self.axes, weights)


@dataclass(frozen=True)
class LowResolution(Change):
    """Down by the nearest voxel, and up again linearly."""

    zooms: tuple[float, float]
    axes: tuple[int, ...] = (0, 1, 2)
    channel_chance: float = 1.0

    def __call__(self, image: Tensor, rng: Generator) -> Tensor:
        drawn = rng.random(image.shape[:2]) < self.channel_chance
        zoom = np.where(drawn, rng.uniform(*self.zooms, drawn.shape), 1)

        def weights(voxels: Tensor) -> Tensor:
            coarse = _each(np.maximum(np.rint(zoom * len(voxels)), 1), image)[..., 0]
            step = len(voxels) / coarse
            place = ((voxels[:, None] + 0.5) / step - 0.5).clamp_min_(0).minimum(coarse - 1)
            below = place.floor()
            first, second = (((below + n) * step).floor_() == voxels for n in (0.5, 1.5))
            return torch.lerp(first.float(), second.float(), place - below)

        return filter_axes(image, self.axes, weights)


def filter_axes(image: Tensor, axes: Sequence[int], weights: Callable[[Tensor], Tensor]) -> Tensor:
    """A separable filter that differs by patch and channel, as one matrix product an axis.

    `weights` maps the n positions along an axis to (B, C, n outputs, n inputs).
    """
    for axis in (2 + axis for axis in axes if image.shape[2 + axis] > 1):
        rows = image.movedim(axis, -1)
        voxels = torch.arange(rows.shape[-1], dtype=image.dtype, device=image.device)
        image = (rows.flatten(2, 3) @ weights(voxels).mT).view(rows.shape).movedim(-1, axis)
    return image


def _each(values: np.ndarray, image: Tensor) -> Tensor:
    """(B, C) numbers, ready to broadcast over `image`."""
    return send(values.astype(np.float32), image.device)[..., None, None, None]


def _around_one(rng: Generator, limits: tuple[float, float], image: Tensor) -> np.ndarray:
    """(B, C) numbers within `limits`, as often below 1 as above."""
    return np.interp(rng.uniform(-1, 1, image.shape[:2]), (-1, 0, 1), (limits[0], 1, limits[1]))


def _range(image: Tensor) -> tuple[Tensor, Tensor]:
    return image.amin(SPACE, keepdim=True), image.amax(SPACE, keepdim=True)
