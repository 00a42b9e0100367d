"""Listing folders of scans, without what operating systems leave in them."""

import os
from pathlib import Path

from autoseg.volumes.io import split_ending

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
