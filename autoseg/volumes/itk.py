"""NRRD and MetaImage files, and SimpleITK images in memory."""

import errno
import math
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from autoseg.volumes.checks import check_affine, check_size
from autoseg.volumes.itk_checks import check_header, check_payload
from autoseg.volumes.volume import LPS, REVERSE, Volume

READERS = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
}


def read(path: Path) -> Volume:
    check_header(path)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(READERS[path.suffix.lower()])
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    check_size(size[:3], math.prod(size[3:]) * components, path)
    component_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    check_payload(path, math.prod(size), components * component_bytes)
    return from_image(reader.Execute(), path)


def write(volume: Volume, path: Path) -> None:
    lower = path.with_suffix(path.suffix.lower())  # or ITK would choose another name
    try:
        sitk.WriteImage(to_image(volume), str(lower), useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(errno.EIO, "ITK could not write it") from error
    lower.replace(path)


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
    data, stated = data.reshape(-1, z, y, x), (*image.GetSpacing(), 1.0)[2::-1]
    volume = Volume(data, LPS @ affine @ REVERSE, source, header=rank, itk_spacing=stated)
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
