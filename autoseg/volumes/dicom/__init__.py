"""DICOM images as volumes: files -> `slices` -> `series` -> `grid` and `pixels` -> `reader`."""

from autoseg.errors import needs_extra

with needs_extra("dicom"):
    from autoseg.volumes.dicom.reader import read

__all__ = ["read"]
