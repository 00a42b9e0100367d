"""What a conversion has written, so that the next one redoes only what the source has changed.

It also tells the converter's files from those that a user has changed, which are never deleted.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from autoseg.datasets.cases import Case
from autoseg.experiment_planning.converters.conversion import paths_of
from autoseg.files import file_digest
from autoseg.progress import log
from autoseg.records import Record, parse, plain, read_json, write_json
from autoseg.volumes.folders import files_of, visible

PARTS = ("imagesTr", "labelsTr", "imagesUn")
SET_ASIDE = "replaced"


@dataclass(frozen=True)
class Entry(Record):
    source: str  # a digest of all that the case was made from
    files: dict[str, str]  # digests, by path within the data set
    values: tuple[int, ...]  # in its mask


@dataclass(frozen=True)
class Ledger:
    folder: Path  # the data set's

    @property
    def staging(self) -> Path:
        """Where a case is written first, in the data set's layout."""
        return self._state / "staging"

    @property
    def _state(self) -> Path:
        return self.folder / ".converted"

    def _place(self, name: str) -> Path:
        return self._state / "cases" / f"{name}.json"

    def entry(self, name: str) -> Entry | None:
        path = self._place(name)
        return parse(Entry, read_json(path), path) if path.is_file() else None

    def names(self) -> set[str]:
        return {path.stem for path in self._state.glob("cases/[!.]*.json")}

    def has(self, name: str, source: str) -> bool:
        """Whether the case was made from `source`, and is still whole."""
        entry = self.entry(name)
        if entry is None or entry.source != source:
            return False
        return all((self.folder / file).exists() for file in entry.files)

    def values(self) -> set[tuple[int, ...]]:
        return {entry.values for entry in map(self.entry, self.names()) if entry}

    def keep_only(self, targets: Collection[Case]) -> None:
        """Remove the cases that have left the source. Those that a user added stay."""
        for name in self.names() - {case.name for case in targets}:
            self._remove(self._files(name))
            self._place(name).unlink()
        if not self._state.exists():  # version 0.1 kept no ledger, so any file may be the user's
            wanted = {
                file for case in targets for path in paths_of(case) for file in files_of(path)
            }
            for part in filter(Path.is_dir, (self.folder / name for name in PARTS)):
                for path in set(visible(part)) - wanted:
                    self._retire(path, None)

    def install(self, staged: Case, source: str, values: Collection[int]) -> None:
        """Move a case into place. A file that comes out as it did before is left as it is now."""
        old = self._files(staged.name)
        new = {
            file.relative_to(self.staging).as_posix(): file_digest(file)
            for path in paths_of(staged)
            for file in files_of(path)
        }
        for file, content in new.items():
            path = self.folder / file
            if path.exists() and content in (old.get(file), file_digest(path)):
                (self.staging / file).unlink()
            else:
                self._retire(path, old.get(file))
                path.parent.mkdir(exist_ok=True)
                (self.staging / file).replace(path)
        self._remove({file: content for file, content in old.items() if file not in new})
        write_json(self._place(staged.name), Entry(source, new, tuple(sorted(values))))

    def describe(self, description: dict[str, Any]) -> None:
        """Write dataset.json. A user's edit of a key stays until the source changes that key."""
        path, copy = self.folder / "dataset.json", self._state / "dataset.json"
        new = plain(description)
        now = read_json(path) if path.exists() else new
        before = read_json(copy) if copy.exists() else {}
        changed = [key for key in new | before if new.get(key) != before.get(key)]
        if any(now.get(key) not in (before.get(key), new.get(key)) for key in changed):
            self._retire(path, None)
        merged = now | {key: new.get(key) for key in changed}
        write_json(path, {key: value for key, value in merged.items() if value is not None})
        write_json(copy, new)

    def _files(self, name: str) -> dict[str, str]:
        return entry.files if (entry := self.entry(name)) else {}

    def _remove(self, files: dict[str, str]) -> None:
        for file, content in files.items():
            self._retire(self.folder / file, content)

    def _retire(self, path: Path, written: str | None) -> None:
        """Delete a file if it is as it was `written`, and otherwise set it aside."""
        if not path.exists():
            return
        if written and file_digest(path) == written:
            path.unlink()
            return
        places = (
            self.folder / SET_ASIDE / str(n) / path.relative_to(self.folder) for n in count(1)
        )
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        path.replace(place)
        log.warning(f"{path} does not match the source, and may hold edits. It is now {place}.")
