"""Which cases train and which validate: made, read from nnU-Net, or written by hand."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import normal_name, some
from autoseg.datasets.dataset import Dataset
from autoseg.datasets.description import CORRECT_PATIENTS
from autoseg.datasets.workspace import NUMBERED, matching_folders
from autoseg.errors import InputError
from autoseg.experiment_planning.presets import HELD_OUT, Preset
from autoseg.records import Record, check_version, parse, read_json, write_json

SPLITS = "splits.json"
NNUNET_SPLITS = "splits_final.json"
FORMAT_VERSION = 1
DEFAULT_FOLDS = 5
SEED = 12345  # nnU-Net's


@dataclass(frozen=True)
class Split(Record):
    train: tuple[str, ...]
    val: tuple[str, ...]
    test: tuple[str, ...] = ()  # labelled cases that are scored at the end and choose nothing


Splits = tuple[Split, ...]


def read_splits(path: Path) -> Splits:
    """Ours or nnU-Net's. Ours has a format version in each entry, so that it stays a list."""
    entries = read_json(path)
    if not isinstance(entries, list) or not entries:
        raise InputError(
            f'{path} holds no folds. Write it as [{{"train": [cases], "val": [cases]}}, ...].'
        )
    for entry in entries:
        check_version(entry, FORMAT_VERSION, path)
        if isinstance(entry, dict) and entry.get("format_version") == FORMAT_VERSION:
            del entry["format_version"]
    return tuple(
        Split(*(tuple(map(normal_name, names)) for names in (split.train, split.val, split.test)))
        for split in parse(Splits, entries, path)
    )


def write_splits(path: Path, splits: Splits) -> None:
    entries = [
        {"format_version": FORMAT_VERSION, "train": split.train, "val": split.val}
        | ({"test": split.test} if split.test else {})
        for split in splits
    ]
    write_json(path, entries)


def find_nnunet_splits(dataset: Dataset) -> Path | None:
    folders = [dataset.folder]
    if theirs := os.environ.get("nnUNet_preprocessed"):  # noqa: SIM112 (nnU-Net's spelling)
        folders += [Path(theirs) / dataset.name]
        # nnU-Net knows the Decathlon's Task04_Heart as Dataset004_Heart.
        if (match := NUMBERED.fullmatch(dataset.name)) and match[2]:
            folders += matching_folders(Path(theirs), f"Dataset{int(match[1]):03}_{match[2]}")
    return next((f / NNUNET_SPLITS for f in folders if (f / NNUNET_SPLITS).exists()), None)


def make_splits(dataset: Dataset, folds: int | None, preset: Preset | None) -> tuple[Splits, str]:
    """The splits and the reason for them. `folds` is what the user asked for."""
    scans: dict[str, list[str]] = defaultdict(list)
    for name in sorted(dataset.train):
        scans[dataset.patients.get(name, name)].append(name)
    patients = [scans[patient] for patient in sorted(scans)]
    counted = f"{len(patients)} {'patient' if dataset.patients else 'case'}"
    if folds is not None and folds > len(patients):
        raise InputError(
            f"{folds} folds were asked for, but {dataset.folder} has only {counted}(s). "
            "Ask for fewer folds with --folds, or add cases."
        )
    if len(patients) == 1:
        return (Split(tuple(patients[0]), ()),), f"with only {counted}, none is held out"

    # The order in which scikit-learn's KFold would take them.
    order = np.random.RandomState(SEED).permutation(len(patients))
    shuffled = [patients[index] for index in order]
    wanted = folds or (preset.folds if preset else DEFAULT_FOLDS)
    if wanted is None:
        splits: Splits = (_fixed_split(dataset, shuffled),)
        reason = "one fixed split in the paper's proportions, 82 to 10 to 10"
    else:
        count = min(wanted, len(patients))
        parts = _deal(dataset, shuffled, count) if dataset.strata else _cut(shuffled, count)
        splits = tuple(_split(dataset, part) for part in parts)
        origin = "as asked" if folds else f"as in {preset.source}" if preset else "as in nnU-Net"
        reason = f"{count} folds, {origin if count == wanted else f'as there are only {counted}s'}"
    reason += "; a patient's scans stay together" * bool(dataset.patients)
    return splits, reason + "; each stratum is spread evenly" * bool(dataset.strata)


