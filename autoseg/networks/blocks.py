"""Building blocks that the networks share. All are 3D: a 2D block has a (1, k, k) kernel."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from autoseg.networks.layers import Axes, Conv3d

__all__ = ["Conv3d", "conv", "conv_block"]

ONE = (1, 1, 1)
SQUARE = (1, 3, 3)
CUBE = (3, 3, 3)


def conv(
    inputs: int,
    outputs: int,
    kernel: Axes = ONE,
    stride: Axes = ONE,
    dilation: int = 1,
    bias: bool = True,
) -> Conv3d:
    """A convolution padded so that only the stride changes the size."""
    padding = [dilation * (k // 2) for k in kernel]
    spread = [dilation if k > 1 else 1 for k in kernel]
    return Conv3d(inputs, outputs, kernel, stride, padding, spread, bias=bias)  # type: ignore[arg-type]


def conv_norm(
    inputs: int, outputs: int, kernel: Axes = ONE, stride: Axes = ONE, dilation: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        conv(inputs, outputs, kernel, stride, dilation, bias=False), nn.BatchNorm3d(outputs)
    )


def conv_block(
    inputs: int, outputs: int, kernel: Axes = ONE, stride: Axes = ONE, dilation: int = 1
) -> nn.Sequential:
    """Convolution, batch norm, ReLU."""
    return conv_norm(inputs, outputs, kernel, stride, dilation).append(nn.ReLU(inplace=True))


def conv_blocks(widths: Sequence[int], kernel: Axes) -> nn.Sequential:
    """One block between each two widths."""
    return nn.Sequential(*(conv_block(*pair, kernel) for pair in pairwise(widths)))


def channel_means(x: Tensor) -> Tensor:
    return x.mean((2, 3, 4))


def per_channel(values: Tensor) -> Tensor:
    """(B, C) shaped to multiply (B, C, D, H, W)."""
    return values[:, :, None, None, None]


def join(*features: Tensor) -> Tensor:
    return torch.cat(features, dim=1)
