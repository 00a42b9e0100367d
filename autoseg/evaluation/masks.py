"""The mask of each structure, cut to its bounding box, so that work follows its size."""

from collections.abc import Iterator, Sequence

import cc3d
import numpy as np
from scipy import ndimage

from autoseg.datasets.labels import Labels
from autoseg.volumes import boxes
from autoseg.volumes.boxes import Box

NOWHERE: Box = (slice(0, 0),) * 3
MAX_LISTED_VALUE = 2**16  # find_objects returns a list as long as the largest value


def bounding_box(mask: np.ndarray) -> Box:
    """The box around the nonzero voxels, which is empty if there are none."""
    return (boxes.bounding_box(mask) if mask.size else None) or NOWHERE


def select(label_map: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Where `label_map` holds one of a few values. Much faster than np.isin."""
    mask = label_map == values[0]
    for value in values[1:]:
        mask |= label_map == value
    return mask


def components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """The 26-connected components, numbered from 1, and their count."""
    if not mask.size:
        return mask.astype(np.uint8), 0
    return cc3d.connected_components(mask, connectivity=26, return_N=True)


def structure_masks(maps: Sequence[np.ndarray], labels: Labels) -> Iterator[list[np.ndarray]]:
    """For each structure, its mask in each label map, cut to the box around them all.

    Voxels that the first map marks as ignored are in no mask.
    """
    outer = _join([bounding_box(label_map) for label_map in maps])
    maps = [label_map[outer] for label_map in maps]
    by_value = [_value_boxes(label_map, labels.values) for label_map in maps]
    for structure in labels.structures:
        box = _join([found[value] for found in by_value for value in structure.values])
        masks = [select(label_map[box], structure.values) for label_map in maps]
        if labels.ignore is not None:
            annotated = maps[0][box] != labels.ignore
            masks = [mask & annotated for mask in masks]
        yield masks


def _value_boxes(label_map: np.ndarray, values: Sequence[int]) -> dict[int, Box]:
    """A box that holds each value, from one pass over the map."""
    if len(values) == 2 or not label_map.size:
        return dict.fromkeys(values, tuple(slice(0, size) for size in label_map.shape))
    keys = values
    if values[-1] > MAX_LISTED_VALUE:
        label_map, keys = np.searchsorted(values, label_map), range(len(values))
    found = [None, *ndimage.find_objects(label_map, max_label=keys[-1])]
    return {value: found[key] or NOWHERE for value, key in zip(values, keys, strict=True)}


def _join(parts: Sequence[Box]) -> Box:
    filled = [box for box in parts if box != NOWHERE] or [NOWHERE]
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*filled, strict=True)
    )
