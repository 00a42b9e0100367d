"""Choosing the best run or pair of runs, and whether it mirrors, out of fold."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from autoseg.datasets.cases import Case
from autoseg.device import Hardware
from autoseg.errors import raise_faults
from autoseg.evaluation.metrics import dice_scores
from autoseg.evaluation.standings import Table
from autoseg.evaluation.summary import mean_dice
from autoseg.inference.card import Choices
from autoseg.inference.comparison_runs import Run, Scored
from autoseg.inference.folder import load_model
from autoseg.inference.model import vote
from autoseg.inference.pipeline import run_cases
from autoseg.inference.predictor import Predictor
from autoseg.volumes.io import read_channels, read_labels
from autoseg.volumes.volume import Volume

TOP = 3  # runs whose pairs are tried
REACH = 0.05  # of Dice; a run further behind the best would only drag it down
SMALL_GAIN = 0.0005  # of Dice; less is noise
MIRRORING_SECONDS = 5  # a scan; mirroring that would add more is not tried


@dataclass(frozen=True)
class Chosen:
    runs: list[Run]
    choices: Choices | None  # None: the models' own
    reasons: list[str]


@dataclass(frozen=True)
class _Candidate:
    """One run or several. Each case goes to the folds that held it out."""

    members: Sequence[Scored]
    cases: Sequence[Case]
    hardware: Hardware
    known: dict[bool | None, float] = field(default_factory=dict)  # Dice, by mirroring

    @property
    def title(self) -> str:
        return " + ".join(member.run.title for member in self.members)

    def dice(self, mirror: bool | None = None) -> float:
        """Without `mirror`, the folds follow their own choices."""
        own = {card.choices.mirror for m in self.members for card in m.run.cards.values()}
        mirror = None if own == {mirror} else mirror
        if mirror not in self.known:
            by_folds = defaultdict(list)
            for case in self.cases:
                by_folds[tuple(m.places[case.name].parent for m in self.members)].append(case)
            scores = []
            for folds, cases in by_folds.items():
                predictor = Predictor([load_model(fold) for fold in folds], self.hardware, mirror)
                scores += _score(predictor, cases, f"{self.title}, {folds[0].name}")
            self.known[mirror] = mean_dice(scores)
        return self.known[mirror]

    def choices(self) -> Choices | None:
        """The folds' own, with mirroring as the cases favour. None if that was not tried."""
        folds = {fold: card for m in self.members for fold, card in m.run.cards.items()}
        added = max(
            (card.scores.get("seconds_per_volume") or 0)
            * (2 ** len(card.mirror_axes) - 1)
            * (not card.choices.mirror)
            for card in folds.values()
        )
        if added > MIRRORING_SECONDS or not any(card.mirror_axes for card in folds.values()):
            return None
        own = vote([load_model(fold) for fold in folds])
        gain = self.dice(mirror=True) - self.dice(mirror=False)
        return replace(own, mirror=gain > (0 if own.mirror else SMALL_GAIN))


def _score(predictor: Predictor, cases: Sequence[Case], title: str) -> list[np.ndarray]:
    def read(case: Case) -> Volume:
        return read_channels(case.images, predictor.channels)

    def judge(case: Case, volume: Volume, mask: np.ndarray) -> np.ndarray:
        assert case.label is not None
        drawn = read_labels(case.label, volume, case.segments)
        reference = predictor.labels.as_declared(drawn.data[0])
        return dice_scores(reference, mask, predictor.labels)

    scores, faults = run_cases(cases, read, predictor.mask, judge, title)
    raise_faults(faults)
    return scores


def choose(
    scored: Sequence[Scored], table: Table, cases: Mapping[str, Case], hardware: Hardware
) -> Chosen:
    """`table` compares `scored`. The Dice of a choice made here is not reported."""
    by_title = {member.run.title: member for member in scored}
    best, best_dice = by_title[table.ranked[0].method], table.ranked[0].metrics["dice"].mean
    near = [r for r in table.ranked[:TOP] if r.metrics["dice"].mean >= best_dice - REACH]
    common = [cases[name] for name in table.cases]
    # In a pair each network counts once, so its members need equally many folds.
    pairs = [
        _Candidate(pair, common, hardware)
        for pair in itertools.combinations([by_title[row.method] for row in near], 2)
        if len(pair[0].run.cards) == len(pair[1].run.cards)
    ]
    reasons = [f"The ensemble {pair.title} has Dice {pair.dice():.4f}." for pair in pairs]
    better = [pair for pair in pairs if pair.dice() > best_dice + SMALL_GAIN]
    alone = _Candidate([best], common, hardware, {None: best_dice})
    winner = max(better, key=_Candidate.dice, default=alone)
    return Chosen([member.run for member in winner.members], winner.choices(), reasons)
