"""Faults that show only in the voxels, or only in the data set as a whole."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autoseg.datasets.cases import Case, some
from autoseg.datasets.dataset import Dataset
from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.channels import CT, bare_channel, channel_names
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.experiment_planning.fingerprint import Fingerprint, shape_at
from autoseg.experiment_planning.normalise import BYTE_MAX, lacks_hounsfield
from autoseg.experiment_planning.preprocess import size_fault
from autoseg.experiment_planning.ranges import explain, main_ranges, why_unlike
from autoseg.experiment_planning.splits import shared_patients
from autoseg.volumes.io import mask_fault

Pairs = Sequence[tuple[Case, CaseFacts]]


def dataset_faults(dataset: Dataset, fingerprint: Fingerprint) -> list[str]:
    if not fingerprint.cases:
        return []
    pairs = list(fingerprint.paired(dataset))
    names = channel_names(dataset.channel_names, fingerprint)
    faults = [
        *_channel_counts(pairs, len(names)),
        *_constant_scans(pairs, dataset),
        *_test_patients(dataset),
        *_strays(pairs, fingerprint, names),
        *_unwritable_masks(pairs, dataset.labels),
    ]
    if dataset.labels:
        faults += undeclared_labels(pairs, dataset.labels, dataset.folder / "dataset.json")
    all_read = len(fingerprint.cases) == len(dataset.train)
    if all_read and not any(facts.voxels for facts in fingerprint.cases.values()):
        folder = next(case.label.parent for case in dataset.train.values() if case.label)
        faults.append(
            f"Every label map in {folder} is all background, so there is nothing to learn. "
            "Check how they were exported."
        )
    return faults


def undeclared_labels(pairs: Pairs, labels: Labels, source: object) -> Iterator[str]:
    for case, facts in pairs:
        if undeclared := sorted(facts.voxels.keys() - labels.values):
            yield (
                f"{case.label} holds the label values {undeclared}, but {source} declares only "
                f'{list(labels.values)}. Add them under "labels", or correct the label map.'
            )


def oversized(pairs: Pairs, transpose: Sequence[int], spacing: Sequence[float | None]) -> list[str]:
    faults = (
        size_fault(case.images[0], shape_at(facts, transpose, spacing), spacing)
        for case, facts in pairs
    )
    return [fault for fault in faults if fault]


def preset_faults(dataset: Dataset, fingerprint: Fingerprint, preset: str) -> Iterator[str]:
    """A window in HU would make a nearly constant image of a scan that is windowed already."""
    for index, name in enumerate(channel_names(dataset.channel_names, fingerprint)):
        ranges = [facts.ranges[index] for facts in fingerprint.cases.values()]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        if name == CT and lacks_hounsfield(low) and high <= BYTE_MAX:
            yield (
                f"The preset {preset} has a window in Hounsfield units, but the scans of "
                f"{dataset.folder} range from {low:g} to {high:g}. Return them to HU, or plan "
                "without the preset."
            )


def _unwritable_masks(pairs: Pairs, labels: Labels | None) -> list[str]:
    values = labels.values if labels else {value for _, facts in pairs for value in facts.voxels}
    one_of_each = {case.images[0].suffix: case.images[0] for case, _ in pairs if case.label}
    return [fault for scan in one_of_each.values() if (fault := mask_fault(scan, values))]


def _channel_counts(pairs: Pairs, usual: int) -> Iterator[str]:
    for case, facts in pairs:
        if len(facts.ranges) != usual:
            yield (
                f"The case {case.name} has {len(facts.ranges)} channel(s) in {_files(case)}, with "
                f"the shape {(*facts.shape[::-1], len(facts.ranges))}, but most have {usual}. "
                "Give every case the same channels."
            )


def _constant_scans(pairs: Pairs, dataset: Dataset) -> Iterator[str]:
    for case, facts in pairs:
        if all(low == high for low, high in facts.ranges) and dataset.test.get(case.name) != case:
            values = " and ".join(f"{low:g}" for low, _ in facts.ranges)
            yield (
                f"Every voxel of {_files(case)} has the value {values}, so it shows nothing. "
                "Export the scan again, or remove the case."
            )


def _test_patients(dataset: Dataset) -> Iterator[str]:
    if shared := shared_patients(dataset, dataset.train, map(dataset.test_key, dataset.test)):
        yield (
            f'{dataset.folder / "dataset.json"}: by "patients", the training and the test cases '
            f"share a patient: {some(shared)}. Keep all of a patient's scans on one side."
        )


def _strays(pairs: Pairs, fingerprint: Fingerprint, names: Sequence[str]) -> Iterator[str]:
    """The scans that a model of the others would refuse."""
    cases = {name: f for name, f in fingerprint.cases.items() if len(f.ranges) == len(names)}
    if not cases:
        return
    whole = replace(fingerprint, cases=cases)
    channels = [bare_channel(name, index, whole) for index, name in enumerate(names)]
    scans = {case: facts.traits for case, facts in pairs if len(facts.ranges) == len(names)}
    known = main_ranges([f.traits for f in cases.values()], list(scans.values()), channels)
    reasons = {case: why_unlike(scan, known, channels) for case, scan in scans.items()}
    others = some((case.name for case in scans if not reasons[case]), 3)
    for case in filter(reasons.get, scans):
        yield (
            f"The case {case.name} ({_files(case)}) is far from the others ({others}). "
            f"{explain(reasons[case], 'those')} Or remove the case."
        )


def _files(case: Case) -> str:
    return " and ".join(map(str, case.images))
