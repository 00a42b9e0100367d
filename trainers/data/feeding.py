"""From a fold's cases to its batches: the cache, the samplers and where they run."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoseg import ranks
from autoseg.errors import InputError
from autoseg.experiment_planning.cache import cache_cases
from autoseg.inference.card import ModelCard
from autoseg.processes import own_cores
from autoseg.progress import log
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.base import Trainer
from autoseg.trainers.data.batches import Batch, Batches
from autoseg.trainers.data.cascade import predict_coarse
from autoseg.trainers.data.sampling import Sampler
from autoseg.trainers.data.store import Store
from autoseg.trainers.roles import Known, Roles, cases

RESIDENT_SHARE = 0.5  # of the GPU's memory that a step leaves free
MOST_WORKERS = 12
HELD_OUT_CASES = 8  # cached for the curve of the validation loss


@dataclass(frozen=True)
class Feed:
    batches: Batches
    workers: int
    held_out: Batch | None


def make_feed(
    trainer: Trainer[Any], card: ModelCard, roles: Roles, folder: Path, seed: int, step_bytes: int
) -> Feed:
    hardware, world = trainer.task.hardware, ranks.world_size()

    def sampler(known: list[Known], labelled: bool = True) -> Sampler:
        cached = cache_cases(trainer.task.planned, card.preprocessing, cases(known))
        coarse = predict_coarse(folder, card, cases(known), hardware) if card.cascade else ()
        return Sampler(
            Store(cached, labelled, coarse),
            card.patch,
            card.preprocessing.spacing_mm,
            foreground=trainer.foreground_share(),
            mirror_axes=card.mirror_axes,
            position_axis=card.position_axis,
            augmentation=trainer.augmentation(),
        )

    samplers = [sampler(roles.labelled)]
    if trainer.has_teacher:
        if not roles.unlabelled:
            log.info("No unlabelled scans: the teacher sees the training images without labels.")
        samplers.append(sampler(roles.unlabelled or roles.labelled, labelled=False))
    size = trainer.configuration.batch
    if trainer.settings.batch and size % world:
        raise InputError(f"--set batch={size} cannot be split over {world} ranks. Use a multiple.")
    batches = Batches(
        tuple(samplers),
        world * math.ceil(size / world),
        seed,
        trainer.host_transform(),
        len(card.labels.values) - 1 if card.cascade else 0,
    )
    held_out = None
    if roles.validation:
        plain = replace(sampler(roles.validation[:HELD_OUT_CASES]), augmentation=Augmentation())
        fixed = replace(batches, samplers=(plain,), host_transform=None, corrupt_coarse=False)
        held_out = fixed.assemble(fixed[0], hardware.device)
    return Feed(batches, _place(batches, trainer, step_bytes), held_out)


def _place(batches: Batches, trainer: Trainer[Any], step_bytes: int) -> int:
    """Move the cases to the GPU if they fit. Returns the number of loader workers."""
    hardware, asked = trainer.task.hardware, trainer.settings.workers
    if asked is not None:
        return asked
    if batches.host_transform is None:
        if hardware.device.type != "cuda":
            return 0  # a cut is one small copy, cheaper than passing it between processes
        stores = [sampler.store for sampler in batches.samplers]
        if sum(s.bytes for s in stores) < RESIDENT_SHARE * (hardware.free_bytes() - step_bytes):
            for store in stores:
                store.keep_on(hardware.device)
            return 0
    if hardware.device.type == "cpu":
        return 1
    return max(1, min(MOST_WORKERS, own_cores() - 1))
