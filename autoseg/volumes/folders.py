"""Listing folders of scans, without what operating systems leave in them."""

import os
import re
from pathlib import Path

from autoseg.volumes.io import FORMATS, split_ending
from autoseg.volumes.itk_checks import data_file

LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "dicomdir"}


def absolute(path: Path) -> Path:
    """Without "." and "..", but unlike `resolve` it lets a link keep its own name."""
    return Path(os.path.normpath(path.absolute()))


def visible(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and path.name.lower() not in LITTER
    )


def is_dicom(path: Path) -> bool:
    """By its ending or its signature, since scanners name their files in any way."""
    if path.suffix.lower() in (".dcm", ".ima"):
        return not path.is_dir()
    if split_ending(path)[1] or not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(132)[128:] == b"DICM"


def is_series(path: Path) -> bool:
    """A DICOM series is given by its folder, or by any of its files."""
    return path.is_dir() or is_dicom(path)


def holds_dicom(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_dicom, visible(folder)))


def sidecar_of(path: Path) -> Path | None:
    """nnU-Net's `<case>.json`, with the spacing of the TIFF file beside it."""
    stem, ending = split_ending(path)
    names = [stem, re.sub(r"_\d{4}$", "", stem)] if ending in (".tif", ".tiff") else []
    return next(filter(Path.is_file, (path.with_name(f"{name}.json") for name in names)), None)


def files_of(path: Path) -> list[Path]:
    """Every file that has a say in the volume at `path`."""
    if path.is_dir():
        return visible(path)
    if is_dicom(path):
        return [path, *filter(is_dicom, visible(path.parent))]
    has_header = FORMATS.get(split_ending(path)[1]) == "itk" and path.is_file()
    beside = data_file(path) if has_header else sidecar_of(path)
    return [path, beside] if beside and beside != path and beside.is_file() else [path]
