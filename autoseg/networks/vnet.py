"""V-Net (Milletari et al. 2016) with batch norm, and the dropout that UA-MT samples from."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.blocks import EncoderDecoder, Residual, conv, conv_norm, doubling
from autoseg.networks.layers import Axes, BatchNorm3d, Conv3d, PReLU, UpConv


class FirstHalf(nn.Module):
    """The upsampled features, out of (upsampled, skip)."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : x.shape[1] // 2]


def _stage(
    inputs: int, width: int, kernel: Axes, level: int, shortcut: nn.Module | None = None
) -> Residual:
    """One convolution on the finest level, two on the next, three on the others."""
    body = conv_norm(inputs, width, kernel)
    for _ in range(min(level, 2)):
        body.extend([PReLU(width), *conv_norm(width, width, kernel)])
    return Residual(body, shortcut, PReLU(width))


def _rescaling(layer: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(layer, BatchNorm3d(width), PReLU(width))


class VNet(EncoderDecoder):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[Axes],
        strides: Sequence[Axes],
        width: int = 16,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = doubling(width, len(strides))
        first = _stage(in_channels, width, kernels[0], 0, conv(in_channels, width, bias=False))
        self.encoder = nn.ModuleList([first])
        self.ups, self.decoder = nn.ModuleList(), nn.ModuleList()
        for i, (d, h, w) in enumerate(strides[1:], start=1):
            fine, coarse = widths[i - 1 : i + 1]
            down = _rescaling(Conv3d(fine, coarse, (d, h, w), (d, h, w), bias=False), coarse)
            self.encoder.append(down.append(_stage(coarse, coarse, kernels[i], i)))
            self.ups.append(_rescaling(UpConv(coarse, fine, (d, h, w), bias=False), fine))
            self.decoder.append(_stage(2 * fine, fine, kernels[i - 1], i - 1, FirstHalf()))
        self.encoder[-1] = nn.Sequential(self.encoder[-1], nn.Dropout3d(dropout))
        self.heads = nn.ModuleList(
            [nn.Sequential(nn.Dropout3d(dropout), conv(width, out_channels))]
        )
