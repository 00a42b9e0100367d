"""Instance norm that stays in channels-last.

On the CPU, torch's InstanceNorm3d copies out of that layout. GroupNorm with a group a channel
does not, but its backward pass is twenty times slower, and it sums voxel after voxel in float32:
on a large tile that is mostly air, its output is off by whole standard deviations.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.networks.layers import eager_cpu

EPS = 1e-5
CACHED_ELEMENTS = 2**19  # so many are passed over four times while they stay in the cache
LARGE_SAMPLE = 2**21  # elements from which a sample is worth a kernel launch of its own


class InstanceNorm(nn.InstanceNorm3d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, EPS, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        if eager_cpu(x):
            x = x.contiguous(memory_format=torch.channels_last_3d)
            return _Normalise.apply(x, self.weight, self.bias)
        if not x.is_cuda or torch.compiler.is_compiling() or x[0].numel() < LARGE_SAMPLE:
            return super().forward(x)
        # cuDNN's batch norm keeps the layout, and on one sample it is an instance norm.
        samples = [
            functional.batch_norm(sample, None, None, self.weight, self.bias, True, eps=EPS)
            for sample in x.split(1)
        ]
        return samples[0] if len(x) == 1 else torch.cat(samples)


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
