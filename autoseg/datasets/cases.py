"""Which files in a folder make up which case."""

import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from autoseg.errors import InputError, raise_faults
from autoseg.volumes.folders import choose_inputs, holds_dicom, is_dicom, visible, without_previews
from autoseg.volumes.io import ENDINGS, SegmentValues, check_exists, split_ending

CHANNEL_SUFFIX = re.compile(r"(.+)_([0-9]{4})", re.DOTALL)
MAX_NAME_BYTES = 230  # leaves room for an ending within the usual limit of 255


@dataclass(frozen=True)
class Case:
    name: str
    images: tuple[Path, ...]  # a file a channel, or one file with all of them
    label: Path | None = None
    segments: SegmentValues = ()  # for `read_labels`


def find_images(
    folder_or_file: Path, channels: int, faults: list[str] | None = None
) -> dict[str, tuple[Path, ...]]:
    """The files of each case, by name. With `faults`, a faulty case is added there and left out.

    One file of several channels brings its siblings. A DICOM series is its folder.
    """
    path = Path(folder_or_file)
    check_exists(path)
    found: list[str] = []
    if path.is_dir():
        scans = choose_inputs(path, list_scans(path))
        if not scans:
            raise no_scans(path)
    else:
        scans = _with_siblings(path, channels)
    images = group_channels(scans, channels, found)
    report(found, faults)
    return images


def find_masks(folder: Path, faults: list[str] | None = None) -> dict[str, Path]:
    """The label maps in `folder`, by case name. An empty folder has none."""
    check_exists(folder)
    files = [path for path in visible(folder) if split_ending(path)[1] and not path.is_dir()]
    files = without_previews(files)
    found: list[str] = []
    masks = group_channels(files, 1, found, whole={stem_of(path) for path in files})
    report(found, faults)
    return {name: paths[0] for name, paths in masks.items()}


def report(found: list[str], faults: list[str] | None) -> None:
    """Add what was `found` to the caller's list, or raise it if the caller keeps none."""
    if faults is None:
        raise_faults(found)
    else:
        faults.extend(found)


def list_scans(folder: Path) -> list[Path]:
    scans = [p for p in visible(folder) if (holds_dicom(p) if p.is_dir() else split_ending(p)[1])]
    return without_previews(scans)


def no_scans(folder: Path) -> InputError:
    names = [path.name + "/" * path.is_dir() for path in visible(folder)]
    return InputError(
        f"{folder} has no images: it holds {some(names, 8) or 'nothing'}. Give a folder of files "
        f"that end in {', '.join(ENDINGS)}, or of DICOM series."
    )


def some(items: Iterable[str] | Iterable[int], most: int = 20) -> str:
    """The first few in order, for a message."""
    texts = list(map(str, sorted(items)))
    return ", ".join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


def stem_of(path: Path) -> str:
    return normal_name(path.name if path.is_dir() else split_ending(path)[0])


def normal_name(name: str) -> str:
    """macOS stores é as two characters and others as one; both spell the same case."""
    return unicodedata.normalize("NFC", name)


def name_fault(name: str, source: object) -> str | None:
    """Why `name` cannot be a case's, which becomes part of file names and of tables."""
    broken = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if broken or not name or name[0] == "." or "/" in name or "\\" in name:
        cause = "must be UTF-8 text with no slash, control character or leading dot"
    elif len(name.encode()) > MAX_NAME_BYTES:
        cause = f"is longer than {MAX_NAME_BYTES} bytes"
    else:
        return None
    return f"{source}: the case name {reprlib.repr(name)} {cause}. Rename it."


def count_channel_files(scans: Iterable[Path], names: Collection[str]) -> int:
    """With no channels declared, numbered files are channels if their case is among `names`."""
    matches = [CHANNEL_SUFFIX.fullmatch(stem) for stem in map(stem_of, scans) if stem not in names]
    return 1 + max((int(match[2]) for match in matches if match and match[1] in names), default=0)


def group_channels(
    scans: Iterable[Path], channels: int, faults: list[str], whole: Collection[str] = ()
) -> dict[str, tuple[Path, ...]]:
    """Group `<case>_<channel>` files. A stem in `whole` is a case's name, digits and all."""
    stems = {path: stem_of(path) for path in scans}
    # With one channel only _0000 is a suffix; so too where no file is a first channel.
    numbered = channels > 1 and any(stem.endswith("_0000") for stem in stems.values())
    grouped: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path, stem in stems.items():
        match = None if stem in whole else CHANNEL_SUFFIX.fullmatch(stem)
        if match and (numbered or match[2] == "0000"):
            grouped[match[1]].append((int(match[2]), path))
        else:
            grouped[stem].append((0, path))
    images: dict[str, tuple[Path, ...]] = {}
    spellings: dict[str, Path] = {}
    for name, files in sorted(grouped.items()):
        paths = tuple(path for _, path in sorted(files))
        twin = spellings.setdefault(name.casefold(), paths[0])
        if twin != paths[0]:
            faults.append(
                f"{twin} and {paths[0]} differ only in capitals, so their results would overwrite "
                "each other on many disks. Rename one."
            )
        elif fault := name_fault(name, paths[0].parent) or _numbering_fault(name, sorted(files)):
            faults.append(fault)
        else:
            images[name] = paths
    return images


def _numbering_fault(name: str, files: list[tuple[int, Path]]) -> str | None:
    """Too few files are found on reading, because one file may hold several channels."""
    for expected, (index, path) in enumerate(files):
        if index < expected:
            return f"{files[expected - 1][1]} and {path} are both the case {name}. Keep one."
        if index > expected:
            missing = path.with_name(f"{name}_{expected:04}{split_ending(path)[1]}")
            return f"The case {name} has {path.name}, but {missing} is missing. Add that channel."
    return None


def _with_siblings(file: Path, channels: int) -> list[Path]:
    if is_dicom(file):
        raise InputError(f"{file} is one DICOM file. Give the folder of its series.")
    match = CHANNEL_SUFFIX.fullmatch(stem_of(file))
    if channels == 1 or not match:
        return [file]
    pattern = re.compile(re.escape(match[1]) + "_[0-9]{4}")
    siblings = [path for path in list_scans(file.parent) if pattern.fullmatch(stem_of(path))]
    return siblings if any(stem_of(path).endswith("_0000") for path in siblings) else [file]
