"""TIFF pictures and stacks, through tifffile.

The voxel size is that of nnU-Net's `<case>.json` beside the file, else ImageJ's or OME's, else
1 mm. A plain file's dots per inch are meant for printers, and do not count.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from autoseg.errors import InputError
from autoseg.records import parse, read_json, write_json
from autoseg.volumes.checks import check_affine, check_size, damaged
from autoseg.volumes.folders import sidecar_of
from autoseg.volumes.units import mm_per
from autoseg.volumes.volume import REVERSE, Volume

IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


@dataclass(frozen=True)
class Sidecar:
    spacing: tuple[float, float, float]  # z, y, x


def read(path: Path, *, as_labels: bool) -> Volume:
    """A palette is applied unless it is a label map's, or ImageJ's, which is only for display."""
    with tifffile.TiffFile(path) as tiff:
        stacks = _stacks(tiff, path)
        page = stacks[0].keyframe
        parts = [_voxels(stack, _axes(stack, as_labels), path) for stack in stacks]
        data = np.concatenate(parts, axis=1) if parts[1:] else parts[0]
        if page.photometric == PHOTOMETRIC.PALETTE and not (as_labels or tiff.is_imagej):
            data = _coloured(data, page.colormap)
        spacing, source = _own_spacing(tiff), path
    if sidecar := sidecar_of(path):
        spacing, source = parse(Sidecar, read_json(sidecar), sidecar).spacing, sidecar
    if spacing is None:
        return Volume(data, REVERSE.copy(), path)
    affine = REVERSE @ np.diag([*spacing, 1])
    check_affine(affine, source, '"spacing"')
    return Volume(data, affine, path, plain_affine=REVERSE.copy())


def write(volume: Volume, path: Path) -> None:
    """A voxel size goes into the file for ImageJ, and beside `volume.source` for nnU-Net."""
    data, (z, y, x) = volume.data, volume.spacing_mm.tolist()
    rgb = len(data) == 3 and data.dtype == np.uint8
    sized = (z, y, x) != (1, 1, 1)
    data, axes = (np.moveaxis(data, 0, -1), "ZYXS") if rgb else (data.swapaxes(0, 1), "ZCYX")
    kept = {axis: n for axis, n in zip(axes, data.shape, strict=True) if n > 1 or axis in "YX"}
    tifffile.imwrite(
        path,
        data.reshape(*kept.values()),
        photometric="rgb" if rgb else "minisblack",
        compression="zlib",
        imagej=sized and data.dtype.name in IMAGEJ_TYPES,
        resolution=(1 / x, 1 / y),
        resolutionunit="none",
        metadata={"axes": "".join(kept), "spacing": z, "unit": "mm"},
    )
    if sized and volume.source:
        sidecar = volume.source.with_suffix(".json")
        other_keys = parse(dict, read_json(sidecar), sidecar) if sidecar.exists() else {}
        write_json(sidecar, other_keys | {"spacing": [z, y, x]})


def _stacks(tiff: tifffile.TiffFile, path: Path) -> list[Any]:
    """tifffile's series, thumbnails aside. A file written page by page has one for each slice."""
    stacks = [series for series in tiff.series if not series.keyframe.is_reduced]
    if not stacks or not _is_whole(tiff, stacks):
        raise damaged(path, "it is truncated, or some of its slices are in other files")
    alike = len({(stack.shape, stack.dtype) for stack in stacks}) == 1
    if stacks[1:] and not (alike and stacks[0].size == stacks[0].keyframe.size):
        raise InputError(
            f"{path} holds {len(stacks)} images, of the shapes "
            f"{', '.join(str(stack.shape) for stack in stacks[:4])}. Save each as its own file."
        )
    return stacks


def _is_whole(tiff: tifffile.TiffFile, stacks: list[Any]) -> bool:
    """tifffile only logs what is missing, and gives fewer slices or blank ones."""
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    last_is_marked = file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
    slices = sum(stack.size // stack.keyframe.size for stack in stacks)
    return (
        last_is_marked
        and slices >= (tiff.imagej_metadata or {}).get("images", 1)
        and all(
            page is not None
            and page.parent is tiff
            and max(np.add(page.dataoffsets, page.databytecounts)) <= file.size
            for stack in stacks
            # The pages of an unbroken block need not be listed, and fail to be read if it is cut.
            for page in (stack if stack.dataoffset is None else ())
        )
    )


def _axes(stack: Any, as_labels: bool) -> str:
    """Unless it is told the axes, tifffile saves a stack of three or four slices as colours."""
    notes = stack.parent.shaped_metadata
    guessed = stack.axes == "SYX" and notes and "axes" not in notes[0]
    may_be_rgb = not as_labels and stack.shape[0] == 3 and stack.dtype == np.uint8
    return "ZYX" if guessed and not may_be_rgb else stack.axes


def _voxels(stack: Any, axes: str, path: Path) -> np.ndarray:
    """(C, Z, Y, X). With no axis named Z, the last one that is not of channels is taken for it."""
    shape = stack.shape
    y, x = axes.index("Y"), axes.index("X")
    others = [axis for axis in range(len(axes)) if axis not in (y, x) and shape[axis] > 1]
    depth = [a for a in others if axes[a] == "Z"] or [a for a in others if axes[a] not in "CS"][-1:]
    channels = [axis for axis in others if axis not in depth]
    if channels[1:]:
        raise InputError(
            f"{path} has the axes {axes} of the sizes {shape}, but only one beside Z, Y and X can "
            "hold channels. Save each time point or position in a file of its own."
        )
    count, slices = (math.prod(shape[axis] for axis in group) for group in (channels, depth))
    check_size((shape[x], shape[y], slices), count, path)
    order = [*channels, *depth, y, x]
    data = np.moveaxis(stack.asarray(), order, range(len(order)))
    data = data.reshape(count, slices, shape[y], shape[x])
    page = stack.keyframe
    if "S" not in axes:
        return data
    if page.photometric == PHOTOMETRIC.RGB:
        return data[:3]
    return data[:-1] if page.extrasamples and page.extrasamples[-1] in ALPHA else data


def _coloured(indices: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Grey or RGB bytes, from a palette of (3, entries) in 16 bits."""
    colours = (palette >> 8).astype(np.uint8)
    return (colours[:1] if (colours == colours[0]).all() else colours).take(indices[0], axis=1)


def _own_spacing(tiff: tifffile.TiffFile) -> tuple[float, ...] | None:
    """(z, y, x) in mm."""
    if tiff.is_ome:
        pixels = ElementTree.fromstring(tiff.ome_metadata or "").find(".//{*}Pixels")
        if pixels is None or "PhysicalSizeX" not in pixels.attrib:
            return None
        # A size that is left out, as that across a single slice, is taken to be X's.
        keys = [
            key if (key := f"PhysicalSize{a}") in pixels.attrib else "PhysicalSizeX" for a in "ZYX"
        ]
        sizes = [(float(pixels.attrib[key]), pixels.get(f"{key}Unit", "µm")) for key in keys]
    elif notes := tiff.imagej_metadata:
        x, y = tiff.pages.first.resolution  # pixels a unit
        unit = notes.get("unit", "mm")
        steps = {"z": abs(notes.get("spacing", 1)), "y": 1 / y, "x": 1 / x}
        sizes = [(step, notes.get(f"{axis}unit", unit)) for axis, step in steps.items()]
    else:
        return None
    spacing = tuple(size * scale for size, unit in sizes if (scale := mm_per(unit)))
    return spacing if len(spacing) == 3 and spacing != (1, 1, 1) else None
