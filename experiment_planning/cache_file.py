"""One cached case: an uncompressed .npz whose members are memory-mapped, so a patch costs a patch.

The archive's comment says where each member lies, which saves parsing it for every patch.
"""

import math
import mmap
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import DTypeLike
from pydantic_core import from_json, to_json

from autoseg.errors import InputError
from autoseg.files import atomic

ALIGNMENT = 64
FIXED_HEADER_BYTES = 30 + 20 + 4  # a zip member's header, its zip64 field, the head of our padding
PADDING_FIELD = 0xD935  # the extra field that zipalign uses


@dataclass(frozen=True, eq=False)
class CaseArrays:
    """Read-only views of the file, which is unmapped when the last of them is dropped."""

    image: np.ndarray  # (C, D, H, W) float16
    label: np.ndarray | None  # (D, H, W) indices
    # (n, 3) voxels of each foreground index that is present; with an ignore label, 0 -> annotated
    locations: dict[int, np.ndarray]


@dataclass(frozen=True)
class CachedCase:
    name: str
    path: Path
    source: str  # the content of the raw files; in version 0.1, their stamp
    members: dict[str, tuple[int, str, Sequence[int]]]  # offset, dtype, shape
    counts: Sequence[tuple[int, int]]  # each index with its number of rows in `locations`
    comment: bytes
    labelled: bool = True  # False hides the labels

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.members["image"][2][1:])

    def open(self) -> CaseArrays:
        with self.path.open("rb", buffering=0) as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        if mapped[-len(self.comment) :] != self.comment:
            raise InputError(
                f"{self.path} has changed while in use. Run the same command again, and leave the "
                f"files of the case {self.name} alone meanwhile."
            )
        arrays = {
            key: np.frombuffer(mapped, dtype, math.prod(shape), offset).reshape(shape)
            for key, (offset, dtype, shape) in self.members.items()
        }
        if not (self.labelled and "label" in arrays):
            return CaseArrays(arrays["image"], None, {})
        locations, start = {}, 0
        for index, count in self.counts:
            locations[index] = arrays["locations"][start : start + count]
            start += count
        return CaseArrays(arrays["image"], arrays["label"], locations)


def read_entry(name: str, path: Path) -> CachedCase | None:
    """None if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _entry(name, path, archive.comment)
    except (FileNotFoundError, zipfile.BadZipFile, ValueError):
        return None


def _entry(name: str, path: Path, comment: bytes) -> CachedCase:
    source, members, counts = from_json(comment)
    return CachedCase(name, path, source, members, counts, comment)


def write_entry(
    name: str,
    path: Path,
    source: str,
    shape: tuple[int, ...],
    image: Iterator[np.ndarray],
    label: np.ndarray | None,
    locations: dict[int, np.ndarray],
) -> CachedCase:
    """`image` yields the (C, D, H, W) `shape` piece by piece."""
    with (
        atomic(path) as partial,
        partial.open("wb") as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        members = {}

        def add(key: str, dtype: DTypeLike, shape: tuple[int, ...], parts: Iterable) -> None:
            info, descr = zipfile.ZipInfo(f"{key}.npy"), np.dtype(dtype).str
            padding = -(stream.tell() + FIXED_HEADER_BYTES + len(info.filename)) % ALIGNMENT
            info.extra = struct.pack("<HH", PADDING_FIELD, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                header = {"descr": descr, "fortran_order": False, "shape": shape}
                write_array_header_1_0(member, header)
                members[key] = (stream.tell(), descr, shape)
                for part in parts:
                    member.write(np.ascontiguousarray(part, dtype).data)

        add("image", np.float16, shape, image)
        if label is not None:
            add("label", label.dtype, label.shape, [label])
            add("locations", np.int32, (sum(map(len, locations.values())), 3), locations.values())
        counts = [(index, len(voxels)) for index, voxels in locations.items()]
        archive.comment = to_json([source, members, counts])
    return _entry(name, path, archive.comment)
