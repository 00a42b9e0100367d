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
    labelled = torch.zeros_like(image[:, :1], dtype=torch.bool)
    inverted = bool(torch.rand(()) < 0.5)  # drawn on the host, so that a GPU is not waited for
    for place, patch in enumerate(labelled):
        sides = [max(1, round(size * BOX_SHARE)) for size in patch.shape[1:]]
        starts = [
            int(torch.randint(n - s + 1, ())) for n, s in zip(patch.shape[1:], sides, strict=True)
        ]
        patch[:, *(slice(a, a + side) for a, side in zip(starts, sides, strict=True))] = True
        if place % 2 == inverted:
            patch.logical_not_()
    mixed = torch.where(labelled, image, unlabelled).to(memory_format=torch.channels_last_3d)
    known = None if target.known is None else torch.where(labelled, target.known, 1.0)
    return mixed, Target(torch.where(labelled, target.shares, guessed), known)
