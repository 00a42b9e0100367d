"""Reading a case, once where memory allows, and telling when its files have changed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from autoseg.datasets.cases import Case
from autoseg.errors import InputError, raise_faults
from autoseg.records import digest
from autoseg.volumes.folders import files_of, is_tiff, may_state_units
from autoseg.volumes.io import read_channels, read_labels, read_volume
from autoseg.volumes.volume import Volume

KEPT_BYTES = 2**29  # a worker
READING = 2  # of TIFF files and of units; raised whenever the same file gives another volume


@dataclass(frozen=True)
class Scan:
    case: Case
    stamp: str  # taken before reading, so that a file which changed meanwhile is read again
    content: str  # likewise
    image: Volume
    label: Volume | None


def stamp(case: Case) -> str:
    """Changes whenever a file of the case may have, even if its modification time is put back."""

    def mark(file: Path) -> object:
        state = file.stat()
        return state.st_size, state.st_mtime_ns, state.st_ctime_ns

    return _key(case, mark)


def content(case: Case) -> str:
    """Changes only with the bytes of the files. It reads them all, so compare the stamp first."""

    def mark(file: Path) -> object:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]

    return _key(case, mark)


def _key(case: Case, mark: Callable[[Path], object]) -> str:
    paths = [*case.images, *([case.label] if case.label else [])]
    marks = [mark(file) for path in paths for file in files_of(path)]
    if any(map(is_tiff, paths)) or any(map(may_state_units, case.images)):
        marks.append(READING)
    return digest([*marks, *case.segments])


class Reader:
    """Keeps up to `room` bytes of what it has read, for the cache that follows the fingerprint."""

    def __init__(self, channels: int | None, room: int) -> None:
        self.channels, self.room = channels, room
        self.kept: dict[Case, Scan] = {}

    def read(self, case: Case) -> Scan:
        if case in self.kept:
            return self.kept[case]
        scan = self._read_files(case)
        size = scan.image.data.nbytes + (scan.label.data.nbytes if scan.label else 0)
        if size <= self.room:
            self.room -= size
            self.kept[case] = scan
        return scan

    def _read_files(self, case: Case) -> Scan:
        before = stamp(case), content(case)
        try:
            if self.channels is None and len(case.images) == 1:
                image = read_volume(case.images[0])
            else:
                image = read_channels(case.images, self.channels or len(case.images))
        except InputError as image_fault:
            try:
                if case.label:
                    read_labels(case.label, segments=case.segments)
            except InputError as label_fault:
                raise_faults([str(image_fault), str(label_fault)])
            raise
        label = read_labels(case.label, image, case.segments) if case.label else None
        return Scan(case, *before, image, label)
