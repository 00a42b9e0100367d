"""One scan on its way to the network: orient, crop, normalise, resample. And the way back."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.datasets.labels import Labels
from autoseg.errors import InputError
from autoseg.experiment_planning.normalise import (
    Ramp,
    body_mask,
    fit_masked,
    fit_ramp,
    is_beyond_suv,
    with_air,
)
from autoseg.experiment_planning.plan import Preprocessing, dimensions
from autoseg.limits import MAX_VOXELS
from autoseg.volumes.boxes import SLAB_VOXELS, Box, box_shape, crop_box, slabs
from autoseg.volumes.label_maps import to_indices
from autoseg.volumes.orientation import IDENTITY, Orientation
from autoseg.volumes.resample import (
    Array,
    axis_orders,
    band,
    mix,
    namespace,
    resample,
    resample_labels,
    resampled_shape,
)
from autoseg.volumes.volume import Volume

ToDevice = Callable[[np.ndarray], Array]  # is given contiguous float32 arrays
DEVICE_SLAB_VOXELS = 2**24
SPLINE_SLAB = 16  # slices; thinner slabs would mostly redo their neighbours' work
PICTURE_READER = "NaturalImage2DIO"  # nnU-Net's, to which every pixel has the size 1


@dataclass(frozen=True)
class Placement:
    """Where the network's grid lies in a scan. Sizes are along the network's axes."""

    orientation: Orientation  # stored axes -> the network's
    oriented_shape: tuple[int, ...]
    crop: Box
    spacing_before: tuple[float, ...]
    spacing_after: tuple[float, ...]
    as_nnunet: bool = False

    @property
    def cropped_shape(self) -> tuple[int, ...]:
        return box_shape(self.crop)

    @property
    def shape(self) -> tuple[int, ...]:
        return resampled_shape(self.cropped_shape, self.spacing_before, self.spacing_after)

    def orders(self, order: int) -> tuple[int, ...]:
        return axis_orders(self.spacing_before, self.spacing_after, order)

    def orders_back(self, order: int) -> tuple[int, ...]:
        """If both grids have thick slices, nnU-Net goes by those of the grid that it leaves."""
        if self.as_nnunet:
            return axis_orders(self.spacing_after, self.spacing_before, order)
        return self.orders(order)

    def cut(self, array: np.ndarray) -> np.ndarray:
        """A view of (..., Z, Y, X) on the cropped grid."""
        depth, height, width = self.crop
        return self.orientation.apply(array)[..., depth, height, width]

    def restore(self, array: np.ndarray) -> np.ndarray:
        """From the cropped grid to the stored one, with zeros where the scan was cropped."""
        if self.cropped_shape != self.oriented_shape:
            padded = np.zeros((*array.shape[:-3], *self.oriented_shape), array.dtype)
            depth, height, width = self.crop
            padded[..., depth, height, width] = array
            array = padded
        return np.ascontiguousarray(self.orientation.undo(array))


def tidy_mm(size: float) -> float:
    """Round off the noise of a float32 affine, which would break ties between equal spacings."""
    return round(float(size), 6) if size >= 1 else float(f"{size:.6g}")


def spacing_after(before: Sequence[float], target: Sequence[float | None]) -> tuple[float, ...]:
    return tuple(new or old for old, new in zip(before, target, strict=True))


def size_fault(source: object, shape: Sequence[int], spacing: Sequence[float | None]) -> str | None:
    """What is wrong, if anything, with resampling a scan to `shape`."""
    if math.prod(shape) <= MAX_VOXELS:
        return None
    return (
        f"{source} would have {dimensions(shape)} voxels at a spacing of "
        f"{dimensions(spacing)} mm, over the limit of {MAX_VOXELS:,} voxels. "
        "Check that this spacing and the one in its header are right and in mm, or crop the scan."
    )


def place(volume: Volume, preprocessing: Preprocessing) -> Placement:
    """Work out the geometry, and refuse a scan that does not suit `preprocessing`."""
    turn = Orientation.of(volume.affine) if preprocessing.reorient else IDENTITY
    orientation = turn.then(preprocessing.transpose)
    image = orientation.apply(input_voxels(volume, preprocessing))
    before = orientation.permute(_voxel_sizes(volume, preprocessing.imported))
    after = spacing_after(before, preprocessing.spacing_mm)
    as_nnunet = isinstance(preprocessing.imported, str)
    placement = Placement(orientation, image.shape[1:], crop_box(image), before, after, as_nnunet)
    if fault := size_fault(volume.name, placement.shape, after):
        raise InputError(fault)
    return placement


def input_voxels(volume: Volume, preprocessing: Preprocessing) -> np.ndarray:
    """The stored array with the values that are checked, cropped and normalised."""
    _check_channels(volume, preprocessing)
    volume = with_air(volume, [channel.name for channel in preprocessing.channels])
    return _in_trained_units(volume, preprocessing)


def _voxel_sizes(volume: Volume, imported: bool | str) -> Sequence[float]:
    """Along the stored axes. nnU-Net takes them unrounded from the header, not from the affine,
    and their last digit can decide a resampled size, or whether slices count as thick."""
    tidy = [tidy_mm(mm) for mm in volume.spacing_mm]
    if isinstance(imported, bool):
        return volume.spacing_mm.tolist() if imported else tidy
    if imported == PICTURE_READER:
        return 1.0, 1.0, 1.0
    # nibabel is slow to import, and planning leaves that to its workers.
    from nibabel.nifti1 import Nifti1Header

    from autoseg.volumes.nifti_header import MM_PER_UNIT

    if not isinstance(header := volume.header, Nifti1Header):
        return volume.itk_spacing or tidy
    units = {} if imported.startswith("Nibabel") else MM_PER_UNIT  # only ITK converts them
    scale = units.get(int(header["xyzt_units"]) & 7, 1)
    pixdim = np.abs(header["pixdim"][3:0:-1], dtype=float) * scale
    return np.where(np.isfinite(pixdim) & (pixdim > 0), pixdim, tidy).tolist()


def _check_channels(volume: Volume, preprocessing: Preprocessing) -> None:
    source, channels = volume.name, preprocessing.channels
    if len(volume.data) != len(channels):
        raise InputError(
            f"{source} has {len(volume.data)} channels, but the model takes {len(channels)}: "
            f"{', '.join(channel.name for channel in channels)}. Give it those, in that order."
        )


def preprocess(
    volume: Volume,
    preprocessing: Preprocessing,
    to_device: ToDevice | None = None,
    first_mask: np.ndarray | None = None,
) -> tuple[Array, Placement]:
    """The float32 (C, D, H, W) network input: numpy, or a tensor wherever `to_device` puts it.

    In a cascade, nnU-Net counts the foreground of the (Z, Y, X) `first_mask` as body.
    """
    placement = place(volume, preprocessing)
    probe = np.zeros(1, np.float32)
    like = to_device(probe) if to_device else probe
    image = namespace(like).empty(
        (len(volume.data), *placement.shape), dtype=like.dtype, device=like.device
    )
    slices, done = image.reshape(-1, *placement.shape[1:]), 0
    for slab in preprocessed_slabs(volume, preprocessing, placement, to_device, first_mask):
        slices[done : done + len(slab)] = slab
        done += len(slab)
    return image, placement


def _in_trained_units(volume: Volume, preprocessing: Preprocessing) -> np.ndarray:
    """DICOM PET is read as SUV, but a model that learnt from Bq/ml gets the stored values."""
    factors = [
        factor if is_beyond_suv(channel) else 1
        for factor, channel in zip(volume.suv_factors, preprocessing.channels, strict=False)
    ]
    if all(factor == 1 for factor in factors):
        return volume.data
    return volume.data / np.array(factors, np.float32)[:, None, None, None]


def preprocessed_slabs(
    volume: Volume,
    preprocessing: Preprocessing,
    placement: Placement,
    to_device: ToDevice | None = None,
    first_mask: np.ndarray | None = None,
) -> Iterator[Array]:
    """The network input as (d, H, W) slabs, channel after channel, so memory stays small."""
    image, channels = placement.cut(input_voxels(volume, preprocessing)), preprocessing.channels
    masked = [channel.masked and channel.scheme == "zscore" for channel in channels]
    body = body_mask(image) if any(masked) else None
    if placement.as_nnunet and body is not None and first_mask is not None:
        body |= placement.cut(first_mask) > 0
    for scan, channel, inside in zip(image, channels, masked, strict=True):
        if inside and body is not None:
            scan, ramp = fit_masked(scan, body)
        else:
            ramp = fit_ramp(channel, scan, bool(preprocessing.imported))
        yield from _channel_slabs(scan, ramp, placement, to_device or np.asarray)


def _channel_slabs(
    scan: np.ndarray, ramp: Ramp, placement: Placement, to_device: ToDevice
) -> Iterator[Array]:
    def normalised(values: np.ndarray) -> Array:
        return ramp.apply_(to_device(values.astype(np.float32, order="C")))

    shape, orders = placement.shape, placement.orders(3)
    if shape == scan.shape:
        yield from (normalised(scan[rows]) for rows in slabs(shape))
        return
    low, high = (normalised(limit) for limit in _limits(scan, shape, orders))
    xp = namespace(low)
    voxels = SLAB_VOXELS if str(low.device) == "cpu" else DEVICE_SLAB_VOXELS
    thinnest = SPLINE_SLAB if orders[0] and shape[0] != len(scan) else 1
    for rows in slabs(shape, thinnest, voxels):
        sources, weights = band(len(scan), shape[0], orders[0], rows.start, rows.stop)
        slab = normalised(scan[sources])
        if shape[0] != len(scan):
            slab = mix(weights, slab.reshape(len(slab), -1)).reshape(-1, *scan.shape[1:])
        slab = resample(slab, shape[1:], orders[1:])
        yield xp.clip(slab, low[rows], high[rows], out=slab)


def _limits(scan: np.ndarray, shape: Sequence[int], orders: Sequence[int]) -> list[np.ndarray]:
    """The range that the spline may not leave: the scan's, or that of each thick slice.

    Each limit broadcasts to `shape`, and has its full length along the first axis.
    """
    smooth = tuple(axis for axis, order in enumerate(orders) if order)
    sizes = [shape[0], *(1 if orders[axis] else shape[axis] for axis in (1, 2))]
    limits = (scan.min(smooth, keepdims=True), scan.max(smooth, keepdims=True))
    return [resample(limit.astype(np.float32), sizes, (0, 0, 0)) for limit in limits]


def preprocess_labels(values: np.ndarray, labels: Labels, placement: Placement) -> np.ndarray:
    """From (Z, Y, X) label values on the stored grid to (D, H, W) indices on the network's."""
    known = labels.values if labels.ignore is None else (*labels.values, labels.ignore)
    indices = to_indices(placement.cut(labels.as_declared(values)), known)
    return np.ascontiguousarray(resample_labels(indices, placement.shape, placement.orders(1)))


def first_mask_channels(
    mask: np.ndarray, volume: Volume, labels: Labels, placement: Placement
) -> np.ndarray:
    """A cascade's first (Z, Y, X) mask as (foreground values, D, H, W) on the network's grid."""
    indices, count = to_indices(placement.cut(mask), labels.values), len(labels.values)
    if placement.as_nnunet:  # to which what is outside the body is a label of its own
        outside = ~body_mask(placement.cut(volume.data)) & (indices == 0)
        indices = np.where(outside, np.array(count, np.min_scalar_type(count)), indices)
    indices = resample_labels(indices, placement.shape, placement.orders(1))
    return np.stack([indices == index for index in range(1, count)])
