"""The U-Net of the Auto trainer, shaped for the most learning in the least arithmetic."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.base import Network
from autoseg.networks.blocks import classifier, conv_block
from autoseg.networks.layers import Axes, UpConv


class QuickUNet(Network):
    """Additive skips, batch norm, and one convolution a side at the first level, the costliest."""

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[Axes],
        strides: Sequence[Axes],
        widths: Sequence[int],
    ) -> None:
        super().__init__()
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (kernel, stride, width) in enumerate(zip(kernels, strides, widths, strict=True)):
            if level == 0:
                self.down.append(conv_block(in_channels, width, kernel, stride))
                continue
            above = widths[level - 1]
            self.down.append(
                conv_block(above, width, kernel, stride).extend(conv_block(width, width, kernel))
            )
            self.up.append(UpConv(width, above, stride, bias=False))
            self.merge.append(conv_block(above, above, kernels[level - 1]))
        self.head = classifier(widths[0], out_channels)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        skips.pop()
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            x = merge(up(x) + skips.pop())
        return self.head(x)
