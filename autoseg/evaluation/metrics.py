"""Metrics that count voxels and lesions. Those that measure distances are in distances.py."""

import math
from typing import NamedTuple

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.evaluation.masks import structure_masks
from autoseg.volumes.label_maps import components


class Overlap(NamedTuple):
    dice: float
    jaccard: float
    precision: float
    recall: float


class Lesions(NamedTuple):
    lesions_found: int  # reference components that the prediction touches
    lesions_missed: int
    lesions_false: int  # predicted components that touch no reference


def overlap(reference: np.ndarray, prediction: np.ndarray) -> Overlap:
    """All NaN if both boolean masks are empty, and all 0 if only one is."""
    true, predicted, both = (
        int(np.count_nonzero(mask)) for mask in (reference, prediction, reference & prediction)
    )
    if not both:
        return Overlap(*[0.0 if true or predicted else math.nan] * 4)
    total = true + predicted
    return Overlap(2 * both / total, both / (total - both), both / predicted, both / true)


def lesions(reference: np.ndarray, prediction: np.ndarray) -> Lesions:
    both = reference & prediction

    def touched_and_not(mask: np.ndarray) -> tuple[int, int]:
        numbered, count = components(mask)
        touched = int(both.any()) if count == 1 else len(np.unique(numbered[both]))
        return touched, count - touched

    return Lesions(*touched_and_not(reference), touched_and_not(prediction)[1])


def dice_scores(reference: np.ndarray, prediction: np.ndarray, labels: Labels) -> np.ndarray:
    """The Dice of each structure in two maps of label values; NaN for one that is in neither."""
    pairs = structure_masks([reference, prediction], labels)
    return np.array([overlap(*pair).dice for pair in pairs])
