"""Making a raw data set so that it never looks complete too early, and never replaces another."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autoseg.datasets.dataset import UNFINISHED
from autoseg.errors import InputError
from autoseg.files import PARTIAL_PREFIX, locked
from autoseg.records import plain, read_json, write_json
from autoseg.volumes.folders import visible


@contextmanager
def writing_dataset(folder: Path, origin: dict[str, Any]) -> Iterator[bool]:
    """Hold `folder` for the data set that `origin` describes; yield whether there is work left.

    The body ends by writing a dataset.json with `origin` under that key.
    """
    marker = folder / UNFINISHED
    if _is_finished(folder, origin):
        yield False
        return
    with locked(folder):
        _is_finished(folder, origin)  # another command may have come first
        write_json(marker, {"origin": origin})
        for partial in folder.glob(f"*/{PARTIAL_PREFIX}*"):
            partial.unlink()
        yield True
        marker.unlink()


def _is_finished(folder: Path, origin: dict[str, Any]) -> bool:
    """Refuses a folder that holds anything else."""
    if not folder.exists() or not visible(folder):
        return False
    unfinished = (folder / UNFINISHED).exists()
    record = folder / (UNFINISHED if unfinished else "dataset.json")
    data = read_json(record) if record.is_file() else None
    if not isinstance(data, dict) or data.get("origin") != plain(origin):
        raise InputError(
            f"{folder} already holds {'an unfinished' if unfinished else 'a'} data set from other "
            "files or settings. Choose another number or place, or delete that folder."
        )
    return not unfinished
