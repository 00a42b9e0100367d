"""NRRD, MetaImage and GIPL files, and SimpleITK images in memory."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from autoseg.volumes.checks import check_affine, check_size
from autoseg.volumes.volume import LPS, REVERSE, Volume

READERS = {
    ".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO",
    ".gipl": "GiplImageIO",
}  # fmt: skip


def read(path: Path) -> Volume:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(READERS[path.suffix.lower()])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size = reader.GetSize()
    check_size(size[:3], int(np.prod(size[3:])) * reader.GetNumberOfComponents(), path)
    return from_image(reader.Execute(), path)


def write(volume: Volume, path: Path) -> None:
    sitk.WriteImage(to_image(volume), str(path), useCompression=True, compressionLevel=1)


def from_image(image: sitk.Image, source: Path | None = None) -> Volume:
    rank = image.GetDimension()
    spatial = min(rank, 3)
    steps = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:spatial, :spatial] = steps[:spatial, :spatial]
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    data = sitk.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1 and data.ndim > rank:
        data = np.moveaxis(data, -1, 0)
    x, y, z = (*image.GetSize(), 1)[:3]
    volume = Volume(data.reshape(-1, z, y, x), LPS @ affine @ REVERSE, source, header=rank)
    check_affine(affine, volume.name, "direction, spacing or origin")
    return volume


def to_image(volume: Volume) -> sitk.Image:
    # The header of a volume from ITK is its number of axes: a 2D image stays 2D.
    rank = 2 if isinstance(volume.header, int) and volume.header == 2 else 3
    data = volume.data[:, 0] if rank == 2 else volume.data
    vector = len(data) > 1
    image = sitk.GetImageFromArray(np.moveaxis(data, 0, -1) if vector else data[0], vector)
    affine, spacing = LPS @ volume.affine @ REVERSE, volume.spacing_mm[::-1]
    image.SetSpacing(spacing[:rank].tolist())
    image.SetOrigin(affine[:rank, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing)[:rank, :rank].ravel().tolist())
    return image
