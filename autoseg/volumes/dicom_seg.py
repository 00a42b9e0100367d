"""Writing a mask as a DICOM Segmentation that refers to the series it was made from."""

import copy
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from autoseg import __version__
from autoseg.errors import InputError, needs_extra
from autoseg.files import atomic
from autoseg.volumes.dicom.grid import Grid
from autoseg.volumes.volume import LPS, Volume

with needs_extra("dicom"):
    import highdicom as hd
    from pydicom import Dataset
    from pydicom.valuerep import DA, TM

# The standard wants these present, if empty, but anonymisers remove them.
MAY_BE_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID",
    "StudyDate", "StudyTime", "ReferringPhysicianName",
)  # fmt: skip
NEEDED = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")
CHECKS = {"DA": DA, "TM": TM}  # by value representation
# A model knows its classes only by name, so every segment has the same general code.
TISSUE = hd.sr.CodedConcept("85756007", "SCT", "Tissue")
ALGORITHM = hd.AlgorithmIdentificationSequence(
    "autoseg", hd.sr.CodedConcept("123110", "DCM", "Artificial Intelligence"), __version__
)


class HasStructures(Protocol):
    """`Labels`, which lies in the layer above."""

    @property
    def structures(self) -> Sequence[Any]: ...


def write_segmentation(mask: np.ndarray, like: Volume, labels: HasStructures, path: Path) -> None:
    """Write the (Z, Y, X) label values `mask`, with a segment for each class or region in turn."""
    structures = labels.structures
    if all(len(structure.values) == 1 for structure in structures):
        pixels = np.zeros(mask.shape, np.min_scalar_type(len(structures)))
        for number, structure in enumerate(structures, 1):
            pixels[mask == structure.values[0]] = number
    else:  # regions overlap, so each has its own planes
        pixels = np.stack([np.isin(mask, s.values) for s in structures], axis=-1)
    # The warnings are about the form of the patient's name and the like, which is not ours.
    with warnings.catch_warnings(action="ignore"), atomic(path) as partial:
        grid = _grid_of(like)
        try:
            geometry = _geometry(grid)
            segmentation = hd.seg.Segmentation(
                source_images=_sources(grid, geometry),
                pixel_array=pixels,
                segmentation_type="BINARY",
                segment_descriptions=[_describe(n, s.name) for n, s in enumerate(structures, 1)],
                series_instance_uid=hd.UID(),
                series_number=1000,
                sop_instance_uid=hd.UID(),
                instance_number=1,
                manufacturer="autoseg",
                manufacturer_model_name="autoseg",
                software_versions=__version__,
                device_serial_number="0",
                series_description="autoseg segmentation",
                specific_character_set="ISO_IR 192",  # UTF-8
                omit_empty_frames=bool(pixels.any()),
                **geometry,
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{like.name} has headers that a DICOM-SEG cannot take over ({error}). "
                "Correct them, or write the mask as NIfTI."
            ) from error
        segmentation.save_as(partial)


def _grid_of(like: Volume) -> Grid:
    if not isinstance(like.header, Grid):
        raise InputError(
            f"{like.name} is not a DICOM series, so no DICOM-SEG can refer to it. "
            "Give the series' folder, or write the mask in the input's own format."
        )
    for one in like.header.slices:
        if missing := [key for key in NEEDED if not one.header.get(key)]:
            raise InputError(
                f"{one.path} has no {missing[0]}, so no DICOM-SEG can refer to it. "
                "Export the series again with its identifiers, or write the mask as NIfTI."
            )
    return like.header


def _geometry(grid: Grid) -> dict[str, Any]:
    """highdicom's arguments, as measured: a scan's own tags on spacing are often wrong."""
    first, to_lps = grid.slices[0], LPS @ grid.affine
    step = float(np.linalg.norm(to_lps[:3, 0]))
    positions = [one.position for one in grid.slices]
    if grid.is_resampled:
        positions = [to_lps[:3] @ (z, 0, 0, 1) for z in range(grid.shape[0])]
    orientation, pixel_mm = (
        first.geometry[key].tolist() for key in ("ImageOrientationPatient", "PixelSpacing")
    )
    return {
        "pixel_measures": hd.PixelMeasuresSequence(pixel_mm, step, step),
        "plane_orientation": hd.PlaneOrientationSequence("PATIENT", orientation),
        "plane_positions": [hd.PlanePositionSequence("PATIENT", at.tolist()) for at in positions],
    }


def _sources(grid: Grid, geometry: dict[str, Any]) -> list[Any]:
    """The series' files as highdicom needs them: valid, and alike in all but their place."""
    shared = _valid_part(grid.slices[0].header)
    # highdicom prefers what the source has to what it is given.
    if "PerFrameFunctionalGroupsSequence" in shared:
        group = Dataset()
        group.PixelMeasuresSequence = geometry["pixel_measures"]
        group.PlaneOrientationSequence = geometry["plane_orientation"]
        shared.SharedFunctionalGroupsSequence = [group]
    shared.update(geometry["pixel_measures"][0])
    shared.update(geometry["plane_orientation"][0])
    sources = []
    for one in {one.path: one for one in grid.slices}.values():
        source = Dataset({element.tag: element for element in shared})
        source.add(one.header["SOPInstanceUID"])
        source.add_new("ImagePositionPatient", "DS", one.position.tolist())
        sources.append(source)
    return sources


def _valid_part(header: Any) -> Any:
    """Without what scanners and anonymisers write against the standard, such as the sex U."""
    valid = Dataset()
    for tag in header.keys():  # noqa: SIM118 (going through the elements would parse them)
        with suppress(Exception):  # pydicom meets a bad value with any kind
            element = header[tag]
            if element.VR in CHECKS:
                CHECKS[element.VR](element.value)
            valid.add(copy.deepcopy(element))
    valid.decode()
    for key in MAY_BE_EMPTY:
        valid.setdefault(key, "")
    valid.Modality = valid.get("Modality") or "OT"
    if valid.PatientSex not in ("M", "F", "O"):
        valid.PatientSex = ""
    return valid


def _describe(number: int, name: str) -> Any:
    label = re.sub(r"[\\\x00-\x1f]", " ", name)[:64]  # what a DICOM long string may hold
    return hd.seg.SegmentDescription(number, label, TISSUE, TISSUE, "AUTOMATIC", ALGORITHM)
