"""Every metric of one structure in one case: a row of metrics.csv."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.evaluation.distances import Grid, distances
from autoseg.evaluation.masks import structure_cuts
from autoseg.evaluation.metrics import lesions, overlap
from autoseg.evaluation.tables import read_csv, write_csv
from autoseg.records import parse
from autoseg.volumes.volume import Volume

METRICS_FILE = "metrics.csv"
TOLERANCE_MM = 3.0


class Metric(NamedTuple):
    title: str
    is_share: bool  # from 0 to 1, and higher is better; otherwise mm, and lower is better

    @property
    def heading(self) -> str:
        return self.title if self.is_share else f"{self.title} (mm)"

    @property
    def digits(self) -> int:
        return 3 if self.is_share else 2


METRICS = {
    "dice": Metric("Dice", True),
    "jaccard": Metric("Jaccard", True),
    "nsd": Metric("NSD", True),
    "adb": Metric("ADB", False),
    "asd": Metric("ASD", False),
    "hd": Metric("HD", False),
    "hd95": Metric("HD95", False),
    "avd": Metric("AVD", False),
    "precision": Metric("Precision", True),
    "recall": Metric("Recall", True),
}


@dataclass(frozen=True, kw_only=True)
class Score:
    """The metrics are NaN where the structure is in neither mask."""

    case: str
    label: str  # the value; for a region, its values joined by +
    dice: float = math.nan
    jaccard: float = math.nan
    nsd: float = math.nan
    adb: float = math.nan
    asd: float = math.nan
    hd: float = math.nan
    hd95: float = math.nan
    avd: float = math.nan
    precision: float = math.nan
    recall: float = math.nan
    reference_ml: float
    prediction_ml: float
    lesions_found: int
    lesions_missed: int
    lesions_false: int
    name: str


def score_case(
    name: str,
    reference: np.ndarray,
    prediction: np.ndarray,
    affine: np.ndarray,
    labels: Labels,
    tolerance_mm: float = TOLERANCE_MM,
) -> list[Score]:
    """A score for each structure, from two (Z, Y, X) maps of label values on one grid."""
    grid = Grid(affine[:3, :3], reference.shape)
    voxel_ml = Volume(reference[None], affine).voxel_ml
    cuts = structure_cuts([reference, prediction], labels)
    return [
        Score(
            case=name,
            label=structure.label,
            name=structure.name,
            reference_ml=int(np.count_nonzero(true)) * voxel_ml,
            prediction_ml=int(np.count_nonzero(predicted)) * voxel_ml,
            **overlap(true, predicted)._asdict(),
            **distances(cut, grid, tolerance_mm)._asdict(),
            **lesions(true, predicted)._asdict(),
        )
        for structure, cut in zip(labels.structures, cuts, strict=True)
        for true, predicted in [cut.masks]
    ]


def write_scores(path: Path, scores: Sequence[Score]) -> None:
    write_csv(path, [vars(score) for score in scores])


def read_scores(path: Path) -> list[Score]:
    rows = [{key: cell for key, cell in row.items() if cell} for row in read_csv(path)]
    return parse(list[Score], rows, path)


def is_scores(path: Path) -> bool:
    """Whether `path` has the columns of `write_scores`, and no others."""
    with path.open(encoding="utf-8", errors="replace") as stream:
        return stream.readline().strip().split(",") == [field.name for field in fields(Score)]
