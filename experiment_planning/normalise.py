"""From stored intensities to network input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from autoseg.experiment_planning.plan import Channel
from autoseg.volumes.boxes import slabs
from autoseg.volumes.resample import Array, namespace
from autoseg.volumes.volume import Volume

AIR_HU = -1024.0  # scanners pad the corners with anything below it
AIR_BELOW_HU = -500
FAT_BELOW_HU = -50
BYTE_MAX = 255
CT = "CT"
HOTTEST_SUV = 500.0  # no tissue reaches it; in Bq/ml, any with uptake is above it
SMALLEST_DIVISOR = 1e-8


def is_ct(name: str) -> bool:
    return name.strip().upper() == CT


def lacks_hounsfield(lowest: float) -> bool:
    """A scan in HU holds fat or air. One that was windowed, standardised or offset has neither."""
    return lowest > -10


def with_air(scan: Volume, names: Sequence[str] | None) -> Volume:
    """With air in the missing voxels of each CT in HU. Without `names`, CT is known by its air."""
    if scan.missing is None:
        return scan
    is_hu = [
        is_ct(names[index]) and not lacks_hounsfield(low) if names else low < AIR_BELOW_HU
        for index, low in enumerate(scan.data.min(axis=(1, 2, 3)))
    ]
    return scan.filled(np.where(is_hu, np.float32(AIR_HU), 0).reshape(-1, 1, 1, 1))


def is_beyond_suv(channel: Channel) -> bool:
    return channel.high > (math.log1p(HOTTEST_SUV) if channel.scheme == "log" else HOTTEST_SUV)


@dataclass(frozen=True)
class Ramp:
    """A rising map of intensities: perhaps a logarithm, perhaps a clip, then (x - mean) / std."""

    mean: float = 0.0
    std: float = 1.0
    window: tuple[float, float] | None = None
    log: bool = False

    def apply_(self, values: Array) -> Array:
        """Map float values in place."""
        xp = namespace(values)
        if self.log:
            xp.log1p(xp.clip(values, 0, None, out=values), out=values)
        if self.window:
            xp.clip(values, *self.window, out=values)
        values -= self.mean
        values /= max(self.std, SMALLEST_DIVISOR)
        return values


def fit_ramp(channel: Channel, scan: np.ndarray, imported: bool) -> Ramp:
    """The map that `channel` prescribes for one channel of one scan."""
    match channel.scheme:
        case "window" | "log":
            floor = AIR_HU if channel.hounsfield and not imported else -math.inf
            window = (max(channel.low, floor), channel.high)
            return Ramp(channel.mean, channel.std, window, channel.scheme == "log")
        case "zscore":
            return Ramp(*_moments(scan))
        case "rescale":
            low = float(scan.min())
            return Ramp(low, float(scan.max()) - low)
        case "rgb":
            return Ramp(std=255.0)
        case "none":
            return Ramp()


def fit_masked(scan: np.ndarray, body: np.ndarray) -> tuple[np.ndarray, Ramp]:
    """A z-score by the voxels inside `body`, and a scan whose outside it maps to zero."""
    ramp = Ramp(*_moments(scan[body])) if body.any() else Ramp()
    filler = np.float32(ramp.mean)
    return np.where(body, scan, filler), replace(ramp, mean=float(filler))


def body_mask(image: np.ndarray) -> np.ndarray:
    """The voxels that are nonzero in any channel of (C, D, H, W), with holes filled."""
    import cc3d

    # The padding joins all that reaches the border into one component.
    empty = np.pad(~image.any(axis=0), 1, constant_values=True)
    components = cc3d.connected_components(empty, connectivity=6, binary_image=True)
    return components[1:-1, 1:-1, 1:-1] != components[0, 0, 0]


def _moments(values: np.ndarray) -> tuple[float, float]:
    """Mean and deviation in float64, without a float64 copy of the whole scan."""
    origin = float(values.flat[values.size // 2])  # near the mean, so that little cancels below
    total = squares = 0.0
    for rows in slabs(values.shape):
        part = np.subtract(values[rows], origin, dtype=np.float64, order="C").ravel()
        total += float(part.sum())
        squares += float(np.einsum("i,i", part, part))  # BLAS would leave threads spinning
    mean = total / values.size
    return origin + mean, math.sqrt(max(squares / values.size - mean**2, 0))
