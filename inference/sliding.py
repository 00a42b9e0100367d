"""The sliding window. Logits leave it in slabs, so that a whole scan's are never held at once."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from autoseg.inference.tiling import AxisTiling

SLAB_BYTES = 2**26
FLOAT32_SUMS_BYTES = 2**30  # larger sums are float16; never decided by the memory that is free

Corner = tuple[int, ...]


def slide(
    image: Tensor,
    axes: tuple[AxisTiling, ...],
    network: Callable[[Tensor], Tensor],
    outputs: int,
    batch: int,
) -> Iterator[Tensor]:
    """Yield the logits of `image` (C, D, H, W) as slabs (outputs, d, H, W), on its device."""
    corners = list(itertools.product(*(axis.starts for axis in axes)))
    if len(corners) == 1:
        yield _tile_logits(image, axes, corners, network)[0].to(image.device)
        return
    sums = _Sums(axes, outputs, image.device)
    for first in range(0, len(corners), batch):
        chosen = corners[first : first + batch]
        sums.add(chosen, _tile_logits(image, axes, chosen, network).to(image.device))
        following = corners[first + batch : first + batch + 1]
        yield from sums.take_before(following[0][0] if following else math.inf)


def _tile_logits(
    image: Tensor,
    axes: tuple[AxisTiling, ...],
    corners: list[Corner],
    network: Callable[[Tensor], Tensor],
) -> Tensor:
    """The logits of the tiles at `corners`, without those of the padding."""
    tiles = torch.stack([image[:, *_window(axes, corner)] for corner in corners])
    padded = pad(tiles, [width for axis in reversed(axes) for width in axis.padding])
    inside = (slice(axis.padding[0], axis.padding[0] + axis.size) for axis in axes)
    return network(padded)[:, :, *inside]


def _window(axes: tuple[AxisTiling, ...], corner: Corner) -> list[slice]:
    return [slice(start, start + axis.tile) for start, axis in zip(corner, axes, strict=True)]


class _Sums:
    """Weighted sums in slabs, each of which lives from its first tile to its last."""

    def __init__(self, axes: tuple[AxisTiling, ...], outputs: int, device: torch.device) -> None:
        self.axes, self.outputs, self.device = axes, outputs, device
        depth, rows, columns = axes
        slice_bytes = 4 * outputs * rows.size * columns.size
        small = slice_bytes * min(depth.tile, depth.size) <= FLOAT32_SUMS_BYTES
        self.dtype = torch.float32 if small else torch.float16
        self.thickness = max(1, SLAB_BYTES // slice_bytes)
        self.weights = [
            {start: torch.from_numpy(w).float().to(device) for start, w in axis.weights().items()}
            for axis in axes
        ]
        self.slabs: dict[int, Tensor] = {}  # by first slice, rising

    def add(self, corners: list[Corner], batch: Tensor) -> None:
        for corner, logits in zip(corners, batch, strict=True):
            wz, wy, wx = (w[start] for w, start in zip(self.weights, corner, strict=True))
            weights = (wz[:, None, None] * wy[:, None] * wx).to(self.dtype)
            _, rows, columns = _window(self.axes, corner)
            top, bottom = corner[0], corner[0] + len(wz)
            for first in range(top - top % self.thickness, bottom, self.thickness):
                low, high = max(top, first), min(bottom, first + self.thickness)
                part = slice(low - top, high - top)
                target = self._slab(first)[:, low - first : high - first, rows, columns]
                target.addcmul_(logits[:, part].to(self.dtype), weights[part])

    def take_before(self, end: float) -> Iterator[Tensor]:
        for first in [first for first in self.slabs if first + self.thickness <= end]:
            yield self.slabs.pop(first)

    def _slab(self, first: int) -> Tensor:
        if first not in self.slabs:
            depth, rows, columns = (axis.size for axis in self.axes)
            # Outputs last in memory, as the network gives them: adding is several times faster.
            shape = (min(self.thickness, depth - first), rows, columns, self.outputs)
            zeros = torch.zeros(shape, dtype=self.dtype, device=self.device)
            self.slabs[first] = zeros.movedim(-1, 0)
        return self.slabs[first]
