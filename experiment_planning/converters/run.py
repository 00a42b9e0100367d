"""Making a raw data set from a download or an export."""

import importlib
import inspect
import re
from collections import Counter
from pathlib import Path
from typing import Any

from autoseg.datasets.cases import Case, name_fault
from autoseg.datasets.description import labels_by_value, labels_from_json
from autoseg.datasets.labels import WHITE
from autoseg.datasets.workspace import NUMBERED, Workspace, matching_folders
from autoseg.datasets.writing import writing_dataset
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.converters.conversion import Conversion
from autoseg.experiment_planning.workers import worker_count
from autoseg.progress import log
from autoseg.records import write_json
from autoseg.threads import for_each
from autoseg.volumes.boxes import values_in
from autoseg.volumes.folders import absolute, files_of, visible
from autoseg.volumes.io import (
    fit_channel,
    is_picture,
    mask_ending,
    read_labels,
    read_volume,
    split_ending,
    write_like,
    write_volume,
)

# Imported on use, since DICOM needs an extra. Each module has a function named as the kind.
KINDS = {"p20": "covid", "mosmed": "covid", "folders": "folders", "dicom": "dicom"}


def convert(
    kind: str,
    source: Path | str,
    dataset: int | str,
    *,
    root: Path | str | None = None,
    name: str | None = None,
    **options: Any,
) -> Path:
    """Write `raw/DatasetNNN_Name` and return it. After a stop, the same call carries on.

    `dataset` is a number or that whole name. The `options` depend on the kind: `unlabelled` for
    p20; `masks`, `unlabelled`, `channels` and `labels` for folders; `structures` for dicom.
    """
    source = absolute(Path(source))
    options = {key: value for key, value in options.items() if value}
    conversion = _find(kind, source, options)
    folder = _folder(Workspace.at(root), str(dataset), name, conversion.name)
    targets = [_target(case, folder) for case in conversion.cases]
    pairs = list(zip(conversion.cases, targets, strict=True))
    origin = {"kind": kind, "source": source, **options}
    with writing_dataset(folder, origin) as needed:
        if needed:
            _remove_others(folder, targets)
            found = for_each(
                pairs, lambda pair: _write_case(conversion, *pair), "Converting", worker_count()
            )
            # Planning reads the masks of 0 and 255 among them as the same class.
            two_valued = set(map(tuple, found)) - {()} == {(1,), (WHITE,)}
            values = {1} if two_valued else set().union(*found)
            write_json(folder / "dataset.json", _description(conversion, values, targets, origin))
        elif changed := [case.name for case, target in pairs if not _is_current(case, target)]:
            raise InputError(
                f"{folder} was made from {source}, but the cases {changed[:8]} have been added or "
                "changed since. Choose another number, or delete that folder to convert again."
            )
    labelled = sum(case.label is not None for case in targets)
    log.info(f"{folder} has {labelled} labelled and {len(targets) - labelled} unlabelled cases.")
    return folder


def _find(kind: str, source: Path, options: dict[str, Any]) -> Conversion:
    if kind not in KINDS:
        raise InputError(f"Unknown kind of source {kind!r}. Choose from {', '.join(KINDS)}.")
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Unpack the data, and give its folder.")
    finder = getattr(importlib.import_module(f"{__package__}.{KINDS[kind]}"), kind)
    _, *accepted = inspect.signature(finder).parameters
    if unknown := sorted(options.keys() - set(accepted)):
        raise InputError(f"The {kind} converter has no options {unknown}. It takes {accepted}.")
    conversion: Conversion = finder(source, **options)
    if not any(case.label for case in conversion.cases):
        raise InputError(f"{source} has no scan with a mask. Check that it was unpacked in full.")
    if conversion.labels:
        labels_from_json({"labels": conversion.labels}, "The classes given")
    counts = Counter(case.name.casefold() for case in conversion.cases)
    faults = [
        name_fault(case.name, case.images[0])
        if counts[case.name.casefold()] == 1
        else f"{case.images[0]} is one of several scans named {case.name}. Rename or remove it."
        for case in conversion.cases
    ]
    raise_faults([fault for fault in faults if fault])
    return conversion


