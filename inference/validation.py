"""Scoring a trained model on held-out scans, through the predictor that its users get."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from autoseg import ranks
from autoseg.datasets.cases import Case, some
from autoseg.device import Hardware
from autoseg.errors import InputError, raise_faults
from autoseg.evaluation.evaluate import evaluate_cases
from autoseg.experiment_planning.scans import content
from autoseg.inference.card import ModelCard
from autoseg.inference.choosing import untuned
from autoseg.inference.estimate import estimate_seconds
from autoseg.inference.folder import load_model
from autoseg.inference.layout import CARD
from autoseg.inference.pipeline import run_cases
from autoseg.inference.predictor import Predictor
from autoseg.records import write_json
from autoseg.volumes.io import mask_ending, read_channels, write_like
from autoseg.volumes.volume import Volume

__all__ = ["estimate_seconds", "validate"]


def validate(
    folder: Path,
    validation: Sequence[Case],
    test: Sequence[Case],
    hardware: Hardware,
    *,
    try_mirroring: bool,
) -> ModelCard:
    """Write validation/ and test/ in the model `folder`, and last its card's scores.

    `try_mirroring` says that there is time to mirror the validation scans, and then the model
    mirrors from here on. "dice" is among the scores once this has ended; without validation cases
    it is None.
    """
    contents = {case: content(case) for case in (*validation, *test)}
    model = load_model(folder)
    card = untuned(model.card)
    if try_mirroring and validation and card.mirror_axes:
        card = replace(card, choices=replace(card.choices, mirror=True))
    predictor = Predictor(replace(model, card=card), hardware)
    scores: dict[str, float | None] = {"dice": None}
    if validation:
        seconds = _predict(predictor, validation, folder / "validation", "Validating")
        dice = _report(folder, "validation", card, validation)
        # Programs read the second key for a Dice that no held-out label has raised.
        scores = {"dice": dice, "dice_before_choices": dice, "seconds_per_volume": seconds}
    if test := [case for case in test if case.label is not None]:
        _predict(predictor, test, folder / "test", "Testing")
        scores["test_dice"] = _report(folder, "test", card, test)
    card = replace(card, scores=scores)

    def finish() -> None:
        if changed := [case.name for case in contents if content(case) != contents[case]]:
            raise InputError(
                f"The files of {some(changed)} changed while they were scored. The model in "
                f"{folder} is saved; score it with autoseg_train --val."
            )
        write_json(folder / CARD, card)

    ranks.on_first(finish)
    return card


def _predict(predictor: Predictor, cases: Sequence[Case], output: Path, title: str) -> float:
    """Returns the mean seconds for a scan."""

    def read(case: Case) -> Volume:
        return read_channels(case.images, predictor.channels)

    def work(volume: Volume) -> tuple[np.ndarray, float]:
        began = time.perf_counter()
        return predictor.raw_mask(volume), time.perf_counter() - began

    def write(case: Case, volume: Volume, made: tuple[np.ndarray, float]) -> float:
        mask, seconds = made
        write_like(predictor.postprocess(mask, volume), volume, _mask_path(output, case))
        return seconds

    times, faults = run_cases(cases, read, work, write, title)
    raise_faults(faults)
    return fmean(times)


def _report(folder: Path, part: str, card: ModelCard, cases: Sequence[Case]) -> float | None:
    """The Dice, which has no value if no structure is in any reference or mask."""
    made, log_file = card.provenance, folder / "log.jsonl"

    def evaluate() -> float | None:
        summary = evaluate_cases(
            cases,
            {case.name: _mask_path(folder / part, case) for case in cases},
            folder / part,
            card.labels,
            title=f"{made.dataset}: {made.trainer} {made.configuration}, fold {made.fold}, {part}",
            log_file=log_file if log_file.exists() else None,
            notes=[f"Predicted with {card.choices.describe()}."],
        )
        return None if np.isnan(summary.dice) else summary.dice

    return ranks.on_first(evaluate)


def _mask_path(output: Path, case: Case) -> Path:
    return output / f"{case.name}{mask_ending(case.images[0])}"
