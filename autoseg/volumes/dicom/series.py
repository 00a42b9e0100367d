"""Sorting a folder's images into series, and telling scans from scouts and reports."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from autoseg.volumes.dicom.slices import Slice

PARALLEL = 0.99  # the least cosine between the normals of a stack's slices


@dataclass(frozen=True, eq=False)
class Series:
    slices: list[Slice]

    def __str__(self) -> str:
        first = self.slices[0]
        what = first.header.get("SeriesDescription") or first.header.get("Modality") or "untitled"
        return f"{first.series} ({what}, {len(self.slices)} images such as {first.path.name})"

    @property
    def files(self) -> list[Path]:
        return sorted({one.path for one in self.slices})

    @cached_property
    def is_scan(self) -> bool:
        """Whether most of it is one stack, unlike scouts, dose reports and bolus tracking."""
        stack = [one for one in _largest_stack(self.slices) if "LOCALIZER" not in one.kind]
        moves = any(np.abs(one.position - stack[0].position).max() > 1e-3 for one in stack)
        return moves and 2 * len(stack) > len(self.slices)


def sort_into_series(slices: Iterable[Slice]) -> list[Series]:
    grouped = defaultdict(list)
    for one in slices:
        grouped[one.series].append(one)
    return [Series(part) for group in grouped.values() for part in _split_off_scouts(group)]


def _split_off_scouts(slices: list[Slice]) -> list[list[Slice]]:
    """A scout may share its scan's series. It says what it is, or is alone at its angle."""
    stack = set(_largest_stack(slices))
    across = [one for one in slices if one.is_placed and one not in stack]
    scouts = {one for one in slices if "LOCALIZER" in one.kind}
    if len(across) == 1 < len(stack):
        scouts.update(across)
    parts = [[one for one in slices if (one in scouts) == wanted] for wanted in (False, True)]
    return [part for part in parts if part]


def _largest_stack(slices: list[Slice]) -> list[Slice]:
    """The most slices that are about parallel."""
    placed = [one for one in slices if one.is_placed]
    if not placed:
        return []
    axes = np.array([one.geometry["ImageOrientationPatient"] for one in placed])
    normals = np.cross(axes[:, :3], axes[:, 3:])
    parallel = np.abs(np.unique(normals.round(3), axis=0) @ normals.T) > PARALLEL
    return [placed[index] for index in np.flatnonzero(parallel[parallel.sum(1).argmax()])]