def _folder(workspace: Workspace, dataset: str, name: str | None, default: str) -> Path:
    match = NUMBERED.fullmatch(f"Dataset{dataset}" if dataset.isdecimal() else dataset)
    if match is None:
        raise InputError(
            f"{dataset!r} is no data set number. Give one such as 1 or Dataset001_Name."
        )
    number, name = int(match[1]), name or match[2]
    taken = matching_folders(workspace.raw, str(number))
    if taken and name is None:
        return taken[0]
    folder = workspace.raw / f"Dataset{number:03}_{_word(name or default)}"
    if taken and folder not in taken:
        raise InputError(f"The number {number} is taken by {taken[0]}. Choose another with -d.")
    return folder


def _word(text: str) -> str:
    return re.sub(r"[^\w-]+", "", text)[:60] or "Data"


def _target(case: Case, folder: Path) -> Case:
    """Volumes become NIfTI, and pictures keep their format, but for JPEG."""
    ending = mask_ending(case.images[0]) if is_picture(case.images[0]) else ".nii.gz"
    images = folder / ("imagesTr" if case.label else "imagesUn")
    return Case(
        case.name,
        tuple(images / f"{case.name}_{index:04}{ending}" for index in range(len(case.images))),
        folder / "labelsTr" / f"{case.name}{ending}" if case.label else None,
    )


def _files(case: Case) -> list[Path]:
    paths = [*case.images, *filter(None, [case.label])]
    return [file for path in paths for file in files_of(path)]


def _is_current(case: Case, target: Case) -> bool:
    sources, written = _files(case), _files(target)
    if not all(path.exists() for path in (*sources, *written)):
        return False
    # ctime, since a file that is copied over another may bring an old mtime along.
    return min(p.stat().st_mtime_ns for p in written) >= max(p.stat().st_ctime_ns for p in sources)


def _remove_others(folder: Path, targets: list[Case]) -> None:
    """What a stopped conversion wrote of cases that have left the source since."""
    wanted = {path for target in targets for path in _files(target)}
    for part in filter(Path.is_dir, visible(folder)):
        for path in set(visible(part)) - wanted:
            if split_ending(path)[1]:
                path.unlink()


def _write_case(conversion: Conversion, case: Case, target: Case) -> set[int]:
    """Returns the values in its mask."""
    if _is_current(case, target):
        return set(values_in(read_labels(target.label).data[0])) if target.label else set()
    first = read_volume(case.images[0])
    scans = [first, *(fit_channel(read_volume(path), first) for path in case.images[1:])]
    values = set()
    if case.label and target.label:
        mask = conversion.read_label(case.label, first).data[0]
        if conversion.labels:
            mask = labels_by_value(conversion.labels.values()).as_declared(mask)
        values = set(values_in(mask))
        if conversion.labels and (undeclared := values - {0, *conversion.labels.values()}):
            raise InputError(
                f"{case.label} has the values {sorted(undeclared)[:8]}, but the classes are "
                f"{conversion.labels}. Check that it is the right mask."
            )
        write_like(mask, first, target.label)
    for scan, path in zip(scans, target.images, strict=True):
        write_volume(conversion.adjust(scan) if conversion.adjust else scan, path)
    return values


def _description(
    conversion: Conversion, values: set[int], targets: list[Case], origin: dict[str, Any]
) -> dict[str, Any]:
    labels = conversion.labels or {str(value): value for value in sorted(values)}
    description = {
        "channel_names": dict(enumerate(conversion.channels)),
        "labels": {"background": 0} | {name: value for name, value in labels.items() if value},
        "numTraining": sum(case.label is not None for case in targets),
        "file_ending": split_ending(targets[0].images[0])[1],
        "patients": conversion.patients,
        "strata": conversion.strata,
        "origin": origin,
    }
    labels_from_json(description, f"The masks of {origin['source']}")
    return {key: value for key, value in description.items() if value}
