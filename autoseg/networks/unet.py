"""U-Net (Ronneberger et al. 2015, Çiçek et al. 2016) and U-Net++ (Zhou et al. 2018)."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.blocks import (
    SQUARE,
    EncoderDecoder,
    conv,
    conv_blocks,
    doubling,
    up_convs,
)
from autoseg.networks.layers import Axes, MaxPool, join


def _encoder(
    in_channels: int, widths: Sequence[int], kernels: Sequence[Axes], strides: Sequence[Axes]
) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Sequential(
            MaxPool(tuple(strides[i])) if i else nn.Identity(),
            conv_blocks([[in_channels, *widths][i], width, width], kernels[i]),
        )
        for i, width in enumerate(widths)
    )


class UNet(EncoderDecoder):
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
        self.encoder = _encoder(in_channels, widths, kernels, strides)
        self.ups = up_convs(widths, strides)
        self.decoder = nn.ModuleList(
            conv_blocks([2 * w, w, w], kernels[i]) for i, w in enumerate(widths[:-1])
        )
        self.heads = nn.ModuleList([conv(width, out_channels)])


class UNetPlusPlus(EncoderDecoder):
    """2D. `ups` and `decoder` hold a list for each column of nodes after the encoder."""

    def __init__(
        self, in_channels: int, out_channels: int, strides: Sequence[Axes], width: int = 32
    ) -> None:
        super().__init__()
        widths = doubling(width, len(strides))
        columns = range(1, len(strides))
        self.encoder = _encoder(in_channels, widths, [SQUARE] * len(strides), strides)
        self.ups = nn.ModuleList(up_convs(widths, strides[: len(strides) - c + 1]) for c in columns)
        self.decoder = nn.ModuleList(
            nn.ModuleList(conv_blocks([(c + 1) * w, w, w], SQUARE) for w in widths[:-c])
            for c in columns
        )
        self.heads = nn.ModuleList(conv(width, out_channels) for _ in columns or [0])

    def features(self, x: Tensor) -> list[Tensor]:
        """The top row's nodes, the last first."""
        rows = [[skip] for skip in self.encode(x)]
        for ups, nodes in zip(self.ups, self.decoder, strict=True):
            for i, (up, node) in enumerate(zip(ups.children(), nodes.children(), strict=True)):
                rows[i].append(node(join(up(rows[i + 1][-1]), *rows[i])))
        return rows[0][::-1]
