"""Resampling as one banded matrix product an axis, for numpy arrays and torch tensors alike.

The grid is scikit-image's `resize`: half-pixel centres, edge padding and no anti-aliasing.
An order is 0 (nearest), 1 (linear) or 3 (cubic spline).
"""

import itertools
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from autoseg.volumes.boxes import NOWHERE, Box, bounding_box, runs, shift, slabs

Array = Any  # a numpy array or a torch tensor
ANISOTROPY = 3  # slices thicker than this many pixels are not interpolated across
SPLINE_REACH = 10  # the spline's weights fall by 3.7 a voxel, to 2e-6 here
BLOCK = 32  # outputs a product on a CPU; wider blocks mostly multiply zeros


def namespace(array: Array) -> Any:
    """numpy or torch. Whoever holds a tensor has imported torch already."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def resampled_shape(
    shape: Sequence[int], old_mm: Sequence[float], new_mm: Sequence[float]
) -> tuple[int, ...]:
    sizes = zip(shape, old_mm, new_mm, strict=True)
    return tuple(max(1, round(old / new * size)) for size, old, new in sizes)


def axis_orders(
    old_spacing: Sequence[float], new_spacing: Sequence[float], order: int
) -> tuple[int, ...]:
    """`order` on every axis, but nearest neighbour across thick slices."""
    for spacing in (old_spacing, new_spacing):
        if max(spacing) / min(spacing) > ANISOTROPY:
            coarsest = [size == max(spacing) for size in spacing]
            return tuple(0 if thick and sum(coarsest) == 1 else order for thick in coarsest)
    return (order,) * len(old_spacing)


@lru_cache(maxsize=512)
def band(old: int, new: int, order: int, start: int, stop: int) -> tuple[slice, np.ndarray]:
    """The inputs that outputs `start` to `stop` depend on, and their (outputs, inputs) weights."""
    taps, weights = _taps(old, new, order, slice(start, stop))
    first, last = int(taps.min()), int(taps.max())
    matrix = np.zeros((stop - start, last + 1 - first))
    np.add.at(matrix, (np.arange(stop - start), taps - first), weights)
    return slice(first, last + 1), matrix.astype(np.float32)


def _taps(old: int, new: int, order: int, outputs: slice) -> tuple[np.ndarray, np.ndarray]:
    """Input indices and their weights, each (taps, outputs)."""
    position = old / new * (np.arange(outputs.start, outputs.stop) + 0.5) - 0.5
    if order == 0 or old == new:
        taps = np.floor(position + 0.5)[None]
        weights = np.ones_like(taps)
    else:
        reach = {1: 1, 3: SPLINE_REACH}[order]
        taps = np.floor(position) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(position - taps)
        weights = 1 - distance if order == 1 else _cardinal_spline(distance)
    return taps.clip(0, old - 1).astype(np.intp), weights / weights.sum(0)


def _cardinal_spline(distance: np.ndarray) -> np.ndarray:
    """The cubic B-spline behind its prefilter, whose impulse response is √3 (√3 - 2)^|k|."""
    knots = np.floor(distance) + np.arange(-1, 3)[:, None, None]
    offset = np.abs(distance - knots)
    b_spline = ((2 - offset) ** 3 - 4 * np.maximum(1 - offset, 0) ** 3) / 6
    return (math.sqrt(3) * (math.sqrt(3) - 2) ** np.abs(knots) * b_spline).sum(0)


def mix(weights: np.ndarray, array: Array) -> Array:
    """Combine the rows of (..., inputs, columns) by (outputs, inputs) weights."""
    return _beside(array, weights) @ array


def _beside(array: Array, weights: np.ndarray) -> Array:
    return namespace(array).asarray(weights, dtype=array.dtype, device=array.device)


def resample(array: Array, shape: Sequence[int], orders: Sequence[int]) -> Array:
    """Bring the last axes of a float array to `shape`. A spline's overshoot is not clipped."""
    axes = range(-len(shape), 0)
    # Shrinking first leaves the least to do.
    for axis in sorted(axes, key=lambda axis: shape[axis] / array.shape[axis]):
        if array.shape[axis] != shape[axis]:
            array = _resample_axis(array, array.ndim + axis, shape[axis], orders[axis])
    return array


def _resample_axis(array: Array, axis: int, new: int, order: int) -> Array:
    before, old, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    rows = array.reshape(math.prod(before), old, math.prod(after))
    result = namespace(array).empty(
        (len(rows), new, rows.shape[2]), dtype=array.dtype, device=array.device
    )
    # A GPU would rather have few large products.
    for outputs in runs(new, BLOCK if str(array.device) == "cpu" else 1024):
        sources, weights = band(old, new, order, outputs.start, outputs.stop)
        if after:
            result[:, outputs] = mix(weights, rows[:, sources])
        else:
            result[:, outputs, 0] = rows[:, sources, 0] @ _beside(array, weights).T
    return result.reshape(*before, new, *after)


def resample_labels(labels: np.ndarray, shape: Sequence[int], orders: Sequence[int]) -> np.ndarray:
    """Each voxel takes the label with the largest interpolated share, the nearest on a tie.

    `labels` is a 3D numpy array, and `orders` are 0 or 1. Only voxels between different labels
    need the shares, so the cost does not grow with the number of classes.
    """
    if labels.shape == tuple(shape):
        return labels
    result = np.zeros(shape, labels.dtype)
    box = bounding_box(labels)
    if box == NOWHERE:
        return result
    window = tuple(map(_reached, labels.shape, shape, orders, box))
    reached = result[window]
    if reached.size:
        for rows in slabs(reached.shape):
            outputs = (shift(rows, window[0].start), *window[1:])
            reached[rows] = _vote(labels, shape, orders, outputs)
    return result


def _reached(old: int, new: int, order: int, inputs: slice) -> slice:
    """The outputs that depend on any of `inputs`."""
    taps, _ = _taps(old, new, order, slice(0, new))
    return slice(int(taps[-1].searchsorted(inputs.start)), int(taps[0].searchsorted(inputs.stop)))


def _vote(
    labels: np.ndarray, shape: Sequence[int], orders: Sequence[int], outputs: Box
) -> np.ndarray:
    taps, weights = zip(*map(_taps, labels.shape, shape, orders, outputs), strict=True)
    lowest = highest = winner = labels[tuple(slice(t.min(), t.max() + 1) for t in taps)]
    for axis, (tap, part) in enumerate(zip(taps, outputs, strict=True)):
        first, last = tap[[0, -1]] - tap.min()
        nearest = _taps(labels.shape[axis], shape[axis], 0, part)[0][0] - tap.min()
        lowest = np.minimum(lowest.take(first, axis), lowest.take(last, axis))
        highest = np.maximum(highest.take(first, axis), highest.take(last, axis))
        winner = winner.take(nearest, axis)

    z, y, x = between = np.nonzero(lowest != highest)
    corners = list(itertools.product(*(range(len(tap)) for tap in taps)))
    found = np.stack([labels[taps[0][i, z], taps[1][j, y], taps[2][k, x]] for i, j, k in corners])
    shares = np.stack(
        [weights[0][i, z] * weights[1][j, y] * weights[2][k, x] for i, j, k in corners]
    )
    totals = np.stack([(shares * (found == label)).sum(0) for label in found])
    totals += 1e-9 * (found == winner[between])
    winner[between] = np.take_along_axis(found, totals.argmax(0)[None], 0)[0]
    return winner
