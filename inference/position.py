"""An input channel that says how far to the right a voxel lies. Without it, a patch that is
smaller than the scan often cannot tell a left organ from its twin."""

import torch
from torch import Tensor

EDGE = 2.0  # its value at the scan's right edge, and minus that at the left


def with_position(image: Tensor, axis: int | None, start: int = 0, size: int = 0) -> Tensor:
    """`image` (C, D, H, W) is a whole scan, or begins at voxel `start` of its `size` on `axis`."""
    if axis is None:
        return image
    size = size or image.shape[1 + axis]
    voxels = torch.arange(start, start + image.shape[1 + axis], device=image.device)
    ramp = (EDGE * ((2 * voxels + 1) / size - 1)).to(image.dtype)
    channel = ramp.view(1, *(-1 if a == axis else 1 for a in range(3))).expand_as(image[:1])
    return torch.cat([image, channel])
