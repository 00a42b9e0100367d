"""The voxels of each class that training centres its patches on."""

import math

import numpy as np

from autoseg.volumes.boxes import NOWHERE, Box, bounding_box, slabs, values_in
from autoseg.volumes.label_maps import extents

LOCATIONS = 10_000  # kept of each class, at least
SPARSEST_STEP = 100  # so at least 1% of a large one
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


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
    if (box := bounding_box(indices)) != NOWHERE:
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
