"""Making a raw data set from a download or an export."""

import importlib
import inspect
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from autoseg import __version__
from autoseg.datasets.cases import Case, find_masks, name_fault
from autoseg.datasets.description import labels_by_value, labels_from_json
from autoseg.datasets.labels import WHITE
from autoseg.datasets.workspace import NUMBERED, Workspace, matching_folders
from autoseg.datasets.writing import writing_dataset
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.converters.conversion import Conversion, paths_of
from autoseg.experiment_planning.converters.ledger import Ledger
from autoseg.experiment_planning.workers import worker_count
from autoseg.files import file_digest
from autoseg.progress import log
from autoseg.records import digest
from autoseg.threads import for_each
from autoseg.volumes.boxes import values_in
from autoseg.volumes.folders import absolute
from autoseg.volumes.io import (
    fit_channel,
    is_picture,
    mask_ending,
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
    """Write `raw/DatasetNNN_Name` and return it. The same call again brings it up to date.

    `dataset` is a number or that whole name. The `options` depend on the kind: `unlabelled` for
    p20; `masks`, `unlabelled`, `channels` and `labels` for folders; `structures` for dicom.
    """
    source = absolute(Path(source))
    options = {key: value for key, value in options.items() if value}
    conversion = _find(kind, source, options)
    folder = _folder(Workspace.at(root), str(dataset), name, conversion.name)
    origin = {"kind": kind, "source": source, **options}
    cases, ledger, threads = conversion.cases, Ledger(folder), worker_count()
    keys = for_each(cases, partial(_key, conversion, origin), "Checking", threads)
    stale = {c: key for c, key in zip(cases, keys, strict=True) if not ledger.has(c.name, key)}
    outdated = bool(stale or ledger.names() - {case.name for case in cases})
    with writing_dataset(folder, origin, outdated) as needed:
        if needed:
            ledger.keep_only([_target(case, folder) for case in cases])
            write = partial(_write_case, conversion, ledger)
            for_each(list(stale), lambda case: write(case, stale[case]), "Converting", threads)
            shutil.rmtree(ledger.staging, ignore_errors=True)
            ledger.describe(_description(conversion, ledger.values(), folder, origin))
    labelled = sum(case.label is not None for case in cases)
    log.info(f"{folder} has {labelled} labelled and {len(cases) - labelled} unlabelled cases.")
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


def _key(conversion: Conversion, origin: dict[str, Any], case: Case) -> str:
    """By content, since a folder that is swapped for another keeps its files' old times."""
    files = [file for path in paths_of(case) for file in conversion.files_of(path)]
    contents = [file_digest(file) for file in files if file.is_file()]
    return digest([__version__, origin, conversion.labels, _target(case, Path()), contents])


def _write_case(conversion: Conversion, ledger: Ledger, case: Case, key: str) -> None:
    target = _target(case, ledger.staging)
    first = conversion.read_scan(case.images[0])
    scans = [first, *(fit_channel(conversion.read_scan(path), first) for path in case.images[1:])]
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
        write_volume(scan, path)
    ledger.install(target, key, values)


def _description(
    conversion: Conversion, found: set[tuple[int, ...]], folder: Path, origin: dict[str, Any]
) -> dict[str, Any]:
    """`found` has the values of each mask."""
    # Planning reads the masks of 0 and 255 among them as the same class.
    values = {1} if found - {()} == {(1,), (WHITE,)} else set().union(*found)
    labels = conversion.labels or {str(value): value for value in sorted(values)}
    named = sorted(labels, key=labels.__getitem__)
    used = [name for name in named if labels[name] and (name != "ignore" or labels[name] in values)]
    description = {
        "channel_names": dict(enumerate(conversion.channels)),
        "labels": {"background": 0} | {name: labels[name] for name in used},
        "numTraining": len(find_masks(folder / "labelsTr")),  # with those that a user added
        "file_ending": split_ending(_target(conversion.cases[0], folder).images[0])[1],
        "patients": conversion.patients,
        "strata": conversion.strata,
        "origin": origin,
    }
    labels_from_json(description, f"The masks of {origin['source']}")
    return {key: value for key, value in description.items() if value}
