"""Listing folders of scans, without what operating systems leave in them."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from autoseg.progress import log
from autoseg.volumes.io import FORMATS, is_picture, split_ending
from autoseg.volumes.itk_checks import data_file
from autoseg.volumes.volume import Volume

LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "dicomdir"}
JPEG = (".jpg", ".jpeg")
TEXT = (".json", ".txt", ".csv", ".tsv", ".md", ".html", ".log")
MOST_NAMED = 20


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


def without_previews(scans: list[Path]) -> list[Path]:
    """Among volumes, a JPEG is a snapshot of one."""
    if all(map(is_picture, scans)):
        return scans
    return [path for path in scans if path.suffix.lower() not in JPEG or path.is_dir()]


def choose_inputs(folder: Path, listed: list[Path]) -> list[Path]:
    """The scans `listed` in `folder`, and the folder itself if the slices of a series lie in it."""
    scans = [path for path in listed if split_ending(path)[1] != ".seg.nrrd"]
    slices = set(filter(is_dicom, visible(folder)))
    # Beside other scans, a single DICOM file is more likely a report or an index.
    if len(slices) > bool(scans):
        scans = [path for path in scans if not is_picture(path)]
        name_left_out(folder, scans, slices)
        return [*scans, absolute(folder)]
    if scans:
        name_left_out(folder, scans)
    return scans


def name_left_out(folder: Path, scans: Iterable[Path], others: Collection[Path] = ()) -> None:
    """Say what in `folder` is no part of `scans` or `others`, since it may still be an image."""
    used = {file for scan in scans for file in (scan, *files_of(scan))}.union(others)
    left = [
        path for path in visible(folder) if path not in used and path.suffix.lower() not in TEXT
    ]
    if left:
        names = ", ".join(path.name + "/" * path.is_dir() for path in left[:MOST_NAMED])
        more = f" and {len(left) - MOST_NAMED} more" if left[MOST_NAMED:] else ""
        log.warning(f"Not taken for scans in {folder}: {names}{more}.")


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


def image_file_of(header: Path) -> Path:
    """The `.img` of a `.hdr`. Either may be compressed."""
    stem, ending = split_ending(header)
    names = [header.with_name(stem + e) for e in (".img", ".img.gz", ".IMG", ".IMG.GZ")]
    return next(filter(Path.is_file, names), names[ending.endswith(".gz")])


def files_of(path: Path) -> list[Path]:
    """Every file that has a say in the volume at `path`."""
    if path.is_dir():
        return visible(path)
    if FORMATS.get(split_ending(path)[1]) == "formats.analyze":
        beside = (image_file_of(path), path.with_suffix(".mat"))  # the second is SPM's affine
        return [path, *filter(Path.is_file, beside)]
    has_header = FORMATS.get(split_ending(path)[1]) == "itk" and path.is_file()
    beside = data_file(path) if has_header else sidecar_of(path)
    return [path, beside] if beside and beside != path and beside.is_file() else [path]
