"""nnU-Net's plain and residual-encoder U-Nets.

Two things that change no output are left out: the biases before instance norms, which the norm
removes, and the coarsest head, to which nnU-Net's loss gives no weight.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.blocks import ONE, EncoderDecoder, Residual, conv, up_convs
from autoseg.networks.layers import Axes, MeanPool, as_slices, restacked
from autoseg.networks.norm import InstanceNorm

SLOPE = 0.01


def _normed(inputs: int, outputs: int, kernel: Axes = ONE, stride: Axes = ONE) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, kernel, stride, bias=False), InstanceNorm(outputs))


def _block(inputs: int, outputs: int, kernel: Axes, stride: Axes = ONE) -> nn.Sequential:
    return _normed(inputs, outputs, kernel, stride).append(nn.LeakyReLU(SLOPE, inplace=True))


def _residual_block(inputs: int, outputs: int, kernel: Axes, stride: Axes = ONE) -> Residual:
    second = _normed(outputs, outputs, kernel)
    nn.init.zeros_(second.get_parameter("1.weight"))  # each block starts as its shortcut
    shortcut = nn.Sequential(
        nn.Identity() if tuple(stride) == ONE else MeanPool(stride),
        nn.Identity() if inputs == outputs else _normed(inputs, outputs),
    )
    body = nn.Sequential(_block(inputs, outputs, kernel, stride), second)
    return Residual(body, shortcut, nn.LeakyReLU(SLOPE, inplace=True))


class PlainUNet(EncoderDecoder):
    """`encoder_blocks` has a count for each level; `decoder_blocks` for all but the coarsest."""

    residual = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernels: Sequence[Axes],
        strides: Sequence[Axes],
        widths: Sequence[int],
        encoder_blocks: Sequence[int],
        decoder_blocks: Sequence[int],
    ) -> None:
        super().__init__()
        levels = range(len(strides))
        self.flat = all(k[0] == s[0] == 1 for k, s in zip(kernels, strides, strict=True))
        self.stem = _block(in_channels, widths[0], kernels[0]) if self.residual else nn.Identity()
        inputs = [widths[0] if self.residual else in_channels, *widths]
        block = _residual_block if self.residual else _block
        self.encoder = nn.ModuleList(
            nn.Sequential(
                block(inputs[i], widths[i], kernels[i], strides[i]),
                *(block(widths[i], widths[i], kernels[i]) for _ in range(1, encoder_blocks[i])),
            )
            for i in levels
        )
        self.ups = up_convs(widths, strides)
        self.decoder = nn.ModuleList(
            nn.Sequential(
                _block(2 * widths[i], widths[i], kernels[i]),
                *(_block(widths[i], widths[i], kernels[i]) for _ in range(1, decoder_blocks[i])),
            )
            for i in levels[:-1]
        )
        self.heads = nn.ModuleList(conv(widths[i], out_channels) for i in levels[:-2] or [0])
        for module in self.modules():
            if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(module.weight, a=SLOPE)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def features(self, x: Tensor) -> list[Tensor]:
        if not self.flat:
            return super().features(self.stem(x))
        # A 2D network normalises each slice on its own.
        return [restacked(f, x.shape[2]) for f in super().features(self.stem(as_slices(x)))]


class ResidualUNet(PlainUNet):
    residual = True
