"""Scoring predicted masks against references: metrics.csv, summary.json and report.html."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoseg.datasets.cases import Case, some
from autoseg.datasets.description import labels_by_value
from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.evaluation.references import find_labels, pair_cases
from autoseg.evaluation.report import draw_worst, write_report
from autoseg.evaluation.scores import METRICS_FILE, TOLERANCE_MM, Score, score_case, write_scores
from autoseg.evaluation.summary import Summary, summarise
from autoseg.processes import usable_cores
from autoseg.progress import log
from autoseg.records import write_json
from autoseg.threads import for_each
from autoseg.volumes.boxes import values_in
from autoseg.volumes.io import read_labels
from autoseg.volumes.volume import Volume

THREADS = min(4, usable_cores())  # each holds one case's two label maps


def evaluate(
    reference: str | Path,
    prediction: str | Path,
    output: str | Path,
    *,
    images: str | Path | None = None,
    labels: Labels | str | Path | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    only_predicted: bool = False,
) -> Summary:
    """Score a folder of masks against a folder of references, or one file against another.

    `labels` may be a dataset.json. It and `images` are looked for beside the references; without
    a dataset.json, the classes are the values found. `only_predicted` leaves out the references
    that have no prediction, which are refused otherwise.
    """
    if not 0 <= tolerance_mm < math.inf:
        raise InputError(f"The tolerance is {tolerance_mm} mm. Give a distance of 0 or more.")
    reference, prediction = Path(reference), Path(prediction)
    cases, predictions, notes = pair_cases(reference, prediction, images, only_predicted)
    for note in notes:
        log.info(note)
    if not isinstance(labels, Labels):
        labels = find_labels(reference, labels) or _labels_found(cases, predictions, reference)
    title = f"{prediction.absolute().name} against {reference.absolute().name}"
    return evaluate_cases(
        cases,
        predictions,
        Path(output),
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
        for label_map in (reference, prediction):
            _check_values(label_map, labels)
        maps = reference.data[0], prediction.data[0]
        return score_case(case.name, *maps, reference.affine, labels, tolerance_mm)

    cases = sorted(cases, key=lambda case: case.name)
    scores = for_each(cases, score, "Scoring", THREADS)
    summary = summarise(scores, tolerance_mm)
    # The report goes first, since it reads the scans and may still refuse one.
    write_report(
        output / "report.html",
        summary,
        scores,
        draw_worst(cases, predictions, scores, labels),
        title=title,
        log_file=log_file,
        notes=notes,
    )
    write_scores(output / METRICS_FILE, [score for case in scores for score in case])
    write_json(output / "summary.json", summary)
    return summary


def _read_pair(case: Case, prediction: Path) -> tuple[Volume, Volume]:
    assert case.label is not None
    reference = read_labels(case.label)
    return reference, read_labels(prediction, reference)


def _check_values(label_map: Volume, labels: Labels) -> None:
    if undeclared := sorted({*values_in(label_map.data[0])} - {*labels.values, labels.ignore}):
        raise InputError(
            f"{label_map.name} holds the values {some(undeclared)}, but the labels are "
            f"{some(labels.values)}. Correct the file, or give a dataset.json that declares them."
        )


def _labels_found(cases: Sequence[Case], predictions: Mapping[str, Path], source: Path) -> Labels:
    def values(case: Case) -> list[int]:
        return [
            v
            for found in _read_pair(case, predictions[case.name])
            for v in values_in(found.data[0])
        ]

    found = [value for case in for_each(cases, values, "Finding labels", THREADS) for value in case]
    try:
        return labels_by_value(found)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
