"""A fold's trainer, model card and untrained network. Nothing is written here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoseg import __version__, ranks
from autoseg.device import Hardware
from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Configuration, dimensions
from autoseg.experiment_planning.planner import from_labels_of
from autoseg.inference.card import MAX_TILE_VOXELS, ModelCard, Provenance
from autoseg.inference.layout import read_card
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.registry import MODULES, build_network
from autoseg.records import digest
from autoseg.trainers.base import Task, Trainer
from autoseg.trainers.engine.memory import USABLE_SHARE, StepMemory, shrink_to_fit
from autoseg.trainers.finetune import Parent, load_parent
from autoseg.trainers.identity import RunRecord
from autoseg.trainers.request import Request
from autoseg.trainers.roles import Roles, cases, facts

USE_LESS_MEMORY = (
    "Free some, or lower --set batch=N, patch=D,H,W or width=N, or plan again with "
    "autoseg_plan_and_preprocess --memory."
)


@dataclass(frozen=True)
class Assembly:
    trainer: Trainer[Any]
    card: ModelCard
    network: Network
    step_bytes: int  # at most


def make_trainer(
    request: Request, roles: Roles, hardware: Hardware, record: RunRecord, resumed: bool
) -> Trainer[Any]:
    labelled, planned = tuple(case.name for case in cases(roles.labelled)), request.planned
    begun_by_0_1 = resumed and record.configuration is None
    if request.labelled and not begun_by_0_1:
        plan = from_labels_of(planned.plan, planned.dataset, planned.fingerprint, labelled)
        planned = replace(planned, plan=plan)
    if record.memory_gb:
        planned = planned.within(request.configuration, record.memory_gb)
    task = Task(
        planned, request.configuration, labelled, len(roles.unlabelled), request.budget,
        hardware, record.speed, begun_by_0_1,
    )  # fmt: skip
    return request.trainer_type(task, request.settings)


def assemble(
    request: Request, fold: str, roles: Roles, hardware: Hardware, record: RunRecord, resumed: bool
) -> Assembly:
    """A new run shrinks to the memory. One that is `resumed` keeps the sizes that it began with."""
    trainer = make_trainer(request, roles, hardware, record, resumed)
    if math.prod(patch := trainer.configuration.patch) > MAX_TILE_VOXELS:
        raise InputError(
            f"A patch of {patch} is over the limit of {MAX_TILE_VOXELS} voxels. Choose a smaller "
            "one with --set patch=D,H,W."
        )
    parent, first_stage = _parent(request, fold, roles, trainer.task), request.first_stage(fold)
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
        reads_units=True,
        stitches_only=trainer.task.follows("dm2t"),
        ranges=request.planned.ranges(),
        provenance=_provenance(request, fold, roles, trainer, earlier),
        **trainer.tiling(),
    )
    if parent:
        reasons = {"from": f"{parent.source.name} gives the network, its spacing and its patch."}
        card = replace(
            parent.adapt(card, trainer), provenance=replace(card.provenance, reasons=reasons)
        )
        trainer.configuration = parent.configuration(trainer)
    wanted = trainer.configuration

    def fixed(key: str) -> bool:
        # A parent's patch is part of the model, and a plug-in network may be built for its patch.
        built_for = key == "patch" and (parent is not None or card.network.name not in MODULES)
        return resumed or built_for or trainer.is_fixed(key)

    trainer.configuration, step_bytes = _fit_memory(
        trainer, card.network, record.configuration or wanted, fixed
    )
    if trainer.configuration != wanted:
        card = replace(card, patch=trainer.configuration.patch)
        too_large = f"{wanted.batch} patches of {dimensions(wanted.patch)}"
        card.provenance.reasons["memory"] = (
            f"A step on {too_large} would not fit the free memory, or on a GPU the "
            f"{trainer.plan.memory_gb:g} GB of autoseg_plan_and_preprocess --memory."
        )
    torch.manual_seed(request.seed)
    network = build_network(card.network)
    if parent:
        parent.initialise(network, card)
    return Assembly(trainer, card, network, step_bytes)


def _fit_memory(
    trainer: Trainer[Any], spec: NetworkSpec, wanted: Configuration, fixed: Callable[[str], bool]
) -> tuple[Configuration, int]:
    """Sizes within the free memory, and their step's bytes.

    On a GPU they also stay within the planned memory, unless the user has sized the step.
    """
    hardware, memory = trainer.task.hardware, StepMemory(trainer, spec)
    free = min(ranks.gather(hardware.free_bytes()))
    width, usual = (getattr(s, "width", None) for s in (trainer.settings, trainer.settings_type))
    by_user = width != usual or trainer.is_fixed("patch") or trainer.is_fixed("batch")
    planned = (
        math.inf if by_user or hardware.device.type == "cpu" else trainer.plan.memory_gb * 2**30
    )
    limit = USABLE_SHARE * min(free, planned)
    if (bound := memory.at_most(wanted)) < limit:
        return wanted, bound
    sizes, needed = shrink_to_fit(wanted, memory.measure, limit, fixed)
    if needed > free:  # on the host, Linux would kill the process without a word
        raise InputError(
            f"A step on {sizes.batch} patches of {sizes.patch} needs {needed / 2**30:.1f} GB, and "
            f"{hardware.device} has {free / 2**30:.1f} GB free. {USE_LESS_MEMORY}"
        )
    return sizes, needed


def _parent(request: Request, fold: str, roles: Roles, task: Task) -> Parent | None:
    source, run = request.start_from, request.run_folder().resolve()
    if source is None:
        return None
    if source in (run, run / f"fold_{fold}"):
        raise InputError(f"--from {source} is this run's own folder. Keep both with --name.")
    return load_parent(source, request.planned, fold, roles, task.begun_by_0_1)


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
