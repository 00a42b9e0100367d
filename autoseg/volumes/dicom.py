"""A DICOM series as a volume. pydicom reads the headers, and SimpleITK decodes the pixels.

The slices must form one regular grid. Anything else is refused, never resampled.
"""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from autoseg.errors import InputError, needs_extra
from autoseg.volumes.checks import check_affine, check_size, damaged, decoding
from autoseg.volumes.folders import is_dicom, visible
from autoseg.volumes.volume import LPS, Volume

with needs_extra("dicom"):
    import pydicom
    from pydicom.pixels.utils import get_expected_length

SLICE_KEYS = ("Rows", "Columns", "PixelSpacing", "ImageOrientationPatient")


@dataclass(frozen=True)
class Series:
    """The header of a volume that was read from DICOM."""

    slices: tuple[Any, ...]  # pydicom data sets without their pixels, in the order of Z


def read(folder: Path) -> Volume:
    slices = _one_series(folder)
    first = slices[0]
    check_size((first.Columns, first.Rows, len(slices)), first.get("SamplesPerPixel", 1), folder)
    _check_alike(slices, folder)
    along_row, along_column = np.array(first.ImageOrientationPatient, float).reshape(2, 3)
    normal = np.cross(along_row, along_column)
    slices.sort(key=lambda header: float(_position(header) @ normal))
    row_mm, column_mm = map(float, first.PixelSpacing)
    step = _slice_step(slices, normal, min(row_mm, column_mm), folder)
    affine = np.eye(4)
    affine[:3] = np.c_[step, row_mm * along_column, column_mm * along_row, _position(slices[0])]
    check_affine(affine, folder, "orientation, position or spacing")
    return Volume(_pixels(slices), LPS @ affine, folder, Series(tuple(slices)))


def read_header(path: Path, *, pixels: bool = False) -> Any:
    with decoding(path), warnings.catch_warnings(action="ignore"):
        # From memory, where a damaged length cannot ask for more bytes than the file has.
        content = io.BytesIO(path.read_bytes())
        header = pydicom.dcmread(content, stop_before_pixels=not pixels, force=True)
        header.filename, header.buffer = str(path), None
    # The instance's UID follows the class's, so the class is whole and tells what else to expect.
    if "SOPClassUID" not in header or "SOPInstanceUID" not in header:
        raise damaged(path, "it is not DICOM, or is truncated")
    return header


def is_image(header: Any) -> bool:
    """As against the structure sets, doses, segmentations and reports that may lie beside it."""
    with decoding(header.filename), warnings.catch_warnings(action="ignore"):
        kind = header.SOPClassUID
        return "Image Storage" in kind.name or (not kind.keyword and "Rows" in header)


def _one_series(folder: Path) -> list[Any]:
    by_series: dict[str, list[Any]] = {}
    for path in filter(is_dicom, visible(folder)):
        header = read_header(path, pixels=True)
        if is_image(header):
            _check_whole(header, path)
            del header.PixelData
            by_series.setdefault(header.get("SeriesInstanceUID", ""), []).append(header)
    if not by_series:
        raise InputError(f"{folder} holds no DICOM images. Give the folder with a series' slices.")
    if len(by_series) > 1:
        listed = "; ".join(
            f"{uid} ({files[0].get('SeriesDescription', 'no description')}, {len(files)} files)"
            for uid, files in by_series.items()
        )
        raise InputError(
            f"{folder} holds {len(by_series)} series: {listed}. Put each in a folder of its own."
        )
    return next(iter(by_series.values()))


def _check_whole(header: Any, path: Path) -> None:
    """SimpleITK would fill what is missing from a truncated file with zeros."""
    syntax = header.file_meta.get("TransferSyntaxUID")
    encoded = syntax is not None and syntax.is_compressed
    if "PixelData" not in header or not (
        encoded or len(header.PixelData) >= get_expected_length(header)
    ):
        raise damaged(path, "it is truncated")


def _check_alike(slices: list[Any], folder: Path) -> None:
    for header in slices:
        if int(header.get("NumberOfFrames") or 1) > 1 or "MOSAIC" in header.get("ImageType", ()):
            raise InputError(
                f"{header.filename} holds several frames, but only a file a slice can be read. "
                "Convert the series to NIfTI first, for example with dcm2niix."
            )
        for key in (*SLICE_KEYS, "ImagePositionPatient"):
            if not header.get(key):
                raise damaged(header.filename, f"it has no {key}, so its place is unknown")
        for key in SLICE_KEYS:
            first, this = (np.array(h.get(key), float) for h in (slices[0], header))
            if not np.allclose(first, this, rtol=0, atol=1e-3):
                raise InputError(
                    f"The series in {folder} is not one grid: {key} is {first} in "
                    f"{Path(slices[0].filename).name} and {this} in {Path(header.filename).name}. "
                    "Move out the slices that do not belong, such as a localiser."
                )


def _position(header: Any) -> np.ndarray:
    return np.array(header.ImagePositionPatient, float)


def _slice_step(slices: list[Any], normal: np.ndarray, pixel_mm: float, folder: Path) -> np.ndarray:
    """From one slice to the next, in LPS mm."""
    if len(slices) == 1:
        return normal * float(slices[0].get("SliceThickness") or 1)
    offsets = np.array([_position(header) - _position(slices[0]) for header in slices])
    heights = offsets @ normal
    gaps, step = np.diff(heights), heights[-1] / (len(slices) - 1)

    def pair(index: np.intp) -> str:
        return " and ".join(Path(slices[index + i].filename).name for i in (0, 1))

    series = f"The series {slices[0].get('SeriesInstanceUID', '')} in {folder}"
    if gaps.min() < 1e-3:
        raise InputError(
            f"{series} has {pair(gaps.argmin())} at the same position. Remove copies, and put each "
            "phase or echo in a folder of its own."
        )
    # Scanners round positions, some to a tenth of a millimetre.
    slack_mm = min(max(0.02 * step, 0.101), 0.2 * step)
    if np.abs(heights - step * np.arange(len(slices))).max() > slack_mm:
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        worst = np.abs(gaps - usual).argmax()
        raise InputError(
            f"{series} has missing or uneven slices: a gap of {gaps[worst]:.4g} mm between "
            f"{pair(worst)}, where {usual:.4g} mm is usual. Export the whole series again, with "
            "evenly spaced slices."
        )
    drift_mm = np.linalg.norm(offsets - np.outer(heights, normal), axis=1).max()
    if drift_mm > max(0.25 * pixel_mm, 0.15) + 2e-4 * heights[-1]:
        raise InputError(
            f"{series} is tilted by {np.degrees(np.arctan2(drift_mm, heights[-1])):.1f} degrees, "
            "or its slices are shifted. Convert it to NIfTI first, for example with dcm2niix."
        )
    return normal * step


def _pixels(slices: list[Any]) -> np.ndarray:
    """Slice by slice, since each has its own rescaling and so maybe its own type."""
    planes = []
    for header in slices:
        with decoding(header.filename):
            image = sitk.ReadImage(str(header.filename), imageIO="GDCMImageIO")
            plane = sitk.GetArrayFromImage(image).reshape(header.Rows, header.Columns, -1)
        planes.append(_narrow(plane))
    return np.moveaxis(np.stack(planes), -1, 0)


def _narrow(plane: np.ndarray) -> np.ndarray:
    """Rescaling widens CT to 32 bits and PET to 64, which neither needs."""
    if plane.dtype.itemsize <= 2:
        return plane
    short = plane.dtype.kind != "f" and plane.min() >= -(2**15) and plane.max() < 2**15
    return plane.astype(np.int16 if short else np.float32)
