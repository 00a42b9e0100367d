"""PNG, BMP and JPEG through Pillow, and the way to TIFF. A picture is a slice of 1 mm pixels."""

import io
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, Image, ImageOps, ImageSequence, JpegImagePlugin, PngImagePlugin

from autoseg.errors import InputError
from autoseg.volumes import colours
from autoseg.volumes.boxes import values_in
from autoseg.volumes.checks import check_size, damaged
from autoseg.volumes.volume import REVERSE, Volume

MAX_PIXELS = 2**28  # Pillow asks for the memory before it knows whether the pixels are there
# By a file's first bytes, since pictures are often misnamed. `Image.open` would call a large one
# an attack.
OPENERS = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
}
TIFF_STARTS = (b"II", b"MM")
WRITABLE = {".bmp": ("uint8",), ".png": ("uint8", "uint16")}  # the widest last
JPEG_NOISE = 16  # grey levels by which compression moves whole areas, at most


def read(path: Path) -> Volume:
    return _read(path, as_labels=False)


def read_labels(path: Path) -> Volume:
    """The labels are a palette's indices, grey levels, or the values that stand for colours."""
    volume = _read(path, as_labels=True)
    data = volume.data
    if len(data) == 3 and data.dtype == np.uint8:
        return replace(volume, data=colours.to_labels(data))
    return replace(volume, data=data[:1]) if (data == data[:1]).all() else volume


def mask_fault(scan: Path, ending: str, values: Collection[int]) -> str | None:
    if ending not in WRITABLE or all(map(colours.is_paintable, values)):
        return None
    if max(values) <= (most := np.iinfo(WRITABLE[ending][-1]).max):
        return None
    return (
        f"The mask of {scan} is a {ending} file, which holds labels up to {most:,}, but the labels "
        f"go up to {max(values):,}. Renumber them, or save the scans as TIFF."
    )


def write(volume: Volume, path: Path) -> None:
    ending, data = path.suffix.lower(), volume.data
    if ending not in WRITABLE:
        from autoseg.volumes.formats import tiff

        tiff.write(volume, path)
        return
    kind, wide_labels = ending[1:].upper(), len(data) == 1 and data.dtype == np.int32
    if wide_labels and data.min() >= 0 and all(map(colours.is_paintable, values_in(data[0]))):
        data = colours.to_rgb(data)
    rgb = len(data) == 3 and data.dtype == np.uint8
    grey = len(data) == 1 and data.dtype.name in WRITABLE[ending]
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
        convert = partial(_labels, path) if as_labels else _intensities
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
    if page.format == "JPEG":
        page = ImageOps.exif_transpose(
            page
        )  # as viewers show a photograph, and so as it is drawn on
    if page.mode in ("P", "PA"):
        palette = np.reshape(page.getpalette() or [], (-1, 3))
        return page.convert("RGBA").convert("L" if (palette == palette[:, :1]).all() else "RGB")
    if page.mode == "LA":
        return page.convert("L")
    return page if len(page.getbands()) == 1 else page.convert("RGB")


def _labels(path: Path, page: Image.Image) -> np.ndarray:
    if page.mode == "P":
        return np.array(page)
    pixels = np.array(_intensities(page))
    if page.format == "JPEG":
        return _two_valued(pixels, path)
    # An eraser makes pixels transparent, and may leave their colour.
    if page.mode in ("RGBA", "LA") and (alpha := np.asarray(page.getchannel("A"))).any():
        pixels[alpha == 0] = 0
    return pixels


def _two_valued(pixels: np.ndarray, path: Path) -> np.ndarray:
    """0 and 255 from a JPEG of black and white. No other labels outlast its compression."""
    from scipy.ndimage import minimum_filter

    levels = np.atleast_3d(pixels)
    white = levels.mean(axis=2) > 127
    # Compression moves single pixels along an edge, while a grey or a colour fills an area.
    moved = np.abs(levels - np.int16(255) * white[..., None]).max(axis=2) > JPEG_NOISE
    if minimum_filter(moved, 5).any() or (levels.any() and not white.any()):
        raise InputError(
            f"{path} is a JPEG that is not just black and white, so compression has blurred its "
            "labels. Export the label map again as PNG."
        )
    return white * np.uint8(255)
