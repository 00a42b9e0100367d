"""The closed contours of a DICOM RT Structure Set, in the voxels of a series."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.errors import InputError
from autoseg.volumes.checks import damaged
from autoseg.volumes.dicom.grid import Grid
from autoseg.volumes.dicom.slices import parsing
from autoseg.volumes.outlines import fill
from autoseg.volumes.volume import LPS

SLACK_SLICES = 0.25  # how far a contour may lie from the middle of its slice
FARTHEST = 2**16  # pixels; no slice is larger
OPEN = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")  # they mark places, and enclose nothing


@dataclass(frozen=True, eq=False)
class StructureSet:
    """Points are parsed on use, so that a flaw in one structure leaves the others readable."""

    source: Path
    series: frozenset[str]  # the UIDs of those it was drawn on; the standard lets them be left out
    frames: frozenset[str]  # the UIDs of its coordinate systems
    contours: dict[str, list[Any]]  # by structure, as pydicom data sets
    repeated: frozenset[str]  # names that several structures have

    def rasterise(self, name: str, grid: Grid) -> np.ndarray:
        """The structure's voxels in the stored slices: (slices, rows, columns)."""
        if name in self.repeated:
            raise InputError(
                f'{self.source} has two structures named "{name}". Rename one, or leave them out '
                "of --structures."
            )
        outlines = defaultdict(list)
        for contour in self.contours[name]:
            index, outline = self._on_slice(self._points(contour, name), name, grid)
            outlines[index].append(outline)
        exclusive = any(_type(contour) == "CLOSEDPLANAR_XOR" for contour in self.contours[name])
        inside = np.zeros(grid.stored_shape, bool)
        for index, drawn in outlines.items():
            inside[index] = fill(drawn, inside.shape[1:], exclusive)
        return inside

    def _points(self, contour: Any, name: str) -> np.ndarray:
        """(points, 3) in LPS mm. From the bytes, which is all that a contour above 64 kB has."""
        text = contour.get_item("ContourData").value
        try:
            return np.array(text.strip(b"\0 \\").split(b"\\"), float).reshape(-1, 3)
        except ValueError:
            raise damaged(self.source, f'a contour of "{name}" is not a list of points') from None

    def _on_slice(self, points: np.ndarray, name: str, grid: Grid) -> tuple[int, np.ndarray]:
        """The slice's index, and the (points, 2) rows and columns in it."""
        to_index = np.linalg.inv(grid.affine) @ LPS
        indices = points @ to_index[:3, :3].T + to_index[:3, 3]
        index = int(np.abs(grid.places[:, 0] - indices[:, 0].mean()).argmin())
        within = indices - grid.places[index]
        # NaN fails this too.
        if not (np.abs(within) <= (SLACK_SLICES, FARTHEST, FARTHEST)).all():
            raise InputError(
                f'{self.source}: a contour of "{name}" at {points[0].tolist()} mm is on no slice '
                f"in {grid.slices[0].path.parent}. Give the whole series that it was drawn on."
            )
        return index, within[:, 1:]


def structure_set(header: Any) -> StructureSet:
    with parsing(header.filename):
        rois = header.StructureSetROISequence
        names = {roi.get("ROINumber"): (roi.get("ROIName") or "").strip() for roi in rois}
        contours: dict[str, list[Any]] = {}
        numbers = defaultdict(set)
        for roi in header.ROIContourSequence:
            number = roi.get("ReferencedROINumber")
            if closed := list(filter(_is_closed, roi.get("ContourSequence") or ())):
                name = names.get(number) or f"ROI {number}"
                contours.setdefault(name, []).extend(closed)
                numbers[name].add(number)
        references = header.get("ReferencedFrameOfReferenceSequence") or []
        series = {
            referenced.get("SeriesInstanceUID")
            for frame in references
            for study in frame.get("RTReferencedStudySequence") or ()
            for referenced in study.get("RTReferencedSeriesSequence") or ()
        }
        frames = {roi.get("ReferencedFrameOfReferenceUID") or "" for roi in rois}
        # The structures' copies may be stale. With several frames, only they tell which is meant.
        if len(references) == 1:
            frames.add(references[0].get("FrameOfReferenceUID") or "")
    repeated = frozenset(name for name, found in numbers.items() if len(found) > 1)
    return StructureSet(
        Path(header.filename),
        frozenset(filter(None, series)),
        frozenset(frames),
        contours,
        repeated,
    )


def _type(contour: Any) -> str:
    return contour.get("ContourGeometricType")


def _is_closed(contour: Any) -> bool:
    points = contour.get_item("ContourData")
    return _type(contour) not in OPEN and points is not None and bool(points.value)
