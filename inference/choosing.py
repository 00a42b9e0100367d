"""Choosing mirroring and postprocessing from held-out cases, where they give evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from statistics import median

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.evaluation.metrics import dice_scores
from autoseg.evaluation.summary import mean_dice
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.inference.card import Choices, Groups, ModelCard
from autoseg.inference.postprocess import has_several_components, keep_largest
from autoseg.volumes.boxes import bounding_box

SMALL_GAIN = 0.0005  # of Dice; less is noise
CLEAR_GAIN = 0.01
FREE_SECONDS = 5  # a scan; mirroring that adds more must gain more, in proportion
SMALL_SCAN_VOXELS = 2**20  # eight passes over such a scan cost too little to matter
SINGLE_SHARE = 0.97  # a few label maps have stray voxels


@dataclass(frozen=True)
class Trial:
    """One raw mask's Dice, per structure, under each postprocessing that may be chosen."""

    prior: np.ndarray
    dice: np.ndarray  # (union's largest kept?, each structure's largest kept?, structures)
    several: np.ndarray  # whether the reference has several components: the union, each structure


def try_postprocessing(
    reference: np.ndarray, mask: np.ndarray, labels: Labels, prior: Groups
) -> Trial:
    box = bounding_box((reference != 0) | (mask != 0))
    reference, mask = reference[box], mask[box]
    union, *each = _candidates(labels)
    dice = [
        [dice_scores(reference, keep_largest(base, groups), labels) for groups in ((), tuple(each))]
        for base in (mask, keep_largest(mask, (union,)))
    ]
    return Trial(
        dice_scores(reference, keep_largest(mask, prior), labels),
        np.array(dice),
        np.array([has_several_components(reference, group) for group in (union, *each)]),
    )


def choose_largest(trials: Sequence[Trial], labels: Labels, prior: Groups) -> tuple[Groups, float]:
    """The groups that keep only their largest component, and the mean Dice that gives.

    As in nnU-Net, all foreground is tried as one, and then each structure.
    """
    union, *each = _candidates(labels)
    dice = np.stack([trial.dice for trial in trials])
    several = np.any([trial.several for trial in trials], axis=0)
    gains = _mean_gains(dice[:, 0, 0], dice[:, 1, 0])
    as_one = (
        union not in each
        and _is_worthwhile(gains.mean(), union in prior, several[0])
        and gains.min() >= (-SMALL_GAIN if union in prior else 0)
    )
    before, after = dice[:, int(as_one), 0], dice[:, int(as_one), 1]
    chosen = [
        _is_worthwhile(gain, group in prior, split)
        for gain, group, split in zip(_mean_gains(before, after), each, several[1:], strict=True)
    ]
    groups = [
        group for group, wanted in zip([union, *each], [as_one, *chosen], strict=True) if wanted
    ]
    return tuple(groups), mean_dice(list(np.where(chosen, after, before)))


def is_mirroring_worthwhile(gain: float, added_seconds: float, prior: bool) -> bool:
    """`added_seconds` is what mirroring adds to a scan."""
    if added_seconds > FREE_SECONDS:
        return gain > min(CLEAR_GAIN, SMALL_GAIN * added_seconds / FREE_SECONDS)
    return gain > (0 if prior else SMALL_GAIN)


def _candidates(labels: Labels) -> Groups:
    return (labels.values[1:], *(structure.values for structure in labels.structures))


def _mean_gains(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """From (cases, structures), in which NaN stands for a structure in neither mask."""
    means = [np.ma.masked_invalid(dice).mean(0).filled(np.nan) for dice in (before, after)]
    return np.nan_to_num(means[1] - means[0])


def _is_worthwhile(gain: float, is_prior: bool, has_several: bool) -> bool:
    if has_several:  # a second lesion that is erased costs more than Dice shows
        return gain > CLEAR_GAIN
    return gain > (-SMALL_GAIN if is_prior else 0)


def with_default_choices(
    card: ModelCard, training: Sequence[CaseFacts], may_mirror: bool
) -> ModelCard:
    """Mirroring and postprocessing as the plan and the training labels alone suggest."""
    small = median(prod(case.shape) for case in training) <= SMALL_SCAN_VOXELS
    mirror = may_mirror and small and bool(card.mirror_axes)
    return replace(card, choices=Choices(mirror, _single(card.labels, training)))


def _single(labels: Labels, training: Sequence[CaseFacts]) -> tuple[tuple[int, ...], ...]:
    """The classes that are one piece wherever they occur. A few cases prove nothing."""
    if labels.has_regions or labels.ignore is not None:
        return ()
    groups = []
    for value in labels.values[1:]:
        counts = [n for case in training if (n := case.components.get(value, 0))]
        if len(counts) >= 10 and counts.count(1) >= SINGLE_SHARE * len(counts):
            groups.append((value,))
    return tuple(groups)
