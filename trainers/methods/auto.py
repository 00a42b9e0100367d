"""Auto: the best Dice for the time given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoseg.experiment_planning.plan import Configuration, Millimetres, Size
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.blocks import doubling
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.base import Student, Trainer
from autoseg.trainers.budget import Budget
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.data.intensities import Blur, Gamma, LowResolution, Shading
from autoseg.trainers.data.mixing import paste, sure_labels
from autoseg.trainers.losses import Loss, Target, halving, probabilities
from autoseg.trainers.methods import auto_sizing as sizing
from autoseg.trainers.optimisers import Muon
from autoseg.trainers.settings import NonNegative, Positive, Settings
from autoseg.trainers.teacher import Teacher

HEADS = 3
WARM_UP = 0.05
SMALL_PARAMETER_BOOST = 8  # the head and the norms must travel far before a rare class shows
# A pass is as many voxels as the labelled scans hold. Only after many does a network overfit,
# and only then do unlabelled scans or upside-down ones teach more than the labels would have.
TEACHER_FROM_PASSES = 100
ALL_FLIPS_FROM_PASSES = 50
ALL_FLIPS_BELOW_CASES = 100
LEFT_RIGHT = 2  # among the canonical axes
TILE_VOXELS, TILE_LOGITS = 2**22, 2**26


@dataclass(frozen=True, kw_only=True)
class AutoSettings(Settings):
    rate: Positive = 5e-3
    decay: NonNegative = 0.1
    width: Size | None = None  # of the first level; it doubles up to 8 times this
    spacing_mm: tuple[Millimetres | None, Millimetres, Millimetres] | None = None
    teacher: bool | None = None  # learn from the unlabelled scans


class AutoTrainer(Trainer[AutoSettings]):
    settings_type = AutoSettings
    default_budget = Budget(seconds=600)
    teacher_from = 0.1  # before this, its guesses are too poor

    def configure(self) -> Configuration:
        task, shape_at = self.task, self.task.planned.median_shape
        planned = self.plan.configurations[task.configuration]
        self.width = self.settings.width or sizing.choose_width(task)
        step_voxels = sizing.step_flops(task) / sizing.voxel_flops(task, self.width)
        # The plan's batch of patches is known to fit the memory.
        step_voxels = max(step_voxels, 2 * sizing.SMALLEST_PATCH)
        step_voxels = min(step_voxels, planned.batch * math.prod(planned.patch))
        fewest = self.chosen("batch", 8 if task.is_2d else 2)
        patch_voxels = min(step_voxels / fewest, math.prod(planned.patch))
        native, thickness = planned.spacing_mm, sizing.thickness_mm(task)
        view = sizing.needed_view(native, shape_at(native), sizing.span_mm(task))
        coarser = sizing.choose_spacing(native, view, thickness, patch_voxels)
        spacing = self.chosen("spacing_mm", None if planned.previous_stage else coarser)
        shape = shape_at(spacing)
        patch = self.chosen("patch", sizing.choose_patch(spacing, shape, patch_voxels))
        # Voxels that the patch cannot use go to the batch, unless the user made the patch small.
        own_patch = not self.is_fixed("patch")
        batch = max(fewest, int(step_voxels / math.prod(patch))) if own_patch else fewest
        chosen = self.reshaped(
            spacing_mm=spacing, patch=patch, batch=batch, max_levels=sizing.LEVELS
        )
        voxels = chosen.batch * math.prod(chosen.patch)
        steps = sizing.expected_steps(task, voxels, self.width)
        self.passes = steps * voxels / (len(task.labelled) * math.prod(shape))
        self._explain(chosen, shape, steps, float(thickness[:, np.array(shape) > 1].min()))
        return chosen

    def _explain(
        self, chosen: Configuration, shape: Sequence[int], steps: float, thinnest: float
    ) -> None:
        spacing = "x".join(f"{mm:.3g}" if mm else "any" for mm in chosen.spacing_mm)
        share = min(1, math.prod(chosen.patch) / math.prod(shape))
        flips = self.mirror_axes() != self.plan.mirror_axes
        self.reasons = {
            "size": f"Width {self.width}, this patch and this batch leave room for about "
            f"{steps:.0f} steps, {self.passes:.0f} passes over the labelled scans.",
            "spacing": f"At {spacing} mm a patch holds {share:.0%} of a median scan; the "
            f"thinnest class is {thinnest:.1f} mm across.",
            "augmentation": f"Each change has a chance of {self._chance:.0%}, set by the passes"
            + ("; so many cases need only left-right flips." if flips else "."),
        }
        if self.task.unlabelled:
            self.reasons["unlabelled"] = (
                f"A mean teacher learns from {self.task.unlabelled} scans."
                if self.teacher_decay()
                else f"Not used. They help from {TEACHER_FROM_PASSES} passes on, if there are at "
                "least as many as labelled ones; --set teacher=true overrides this."
            )

    def network(self) -> NetworkSpec:
        kernels, strides = self.configuration.kernels, self.configuration.strides
        widths = [min(width, 8 * self.width) for width in doubling(self.width, len(strides))]
        return self.spec("QuickUNet", kernels=kernels, strides=strides, widths=widths, heads=HEADS)

    def optimiser(self, network: Network) -> torch.optim.Optimizer:
        return Muon(
            network.parameters(), self.settings.rate, self.settings.decay, SMALL_PARAMETER_BOOST
        )

    def schedule(self, done: float) -> float:
        return min(0.02 + done / WARM_UP, (1 - done) / (1 - WARM_UP), 1.0)

    @property
    def _chance(self) -> float:
        return min(max(0.11 * math.log2(max(self.passes, 1)), 0.2), 0.7)

    def augmentation(self) -> Augmentation:
        mild = Augmentation(
            rotation_chance=self._chance,
            rotation_degrees=15,
            scaling_chance=self._chance,
            scaling=(0.85, 1.15),
            intensity_chance=self._chance,
            contrast=0.15,
            brightness=0.15,
            noise=0.1,
            leeway=0.25,
        )
        if not self.flat:
            return mild
        # Thick slices show few views of each structure, so each is varied more within its plane.
        chance, plane = self._chance, (1, 2)
        unscaled = tuple(i for i, c in enumerate(self.plan.channels) if c.scheme == "zscore")
        changes = (
            Shading(0.7 * chance * bool(unscaled), 0.3, unscaled),
            Blur(0.2 * chance, (0.4, 1.0), plane),
            LowResolution(0.2 * chance, (0.5, 1.0), plane),
            Gamma(0.2 * chance, (0.7, 1.5), inverted=True),
            Gamma(0.6 * chance, (0.7, 1.5)),
        )
        return replace(
            mild,
            rotation_degrees=40,
            scaling=(0.74, 1.35),
            bending_chance=chance,
            bending=6,
            changes=changes,
        )

    def mirror_axes(self) -> Sequence[int]:
        if self.passes >= ALL_FLIPS_FROM_PASSES or len(self.task.labelled) < ALL_FLIPS_BELOW_CASES:
            return self.plan.mirror_axes
        return tuple(a for a in self.plan.mirror_axes if self.plan.transpose[a] == LEFT_RIGHT)

    def position_axis(self) -> int | None:
        """Only left-right: along the other axes, a field of view can begin anywhere."""
        axis = self.plan.transpose.index(LEFT_RIGHT)
        sided = axis not in self.plan.mirror_axes and len(self.labels.structures) > 1
        return axis if sided else None

    def build_loss(self) -> Loss:
        return Loss.of(
            self.labels, self.task.hardware.device, batch_dice=self.chosen("batch_dice", True)
        )

    def tiling(self) -> dict[str, Any]:
        """Nothing in the network looks at the tile as a whole, so prediction may use large ones."""
        patch = self.configuration.patch
        room = min(TILE_VOXELS, TILE_LOGITS / self.labels.outputs) / math.prod(patch)
        growth = min(max(1, room ** (1 / sum(size > 1 for size in patch))), 4096 / max(patch))
        tile = tuple(int(size * growth) if size > 1 else 1 for size in patch)
        return {"tile": tile, "shift_mirrored": True}

    def teacher_decay(self) -> float | None:
        helps = self.passes >= TEACHER_FROM_PASSES and self.task.unlabelled >= len(
            self.task.labelled
        )
        return 0.99 if (helps if self.settings.teacher is None else self.settings.teacher) else None

    def step(
        self, student: Student, teacher: Teacher | None, batch: Batch, done: float
    ) -> dict[str, Tensor]:
        if teacher is None or batch.unlabelled is None:
            return super().step(student, None, batch, done)
        seen = batch.unlabelled if batch.unvaried is None else batch.unvaried
        image, target = paste(
            batch.image,
            self.loss.target(batch.label),
            batch.unlabelled,
            self._guess(teacher, seen),
            self.flat,
        )
        return {"loss": self._against(student(image), target)}

    def _guess(self, teacher: Teacher, image: Tensor) -> Target:
        return sure_labels(probabilities(teacher(image)[0], self.labels), self.labels.has_regions)

    def head_weights(self, heads: int) -> Sequence[float]:
        return halving(heads)

    def supervised_loss(self, heads: Sequence[Tensor], label: Tensor) -> Tensor:
        return self._against(heads, self.loss.target(label))

    def _against(self, heads: Sequence[Tensor], target: Target) -> Tensor:
        losses = [self.loss.against(logits, target.pooled(logits.shape[2:])) for logits in heads]
        return self.weighted(losses)
