"""Several methods' scores on the same cases, as one table."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.errors import InputError
from autoseg.evaluation.scores import METRICS, Score
from autoseg.evaluation.statistics import Patients, holm
from autoseg.evaluation.summary import metric_table, nanmean, nanstd


@dataclass(frozen=True)
class Cost:
    """Means over a method's folds. NaN where it was not measured."""

    parameters: float
    steps: float
    training_seconds: float
    seconds_per_volume: float
    seconds_per_slice: float

    @property
    def megabytes(self) -> float:
        """Of float32 weights, in units of 2**20 bytes."""
        return 4 * self.parameters / 2**20


@dataclass(frozen=True)
class Entry:
    """What one method scored. A case that several of its folds scored takes their mean."""

    method: str
    cost: Cost
    scores: Mapping[str, Sequence[Sequence[Score]]]  # case -> fold -> structure

    def table(self, cases: Sequence[str], metric: str) -> np.ndarray:
        return np.array([nanmean(metric_table(self.scores[case], metric)) for case in cases])


@dataclass(frozen=True)
class Estimate:
    mean: float
    std: float  # between cases
    low: float  # the 95% bootstrap interval of the mean
    high: float


@dataclass(frozen=True)
class Standing:
    method: str
    cost: Cost
    metrics: dict[str, Estimate]
    structure_dice: list[float]


@dataclass(frozen=True)
class PairedTest:
    metric: str
    first: str
    second: str
    difference: float  # of the means, first - second
    low: float
    high: float
    p: float
    p_holm: float  # over all pairs of methods, within the metric


@dataclass(frozen=True)
class Table:
    title: str
    cases: list[str]
    structures: list[str]
    rows: list[Standing]
    tests: list[PairedTest]
    notes: list[str]

    @property
    def ranked(self) -> list[Standing]:
        """By mean Dice, the best first."""
        return sorted(self.rows, key=lambda row: -np.nan_to_num(row.metrics["dice"].mean, nan=1))

    def p_holm(self, metric: str, *methods: str) -> float:
        tests = (t for t in self.tests if t.metric == metric and {t.first, t.second} == {*methods})
        return next((test.p_holm for test in tests), np.nan)


def tabulate(title: str, entries: Sequence[Entry], patients: Mapping[str, str]) -> Table:
    """Compare the methods on the cases that all of them have."""
    cases = sorted(set.intersection(*(set(entry.scores) for entry in entries)))
    counts = ", ".join(f"{entry.method} has {len(entry.scores)}" for entry in entries)
    if not cases:
        raise InputError(
            f"No held-out case is common to all methods ({counts}). Train them on the same fold, "
            "or name some of them with --methods."
        )
    _check_references(entries, cases)
    notes = []
    if any(len(entry.scores) > len(cases) for entry in entries):
        notes.append(f"The methods' cases differ ({counts}). The {len(cases)} in common are used.")
    units = Patients([(case in patients, patients.get(case, case)) for case in cases])
    rows = [
        Standing(entry.method, entry.cost, {}, nanmean(entry.table(cases, "dice")).tolist())
        for entry in entries
    ]
    tests = []
    for metric in METRICS:
        estimates, paired = _compare_metric(metric, entries, cases, units)
        tests += paired
        for row, estimate in zip(rows, estimates, strict=True):
            row.metrics[metric] = estimate
    structures = [score.name for score in entries[0].scores[cases[0]][0]]
    return Table(title, cases, structures, rows, tests, notes)


def _compare_metric(
    metric: str, entries: Sequence[Entry], cases: Sequence[str], units: Patients
) -> tuple[list[Estimate], list[PairedTest]]:
    tables = [entry.table(cases, metric) for entry in entries]
    means = [float(nanmean(nanmean(table))) for table in tables]
    resampled = [units.resampled_means(table) for table in tables]
    estimates = [
        Estimate(mean, nanstd(nanmean(table, axis=1)), *units.interval(draws))
        for mean, table, draws in zip(means, tables, resampled, strict=True)
    ]
    pairs = list(itertools.combinations(range(len(entries)), 2))
    perfect = 1.0 if METRICS[metric].is_share else 0.0
    p_values = [units.paired_p(tables[i], tables[j], perfect) for i, j in pairs]
    tests = [
        PairedTest(
            metric,
            entries[i].method,
            entries[j].method,
            means[i] - means[j],
            *units.interval(resampled[i] - resampled[j]),
            p,
            float(adjusted),
        )
        for (i, j), p, adjusted in zip(pairs, p_values, holm(p_values), strict=True)
    ]
    return estimates, tests


def _check_references(entries: Sequence[Entry], cases: Sequence[str]) -> None:
    """Label maps that were corrected between two runs would make their scores incomparable."""
    for entry, case in itertools.product(entries, cases):
        first = {score.label: score.reference_ml for score in entries[0].scores[case][0]}
        for fold in entry.scores[case]:
            own = {score.label: score.reference_ml for score in fold}
            if [*own] != [*first] or not np.allclose([*own.values()], [*first.values()]):
                raise InputError(
                    f"{entries[0].method} and {entry.method} were scored against different label "
                    f"maps of {case}. Validate the older run again with autoseg_train --val, or "
                    "leave it out with --methods."
                )
