"""Bringing a label map or a further channel onto the grid of a scan."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from autoseg.errors import InputError
from autoseg.progress import log
from autoseg.volumes.orientation import align, locate
from autoseg.volumes.volume import REVERSE, Volume

LEAST_OVERLAP = 0.5  # of the smaller of two channels


def padded(labels: Volume, like: Volume) -> Volume:
    """`labels`, which may cover only a part of the voxels of `like`, with background around it."""
    data = np.zeros((1, *like.shape), labels.data.dtype)
    # Slicer saves a segmentation with nothing in it as one voxel, anywhere.
    if labels.data.size > 1 or labels.data.any():
        if labels.data.size >= data.size or (found := locate(labels, like)) is None:
            return align(labels, like)
        part, box = found
        data[:, *box] = part
    return replace(like, data=data, source=labels.source, missing=None)


def resampled(channel: Volume, like: Volume) -> Volume:
    """Interpolated linearly if it has other voxels than `like`, and NaN where it does not reach."""
    with suppress(InputError):
        return align(channel, like)
    to_channel = REVERSE @ np.linalg.inv(channel.affine) @ like.affine @ REVERSE
    data = np.stack([_interpolated(part, to_channel, like.shape) for part in channel.data])
    shared_ml = np.count_nonzero(~np.isnan(data[0])) * like.voxel_ml
    own_ml = np.count_nonzero(~np.isnan(channel.data[0])) * channel.voxel_ml
    share = shared_ml / min(own_ml, like.data[0].size * like.voxel_ml)
    if share < LEAST_OVERLAP:
        raise InputError(
            f"{channel.name} and {like.name} hardly overlap: they share {share:.0%} of the smaller "
            "one. Check that they belong together, and register the first to the second."
        )
    own, new = (" x ".join(f"{mm:.4g}" for mm in v.spacing_mm[::-1]) for v in (channel, like))
    log.info(f"Resampled {channel.name} ({own} mm) onto the grid of the first channel ({new} mm).")
    return replace(like, data=data, source=channel.source, missing=None)


def _interpolated(values: np.ndarray, to_source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`to_source` maps (x, y, z) indices in `shape` to those in `values`, and may shear."""
    import SimpleITK as sitk

    transform = sitk.AffineTransform(to_source[:3, :3].ravel().tolist(), to_source[:3, 3].tolist())
    image = sitk.GetImageFromArray(values.astype(np.float32, copy=False))
    result = sitk.Resample(image, shape[::-1], transform, sitk.sitkLinear, defaultPixelValue=np.nan)
    return sitk.GetArrayFromImage(result)
