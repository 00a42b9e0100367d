"""The U-Net of the Auto trainer, shaped for the most learning in the least arithmetic."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.base import Network
from autoseg.networks.blocks import classifier, conv_block
from autoseg.networks.layers import Axes, UpConv


class QuickUNet(Network):
    """Additive skips, batch norm, and one convolution a side at the first level, the costliest.

    The `heads` finest levels are supervised.
    """

    def __init__(
        self,
        *,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[Axes],
        strides: Sequence[Axes],
        widths: Sequence[int],
        heads: int = 1,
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
        coarser = widths[1:-1][: heads - 1]
        self.coarse_heads = nn.ModuleList(classifier(width, out_channels) for width in coarser)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._features(x)[0])

    def forward_scales(self, x: Tensor) -> list[Tensor]:
        pairs = zip((self.head, *self.coarse_heads), self._features(x), strict=False)
        return [head(level) for head, level in pairs]

    def _features(self, x: Tensor) -> list[Tensor]:
        levels = []
        for block in self.down:
            x = block(x)
            levels.append(x)
        for i in reversed(range(len(self.merge))):
            levels[i] = self.up[i](levels[i + 1]) + levels[i]  # frees the skip
            levels[i] = self.merge[i](levels[i])
        return levels
