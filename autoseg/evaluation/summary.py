"""Means over cases and then over structures, leaving out structures that are in neither mask."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from autoseg.errors import InputError
from autoseg.evaluation.scores import METRICS, Score
from autoseg.records import read_json


@dataclass(frozen=True)
class StructureSummary:
    label: str
    name: str
    cases: int  # those in the means
    absent: int  # those left out, since neither mask holds the structure
    mean: dict[str, float]
    std: dict[str, float]
    lesions_found: int
    lesions_missed: int
    lesions_false: int


@dataclass(frozen=True)
class Summary:
    """The content of summary.json."""

    cases: int
    tolerance_mm: float  # of the NSD
    mean: dict[str, float]
    structures: tuple[StructureSummary, ...]

    @property
    def dice(self) -> float:
        return self.mean["dice"]

    def __str__(self) -> str:
        return (
            f"Cases: {self.cases}. Mean Dice {self.dice:.4f}, NSD {self.mean['nsd']:.4f} at "
            f"{self.tolerance_mm:g} mm, HD95 {self.mean['hd95']:.2f} mm."
        )


def is_summary(path: Path) -> bool:
    try:
        data = read_json(path)
    except InputError:
        return False
    return isinstance(data, dict) and data.keys() == {field.name for field in fields(Summary)}


def nanmean(values: ArrayLike, axis: int = 0) -> np.ndarray:
    """np.nanmean without its warning where all values are NaN."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)


def nanstd(values: np.ndarray) -> float:
    """The sample standard deviation; NaN with fewer than two values."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan


def mean_dice(per_case: Iterable[np.ndarray]) -> float:
    """The mean of several cases' `dice_scores`, as `Summary.dice` takes it."""
    return float(nanmean(nanmean(list(per_case))))


def by_case(scores: Iterable[Score]) -> dict[str, list[Score]]:
    grouped = defaultdict(list)
    for score in scores:
        grouped[score.case].append(score)
    return dict(grouped)


def metric_table(cases: Iterable[Sequence[Score]], metric: str) -> np.ndarray:
    """One metric as (cases, structures)."""
    return np.array([[getattr(score, metric) for score in case] for case in cases])


def summarise(cases: Sequence[Sequence[Score]], tolerance_mm: float) -> Summary:
    """`cases` holds what `score_case` gave for each."""
    structures = tuple(_summarise_structure(scores) for scores in zip(*cases, strict=True))
    mean = {key: float(nanmean([s.mean[key] for s in structures])) for key in METRICS}
    return Summary(len(cases), tolerance_mm, mean, structures)


def _summarise_structure(scores: Sequence[Score]) -> StructureSummary:
    values = {key: metric_table([scores], key)[0] for key in METRICS}
    absent = int(np.isnan(values["dice"]).sum())
    return StructureSummary(
        label=scores[0].label,
        name=scores[0].name,
        cases=len(scores) - absent,
        absent=absent,
        mean={key: float(nanmean(column)) for key, column in values.items()},
        std={key: nanstd(column) for key, column in values.items()},
        lesions_found=sum(score.lesions_found for score in scores),
        lesions_missed=sum(score.lesions_missed for score in scores),
        lesions_false=sum(score.lesions_false for score in scores),
    )
