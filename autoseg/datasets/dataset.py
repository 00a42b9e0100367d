"""A raw data set in nnU-Net's layout or the Decathlon's. No voxel is read here."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from autoseg.datasets.cases import (
    Case,
    count_channel_files,
    find_masks,
    group_channels,
    list_scans,
    name_fault,
    no_scans,
    normal_name,
    report,
    stem_of,
)
from autoseg.datasets.description import (
    Description,
    ListedCase,
    labels_by_value,
    labels_from_json,
    read_description,
)
from autoseg.datasets.labels import Labels
from autoseg.datasets.segments import match_segments
from autoseg.errors import InputError
from autoseg.volumes.folders import absolute
from autoseg.volumes.io import check_exists, mask_ending

__all__ = ["UNFINISHED", "Dataset", "labels_by_value", "labels_from_json", "load_dataset"]

UNFINISHED = "conversion_unfinished"  # a file that lies in a data set while it is being written


@dataclass(frozen=True)
class Dataset:
    name: str
    folder: Path
    channel_names: tuple[str, ...] | None  # None, as for labels: not declared, so planning infers
    labels: Labels | None
    train: dict[str, Case]
    unlabelled: dict[str, Case]
    test: dict[str, Case]  # only those with a label map; nothing reads the others
    patients: dict[str, str]  # by case; a case that is not listed is a patient of its own
    strata: dict[str, str]

    def test_key(self, name: str) -> str:
        """What `patients` calls a test case, whose name may be another case's too."""
        return f"imagesTs/{name}" if name in self.train or name in self.unlabelled else name


def load_dataset(folder: Path, faults: list[str] | None = None) -> Dataset:
    """With `faults`, a faulty case is added there and left out, so that one run can list all."""
    folder = absolute(Path(folder))
    check_exists(folder)
    if (folder / UNFINISHED).exists():
        raise InputError(
            f"{folder} was not written to the end. Run the command that made it again to finish it."
        )
    path = folder / "dataset.json"
    described = path.exists() or path.is_symlink()
    description, channel_names, labels = (
        read_description(path) if described else (Description(), None, None)
    )
    found: list[str] = []
    channels = len(channel_names or ())
    if isinstance(description.dataset, dict):
        train = _listed_cases(description.dataset, path, found)
        channels = channels or max((len(case.images) for case in train.values()), default=1)
    else:
        _check_training_folders(folder)
        channels = channels or count_channel_files(
            list_scans(folder / "imagesTr"), find_masks(folder / "labelsTr", [])
        )
        train = _training_cases(folder, channels, found)
    # A case that was left out for a fault is not also missed in the count, or in the maps.
    all_read = not found
    unlabelled = _cases(folder, "Un", channels, found)
    test = _cases(folder, "Ts", channels, found)
    found += [
        f"{unlabelled[name].images[0]} has the name of the training case {name}. Rename it."
        for name in sorted(train.keys() & unlabelled.keys())
    ]
    if all_read and description.numTraining not in (None, len(train)):
        found.append(
            f'{path}: "numTraining" is {description.numTraining}, but there are {len(train)} '
            "training cases. Add those that are missing, or correct the number."
        )
    declared = description.patients
    if isinstance(declared, str):
        declared = _by_pattern(declared, [*train, *unlabelled, *test], path)
    patients, strata = (
        {normal_name(case): group for case, group in groups.items()}
        for groups in (declared, description.strata)
    )
    for key, groups in (("patients", patients), ("strata", strata)):
        if all_read and (unknown := sorted(groups.keys() - {*train, *unlabelled, *test})):
            found.append(
                f'{path}: "{key}" names {unknown[:8]}, which are not cases. Write cases without '
                f'ending or channel number, such as "{next(iter(train))}".'
            )
    test = {name: case for name, case in test.items() if case.label}
    train, unlabelled, test = (_present(cases, found) for cases in (train, unlabelled, test))
    masks = [case.label for case in (*train.values(), *test.values()) if case.label]
    segments, labels = match_segments(masks, labels)
    train, test = ({n: replace(c, segments=segments) for n, c in g.items()} for g in (train, test))
    report(found, faults)
    return Dataset(
        folder.name, folder, channel_names, labels, train, unlabelled, test, patients, strata
    )


