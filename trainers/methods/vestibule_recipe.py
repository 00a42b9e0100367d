"""The vestibule paper's training recipe, which its network and its baselines share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from autoseg.datasets.labels import Labels
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.networks.base import Network
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.budget import Budget
from autoseg.trainers.losses import Loss
from autoseg.trainers.methods.baselines import Baseline, BaselineSettings
from autoseg.trainers.methods.nnunet import poly_decay
from autoseg.trainers.settings import Positive, Share

LARGEST_WEIGHT = 10.0


@dataclass(frozen=True, kw_only=True)
class VestibuleSettings(BaselineSettings):
    rate: Positive = 0.008
    weighting: Share = 0.25  # the power on inverse class frequencies: 0 is none, 1 is undamped


V = TypeVar("V", bound=VestibuleSettings)


class VestibuleRecipe(Baseline[V]):
    settings_type = VestibuleSettings
    default_budget = Budget(steps=20_000)

    def optimiser(self, network: Network) -> torch.optim.Optimizer:
        # A group for each part: fused SGD needs all of a group's weights to start on one step.
        groups = [{"params": p} for part in network.children() if (p := list(part.parameters()))]
        return torch.optim.SGD(groups, self.settings.rate, 0.9, weight_decay=5e-5, fused=True)

    def schedule(self, done: float) -> float:
        return poly_decay(done)

    def augmentation(self) -> Augmentation:
        return Augmentation(scaling_chance=0.5, scaling=(0.8, 1.2))

    def build_loss(self) -> Loss:
        facts = self.task.planned.fingerprint.cases
        cases = [facts[name] for name in self.task.labelled]
        weights = class_weights(cases, self.labels, self.settings.weighting)
        return Loss.of(self.labels, self.task.hardware.device, dice=0, class_weights=weights)


def class_weights(cases: Sequence[CaseFacts], labels: Labels, power: float) -> list[float]:
    """For each output, (voxels it is weighed against / its own voxels) ** power, from 1 to 10.

    A class is weighed against the background, a region against all that lies outside it.
    """

    def count(values: Iterable[int]) -> int:
        return sum(case.voxels.get(value, 0) for value in values for case in cases)

    total = sum(np.prod(case.shape, dtype=float) for case in cases)
    own = np.array([count(structure.values) for structure in labels.structures])
    against = total - (own if labels.has_regions else own.sum())
    ratios = np.maximum(against / np.maximum(own, 1), 1)
    weights = np.minimum(ratios**power, LARGEST_WEIGHT).tolist()
    return weights if labels.has_regions else [1.0, *weights]
