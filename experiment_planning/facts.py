"""What the planner needs to know of one case, whatever its file format and orientation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from autoseg.datasets.cases import Case
from autoseg.errors import InputError
from autoseg.experiment_planning.normalise import with_air
from autoseg.experiment_planning.preprocess import tidy_mm
from autoseg.experiment_planning.ranges import Traits
from autoseg.experiment_planning.scans import Scan, content, stamp
from autoseg.limits import MAX_CLASSES
from autoseg.records import Record
from autoseg.volumes.boxes import NOWHERE, Box, bounding_box, box_shape, crop_box, slabs, values_in
from autoseg.volumes.label_maps import components, extents
from autoseg.volumes.orientation import Orientation
from autoseg.volumes.volume import Volume

Triple = tuple[float, float, float]
SAMPLED_VOXELS = 100_000
# A case's foreground intensities are kept as one value for each of these shares of its voxels.
# The shares narrow towards both ends, where the window's percentiles lie.
_EDGES = (1 - np.cos(np.linspace(0, np.pi, 65))) / 2
SHARES, _LEVELS = np.diff(_EDGES), (_EDGES[1:] + _EDGES[:-1]) / 2


@dataclass(frozen=True, kw_only=True)
class CaseFacts(Record):
    """Axes are superior, anterior, right. The dicts are by foreground label value."""

    stamp: str
    content: str = ""  # of the files. Version 0.1 has none, so its cases are measured again
    digest: str
    label_digest: str = ""
    shape: tuple[int, ...]  # cropped
    cropped_share: float  # of the stored voxels, the share that the crop keeps
    spacing_mm: tuple[float, ...]
    ranges: tuple[tuple[float, float], ...]  # a channel
    traits: Traits = field(default_factory=Traits)
    intensities: tuple[tuple[float, ...], ...] = ()  # a channel, of the foreground; see SHARES
    voxels: dict[int, int] = field(default_factory=dict)
    components: dict[int, int] = field(default_factory=dict)
    largest_component: dict[int, int] = field(default_factory=dict)  # in voxels
    extent_mm: dict[int, Triple] = field(default_factory=dict)
    chord_mm: dict[int, Triple] = field(default_factory=dict)  # mean unbroken run: thickness
    centre_mm: dict[int, Triple] = field(default_factory=dict)  # from the middle of the crop

    def ml(self, value: int) -> float:
        return self.voxels[value] * math.prod(self.spacing_mm) / 1000

    def renewed(self, case: Case) -> "CaseFacts | None":
        """With today's stamp, if the files of `case` still hold what was measured."""
        now = stamp(case)
        holds = self.content and (self.stamp == now or self.content == content(case))
        return replace(self, stamp=now) if holds else None


def measure(scan: Scan, ignore: int | None, channels: Sequence[str] | None) -> CaseFacts:
    volume = with_air(scan.image, channels)
    orientation = Orientation.of(scan.image.affine)
    image = orientation.apply(volume.data)
    crop, traits = crop_box(image), Traits.of(volume)
    facts = CaseFacts(
        stamp=scan.stamp,
        content=scan.content,
        digest=image_digest(scan.image),
        shape=box_shape(crop),
        cropped_share=math.prod(box_shape(crop)) / image[0].size,
        spacing_mm=orientation.permute([tidy_mm(mm) for mm in scan.image.spacing_mm]),
        ranges=tuple(zip(traits.lowest, traits.highest, strict=True)),
        traits=traits,
    )
    if scan.label is None:
        return facts
    label = orientation.apply(scan.label.data[0])
    if (box := bounding_box(label)) == NOWHERE:
        return replace(facts, label_digest="background")
    label = label[box]
    values = values_in(label)
    if len(values) > MAX_CLASSES + (ignore is not None):
        raise InputError(
            f"{scan.label.name} holds {len(values)} different values, from {values[0]} to "
            f"{values[-1]}, over the limit of {MAX_CLASSES} classes. Check that it is a label map."
        )
    found = {value: extent for value, extent in extents(label, values).items() if value != ignore}
    foreground = sum(extent.voxels for extent in found.values())
    pieces = {v: _component_sizes(label[e.box] == v) for v, e in found.items()}
    spacing = np.array(facts.spacing_mm)
    corner = [b.start - (c.start + c.stop - 1) / 2 for b, c in zip(box, crop, strict=True)]
    return replace(
        facts,
        label_digest=_content_digest(label[None], np.int32, box),
        intensities=_intensities(image[:, *box], label, ignore, foreground) if found else (),
        voxels={value: extent.voxels for value, extent in found.items()},
        components={value: len(sizes) for value, sizes in pieces.items()},
        largest_component={value: int(sizes.max()) for value, sizes in pieces.items()},
        extent_mm={v: _rounded(spacing * box_shape(e.box)) for v, e in found.items()},
        chord_mm={v: _rounded(spacing * _chords(label[e.box] == v)) for v, e in found.items()},
        centre_mm={v: _rounded(spacing * (e.centre + corner)) for v, e in found.items()},
    )


def image_digest(image: Volume) -> str:
    """The same for the same voxels, whatever their format and orientation."""
    return _content_digest(Orientation.of(image.affine).apply(image.data), np.float32, ())


def _content_digest(channels: np.ndarray, dtype: type, box: Box) -> str:
    hasher = xxhash.xxh3_128(repr((channels.shape, box)).encode())
    for channel in channels:
        for rows in slabs(channel.shape):
            hasher.update(np.ascontiguousarray(channel[rows], dtype).data)
    return hasher.hexdigest()


def _component_sizes(mask: np.ndarray) -> np.ndarray:
    return np.bincount(components(mask)[0][mask])[1:]


def _chords(mask: np.ndarray) -> np.ndarray:
    """The mean length of a run along each axis. There are as many runs as voxels less pairs."""
    voxels = np.count_nonzero(mask)
    turned = (np.moveaxis(mask, axis, 0) for axis in range(3))
    return voxels / np.array([voxels - np.count_nonzero(m[1:] & m[:-1]) for m in turned])


def _rounded(millimetres: np.ndarray) -> Triple:
    return tuple(millimetres.round(3).tolist())


def _intensities(
    image: np.ndarray, label: np.ndarray, ignore: int | None, foreground: int
) -> tuple[tuple[float, ...], ...]:
    step = 1 + foreground // SAMPLED_VOXELS
    parts = []
    for rows in slabs(label.shape):
        inside = label[rows] != 0
        if ignore is not None:
            inside &= label[rows] != ignore
        parts.append([channel[rows][inside][::step].astype(np.float32) for channel in image])
    samples = np.sort(np.concatenate(parts, axis=1))
    return tuple(map(tuple, samples[:, (_LEVELS * samples.shape[1]).astype(int)].tolist()))
