"""A model's mirroring and postprocessing. No held-out label has a say, so scores stay honest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from statistics import median

from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.inference.card import Choices, ModelCard

SMALL_SCAN_VOXELS = 2**20  # eight passes over such a scan cost too little to matter
STRAY_VOXELS, STRAY_SHARE = 10, 0.02  # what is within both is a slip of the pen, not a piece
SPECK_SHARE = 0.25  # of the smallest structure in training
ENOUGH_CASES = 10  # fewer say less about how small a structure can be, so the share shrinks
TUNED = (
    "The validation cases chose the mirroring and postprocessing, so their scores are too high. "
    "Score the run again with autoseg_train --val."
)


def with_default_choices(
    card: ModelCard, training: Sequence[CaseFacts], may_mirror: bool
) -> ModelCard:
    """Mirroring and postprocessing as the plan and the training labels alone suggest."""
    if card.stitches_only:
        return replace(card, choices=Choices())
    small = median(prod(case.shape) for case in training) <= SMALL_SCAN_VOXELS
    mirror = may_mirror and small and bool(card.mirror_axes)
    limits = tuple(_speck_limits(card.labels, training))
    return replace(card, choices=Choices(mirror, remove_below_ml=limits))


def untuned(card: ModelCard) -> ModelCard:
    """`card` without any choice that its validation cases made, as they did in version 0.1."""
    choices = card.choices_before_validation or card.choices
    return replace(card, choices=choices, choices_before_validation=None)


def is_tuned(card: ModelCard) -> bool:
    return card.choices != untuned(card).choices


def _speck_limits(labels: Labels, training: Sequence[CaseFacts]) -> Iterator[tuple[int, float]]:
    """For each class that is one piece wherever it occurs, the ml below which a piece is not it."""
    if labels.has_regions or labels.ignore is not None:
        return
    for value in labels.values[1:]:
        cases = [case for case in training if value in case.voxels]
        if cases and all(_is_one_piece(case, value) for case in cases):
            share = SPECK_SHARE * min(1, len(cases) / ENOUGH_CASES)
            yield value, share * min(case.ml(value) for case in cases)


def _is_one_piece(case: CaseFacts, value: int) -> bool:
    largest = case.largest_component[value]
    return case.voxels[value] - largest <= min(STRAY_VOXELS, STRAY_SHARE * largest)
