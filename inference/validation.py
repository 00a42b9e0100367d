"""Scoring a trained model on held-out scans, through the predictor that its users get."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from autoseg import ranks
from autoseg.datasets.cases import Case
from autoseg.device import Hardware
from autoseg.errors import raise_faults
from autoseg.evaluation.evaluate import evaluate_cases
from autoseg.evaluation.summary import mean_dice
from autoseg.inference import choosing
from autoseg.inference.card import Choices, ModelCard
from autoseg.inference.estimate import estimate_seconds
from autoseg.inference.folder import Model, load_model
from autoseg.inference.layout import CARD
from autoseg.inference.pipeline import run_cases
from autoseg.inference.postprocess import keep_largest
from autoseg.inference.predictor import Predictor
from autoseg.records import write_json
from autoseg.volumes.io import mask_ending, read_channels, read_labels, write_like
from autoseg.volumes.volume import Volume

__all__ = ["estimate_seconds", "validate"]

# Raw masks wait on the disk until the choices are made, so that memory does not grow with them.
RAW_MASKS = ".raw_masks"


def validate(
    folder: Path,
    validation: Sequence[Case],
    test: Sequence[Case],
    hardware: Hardware,
    *,
    try_mirroring: bool,
) -> ModelCard:
    """Write validation/ and test/ in the model `folder`, and last its card's choices and scores.

    Without `try_mirroring`, mirroring stays as the card has it. Test cases choose nothing.
    "dice" is among the scores once this has ended; without validation cases it is None.
    """
    model = load_model(folder)
    prior = model.card.choices_before_validation or model.card.choices
    card = replace(
        model.card, choices=prior, choices_before_validation=prior, scores={"dice": None}
    )
    model = replace(model, card=card)
    if validation:
        card = _choose_and_score(folder, model, validation, hardware, try_mirroring)
    if test := [case for case in test if case.label is not None]:
        predictor = Predictor(replace(model, card=card), hardware)
        dice = _score_test(folder, predictor, card, test)
        card = replace(card, scores={**card.scores, "test_dice": dice})
    ranks.on_first(partial(write_json, folder / CARD, card))
    return card


@dataclass(frozen=True)
class _Pass:
    """What one way of mirroring made of one case."""

    seconds: float
    trial: choosing.Trial


def _choose_and_score(
    folder: Path, model: Model, cases: Sequence[Case], hardware: Hardware, try_mirroring: bool
) -> ModelCard:
    card, prior = model.card, model.card.choices
    ways = (False, True) if try_mirroring and card.mirror_axes else (prior.mirror,)
    predictors = {mirror: Predictor(model, hardware, mirror) for mirror in ways}
    passes = _predict_each_way(folder, predictors, card, cases)
    seconds = {mirror: float(np.mean([p.seconds for p in passes[mirror]])) for mirror in ways}
    trials = {mirror: [p.trial for p in passes[mirror]] for mirror in ways}
    best = {m: choosing.choose_largest(trials[m], card.labels, prior.keep_largest) for m in ways}
    mirror, notes = prior.mirror, []
    if len(ways) == 2:
        gain, added = best[True][1] - best[False][1], seconds[True] - seconds[False]
        mirror = choosing.is_mirroring_worthwhile(gain, added, prior.mirror)
        notes.append(f"Mirroring changes Dice by {gain:+.4f} and adds {added:.2f} s a scan.")
    card = replace(card, choices=Choices(mirror, best[mirror][0]))
    before = mean_dice([trial.prior for trial in trials[prior.mirror]])
    if card.choices != prior:
        notes.append(f"These cases picked the choices. Before that, Dice was {before:.4f}.")
    _finish_masks(folder, card.choices, cases)
    scores = {
        "dice": _report(folder, "validation", card, cases, notes),
        "dice_before_choices": _number(before),
        "seconds_per_volume": seconds[mirror],
    }
    return replace(card, scores=scores)


def _predict_each_way(
    folder: Path, predictors: dict[bool, Predictor], card: ModelCard, cases: Sequence[Case]
) -> dict[bool, list[_Pass]]:
    Masks = dict[bool, tuple[np.ndarray, float]]

    def work(volume: Volume) -> Masks:
        masks = {}
        for mirror, predictor in predictors.items():
            began = time.perf_counter()
            masks[mirror] = predictor.raw_mask(volume), time.perf_counter() - began
        return masks

    def write(case: Case, volume: Volume, masks: Masks) -> dict[bool, _Pass]:
        assert case.label is not None
        reference = read_labels(case.label, volume).data[0]
        passes = {}
        for mirror, (mask, seconds) in masks.items():
            write_like(mask, volume, _raw_path(folder, mirror, case))
            largest = card.choices.keep_largest
            trial = choosing.try_postprocessing(reference, mask, card.labels, largest)
            passes[mirror] = _Pass(seconds, trial)
        return passes

    results, faults = run_cases(cases, partial(_read, card), work, write, "Validating")
    raise_faults(faults)
    return {mirror: [result[mirror] for result in results] for mirror in predictors}


def _finish_masks(folder: Path, choices: Choices, cases: Sequence[Case]) -> None:
    def read(case: Case) -> Volume:
        return read_labels(_raw_path(folder, choices.mirror, case))

    def work(raw: Volume) -> np.ndarray:
        return keep_largest(raw.data[0], choices.keep_largest)

    write = partial(_write, folder / "validation")
    raise_faults(run_cases(cases, read, work, write, "Postprocessing").faults)
    ranks.on_first(partial(shutil.rmtree, folder / RAW_MASKS))


def _score_test(
    folder: Path, predictor: Predictor, card: ModelCard, cases: Sequence[Case]
) -> float | None:
    write = partial(_write, folder / "test")
    raise_faults(run_cases(cases, partial(_read, card), predictor.segment, write, "Testing").faults)
    return _report(folder, "test", card, cases, [])


def _report(
    folder: Path, part: str, card: ModelCard, cases: Sequence[Case], notes: list[str]
) -> float | None:
    made, log_file = card.provenance, folder / "log.jsonl"

    def evaluate() -> float | None:
        summary = evaluate_cases(
            cases,
            {case.name: _mask_path(folder / part, case) for case in cases},
            folder / part,
            card.labels,
            title=f"{made.dataset}: {made.trainer} {made.configuration}, fold {made.fold}, {part}",
            log_file=log_file if log_file.exists() else None,
            notes=[f"Predicted with {card.choices.describe()}.", *notes],
        )
        return _number(summary.dice)

    return ranks.on_first(evaluate)


def _number(dice: float | None) -> float | None:
    """Dice has no value if no structure is in any reference or mask."""
    return None if dice is None or np.isnan(dice) else float(dice)


def _read(card: ModelCard, case: Case) -> Volume:
    return read_channels(case.images, len(card.preprocessing.channels))


def _write(output: Path, case: Case, like: Volume, mask: np.ndarray) -> None:
    write_like(mask, like, _mask_path(output, case))


def _mask_path(output: Path, case: Case) -> Path:
    return output / f"{case.name}{mask_ending(case.images[0])}"


def _raw_path(folder: Path, mirror: bool, case: Case) -> Path:
    return _mask_path(folder / RAW_MASKS / ("mirrored" if mirror else "plain"), case)
