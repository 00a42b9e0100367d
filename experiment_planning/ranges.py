"""What the scans of a data set or a model are like, and why another is certainly not like them.

The limits are wide: they are to catch other units, never another scanner, patient or field of view.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median, median_low

import numpy as np

from autoseg.experiment_planning.normalise import (
    AIR_BELOW_HU,
    AIR_HU,
    BYTE_MAX,
    FAT_BELOW_HU,
    lacks_hounsfield,
)
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.experiment_planning.preprocess import tidy_mm
from autoseg.records import Record
from autoseg.volumes.orientation import Orientation
from autoseg.volumes.volume import Volume

SIZE_RATIO = 5  # a header in the wrong unit is off by 10 or more
SPREAD_RATIO = 50  # uptake differs by about 12 between patients, and by over 1,000 between units
SAMPLES = 48  # along each axis
FIXED_SCALE = ("window", "log", "rgb", "none")  # the other schemes undo any unit


@dataclass(frozen=True)
class Traits(Record):
    """Of one scan. Sizes are the median of the three axes, so the number and the thickness of its
    slices play no part. The tuples have an entry for each channel.
    """

    voxel_mm: float = 0.0
    width_mm: float = 0.0
    lowest: tuple[float, ...] = ()
    highest: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()  # from the 1st to the 99th percentile; 0 if the channel is blank

    def __post_init__(self) -> None:
        if not len(self.lowest) == len(self.highest) == len(self.spread):
            raise ValueError('"lowest", "highest" and "spread" differ in length')

    @classmethod
    def of(cls, volume: Volume) -> "Traits":
        image = Orientation.of(volume.affine).apply(volume.data)  # the same sample, however stored
        sample = image[:, *(slice(None, None, 1 + size // SAMPLES) for size in image.shape[1:])]
        return cls(
            tidy_mm(median(volume.spacing_mm)),
            tidy_mm(median(volume.spacing_mm * volume.shape)),
            tuple(float(channel.min()) for channel in volume.data),
            tuple(float(channel.max()) for channel in volume.data),
            tuple(map(_spread, sample)),
        )


@dataclass(frozen=True)
class Ranges(Record):
    """The least and the most of each trait among some scans."""

    least: Traits
    most: Traits

    @classmethod
    def of(cls, scans: Sequence[Traits]) -> "Ranges":
        return cls(_combined(scans, min), _combined(scans, max))

    @classmethod
    def from_windows(cls, preprocessing: Preprocessing) -> "Ranges":
        """For a model that has no record of its scans: the little that its windows tell of them."""
        hints = [
            _hints(channel, bool(preprocessing.imported)) for channel in preprocessing.channels
        ]
        lowest, narrowest, widest = zip(*hints, strict=True)
        unknown = (math.inf,) * len(hints)
        return cls(
            Traits(0, 0, lowest, unknown, narrowest),
            Traits(math.inf, math.inf, unknown, unknown, widest),
        )


@dataclass(frozen=True)
class Reason:
    """One way in which a scan is far outside the ranges."""

    subject: str
    found: str
    known: str
    remedy: str
    channel: int | None = None


def why_unlike(scan: Traits, known: Ranges, channels: Sequence[Channel]) -> list[Reason]:
    """Empty for a scan that is within reach of `known`."""
    reasons = list(_size_reasons(scan, known))
    for index, channel in enumerate(channels):
        reasons += _intensity_reasons(scan, known, channel, index)
    return reasons


def explain(reasons: Sequence[Reason], others: str) -> str:
    return " ".join(
        f"{r.subject} is {r.found}, against {r.known} in {others}. {r.remedy}" for r in reasons
    )


def main_ranges(
    labelled: Sequence[Traits], scans: Sequence[Traits], channels: Sequence[Channel]
) -> Ranges:
    """Of `scans` without the strays. They grow from the typical labelled scan by every scan within
    their reach, so a varied set stays whole, and strays cannot vouch for each other.
    """
    sound = [scan for scan in labelled if not why_unlike(scan, Ranges.of([scan]), channels)]
    typical = _combined(sound or labelled, median_low)
    known = Ranges(typical, typical)
    while True:
        near = [scan for scan in scans if not why_unlike(scan, known, channels)]
        if (grown := Ranges.of([known.least, known.most, *near])) == known:
            return known
        known = grown


def _spread(sample: np.ndarray) -> float:
    body = sample[sample > sample.min()].astype(float)  # without the background or padding
    return float(np.ptp(np.percentile(body, [1, 99]))) if body.size else 0.0


def _combined(scans: Sequence[Traits], pick: Callable[[Sequence[float]], float]) -> Traits:
    spreads = zip(*(scan.spread for scan in scans), strict=True)
    return Traits(
        pick([scan.voxel_mm for scan in scans]),
        pick([scan.width_mm for scan in scans]),
        tuple(map(pick, zip(*(scan.lowest for scan in scans), strict=True))),
        tuple(map(pick, zip(*(scan.highest for scan in scans), strict=True))),
        tuple(pick([spread for spread in each if spread] or [0.0]) for each in spreads),
    )


def _hints(channel: Channel, imported: bool) -> tuple[float, float, float]:
    """The lowest value and the narrowest and widest spread that a channel's window suggests."""
    mean, margin = channel.mean, 2 * channel.std
    if channel.scheme == "log":
        with np.errstate(over="ignore"):  # an edited window may hold anything
            return 0, np.expm1(max(mean - margin, 0)), np.expm1(mean + margin)
    if channel.scheme != "window":
        return AIR_HU, 0, math.inf
    # nnU-Net measures only the foreground, and one without fat may well be in HU, unless it is
    # as faint as a scan that was scaled to [0, 1].
    top = max(-channel.low, channel.high)
    may_be_hounsfield = (imported and top > 2) or not lacks_hounsfield(channel.low)
    return AIR_HU * may_be_hounsfield, margin, top


