"""Making a raw data set so that it never looks complete too early, and never replaces another."""

import shutil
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
def writing_dataset(folder: Path, origin: dict[str, Any], outdated: bool = False) -> Iterator[bool]:
    """Hold `folder` for the data set that `origin` describes; yield whether there is work left.

    The body ends by writing a dataset.json with `origin` under that key.
    """
    origin, marker = plain(origin), folder / UNFINISHED
    if _earlier_origin(folder, origin) == origin and not (outdated or marker.exists()):
        yield False
        return
    with locked(folder):
        # A first attempt with other options is void. A finished data set may hold a user's files.
        if _earlier_origin(folder, origin) != origin and not (folder / "dataset.json").exists():
            for part in filter(Path.is_dir, visible(folder)):
                shutil.rmtree(part)
        write_json(marker, {"origin": origin})
        for partial in folder.glob(f"*/{PARTIAL_PREFIX}*"):
            partial.unlink()
        yield True
        marker.unlink()


def _earlier_origin(folder: Path, origin: dict[str, Any]) -> Any:
    """Refuses all but an empty folder, this data set, or an unfinished one of the same source."""
    if not folder.exists() or not visible(folder):
        return None
    unfinished = (folder / UNFINISHED).exists()
    record = folder / (UNFINISHED if unfinished else "dataset.json")
    data = read_json(record) if record.is_file() else None
    earlier = data.get("origin") if isinstance(data, dict) else None
    retry = (
        unfinished and isinstance(earlier, dict) and earlier.get("source") == origin.get("source")
    )
    if earlier != origin and not retry:
        raise InputError(
            f"{folder} already holds {'an unfinished' if unfinished else 'a'} data set from other "
            "files or settings. Choose another number or place, or delete that folder."
        )
    return earlier
