"""Turning stored axes to (superior, anterior, right) and back. No voxel is interpolated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import TypeVar

import numpy as np

from autoseg.errors import InputError
from autoseg.volumes.boxes import Box
from autoseg.volumes.volume import REVERSE, Volume

T = TypeVar("T")

# The RAS directions of the canonical axes, turned by under half a degree. A scan at exactly 45°
# is then no tie, so neither rounding nor the order of storage decides its orientation.
_TARGETS = np.array([[0.002, -0.003, 1.0], [-0.007, 1.0, 0.003], [1.0, 0.007, -0.002]])
_ORDERS = np.array(list(permutations(range(3))))


@dataclass(frozen=True)
class Orientation:
    """Axis i of the result is axis `axes[i]` of the source, reversed if `flips[i]`."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def of(cls, affine: np.ndarray) -> "Orientation":
        """From the stored axes to the nearest canonical ones."""
        cosines = _TARGETS @ (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))
        axes = _ORDERS[np.abs(cosines[range(3), _ORDERS]).sum(axis=1).argmax()]
        return cls(tuple(axes.tolist()), tuple((cosines[range(3), axes] < 0).tolist()))

    def then(self, transpose: Sequence[int]) -> "Orientation":
        return Orientation(
            tuple(self.axes[i] for i in transpose), tuple(self.flips[i] for i in transpose)
        )

    def permute(self, per_axis_values: Sequence[T] | np.ndarray) -> tuple[T, ...]:
        return tuple(per_axis_values[axis] for axis in self.axes)

    def apply(self, array: np.ndarray) -> np.ndarray:
        """A view with the last three axes turned."""
        return self._flip(np.moveaxis(array, [axis - 3 for axis in self.axes], (-3, -2, -1)))

    def undo(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(self._flip(array), (-3, -2, -1), [axis - 3 for axis in self.axes])

    def turn(self, volume: Volume) -> Volume:
        """The same voxels in the same places in the world, under other indices."""
        to_source = np.zeros((4, 4))
        to_source[3, 3] = 1
        for new, (old, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            to_source[old, [new, 3]] = (-1, volume.shape[old] - 1) if flip else (1, 0)
        return Volume(self.apply(volume.data), volume.affine @ to_source, volume.source)

    def _flip(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, tuple(axis - 3 for axis in range(3) if self.flips[axis]))


IDENTITY = Orientation((0, 1, 2), (False, False, False))


def locate(volume: Volume, like: Volume) -> tuple[np.ndarray, Box] | None:
    """If each voxel of `volume` is one of `like`: its data in that axis order, and their box."""
    for one, other in ((volume, like), (volume.plain, like.plain)):
        turned = _turned_to(one, other)
        to_other = np.linalg.inv(other.affine) @ turned.affine
        start = np.rint(to_other[:3, 3])
        to_other[:3, 3] -= start
        stop = start + turned.shape
        inside = (start >= 0).all() and (stop <= like.shape).all()
        if inside and _corners_agree(to_other, turned.shape, other):
            return turned.data, tuple(map(slice, start.astype(int), stop.astype(int)))
    return None


def align(volume: Volume, like: Volume) -> Volume:
    """`volume` in the axis order of `like`. Refused unless their voxels lie in the same places."""
    found = locate(volume, like)
    if found and found[0].shape[1:] == like.shape:
        return replace(like, data=found[0], source=volume.source, missing=None)
    turned = _turned_to(volume, like)
    difference = f"the first has {_grid(turned)}, and the second {_grid(like)}"
    if turned.shape != like.shape:
        difference = f"their shapes are {volume.shape[::-1]} and {like.shape[::-1]}, {difference}"
    raise InputError(
        f"{volume.name} is not on the grid of {like.name}: {difference}. Check that they belong "
        "together, and resample the first onto the grid of the second."
    )


def _turned_to(volume: Volume, like: Volume) -> Volume:
    return Orientation.of(REVERSE @ np.linalg.inv(like.affine) @ volume.affine).turn(volume)


def _corners_agree(to_like: np.ndarray, shape: Sequence[int], like: Volume) -> bool:
    corners = np.array(list(product(*((0, size - 1) for size in shape), (1,)))).T
    # Direction cosines rounded to four places move the far corner of a large scan visibly.
    diagonal_mm = np.linalg.norm(like.spacing_mm * like.shape)
    slack_voxels = np.minimum(0.05 + 3e-4 * diagonal_mm / like.spacing_mm, 0.4)
    return bool((np.abs(to_like @ corners - corners)[:3].max(axis=1) <= slack_voxels).all())


def _grid(volume: Volume) -> str:
    origin, *steps = (volume.affine[:3, ::-1].T.round(3) + 0.0).tolist()
    return f"its origin at {origin} mm with voxel steps {steps}"
