"""The closed contours of a DICOM RT Structure Set, and the voxels that they enclose."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skimage.draw import polygon

from autoseg.errors import InputError
from autoseg.volumes.checks import decoding
from autoseg.volumes.dicom import read_header
from autoseg.volumes.volume import LPS, Volume

SLACK_SLICES = 0.25  # how far a contour may lie from the middle of its slice


@dataclass(frozen=True, eq=False)
class StructureSet:
    source: Path
    series: frozenset[str]  # the UIDs of those it was drawn on; the standard lets them be left out
    frames: frozenset[str]  # the UIDs of its coordinate systems
    contours: dict[str, list[np.ndarray]]  # by structure: (points, 3) in LPS mm

    def rasterise(self, name: str, like: Volume) -> np.ndarray:
        """Whether each voxel's centre is inside the structure. A contour in another is a hole."""
        inside = np.zeros(like.shape, bool)
        to_index = np.linalg.inv(like.affine) @ LPS
        for points in self.contours[name]:
            z, y, x = to_index[:3, :3] @ points.T + to_index[:3, 3:]
            index = np.rint(z.mean())
            if not (np.abs(z - index).max() <= SLACK_SLICES and 0 <= index < len(inside)):
                raise InputError(
                    f'{self.source}: a contour of "{name}" at {points[0].tolist()} mm is on no '
                    f"slice of {like.name}. Give the whole series that it was drawn on."
                )
            inside[int(index)][polygon(y, x, like.shape[1:])] ^= True
        return inside


def read_structure_set(path: Path) -> StructureSet:
    header = read_header(path)
    with decoding(path):
        rois = header.StructureSetROISequence
        names = {roi.ROINumber: (roi.get("ROIName") or f"ROI {roi.ROINumber}") for roi in rois}
        contours: dict[str, list[np.ndarray]] = {}
        owners: dict[str, int] = {}
        for roi in header.ROIContourSequence:
            name = names[roi.ReferencedROINumber].strip()
            closed = [
                np.array(contour.ContourData, float).reshape(-1, 3)
                for contour in roi.get("ContourSequence", ())
                # Points and open lines mark places, and enclose nothing.
                if contour.ContourGeometricType in ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
            ]
            if closed:
                if owners.setdefault(name, roi.ReferencedROINumber) != roi.ReferencedROINumber:
                    raise InputError(f'{path} has two structures named "{name}". Rename one.')
                contours.setdefault(name, []).extend(closed)
        series = frozenset(
            referenced.SeriesInstanceUID
            for frame in header.get("ReferencedFrameOfReferenceSequence", ())
            for study in frame.get("RTReferencedStudySequence", ())
            for referenced in study.get("RTReferencedSeriesSequence", ())
        )
        frames = frozenset(roi.ReferencedFrameOfReferenceUID for roi in rois)
    return StructureSet(path, series, frames, contours)
