"""A note for each file that prediction wrote, saying what it was made from.

The notes tell a finished file from an outdated one, and both from a file that is the user's.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoseg.errors import InputError
from autoseg.files import PARTIAL_PREFIX, atomic, check_held, file_digest, standing_in
from autoseg.records import Record, digest, parse, read_json, write_json
from autoseg.volumes.folders import files_of


@dataclass(frozen=True)
class Origin(Record):
    """Digests of a scan's files. It may move or be corrected in place, and stay the same scan."""

    place: str
    content: str

    @classmethod
    def of(cls, images: Sequence[Path]) -> "Origin":
        contents = [file_digest(file) for path in images for file in files_of(path)]
        return cls(cls.place_of(images), digest(contents))

    @staticmethod
    def place_of(images: Sequence[Path]) -> str:
        return digest([os.fsencode(path.resolve()).hex() for path in images])

    def is_of(self, images: Sequence[Path]) -> bool:
        return self.place == self.place_of(images) or self.content == self.of(images).content


@dataclass(frozen=True)
class Receipt(Record):
    name: str  # of the file
    content: str  # its digest
    source: str  # a digest of the model, the options and the scan
    rows: Sequence[dict[str, Any]] = ()  # a mask's part of volumes.csv
    origin: Origin | None = None


@dataclass(frozen=True)
class Receipts:
    """The receipts, in `folder`, of the files in `output`."""

    output: Path
    folder: Path

    def of(self, path: Path) -> Receipt | None:
        """None unless `path` is there just as autoseg wrote it."""
        receipt = _read(self._place(path))
        intact = receipt is not None and path.is_file() and receipt.content == file_digest(path)
        return receipt if intact else None

    def is_current(self, path: Path, source: str) -> bool:
        return (receipt := self.of(path)) is not None and receipt.source == source

    def intact(self) -> Iterator[Receipt]:
        for note in filter(None, map(_read, self.folder.glob("[!.]*.json"))):
            if self.of(self.output / note.name):
                yield note

    def write(
        self,
        path: Path,
        source: str,
        write: Callable[[Path], object],
        origin: Origin | None = None,
        rows: Sequence[dict[str, Any]] = (),
    ) -> None:
        """Wherever this is killed, `path` is either absent or agrees with its receipt."""
        # Named as a partial file, so that the next command to lock the folder clears it.
        staged = self.folder / f"{PARTIAL_PREFIX}{digest(path.name)}{''.join(path.suffixes[-2:])}"
        check_held(self.folder)
        with standing_in(staged, path):
            write(staged)
            # The old file goes only once all that needs room on the disk is there.
            with atomic(self._place(path)) as note:
                write_json(note, Receipt(path.name, file_digest(staged), source, rows, origin))
                path.unlink(missing_ok=True)
            staged.replace(path)

    def _place(self, path: Path) -> Path:
        return self.folder / f"{digest(path.name)}.json"


def _read(path: Path) -> Receipt | None:
    try:
        return parse(Receipt, read_json(path), path)
    except (FileNotFoundError, InputError):
        return None
