"""Scoring predicted masks against references: metrics.csv, summary.json and report.html."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import Case, some
from autoseg.datasets.description import labels_by_value
from autoseg.datasets.labels import WHITE, Labels, Structure
from autoseg.datasets.segments import match_segments
from autoseg.errors import InputError
from autoseg.evaluation.references import find_labels, pair_cases
from autoseg.evaluation.report import draw_worst, is_report, write_report
from autoseg.evaluation.scores import (
    METRICS_FILE,
    TOLERANCE_MM,
    Score,
    is_scores,
    score_case,
    write_scores,
)
from autoseg.evaluation.summary import Summary, is_summary, summarise
from autoseg.evaluation.volumes import training_scans
from autoseg.processes import usable_cores
from autoseg.progress import log
from autoseg.records import write_json
from autoseg.threads import for_each
from autoseg.volumes.boxes import values_in
from autoseg.volumes.io import read_label_maps
from autoseg.volumes.volume import Volume

THREADS = min(4, usable_cores())  # each holds one case's two label maps
SUMMARY_FILE, REPORT_FILE = "summary.json", "report.html"


def evaluate(
    reference: str | Path,
    prediction: str | Path,
    output: str | Path,
    *,
    images: str | Path | None = None,
    labels: Labels | str | Path | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    only_predicted: bool = False,
    overwrite: bool = False,
) -> Summary:
    """Score a folder of masks against a folder of references, or one file against another.

    `labels` may be a dataset.json. It and `images` are looked for beside the references; without
    a dataset.json, the classes are the values found. `only_predicted` leaves out the references
    that have no prediction, which are refused otherwise. `overwrite` also replaces files in
    `output` that are not autoseg's scores.
    """
    if not 0 <= tolerance_mm < math.inf:
        raise InputError(f"The tolerance is {tolerance_mm} mm. Give a distance of 0 or more.")
    reference, prediction, output = Path(reference), Path(prediction), Path(output)
    if not overwrite and (foreign := _foreign_files(output)):
        raise InputError(
            f"{some(foreign)} in {output}: not what autoseg_evaluate writes. "
            "Choose another output, or add --overwrite to replace what is there."
        )
    cases, predictions, notes = pair_cases(reference, prediction, images, only_predicted)
    if seen := training_scans({case.name: predictions[case.name] for case in cases}):
        notes.append(
            f"The model was trained on {len(seen)} of these {len(cases)} scans, so their scores "
            f"say nothing about new ones: {some(seen)}."
        )
    for note in notes:
        log.info(note)
    if not isinstance(labels, Labels):
        labels = find_labels(reference, labels)
    masks = [path for case in cases for path in (case.label, predictions[case.name]) if path]
    segments, labels = match_segments(masks, labels)
    cases = [replace(case, segments=segments) for case in cases]
    labels = labels or _labels_found(cases, predictions, reference)
    title = f"{prediction.absolute().name} against {reference.absolute().name}"
    return evaluate_cases(
        cases,
        predictions,
        output,
        labels,
        title=title,
        notes=notes,
        tolerance_mm=tolerance_mm,
    )


def evaluate_cases(
    cases: Sequence[Case],
    predictions: Mapping[str, Path],
    output: Path,
    labels: Labels,
    *,
    title: str,
    log_file: Path | None = None,
    notes: Sequence[str] = (),
    tolerance_mm: float = TOLERANCE_MM,
) -> Summary:
    """Score the mask of each case against its label map. `log_file` adds a run's curves."""

    def score(case: Case) -> list[Score]:
        reference, prediction = _read_pair(case, predictions[case.name])
        maps = _declared_values(reference, labels), _declared_values(prediction, labels)
        return score_case(case.name, *maps, reference.affine, labels, tolerance_mm)

    cases = sorted(cases, key=lambda case: case.name)
    scores = for_each(cases, score, "Scoring", THREADS)
    summary = summarise(scores, tolerance_mm)
    # The report goes first, since it reads the scans and may still refuse one.
    write_report(
        output / REPORT_FILE,
        summary,
        scores,
        draw_worst(cases, predictions, scores, labels),
        title=title,
        log_file=log_file,
        notes=notes,
    )
    write_scores(output / METRICS_FILE, [score for case in scores for score in case])
    write_json(output / SUMMARY_FILE, summary)
    return summary


def _foreign_files(output: Path) -> list[str]:
    """The files that scoring would replace, except those that it wrote, by their content."""
    checks = {METRICS_FILE: is_scores, SUMMARY_FILE: is_summary, REPORT_FILE: is_report}
    return [n for n, is_own in checks.items() if (output / n).exists() and not is_own(output / n)]


def _read_pair(case: Case, prediction: Path) -> list[Volume]:
    assert case.label is not None
    return read_label_maps([case.label, prediction], segments=case.segments)


def _declared_values(label_map: Volume, labels: Labels) -> np.ndarray:
    values = labels.as_declared(label_map.data[0])
    if undeclared := sorted({*values_in(values)} - {*labels.values, labels.ignore}):
        raise InputError(
            f"{label_map.name} holds the values {some(undeclared)}, but the labels are "
            f"{some(labels.values)}. Correct the file, or give a dataset.json that declares them."
        )
    return values


def _labels_found(cases: Sequence[Case], predictions: Mapping[str, Path], source: Path) -> Labels:
    def values(case: Case) -> list[list[int]]:
        return [values_in(found.data[0]) for found in _read_pair(case, predictions[case.name])]

    pairs = for_each(cases, values, "Finding labels", THREADS)
    sides = [{value for one in side for value in one} for side in zip(*pairs, strict=True)]
    found = set.union(*sides)
    two_valued = all(len(one) <= 1 for pair in pairs for one in pair)
    if two_valued and len(found) == 2 and (found == {1, WHITE} or max(map(len, sides)) == 1):
        log.info(f"The masks are two-valued, so {some(found)} both count as the foreground.")
        return Labels((Structure("foreground", tuple(sorted(found))),), (min(found),))
    try:
        return labels_by_value(found)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
