"""What a converter finds in a source folder. Writing it is the same for all of them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autoseg.datasets.cases import Case
from autoseg.errors import InputError, raise_faults
from autoseg.volumes.folders import files_of, visible
from autoseg.volumes.io import read_labels, read_volume
from autoseg.volumes.volume import Volume


@dataclass(frozen=True)
class Conversion:
    name: str
    cases: list[Case]  # those without a label go to imagesUn/
    channels: tuple[str, ...] = ()  # none: planning infers them
    labels: dict[str, int] = field(default_factory=dict)  # none: named by the values found
    patients: dict[str, str] = field(default_factory=dict)
    strata: dict[str, str] = field(default_factory=dict)
    read_scan: Callable[[Path], Volume] = read_volume
    read_label: Callable[[Path, Volume], Volume] = read_labels
    files_of: Callable[[Path], list[Path]] = files_of  # all that have a say in a scan or mask


def paths_of(case: Case) -> list[Path]:
    return [*case.images, *filter(None, [case.label])]


def folders_under(source: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """`source` and all below it. Links are followed, but not round in a circle."""
    if source.is_dir() and (real := source.resolve()) not in above:
        yield source
        for path in visible(source):
            yield from folders_under(path, above | {real})


def folders_named(source: Path, pattern: str) -> list[Path]:
    """At any depth, since unpacking a download often adds a level."""
    found = [f for f in folders_under(source) if re.fullmatch(pattern, f.name, re.IGNORECASE)]
    if not found:
        raise InputError(
            f"{source} has no folder named {pattern.replace('|', ' or ')}. "
            "Give the folder that the download was unpacked into."
        )
    return found


def by_name(files: Iterable[tuple[str, Path]]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    faults = []
    for name, path in files:
        if named.setdefault(name, path) != path:
            faults.append(f"{named[name]} and {path} are both the case {name}. Keep one.")
    raise_faults(faults)
    return named


def orphans(masks: dict[str, Path], scans: Iterable[str]) -> list[str]:
    return [
        f"{masks[name]} has no scan of the case {name}. Add the scan, or remove the mask."
        for name in sorted(masks.keys() - set(scans))
    ]
