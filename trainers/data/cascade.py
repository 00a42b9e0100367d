"""The coarse masks that a cascade's second stage takes as further channels."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from autoseg import ranks
from autoseg.datasets.cases import Case
from autoseg.device import Hardware, send
from autoseg.experiment_planning.preprocess import preprocess, preprocess_labels
from autoseg.files import atomic
from autoseg.inference.card import ModelCard
from autoseg.inference.choosing import untuned
from autoseg.inference.folder import load_model
from autoseg.inference.layout import CARD, PREVIOUS_STAGE, WEIGHTS, read_card
from autoseg.inference.predictor import Predictor
from autoseg.progress import track
from autoseg.records import digest, write_json
from autoseg.trainers.data.intensities import filter_axes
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
            np.save(partial, preprocess_labels(predictor.mask(volume), card.labels, placement))
    ranks.gather(None)
    return [str(path) for path in paths]


def coarse_channels(indices: Tensor, classes: int, rng: np.random.Generator | None) -> Tensor:
    """(B, classes, D, H, W) from (B, D, H, W). With `rng` they are damaged, because the first stage
    is better on the cases that it learnt from than it will be on new ones."""
    device, shape = indices.device, (len(indices), classes)
    channels = indices[:, None] == torch.arange(1, classes + 1, device=device).view(-1, 1, 1, 1)
    if rng is None:
        return channels.float()
    morphed, erased = (
        (rng.random((len(indices), 1)) < chance) & (rng.random(shape) < 0.5)
        for chance in (0.4, 0.2)
    )
    if morphed.any() or not indices.is_cpu:
        # Dilation or erosion; followed by the other, that is a closing or an opening.
        radii, erode = rng.integers(1, 6, shape) * morphed, rng.random(shape) < 0.5
        channels = _morph(channels, radii, erode)
        channels = _morph(channels, radii * (rng.random(shape) < 0.5), ~erode)
    box = send(erased, device)[..., None, None, None]
    for axis, size in enumerate(indices.shape[1:]):
        starts = send(rng.integers(size, size=(*shape, 1, 1, 1)), device)
        offsets = torch.arange(size, device=device).view(-1, *[1] * (2 - axis)) - starts
        box = box & ((offsets >= 0) & (offsets < size // 2))
    return (channels & ~box).float()


def _morph(channels: Tensor, radii: np.ndarray, erode: np.ndarray) -> Tensor:
    """By a cube. `radii` and `erode` are (B, classes); an erosion dilates what is outside."""
    invert = send(erode, channels.device)[..., None, None, None]
    radius = send(radii, channels.device)[..., None, None]

    def within(voxels: Tensor) -> Tensor:
        return ((voxels[:, None] - voxels).abs() <= radius).float()

    return (filter_axes((channels ^ invert).float(), range(3), within) > 0) ^ invert
