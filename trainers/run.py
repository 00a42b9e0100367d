"""`train`, the function behind autoseg_train."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autoseg import ranks
from autoseg.evaluation.evaluate import evaluate_cases
from autoseg.experiment_planning.planned import load_planned
from autoseg.inference.card import ModelCard
from autoseg.inference.layout import read_card
from autoseg.trainers import spread
from autoseg.trainers.fold import Fold
from autoseg.trainers.identity import end_command
from autoseg.trainers.request import Request, make_request
from autoseg.volumes.io import mask_ending


@dataclass(frozen=True)
class Trained:
    folder: Path  # a fold's model folder; for cv, the run's folder of folds
    cards: dict[str, ModelCard]  # by fold
    dice: float | None  # over all validation cases; None if there are none
    report: Path | None

    def describe(self) -> str:
        titles = {
            "dice": "validation Dice",
            "dice_before_choices": "before these cases chose mirroring and postprocessing",
            "test_dice": "test Dice",
        }
        lines = []
        for fold, card in self.cards.items():
            scores = [
                f"{t} {s:.4f}" for k, t in titles.items() if (s := card.scores.get(k)) is not None
            ]
            lines.append(f"Fold {fold}: {', '.join(scores) or 'no cases were held out'}.")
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
    if fold == "all" or not any(request.planned.splits[int(each)].val for each in folds):
        dice, report = None, None
    elif fold == "cv":
        dice = ranks.on_first(partial(_sum_up, request, folds))
        report = run / "cross_validation" / "report.html"
    else:
        dice, report = cards[str(fold)].scores["dice"], folder / "validation" / "report.html"
    ranks.on_first(partial(end_command, folders.values()))
    return Trained(folder, cards, dice, report)


def _sum_up(request: Request, folds: Sequence[str]) -> float | None:
    planned, run = request.planned, request.run_folder()
    held_out = {
        planned.dataset.train[name]: run / f"fold_{fold}" / "validation"
        for fold in folds
        for name in planned.splits[int(fold)].val
    }
    masks = {c.name: at / f"{c.name}{mask_ending(c.images[0])}" for c, at in held_out.items()}
    title = f"{planned.plan.dataset}: {run.name}, {len(folds)} folds"
    output = run / "cross_validation"
    return evaluate_cases(list(held_out), masks, output, planned.plan.labels, title=title).dice
