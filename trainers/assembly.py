"""A fold's trainer, model card and untrained network. Nothing is written here."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from autoseg import __version__
from autoseg.device import Hardware
from autoseg.errors import InputError
from autoseg.inference.card import ModelCard, Provenance
from autoseg.inference.layout import read_card
from autoseg.networks.base import Network
from autoseg.networks.registry import build_network
from autoseg.records import digest
from autoseg.trainers.base import Task, Trainer
from autoseg.trainers.finetune import Parent, load_parent
from autoseg.trainers.request import Request
from autoseg.trainers.roles import Roles, cases, facts


@dataclass(frozen=True)
class Assembly:
    trainer: Trainer[Any]
    card: ModelCard
    network: Network


def assemble(
    request: Request, fold: str, roles: Roles, hardware: Hardware, flops: float
) -> Assembly:
    labelled = tuple(case.name for case in cases(roles.labelled))
    task = Task(
        request.planned, request.configuration, labelled, len(roles.unlabelled), request.budget,
        hardware, flops,
    )  # fmt: skip
    trainer = request.trainer_type(task, request.settings)
    parent, first_stage = _parent(request, fold, roles), request.first_stage(fold)
    earlier = [parent.card] if parent else []
    earlier += [read_card(first_stage)] if first_stage else []
    card = ModelCard(
        labels=trainer.labels,
        preprocessing=trainer.plan.preprocessing(trainer.configuration),
        patch=trainer.configuration.patch,
        mirror_axes=tuple(a for a in trainer.mirror_axes() if a in trainer.plan.mirror_axes),
        network=trainer.network(),
        cascade=first_stage is not None,
        position_axis=trainer.position_axis(),
        provenance=_provenance(request, fold, roles, trainer, earlier),
        **trainer.tiling(),
    )
    if parent:
        reasons = {"from": f"{parent.source.name} gives the network, its spacing and its patch."}
        card = replace(
            parent.adapt(card, trainer), provenance=replace(card.provenance, reasons=reasons)
        )
    torch.manual_seed(request.seed)
    network = build_network(card.network)
    if parent:
        parent.initialise(network, card)
    return Assembly(trainer, card, network)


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
    used = facts(roles.labelled + ([] if trainer.teacher_decay() is None else roles.unlabelled))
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
