"""The header of a DICOM file, and its slices: one in a classic file, many in an enhanced one."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid

from autoseg.volumes.checks import damaged, decoding

# Where an enhanced file keeps, for each frame, what a classic file has at its top level.
FRAME_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
)
GEOMETRY = {"ImagePositionPatient": 3, "ImageOrientationPatient": 6, "PixelSpacing": 2}
UNDEFINED_LENGTH = 2**32 - 1  # of compressed pixels


@dataclass(frozen=True, eq=False)
class Slice:
    header: Any  # the file's pydicom data set, without the pixels
    pixel_bytes: range | None  # where they are in the file; a deflated one keeps them in `header`
    frame: int  # within the file, from 0
    series: str  # the series' UID, or what stands in for a blank one
    kind: tuple[str, ...]  # ImageType
    geometry: dict[str, np.ndarray]  # the size, and those of `GEOMETRY` that are given
    thickness_mm: float
    slope: float
    intercept: float

    @property
    def path(self) -> Path:
        return Path(self.header.filename)

    @property
    def name(self) -> str:
        several = "PerFrameFunctionalGroupsSequence" in self.header
        return f"frame {self.frame + 1} of {self.path.name}" if several else self.path.name

    @property
    def position(self) -> np.ndarray:
        """Of the first pixel's centre, in LPS mm."""
        return self.geometry["ImagePositionPatient"]

    @property
    def is_placed(self) -> bool:
        return GEOMETRY.keys() <= self.geometry.keys()


@contextmanager
def parsing(path: object) -> Iterator[None]:
    """Around the first use of a file's values, which is when pydicom parses and criticises them."""
    with decoding(path), warnings.catch_warnings(action="ignore"):
        yield


def read_file(path: Path) -> Any:
    with parsing(path):
        # From memory, where a damaged length cannot ask for more bytes than the file has.
        header = pydicom.dcmread(io.BytesIO(path.read_bytes()), force=True)
        header.filename, header.buffer = str(path), None
        # The instance's UID follows the class's, so only with it is the class known to be whole.
        stated = "SOPInstanceUID" in header and header.get("SOPClassUID")
        # Anonymisers blank both, and an index of files never has them.
        header.SOPClassUID = stated or header.file_meta.get("MediaStorageSOPClassUID") or ""
        if len(header) == 1 or not (stated or _is_known(header) or "SeriesInstanceUID" in header):
            raise damaged(path, "it is not DICOM, or is truncated")
    return header


def slices_of(header: Any) -> list[Slice]:
    """None for structure sets, doses, reports and the like. Drops the pixels from `header`."""
    with parsing(header.filename):
        if not _is_image(header):
            return []
        pixel_bytes = _take_pixels(header)
        shared = header.get("SharedFunctionalGroupsSequence") or ()
        frames = header.get("PerFrameFunctionalGroupsSequence") or [{}]
        return [
            _slice(header, pixel_bytes, frame, [*_groups(own, *shared), header])
            for frame, own in enumerate(frames)
        ]


def _is_known(header: Any) -> bool:
    return bool(header.SOPClassUID and header.SOPClassUID.keyword)


def _is_image(header: Any) -> bool:
    if _is_known(header):
        return "Image Storage" in header.SOPClassUID.name
    return "Rows" in header and header.get("Modality") not in ("RTDOSE", "SEG")


def _take_pixels(header: Any) -> range | None:
    """A folder may hold more than memory does, so only their place is kept."""
    raw = header.get_item("PixelData")
    if raw is None or not raw.value or len(raw.value) < raw.length < UNDEFINED_LENGTH:
        raise damaged(header.filename, "it is truncated")
    if header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        return None
    del header.PixelData
    return range(raw.value_tell, raw.value_tell + len(raw.value))


def _groups(*items: Any) -> list[Any]:
    return [group for item in items for key in FRAME_GROUPS for group in item.get(key) or ()]


def _slice(header: Any, pixel_bytes: range | None, frame: int, places: list[Any]) -> Slice:
    def find(key: str) -> Any:
        return next(filter(None, (place.get(key) for place in places)), None)

    geometry = {"Rows and Columns": np.array([header.Rows, header.Columns])}
    for key, count in GEOMETRY.items():
        if values := find(key):
            geometry[key] = np.array(list(values), float).reshape(count)
    series = header.get("SeriesInstanceUID") or " ".join(
        str(header.get(key) or "") for key in ("PatientID", "Modality", "SeriesNumber")
    )
    return Slice(
        header,
        pixel_bytes,
        frame,
        series.strip(),
        tuple(np.atleast_1d(header.get("ImageType") or ()).tolist()),
        geometry,
        abs(float(find("SliceThickness") or 1)),
        float(find("RescaleSlope") or 1),
        float(find("RescaleIntercept") or 0),
    )