def _by_pattern(text: str, names: list[str], path: Path) -> dict[str, str]:
    """A case's patient is what the pattern's first group finds in its name, or the whole match."""
    advice = 'Write a regular expression that finds the patient in a name, as "^[^_]+" does.'
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f'{path}: "patients" is {text!r}: {error}. {advice}') from None
    matches = {name: match for name in names if (match := pattern.search(name))}
    found = {name: part for name, m in matches.items() if (part := m[min(pattern.groups, 1)])}
    if names and not found:
        raise InputError(
            f'{path}: "patients" is {text!r}, which finds nothing in names such as {names[0]}. '
            f"{advice}"
        )
    return found


def _check_training_folders(folder: Path) -> None:
    for part in (folder / "imagesTr", folder / "labelsTr"):
        if not part.is_dir():
            raise InputError(
                f"{folder} has no folder {part.name}. Put the scans in imagesTr/ and their label "
                "maps in labelsTr/, or let autoseg_convert do so."
            )
        if not list_scans(part):
            raise no_scans(part)


def _training_cases(folder: Path, channels: int, faults: list[str]) -> dict[str, Case]:
    cases = _cases(folder, "Tr", channels, faults)
    masks = set(map(stem_of, list_scans(folder / "labelsTr")))
    faults += [
        f"The case {name} has no label map: "
        f"{folder / 'labelsTr' / (name + mask_ending(case.images[0]))} is missing. "
        "Add it, or move the scan to imagesUn/."
        for name, case in cases.items()
        if name not in masks
    ]
    return {name: case for name, case in cases.items() if case.label}


def _cases(folder: Path, part: str, channels: int, faults: list[str]) -> dict[str, Case]:
    image_folder, mask_folder = folder / f"images{part}", folder / f"labels{part}"
    if image_folder.is_symlink():
        check_exists(image_folder)
    has_masks = part != "Un" and (mask_folder.exists() or mask_folder.is_symlink())
    masks = find_masks(mask_folder, faults) if has_masks else {}
    scans = list_scans(image_folder) if image_folder.is_dir() else []
    images = group_channels(scans, channels, faults, whole=masks)
    stems = set(map(stem_of, scans))
    faults += [
        f"The case {name} has the label map {mask}, but "
        f"{image_folder / f'{name}_0000{mask_ending(mask)}'} is missing. "
        "Add the image, or remove the label map."
        for name, mask in masks.items()
        if not {name, f"{name}_0000"} & stems
    ]
    return {name: Case(name, paths, masks.get(name)) for name, paths in images.items()}


def _listed_cases(listed: dict[str, ListedCase], path: Path, faults: list[str]) -> dict[str, Case]:
    def locate(text: str) -> Path:
        return path.parent / os.path.expandvars(text).replace("\\", "/")

    if not listed:
        raise InputError(f'{path}: "dataset" is empty. List the cases there, or remove the key.')
    cases = {}
    for name, files in {normal_name(key): listed[key] for key in sorted(listed)}.items():
        if fault := name_fault(name, f'{path}, in "dataset"'):
            faults.append(fault)
        else:
            cases[name] = Case(name, tuple(map(locate, files.images)), locate(files.label))
    return cases


def _present(cases: dict[str, Case], faults: list[str]) -> dict[str, Case]:
    present = {}
    for name, case in cases.items():
        try:
            for path in filter(None, (*case.images, case.label)):
                check_exists(path)
            present[name] = case
        except InputError as error:
            faults.append(f"The case {name}: {error}")
    return present
