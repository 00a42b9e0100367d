"""DICOM series, each in a folder of its own, with RT Structure Sets anywhere below the source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import Case
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.converters.conversion import Conversion, folders_under
from autoseg.progress import log, track
from autoseg.volumes.dicom import is_image, read_header
from autoseg.volumes.folders import is_dicom, visible
from autoseg.volumes.rtstruct import StructureSet, read_structure_set
from autoseg.volumes.volume import Volume

CHANNEL_NAMES = {"MR": "MRI", "PT": "PET"}


@dataclass(frozen=True)
class FoundSeries:
    folder: Path
    uid: str
    frame: str
    modality: str
    patient: str


def dicom(source: Path, structures: Sequence[str] = ()) -> Conversion:
    """`structures` are `NAME` or `CLASS=NAME,NAME`; without any, every structure is a class."""
    series, structure_sets = _survey(source)
    drawn = _pair(series, structure_sets)
    modalities = sorted({one.modality for one in drawn})
    if len(modalities) > 1:
        raise InputError(
            f"The structures in {source} are drawn on {' and '.join(modalities)} series, but a "
            "data set has one kind. Convert each kind from a folder of its own."
        )
    classes = _classes(structures, list(drawn.values()))
    used = [one for one in series if one.modality == modalities[0]]
    if len(used) < len(series):
        log.info(f"Leaving out {len(series) - len(used)} series that are not {modalities[0]}.")
    names = dict(zip(used, _case_names([one.folder for one in used], source), strict=True))
    return Conversion(
        source.name,
        [Case(names[s], (s.folder,), drawn[s].source if s in drawn else None) for s in used],
        (CHANNEL_NAMES.get(modalities[0], modalities[0]),),
        {name: value for value, name in enumerate(classes, 1)},
        patients={names[one]: one.patient for one in used if one.patient},
        read_label=partial(_paint, list(classes.values())),
    )


def _survey(source: Path) -> tuple[list[FoundSeries], list[StructureSet]]:
    series: dict[Path, FoundSeries] = {}
    structure_sets = []
    files = [path for folder in folders_under(source) for path in visible(folder) if is_dicom(path)]
    for path in track(files, "Reading headers", len(files)):
        header = read_header(path)
        if header.get("Modality") == "RTSTRUCT":
            found = read_structure_set(path)
            # The points are read again for each case, so that memory does not grow with the cases.
            structure_sets.append(replace(found, contours={name: [] for name in found.contours}))
        elif is_image(header):
            keys = ("SeriesInstanceUID", "FrameOfReferenceUID", "Modality", "PatientID")
            one = FoundSeries(path.parent, *(str(header.get(key) or "") for key in keys))
            if (other := series.setdefault(path.parent, one)).uid != one.uid:
                raise InputError(
                    f"{path.parent} holds several series: {other.uid} and {one.uid}. "
                    "Put each in a folder of its own."
                )
    if not structure_sets:
        raise InputError(
            f"{source} holds no RTSTRUCT file among its {len(files)} DICOM files. Export the "
            "contours with the series; for masks in other formats, use autoseg_convert folders."
        )
    return list(series.values()), structure_sets


def _pair(
    series: list[FoundSeries], structure_sets: list[StructureSet]
) -> dict[FoundSeries, StructureSet]:
    drawn: dict[FoundSeries, StructureSet] = {}
    faults = []
    for contours in structure_sets:
        matches = [
            one
            for one in series
            if one.frame in contours.frames and (one.uid in contours.series or not contours.series)
        ]
        if len(matches) != 1:
            folders = " and ".join(str(one.folder) for one in matches) or "no series here"
            faults.append(
                f"{contours.source} fits {folders}. Keep it with just the series that it was drawn "
                "on, exported together so that their identifiers match."
            )
        elif (other := drawn.setdefault(matches[0], contours)) is not contours:
            faults.append(
                f"{other.source} and {contours.source} are both drawn on {matches[0].folder}. "
                "Keep one."
            )
    raise_faults(faults)
    return drawn


def _classes(wanted: Sequence[str], structure_sets: list[StructureSet]) -> dict[str, set[str]]:
    """Each class's name, and the structures that belong to it, in folded case."""
    found = {name.casefold(): name for contours in structure_sets for name in contours.contours}
    classes = {} if wanted else {found[key]: {key} for key in sorted(found)}
    for text in wanted:
        name, _, members = text.partition("=")
        parts = members.split(",") if members else [name]
        classes.setdefault(name, set()).update(part.strip().casefold() for part in parts)
    asked = set().union(*classes.values())
    if unknown := sorted(asked - found.keys()):
        raise InputError(
            f"No RTSTRUCT has the structures {unknown}. Choose from {sorted(found.values())}."
        )
    faults = []
    for contours in structure_sets:
        held = {name.casefold() for name in contours.contours}
        absent = [name for name, members in classes.items() if not members & held]
        if len(absent) == len(classes):
            faults.append(
                f"{contours.source} has none of {absent}, only {list(contours.contours)}. Give "
                "each spelling, as in --structures tumour=GTV,GTV_1, or remove the file."
            )
        elif absent:
            log.warning(f"{contours.source} lacks {absent}, which will count as background there.")
    raise_faults(faults)
    return classes


def _case_names(folders: list[Path], source: Path) -> list[str]:
    """The first folder below the source, or the whole way down if that holds several series."""
    ways = [folder.relative_to(source).parts or (source.name,) for folder in folders]
    counts = Counter(way[0] for way in ways)
    return [way[0] if counts[way[0]] == 1 else "_".join(way) for way in ways]


def _paint(classes: list[set[str]], path: Path, like: Volume) -> Volume:
    """The largest class first, so that a tumour shows within its organ."""
    contours = read_structure_set(path)
    voxels = {}
    for value, members in enumerate(classes, 1):
        parts = [contours.rasterise(n, like) for n in contours.contours if n.casefold() in members]
        if parts:
            voxels[value] = np.flatnonzero(np.any(parts, axis=0))
    mask = np.zeros(like.shape, np.min_scalar_type(len(classes)))
    for value in sorted(voxels, key=lambda value: -len(voxels[value])):
        mask.flat[voxels[value]] = value
    return replace(like, data=mask[None], source=path)
