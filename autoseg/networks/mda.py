"""MDA-CNN, the network of DM²T-Net: a U-Net whose features are gated by two halved views."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.networks.blocks import (
    EncoderDecoder,
    classifier,
    conv,
    conv_block,
    conv_blocks,
    up_convs,
)
from autoseg.networks.layers import Axes, MaxPool, in_two_axes, join


class ViewBlock(nn.Module):
    """Convolution, batch norm, ReLU: one set of weights, but running statistics for each view."""

    def __init__(self, inputs: int, outputs: int, kernel: Axes, views: int) -> None:
        super().__init__()
        self.conv = conv(inputs, outputs, kernel, bias=False)
        self.scale = nn.Parameter(torch.ones(outputs))
        self.shift = nn.Parameter(torch.zeros(outputs))
        self.statistics = nn.ModuleList(nn.BatchNorm3d(outputs, affine=False) for _ in range(views))

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        pairs = zip(views, self.statistics, strict=True)
        return [self._normalise(self.conv(view), norm).relu_() for view, norm in pairs]

    def _normalise(self, x: Tensor, norm: nn.Module) -> Tensor:
        if isinstance(norm, nn.BatchNorm3d):  # one pass, with the shared scale and shift
            running = norm.running_mean, norm.running_var
            settings = *running, self.scale, self.shift, norm.training
            return in_two_axes(lambda maps: functional.batch_norm(maps, *settings), x)
        # On several GPUs it has become a SyncBatchNorm, which must run its own forward pass.
        shift, scale = (p.to(x.dtype).view(-1, 1, 1, 1) for p in (self.shift, self.scale))
        return torch.addcmul(shift, norm(x), scale)


class DimensionAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_j = nn.Linear(width, width)
        self.from_k = nn.Linear(width, width)

    def forward(self, i: Tensor, j: Tensor, k: Tensor) -> Tensor:
        a_j = self.from_j(j.mean((2, 3, 4))).float().sigmoid()
        a_k = self.from_k(k.mean((2, 3, 4))).float().sigmoid()
        # H = F + F * A_J and AMF = H + H * A_K, in one pass over the features.
        return i * ((1 + a_j) * (1 + a_k)).to(i.dtype)[..., None, None, None]


class AgainstZero(nn.Module):
    """A sigmoid's logit z as the pair (0, z), whose softmax is that sigmoid."""

    def forward(self, logit: Tensor) -> Tensor:
        return join(torch.zeros_like(logit), logit)


class MDACNN(EncoderDecoder):
    """`attention` adds the views J and K; `multiscale` a head on every level, not only the finest.

    With `binary`, two classes share one sigmoid.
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
        binary = binary and out_channels == 2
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
        self.ups = up_convs(widths, strides)
        self.decoder = nn.ModuleList(
            conv_block(2 * widths[i], widths[i], kernels[i]) for i in levels[:-1]
        )
        self.heads = nn.ModuleList(
            nn.Sequential(
                conv_blocks([widths[i], *[widths[0]] * 3], kernels[i]),
                classifier(widths[0], 1 if binary else out_channels),
                AgainstZero() if binary else nn.Identity(),
            )
            for i in (levels if multiscale else [0])
        )

    def encode(self, x: Tensor) -> list[Tensor]:
        views = [x, *(halve(x) for halve in self.halvings)]
        skips = []
        for level, blocks in enumerate(self.encoder):
            views = blocks([self.pools[level - 1](view) for view in views] if level else views)
            skips.append(self.attention[level](*views) if self.attention else views[0])
        return skips
