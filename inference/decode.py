"""From slabs of logits on the network's grid to labels and probabilities on the scan's."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.preprocess import Placement
from autoseg.volumes.resample import band, mix, resample

PIECE_BYTES = 2**24


def resample_slabs(slabs: Iterable[Tensor], placement: Placement) -> Iterator[tuple[slice, Tensor]]:
    """Yield (slices, their float32 logits) on the cropped grid, as soon as their sources exist."""
    depth, *plane = placement.cropped_shape
    orders = placement.orders_back(1)
    sources = partial(band, placement.shape[0], depth, orders[0])
    needs = [sources(index, index + 1)[0].stop for index in range(depth)]  # slices received
    done = received = 0
    held = None
    for slab in slabs:
        slab = slab.contiguous()
        received += slab.shape[1]
        # Linear interpolation reaches back by one slice at most.
        held = slab if held is None else torch.cat([held[:, -1:], slab], 1)
        offset = received - held.shape[1]
        ready = bisect_right(needs, received)
        thickness = max(1, PIECE_BYTES // (4 * len(slab) * plane[0] * plane[1]))
        for first in range(done, ready, thickness):
            piece = slice(first, min(first + thickness, ready))
            used, weights = sources(piece.start, piece.stop)
            logits = held[:, used.start - offset : used.stop - offset].float().contiguous()
            if depth != placement.shape[0]:
                logits = mix(weights, logits.flatten(2)).unflatten(2, logits.shape[2:])
            yield piece, resample(logits, plane, orders[1:])
        done = ready


def to_probabilities(logits: Tensor, labels: Labels) -> Tensor:
    return logits.sigmoid() if labels.has_regions else logits.softmax(0)


def mask_dtype(labels: Labels) -> np.dtype:
    return np.min_scalar_type(labels.values[-1])


def to_values(
    scores: Tensor | Iterable[np.ndarray], labels: Labels, threshold: float
) -> np.ndarray:
    """Label values for the scores of each output. A region is where they pass `threshold`."""
    dtype = mask_dtype(labels)
    if labels.region_order is None:
        values, indices = np.array(labels.values, dtype), _argmax(scores, labels.outputs)
        return indices if labels.values[-1] == len(values) - 1 else values[indices]
    mask = np.zeros((), dtype)
    for value, plane in zip(labels.region_order, scores, strict=True):
        mask = np.where(torch.as_tensor(plane > threshold).cpu().numpy(), dtype.type(value), mask)
    return mask


def _argmax(scores: Tensor | Iterable[np.ndarray], outputs: int) -> np.ndarray:
    index = np.min_scalar_type(outputs - 1).type
    if isinstance(scores, Tensor) and scores.device.type != "cpu":
        return scores.argmax(0).short().cpu().numpy().astype(index)
    # On the CPU, a pass without branches for each class is ten times as fast as any argmax.
    planes = iter(scores.numpy() if isinstance(scores, Tensor) else scores)
    best = next(planes).copy()
    indices = np.zeros(best.shape, index)
    for number, plane in enumerate(planes, 1):
        np.maximum(indices, (plane > best) * index(number), out=indices)
        np.maximum(best, plane, out=best)
    return indices
