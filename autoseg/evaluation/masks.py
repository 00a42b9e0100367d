"""The mask of each structure, cut to its bounding box, so that work follows its size."""

from collections.abc import Iterator, Sequence

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.volumes.boxes import NOWHERE, Box, bounding_box, values_in
from autoseg.volumes.label_maps import extents


def select(label_map: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Where `label_map` holds one of a few values. Much faster than np.isin."""
    mask = label_map == values[0]
    for value in values[1:]:
        mask |= label_map == value
    return mask


def structure_masks(maps: Sequence[np.ndarray], labels: Labels) -> Iterator[list[np.ndarray]]:
    """For each structure, its mask in each label map, cut to the box around them all.

    Voxels that the first map marks as ignored are in no mask.
    """
    outer = _join([bounding_box(label_map) for label_map in maps])
    maps = [label_map[outer] for label_map in maps]
    by_value = [_value_boxes(label_map, labels.values) for label_map in maps]
    for structure in labels.structures:
        box = _join([found.get(value, NOWHERE) for found in by_value for value in structure.values])
        masks = [select(label_map[box], structure.values) for label_map in maps]
        if labels.ignore is not None:
            annotated = maps[0][box] != labels.ignore
            masks = [mask & annotated for mask in masks]
        yield masks


def _value_boxes(label_map: np.ndarray, values: Sequence[int]) -> dict[int, Box]:
    """A box that holds each value that is there."""
    if len(values) == 2 or not label_map.size:
        return dict.fromkeys(values, tuple(slice(0, size) for size in label_map.shape))
    return {value: extent.box for value, extent in extents(label_map, values_in(label_map)).items()}


def _join(parts: Sequence[Box]) -> Box:
    filled = [box for box in parts if box != NOWHERE] or [NOWHERE]
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*filled, strict=True)
    )
