"""3D Slicer's segmentations: NRRD files whose header names the segments.

Slicer numbers the segments of each file in the order of drawing, so only their names tell which
class they are. It may spread them over several layers, each with numbers of its own.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from autoseg.errors import InputError
from autoseg.volumes.boxes import values_in
from autoseg.volumes.checks import as_labels, damaged, decoding
from autoseg.volumes.itk_checks import NRRD_ENDINGS, text_header
from autoseg.volumes.volume import Volume

UNNAMED = re.compile(r"segment\d+")  # the key of the name that Slicer gives a new segment


@dataclass(frozen=True)
class Segment:
    name: str
    layer: int
    stored: int  # its value in that layer
    value: int  # in a file of one layer the same; otherwise its place in the list, from 1


def segments_of(path: Path) -> list[Segment]:
    """Empty for a file of any other kind. Only the header is read."""
    if path.suffix.lower() not in NRRD_ENDINGS or not path.is_file():
        return []
    with decoding(path):
        notes, _ = text_header(path)
        numbers = list(takewhile(lambda n: f"Segment{n}_Name:=" in notes, count()))
        # Before Slicer 4.11, each segment was the 1 of a layer to itself.
        layers = [int(notes.get(f"Segment{n}_Layer:=", n)) for n in numbers]
        stored = [int(notes.get(f"Segment{n}_LabelValue:=", 1)) for n in numbers]
    return [
        Segment(
            notes[f"Segment{n}_Name:="], layers[n], stored[n], n + 1 if any(layers) else stored[n]
        )
        for n in numbers
    ]


def name_key(name: str) -> str:
    """The same for "Left kidney" and "left_kidney"."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())


def numbers_agree(segments: Collection[Segment], classes: Mapping[str, int]) -> bool:
    """Whether names and values go together in one way only, which is also that of `classes`."""
    declared = {name_key(name): value for name, value in classes.items()}
    pairs = {(name_key(segment.name), segment.value) for segment in segments}
    named = [value for name, value in pairs if not UNNAMED.fullmatch(name)]
    return (
        len(dict(pairs)) == len(pairs)
        and len(set(named)) == len(named)
        and all(declared.get(name, value) == value for name, value in pairs)
    )


def merge(volume: Volume, segments: list[Segment], classes: Mapping[str, int]) -> Volume:
    """One label map, with the value that `classes` gives each name; without them, the file's."""
    if not classes and len(volume.data) == 1:
        return volume
    by_key = {name_key(name): value for name, value in classes.items()}
    values = [by_key.get(name_key(s.name)) if classes else s.value for s in segments]
    merged = np.zeros(volume.shape, np.min_scalar_type(max(filter(None, values), default=0)))
    for index, layer in enumerate(volume.data):
        layer = as_labels(replace(volume, data=layer[None])).data[0]
        listed = {
            s.stored: (s, v) for s, v in zip(segments, values, strict=True) if s.layer == index
        }
        for stored in values_in(layer):
            if stored not in listed:
                raise damaged(volume.name, f"its header names no segment of the value {stored}")
            segment, value = listed[stored]
            if value is None:
                raise InputError(
                    f'{volume.name} has the segment "{segment.name}", but the classes are '
                    f"{', '.join(classes)}. The files number their segments in different ways, so "
                    "they are matched by name. Rename the segment, or declare a class of its name."
                )
            inside = layer == stored
            if (under := merged[inside & (merged != 0) & (merged != value)]).size:
                raise InputError(
                    f'{volume.name}: the segments "{segments[values.index(under[0])].name}" and '
                    f'"{segment.name}" overlap, but a voxel can have only one class. Subtract one '
                    "from the other, with Logical operators in Slicer's Segment Editor."
                )
            merged[inside] = value
    return replace(volume, data=merged[None])
