"""Reading and writing volumes. The ending chooses the one reader, which is imported on use."""

import importlib
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from autoseg.errors import InputError
from autoseg.files import atomic
from autoseg.volumes.checks import as_intensities, as_labels, check_affine, check_size, decoding
from autoseg.volumes.formats import slicer
from autoseg.volumes.grids import padded, resampled
from autoseg.volumes.orientation import align
from autoseg.volumes.volume import Volume

# The label value for each name of a segment. Empty where the files' own numbers count.
SegmentValues = tuple[tuple[str, int], ...]

FORMATS = {
    **dict.fromkeys((".nii.gz", ".nii"), "nifti"),
    **dict.fromkeys((".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd"), "itk"),
    **dict.fromkeys((".hdr", ".hdr.gz"), "formats.analyze"),
    **dict.fromkeys((".gipl", ".gipl.gz"), "formats.gipl"),
    **dict.fromkeys((".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg"), "pictures"),
}
ENDINGS = tuple(FORMATS)
# What is written in place of formats that are only read. A header with its voxels in a second file
# cannot be renamed into place in one step, GIPL has no directions, and JPEG changes values.
WRITTEN_AS = {
    ".nhdr": ".nrrd",
    ".mhd": ".mha",
    **dict.fromkeys((".hdr", ".hdr.gz", ".gipl", ".gipl.gz"), ".nii.gz"),
    **dict.fromkeys((".jpg", ".jpeg"), ".png"),
}


def split_ending(path: Path | str) -> tuple[str, str]:
    """The stem and the lower-case ending; the whole name and "" if that is none of `ENDINGS`."""
    name = Path(path).name
    ending = next((e for e in ENDINGS if name.lower().endswith(e)), "")
    return name[: len(name) - len(ending)], ending


def mask_ending(path: Path) -> str:
    """The ending of the mask for this input: its own if that is written; NIfTI for DICOM."""
    ending = "" if path.is_dir() else split_ending(path)[1]
    return WRITTEN_AS.get(ending, ending) or ".nii.gz"


def is_picture(path: Path) -> bool:
    return FORMATS.get(split_ending(path)[1]) == "pictures"


def mask_fault(scan: Path, values: Collection[int]) -> str | None:
    """Why the mask of `scan` could not hold these label values."""
    return (
        _module("pictures").mask_fault(scan, mask_ending(scan), values)
        if is_picture(scan)
        else None
    )


def check_exists(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. Mend or remove the link."
        )
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not (path.is_file() or path.is_dir()):  # reading a pipe would wait for ever
        raise InputError(f"{path} is not a plain file. Save its content as one.")


def read_volume(path: Path) -> Volume:
    """A scan from a file or a DICOM series folder, in its stored type, or float32 if scaled."""
    reader = _reader(path)
    with decoding(path):
        volume = reader.read(path)
    return as_intensities(volume)


def read_channels(paths: Sequence[Path], expected: int) -> Volume:
    """The channels of one case, on the grid and with the header of the first file."""
    first = read_volume(paths[0])
    others = [fit_channel(read_volume(path), first) for path in paths[1:]]
    found = sum(len(volume.data) for volume in (first, *others))
    if found != expected:
        raise InputError(_channel_fault(paths, first.shape[::-1], found, expected))
    if not others:
        return first
    data = np.concatenate([volume.filled(np.nan).data for volume in (first, *others)])
    return as_intensities(replace(first, data=data, missing=None))


def fit_channel(channel: Volume, first: Volume) -> Volume:
    """A further channel on the grid of the first."""
    fit = resampled if _are_placed(channel, first) else align
    return as_intensities(fit(channel.filled(np.nan), first))


def read_labels(path: Path, like: Volume | None = None, segments: SegmentValues = ()) -> Volume:
    """A label map of whole numbers; with `like`, on that volume's grid."""
    reader = _reader(path)
    with decoding(path):
        volume = getattr(reader, "read_labels", reader.read)(path)
    if listed := slicer.segments_of(path):
        volume = slicer.merge(volume, listed, dict(segments))
    volume = as_labels(volume)
    return volume if like is None else _fit_labels(volume, like)


