"""The mask of each structure, cut to the planes that hold it, so that work follows its size."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.volumes.boxes import NOWHERE, Box, bounding_box, slabs

Planes = tuple[np.ndarray, ...]  # along each axis, the indices that a cut keeps, rising


class Cut(NamedTuple):
    """One structure. Voxels touch here just as they do in the label maps."""

    masks: list[np.ndarray]  # of each map
    planes: Planes
    ignored: np.ndarray | None  # by the first map; these voxels are in no mask


def select(label_map: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """Where `label_map` holds one of a few values. Much faster than np.isin."""
    mask = label_map == values[0]
    for value in values[1:]:
        mask |= label_map == value
    return mask


def structure_masks(maps: Sequence[np.ndarray], labels: Labels) -> Iterator[list[np.ndarray]]:
    """The masks of `structure_cuts`, for counting voxels and components."""
    return (cut.masks for cut in structure_cuts(maps, labels))


def structure_cuts(maps: Sequence[np.ndarray], labels: Labels) -> Iterator[Cut]:
    outer = _join([bounding_box(label_map) for label_map in maps])
    maps = [label_map[outer] for label_map in maps]
    filled = _filled_planes(maps, labels.values)
    for structure in labels.structures:
        rows = np.searchsorted(labels.values, structure.values)
        held = [axis[rows].max(0) for axis in filled]
        if labels.ignore is not None:  # the planes around show which borders were annotated
            held = [np.pad(axis, 1) for axis in held]
            held = [axis[:-2] | axis[1:-1] | axis[2:] for axis in held]
        planes = _planes_to_keep(held)
        cuts = [_cut(label_map, planes) for label_map in maps]
        masks = [select(cut, structure.values) for cut in cuts]
        ignored = None if labels.ignore is None else cuts[0] == labels.ignore
        if ignored is not None:
            masks = [mask > ignored for mask in masks]
        yield Cut(masks, planes, ignored)


def _filled_planes(maps: Sequence[np.ndarray], values: Sequence[int]) -> list[np.ndarray]:
    """For each axis, whether each of `values` occurs in each plane: (values, planes)."""
    shape = maps[0].shape
    filled = [np.zeros((len(values), size), bool) for size in shape]
    for label_map in maps if maps[0].size else ():
        for rows in slabs(shape):
            slab = np.ascontiguousarray(label_map[rows])
            # A value's runs along one axis begin in every plane of the other two that holds it.
            for along in (1, 2):
                starts, turned = slab != 0, slab.swapaxes(0, along)
                starts.swapaxes(0, along)[1:] &= turned[1:] != turned[:-1]
                z, y, x = np.unravel_index(np.flatnonzero(starts), slab.shape)
                found = slab[z, y, x]
                # The ignore label counts for the background's row, which nothing reads.
                found = np.searchsorted(values, found) * np.isin(found, values)
                for axis, index in zip(filled, (z + rows.start, y, x), strict=True):
                    axis[found, index] = True
    return filled


def _planes_to_keep(filled: Sequence[np.ndarray]) -> Planes:
    """The box round a structure, or if stray voxels blow that up, one empty plane for each gap."""
    held = [np.flatnonzero(axis) for axis in filled]
    if not len(held[0]):
        return tuple(held)
    box = tuple(np.arange(indices[0], indices[-1] + 1) for indices in held)
    narrow = tuple(np.union1d(indices, indices[:-1] + 1) for indices in held)
    return narrow if 2 * math.prod(map(len, narrow)) < math.prod(map(len, box)) else box


def _cut(label_map: np.ndarray, planes: Planes) -> np.ndarray:
    box = tuple(slice(kept[0], kept[-1] + 1) for kept in planes) if len(planes[0]) else NOWHERE
    if label_map[box].shape == tuple(map(len, planes)):
        return label_map[box]
    return label_map[np.ix_(*planes[:2])].take(planes[2], axis=2)


def _join(parts: Sequence[Box]) -> Box:
    filled = [box for box in parts if box != NOWHERE] or [NOWHERE]
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*filled, strict=True)
    )
