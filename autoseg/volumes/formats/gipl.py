"""GIPL files, through ITK."""

from pathlib import Path

from autoseg.volumes import itk
from autoseg.volumes.checks import damaged
from autoseg.volumes.itk_checks import inflates_to
from autoseg.volumes.volume import Volume

HEADER_BYTES = 256


def read(path: Path) -> Volume:
    return itk.read_with("GiplImageIO", path, _check_payload)


def _check_payload(path: Path, voxels: int, voxel_bytes: int) -> None:
    """ITK fills up a truncated file without a word."""
    needed = HEADER_BYTES + voxels * voxel_bytes
    with path.open("rb") as stream:
        packed = path.suffix.lower() == ".gz"
        whole = (
            inflates_to(stream, needed, exactly=False) if packed else path.stat().st_size >= needed
        )
    if not whole:
        raise damaged(path, f"it is truncated, or does not hold the {voxels} voxels of its header")
