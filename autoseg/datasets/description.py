"""dataset.json, in nnU-Net's spelling or the Decathlon's."""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from autoseg.datasets.labels import Labels, LabelValue, Structure
from autoseg.errors import InputError
from autoseg.limits import MAX_CLASSES
from autoseg.records import parse, read_json
from autoseg.volumes.checks import MAX_CHANNELS

Name = Annotated[str, Field(min_length=1)]
# The keys that autoseg acts on, each with the types of value that a misspelling of it would have.
KEYS: dict[str, tuple[type, ...]] = {
    "labels": (dict,),
    "channel_names": (dict, list),
    "modality": (dict, list),
    "regions_class_order": (list,),
    "numTraining": (int,),
    "dataset": (),
    "patients": (dict, str),
    "strata": (dict,),
}
OTHER_WORDS = {"modalities": "modality", "subjects": "patients", "stratum": "strata"}
CORRECT_PATIENTS = (
    'If they are different patients, declare "patients" in dataset.json: ".*" makes each case one.'
)


@dataclass(frozen=True)
class ListedCase:
    images: Annotated[tuple[Name, ...], Field(min_length=1)]
    label: Name


@dataclass(frozen=True)
class Description:
    """The keys that autoseg acts on, but for labels and channels. Others are left to people."""

    __pydantic_config__ = ConfigDict(extra="ignore", coerce_numbers_to_str=True)

    numTraining: int | None = None
    dataset: dict[str, ListedCase] | str | None = None  # as text, it is only a title
    patients: dict[str, Name] | str = field(default_factory=dict)  # as text, a pattern
    strata: dict[str, Name] = field(default_factory=dict)


def read_description(path: Path) -> tuple[Description, tuple[str, ...] | None, Labels]:
    data = read_keys(path)
    description = parse(Description, data, path)
    return description, channels_from_json(data, path), labels_from_json(data, path)


def read_keys(path: Path) -> dict[str, Any]:
    """A dataset.json with the known keys in their usual capitals. A misspelt one is refused."""
    known = {key.lower(): key for key in KEYS} | OTHER_WORDS
    data: dict[str, Any] = {}
    for written, value in parse(dict[str, Any], read_json(path), path).items():
        key = next((key for key in KEYS if key.lower() == written.lower()), written)
        if key in data and data[key] != value:
            raise InputError(
                f'{path} has the key "{key}" twice, in different capitals, with '
                f"{reprlib.repr(data[key])} and {reprlib.repr(value)}. Keep one."
            )
        data[key] = value
    for written, value in data.items():
        for near in difflib.get_close_matches(written.lower(), known, n=1, cutoff=0.8):
            if (meant := known[near]) not in data and isinstance(value, KEYS[meant]):
                raise InputError(
                    f'{path}: "{written}" is not a known key, so it would have no effect. Write '
                    f'"{meant}", or give it a quite different name if it is only a note.'
                )
    return data


def channels_from_json(data: dict[str, Any], source: object) -> tuple[str, ...] | None:
    """The channels' names in the order of their numbers; None if `data` does not give them."""
    readings = {
        key: _channel_names(data[key], key, source)
        for key in ("channel_names", "modality")
        # Beside channel_names, a modality in words is only a description.
        if key in data
        and not (key == "modality" and "channel_names" in data and _is_text(data[key]))
    }
    if len({tuple(name.lower() for name in names) for names in readings.values()}) > 1:
        raise InputError(
            f'{source}: "channel_names" is {list(readings["channel_names"])}, but "modality" is '
            f"{list(readings['modality'])}. Keep one."
        )
    return next(iter(readings.values()), None)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _channel_names(entry: Any, key: str, source: object) -> tuple[str, ...]:
    names = [entry] if _is_text(entry) else entry
    if isinstance(entry, dict):
        by_number = {int(number): name for number, name in entry.items() if _is_number(number)}
        names = [by_number.get(index) for index in range(len(entry))]
    valid = isinstance(names, list) and all(_is_text(name) and name.strip() for name in names)
    if not valid or not 1 <= len(names) <= MAX_CHANNELS:
        raise InputError(
            f'{source}: "{key}" is {reprlib.repr(entry)}. Name 1 to {MAX_CHANNELS} channels, '
            'numbered from 0 without gaps, as in {"0": "CT", "1": "PET"}.'
        )
    return parse(dict[str, tuple[Name, ...]], {key: [name.strip() for name in names]}, source)[key]


