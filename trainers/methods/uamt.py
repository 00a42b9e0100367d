"""UA-MT (Yu et al. 2019): a V-Net mean teacher that teaches only where it is certain."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autoseg.experiment_planning.plan import Size
from autoseg.networks.base import Network
from autoseg.trainers.base import THREE_D, Student
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.engine.joint import over_ranks
from autoseg.trainers.losses import probabilities
from autoseg.trainers.methods.baselines import Baseline, BaselineSettings
from autoseg.trainers.settings import NonNegative, Positive, Share
from autoseg.trainers.teacher import Teacher, consistency_ramp


@dataclass(frozen=True, kw_only=True)
class UAMTSettings(BaselineSettings):
    rate: Positive = 0.01
    dropout: Share = 0.5
    passes: Size = 8  # of the teacher, to measure its uncertainty
    noise: NonNegative = 0.1  # σ on the teacher's input, cut off at 2σ
    decay: Share = 0.99
    consistency: NonNegative = 0.1  # its weight at the end of the run


class UAMTTrainer(Baseline[UAMTSettings]):
    settings_type = UAMTSettings
    network_name = "VNet"
    configurations = THREE_D

    def arguments(self) -> dict[str, object]:
        return super().arguments() | {"dropout": self.settings.dropout}

    def optimiser(self, network: Network) -> torch.optim.Optimizer:
        return torch.optim.SGD(network.parameters(), self.settings.rate, momentum=0.9, fused=True)

    def teacher_decay(self) -> float:
        return self.settings.decay

    def step(
        self, student: Student, teacher: Teacher | None, batch: Batch, done: float
    ) -> dict[str, Tensor]:
        if teacher is None or batch.unlabelled is None:
            return super().step(student, None, batch, done)
        for module in teacher.network.modules():
            if isinstance(module, nn.Dropout3d):
                module.train()  # the passes must differ; the norms keep their running statistics
        target = self.guess(teacher, batch.unlabelled)
        others = (self.guess(teacher, batch.unlabelled) for _ in range(1, self.settings.passes))
        mean = sum(others, target) / self.settings.passes
        mask = certain(mean, done, self.labels.has_regions).expand_as(target)

        count = len(batch.image)
        heads = student(torch.cat([batch.image, batch.unlabelled]))  # several only with --from
        supervised = self.supervised_loss([logits[:count] for logits in heads], batch.label)
        errors = (probabilities(heads[0][count:], self.labels) - target).square() * mask
        error, kept = over_ranks(torch.stack([errors.sum(), mask.sum(dtype=errors.dtype)]))
        consistency = error / kept.clamp_min(1)
        total = supervised + self.settings.consistency * consistency_ramp(done) * consistency
        return {"loss": total, "supervised": supervised, "consistency": consistency}

    def guess(self, teacher: Teacher, image: Tensor) -> Tensor:
        noise = torch.randn_like(image).clamp_(-2, 2)
        return probabilities(teacher(image.add(noise, alpha=self.settings.noise))[0], self.labels)


def certain(mean: Tensor, done: float, regions: bool) -> Tensor:
    """Where the entropy is under a threshold that rises from 3/4 of its maximum to all of it.

    Classes give one answer a voxel, (B, 1, ...); each region is judged on its own, (B, C, ...).
    """
    if regions:
        entropy, outcomes = torch.special.entr(mean) + torch.special.entr(1 - mean), 2
    else:
        entropy, outcomes = torch.special.entr(mean).sum(1, keepdim=True), mean.shape[1]
    return entropy < (0.75 + 0.25 * consistency_ramp(done)) * math.log(outcomes)
