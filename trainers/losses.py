"""Losses on class indices, for softmax classes and sigmoid regions, with the ignore label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autoseg.datasets.labels import Labels
from autoseg.trainers.engine.joint import over_ranks

SMOOTH = 1e-5
SPACE = (2, 3, 4)


class Target(NamedTuple):
    shares: Tensor  # (B, outputs, D, H, W), from 0 to 1; all 0 where a voxel is ignored
    known: Tensor | None  # (B, 1, D, H, W), the share that is not ignored; None for all

    def pooled(self, shape: tuple[int, ...]) -> "Target":
        """The means over cells, at a coarser head's size. A small structure keeps its share."""
        cell = [old // new for old, new in zip(self.shares.shape[2:], shape, strict=True)]
        if self.shares.shape[2:] == shape:
            return self

        def pool(values: Tensor) -> Tensor:
            means = functional.avg_pool3d(values, cell)
            return means if means.shape[2:] == shape else functional.interpolate(means, shape)

        return Target(pool(self.shares), None if self.known is None else pool(self.known))


@dataclass(frozen=True)
class Loss:
    """cross_entropy * CE + dice * (1 - mean soft Dice). Its value is that of the joint batch."""

    labels: Labels
    membership: Tensor  # (outputs, indices), on the training device
    cross_entropy: float = 1.0
    dice: float = 1.0
    batch_dice: bool = False  # sum over the batch before dividing, so empty patches do no harm
    class_weights: Tensor | None = None  # (outputs,), for the cross-entropy

    @classmethod
    def of(
        cls,
        labels: Labels,
        device: torch.device,
        *,
        cross_entropy: float = 1.0,
        dice: float = 1.0,
        batch_dice: bool = False,
        class_weights: Sequence[float] | None = None,
    ) -> "Loss":
        membership = torch.tensor(labels.membership().T.copy(), dtype=torch.float32, device=device)
        weights = None if class_weights is None else membership.new_tensor(class_weights)
        return cls(labels, membership, cross_entropy, dice, batch_dice, weights)

    def __call__(self, logits: Tensor, indices: Tensor) -> Tensor:
        """`logits` is (B, outputs, d, h, w); `indices` (B, D, H, W) is shrunk to fit."""
        return self.against(logits, self.target(shrink(indices, logits.shape[2:])))

    def target(self, indices: Tensor) -> Target:
        shares = self.membership.index_select(1, indices.flatten().int())
        shares = shares.view(-1, *indices.shape).transpose(0, 1)
        if self.labels.ignore is None:
            return Target(shares, None)
        return Target(shares, (indices != self.labels.ignore_index)[:, None].float())

    def against(self, logits: Tensor, target: Target) -> Tensor:
        logits = _planar(logits)
        total = logits.new_zeros(())
        if self.cross_entropy:
            total = total + self.cross_entropy * self._cross_entropy(logits, *target)
        if self.dice:
            total = total + self.dice * self._dice(logits, *target)
        return total

    def _cross_entropy(self, logits: Tensor, target: Tensor, known: Tensor | None) -> Tensor:
        weights = self.class_weights
        if not self.labels.has_regions:  # an ignored voxel belongs to no class, so it adds nothing
            errors = -(target * logits.log_softmax(1)).sum((0, *SPACE))
            sums = torch.stack([errors, target.sum((0, *SPACE))])
            error, count = over_ranks((sums if weights is None else sums * weights).sum(1))
            return error / count.clamp_min(SMOOTH)
        each = functional.binary_cross_entropy_with_logits(
            logits,
            target if known is None else target / known.clamp_min(SMOOTH),  # of what is known
            pos_weight=None if weights is None else weights.view(-1, 1, 1, 1),
            reduction="none",
        ).mean(1, keepdim=True)
        known = torch.ones_like(each) if known is None else known
        error, count = over_ranks(torch.stack([(each * known).sum(), known.sum()]))
        return error / count.clamp_min(SMOOTH)

    def _dice(self, logits: Tensor, target: Tensor, known: Tensor | None) -> Tensor:
        predicted = probabilities(logits, self.labels)
        predicted = predicted if known is None else predicted * known
        sums = torch.stack(
            [(predicted * target).sum(SPACE), predicted.sum(SPACE) + target.sum(SPACE)]
        )  # (2, B, outputs)
        sums = sums if self.labels.has_regions else sums[..., 1:]
        shared, both = over_ranks(sums.sum(1)) if self.batch_dice else sums
        return 1 - ((2 * shared + SMOOTH) / (both + SMOOTH)).mean()


def halving(heads: int) -> list[float]:
    """Weights that sum to 1, each head's half of the one before."""
    return [0.5**level / (2 - 0.5 ** (heads - 1)) for level in range(heads)]


def _planar(logits: Tensor) -> Tensor:
    """With few classes, channel-first vectorises far better than channel-last."""
    return logits.to(torch.float32, memory_format=torch.contiguous_format)


def probabilities(logits: Tensor, labels: Labels) -> Tensor:
    logits = _planar(logits)
    return logits.sigmoid() if labels.has_regions else logits.softmax(1)


def shrink(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """A (B, D, H, W) label map at a coarser head's size, by the nearest voxel centre."""
    if tuple(indices.shape[1:]) == tuple(shape):
        return indices
    small = functional.interpolate(indices[:, None].float(), tuple(shape), mode="nearest-exact")
    return small[:, 0].to(indices.dtype)
