"""Building blocks that the networks share. All are 3D: a 2D block has a (1, k, k) kernel."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from autoseg.networks.base import Network
from autoseg.networks.layers import Axes, BatchNorm3d, Conv3d, UpConv, UpJoinConv, join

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
    padding = tuple(dilation * (k // 2) for k in kernel)
    spread = tuple(dilation if k > 1 else 1 for k in kernel)
    return Conv3d(inputs, outputs, tuple(kernel), tuple(stride), padding, spread, bias=bias)  # type: ignore[arg-type]


def classifier(width: int, outputs: int) -> Conv3d:
    """A last layer that starts out bold, and on the background's side. Small weights and even
    probabilities would cost a short run most of its steps before a small class shows."""
    layer = conv(width, outputs)
    assert layer.bias is not None
    with torch.no_grad():
        layer.weight.normal_(0, 3 / width**0.5)
        if not layer.weight.is_meta:  # there, arithmetic would import torch's whole compiler
            layer.weight -= layer.weight.mean(1, keepdim=True)  # the features are all positive
        layer.bias.fill_(-3)
        layer.bias[0] = 0 if outputs > 1 else -3
    return layer


def conv_norm(
    inputs: int, outputs: int, kernel: Axes = ONE, stride: Axes = ONE, dilation: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        conv(inputs, outputs, kernel, stride, dilation, bias=False), BatchNorm3d(outputs)
    )


def conv_block(
    inputs: int, outputs: int, kernel: Axes = ONE, stride: Axes = ONE, dilation: int = 1
) -> nn.Sequential:
    """Convolution, batch norm, ReLU."""
    return conv_norm(inputs, outputs, kernel, stride, dilation).append(nn.ReLU(inplace=True))


def conv_blocks(widths: Sequence[int], kernel: Axes) -> nn.Sequential:
    """One block between each two widths."""
    return nn.Sequential(*(conv_block(a, b, kernel) for a, b in pairwise(widths)))


def norm_relu(width: int) -> nn.Sequential:
    return nn.Sequential(BatchNorm3d(width), nn.ReLU(inplace=True))


def doubling(width: int, levels: int) -> list[int]:
    return [width * 2**level for level in range(levels)]


def up_convs(widths: Sequence[int], strides: Sequence[Axes]) -> nn.ModuleList:
    """Entry i leads from level i + 1 to level i."""
    return nn.ModuleList(
        UpConv(widths[i], widths[i - 1], strides[i]) for i in range(1, len(strides))
    )


def to_levels(strides: Sequence[Axes], levels: int) -> list[Axes]:
    """For a network of fixed depth: levels that a small patch has no stride for keep its size."""
    return [*strides, *[ONE] * levels][:levels]


class Residual(nn.Module):
    """activation(body(x) + shortcut(x)); by default with the identity and a ReLU."""

    def __init__(
        self,
        body: nn.Module,
        shortcut: nn.Module | None = None,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.body = body
        self.shortcut = nn.Identity() if shortcut is None else shortcut
        self.activation = nn.ReLU(inplace=True) if activation is None else activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.body(x).add_(self.shortcut(x)))


class Branches(nn.ModuleList):
    """Modules side by side on one input, their outputs concatenated."""

    def forward(self, x: Tensor) -> Tensor:
        return join(*(branch(x) for branch in self))


class EncoderDecoder(Network):
    """The U-Net scheme. A subclass fills the four lists, each with the finest level first."""

    encoder: nn.ModuleList  # a level each, with the step down into it
    ups: nn.ModuleList
    decoder: nn.ModuleList  # takes (upsampled, skip), concatenated
    heads: nn.ModuleList  # as many as are supervised

    def forward(self, x: Tensor) -> Tensor:
        return self.heads[0](self.features(x)[0])

    def forward_scales(self, x: Tensor) -> list[Tensor]:
        return [head(level) for head, level in zip(self.heads, self.features(x), strict=False)]

    def encode(self, x: Tensor) -> list[Tensor]:
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        return skips

    def features(self, x: Tensor) -> list[Tensor]:
        levels = self.encode(x)
        for i in reversed(range(len(self.decoder))):
            levels[i] = self.meet(i, levels[i + 1], levels[i])  # frees the skip
            levels[i] = self.decoder[i](levels[i])
        return levels

    def meet(self, level: int, coarse: Tensor, skip: Tensor) -> Tensor:
        up = self.ups[level]
        return up(coarse, skip) if isinstance(up, UpJoinConv) else join(up(coarse), skip)
