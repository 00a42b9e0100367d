"""Scoring one data set's runs on the labelled scans of another."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from autoseg import ranks
from autoseg.datasets.cases import some
from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.evaluation.evaluate import evaluate_cases
from autoseg.experiment_planning.planned import Planned
from autoseg.inference.comparison_runs import Run, Scored
from autoseg.inference.predict import predict


def score_on(
    runs: Sequence[Run], other: Planned, folder: Path, slices: float, device: str | None
) -> list[Scored]:
    """Each run predicts as autoseg_predict would, with all its folds, into `folder`/<run>.

    Masks that the same model made earlier are kept.
    """
    for run in runs:
        _check(run, other)
    cases, scored = list(other.dataset.train.values()), []
    for run in runs:
        output = folder / run.folder.name
        masks = predict(other.dataset.folder / "imagesTr", output, models=run.folder, device=device)
        if missing := [case.name for case in cases if case.name not in masks]:
            raise InputError(
                f"{other.dataset.folder / 'imagesTr'} has no scan named {some(missing)}. Use "
                "autoseg_predict and autoseg_evaluate for scans that lie elsewhere."
            )
        title = f"{run.title} on {other.dataset.name}"
        ranks.on_first(
            partial(evaluate_cases, cases, masks, output, other.plan.labels, title=title)
        )
        scored.append(Scored.read(run, [output], slices))
    return scored


def check_same_labels(source: str | Path, labels: Labels, other: Planned) -> None:
    """Values must agree. Names may differ, as `infection` and `lesion` do, but not be swapped."""
    ours, theirs = (
        {s.name.casefold(): s.values for s in side.structures}
        for side in (labels, other.plan.labels)
    )
    swapped = any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys())
    if swapped or sorted(ours.values()) != sorted(theirs.values()):
        raise InputError(
            f"{source} has the labels {ours}, but {other.dataset.name} has {theirs}. Give the "
            "same structures the same values in both."
        )


def _check(run: Run, other: Planned) -> None:
    for fold, card in run.cards.items():
        check_same_labels(fold, card.labels, other)
        known = set(card.provenance.trained_on)
        if seen := [
            name for name, facts in other.fingerprint.cases.items() if facts.digest in known
        ]:
            raise InputError(
                f"{fold} was trained on {some(seen)} of {other.dataset.name}, so its scores there "
                "would flatter it. Score it on a data set without those scans."
            )
