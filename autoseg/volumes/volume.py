"""Voxels together with their place in the world."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

# Files index voxels as (x, y, z): `affine @ REVERSE` turns their affine into ours, and back.
REVERSE = np.eye(4)[[2, 1, 0, 3]]
# DICOM and ITK count towards left and posterior: `LPS @ affine` goes either way.
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan or a label map. As read from a file, the slowest stored axis comes first."""

    data: np.ndarray  # (C, Z, Y, X); a label map has C = 1 and a 2D picture Z = 1
    affine: np.ndarray  # (4, 4), array index (z, y, x, 1) -> RAS+ position in mm
    source: Path | None = None  # the file, for messages
    header: Any = None  # what the reader kept, so that a mask gets the same header
    suv_factors: tuple[float, ...] = ()  # by channel: what made SUV of a PET's stored values
    # The affine that other programs see, where the file says more than they read: a unit, or a
    # picture's pixel size. A mask that was made with one of them has this affine.
    plain_affine: np.ndarray | None = None
    missing: np.ndarray | None = None  # (C, Z, Y, X): where `data` has 0 for NaN, if anywhere
    itk_spacing: tuple[float, ...] = ()  # (z, y, x) to the last bit, which a tilted affine loses

    @property
    def name(self) -> str:
        return str(self.source or "The image in memory")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[1:]

    @property
    def spacing_mm(self) -> np.ndarray:
        """Voxel size along the three array axes."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def plain(self) -> "Volume":
        if self.plain_affine is None:
            return self
        return replace(self, affine=self.plain_affine, plain_affine=None)

    def filled(self, values: float | np.ndarray) -> "Volume":
        """With `values` in the missing voxels."""
        if self.missing is None:
            return self
        return replace(self, data=np.where(self.missing, values, self.data), missing=None)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000
