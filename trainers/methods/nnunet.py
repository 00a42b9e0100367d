"""nnU-Net's networks and recipe (Isensee et al. 2021), on the shared loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from autoseg.experiment_planning.plan import Configuration, Size
from autoseg.experiment_planning.sizing import RESIDUAL_BLOCKS
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.blocks import doubling
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.base import Trainer
from autoseg.trainers.budget import Budget
from autoseg.trainers.data.intensities import Blur, Contrast, Gamma, Linear, LowResolution, Noise
from autoseg.trainers.losses import halving
from autoseg.trainers.settings import Positive, Settings, Share


@dataclass(frozen=True, kw_only=True)
class nnUNetSettings(Settings):
    rate: Positive = 0.01
    foreground: Share = 0.33
    residual: bool = False  # the residual encoder, with the patch and batch that suit it
    mirror: bool | None = None  # false: never, in training or prediction
    width: Size = 32  # of the first level; it doubles up to 10 times this, in 2D up to 16 times


class nnUNetTrainer(Trainer[nnUNetSettings]):
    settings_type = nnUNetSettings
    default_budget = Budget(steps=250_000)
    gradient_clip = 12.0

    def configure(self) -> Configuration:
        if not self.settings.residual:
            return self.reshaped()
        sized = self.task.planned.sized(self.task.configuration, residual=True)
        return self.reshaped(patch=sized.patch, batch=sized.batch)

    def network(self) -> NetworkSpec:
        levels, width = len(self.configuration.strides), self.settings.width
        widest = width * (16 if self.task.is_2d else 10)
        residual = self.settings.residual
        deepening = [*RESIDUAL_BLOCKS, *RESIDUAL_BLOCKS[-1:] * levels][:levels]
        return self.spec(
            "ResidualUNet" if residual else "PlainUNet",
            kernels=self.configuration.kernels,
            strides=self.configuration.strides,
            widths=[min(w, widest) for w in doubling(width, levels)],
            encoder_blocks=deepening if residual else [2] * levels,
            decoder_blocks=[1 if residual else 2] * (levels - 1),
        )

    def optimiser(self, network: Network) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            network.parameters(), self.settings.rate, 0.99,
            weight_decay=3e-5, nesterov=True, fused=True,
        )  # fmt: skip

    def schedule(self, done: float) -> float:
        return poly_decay(done)

    def foreground_share(self) -> float:
        """Whole places of the batch: one of two at batch 2."""
        batch = self.configuration.batch
        return 1 - round(batch * (1 - self.settings.foreground)) / batch

    def mirror_axes(self) -> Sequence[int]:
        return () if self.settings.mirror is False else super().mirror_axes()

    def head_weights(self, heads: int) -> Sequence[float]:
        return halving(heads)

    def augmentation(self) -> Augmentation:
        depth, *plane = self.configuration.patch
        oblong_slice = depth == 1 and max(plane) > 1.5 * min(plane)
        degrees = 15 if oblong_slice else 180 if self.flat else 30
        changes = (
            Noise(0.1, 0.1),
            Blur(0.2, (0.5, 1.0), channel_chance=0.5),
            Linear(0.15, 0.25),
            Contrast(0.15, (0.75, 1.25)),
            LowResolution(0.25, (0.5, 1.0), (1, 2) if self.flat else (0, 1, 2), 0.5),
            Gamma(0.1, (0.7, 1.5), inverted=True),
            Gamma(0.3, (0.7, 1.5)),
        )
        return Augmentation(
            rotation_chance=0.2,
            rotation_degrees=degrees,
            scaling_chance=0.2,
            scaling=(0.7, 1.4),
            changes=changes,
            masked=tuple(i for i, channel in enumerate(self.plan.channels) if channel.masked),
        )


def poly_decay(done: float) -> float:
    return (1 - done) ** 0.9
