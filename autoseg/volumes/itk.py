"""NRRD and MetaImage files, and SimpleITK images in memory."""

import errno
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from autoseg.errors import InputError
from autoseg.volumes.checks import check_affine, check_size
from autoseg.volumes.itk_checks import NRRD_ENDINGS, check_header, check_payload, length_unit
from autoseg.volumes.units import mm_per
from autoseg.volumes.volume import LPS, REVERSE, Volume

READERS = {
    **dict.fromkeys(NRRD_ENDINGS, "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
}


@dataclass(frozen=True)
class Header:
    rank: int = 3  # a 2D image stays 2D
    unit: str = ""  # of lengths, unless they are in mm


def read(path: Path) -> Volume:
    check_header(path)
    volume = read_with(READERS[path.suffix.lower()], path, check_payload)
    if not (unit := length_unit(path)):
        return volume
    header, affine = replace(volume.header, unit=unit), volume.affine.copy()
    affine[: min(header.rank, 3)] *= mm_per(unit)
    check_affine(affine, path, f"space directions in {unit}")
    return replace(volume, affine=affine, header=header, plain_affine=volume.affine)


def read_with(image_io: str, path: Path, check: Callable[[Path, int, int], None]) -> Volume:
    """`check` is given the file, its count of voxels and the bytes of one, before they are read."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    check_size(size[:3], math.prod(size[3:]) * components, path)
    component_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    check(path, math.prod(size), components * component_bytes)
    return from_image(reader.Execute(), path)


def write(volume: Volume, path: Path) -> None:
    lower = path.with_suffix(path.suffix.lower())  # or ITK would choose another name
    # In the scan's own unit, or viewers that ignore units would show the two apart.
    unit = _header(volume).unit if lower.suffix in NRRD_ENDINGS else ""
    image = to_image(volume.plain if unit else volume)
    try:
        sitk.WriteImage(image, str(lower), useCompression=True, compressionLevel=1)
        # ITK does not notice when its last bytes fail to reach a full disk.
        check_payload(lower, volume.data.size, volume.data.itemsize)
    except (RuntimeError, InputError) as error:
        lower.unlink(missing_ok=True)
        raise OSError(errno.EIO, "It could not be written in full") from error
    lower.replace(path)
    if unit:
        field = "\nspace units:" + f' "{unit}"' * image.GetDimension()
        path.write_bytes(path.read_bytes().replace(b"\n\n", f"{field}\n\n".encode(), 1))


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
    volume = Volume(data, LPS @ affine @ REVERSE, source, Header(rank), itk_spacing=stated)
    check_affine(affine, volume.name, "direction, spacing or origin")
    return volume


def to_image(volume: Volume) -> sitk.Image:
    rank = min(_header(volume).rank, 3)
    data = volume.data[:, 0] if rank == 2 else volume.data
    vector = len(data) > 1
    image = sitk.GetImageFromArray(np.moveaxis(data, 0, -1) if vector else data[0], vector)
    affine, spacing = LPS @ volume.affine @ REVERSE, volume.spacing_mm[::-1]
    image.SetSpacing(spacing[:rank].tolist())
    image.SetOrigin(affine[:rank, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing)[:rank, :rank].ravel().tolist())
    return image


def _header(volume: Volume) -> Header:
    return volume.header if isinstance(volume.header, Header) else Header()
