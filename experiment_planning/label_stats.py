"""Which labels a map holds, and where."""

import math
from dataclasses import dataclass

import cc3d
import numpy as np

from autoseg.experiment_planning.preprocess import to_indices
from autoseg.volumes.boxes import Box, bounding_box, slabs, values_in

LOCATIONS = 10_000  # kept of each class, at least
SPARSEST_STEP = 100  # so at least 1% of a large one
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Extent:
    voxels: int
    box: Box
    centre: np.ndarray  # of mass, in voxels


def extents(label_map: np.ndarray, values: list[int]) -> dict[int, Extent]:
    """The extent of each of `values`, which are all the nonzero ones there are, in one pass."""
    indices = np.ascontiguousarray(to_indices(label_map, [0, *values]))
    stats = cc3d.statistics(indices)
    rows = zip(stats["voxel_counts"], stats["bounding_boxes"], stats["centroids"], strict=True)
    return {
        value: Extent(int(count), box, centre)
        for value, (count, box, centre) in zip(values, list(rows)[1:], strict=True)
    }


def sample_locations(indices: np.ndarray, ignore_index: int | None) -> dict[int, np.ndarray]:
    """Evenly spread (n, 3) voxels of each foreground index. With an ignore index, 0 holds
    voxels that are annotated at all.
    """
    locations = {}
    if ignore_index is not None:
        everything = tuple(slice(0, size) for size in indices.shape)
        parts = (indices[rows] != ignore_index for rows in slabs(indices.shape))
        annotated = int(sum(map(np.count_nonzero, parts)))
        if annotated:
            locations[0] = _sample(indices, everything, annotated, np.not_equal, ignore_index)
    if box := bounding_box(indices):
        corner, inside = [part.start for part in box], indices[box]
        for index, extent in extents(inside, values_in(inside)).items():
            if index != ignore_index:
                locations[index] = corner + _sample(
                    inside, extent.box, extent.voxels, np.equal, index
                )
    return locations


def _sample(indices: np.ndarray, box: Box, count: int, test: np.ufunc, index: int) -> np.ndarray:
    step = min(max(1, count // LOCATIONS), SPARSEST_STEP)
    part = indices[box]
    picks, plane = [], math.prod(part.shape[1:])
    for rows in slabs(part.shape):
        found = np.flatnonzero(test(part[rows], index))
        if step > 1:  # not every nth, which could fall in step with the rows
            spread = np.arange(-(-len(found) // step)) * GOLDEN_RATIO % 1
            found = found[(spread * len(found)).astype(int)]
        picks.append(found + rows.start * plane)
    voxels = np.stack(np.unravel_index(np.concatenate(picks), part.shape), axis=1)
    return voxels + [side.start for side in box]
