"""Auto: the best Dice for the time given."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autoseg.experiment_planning.plan import Configuration, Millimetres, Size
from autoseg.networks.base import Network, NetworkSpec
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.base import Student, Trainer
from autoseg.trainers.batches import Batch
from autoseg.trainers.budget import Budget
from autoseg.trainers.losses import Loss
from autoseg.trainers.optimisers import Muon
from autoseg.trainers.settings import NonNegative, Positive, Settings
from autoseg.trainers.teacher import Teacher

WARM_UP = 0.05


@dataclass(frozen=True, kw_only=True)
class AutoSettings(Settings):
    rate: Positive = 5e-3
    decay: NonNegative = 0.1
    width: Size = 16
    spacing_mm: tuple[Millimetres | None, Millimetres, Millimetres] | None = None
    stem: tuple[int, int, int] = (1, 1, 1)
    warp: float = 0.3
    degrees: float = 15
    zoom: float = 0.15
    light: float = 0.3


class AutoTrainer(Trainer[AutoSettings]):
    settings_type = AutoSettings
    default_budget = Budget(seconds=600)

    def configure(self) -> Configuration:
        return self.reshaped(batch=2, max_levels=5)

    def network(self) -> NetworkSpec:
        kernels, strides = self.configuration.kernels, self.configuration.strides
        widths = [min(self.settings.width * 2**level, 128) for level in range(len(strides))]
        if self.settings.stem != (1, 1, 1):
            kernels, strides, widths = kernels[1:], strides[1:], widths[:-1]
        return self.spec("QuickUNet", kernels=kernels, strides=strides, widths=widths)

    def optimiser(self, network: Network) -> torch.optim.Optimizer:
        return Muon(network.parameters(), self.settings.rate, self.settings.decay)

    def schedule(self, done: float) -> float:
        return min(0.02 + done / WARM_UP, (1 - done) / (1 - WARM_UP), 1.0)

    def augmentation(self) -> Augmentation:
        s = self.settings
        return Augmentation(
            s.warp, s.degrees, s.warp, (1 - s.zoom, 1 + s.zoom), s.light, 0.15, 0.15, 0.1
        )

    def build_loss(self) -> Loss:
        return Loss.of(self.labels, self.task.hardware.device, batch_dice=True)
