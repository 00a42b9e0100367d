"""DLA-34 (Yu et al. 2018): hierarchical aggregation on the way down, iterative on the way up."""

from collections.abc import Sequence

from torch import Tensor, nn

from autoseg.networks.blocks import (
    ONE,
    SQUARE,
    EncoderDecoder,
    Residual,
    conv,
    conv_block,
    conv_norm,
    doubling,
    to_levels,
)
from autoseg.networks.layers import Axes, MaxPool, join, resize_slices

TREE_DEPTHS = {2: 1, 3: 2, 4: 2, 5: 1}  # by level; the first two levels are plain convolutions


def _basic_block(inputs: int, outputs: int, stride: Axes) -> Residual:
    body = conv_block(inputs, outputs, SQUARE, stride).extend(conv_norm(outputs, outputs, SQUARE))
    if inputs == outputs:
        return Residual(body)
    return Residual(body, nn.Sequential(MaxPool(tuple(stride)), conv_norm(inputs, outputs)))


class Tree(nn.Module):
    """Two blocks or subtrees in a row; the last root aggregates all that lies to its left."""

    def __init__(
        self, depth: int, inputs: int, outputs: int, stride: Axes = ONE, carried: int = 0
    ) -> None:
        super().__init__()
        self.left: nn.Module
        self.right: nn.Module
        if depth == 1:
            self.left = _basic_block(inputs, outputs, stride)
            self.right = _basic_block(outputs, outputs, ONE)
        else:
            self.left = Tree(depth - 1, inputs, outputs, stride)
            self.right = Tree(depth - 1, outputs, outputs, carried=carried + outputs)
        self.root = conv_block(2 * outputs + carried, outputs) if depth == 1 else None

    def forward(self, x: Tensor, *carried: Tensor) -> Tensor:
        left = self.left(x)
        if self.root is None:
            return self.right(left, *carried, left)
        return self.root(join(self.right(left), left, *carried))


class LinkedTree(nn.Module):
    """A tree whose last root also takes the level before, pooled."""

    def __init__(self, depth: int, inputs: int, outputs: int, stride: Axes) -> None:
        super().__init__()
        self.pool = MaxPool(tuple(stride))
        self.tree = Tree(depth, inputs, outputs, stride, carried=inputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.tree(x, self.pool(x))


class DLA(EncoderDecoder):
    def __init__(
        self, in_channels: int, out_channels: int, strides: Sequence[Axes], width: int = 16
    ) -> None:
        super().__init__()
        widths, strides = doubling(width, 6), to_levels(strides, 6)
        stem = conv_block(in_channels, width, (1, 7, 7)).append(conv_block(width, width, SQUARE))
        self.encoder = nn.ModuleList([stem, conv_block(width, widths[1], SQUARE, strides[1])])
        for i, depth in TREE_DEPTHS.items():
            kind = Tree if i == 2 else LinkedTree
            self.encoder.append(kind(depth, widths[i - 1], widths[i], strides[i]))
        # Each pass lifts every deeper level by one step, and merges it with the one before it.
        self.lifts = [
            (level, deeper) for level in range(4, -1, -1) for deeper in range(level + 1, 6)
        ]
        self.ups = nn.ModuleList(conv_block(widths[i + 1], widths[i]) for i, _ in self.lifts)
        self.decoder = nn.ModuleList(
            conv_block(2 * widths[i], widths[i], SQUARE) for i, _ in self.lifts
        )
        self.heads = nn.ModuleList([conv(width, out_channels)])

    def features(self, x: Tensor) -> list[Tensor]:
        levels = self.encode(x)
        for (_, i), project, node in zip(self.lifts, self.ups, self.decoder, strict=True):
            levels[i] = node(join(resize_slices(project(levels[i]), levels[i - 1]), levels[i - 1]))
        return levels[-1:]
