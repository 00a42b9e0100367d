"""The hybrid vestibule network: a 2D CNN (A), a 3D DenseUNet (B) and their fusion (C)."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from autoseg.networks.base import Network
from autoseg.networks.blocks import (
    CUBE,
    SQUARE,
    Branches,
    EncoderDecoder,
    conv,
    doubling,
    norm_relu,
    to_levels,
    up_convs,
)
from autoseg.networks.dense import DenseUNet
from autoseg.networks.layers import Axes, Dropout, MaxPool, MeanPool, as_slices, join, restacked

Parts = Literal["A", "A+B", "A+B+C"]
SQUEEZE = 8  # how much narrower squeeze-and-excitation is inside
DROPOUT = 0.1


class SqueezeExcitation(nn.Module):
    """Gates each channel of each slice by that slice's means."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = max(width // SQUEEZE, 4)
        self.gate = nn.Sequential(
            nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, width), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.movedim(1, -1).mean((2, 3), keepdim=True)).movedim(-1, 1)


def _block(inputs: int, outputs: int, excite: bool) -> nn.Sequential:
    """Three receptive fields side by side, squeeze-and-excitation, batch norm, ReLU."""
    shares = {1: outputs - 2 * (outputs // 4), 2: outputs // 4, 3: outputs // 4}
    fields = Branches(conv(inputs, n, SQUARE, dilation=d, bias=False) for d, n in shares.items())
    gate = SqueezeExcitation(outputs) if excite else nn.Identity()
    return nn.Sequential(fields, gate, norm_relu(outputs))


class Vestibule2D(EncoderDecoder):
    """By default the authors' earlier network; part A has five blocks and no gates going up."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Sequence[Axes],
        width: int = 32,
        blocks: int = 4,
        excite_decoder: bool = True,
    ) -> None:
        super().__init__()
        if width < 4:
            raise ValueError(f"three receptive fields need a width of 4 or more, not {width}")
        widths, strides = doubling(width, blocks), to_levels(strides, blocks)
        pools = [nn.Identity(), MaxPool(tuple(strides[1])), *map(MeanPool, strides[2:])]
        self.encoder = nn.ModuleList(
            nn.Sequential(pools[i], _block([in_channels, *widths][i], widths[i], excite=True))
            for i in range(blocks)
        )
        # The first decoder block has no skip to join, so it follows the last encoder block.
        bottom = _block(widths[-1], widths[-1], excite_decoder)
        self.encoder[-1] = nn.Sequential(self.encoder[-1], bottom)
        self.ups = up_convs(widths, strides)
        self.decoder = nn.ModuleList(
            _block(2 * w, max(w, 2 * width), excite_decoder) for w in widths[:-1]
        )
        self.heads = nn.ModuleList([conv(2 * width, out_channels)])


class Stage(Enum):
    PLANAR = "A alone"
    VOLUMETRIC = "the rest, with A frozen"
    JOINT = "all together"


class HybridVestibule(Network):
    """`strides` are the DenseUNet's six levels; A follows their in-plane part.

    `regions` says that the outputs are sigmoids, which matters for what A passes to B. A sees
    `slices` adjacent slices at a time.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Sequence[Axes],
        width: int = 32,
        parts: Parts = "A+B+C",
        slice_axis: int = 0,
        regions: bool = False,
        slices: Literal[2, 3] = 3,
    ) -> None:
        super().__init__()
        solid, fused = {"A": (False, False), "A+B": (True, False), "A+B+C": (True, True)}[parts]
        self.slice_axis, self.regions, self.stage = slice_axis, regions, Stage.JOINT
        self.slices = slices
        strides = [swapped(stride, slice_axis) for stride in to_levels(strides, 6)]
        in_plane = [(1, h, w) for _, h, w in strides]
        self.planar = Vestibule2D(
            slices * in_channels, out_channels, in_plane, width, blocks=5, excite_decoder=False
        )
        self.volumetric = DenseUNet(in_channels + out_channels, strides, width) if solid else None
        features = 2 * width
        fusion = (
            conv(features, features, CUBE, bias=False),
            Dropout(DROPOUT),
            norm_relu(features),
        )
        self.fusion = nn.Sequential(*fusion) if fused else None
        self.head = conv(features, out_channels) if solid else nn.Identity()

    def enter(self, stage: Stage) -> None:
        """Choose what `forward_scales` runs and trains. `forward` always runs every part."""
        self.stage = stage
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.stage is Stage.VOLUMETRIC:
            self.planar.eval()  # or its running statistics would still move
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self._heads(x, Stage.JOINT)[0]

    def forward_scales(self, x: Tensor) -> list[Tensor]:
        """The stage's result; in the joint stage also A's own."""
        return self._heads(x, self.stage)

    def _heads(self, x: Tensor, stage: Stage) -> list[Tensor]:
        x = x.transpose(2, 2 + self.slice_axis).contiguous(memory_format=torch.channels_last_3d)
        with torch.set_grad_enabled(torch.is_grad_enabled() and stage is not Stage.VOLUMETRIC):
            slices = self.planar.features(as_slices(with_neighbours(x, self.slices)))[0]
            features = restacked(slices, x.shape[2])
            planar = self.planar.heads[0](features)
        heads = [planar]
        if self.volumetric is not None and stage is not Stage.PLANAR:
            guess = planar.float().sigmoid() if self.regions else planar.float().softmax(1)
            both = join(x, guess).contiguous(memory_format=torch.channels_last_3d)
            solid = self.volumetric(both)
            result = self.head(solid if self.fusion is None else self.fusion(solid + features))
            heads = [result, planar] if stage is Stage.JOINT else [result]
        return [logits.transpose(2, 2 + self.slice_axis) for logits in heads]


def with_neighbours(x: Tensor, slices: Literal[2, 3] = 3) -> Tensor:
    """(B, slices * C, D, H, W): each slice and the next, and with 3 the one before them.

    Edge slices repeat.
    """
    padded = torch.cat([x[:, :, :1], x, x[:, :, -1:]], dim=2)
    stacked = join(*(padded[:, :, :-2], x, padded[:, :, 2:])[-slices:])
    return stacked.contiguous(memory_format=torch.channels_last_3d)


def swapped(values: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """Per-axis values with `axis` and the first exchanged; its own inverse."""
    return tuple(values[{0: axis, axis: 0}.get(i, i)] for i in range(3))
