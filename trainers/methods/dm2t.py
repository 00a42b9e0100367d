"""DM²T-Net: a dual multi-scale mean teacher around MDA-CNN."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.experiment_planning.plan import Configuration, Size
from autoseg.networks.base import NetworkSpec
from autoseg.networks.layers import SPACE
from autoseg.trainers.base import THREE_D, Student, Trainer
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.losses import Loss, probabilities
from autoseg.trainers.settings import NonNegative, Settings, Share
from autoseg.trainers.teacher import Teacher, consistency_ramp

LEVELS = 5


@dataclass(frozen=True, kw_only=True)
class DM2TSettings(Settings):
    foreground: Share | None = None  # type: ignore[assignment]  # None: 0 under the paper's presets
    attention: bool = True  # the inputs J and K, fused by attention
    multiscale: bool = True  # losses on every scale
    teacher: bool = True
    width: Size = 16  # of the first level; it doubles with each
    decay: Share = 0.99
    consistency: NonNegative = 5.0  # λ at the end of the run
    noise: NonNegative = 10 / 1400  # σ, as a share of the intensity range


class DM2TTrainer(Trainer[DM2TSettings]):
    settings_type = DM2TSettings
    configurations = THREE_D

    @property
    def as_published(self) -> bool:
        return self.task.follows("dm2t")

    def configure(self) -> Configuration:
        return self.reshaped(batch=2, max_levels=LEVELS)

    def network(self) -> NetworkSpec:
        strides = self.configuration.strides
        return self.spec(
            "MDACNN",
            kernels=self.configuration.kernels,
            strides=strides,
            widths=[self.settings.width * 2**level for level in range(len(strides))],
            attention=self.settings.attention,
            multiscale=self.settings.multiscale,
            binary=self.labels.outputs == 2 and not self.labels.has_regions,
        )

    def foreground_share(self) -> float:
        if self.settings.foreground is not None:
            return self.settings.foreground
        return 0.0 if self.as_published else Settings.foreground

    def build_loss(self) -> Loss:
        joint = self.chosen("batch_dice", not self.as_published)
        return Loss.of(self.labels, self.task.hardware.device, cross_entropy=0, batch_dice=joint)

    def supervised_loss(self, heads: Sequence[Tensor], label: Tensor) -> Tensor:
        if not self.as_published:
            return super().supervised_loss(heads, label)
        target = self.loss.target(label)
        masks = [target.pooled(logits.shape[2:], functional.max_pool3d) for logits in heads]
        return self.weighted(list(map(self.loss.against, heads, masks)))

    def head_weights(self, heads: int) -> Sequence[float]:
        return [1.0] * heads

    def teacher_decay(self) -> float | None:
        return self.settings.decay if self.settings.teacher else None

    def teacher_on_batch_statistics(self) -> bool:
        return self.as_published

    def step(
        self, student: Student, teacher: Teacher | None, batch: Batch, done: float
    ) -> dict[str, Tensor]:
        if teacher is None or batch.unlabelled is None:
            return super().step(student, None, Batch(self.noisy(batch.image), batch.label), done)
        count = len(batch.image)
        targets = teacher(self.noisy(batch.unlabelled))
        heads = student(self.noisy(torch.cat([batch.image, batch.unlabelled])))
        supervised = self.supervised_loss([logits[:count] for logits in heads], batch.label)
        consistency = self.consistency_loss([logits[count:] for logits in heads], targets)
        weight = self.settings.consistency * consistency_ramp(done)
        total = supervised + weight * consistency
        return {"loss": total, "supervised": supervised, "consistency": consistency}

    def consistency_loss(self, heads: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        errors = [
            functional.mse_loss(probabilities(own, self.labels), probabilities(other, self.labels))
            for own, other in zip(heads, targets, strict=True)
        ]
        return torch.stack(errors).sum()

    def noisy(self, image: Tensor) -> Tensor:
        """The range is the window's where a channel has one, and else the patch's own."""
        span = image.amax(SPACE, keepdim=True) - image.amin(SPACE, keepdim=True)
        for index, channel in enumerate(self.plan.channels):
            if channel.scheme == "window":
                span[:, index] = (channel.high - channel.low) / channel.std
        return image + torch.randn_like(image) * (self.settings.noise * span)
