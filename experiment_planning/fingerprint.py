"""The facts of every case of a data set. Only files that have changed are read again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from pydantic_core import to_json

from autoseg.datasets.cases import Case
from autoseg.datasets.dataset import Dataset
from autoseg.datasets.description import labels_by_value
from autoseg.errors import InputError
from autoseg.experiment_planning.facts import CaseFacts, measure
from autoseg.experiment_planning.preprocess import spacing_after
from autoseg.experiment_planning.workers import Workers
from autoseg.files import write_text
from autoseg.records import Record, read_record
from autoseg.volumes.resample import resampled_shape

FINGERPRINT = "fingerprint.json"


@dataclass(frozen=True, kw_only=True)
class Fingerprint(Record):
    format_version: Literal[1] = 1
    declared: tuple[int | None, int | None] = (None, None)  # channels and ignore label, as read
    cases: dict[str, CaseFacts] = field(default_factory=dict)
    unlabelled: dict[str, CaseFacts] = field(default_factory=dict)
    test: dict[str, CaseFacts] = field(default_factory=dict)
    checksum: str = field(default="", compare=False)  # of the rest, when stored

    def groups(self) -> tuple[dict[str, CaseFacts], ...]:
        """In the order of `case_groups`."""
        return self.cases, self.unlabelled, self.test

    def paired(self, dataset: Dataset) -> Iterator[tuple[Case, CaseFacts]]:
        for cases, group in zip(case_groups(dataset), self.groups(), strict=True):
            yield from ((cases[name], facts) for name, facts in group.items())

    def as_declared(self, dataset: Dataset) -> "Fingerprint":
        """With the facts of two-valued masks under the value of the only class."""
        labels = dataset.labels or labels_by_value([1])
        alias, value = labels.alias, labels.values[1]
        found = {tuple(facts.voxels) for facts in self.cases.values()} - {()}
        if dataset.labels is None and found != {(value,), (alias,)}:
            return self

        def renamed(facts: CaseFacts) -> CaseFacts:
            if len(facts.voxels) != 1 or not labels.is_alias(stored := min(facts.voxels)):
                return facts
            parts: dict[str, Any] = {
                key: {value: part[stored]}
                for key, part in vars(facts).items()
                if isinstance(part, dict) and stored in part
            }
            return replace(facts, **parts)

        cases, test = ({n: renamed(f) for n, f in g.items()} for g in (self.cases, self.test))
        return replace(self, cases=cases, test=test)

    def median_shape(
        self, transpose: Sequence[int], spacing_mm: Sequence[float | None]
    ) -> tuple[float, ...]:
        """Of the labelled cases, along the transposed axes."""
        shapes = [shape_at(facts, transpose, spacing_mm) for facts in self.cases.values()]
        return tuple(np.median(shapes, axis=0).tolist())


def shape_at(
    facts: CaseFacts, transpose: Sequence[int], spacing_mm: Sequence[float | None]
) -> tuple[int, ...]:
    """The shape of a case once it is preprocessed."""
    before = [facts.spacing_mm[axis] for axis in transpose]
    shape = [facts.shape[axis] for axis in transpose]
    return resampled_shape(shape, before, spacing_after(before, spacing_mm))


def case_groups(dataset: Dataset) -> tuple[dict[str, Case], ...]:
    return dataset.train, dataset.unlabelled, dataset.test


def declared_channels(dataset: Dataset) -> int | None:
    return len(dataset.channel_names) if dataset.channel_names else None


def read_fingerprint(folder: Path) -> Fingerprint:
    """The stored one. It only saves time, so one that is missing or altered counts as empty."""
    try:
        stored = read_record(Fingerprint, folder / FINGERPRINT)
    except (FileNotFoundError, InputError):
        return Fingerprint()
    # Of the text as it was written: a fingerprint of an earlier version has fewer fields.
    text = (folder / FINGERPRINT).read_bytes().strip().replace(stored.checksum.encode(), b"")
    return stored if stored.checksum == xxhash.xxh3_64_hexdigest(text) else Fingerprint()


def write_fingerprint(folder: Path, fingerprint: Fingerprint) -> None:
    checksum = xxhash.xxh3_64_hexdigest(to_json(replace(fingerprint, checksum="")))
    stored = replace(fingerprint, checksum=checksum)
    write_text(folder / FINGERPRINT, to_json(stored).decode() + "\n")


def survey(
    dataset: Dataset, earlier: Fingerprint, workers: Workers, faults: list[str]
) -> Fingerprint:
    """Measure the cases that `earlier` does not know. One that cannot be read goes to `faults`."""
    ignore = dataset.labels.ignore if dataset.labels else None
    declared = (declared_channels(dataset), ignore)
    known = earlier if earlier.declared == declared else Fingerprint()
    found: dict[Case, CaseFacts] = {}
    for cases, group in zip(case_groups(dataset), known.groups(), strict=True):
        for name, case in cases.items():
            if name in group and (facts := group[name].renewed(case)):
                found[case] = facts

    missing = [
        case for cases in case_groups(dataset) for case in cases.values() if case not in found
    ]
    work = partial(measure, ignore=ignore, channels=dataset.channel_names)
    for case, result in workers.map(work, missing, "Reading").items():
        if isinstance(result, InputError):
            faults.append(str(result))
        else:
            found[case] = result
    train, unlabelled, test = (
        {name: found[case] for name, case in cases.items() if case in found}
        for cases in case_groups(dataset)
    )
    return Fingerprint(declared=declared, cases=train, unlabelled=unlabelled, test=test)
