"""Where raw data, caches and results lie, and how a data set is found by number or name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from autoseg.errors import InputError
from autoseg.files import atomic
from autoseg.volumes.folders import absolute, visible

NUMBERED = re.compile(r"(?:Dataset|Task)([0-9]+)(?:_(.*))?", re.IGNORECASE)
SOURCE = "source.txt"  # in a preprocessed folder: the raw folder that it was planned from


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, root: Path | str | None = None) -> "Workspace":
        return cls(Path(root or os.environ.get("AUTOSEG_ROOT") or ".").expanduser().absolute())

    @property
    def raw(self) -> Path:
        return self.root / "raw"

    def preprocessed(self, name: str) -> Path:
        return self.root / "preprocessed" / name

    def results(self, name: str) -> Path:
        return self.root / "results" / name

    def find(self, dataset: str | int | Path) -> Path:
        """The raw folder of a data set given by number, by name or by path."""
        places = self._raw_places()
        if folder := _search(dataset, places):
            return folder
        planned = _search(dataset, [self.preprocessed("")])
        source = self.source(planned.name) if planned else None
        if source is None:
            raise _not_found(dataset, places)
        if not source.is_dir():
            raise InputError(
                f"The data set {dataset} was planned from {source}, which is gone. Put it back, or "
                "plan again with the path of its folder."
            )
        return source

    def name_of(self, dataset: str | int | Path) -> str:
        """The full name of a data set, also when its raw data is gone."""
        places = [*self._raw_places(), self.preprocessed(""), self.results("")]
        if folder := _search(dataset, places):
            return folder.name
        raise _not_found(dataset, places)

    def source(self, name: str) -> Path | None:
        """The raw folder that a data set was last planned from."""
        record = self.preprocessed(name) / SOURCE
        if not record.is_file():
            return None
        return absolute(self.root) / os.fsdecode(record.read_bytes().rstrip(b"\r\n"))

    def record_source(self, raw: Path) -> None:
        """As a relative path if it lies in the workspace, which may be moved or copied."""
        root = absolute(self.root)
        path = raw.relative_to(root) if raw.is_relative_to(root) else raw
        with atomic(self.preprocessed(raw.name) / SOURCE) as partial:
            partial.write_bytes(os.fsencode(path) + b"\n")

    def _raw_places(self) -> list[Path]:
        theirs = os.environ.get("nnUNet_raw")  # noqa: SIM112 (nnU-Net's spelling)
        return [self.raw, *([Path(theirs).absolute()] if theirs else [])]


def _search(dataset: str | int | Path, places: list[Path]) -> Path | None:
    text = str(dataset)
    if isinstance(dataset, Path) or text in (".", "..") or Path(text).name != text:
        return _given_folder(Path(text).expanduser())
    for place in places:
        matches = matching_folders(place, text)
        if len(matches) > 1:
            raise InputError(
                f"The data set {text} could be {' or '.join(m.name for m in matches)} in "
                f"{place}. Give the full name."
            )
        if matches:
            return matches[0]
    return _given_folder(Path(text)) if text and Path(text).is_dir() else None


def _not_found(dataset: object, places: list[Path]) -> InputError:
    names = sorted({folder.name for place in places for folder in _folders(place)})
    return InputError(
        f"There is no data set {dataset} in {' or '.join(map(str, places))}; found "
        f"{', '.join(names) or 'none'}. Give the path of its folder, or the workspace with "
        "--root, or make it with autoseg_convert."
    )


def matching_folders(place: Path, text: str) -> list[Path]:
    """The folders that `text` names: Dataset004_Heart is also 4, Dataset004 and heart."""
    folders = _folders(place)
    exact = [folder for folder in folders if folder.name == text]
    return exact or [folder for folder in folders if _is_called(folder.name, text.casefold())]


def _is_called(name: str, text: str) -> bool:
    match = NUMBERED.fullmatch(name)
    if match and text.isdecimal():
        return int(match[1]) == int(text)
    spellings = [name, name.partition("_")[0], match[2] or name] if match else [name]
    return text in [spelling.casefold() for spelling in spellings]


def _folders(place: Path) -> list[Path]:
    return [path for path in visible(place) if not path.is_file()] if place.is_dir() else []


def _given_folder(path: Path) -> Path:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a data set's number, name or folder.")
    return absolute(path)
