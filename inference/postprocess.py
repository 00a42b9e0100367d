"""Connected components: keeping the largest, and telling whether there are several."""

import numpy as np

from autoseg.evaluation.masks import select
from autoseg.inference.card import Groups
from autoseg.volumes.boxes import Box, bounding_box
from autoseg.volumes.label_maps import components

SPECK_SHARE = 0.02  # of the largest component; anything smaller is a slip of the pen


def keep_largest(mask: np.ndarray, groups: Groups) -> np.ndarray:
    """For each group of values in turn, erase all but the largest 26-connected component."""
    if not groups:
        return mask
    mask = mask.copy()
    foreground = mask[bounding_box(mask)]
    for group in groups:
        box, numbers, sizes = _components(foreground, group)
        if len(sizes) > 1:
            # Equals all stay, or the result would depend on the order of the stored axes.
            erased = np.concatenate([[False], sizes < sizes.max()])
            foreground[box][erased[numbers]] = 0
    return mask


def has_several_components(mask: np.ndarray, group: tuple[int, ...]) -> bool:
    sizes = _components(mask, group)[2]
    return len(sizes) > 1 and np.sort(sizes)[-2] > SPECK_SHARE * sizes.max()


def _components(mask: np.ndarray, group: tuple[int, ...]) -> tuple[Box, np.ndarray, np.ndarray]:
    """The box around a group's voxels, their components within it, and the components' sizes."""
    inside = select(mask, group)
    box = bounding_box(inside)
    numbers, _ = components(inside[box])
    return box, numbers, np.bincount(numbers[inside[box]])[1:]
