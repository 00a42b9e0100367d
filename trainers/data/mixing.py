"""Copy-paste of labelled and pseudo-labelled patches into each other (Bai et al. 2023)."""

import torch
from torch import Tensor

from autoseg.trainers.losses import Target

BOX_SHARE = 2 / 3  # of the patch, along each axis
SURE = 0.9


def sure_labels(probabilities: Tensor, regions: bool) -> Target:
    """A teacher's decisions where it is sure of them. Other voxels count as not drawn."""
    if regions:
        certainty = torch.maximum(probabilities, 1 - probabilities).amin(1, keepdim=True)
    else:
        certainty = probabilities.amax(1, keepdim=True)
    known = (certainty >= SURE).float()
    return Target((probabilities > 0.5) * known, known)


def paste(
    image: Tensor, target: Target, unlabelled: Tensor, guessed: Target, flat: bool
) -> tuple[Tensor, Target]:
    """Each patch is labelled inside a random box and guessed outside it, or the other way round.

    The batch stays as large as it was, so the unlabelled scans cost only the teacher's pass. With
    `flat`, the box runs through all slices.
    """
    count, device = len(image), image.device
    z, y, x = (_random_runs(count, size, device) for size in image.shape[2:])
    box = (z | flat)[:, :, None, None] & y[:, None, :, None] & x[:, None, None]
    inverted = torch.arange(count, device=device) % 2 == torch.randint(2, (), device=device)
    labelled = (box ^ inverted.view(-1, 1, 1, 1))[:, None]
    mixed = torch.where(labelled, image, unlabelled).to(memory_format=torch.channels_last_3d)
    own, other = (1.0 if each.known is None else each.known for each in (target, guessed))
    shares = torch.where(labelled, target.shares, guessed.shares)
    return mixed, Target(shares, torch.where(labelled, own, other))


def _random_runs(count: int, size: int, device: torch.device) -> Tensor:
    """(count, size): true along one side of each patch's box."""
    side = max(1, round(size * BOX_SHARE))
    starts = torch.randint(size - side + 1, (count, 1), device=device)
    offsets = torch.arange(size, device=device) - starts
    return (offsets >= 0) & (offsets < side)
