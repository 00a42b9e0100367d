"""DeepLabV3+ (Chen et al. 2018) on ResNet-50, at output stride 16."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.base import Network
from autoseg.networks.blocks import (
    ONE,
    SQUARE,
    Branches,
    Residual,
    conv,
    conv_block,
    conv_blocks,
    conv_norm,
    to_levels,
)
from autoseg.networks.layers import Axes, MaxPool, join, resize_slices

RATES = (6, 12, 18)


def _bottleneck(inputs: int, width: int, stride: Axes, dilation: int) -> Residual:
    last = conv_norm(width, 4 * width)
    nn.init.zeros_(last.get_parameter("1.weight"))  # from scratch, 50 layers train better so
    body = nn.Sequential(
        conv_block(inputs, width), conv_block(width, width, SQUARE, stride, dilation), last
    )
    return Residual(
        body, None if inputs == 4 * width else conv_norm(inputs, 4 * width, ONE, stride)
    )


def _stage(
    inputs: int, width: int, blocks: int, stride: Axes = ONE, dilation: int = 1
) -> nn.Sequential:
    rest = (_bottleneck(4 * width, width, ONE, dilation) for _ in range(1, blocks))
    return nn.Sequential(_bottleneck(inputs, width, stride, dilation), *rest)


class ImagePooling(nn.Module):
    """Without batch norm, which has one value a slice here and fails on a batch of one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = conv(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return resize_slices(self.conv(x.mean((3, 4), keepdim=True)).relu(), x)


class DeepLabV3Plus(Network):
    def __init__(
        self, in_channels: int, out_channels: int, strides: Sequence[Axes], width: int = 64
    ) -> None:
        super().__init__()
        strides = to_levels(strides, 5)
        deep, merged, skip = 32 * width, 4 * width, -(-3 * width // 4)  # 2048, 256, 48
        self.low = nn.Sequential(
            conv_block(in_channels, width, (1, 7, 7), strides[1]),
            MaxPool(SQUARE, tuple(strides[2]), padding=(0, 1, 1)),
            _stage(width, width, 3),
        )
        self.high = nn.Sequential(
            _stage(4 * width, 2 * width, 4, strides[3]),
            _stage(8 * width, 4 * width, 6, strides[4]),
            _stage(16 * width, 8 * width, 3, dilation=2),
            Branches(
                [
                    conv_block(deep, merged),
                    *(conv_block(deep, merged, SQUARE, dilation=rate) for rate in RATES),
                    ImagePooling(deep, merged),
                ]
            ),
            conv_block((2 + len(RATES)) * merged, merged),
        )
        self.skip = conv_block(4 * width, skip)
        self.decoder = conv_blocks([merged + skip, merged, merged], SQUARE)
        self.head = conv(merged, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        low = self.low(x)
        merged = join(resize_slices(self.high(low), low), self.skip(low))
        return resize_slices(self.head(self.decoder(merged)), x)
