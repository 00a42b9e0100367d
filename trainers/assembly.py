"""A fold's trainer, model card and untrained network. Nothing is written here."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoseg import __version__, ranks
from autoseg.device import Hardware
from autoseg.errors import InputError
from autoseg.inference.card import MAX_TILE_VOXELS, ModelCard, Provenance
from autoseg.inference.layout import read_card
from autoseg.networks.base import Network
from autoseg.networks.registry import build_network
from autoseg.records import digest
from autoseg.trainers.base import Task, Trainer
from autoseg.trainers.finetune import Parent, load_parent
from autoseg.trainers.request import Request
from autoseg.trainers.roles import Roles, cases, facts

LEAST_BYTES_A_WEIGHT = 12  # itself, its gradient and its momentum
LEAST_BYTES_A_VOXEL = 100  # of a batch: what even the narrowest network keeps for its backward pass
USE_LESS_MEMORY = (
    "Free some, or lower --set batch=N, patch=D,H,W or width=N, or plan again with "
    "autoseg_plan_and_preprocess --memory."
)


@dataclass(frozen=True)
class Assembly:
    trainer: Trainer[Any]
    card: ModelCard
    network: Network


def make_trainer(request: Request, roles: Roles, hardware: Hardware, flops: float) -> Trainer[Any]:
    labelled = tuple(case.name for case in cases(roles.labelled))
    task = Task(
        request.planned, request.configuration, labelled, len(roles.unlabelled), request.budget,
        hardware, flops,
    )  # fmt: skip
    return request.trainer_type(task, request.settings)


def assemble(
    request: Request, fold: str, roles: Roles, hardware: Hardware, flops: float
) -> Assembly:
    trainer = make_trainer(request, roles, hardware, flops)
    if math.prod(patch := trainer.configuration.patch) > MAX_TILE_VOXELS:
        raise InputError(
            f"A patch of {patch} is over the limit of {MAX_TILE_VOXELS} voxels. Choose a smaller "
            "one with --set patch=D,H,W."
        )
    parent, first_stage = _parent(request, fold, roles), request.first_stage(fold)
    earlier = [parent.card] if parent else []
    if first_stage:
        earlier.append(read_card(first_stage))
        roles.check_unseen(earlier[-1].provenance.trained_on, first_stage)
    card = ModelCard(
        labels=trainer.labels,
        preprocessing=trainer.plan.preprocessing(trainer.configuration),
        patch=trainer.configuration.patch,
        mirror_axes=tuple(a for a in trainer.mirror_axes() if a in trainer.plan.mirror_axes),
        network=trainer.network(),
        cascade=first_stage is not None,
        position_axis=trainer.position_axis(),
        tiff_spacing=True,
        provenance=_provenance(request, fold, roles, trainer, earlier),
        **trainer.tiling(),
    )
    if parent:
        reasons = {"from": f"{parent.source.name} gives the network, its spacing and its patch."}
        card = replace(
            parent.adapt(card, trainer), provenance=replace(card.provenance, reasons=reasons)
        )
        trainer.configuration = parent.configuration(trainer)
    _check_memory(card, trainer.configuration.batch, hardware)
    torch.manual_seed(request.seed)
    network = build_network(card.network)
    if parent:
        parent.initialise(network, card)
    return Assembly(trainer, card, network)


def _check_memory(card: ModelCard, batch: int, hardware: Hardware) -> None:
    """Refuse what cannot fit by far, since Linux would kill the process without a word."""
    with torch.device("meta"):
        weights = sum(p.numel() for p in build_network(card.network).parameters())
    voxels = math.prod(card.patch) * math.ceil(batch / ranks.world_size())
    least, free = (
        LEAST_BYTES_A_WEIGHT * weights + LEAST_BYTES_A_VOXEL * voxels,
        hardware.free_bytes(),
    )
    if least > free:
        raise InputError(
            f"{weights:,} weights and {batch} patches of {card.patch} need over {least / 1e9:.1f} "
            f"GB, and {hardware.device} has {free / 1e9:.1f} GB free. {USE_LESS_MEMORY}"
        )


def _parent(request: Request, fold: str, roles: Roles) -> Parent | None:
    source, run = request.start_from, request.run_folder().resolve()
    if source is None:
        return None
    if source in (run, run / f"fold_{fold}"):
        raise InputError(f"--from {source} is this run's own folder. Keep both with --name.")
    return load_parent(source, request.planned.plan.dataset, fold, roles)


def _provenance(
    request: Request, fold: str, roles: Roles, trainer: Trainer[Any], earlier: list[ModelCard]
) -> Provenance:
    used = facts(roles.labelled + (roles.unlabelled if trainer.has_teacher else []))
    seen = {case.digest for case in used}.union(*(card.provenance.trained_on for card in earlier))
    return Provenance(
        version=__version__,
        dataset=trainer.plan.dataset,
        trainer=request.trainer,
        configuration=request.configuration,
        fold=fold,
        seed=request.seed,
        settings=request.settings.defining() | {"length": str(request.budget)},
        reasons=trainer.reasons,
        data_digest=digest([(case.digest, case.label_digest) for case in used]),
        trained_on=tuple(sorted(seen)),
    )
