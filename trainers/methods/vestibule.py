"""The hybrid vestibule network, trained in three stages on slabs of a few slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autoseg.experiment_planning.plan import Configuration
from autoseg.experiment_planning.presets import BATCH, PRESETS
from autoseg.experiment_planning.topology import fit_topology, round_up
from autoseg.networks.base import Network
from autoseg.networks.blocks import to_levels
from autoseg.networks.vestibule import HybridVestibule, Parts, Stage, swapped
from autoseg.trainers.base import THREE_D
from autoseg.trainers.methods.vestibule_recipe import VestibuleRecipe, VestibuleSettings
from autoseg.trainers.settings import Share

SLAB = PRESETS["vestibule"].patch
DEPTH_STRIDES = (1, 2, 2, 1, 1, 1)  # into the DenseUNet's six levels
EQUAL_SPACING = 0.9  # an axis this close to the coarsest may as well be the slice axis


@dataclass(frozen=True, kw_only=True)
class HybridSettings(VestibuleSettings):
    parts: Parts = "A+B+C"
    planar_until: Share = 0.25  # share of the run after which A no longer trains alone
    frozen_until: Share = 0.4  # and after which it is no longer frozen

    def __post_init__(self) -> None:
        if not self.planar_until <= self.frozen_until or self.planar_until == 1:
            raise ValueError(
                f"planar_until ({self.planar_until}) must be below 1, and at most frozen_until "
                f"({self.frozen_until})"
            )


class HybridVestibuleTrainer(VestibuleRecipe[HybridSettings]):
    settings_type = HybridSettings
    network_name = "HybridVestibule"
    configurations = THREE_D
    staged = True

    def configure(self) -> Configuration:
        planned = self.reshaped(batch=BATCH)
        wanted = self.chosen("patch", self.slab(planned))
        self.slice_axis = min(range(3), key=lambda axis: wanted[axis])
        _, *plane_mm = swapped(planned.spacing_mm, self.slice_axis)
        slab = swapped(wanted, self.slice_axis)
        in_plane = fit_topology((None, *plane_mm), slab, len(DEPTH_STRIDES))[2]
        strides = tuple(
            swapped((depth, h, w), self.slice_axis)
            for depth, (_, h, w) in zip(
                DEPTH_STRIDES, to_levels(in_plane, len(DEPTH_STRIDES)), strict=True
            )
        )
        patch = round_up(wanted, strides)
        self.reasons["patch"] = (
            f"{patch}: a slab of {patch[self.slice_axis]} slices across axis {self.slice_axis}"
        )
        return replace(planned, patch=patch, strides=strides, kernels=((3, 3, 3),) * len(strides))

    def slab(self, planned: Configuration) -> tuple[int, ...]:
        """The paper's slab, cut down to the scans, across the thickest voxels.

        Among equally thick axes it lies across the shortest, so that a slice shows the most.
        """
        shape = self.task.planned.median_shape(planned.spacing_mm)
        spacing = [mm or 0.0 for mm in planned.spacing_mm]
        thick = [axis for axis in range(3) if spacing[axis] >= EQUAL_SPACING * max(spacing)]
        limits = swapped(SLAB, min(thick, key=lambda axis: shape[axis]))
        return tuple(min(math.ceil(n), limit) for n, limit in zip(shape, limits, strict=True))

    def arguments(self) -> dict[str, object]:
        return {
            "parts": self.settings.parts,
            "slice_axis": self.slice_axis,
            "regions": self.labels.has_regions,
            "slices": 2 if self.task.follows("vestibule") else 3,
        }

    def begin_step(self, network: Network, done: float) -> Stage:
        assert isinstance(network, HybridVestibule)
        if self.settings.parts == "A" or done < self.settings.planar_until:
            network.enter(Stage.PLANAR)
        else:
            network.enter(Stage.VOLUMETRIC if done < self.settings.frozen_until else Stage.JOINT)
        return network.stage

    def head_weights(self, heads: int) -> Sequence[float]:
        """In the joint stage, A's own loss counts half, as in H-DenseUNet."""
        return [1.0, 0.5][:heads]
