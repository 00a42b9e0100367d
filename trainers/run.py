"""`train`, the function behind autoseg_train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autoseg import ranks
from autoseg.datasets.cases import some
from autoseg.datasets.dataset import load_dataset
from autoseg.errors import InputError
from autoseg.evaluation.evaluate import evaluate_cases
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.splits import (
    SPLITS,
    shared_patients,
    split_faults,
    without_test_patients,
)
from autoseg.inference.card import ModelCard
from autoseg.inference.choosing import TUNED, is_tuned
from autoseg.inference.layout import read_card
from autoseg.progress import log
from autoseg.trainers import spread
from autoseg.trainers.fold import Fold
from autoseg.trainers.identity import end_command, stored_cases
from autoseg.trainers.request import Request, make_request
from autoseg.trainers.roles import assign_roles, cases, check_unchanged
from autoseg.volumes.io import mask_ending


@dataclass(frozen=True)
class Trained:
    folder: Path  # a fold's model folder; for cv, the run's folder of folds
    cards: dict[str, ModelCard]  # by fold
    dice: float | None  # over all validation cases; None if there are none
    report: Path | None

    def describe(self) -> str:
        titles = {"dice": "validation Dice", "test_dice": "test Dice"}
        lines = []
        for fold, card in self.cards.items():
            scores = [
                f"{t} {s:.4f}" for k, t in titles.items() if (s := card.scores.get(k)) is not None
            ]
            lines.append(f"Fold {fold}: {', '.join(scores) or 'no cases were held out'}.")
        if any(map(is_tuned, self.cards.values())):
            lines.append(TUNED)
        if len(self.cards) > 1 and self.dice is not None:
            lines.append(f"Cross-validation Dice {self.dice:.4f}.")
        return "\n".join(lines + ([f"Report: {self.report}"] if self.report else []))


def train(
    dataset: str | int | Path,
    configuration: str = "3d",
    trainer: str = "Auto",
    fold: int | str = 0,
    *,
    root: str | Path | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    labelled: int | None = None,
    start_from: str | Path | None = None,
    name: str | None = None,
    validate_again: bool = False,
    overwrite: bool = False,
    slurm: Mapping[str, Any] | None = None,
    started: float | None = None,
) -> Trained:
    """Train and validate a fold, "all" or "cv". A stopped run resumes; a finished one is kept.

    `time` is text such as "10m", or seconds, for each fold. It counts from `started`, a
    time.monotonic(), or else from now. `slurm` holds submitit's options, and may be empty.
    """
    request = make_request(
        load_planned(dataset, root),
        configuration,
        trainer,
        settings or {},
        time,
        steps,
        seed=seed,
        device=device,
        labelled=labelled,
        start_from=None if start_from is None else Path(start_from).resolve(),
        name=name,
        validate_again=validate_again,
        overwrite=overwrite,
    )
    folds = request.folds(fold)
    request = _with_patients_apart(request, folds)
    gpus = torch.cuda.device_count() if device in (None, "cuda") and ranks.world_size() == 1 else 0
    if slurm is not None:
        spread.wait_for(spread.submit(request, folds, slurm))
    elif min(gpus, len(folds)) > 1:
        spread.on_devices(request, folds, [f"cuda:{i}" for i in range(min(gpus, len(folds)))])
    else:
        for each in folds:
            Fold(request, each, started if each == folds[0] else None).run()
    run = request.run_folder()
    folders = {each: run / f"fold_{each}" for each in folds}
    cards = {each: read_card(folder) for each, folder in folders.items()}
    folder = run if fold == "cv" else folders[str(fold)]
    if all(card.scores.get("dice") is None for card in cards.values()):
        dice, report = None, None
    elif fold == "cv":
        dice = ranks.on_first(partial(_sum_up, request, folds))
        report = run / "cross_validation" / "report.html"
    else:
        dice, report = cards[str(fold)].scores["dice"], folder / "validation" / "report.html"
    ranks.on_first(partial(end_command, folders.values()))
    return Trained(folder, cards, dice, report)


def _with_patients_apart(request: Request, folds: Sequence[str]) -> Request:
    """Refuse splits that part a patient's scans. Only folds that were begun so may carry on."""
    planned, dataset = request.planned, request.planned.dataset
    tested = [*map(dataset.test_key, dataset.test)]
    folders = [request.run_folder() / f"fold_{fold}" for fold in folds]
    begun = {} if request.overwrite else {folder: stored_cases(folder) for folder in folders}
    leaks = {
        folder: shared_patients(dataset, trained, [*validated, *tested])
        | shared_patients(dataset, validated, tested)
        for folder, (trained, validated) in begun.items()
    }
    if any(leaks.values()) and all(trained for trained, _ in begun.values()):
        for folder in filter(leaks.get, leaks):
            log.warning(
                f"{folder} was begun with a patient on both sides, so its scores are too high: "
                f"{some(leaks[folder], 4)}. For sound ones, plan and train again with --overwrite."
            )
        return replace(request, planned=replace(planned, dataset=load_dataset(dataset.folder)))
    if folds != ["all"]:
        faults = split_faults(planned.splits, dataset, planned.folder / SPLITS, complete=True)
        if faults:
            raise InputError(f"{faults[0]} autoseg_plan_and_preprocess draws the folds anew.")
    if out := dataset.train.keys() - without_test_patients(dataset, dataset.train):
        log.info(f"Left out, since a test case has the same scan or patient: {some(out)}.")
    return request


def _sum_up(request: Request, folds: Sequence[str]) -> float | None:
    planned, run = request.planned, request.run_folder()
    held_out = {
        case: run / f"fold_{fold}" / "validation"
        for fold in folds
        for case in cases(assign_roles(planned, fold, request.labelled).validation)
    }
    check_unchanged(planned, held_out)
    masks = {c.name: at / f"{c.name}{mask_ending(c.images[0])}" for c, at in held_out.items()}
    title = f"{planned.plan.dataset}: {run.name}, {len(folds)} folds"
    output = run / "cross_validation"
    return evaluate_cases(list(held_out), masks, output, planned.plan.labels, title=title).dice
