"""The regular grid of a series, and where its slices lie in it.

Most series are such a grid already. A tilted gantry shifts each slice against the last, and some
protocols change the spacing on the way; those slices are resampled.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage

from autoseg.errors import InputError
from autoseg.volumes.checks import check_affine, check_size, damaged
from autoseg.volumes.dicom.slices import GEOMETRY, Slice
from autoseg.volumes.volume import LPS

SECTION_GAPS = 3  # this many equal gaps in a row are a spacing that was meant
MISSING_FROM = 1.5  # times the spacing around it; a missing slice doubles a gap


@dataclass(frozen=True, eq=False)
class Grid:
    """The header of a volume that was read from DICOM."""

    slices: list[Slice]  # in the order of Z
    places: np.ndarray  # (slices, 3): the index (z, y, x) of each one's first pixel
    shape: tuple[int, ...]
    affine: np.ndarray  # as a volume's

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return len(self.slices), *self.slices[0].geometry["Rows and Columns"].tolist()

    @property
    def is_resampled(self) -> bool:
        return not np.array_equal(self.places, np.outer(range(len(self.slices)), (1, 0, 0)))

    def place_image(self, stored: np.ndarray) -> np.ndarray:
        """From (slices, rows, columns) to the grid, linearly. The margins get the lowest value."""
        if not self.is_resampled:
            return stored
        planes = self._shifted(stored.astype(np.float32), self.places, 1, stored.min())
        image = np.empty(self.shape, np.float32)
        for z, source in enumerate(self._sources()):
            below, above = planes[int(source)], planes[int(np.ceil(source))]
            image[z] = below + (above - below) * np.float32(source % 1)
        return image

    def place_labels(self, stored: np.ndarray) -> np.ndarray:
        """From (slices, rows, columns) to the grid, by the nearest voxel."""
        if not self.is_resampled:
            return stored
        planes = self._shifted(stored, self.places.round(), 0, 0)
        return np.stack([planes[round(source)] for source in self._sources()])

    def _shifted(
        self, stored: np.ndarray, places: np.ndarray, order: int, margin: float
    ) -> list[np.ndarray]:
        return [
            ndimage.affine_transform(
                plane, (1, 1), -at[1:], self.shape[1:], None, order, "grid-constant", margin
            )
            for plane, at in zip(stored, places, strict=True)
        ]

    def _sources(self) -> np.ndarray:
        """For each plane of the grid, its place among the slices as a fractional index."""
        return np.interp(range(self.shape[0]), self.places[:, 0], range(len(self.slices)))


def fit_grid(slices: list[Slice]) -> Grid:
    first = slices[0]
    series = f"The series {first.series} in {first.path.parent}"
    _check_alike(slices, series)
    along_row, along_column = first.geometry["ImageOrientationPatient"].reshape(2, 3)
    normal = np.cross(along_row, along_column)
    slices = sorted(slices, key=lambda one: float(one.position @ normal))
    row_mm, column_mm = first.geometry["PixelSpacing"]
    # For now, z is the height above the first slice in mm.
    affine = np.eye(4)
    affine[:3] = np.c_[normal, row_mm * along_column, column_mm * along_row, slices[0].position]
    check_affine(affine, series, "orientation, position or spacing")
    offsets = np.array([one.position - slices[0].position for one in slices])
    heights = offsets @ normal
    step, start, z = _levels(heights, slices, series)
    shifts = np.linalg.solve(affine[:3, :3], offsets.T).T[:, 1:]
    shifts = _tilt(shifts, heights, first.geometry["PixelSpacing"], series)
    corner = np.floor(shifts.min(axis=0))
    size = first.geometry["Rows and Columns"] + np.ceil(shifts.max(axis=0)) - corner
    shape = (round(z[-1]) + 1, *map(int, size))
    check_size(shape[::-1], first.header.get("SamplesPerPixel") or 1, series)
    affine[:, 3] = affine @ (start, *corner, 1)
    affine[:, 0] *= step
    check_affine(affine, series, "distance between slices")
    return Grid(slices, np.c_[z, shifts - corner], shape, LPS @ affine)


def _check_alike(slices: list[Slice], series: str) -> None:
    for one in slices:
        frames = len(one.header.get("PerFrameFunctionalGroupsSequence") or ()) or 1
        if int(one.header.get("NumberOfFrames") or 1) != frames or "MOSAIC" in one.kind:
            raise InputError(
                f"{one.path} holds several frames, but does not give the place of each. "
                "Convert the series to NIfTI first, for example with dcm2niix."
            )
        for key in GEOMETRY:
            if not np.isfinite(one.geometry.get(key, np.nan)).all():
                raise damaged(one.path, f"it has no {key}, so its place is unknown")
    for key in ("Rows and Columns", "PixelSpacing", "ImageOrientationPatient"):
        values = np.array([one.geometry[key] for one in slices])
        if other := (np.abs(values - values[0]) > 1e-3).any(axis=1).argmax():
            raise InputError(
                f"{series} is not one grid: {key} is {values[0]} in {slices[0].name} and "
                f"{values[other]} in {slices[other].name}. Move out the slices that do not belong."
            )


def _slack_mm(step_mm: float) -> float:
    """Scanners round positions, some to a tenth of a millimetre."""
    return min(max(0.02 * step_mm, 0.101), 0.2 * step_mm)


def _levels(
    heights: np.ndarray, slices: list[Slice], series: str
) -> tuple[float, float, np.ndarray]:
    """The grid's step and the height of its first plane in mm, and each slice's z in it."""
    if len(slices) == 1:
        return slices[0].thickness_mm, 0, np.zeros(1)
    gaps, even = np.diff(heights), np.arange(len(slices))
    if gaps.min() < 1e-3:
        raise InputError(
            f"{series} has {_pair(slices, int(gaps.argmin()))} at the same position. Remove "
            "copies, and export each phase or echo on its own."
        )
    step = heights[-1] / even[-1]
    if np.abs(heights - step * even).max() <= _slack_mm(step):
        return step, 0, even
    sections = _sections(gaps)
    _check_other_gaps(gaps, sections, slices, series)
    # The grid runs through the finest section, whose slices so stay as they are.
    run, step = min(sections.items(), key=lambda item: item[1], default=(range(1), step))
    start = heights[run.start] - step * round(heights[run.start] / step)
    return step, start, ((heights - start) / step).round(3)


def _sections(gaps: np.ndarray) -> dict[range, float]:
    """The runs of equal gaps, each with its spacing."""
    changes = [i for i in range(1, len(gaps)) if abs(gaps[i] - gaps[i - 1]) > _slack_mm(gaps[i])]
    runs = (range(*ends) for ends in pairwise([0, *changes, len(gaps)]))
    return {run: gaps[run].mean() for run in runs if len(run) >= SECTION_GAPS}


def _check_other_gaps(
    gaps: np.ndarray, sections: dict[range, float], slices: list[Slice], series: str
) -> None:
    """A gap outside the sections may join two of them, but not hide a missing or foreign slice."""
    others = set(range(len(gaps))).difference(*sections)
    for index in sorted(others):
        before = [mm for run, mm in sections.items() if run.stop <= index][-1:]
        after = [mm for run, mm in sections.items() if index < run.start][:1]
        usual = max(before + after, default=gaps.min())
        if gaps[index] > MISSING_FROM * usual:
            raise InputError(
                f"{series} has missing slices: a gap of {gaps[index]:.4g} mm between "
                f"{_pair(slices, index)}, where {usual:.4g} mm is usual. Export the whole series "
                "again."
            )
        if index - 1 in others and abs(gaps[index - 1] + gaps[index] - usual) <= _slack_mm(usual):
            raise InputError(
                f"{series} has {slices[index].name} between two slices that are the usual "
                f"{usual:.4g} mm apart. Export each reconstruction on its own."
            )


def _pair(slices: list[Slice], gap: int) -> str:
    return f"{slices[gap].name} and {slices[gap + 1].name}"


def _tilt(shifts: np.ndarray, heights: np.ndarray, pixel_mm: np.ndarray, series: str) -> np.ndarray:
    """The slices' (y, x) `shifts` in pixels, with zeros where they are only rounding."""
    slack_mm = max(0.25 * pixel_mm.min(), 0.15) + 2e-4 * heights[-1]
    drift_mm = shifts * pixel_mm
    if np.linalg.norm(drift_mm, axis=1).max() <= slack_mm:
        return np.zeros_like(shifts)
    slope = drift_mm[-1] / heights[-1]
    if np.abs(drift_mm - np.outer(heights, slope)).max() > slack_mm or np.linalg.norm(slope) > 1:
        raise InputError(
            f"{series} has slices that are shifted by up to {np.abs(drift_mm).max():.4g} mm, in a "
            "way that no tilted gantry explains. Export each stack of slices on its own."
        )
    return np.where(np.abs(drift_mm).max(axis=0) > slack_mm, shifts, 0)
