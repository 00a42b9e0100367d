"""What a trainer asks to have varied in its patches. `data/` does it, a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoseg.trainers.data.intensities import Change, Linear, Noise

# A patch more than this much longer on one axis, in voxels or in mm a voxel, turns in-plane only.
ANISOTROPY = 3


@dataclass(frozen=True)
class Augmentation:
    """Flips along the plan's mirror axes are always on; all else is off by default."""

    rotation_chance: float = 0.0
    rotation_degrees: float = 0.0  # either way, about each axis
    scaling_chance: float = 0.0
    scaling: tuple[float, float] = (1.0, 1.0)  # above 1 zooms out
    intensity_chance: float = 0.0
    contrast: float = 0.0  # a channel is multiplied by up to 1 ± this
    brightness: float = 0.0  # and shifted by up to ± this
    noise: float = 0.0  # the largest standard deviation
    leeway: float = 0.0  # a patch moves by this share of its side, if need be past the scan's edges
    changes: tuple[Change, ...] = ()  # further changes of intensity, applied first and in order
    masked: tuple[int, ...] = ()  # channels that stay 0 outside the body

    def intensity_changes(self) -> list[Change]:
        chance = self.intensity_chance
        linear = Linear(
            chance if self.contrast or self.brightness else 0, self.contrast, self.brightness
        )
        noise = Noise(chance if self.noise else 0, self.noise)
        return [change for change in (*self.changes, linear, noise) if change.chance]


def is_flat(patch: Sequence[int], spacing_mm: Sequence[float | None]) -> bool:
    """Whether slices are too few or too thick to be mixed with each other."""
    depth, *plane = spacing_mm
    return (
        depth is None
        or max(patch) > ANISOTROPY * patch[0]
        or depth > ANISOTROPY * min(s for s in plane if s)
    )
