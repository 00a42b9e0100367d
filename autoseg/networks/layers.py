"""Layers that compute what torch's own do, by routes that are fast and sound in channels-last.

torch's slow or faulty routes are on the CPU, so other devices and exporters get the stock ones.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Axes = Sequence[int]  # one number each for D, H and W


def _eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_exporting()


def _reduced_precision(x: Tensor) -> bool:
    return x.dtype in (torch.bfloat16, torch.float16) or torch.is_autocast_enabled("cpu")


class Conv3d(nn.Conv3d):
    """nn.Conv3d with zero padding, given as numbers."""

    def forward(self, x: Tensor) -> Tensor:
        padding = [int(p) for p in self.padding]
        convolve = F.conv3d
        if _eager_cpu(x) and _reduced_precision(x):
            # oneDNN returns garbage weight gradients, or corrupts the heap, when it has to pad an
            # axis that is no longer than the kernel (depth 2 under 3x3x3, up to 7 under 7x7x7).
            short = [p * (size <= 2 * p + 1) for p, size in zip(padding, x.shape[2:], strict=True)]
            if any(short) and self.weight.requires_grad and torch.is_grad_enabled():
                x = F.pad(x, [p for p in reversed(short) for _ in range(2)])
                padding = [p - done for p, done in zip(padding, short, strict=True)]
        elif _eager_cpu(x) and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # torch would send a batch of one to its native kernel, up to eight times slower.
            convolve = torch.mkldnn_convolution  # type: ignore[assignment]
        return convolve(
            x, self.weight, self.bias,
            stride=self.stride, padding=padding, dilation=self.dilation, groups=self.groups,
        )  # fmt: skip


class UpConv(nn.ConvTranspose3d):
    """A transposed convolution whose kernel is its stride, and so one matrix product."""

    def __init__(self, inputs: int, outputs: int, stride: Axes, bias: bool = True) -> None:
        d, h, w = stride
        super().__init__(inputs, outputs, (d, h, w), (d, h, w), bias=bias)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not _eager_cpu(x):
            return super().forward(x)
        matrix = self.weight.permute(2, 3, 4, 1, 0).flatten(0, 3)
        bias = None if self.bias is None else self.bias.repeat(len(matrix) // len(self.bias))
        cells = F.linear(x.movedim(1, -1), matrix, bias).unflatten(-1, (*self.stride, -1))
        size = [n * s for n, s in zip(x.shape[2:], self.stride, strict=True)]
        return cells.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(len(x), *size, -1).movedim(-1, 1)


class InstanceNorm(nn.InstanceNorm3d):
    """torch's copies out of channels-last, and its GroupNorm's backward pass is 20x slower."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        # On an accelerator, small samples are not worth a kernel launch each.
        if not _eager_cpu(x) and (x.is_cpu or x.shape[1:].numel() < 2**21):
            return super().forward(x)
        samples = [
            F.batch_norm(sample, None, None, self.weight, self.bias, training=True, eps=self.eps)
            for sample in x.split(1)
        ]
        return samples[0] if len(x) == 1 else torch.cat(samples)


class MaxPool(nn.MaxPool3d):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # it would pool in float32, and return that
            return super().forward(x)


class MeanPool(nn.Module):
    """Means over cells that tile the input. avg_pool3d has no channels-last or bfloat16 kernel."""

    def __init__(self, stride: Axes) -> None:
        super().__init__()
        self.stride = tuple(stride)

    def forward(self, x: Tensor) -> Tensor:
        d, h, w = self.stride
        x = F.avg_pool2d(x.flatten(2, 3), (h, w)).unflatten(2, (x.shape[2], -1))
        return x if d == 1 else F.avg_pool2d(x.flatten(3), (d, 1)).unflatten(3, x.shape[3:])
