"""Parts of a 3D array: the box round what it holds, and slabs that fit a processor's cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Box = tuple[slice, ...]
NOWHERE: Box = (slice(0, 0),) * 3
SLAB_VOXELS = 2**19


def runs(size: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def slabs(shape: Sequence[int], thinnest: int = 1, voxels: int = SLAB_VOXELS) -> list[slice]:
    """Runs along the first axis of about `voxels` each."""
    return runs(shape[0], max(thinnest, voxels // math.prod(shape[1:])))


def shift(run: slice, by: int) -> slice:
    return slice(run.start + by, run.stop + by)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def bounding_box(array: np.ndarray) -> Box:
    """The smallest box on the last three axes that holds every nonzero value, or `NOWHERE`."""
    if not array.size:
        return NOWHERE
    box: list[slice] = []
    for axis in range(array.ndim - 3, array.ndim):
        before: Any = (slice(None),) * axis
        first, last = 0, array.shape[axis] - 1
        # Most scans fill their grid, which two faces are enough to show.
        if not (array[*before, first].any() and array[*before, last].any()):
            filled = np.flatnonzero(array.any(axis=(*range(axis), *range(axis + 1, array.ndim))))
            if not filled.size:
                return NOWHERE
            first, last = int(filled[0]), int(filled[-1])
        box.append(slice(first, last + 1))
        array = array[*before, box[-1]]
    return tuple(box)


def crop_box(array: np.ndarray) -> Box:
    """The bounding box, but all of an array that is blank."""
    box = bounding_box(array)
    return tuple(slice(0, size) for size in array.shape[-3:]) if box == NOWHERE else box


def values_in(label_map: np.ndarray) -> list[int]:
    """The nonzero values, rising. Sorting only the first voxel of each run saves most time."""
    found: set[int] = set()
    for rows in slabs(label_map.shape):
        flat = label_map[rows].ravel()
        found.update(np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist(), [int(flat[0])])
    return sorted(found - {0})
