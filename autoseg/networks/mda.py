"""MDA-CNN, the network of DM²T-Net: a U-Net whose features are gated by two squeezed views."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autoseg.networks.base import Network
from autoseg.networks.blocks import channel_means, conv, conv_block, conv_blocks, join, per_channel
from autoseg.networks.layers import Axes, MaxPool, UpConv


class ViewBlock(nn.Module):
    """Convolution, batch norm, ReLU: one set of weights, but running statistics for each view."""

    def __init__(self, inputs: int, outputs: int, kernel: Axes, views: int) -> None:
        super().__init__()
        self.conv = conv(inputs, outputs, kernel, bias=False)
        self.scale = nn.Parameter(torch.ones(outputs))
        self.shift = nn.Parameter(torch.zeros(outputs))
        self.statistics = nn.ModuleList(nn.BatchNorm3d(outputs, affine=False) for _ in range(views))

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        return [
            F.batch_norm(
                self.conv(view), norm.running_mean, norm.running_var, self.scale, self.shift,
                norm.training, norm.momentum,
            ).relu_()
            for view, norm in zip(views, self.statistics, strict=True)
        ]  # fmt: skip


class DimensionAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_j = nn.Linear(width, width)
        self.from_k = nn.Linear(width, width)

    def forward(self, i: Tensor, j: Tensor, k: Tensor) -> Tensor:
        a_j = self.from_j(channel_means(j)).float().sigmoid()
        a_k = self.from_k(channel_means(k)).float().sigmoid()
        # H = F + F * A_J and AMF = H + H * A_K, in one pass over the features.
        return i * per_channel((1 + a_j) * (1 + a_k)).to(i.dtype)


class MDACNN(Network):
    """`attention` adds the views J and K; `multiscale` a head on every level, not only the finest.

    With `binary`, two classes share one sigmoid, whose logit z is returned as (0, z).
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[Axes],
        strides: Sequence[Axes],
        widths: Sequence[int] = (16, 32, 64, 128, 256),
        attention: bool = True,
        multiscale: bool = True,
        binary: bool = False,
    ) -> None:
        super().__init__()
        levels = range(len(strides))
        self.binary = binary and out_channels == 2
        halvings = [(1, 2, 1), (1, 1, 2)] if attention else []
        self.halvings = nn.ModuleList(MaxPool(axis, ceil_mode=True) for axis in halvings)
        # Rounding up lets J and K, which are half as long, end at an odd size or at one voxel.
        self.pools = nn.ModuleList(MaxPool(tuple(s), ceil_mode=True) for s in strides[1:])
        self.encoder = nn.ModuleList(
            nn.Sequential(
                ViewBlock([in_channels, *widths][i], widths[i], kernels[i], 1 + len(halvings)),
                ViewBlock(widths[i], widths[i], kernels[i], 1 + len(halvings)),
            )
            for i in levels
        )
        self.attention = nn.ModuleList(DimensionAttention(widths[i]) for i in levels if attention)
        self.ups = nn.ModuleList(UpConv(widths[i], widths[i - 1], strides[i]) for i in levels[1:])
        self.decoder = nn.ModuleList(
            conv_block(2 * widths[i], widths[i], kernels[i]) for i in levels[:-1]
        )
        self.heads = nn.ModuleList(
            nn.Sequential(
                conv_blocks([widths[i], *[widths[0]] * 3], kernels[i]),
                conv(widths[0], 1 if self.binary else out_channels),
            )
            for i in (levels if multiscale else [0])
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._logits(0, self._decode(x)[0])

    def forward_scales(self, x: Tensor) -> list[Tensor]:
        features = self._decode(x)
        return [self._logits(level, features[level]) for level in range(len(self.heads))]

    def _decode(self, x: Tensor) -> list[Tensor]:
        """The decoder's features, finest first."""
        views = [x, *(halve(x) for halve in self.halvings)]
        features = []
        for level, blocks in enumerate(self.encoder):
            views = blocks([self.pools[level - 1](view) for view in views] if level else views)
            features.append(self.attention[level](*views) if self.attention else views[0])
        for level in reversed(range(len(self.decoder))):
            merged = join(self.ups[level](features[level + 1]), features[level])
            features[level] = self.decoder[level](merged)
        return features

    def _logits(self, level: int, features: Tensor) -> Tensor:
        logits = self.heads[level](features)
        return join(torch.zeros_like(logits), logits) if self.binary else logits
