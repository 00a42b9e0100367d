"""Finding the scan among DICOM files, and reading it as a volume."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from autoseg.errors import InputError
from autoseg.progress import log
from autoseg.volumes.dicom.grid import fit_grid
from autoseg.volumes.dicom.pixels import read_pixels
from autoseg.volumes.dicom.series import Series, sort_into_series
from autoseg.volumes.dicom.slices import parsing, read_file, slices_of
from autoseg.volumes.dicom.suv import suv_factors
from autoseg.volumes.folders import is_dicom, visible
from autoseg.volumes.volume import Volume

MOST_LISTED = 12
MOST_SCOUTS = 20  # files; a folder with more is taken for a scan unopened


def read(path: Path) -> Volume:
    """The scan in a folder, or the series that a file belongs to."""
    folder = path if path.is_dir() else path.parent
    return read_among(filter(is_dicom, visible(folder)), path)


def read_among(files: Iterable[Path], source: Path) -> Volume:
    """As `read(source)`, but opening only these files."""
    with parsing(source):
        grid = fit_grid(_choose(_series_in(files), source).slices)
        data = read_pixels(grid.slices)
    factors: tuple[float, ...] = ()
    if grid.slices[0].header.get("Modality") == "PT":
        with parsing(source):
            by_slice = suv_factors(grid.slices)
        data = data * by_slice.astype(np.float32)[:, None, None]
        factors = (float(by_slice.mean()),) * len(data)
    if grid.is_resampled:
        log.info(f"{source} is tilted or unevenly spaced, so it is resampled to a regular grid.")
        data = np.stack([grid.place_image(colour) for colour in data])
    return Volume(data, grid.affine, source, grid, suv_factors=factors)


def without_scouts(scans: list[Path]) -> list[Path]:
    """Less the folders of scouts and reports, if any series among `scans` is a real one."""
    folders = [path for path in scans if path.is_dir()]
    others = [folder for folder in folders if not _holds_scan(folder)]
    if len(others) == len(folders):
        return scans
    for folder in others:
        log.warning(f"Leaving out {folder}: it holds no stack of slices, only scouts or reports.")
    return [path for path in scans if path not in others]


def _holds_scan(folder: Path) -> bool:
    files = list(filter(is_dicom, visible(folder)))
    try:
        return len(files) > MOST_SCOUTS or any(series.is_scan for series in _series_in(files))
    except InputError:
        return True  # so that reading it reports the fault


def _series_in(files: Iterable[Path]) -> list[Series]:
    return sort_into_series(one for path in files for one in slices_of(read_file(path)))


def _choose(found: list[Series], source: Path) -> Series:
    if not source.is_dir():
        found = [series for series in found if source in series.files]
    if not found:
        raise InputError(f"{source} holds no DICOM images. Give the folder with a series' slices.")
    scans = [series for series in found if series.is_scan] or found
    # Reformats and maps are derived from the scan.
    scans = [series for series in scans if "DERIVED" not in series.slices[0].kind] or scans
    if len(scans) > 1:
        raise InputError(
            f"{source} holds {len(scans)} series: {_listed(scans)}. Give any file of the one you "
            "want in place of the folder, or put each in a folder of its own."
        )
    if others := [series for series in found if series is not scans[0]]:
        log.info(f"{source}: reading the series {scans[0]}, and leaving out {_listed(others)}.")
    return scans[0]


def _listed(found: list[Series]) -> str:
    return "; ".join(map(str, found[:MOST_LISTED])) + " and more" * (len(found) > MOST_LISTED)
