"""What must hold of the size, the geometry and the values of a volume, whatever its format."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from autoseg.errors import InputError
from autoseg.limits import MAX_LABEL_VALUE, MAX_VOXELS
from autoseg.volumes.volume import Volume

MAX_CHANNELS = 256
SPACING_RANGE_MM = (1e-7, 1e4)
MAX_ORIGIN_MM = 1e9
MAX_EXTRA_BYTES = 2**28  # of extensions before the voxels of a file, or of padding after them
LABEL_SLACK = 1e-3


def damaged(source: object, cause: object) -> InputError:
    return InputError(
        f"{source} cannot be read: {str(cause).strip().rstrip('.')}. Copy or export it again."
    )


@contextmanager
def decoding(source: object) -> Iterator[None]:
    """Around a library's parser, which meets a damaged file with any kind of exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError:
        raise InputError(f"{source} may not be read. Change its permissions.") from None
    except Exception as error:
        # ITK puts its cause last, after the place in its own source.
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise damaged(source, cause) from error


def check_size(shape: Sequence[int], channels: int, source: object) -> None:
    """To be called on what a header claims, before any voxel is read."""
    size = "x".join(map(str, shape))
    if min(*shape, channels) < 1:
        raise damaged(source, f"its header gives the size {size} with {channels} channels")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{source} has {size} voxels, over the limit of {MAX_VOXELS:,} a channel. "
            "Check its header, or cut the scan into parts."
        )
    if channels > MAX_CHANNELS:
        raise InputError(
            f"{source} has {channels} channels of {size}, over the limit of {MAX_CHANNELS}. "
            "Check its header, or keep only the channels that are needed."
        )


def check_affine(affine: np.ndarray, source: object, field: str) -> None:
    with np.errstate(all="ignore"):
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
    smallest, largest = SPACING_RANGE_MM
    if not np.isfinite(affine).all():
        cause = "holds NaN or infinity"
    elif spacing.min() < smallest or spacing.max() > largest:
        cause = f"gives a voxel size that is zero or outside {smallest:g} to {largest:g} mm"
    elif abs(np.linalg.det(affine[:3, :3] / spacing)) < 0.05:
        cause = "has axes that lie in one plane"
    elif np.abs(affine[:3, 3]).max() > MAX_ORIGIN_MM:
        cause = f"has an origin beyond {MAX_ORIGIN_MM:g} mm"
    else:
        return
    raise InputError(
        f"{source}: the {field} {cause}: {show_affine(affine)}. "
        "Correct the header, or export the scan again."
    )


def show_affine(affine: np.ndarray) -> str:
    return "[" + "; ".join(" ".join(f"{v + 0.0:.5g}" for v in row) for row in affine[:3]) + "]"


def as_intensities(volume: Volume) -> Volume:
    """With NaN, which masking tools write outside the body, as 0 and marked as missing."""
    data = _real(volume)
    largest = np.finfo(np.float32).max
    # NaN fails both comparisons, so clean data costs two passes and no memory.
    if data.dtype.kind != "f" or (data.min() >= -largest and data.max() <= largest):
        return replace(volume, data=data)
    if infinite := np.count_nonzero((data > largest) | (data < -largest)):
        raise InputError(
            f"{volume.name} has {infinite} infinite voxels. Replace them, or export the scan again."
        )
    missing = np.isnan(data)
    if missing.all(axis=(1, 2, 3)).any():
        raise InputError(
            f"{volume.name} has nothing but NaN in a channel of {data[0].size} voxels. "
            "Export the scan again."
        )
    return replace(volume, data=np.where(missing, 0, data), missing=missing)


def as_labels(volume: Volume) -> Volume:
    """With whole numbers: rounded, never truncated, and in the smallest type that holds them."""
    data = _real(volume)
    if len(data) != 1:
        raise InputError(
            f"{volume.name} has the shape {data.shape[::-1]}, but a label map needs the shape "
            f"{volume.shape[::-1]}. Merge its {len(data)} volumes into one, with a value a class."
        )
    whole = data
    if data.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = np.rint(data)
            # A little over the slack, which float32 cannot hold exactly.
            _refuse_labels(volume, data[~(np.abs(data - whole) <= 1.05 * LABEL_SLACK)])
    highest = int(whole.max())
    if highest > MAX_LABEL_VALUE or (whole.dtype.kind != "u" and whole.min() < 0):
        _refuse_labels(volume, whole[(whole < 0) | (whole >= np.float64(MAX_LABEL_VALUE + 1))])
    dtype = np.uint8 if highest < 2**8 else np.uint16 if highest < 2**16 else np.int32
    return replace(volume, data=whole.astype(dtype, copy=False), missing=None)


def _refuse_labels(volume: Volume, wrong: np.ndarray) -> None:
    if wrong.size:
        values = ", ".join(f"{value:g}" for value in np.unique(wrong[:10_000])[:8])
        raise InputError(
            f"{volume.name} has {wrong.size} voxels with values such as {values}, but labels are "
            f"whole numbers from 0 to {MAX_LABEL_VALUE}. Correct the label map; if it was "
            "resampled, do that again with nearest-neighbour interpolation."
        )


def _real(volume: Volume) -> np.ndarray:
    data = volume.data
    if data.dtype.kind not in "buif":
        raise InputError(
            f"{volume.name} holds {data.dtype} voxels, but real numbers are needed. "
            "Save the magnitude, or one part a channel."
        )
    return data.astype(np.uint8 if data.dtype == bool else data.dtype.newbyteorder("="), copy=False)
