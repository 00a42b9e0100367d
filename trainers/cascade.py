"""The coarse masks that a cascade's second stage takes as further channels."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from autoseg import ranks
from autoseg.datasets.cases import Case
from autoseg.device import Hardware
from autoseg.experiment_planning.preprocess import preprocess, preprocess_labels
from autoseg.files import atomic
from autoseg.inference.card import ModelCard
from autoseg.inference.choosing import untuned
from autoseg.inference.folder import load_model
from autoseg.inference.layout import CARD, PREVIOUS_STAGE, WEIGHTS, read_card
from autoseg.inference.predictor import Predictor
from autoseg.progress import track
from autoseg.records import digest, write_json
from autoseg.volumes.io import read_channels

FOLDER = "coarse"


def embed_first_stage(source: Path, folder: Path) -> None:
    """Copy it in, so that the model folder stands alone."""
    with atomic(folder / PREVIOUS_STAGE / WEIGHTS, durable=True) as partial:
        shutil.copyfile(source / WEIGHTS, partial)
    write_json(folder / PREVIOUS_STAGE / CARD, untuned(read_card(source)))


def predict_coarse(
    folder: Path, card: ModelCard, cases: Sequence[Case], hardware: Hardware
) -> list[str]:
    """A .npy of label indices on the cache's grid for each case.

    They come from this fold's own first stage: another fold's has seen this one's validation cases.
    """
    paths = [folder / FOLDER / f"{digest(case.images)}.npy" for case in cases]
    predictor = Predictor(load_model(folder / PREVIOUS_STAGE), hardware)
    own = [(c, p) for c, p in ranks.share(list(zip(cases, paths, strict=True))) if not p.exists()]
    for case, path in track(own, "First stage", len(own)):
        volume = read_channels(case.images, len(card.preprocessing.channels))
        _, placement = preprocess(volume, card.preprocessing)
        with atomic(path) as partial:
            np.save(partial, preprocess_labels(predictor.segment(volume), card.labels, placement))
    ranks.gather(None)
    return [str(path) for path in paths]


def coarse_channels(indices: Tensor, classes: int, rng: np.random.Generator | None) -> Tensor:
    """One channel a foreground index. With `rng` they are damaged, because the first stage is
    better on the cases that it learnt from than it will be on new ones."""
    channels = torch.stack([indices == index for index in range(1, classes + 1)]).float()
    if rng is None:
        return channels
    morph, erase = rng.random(2) < (0.4, 0.2)
    for channel in channels:
        if morph and rng.random() < 0.5:
            radius = int(rng.integers(1, 6))
            # Dilation, erosion, closing or opening.
            for sign in ((1,), (-1,), (1, -1), (-1, 1))[rng.integers(4)]:
                channel.copy_(sign * _dilate(sign * channel, radius))
        if erase and rng.random() < 0.5:
            starts = [int(rng.integers(size)) for size in channel.shape]
            spans = zip(starts, channel.shape, strict=True)
            channel[tuple(slice(start, start + size // 2) for start, size in spans)] = 0
    return channels


def _dilate(mask: Tensor, radius: int) -> Tensor:
    for reach in (radius * np.eye(3, dtype=int)).tolist():
        mask = functional.max_pool3d(mask[None], [2 * r + 1 for r in reach], 1, reach)[0]
    return mask
