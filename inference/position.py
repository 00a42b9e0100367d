"""An input channel that says how far to the right a voxel lies. Without it, a patch that is
smaller than the scan often cannot tell a left organ from its twin."""

import torch
from torch import Tensor

EDGE = 2.0  # its value at the scan's right edge, and minus that at the left


def position_values(box: Tensor, axis: int, start: Tensor | int, size: Tensor | int) -> Tensor:
    """To broadcast over a `box` that begins at voxel `start` of its scan's `size` on `axis`."""
    voxels = torch.arange(box.shape[axis - 3], device=box.device)
    voxels = voxels.view([-1 if a == axis else 1 for a in range(3)]) + start
    return (EDGE * ((2 * voxels + 1) / size - 1)).to(box.dtype)


def with_position(image: Tensor, axis: int | None) -> Tensor:
    """`image` (C, D, H, W) is a whole scan."""
    if axis is None:
        return image
    channel = position_values(image, axis, 0, image.shape[1 + axis])
    return torch.cat([image, channel.expand_as(image[:1])])
