"""PNG and BMP through Pillow, and the way to TIFF. A picture is one slice of 1 mm pixels."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, Image, ImageSequence, PngImagePlugin

from autoseg.errors import InputError
from autoseg.volumes.checks import check_size, damaged
from autoseg.volumes.volume import REVERSE, Volume

MAX_PIXELS = 2**28  # Pillow asks for the memory before it knows whether the pixels are there
# By a file's first bytes, since pictures are often misnamed. `Image.open` would call a large one
# an attack.
OPENERS = {b"\x89P": PngImagePlugin.PngImageFile, b"BM": BmpImagePlugin.BmpImageFile}
TIFF_STARTS = (b"II", b"MM")
WRITABLE = {"BMP": ("uint8",), "PNG": ("uint8", "uint16")}


def read(path: Path) -> Volume:
    return _read(path, as_labels=False)


def read_labels(path: Path) -> Volume:
    """A palette's indices are the labels, and grey that was saved as RGB is grey."""
    volume = _read(path, as_labels=True)
    grey = (volume.data == volume.data[:1]).all()
    return replace(volume, data=volume.data[:1]) if grey else volume


def write(volume: Volume, path: Path) -> None:
    kind, data = path.suffix[1:].upper(), volume.data
    if kind not in WRITABLE:
        from autoseg.volumes.formats import tiff

        tiff.write(volume, path)
        return
    rgb = len(data) == 3 and data.dtype == np.uint8
    grey = len(data) == 1 and data.dtype.name in WRITABLE[kind]
    if not (rgb or grey) or volume.shape[0] > 1:
        raise InputError(
            f"{volume.name}: {kind} cannot hold {data.dtype} voxels in the shape "
            f"{data.shape[::-1]}. Use a format such as NIfTI."
        )
    content = io.BytesIO()  # on a full disk, Pillow's own writing may stop short without an error
    Image.fromarray(np.moveaxis(data[:, 0], 0, -1) if rgb else data[0, 0]).save(content, kind)
    path.write_bytes(content.getbuffer())


def _read(path: Path, *, as_labels: bool) -> Volume:
    with path.open("rb") as stream:
        start = stream.read(2)
    if start in TIFF_STARTS:
        from autoseg.volumes.formats import tiff

        return tiff.read(path, as_indices=as_labels)
    if start not in OPENERS:
        raise damaged(path, "it does not begin as a picture does" if start else "it is empty")
    with OPENERS[start](path) as picture:
        _check(picture, path)
        picture.verify()  # the checksums, which decoding skips
    with OPENERS[start](path) as picture:
        convert = _labels if as_labels else _intensities
        # (Z, Y, X, C)
        pages = [np.atleast_3d(np.array(convert(page))) for page in ImageSequence.Iterator(picture)]
    return Volume(np.moveaxis(np.stack(pages), -1, 0), REVERSE.copy(), path)


def _check(picture: Image.Image, path: Path) -> None:
    width, height = picture.size
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{path} has {width}x{height} pixels, over the limit of {MAX_PIXELS:,}. "
            "Save it as TIFF, or cut it into parts."
        )
    check_size((width, height, getattr(picture, "n_frames", 1)), 1, path)
    if picture.mode in ("RGB", "RGBA") and ";16B" in str(getattr(picture, "tile", "")):
        raise InputError(
            f"{path} has 16 bits a colour, of which only 8 could be read. Save it as TIFF."
        )


def _intensities(page: Image.Image) -> Image.Image:
    """Grey or RGB. Transparency is dropped."""
    if page.mode in ("P", "PA"):
        colours = np.reshape(page.getpalette() or [], (-1, 3))
        return page.convert("RGBA").convert("L" if (colours == colours[:, :1]).all() else "RGB")
    if page.mode == "LA":
        return page.convert("L")
    return page if len(page.getbands()) == 1 else page.convert("RGB")


def _labels(page: Image.Image) -> Image.Image:
    return page if page.mode == "P" else _intensities(page)