def read_label_maps(
    paths: Sequence[Path], like: Volume | None = None, segments: SegmentValues = ()
) -> list[Volume]:
    """A reference and its predictions, on `like` or on the grid that tells most about the scan."""
    maps = [read_labels(path, segments=segments) for path in paths]
    grid = like or max(maps, key=lambda one: (one.data.size, one.plain_affine is not None))
    # Slicer crops what it saves, but a model's mask that lacks a part is that of another scan.
    fits = [_fit_labels, *(_fit_labels if slicer.segments_of(p) else align for p in paths[1:])]
    return [fit(one, grid) for fit, one in zip(fits, maps, strict=True)]


def write_volume(volume: Volume, path: Path, final: Path | None = None) -> None:
    """`final` is where the caller will move the file, and so where a spacing file belongs."""
    ending = split_ending(path)[1]
    if not ending or ending in WRITTEN_AS:
        endings = ", ".join(e for e in ENDINGS if e not in WRITTEN_AS)
        raise InputError(f"{path} cannot be written in that format. End it in one of {endings}.")
    with atomic(path) as partial:
        _module(FORMATS[ending]).write(
            replace(volume.filled(np.nan), source=final or path), partial
        )


def write_like(data: np.ndarray, like: Volume, path: Path, final: Path | None = None) -> None:
    """Write the (Z, Y, X) mask `data` with the geometry of `like`, exactly as that was stored."""
    write_volume(_mask_like(data, like), path, final)


def as_volume(image: Any) -> Volume:
    """A Volume, a nibabel NIfTI image or a SimpleITK image, checked as a file would be."""
    if not isinstance(image, Volume):
        return as_intensities(_library_of(image).from_image(image))
    if image.data.ndim != 4 or image.affine.shape != (4, 4):
        raise InputError(
            f"{image.name} has data of shape {image.data.shape} and an affine of shape "
            f"{image.affine.shape}. Give (channels, Z, Y, X) and (4, 4)."
        )
    check_size(image.shape[::-1], len(image.data), image.name)
    check_affine(image.affine, image.name, "affine")
    return as_intensities(image)


def image_like(mask: np.ndarray, image: Any) -> Any:
    """The (Z, Y, X) `mask` as the same kind of object as `image`; for a Volume, as it is."""
    if isinstance(image, Volume):
        return mask
    library = _library_of(image)
    return library.to_image(_mask_like(mask, library.from_image(image)))


def _fit_labels(labels: Volume, like: Volume) -> Volume:
    return (padded if _are_placed(labels, like) else align)(labels, like)


def _are_placed(*volumes: Volume) -> bool:
    """A picture has no origin, so nothing says where one of another size lies in it."""
    return not any(volume.source and is_picture(volume.source) for volume in volumes)


def _mask_like(data: np.ndarray, like: Volume) -> Volume:
    if data.shape != like.shape:
        raise ValueError(f"a mask of shape {data.shape} is not on a grid of shape {like.shape}")
    return as_labels(replace(like, data=data[None]))


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"autoseg.volumes.{name}")


def _reader(path: Path) -> ModuleType:
    check_exists(path)
    if path.is_dir():
        return _module("dicom")
    if ending := split_ending(path)[1]:
        return _module(FORMATS[ending])
    raise InputError(
        f"{path} is in no known format. Give a file that ends in {', '.join(ENDINGS)}, "
        "or the folder of a DICOM series."
    )


def _library_of(image: Any) -> ModuleType:
    # Whoever holds such an image has imported its library, so neither is imported to find out.
    for library, kind, module in (
        ("nibabel", "Nifti1Pair", "nifti"),
        ("SimpleITK", "Image", "itk"),
    ):
        if library in sys.modules and isinstance(image, getattr(sys.modules[library], kind)):
            return _module(module)
    raise InputError(
        f"An object of type {type(image).__name__} is not an image with a known geometry. "
        "Give a Volume, a nibabel NIfTI image or a SimpleITK image."
    )


def _channel_fault(paths: Sequence[Path], shape: tuple[int, ...], found: int, expected: int) -> str:
    stem, ending = split_ending(paths[-1])
    fault = (
        f"{' with '.join(map(str, paths))} has the shape {(*shape, found)}, which is {found} "
        f"channel(s), but {expected} in the shape {shape if expected == 1 else (*shape, expected)} "
        "are expected."
    )
    if found > expected:
        return f"{fault} Keep only the channels that the data set declares."
    case = re.sub(r"_\d{4}$", "", stem)
    missing = ", ".join(f"{case}_{index:04}{ending}" for index in range(found, expected))
    return f"{fault} Add the missing {missing}, with the first channel as {case}_0000{ending}."
