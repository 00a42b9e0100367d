"""Losses on class indices, for softmax classes and sigmoid regions, with the ignore label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from autoseg.datasets.labels import Labels
from autoseg.networks.layers import SPACE
from autoseg.trainers.engine.joint import over_ranks

SMOOTH = 1e-5
SLABS_FROM_LOGITS, SLABS = 2**26, 8


class Target(NamedTuple):
    shares: Tensor  # (B, outputs, D, H, W), from 0 to 1; all 0 where a voxel is ignored
    known: Tensor | None  # (B, 1, D, H, W), the share that is not ignored; None for all

    def pooled(
        self, shape: tuple[int, ...], by: Callable[..., Tensor] = functional.avg_pool3d
    ) -> "Target":
        """At a coarser head's size. By the means over cells, a small structure keeps its share."""
        cell = [old // new for old, new in zip(self.shares.shape[2:], shape, strict=True)]
        if self.shares.shape[2:] == shape:
            return self

        def pool(values: Tensor) -> Tensor:
            # CUDA would make this copy itself, unseen by the measure of a step's memory.
            cells = by(values.contiguous(), cell)
            return cells if cells.shape[2:] == shape else functional.interpolate(cells, shape)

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

        def sums(logits: Tensor, indices: Tensor) -> Tensor:
            return self._sums(logits, *self.target(indices))

        return self._total(_in_slabs(sums, logits, shrink(indices, logits.shape[2:])))

    def target(self, indices: Tensor) -> Target:
        shares = self.membership.index_select(1, indices.flatten().int())
        shares = shares.view(-1, *indices.shape).transpose(0, 1)
        if self.labels.ignore is None:
            return Target(shares, None)
        return Target(shares, (indices != self.labels.ignore_index)[:, None].float())

    def against(self, logits: Tensor, target: Target) -> Tensor:
        return self._total(_in_slabs(self._sums, logits, *(t for t in target if t is not None)))

    def _sums(self, logits: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
        """(4, B, outputs): the cross-entropy and its divisor, then the overlap and its divisor."""
        logits, drawn = _planar(logits), target.sum(SPACE)
        errors = shared = both = torch.zeros_like(drawn)
        counts = drawn  # an ignored voxel belongs to no class, so it adds nothing
        if self.cross_entropy and self.labels.has_regions:
            errors, counts = self._region_errors(logits, target, known)
        elif self.cross_entropy:
            errors = -(target * logits.log_softmax(1)).sum(SPACE)
            if self.class_weights is not None:
                errors, counts = errors * self.class_weights, counts * self.class_weights
        if self.dice:
            predicted = probabilities(logits, self.labels)
            predicted = predicted if known is None else predicted * known
            shared, both = (predicted * target).sum(SPACE), predicted.sum(SPACE) + drawn
        return torch.stack([errors, counts, shared, both])

    def _region_errors(
        self, logits: Tensor, target: Tensor, known: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights = self.class_weights
        each = functional.binary_cross_entropy_with_logits(
            logits,
            target if known is None else target / known.clamp_min(SMOOTH),  # of what is known
            pos_weight=None if weights is None else weights.view(-1, 1, 1, 1),
            reduction="none",
        )
        known = torch.ones_like(each[:, :1]) if known is None else known
        return (each * known).sum(SPACE), known.sum(SPACE).expand(each.shape[:2])

    def _total(self, sums: Tensor) -> Tensor:
        joint = over_ranks(sums.sum(1))
        error, count = joint[:2].sum(1)
        shared, both = (joint if self.batch_dice else sums)[2:, ..., 1 - self.labels.has_regions :]
        dice = ((2 * shared + SMOOTH) / (both + SMOOTH)).mean()
        return self.cross_entropy * error / count.clamp_min(SMOOTH) + self.dice * (1 - dice)


def _in_slabs(sums: Callable[..., Any], logits: Tensor, *targets: Tensor) -> Tensor:
    """With many classes, the float32 copies of the logits would outweigh the network. They are
    then made a slab at a time, and made again in the backward pass."""
    if logits.numel() < SLABS_FROM_LOGITS:
        return sums(logits, *targets)
    slabs = zip(*(values.chunk(SLABS, -2) for values in (logits, *targets)), strict=True)
    parts = [checkpoint(sums, *s, use_reentrant=False, preserve_rng_state=False) for s in slabs]
    return torch.stack(parts).sum(0)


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