def _cut(patients: Sequence[list[str]], count: int) -> list[list[str]]:
    runs = np.array_split(np.arange(len(patients)), count)
    return [[name for index in run for name in patients[index]] for run in runs]


def _deal(dataset: Dataset, patients: Sequence[list[str]], count: int) -> list[list[str]]:
    """Each patient goes to the fold with the fewest scans of that stratum, the largest first."""
    parts: list[list[str]] = [[] for _ in range(count)]
    held: Counter[tuple[int, str]] = Counter()
    for scans in sorted(patients, key=lambda scans: (_stratum(dataset, scans), -len(scans))):
        stratum = _stratum(dataset, scans)
        fold = min(range(count), key=lambda fold: (held[fold, stratum], len(parts[fold])))
        parts[fold] += scans
        held[fold, stratum] += len(scans)
    return parts


def _fixed_split(dataset: Dataset, patients: Sequence[list[str]]) -> Split:
    by_stratum = sorted(patients, key=lambda scans: _stratum(dataset, scans))
    held_out = min(2 * max(1, round(HELD_OUT * len(patients))), len(patients) - 1)
    picks = [by_stratum[int((i + 0.5) * len(patients) / held_out)] for i in range(held_out)]
    val, test = ([name for scans in picks[start::2] for name in scans] for start in (0, 1))
    return _split(dataset, val, test)


def _stratum(dataset: Dataset, scans: list[str]) -> str:
    return dataset.strata.get(scans[0], "")


def _split(dataset: Dataset, val: Sequence[str], test: Sequence[str] = ()) -> Split:
    train = dataset.train.keys() - {*val, *test}
    return Split(tuple(sorted(train)), tuple(sorted(val)), tuple(sorted(test)))


def split_faults(
    splits: Splits, dataset: Dataset, source: Path, complete: bool, patients_found: bool = True
) -> list[str]:
    """Unless the data set is `complete`, a name it lacks may be a case left out for a fault."""
    faults = []
    named = {name for split in splits for names in vars(split).values() for name in names}
    if complete and (unknown := named - dataset.train.keys()):
        faults.append(
            f"{source} names {some(unknown)}, which {dataset.folder} does not have among its "
            "labelled cases. Correct the names, or plan again."
        )
    several = (
        patients_found and len({dataset.patients.get(name, name) for name in dataset.train}) > 1
    )
    for fold, split in enumerate(splits):
        where = f"{source}: in fold {fold},"
        for key, names in vars(split).items():
            if not names and (key == "train" or (key == "val" and several)):
                faults.append(f'{where} "{key}" is []. Put at least one case there.')
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                faults.append(f'{where} "{key}" has {some(repeated)} twice. Keep each once.')
        for (key, names), (other_key, others) in combinations(vars(split).items(), 2):
            if shared := shared_patients(dataset, names, others):
                faults.append(
                    f'{where} "{key}" and "{other_key}" share a case or a patient: '
                    f"{some(shared)}. Keep all of a patient's scans on one side. {CORRECT_PATIENTS}"
                )
    return faults


def without_test_patients(dataset: Dataset, names: Collection[str]) -> list[str]:
    """Of labelled or unlabelled cases, those that share no patient with imagesTs."""
    tested = shared_patients(dataset, names, map(dataset.test_key, dataset.test))
    return [name for name in names if name not in tested]


def shared_patients(dataset: Dataset, names: Iterable[str], others: Iterable[str]) -> set[str]:
    """The cases, of either group, whose patient is in both."""
    one, other = ({n: dataset.patients.get(n, n) for n in group} for group in (names, others))
    both = set(one.values()) & set(other.values())
    return {name for name, patient in (one | other).items() if patient in both}
