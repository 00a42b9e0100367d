"""Listing folders of scans, without what operating systems leave in them."""

import os
import re
from pathlib import Path

from autoseg.volumes.io import FORMATS, split_ending
from autoseg.volumes.itk_checks import data_file
from autoseg.volumes.volume import Volume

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


def holds_dicom(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_dicom, visible(folder)))


def is_tiff(path: Path) -> bool:
    return split_ending(path)[1] in (".tif", ".tiff")


def sidecar_of(path: Path) -> Path | None:
    """nnU-Net's `<case>.json`, with the spacing of the TIFF file beside it."""
    stem = split_ending(path)[0]
    names = [stem, re.sub(r"_\d{4}$", "", stem)] if is_tiff(path) else []
    return next(filter(Path.is_file, (path.with_name(f"{name}.json") for name in names)), None)


def as_pixels(volume: Volume) -> Volume:
    """Without the voxel size that a TIFF file holds in itself, which nnU-Net does not read."""
    path = volume.source
    return volume.plain if path and is_tiff(path) and not sidecar_of(path) else volume


def files_of(path: Path) -> list[Path]:
    """Every file that has a say in the volume at `path`."""
    if path.is_dir():
        return visible(path)
    has_header = FORMATS.get(split_ending(path)[1]) == "itk" and path.is_file()
    beside = data_file(path) if has_header else sidecar_of(path)
    return [path, beside] if beside and beside != path and beside.is_file() else [path]
