"""The finished runs of a data set, and the scores that their validation left behind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import Case, some
from autoseg.errors import InputError
from autoseg.evaluation.scores import METRICS_FILE, read_scores
from autoseg.evaluation.standings import Cost, Entry
from autoseg.evaluation.summary import by_case, nanmean
from autoseg.experiment_planning.planned import Planned
from autoseg.inference.card import ModelCard
from autoseg.inference.layout import finished_folds, read_card
from autoseg.volumes.io import mask_ending


@dataclass(frozen=True)
class Run:
    """One method: a folder of folds."""

    title: str
    folder: Path
    cards: dict[Path, ModelCard]  # by fold folder; only folds whose validation has ended

    @classmethod
    def read(cls, title: str, folder: Path) -> "Run":
        cards = {fold: read_card(fold) for fold in finished_folds(folder)}
        return cls(title, folder, {f: card for f, card in cards.items() if "dice" in card.scores})

    def cost(self, slices: float) -> Cost:
        """`slices` is their mean number in a volume."""
        figures = [
            (made.parameters, made.steps, made.seconds, card.scores.get("seconds_per_volume"))
            for card in self.cards.values()
            for made in [card.provenance]
        ]
        parameters, steps, training, volume = nanmean(np.array(figures, float)).tolist()
        return Cost(parameters, steps, training, volume, volume / slices)

    def scored(self, part: str, slices: float) -> "Scored":
        """`part` is "validation" or "test"."""
        key = "dice" if part == "validation" else "test_dice"
        folds = [f for f, card in self.cards.items() if key in card.scores and (f / part).is_dir()]
        return Scored.read(self, [fold / part for fold in folds], slices)


@dataclass(frozen=True)
class Scored:
    """A run's scores on one set of cases."""

    run: Run
    entry: Entry
    places: dict[str, Path]  # the folder of each case's mask; of several folds, the first

    @classmethod
    def read(cls, run: Run, folders: Sequence[Path], slices: float) -> "Scored":
        scores, places = defaultdict(list), {}
        for folder in reversed(folders):
            for case, found in by_case(read_scores(folder / METRICS_FILE)).items():
                scores[case].append(found)
                places[case] = folder
        return cls(run, Entry(run.title, run.cost(slices), dict(scores)), places)

    def mask(self, case: Case) -> Path:
        return self.places[case.name] / f"{case.name}{mask_ending(case.images[0])}"


def find_runs(results: Path, names: Sequence[str]) -> list[Run]:
    """The runs with those folder names, or all."""
    every = [Run.read(folder.name, folder) for folder in sorted(results.glob("*/"))]
    finished = {run.title: run for run in every if run.cards}
    if not finished:
        raise InputError(f"There is no finished run in {results}. Train one with autoseg_train.")
    if unknown := [name for name in names if name not in finished]:
        raise InputError(
            f"{results} has no finished run {some(unknown)}. Choose from: {', '.join(finished)}."
        )
    return [finished[name] for name in dict.fromkeys(names or finished)]


def mean_slices(planned: Planned) -> float:
    axis = planned.plan.transpose[0]
    return float(np.mean([facts.shape[axis] for facts in planned.fingerprint.cases.values()]))
