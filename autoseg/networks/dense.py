"""Densely connected networks: the hybrid's 3D DenseUNet, and a reconstruction of 3D-DSD."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.blocks import (
    CUBE,
    Branches,
    EncoderDecoder,
    conv,
    conv_block,
    doubling,
    norm_relu,
    up_convs,
)
from autoseg.networks.layers import Axes, MaxPool, MeanPool, UpsampledConv, join


class DenseBlock(nn.Module):
    """DenseNet-BC: each layer reads all before it, through a bottleneck four growths wide."""

    def __init__(self, inputs: int, layers: int, growth: int, kernel: Axes = CUBE) -> None:
        super().__init__()
        self.outputs = inputs + layers * growth
        self.layers = nn.ModuleList(
            nn.Sequential(
                norm_relu(width),
                conv_block(width, 4 * growth),
                conv(4 * growth, growth, kernel, bias=False),
            )
            for width in range(inputs, self.outputs, growth)
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = join(x, layer(x))
        return x


class DenseUNet(nn.Module):
    """Gives 2 * `growth` features a voxel. `strides` lead into each of six levels."""

    def __init__(self, in_channels: int, strides: Sequence[Axes], growth: int = 32) -> None:
        super().__init__()
        widths = [2 * growth, 3 * growth]  # of each level
        self.encoder = nn.ModuleList([conv_block(in_channels, widths[1], (7, 7, 7), strides[1])])
        for level, layers in enumerate((3, 4, 12, 8), start=2):
            down: nn.Module = MaxPool(3, tuple(strides[level]), padding=1)
            inputs = widths[-1]
            if level > 2:
                # Pooling commutes with the 1x1x1 convolution, which is cheaper after it.
                inputs //= 2
                halve = conv(widths[-1], inputs, bias=False)
                down = nn.Sequential(norm_relu(widths[-1]), MeanPool(strides[level]), halve)
            block = DenseBlock(inputs, layers, growth)
            self.encoder.append(nn.Sequential(down, block))
            widths.append(block.outputs)
        self.bottom = norm_relu(widths[5])
        self.projection = conv(widths[4], widths[5], bias=False)
        widths[4] = widths[5]
        self.ups = nn.ModuleList(
            nn.Sequential(UpsampledConv(widths[i], widths[i - 1], strides[i]))
            + norm_relu(widths[i - 1])
            for i in range(5, 0, -1)
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        x = self.bottom(skips.pop())
        skips[-1] = self.projection(skips[-1])
        for up in self.ups:
            x = up(x) + skips.pop() if skips else up(x)
        return x


class DSD(EncoderDecoder):
    """Up to four levels of dense blocks, with max and mean pooling fused and deep supervision."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[Axes],
        strides: Sequence[Axes],
        width: int = 32,
    ) -> None:
        super().__init__()
        widths = doubling(width, len(strides))
        self.encoder = nn.ModuleList()
        for i, (kernel, stride) in enumerate(zip(kernels, strides, strict=True)):
            pools = Branches([MaxPool(tuple(stride)), MeanPool(stride)])  # doubles the width
            entry = pools if i else conv(in_channels, width, kernel, bias=False)
            block = DenseBlock(widths[i], (2, 4, 6, 6)[i], -(-width // 2), kernel)
            transition = norm_relu(block.outputs).append(conv_block(block.outputs, widths[i]))
            self.encoder.append(nn.Sequential(entry, block, transition))
        self.ups = up_convs(widths, strides)
        self.decoder = nn.ModuleList(
            conv_block(2 * w, w, kernels[i]) for i, w in enumerate(widths[:-1])
        )
        self.heads = nn.ModuleList(conv(w, out_channels) for w in widths[:-1] or widths)
