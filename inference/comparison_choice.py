"""Choosing the best run or pair of runs, with its mirroring and postprocessing, out of fold."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autoseg.datasets.cases import Case
from autoseg.device import Hardware
from autoseg.errors import raise_faults
from autoseg.evaluation.standings import Table
from autoseg.inference import choosing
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


@dataclass(frozen=True)
class Chosen:
    runs: list[Run]
    choices: Choices | None  # None: the models' own
    reasons: list[str]


@dataclass(frozen=True)
class _Outcome:
    choices: Choices
    dice: float
    seconds: float  # a scan


@dataclass(frozen=True)
class _Candidate:
    """One run or several. Each case goes to the folds that held it out."""

    members: Sequence[Scored]
    cases: Sequence[Case]
    hardware: Hardware

    @property
    def title(self) -> str:
        return " + ".join(member.run.title for member in self.members)

    @cached_property
    def prior(self) -> Choices:
        """What most folds chose, each on its own cases."""
        return vote([load_model(fold) for member in self.members for fold in member.run.cards])

    def attempt(self, mirror: bool) -> _Outcome:
        by_folds = defaultdict(list)
        for case in self.cases:
            by_folds[tuple(m.places[case.name].parent for m in self.members)].append(case)
        passes = []
        for folds, cases in by_folds.items():
            predictor = Predictor([load_model(fold) for fold in folds], self.hardware, mirror)
            passes += self._predict(predictor, cases, f"{self.title}, {folds[0].name}")
        seconds, trials = zip(*passes, strict=True)
        largest, dice = choosing.choose_largest(trials, predictor.labels, self.prior.keep_largest)
        return _Outcome(Choices(mirror, largest), dice, float(np.mean(seconds)))

    def settle(self, first: _Outcome) -> _Outcome:
        """`first`, or the other way of mirroring if that is the better buy."""
        if not any(card.mirror_axes for m in self.members for card in m.run.cards.values()):
            return first
        ways = {way.choices.mirror: way for way in (first, self.attempt(not first.choices.mirror))}
        gain, added = ways[True].dice - ways[False].dice, ways[True].seconds - ways[False].seconds
        return ways[choosing.is_mirroring_worthwhile(gain, added, self.prior.mirror)]

    def _predict(
        self, predictor: Predictor, cases: Sequence[Case], title: str
    ) -> list[tuple[float, choosing.Trial]]:
        prior = self.prior.keep_largest

        def read(case: Case) -> Volume:
            return read_channels(case.images, predictor.channels)

        def work(volume: Volume) -> tuple[np.ndarray, float]:
            began = time.perf_counter()
            return predictor.raw_mask(volume), time.perf_counter() - began

        def judge(
            case: Case, volume: Volume, made: tuple[np.ndarray, float]
        ) -> tuple[float, choosing.Trial]:
            assert case.label is not None
            reference = read_labels(case.label, volume).data[0]
            return made[1], choosing.try_postprocessing(reference, made[0], predictor.labels, prior)

        passes, faults = run_cases(cases, read, work, judge, title)
        raise_faults(faults)
        return passes


def choose(
    scored: Sequence[Scored], table: Table, cases: Mapping[str, Case], hardware: Hardware
) -> Chosen:
    """`table` compares `scored`. What a run's own validation settled is not predicted again."""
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
    tried = [(pair, pair.attempt(pair.prior.mirror)) for pair in pairs]
    reasons = [f"The ensemble {pair.title} has Dice {found.dice:.4f}." for pair, found in tried]
    if better := [item for item in tried if item[1].dice > best_dice + choosing.SMALL_GAIN]:
        winner, outcome = max(better, key=lambda item: item[1].dice)
    else:
        winner = _Candidate([best], [cases[name] for name in best.places], hardware)
        if len({card.choices for card in best.run.cards.values()}) == 1:
            return Chosen([best.run], winner.prior, reasons)
        outcome = winner.attempt(winner.prior.mirror)
    outcome = winner.settle(outcome)
    reasons.append(
        f"With choices made on all its {len(winner.cases)} cases, {winner.title} has Dice "
        f"{outcome.dice:.4f}. Those cases picked it, so that figure is a little high."
    )
    return Chosen([member.run for member in winner.members], outcome.choices, reasons)
