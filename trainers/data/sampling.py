"""Where patches come from. Each follows from the seed, the step and its place in the batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg.experiment_planning.cache import CachedCase
from autoseg.inference.position import with_position
from autoseg.trainers.augmentation import Augmentation, draw_matrix, vary_intensity, warp

# Runs in a loader worker on one finished patch: (C, D, H, W) float32 -> the same.
HostTransform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Cut:
    """The part of a case that a patch needs, and how to make the patch of it."""

    image: Tensor  # (C, ...), float16
    labels: Tensor  # (L, ...): the label indices if any, then a cascade's coarse ones
    centre: np.ndarray  # of the patch, in voxels of the cut
    matrix: np.ndarray | None
    rng: np.random.Generator

    def pin_memory(self) -> "Cut":
        """Called by torch's loader, so that the copy to a GPU need not block."""
        return replace(self, image=self.image.pin_memory(), labels=self.labels.pin_memory())


@dataclass(frozen=True)
class Sampler:
    cases: Sequence[CachedCase]
    patch: tuple[int, ...]
    spacing_mm: tuple[float | None, ...]
    labelled: bool = True
    foreground: float = 0.0
    mirror_axes: tuple[int, ...] = ()
    augmentation: Augmentation = field(default_factory=Augmentation)
    coarse: Sequence[str] = ()  # a cascade's .npy file for each case
    position_axis: int | None = None
    resident: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def keep_on(self, device: torch.device) -> None:
        """Hold every case on `device`, so that a patch needs no transfer."""
        everything = (slice(None),) * 3
        for index in range(len(self.cases)):
            image, labels = self._read(index, everything)
            self.resident[index] = image.to(device), labels.to(device)

    def pick(self, rng: np.random.Generator) -> int:
        return int(rng.integers(len(self.cases)))

    def cut(self, index: int, rng: np.random.Generator, serial: int) -> Cut:
        """`serial` counts the run's patches, to spread the foreground ones evenly."""
        arrays = self.cases[index].open()
        shape, patch = np.array(arrays.image.shape[1:]), np.array(self.patch)
        places = dict(arrays.locations) if self.labelled else {}
        annotated = places.pop(0, None)
        due = math.floor((serial + 1) * self.foreground) > math.floor(serial * self.foreground)
        voxels = list(places.values())[rng.integers(len(places))] if due and places else annotated
        slack = shape - patch  # negative where the scan is padded
        low, high = np.minimum(slack, 0), np.maximum(slack, 0)
        if voxels is not None and len(voxels):
            # Off-centre, or the network would learn that structures lie in the middle of a tile.
            start = voxels[rng.integers(len(voxels))] - rng.integers(patch // 4, patch - patch // 4)
        else:
            # Drawn past the edges and pushed back, or border voxels would hardly ever be seen.
            start = rng.integers(low - patch // 4, high + patch // 4 + 1)
        # A patch that just fits would show a scan in the same place each time.
        past = np.maximum(self.augmentation.leeway * patch - np.abs(slack), 0).astype(int) // 2
        anywhere = rng.integers(low - past, high + past + 1)
        start = np.where((slack > 0) & (past == 0), np.clip(start, low, high), anywhere)
        centre = start + (patch - 1) / 2
        matrix = draw_matrix(rng, self.augmentation, self.patch, self.spacing_mm)
        reach = (patch - 1) / 2 if matrix is None else np.abs(matrix) @ ((patch - 1) / 2)
        first = np.clip(np.floor(centre - reach), 0, shape - 1).astype(int)
        last = np.clip(np.ceil(centre + reach), 0, shape - 1).astype(int)
        box = tuple(slice(a, b + 1) for a, b in zip(first, last, strict=True))
        image, labels = self._read(index, box)
        if (axis := self.position_axis) is not None:
            image = with_position(image, axis, int(first[axis]), int(shape[axis]))
        return Cut(image, labels, centre - first, matrix, rng)

    def finish(self, cut: Cut, device: torch.device) -> tuple[Tensor, Tensor]:
        """The augmented patch on `device`: float32 (C, D, H, W), and (L, D, H, W) indices."""
        image, labels = (t.to(device, non_blocking=True) for t in (cut.image, cut.labels))
        if cut.matrix is None:
            before = np.rint((np.array(self.patch) - 1) / 2 - cut.centre).astype(int)
            after = self.patch - before - image.shape[1:]
            padding = np.stack([before, after], 1)[::-1].ravel().tolist()
            image = functional.pad(image.float(), padding)
            empty = labels.new_empty((0, *self.patch))
            labels = functional.pad(labels, padding) if len(labels) else empty
        else:
            image, labels = warp(image, labels, cut.matrix, cut.centre, self.patch)
        if flips := [1 + axis for axis in self.mirror_axes if cut.rng.random() < 0.5]:
            image, labels = image.flip(flips), labels.flip(flips)
        return vary_intensity(image, cut.rng, self.augmentation), labels

    def _read(self, index: int, box: tuple[slice, ...]) -> tuple[Tensor, Tensor]:
        if index in self.resident:
            image, labels = self.resident[index]
            return image[:, *box], labels[:, *box]
        arrays = self.cases[index].open()
        maps = [arrays.label] if self.labelled and arrays.label is not None else []
        maps += [np.load(self.coarse[index], mmap_mode="r")] if self.coarse else []
        voxels = np.array(arrays.image[:, *box])
        indices = np.array([m[box] for m in maps], np.int16).reshape(len(maps), *voxels.shape[1:])
        return torch.from_numpy(voxels), torch.from_numpy(indices)
