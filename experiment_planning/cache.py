"""Preprocessed cases on disk. A folder is keyed by the preprocessing, an entry by its raw files."""

import atexit
import os
import platform
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from autoseg import ranks
from autoseg.datasets.cases import Case, some
from autoseg.datasets.dataset import Dataset
from autoseg.datasets.labels import Labels
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.cache_file import CachedCase, CaseArrays, read_entry, write_entry
from autoseg.experiment_planning.fingerprint import case_groups
from autoseg.experiment_planning.label_stats import sample_locations
from autoseg.experiment_planning.plan import Preprocessing
from autoseg.experiment_planning.planned import Planned
from autoseg.experiment_planning.preprocess import place, preprocess_labels, preprocessed_slabs
from autoseg.experiment_planning.scans import Scan, content, stamp
from autoseg.experiment_planning.workers import Workers, held
from autoseg.records import digest

__all__ = ["CachedCase", "CaseArrays", "cache_cases", "fill_cache", "remove_outdated"]

CACHE_FORMAT = 2  # raised whenever the same preprocessing gives other arrays
PREFIX = "cache_"
SUBFOLDERS = ("", "unlabelled", "test")  # as `case_groups`; a name may recur among them
CLAIM = ".used-by-"
_claims: dict[Path, BaseFileLock] = {}


def cache_folder(planned: Planned, preprocessing: Preprocessing) -> Path:
    labels = planned.plan.labels
    key = digest([CACHE_FORMAT, preprocessing, labels.values, labels.ignore])
    return planned.folder / f"{PREFIX}{key}"


def cache_cases(
    planned: Planned, preprocessing: Preprocessing, cases: Sequence[Case]
) -> list[CachedCase]:
    """Make the entries that are missing or outdated. Every rank must call this.

    `cases` are the data set's. One whose label was set to None is opened without it.
    """
    known = {
        (c.name, c.images): c for group in case_groups(planned.dataset) for c in group.values()
    }
    originals = [known[case.name, case.images] for case in cases]
    _claim(cache_folder(planned, preprocessing))
    with Workers(len(preprocessing.channels), shared=True) as workers:
        entries = fill_cache(planned, preprocessing, originals, workers)
    return [
        replace(entries[original], labelled=case.label is not None)
        for case, original in zip(cases, originals, strict=True)
    ]


def fill_cache(
    planned: Planned, preprocessing: Preprocessing, cases: Sequence[Case], workers: Workers
) -> dict[Case, CachedCase]:
    folder = cache_folder(planned, preprocessing)
    paths = _entry_paths(planned.dataset, folder)

    def current() -> dict[Case, CachedCase]:
        found = {case: read_entry(case.name, paths[case]) for case in cases}
        return {case: e for case, e in found.items() if e and _is_current(e, case, planned)}

    # Entries are renamed into place, so a complete cache needs no lock, and may be read-only.
    if (entries := ranks.on_first(current)).keys() == set(cases):
        return entries
    if not os.access(folder if folder.exists() else planned.folder, os.W_OK):
        raise InputError(
            f"{folder} is read-only and lacks {some(c.name for c in cases if c not in entries)}. "
            "Make it writable, or copy the workspace."
        )
    faults = []
    with held(folder, wait=True):
        entries = ranks.on_first(current)  # another command may have made some meanwhile
        for subfolder, group in zip(SUBFOLDERS, case_groups(planned.dataset), strict=True):
            missing = [c for c in cases if c not in entries and group.get(c.name) == c]
            write = partial(_write, folder / subfolder, preprocessing, planned.plan.labels)
            for case, result in workers.map(write, missing, "Preprocessing").items():
                if isinstance(result, InputError):
                    faults.append(str(result))
                else:
                    entries[case] = result
    raise_faults(faults)
    return entries


def _is_current(entry: CachedCase, case: Case, planned: Planned) -> bool:
    facts, now = planned.facts(case), stamp(case)
    return entry.source in (now, facts.content if facts.stamp == now else content(case))


def _entry_paths(dataset: Dataset, folder: Path) -> dict[Case, Path]:
    return {
        case: _entry_path(folder / subfolder, case)
        for subfolder, cases in zip(SUBFOLDERS, case_groups(dataset), strict=True)
        for case in cases.values()
    }


def _entry_path(folder: Path, case: Case) -> Path:
    return folder / f"{case.name}.npz"


def _write(folder: Path, preprocessing: Preprocessing, labels: Labels, scan: Scan) -> CachedCase:
    placement = place(scan.image, preprocessing)
    label, locations = None, {}
    if scan.label:
        label = preprocess_labels(scan.label.data[0], labels, placement)
        locations = sample_locations(label, None if labels.ignore is None else labels.ignore_index)
    image = preprocessed_slabs(scan.image, preprocessing, placement)
    shape, path = (len(preprocessing.channels), *placement.shape), _entry_path(folder, scan.case)
    try:
        with np.errstate(over="raise"):
            return write_entry(scan.case.name, path, scan.content, shape, image, label, locations)
    except FloatingPointError:
        raise InputError(
            f"{scan.image.name} has values beyond ±{np.finfo(np.float16).max:g} once normalised. "
            'Give its channel another "scheme" in plans.json, such as "zscore".'
        ) from None


def _claim(folder: Path) -> None:
    """Mark a cache as in use for as long as this process lives."""
    path = folder / _own_claim()
    if not (folder in _claims and path.exists()):
        _give_up(folder)  # on a cache that was deleted since
        with suppress(OSError):  # a read-only cache is used without a claim
            folder.mkdir(parents=True, exist_ok=True)
            _claims[folder] = FileLock(path, thread_local=False).acquire().lock
            atexit.register(_give_up, folder)


def _give_up(folder: Path) -> None:
    if lock := _claims.pop(folder, None):
        _remove(lock)


def _remove(lock: BaseFileLock) -> None:
    """Windows cannot delete a file that is open, here or in a command that looks for claims."""
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


def _own_claim() -> str:
    return f"{CLAIM}{digest([platform.node(), os.getpid()])}"


def _used_by_others(folder: Path) -> bool:
    """Whether another process claims `folder`. The claims of those that have ended are removed."""
    used = False
    for path in folder.glob(f"{CLAIM}*"):
        if path.name != _own_claim():
            try:
                _remove(FileLock(path).acquire(timeout=0).lock)
            except Timeout:
                used = True
    return used


def remove_outdated(planned: Planned, wanted: Collection[Preprocessing]) -> None:
    """Remove other caches, and the entries of cases that are gone, unless a command uses them."""
    keep = {cache_folder(planned, preprocessing) for preprocessing in wanted}
    for folder in planned.folder.glob(f"{PREFIX}{'[0-9a-f]' * 16}"):
        if _used_by_others(folder):
            continue
        if folder in keep:
            current = set(_entry_paths(planned.dataset, folder).values())
            for path in set(folder.rglob("*.npz")) - current:
                path.unlink()
        else:
            _give_up(folder)
            shutil.rmtree(folder)
