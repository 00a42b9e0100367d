"""Writing a mask as a DICOM Segmentation that refers to the series it was made from."""

import copy
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from autoseg import __version__
from autoseg.errors import InputError, needs_extra
from autoseg.files import atomic
from autoseg.volumes.dicom import Series
from autoseg.volumes.volume import Volume

with needs_extra("dicom"):
    import highdicom as hd

# The standard wants these present, if empty, but anonymisers remove them.
MAY_BE_EMPTY = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID",
    "StudyDate", "StudyTime", "ReferringPhysicianName",
)  # fmt: skip
NEEDED = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")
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
        sources = _sources(like)
        try:
            segmentation = hd.seg.Segmentation(
                source_images=sources,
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
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{like.name} has headers that a DICOM-SEG cannot take over ({error}). "
                "Correct them, or write the mask as NIfTI."
            ) from error
        segmentation.save_as(partial)


def _sources(like: Volume) -> list[Any]:
    if not isinstance(like.header, Series):
        raise InputError(
            f"{like.name} is not a DICOM series, so no DICOM-SEG can refer to it. "
            "Give the series' folder, or write the mask in the input's own format."
        )
    sources = copy.deepcopy(list(like.header.slices))
    for source in sources:
        if missing := [key for key in NEEDED if not source.get(key)]:
            raise InputError(
                f"{source.filename} has no {missing[0]}, so no DICOM-SEG can refer to it. "
                "Export the series again with its identifiers, or write the mask as NIfTI."
            )
        source.decode()
        for key in MAY_BE_EMPTY:
            source.setdefault(key, "")
        if not source.get("SliceThickness"):
            source.SliceThickness = f"{like.spacing_mm[0]:.6g}"
    return sources


def _describe(number: int, name: str) -> Any:
    label = re.sub(r"[\\\x00-\x1f]", " ", name)[:64]  # what a DICOM long string may hold
    return hd.seg.SegmentDescription(number, label, TISSUE, TISSUE, "AUTOMATIC", ALGORITHM)
