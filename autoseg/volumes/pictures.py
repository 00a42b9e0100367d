"""PNG, BMP and TIFF. A picture is one slice, and the pages of a TIFF file are a volume's slices.

Pictures have no geometry: pixels count as 1 mm, unless a TIFF file has nnU-Net's `<case>.json`
with the spacing beside it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from autoseg.errors import InputError
from autoseg.records import parse, read_json, write_json
from autoseg.volumes.checks import check_affine, check_size, damaged
from autoseg.volumes.folders import sidecar_of
from autoseg.volumes.volume import REVERSE, Volume

FORMATS = {".png": "PNG", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}
WRITABLE = {
    "BMP": ("uint8",),
    "PNG": ("uint8", "uint16"),
    "TIFF": ("uint8", "uint16", "int32", "float32"),
}
TIFF_DESCRIPTION = 270
TIFF_EXTENTS = ((273, 279), (324, 325))  # the tags of offsets and lengths, of strips and of tiles
# ImageJ and OME store channels and time points as further pages.
HYPERSTACK = re.compile(r'\b(?:channels|frames|SizeC|SizeT)="?([2-9]|\d\d+)')


@dataclass(frozen=True)
class Sidecar:
    spacing: tuple[float, float, float]  # z, y, x


def read(path: Path) -> Volume:
    return _read(path, _intensities)


def read_labels(path: Path) -> Volume:
    """A palette's indices are the labels, and grey that was saved as RGB is grey."""
    volume = _read(path, lambda page: page if page.mode == "P" else _intensities(page))
    grey = (volume.data == volume.data[:1]).all()
    return replace(volume, data=volume.data[:1]) if grey else volume


def write(volume: Volume, path: Path) -> None:
    kind, data = FORMATS[path.suffix.lower()], volume.data
    rgb = len(data) == 3 and data.dtype == np.uint8
    grey = len(data) == 1 and data.dtype.name in WRITABLE[kind]
    if not (rgb or grey) or (volume.shape[0] > 1 and kind != "TIFF"):
        raise InputError(
            f"{volume.name}: {kind} cannot hold {data.dtype} voxels in the shape "
            f"{data.shape[::-1]}. Use a format such as NIfTI."
        )
    first, *rest = map(Image.fromarray, np.moveaxis(data, 0, -1) if rgb else data[0])
    if kind != "TIFF":
        first.save(path, kind)
        return
    first.save(path, kind, save_all=True, append_images=rest, compression="tiff_adobe_deflate")
    if volume.source and (volume.spacing_mm != 1).any():
        write_json(volume.source.with_suffix(".json"), {"spacing": volume.spacing_mm.tolist()})


def _read(path: Path, convert: Callable[[Image.Image], Image.Image]) -> Volume:
    formats = sorted(WRITABLE)
    with Image.open(path, formats=formats) as picture:
        picture.verify()  # the checksums, which decoding skips
    with Image.open(path, formats=formats) as picture:
        _check(picture, path)
        # (Z, Y, X, C)
        pages = [np.atleast_3d(np.array(convert(page))) for page in ImageSequence.Iterator(picture)]
    return Volume(np.moveaxis(np.stack(pages), -1, 0), _affine(path), path)


def _check(picture: Any, path: Path) -> None:
    description = str(getattr(picture, "tag_v2", {}).get(TIFF_DESCRIPTION, ""))
    pages = getattr(picture, "n_frames", 1)
    if picture.format == "TIFF" and not _is_whole_tiff(picture, path.stat().st_size):
        raise damaged(path, "it is truncated")
    check_size((*picture.size, pages), 1, path)
    if picture.mode in ("RGB", "RGBA") and re.search(";16[BLN]", str(picture.tile)):
        cause = "has 16 bits a colour, of which only 8 could be read"
    elif pages > 1 and HYPERSTACK.search(description):
        cause = "has channels or time points among its pages"
    elif len({(page.size, page.mode) for page in ImageSequence.Iterator(picture)}) > 1:
        cause = "has pages of different sizes or types"
    else:
        return
    raise InputError(f"{path} {cause}. Save each channel as a grey file of its own.")


def _is_whole_tiff(picture: Any, file_bytes: int) -> bool:
    """Pillow only warns of a page that is cut off, and gives the pages before it."""
    for page in range(picture.n_frames):
        picture.seek(page)
        tags = picture.tag_v2
        for starts, lengths in TIFF_EXTENTS:
            if (np.add(tags.get(starts, ()), tags.get(lengths, ())) > file_bytes).any():
                return False
    return getattr(tags, "next", None) == 0


def _intensities(page: Image.Image) -> Image.Image:
    """Grey or RGB. Transparency is dropped."""
    if page.mode in ("P", "PA"):
        colours = np.reshape(page.getpalette() or [], (-1, 3))
        return page.convert("RGBA").convert("L" if (colours == colours[:, :1]).all() else "RGB")
    if page.mode == "LA":
        return page.convert("L")
    return page if len(page.getbands()) == 1 else page.convert("RGB")


def _affine(path: Path) -> np.ndarray:
    if (sidecar := sidecar_of(path)) is None:
        return REVERSE.copy()
    affine = REVERSE @ np.diag([*parse(Sidecar, read_json(sidecar), sidecar).spacing, 1])
    check_affine(affine, sidecar, '"spacing"')
    return affine
