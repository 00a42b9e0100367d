"""report.html: the scores of one set of predictions, with the worst cases shown first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import Case
from autoseg.datasets.labels import Labels
from autoseg.evaluation.curves import draw_curves
from autoseg.evaluation.html import write_page
from autoseg.evaluation.overlays import draw_overlay, load_scene
from autoseg.evaluation.pictures import encode
from autoseg.evaluation.scores import METRICS, Score
from autoseg.evaluation.summary import Summary, metric_table, nanmean

MAX_OVERLAYS = 12
OVERLAY_VOXELS = 2**28  # each overlay reads its case again, so large scans get fewer
MAX_ROWS = 3000  # a browser sorts this many at once; metrics.csv has all


@dataclass(frozen=True)
class Overlay:
    score: Score  # of the case's worst structure, which is the one shown
    jpeg: bytes


def draw_worst(
    cases: Sequence[Case],
    predictions: Mapping[str, Path],
    scores: Sequence[Sequence[Score]],
    labels: Labels,
) -> list[Overlay]:
    """`scores` holds those of each case, in the order of `cases`."""
    dice = metric_table(scores, "dice")
    overlays, voxels = [], 0
    for index in worst_first(dice)[:MAX_OVERLAYS]:
        case, worst = cases[index], int(np.nanargmin(dice[index]))
        scene = load_scene(case, [predictions[case.name]], labels.structures[worst], labels)
        overlays.append(Overlay(scores[index][worst], encode(draw_overlay(scene), "jpeg")))
        voxels += scene.reference.size
        if voxels > OVERLAY_VOXELS:
            break
    return overlays


def worst_first(dice: np.ndarray) -> list[int]:
    """The rows of (cases, structures) by rising mean, without those that have nothing to show."""
    means = nanmean(dice, axis=1)
    return [int(row) for row in np.argsort(means, kind="stable") if not np.isnan(means[row])]


def write_report(
    path: Path,
    summary: Summary,
    scores: Sequence[Sequence[Score]],
    overlays: Sequence[Overlay],
    *,
    title: str,
    log_file: Path | None,
    notes: Sequence[str],
) -> None:
    dice = metric_table(scores, "dice")
    rows = [score for case in scores for score in case if not np.isnan(score.dice)]
    write_page(
        path,
        "report.html",
        title=title,
        notes=notes,
        summary=summary,
        metrics=METRICS,
        spread=[np.unique(column[~np.isnan(column)].round(3)) for column in dice.T],
        curves=draw_curves(log_file) if log_file else None,
        overlays=overlays,
        rows=sorted(rows, key=lambda score: score.dice)[:MAX_ROWS],
        row_count=len(rows),
    )


def is_report(path: Path) -> bool:
    """Whether `write_report` wrote `path`, which a phrase of its template shows."""
    return b"on each scan's own grid. Means are taken over cases" in path.read_bytes()