def _is_number(text: str) -> bool:
    return text.strip().isdecimal() and len(text) < 20


def labels_from_json(data: Any, source: object) -> Labels:
    """The labels of a whole dataset.json: classes, or regions if any entry lists several values."""
    entries = _label_entries(data, source)
    ignore = entries.pop("ignore", None)
    if ignore is not None and len(ignore) != 1:
        raise InputError(f'{source}: "labels.ignore" is {list(ignore)}. Give it one value.')
    for name, values in entries.items():
        if (name.lower() == "background" and values != (0,)) or (0 in values and len(values) > 1):
            raise InputError(
                f'{source}: "labels.{name}" is {list(values)}, but the background is 0 and nothing '
                "else is. Renumber the labels here and in the label maps."
            )
    owners: dict[tuple[int, ...], str] = {}
    for name, values in entries.items():
        if owners.setdefault(values, name) != name:
            raise InputError(
                f'{source}: "labels" gives {list(values)} to both "{owners[values]}" and "{name}". '
                "Keep one."
            )
    structures = [Structure(name, values) for name, values in entries.items() if values != (0,)]
    if not 1 <= len(structures) <= MAX_CLASSES:
        raise InputError(
            f'{source}: "labels" has {len(structures)} classes beside the background. '
            f"Give between 1 and the limit of {MAX_CLASSES}."
        )
    order = None
    if any(len(structure.values) > 1 for structure in structures):
        order = _region_order(data, structures, source)
    else:
        structures.sort(key=lambda structure: structure.values)
    try:
        return Labels(tuple(structures), order, ignore[0] if ignore else None)
    except ValueError as error:
        raise InputError(f'{source}: in "labels", {error}. Correct it.') from None


def _label_entries(data: Any, source: object) -> dict[str, tuple[int, ...]]:
    """Name to sorted values, in the order written."""
    entries = data.get("labels") if isinstance(data, dict) else None
    if not isinstance(entries, dict):
        state = "missing" if entries is None else reprlib.repr(entries)
        raise InputError(
            f'{source}: "labels" is {state}. Give each class its value, as in '
            '"labels": {"background": 0, "tumour": 1}.'
        )
    if all(_is_number(key) and _is_text(name) for key, name in entries.items()):
        numbers: dict[str, str] = {}
        for number, name in entries.items():
            if numbers.setdefault(name, number) != number:
                raise InputError(
                    f'{source}: "labels" calls both {numbers[name]} and {number} "{name}". '
                    "Give each its own name."
                )
        entries = numbers
    checked = {}
    for name, value in entries.items():
        key = f"labels.{name}"
        values = value if isinstance(value, list) else [value]
        if not name.strip() or not values or any(isinstance(v, bool) for v in values):
            raise InputError(f'{source}: "{key}" is {value!r}. Give it a name and a whole number.')
        members = {parse(dict[Name, LabelValue], {key: v}, source)[key] for v in values}
        checked["ignore" if name.lower() == "ignore" else name] = tuple(sorted(members))
    return checked


def _region_order(data: Any, regions: list[Structure], source: object) -> tuple[int, ...]:
    key = "regions_class_order"
    order = data.get(key)
    if not isinstance(order, list) or len(order) != len(regions):
        raise InputError(
            f'{source}: "{key}" is {"missing" if order is None else reprlib.repr(order)}, but '
            f'"labels" has {len(regions)} regions. List the value to paint for each, in order.'
        )
    return parse(dict[str, tuple[LabelValue, ...]], {key: order}, source)[key]


def labels_by_value(values: Iterable[int]) -> Labels:
    """Classes named by their values, for label maps that come without a description."""
    found = sorted({int(value) for value in values} - {0})
    if not 1 <= len(found) <= MAX_CLASSES:
        raise InputError(
            f"The label maps hold {len(found)} values beside the background, but 1 to "
            f"{MAX_CLASSES} are needed. Check that they are the label maps."
        )
    return Labels(tuple(Structure(str(value), (value,)) for value in found))
