"""DICOM series and their RT Structure Sets, anywhere below the source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autoseg.datasets.cases import Case
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.converters.conversion import Conversion, folders_under
from autoseg.experiment_planning.converters.structures import choose_classes, label_values, paint
from autoseg.progress import log, track
from autoseg.records import digest
from autoseg.volumes.dicom.reader import read_among
from autoseg.volumes.dicom.series import Series, sort_into_series
from autoseg.volumes.dicom.slices import parsing, read_file, slices_of
from autoseg.volumes.folders import is_dicom, visible
from autoseg.volumes.io import as_volume
from autoseg.volumes.rtstruct import StructureSet, structure_set

CHANNEL_NAMES = {"MR": "MRI", "PT": "PET"}


@dataclass(frozen=True, eq=False)
class FoundSeries:
    """What is kept of a series' headers, so that memory does not grow with the slices."""

    files: list[Path]
    title: str
    is_scan: bool
    uid: str
    frame: str
    modality: str
    patient: str
    number: str

    @classmethod
    def of(cls, series: Series) -> "FoundSeries":
        first = series.slices[0]
        keys = ("FrameOfReferenceUID", "Modality", "PatientID", "SeriesNumber")
        with parsing(first.path):
            tags = (str(first.header.get(key) or "") for key in keys)
            title = f"the series {series} in {first.path.parent}"
            return cls(series.files, title, series.is_scan, first.series, *tags)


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
    (modality,) = modalities
    classes = choose_classes(structures, list(drawn.values()))
    labels = label_values(classes)
    used = [one for one in series if one in drawn or (one.is_scan and one.modality == modality)]
    for one in series:
        if one not in used:
            log.info(f"Leaving out {one.title}: it is no {modality} volume.")
    names = dict(zip(used, _case_names(used, source), strict=True))
    # A series is known by its first file, since it may share its folder.
    files = {one.files[0]: one.files for one in used}
    return Conversion(
        source.name,
        [Case(names[s], (s.files[0],), drawn[s].source if s in drawn else None) for s in used],
        (CHANNEL_NAMES.get(modality, modality),),
        labels,
        patients=_patients(names),
        read_scan=lambda path: as_volume(read_among(files[path], path)),
        read_label=partial(paint, classes),
        files_of=lambda path: files.get(path, [path]),
    )


def _survey(source: Path) -> tuple[list[FoundSeries], list[StructureSet]]:
    series: list[FoundSeries] = []
    structure_sets = []
    folders = [list(filter(is_dicom, visible(folder))) for folder in folders_under(source)]
    for files in track(folders, "Reading headers", len(folders)):
        slices = []
        for header in map(read_file, files):
            if header.get("Modality") == "RTSTRUCT":
                found = structure_set(header)
                # The points are read again for each case.
                structure_sets.append(replace(found, contours={n: [] for n in found.contours}))
            else:
                slices += slices_of(header)
        series += map(FoundSeries.of, sort_into_series(slices))
    if not structure_sets:
        raise InputError(
            f"{source} holds no RTSTRUCT file among its {sum(map(len, folders))} DICOM files. "
            "Export the contours with the series; for masks in other formats, use "
            "autoseg_convert folders."
        )
    return series, structure_sets


def _pair(
    series: list[FoundSeries], structure_sets: list[StructureSet]
) -> dict[FoundSeries, StructureSet]:
    drawn: dict[FoundSeries, StructureSet] = {}
    faults = []
    for contours in structure_sets:
        named = [one for one in series if one.uid in contours.series]
        in_frame = [s for s in (named if contours.series else series) if s.frame in contours.frames]
        matches = in_frame or named
        matches = [one for one in matches if one.is_scan] or matches
        if len(matches) != 1:
            titles = " and ".join(one.title for one in matches[:4]) or "no series here"
            faults.append(
                f"{contours.source} fits {titles}. Keep it with just the series that it was drawn "
                "on, exported together so that their identifiers match."
            )
        elif (other := drawn.setdefault(matches[0], contours)) is not contours:
            faults.append(
                f"{other.source} and {contours.source} are both drawn on {matches[0].title}. "
                "Keep one."
            )
    raise_faults(faults)
    return drawn


def _case_names(series: list[FoundSeries], source: Path) -> list[str]:
    """The first folder below the source, or as much more as tells the series apart."""
    ways = [one.files[0].parent.relative_to(source).parts or (source.name,) for one in series]
    options = [
        (way[0], "_".join(way), "_".join(filter(None, (*way, one.number, digest(one.uid)[:6]))))
        for one, way in zip(series, ways, strict=True)
    ]
    counts = [Counter(names) for names in zip(*options, strict=True)]
    return [
        next(
            (name for name, count in zip(names, counts, strict=True) if count[name] == 1), names[1]
        )
        for names in options
    ]


def _patients(names: dict[FoundSeries, str]) -> dict[str, str]:
    patients = {name: one.patient for one, name in names.items() if one.patient}
    if len(patients) > 1 == len(set(patients.values())):
        log.warning(
            "Every series has the same PatientID, as some anonymisers write it, so it is not used. "
            'If a patient has several scans, add "patients" to dataset.json.'
        )
        return {}
    return patients
