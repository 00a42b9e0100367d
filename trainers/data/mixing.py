"""Copy-paste of labelled and pseudo-labelled patches into each other (Bai et al. 2023)."""

import torch
from torch import Tensor

from autoseg.trainers.losses import Target

BOX_SHARE = 2 / 3  # of the patch, along each axis


def paste(
    image: Tensor, target: Target, unlabelled: Tensor, guessed: Tensor
) -> tuple[Tensor, Target]:
    """Each patch is labelled inside a random box and guessed outside it, or the other way round.

    The batch stays as large as it was, so the unlabelled scans cost only the teacher's pass.
    """
    count, device = len(image), image.device
    z, y, x = (_random_runs(count, size, device) for size in image.shape[2:])
    box = z[:, :, None, None] & y[:, None, :, None] & x[:, None, None]
    inverted = torch.arange(count, device=device) % 2 == torch.randint(2, (), device=device)
    labelled = (box ^ inverted.view(-1, 1, 1, 1))[:, None]
    mixed = torch.where(labelled, image, unlabelled).to(memory_format=torch.channels_last_3d)
    known = None if target.known is None else torch.where(labelled, target.known, 1.0)
    return mixed, Target(torch.where(labelled, target.shares, guessed), known)


def _random_runs(count: int, size: int, device: torch.device) -> Tensor:
    """(count, size): true along one side of each patch's box."""
    side = max(1, round(size * BOX_SHARE))
    starts = torch.randint(size - side + 1, (count, 1), device=device)
    offsets = torch.arange(size, device=device) - starts
    return (offsets >= 0) & (offsets < side)