def _size_reasons(scan: Traits, known: Ranges) -> Iterator[Reason]:
    least, most = known.least, known.most
    # Finer voxels alone are a sharper scan, and a smaller width alone is a crop.
    shrunk = scan.voxel_mm < least.voxel_mm / 2 and scan.width_mm < least.width_mm / SIZE_RATIO
    if shrunk or scan.voxel_mm > SIZE_RATIO * most.voxel_mm:
        yield Reason(
            "The voxel size",
            f"{scan.voxel_mm:.4g} mm over a width of {scan.width_mm:.4g} mm",
            f"{_between(least.voxel_mm, most.voxel_mm)} mm over "
            f"{_between(least.width_mm, most.width_mm)} mm",
            "Check the voxel size and its unit in the header.",
        )


def _intensity_reasons(
    scan: Traits, known: Ranges, channel: Channel, index: int
) -> Iterator[Reason]:
    lowest, highest, spread = scan.lowest[index], scan.highest[index], scan.spread[index]
    least, most = known.least, known.most
    floor, is_byte = least.lowest[index], most.highest[index] <= BYTE_MAX
    is_window = channel.scheme == "window"
    from_zero = abs(floor) < 1  # as after windowing or an offset, and hardly ever after a crop

    def other_range(usual: str, remedy: str) -> Reason:
        found = f"{max(lowest, AIR_HU):g} to {highest:g}"
        return Reason(f"The range of channel {channel.name}", found, usual, remedy, index)

    # Where no scan has air, as after a crop, one may lack fat too. A windowed one also fits a byte.
    all_have_fat = is_window and most.lowest[index] < FAT_BELOW_HU
    if lacks_hounsfield(lowest) and (channel.hounsfield or (all_have_fat and highest <= BYTE_MAX)):
        usual = f"Hounsfield units, with fat near -100 and air near {AIR_HU:g},"
        yield other_range(usual, "Export the scan in HU, before any windowing.")
    elif channel.hounsfield or channel.scheme not in FIXED_SCALE:
        return
    elif is_window and not (lacks_hounsfield(floor) or lacks_hounsfield(lowest)):
        return  # both may be in HU, where the spread tells the anatomy and not the unit
    elif (
        channel.scheme != "log"  # which drops what is below zero
        and from_zero
        and lowest < (FAT_BELOW_HU if is_byte else AIR_BELOW_HU)
    ):
        yield other_range("values from 0 up", "Window or scale it as they were.")
    elif spread and most.spread[index]:
        # Windowed scans all end at the same value, so far less is needed to tell.
        limit = 3 * BYTE_MAX if is_window and from_zero and is_byte else math.inf
        widest = min(limit, SPREAD_RATIO * most.spread[index])
        if not least.spread[index] / SPREAD_RATIO <= spread <= widest:
            yield Reason(
                f"The spread of the values in channel {channel.name}",
                _between(spread, spread),
                _between(least.spread[index], most.spread[index]),
                "Convert the scan to their unit.",
                index,
            )


def _between(*limits: float) -> str:
    return " to ".join(dict.fromkeys(f"{float(f'{limit:.3g}'):g}" for limit in limits))
