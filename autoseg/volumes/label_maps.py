"""Where each value of a label map lies, and in how many parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import cc3d
import numpy as np

from autoseg.volumes.boxes import Box, slabs

MOST_ROWS = 2**12  # cc3d's statistics have a row for every value up to the largest


@dataclass(frozen=True)
class Extent:
    voxels: int
    box: Box
    centre: np.ndarray  # of mass, in voxels


def to_indices(values: np.ndarray, known: Sequence[int]) -> np.ndarray:
    """The position in `known` of each value, all of which must be there."""
    dtype = np.min_scalar_type(len(known) - 1)
    if list(known) == list(range(len(known))):
        return values.astype(dtype, copy=False)
    order = np.argsort(known).astype(dtype)
    rising, indices = np.sort(known), np.empty(values.shape, dtype)
    for rows in slabs(values.shape):
        indices[rows] = order[rising.searchsorted(values[rows])]
    return indices


def extents(label_map: np.ndarray, values: Sequence[int]) -> dict[int, Extent]:
    """The extent of each of `values`, which are what `values_in` gives, in one pass."""
    rows = values
    if max(values, default=0) > min(MOST_ROWS, label_map.size):
        label_map, rows = to_indices(label_map, [0, *values]), range(1, len(values) + 1)
    stats = cc3d.statistics(np.ascontiguousarray(label_map))
    counts, boxes, centres = stats["voxel_counts"], stats["bounding_boxes"], stats["centroids"]
    return {
        value: Extent(int(counts[row]), boxes[row], centres[row])
        for value, row in zip(values, rows, strict=True)
    }


def components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """The 26-connected components, numbered from 1, and their count."""
    if not mask.size:
        return mask.astype(np.uint8), 0
    # As bytes, since cc3d's route for booleans fails on a mask that is one line of voxels.
    return cc3d.connected_components(mask.view(np.uint8), connectivity=26, return_N=True)
