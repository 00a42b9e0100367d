"""Instance norm that stays in channels-last.

On the CPU, torch's InstanceNorm3d copies out of that layout. GroupNorm with a group a channel
does not, but its backward pass is twenty times slower, and it sums voxel after voxel in float32:
on a large tile that is mostly air, its output is off by whole standard deviations.
"""

from typing import Any

import torch
from torch import Tensor, nn

from autoseg.networks.layers import SPACE, eager_cpu

EPS = 1e-5
CACHED_ELEMENTS = 2**19  # so many are passed over four times while they stay in the cache


class InstanceNorm(nn.InstanceNorm3d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, EPS, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        if eager_cpu(x):
            x = x.contiguous(memory_format=torch.channels_last_3d)
            return _Normalise.apply(x, self.weight, self.bias)
        if x.is_cpu or torch.compiler.is_exporting():
            return super().forward(x)
        return _NormaliseBatch.apply(x, self.weight, self.bias)


class _NormaliseBatch(torch.autograd.Function):
    """For a GPU: sums and one multiply-add each way, whatever the size of the batch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean = x.mean(SPACE, keepdim=True, dtype=torch.float32)
        # Off by the rounding of the mean, which the shift below makes up for.
        rounded = mean.to(x.dtype)
        centred, rest = x - rounded, mean - rounded
        norm = torch.linalg.vector_norm(centred, dim=SPACE, keepdim=True, dtype=torch.float32)
        variance = norm.square() / x.shape[2:].numel() - rest.square()
        inverse_std = (variance.clamp_min(0) + EPS).rsqrt()
        scale = inverse_std * weight.view(-1, 1, 1, 1)
        ctx.save_for_backward(centred, rest, inverse_std, scale)
        shift = bias.view(-1, 1, 1, 1) - rest * scale
        return torch.addcmul(shift.to(x.dtype), centred, scale.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (outer,), (centred, rest, inverse_std, scale) = gradients, ctx.saved_tensors
        biases, products = (
            terms.sum(SPACE, keepdim=True, dtype=torch.float32)
            for terms in (outer, outer * centred)
        )
        weights = (products - rest * biases) * inverse_std
        share = -scale / centred.shape[2:].numel()
        slope = share * weights * inverse_std
        shift, slope, scale = (
            t.to(outer.dtype) for t in (share * biases - rest * slope, slope, scale)
        )
        inner = torch.addcmul(shift, centred, slope).addcmul_(outer, scale)
        return inner, weights.sum(0).flatten(), biases.sum(0).flatten()


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance, (B, C) in float32, pooled from those of runs short enough to be exact.

    Threads share out the runs and never a run's terms, so their number does not change a bit.
    """
    groups = x.split(max(1, CACHED_ELEMENTS // x[0].numel()))
    means, variances = zip(*map(_group_moments, groups), strict=True)
    return torch.cat(means).float(), torch.cat(variances).float()


def _group_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    batch, channels, _, _, width = x.shape
    rows = x.movedim(1, -1).reshape(batch, -1, width * channels)
    means, squares = [], []
    parts = rows.split(max(1, CACHED_ELEMENTS // rows.shape[2]), 1)
    for part in parts:
        values = part.to(torch.float32, copy=True)
        means.append(values.mean(1, keepdim=True))
        squares.append(values.sub_(means[-1]).square_().sum(1, keepdim=True))
    lengths = x.new_tensor([part.shape[1] for part in parts], dtype=torch.float64).view(-1, 1, 1)
    run_means, run_squares = (
        torch.cat(found, 1).double().view(batch, -1, width, channels) for found in (means, squares)
    )
    voxels = x.shape[2:].numel()
    mean = (run_means * lengths).sum((1, 2)) / voxels
    spread = run_squares + lengths * (run_means - mean[:, None, None]).square_()
    return mean, spread.sum((1, 2)) / voxels


class _Normalise(torch.autograd.Function):
    """Batch norm's kernels, a sample at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, variance = _moments(x)
        result = torch.empty_like(x)
        for i, target in enumerate(result.split(1)):
            outputs = target, mean.new_empty(0), mean.new_empty(0)
            torch.native_batch_norm(
                x[i : i + 1], weight, bias, mean[i], variance[i], False, 0.0, EPS, out=outputs
            )
        ctx.save_for_backward(x, weight, mean, (variance + EPS).rsqrt())
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        outer = gradients[0].contiguous(memory_format=torch.channels_last_3d)
        parts = [
            torch.ops.aten.native_batch_norm_backward(
                outer[i : i + 1], x[i : i + 1], weight, None, None, mean[i], inverse_std[i],
                True, EPS, [True] * 3,
            )
            for i in range(len(x))
        ]  # fmt: skip
        inner, weights, biases = zip(*parts, strict=True)
        return torch.cat(inner), torch.stack(weights).sum(0), torch.stack(biases).sum(0)
