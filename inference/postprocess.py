"""Erasing the connected components that a model's choices rule out."""

import math

import numpy as np

from autoseg.evaluation.masks import select
from autoseg.inference.card import Choices, Groups
from autoseg.volumes.boxes import bounding_box
from autoseg.volumes.label_maps import components


def postprocess(mask: np.ndarray, choices: Choices, voxel_ml: float) -> np.ndarray:
    mask = keep_largest(mask, choices.keep_largest)
    return _erase(mask, [((value,), ml / voxel_ml) for value, ml in choices.remove_below_ml])


def keep_largest(mask: np.ndarray, groups: Groups) -> np.ndarray:
    """For each group of values in turn, erase all but the largest 26-connected component."""
    return _erase(mask, [(group, math.inf) for group in groups])


def _erase(mask: np.ndarray, limits: list[tuple[tuple[int, ...], float]]) -> np.ndarray:
    """Of each group of values, the components under its limit in voxels, but never the largest."""
    if not limits:
        return mask
    mask = mask.copy()
    foreground = mask[bounding_box(mask)]
    for group, limit in limits:
        inside = select(foreground, group)
        box = bounding_box(inside)
        numbers, count = components(inside[box])
        if count > 1:
            sizes = np.bincount(numbers[inside[box]])[1:]
            # Equals all stay, or the result would depend on the order of the stored axes.
            erased = np.concatenate([[False], sizes < min(sizes.max(), limit)])
            foreground[box][erased[numbers]] = 0
    return mask
