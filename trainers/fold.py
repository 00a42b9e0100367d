"""One fold, from the cache to a validated model folder."""

import copy
import shutil
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autoseg import __version__, ranks
from autoseg.device import choose_hardware
from autoseg.errors import InputError
from autoseg.evaluation.curves import plot_curves
from autoseg.files import file_digest, locked
from autoseg.inference.card import ModelCard, Provenance
from autoseg.inference.folder import Model, load_model, save_model, save_weights
from autoseg.inference.layout import CARD, PREVIOUS_STAGE, TEACHER, WEIGHTS, read_card
from autoseg.inference.validation import validate
from autoseg.networks.registry import build_network
from autoseg.progress import log
from autoseg.records import digest
from autoseg.trainers import cascade, checkpoint, journal
from autoseg.trainers.base import Task, Trainer
from autoseg.trainers.feeding import make_feed
from autoseg.trainers.finetune import Parent, load_parent
from autoseg.trainers.finishing import Forecast, forecast, training_length, with_default_choices
from autoseg.trainers.identity import RunRecord, start_afresh, stored_run
from autoseg.trainers.learner import Learner
from autoseg.trainers.loop import Loop
from autoseg.trainers.request import Request
from autoseg.trainers.roles import Known, assign_roles, cases, facts


class Fold:
    def __init__(self, request: Request, fold: str, started: float | None = None) -> None:
        """`started` is the time.monotonic() from which --time counts."""
        self.started = time.monotonic() if started is None else started
        self.request, self.fold, self.planned = request, fold, request.planned
        self.folder = request.run_folder() / f"fold_{fold}"
        self.hardware = choose_hardware(request.device, request.settings.precision)
        self.roles = assign_roles(self.planned, fold, request.labelled)

    def run(self) -> ModelCard:
        try:
            with ExitStack() as stack:
                ranks.on_first(lambda: stack.enter_context(locked(self.folder)))
                return self._validate_again() if self.request.validate_again else self._complete()
        except torch.OutOfMemoryError:
            raise InputError(
                f"{self.hardware.device} ran out of memory. Free it, or lower --set batch=N or "
                "--set patch=D,H,W, or plan for this card with autoseg_plan_and_preprocess --memory."
            ) from None

    def _complete(self) -> ModelCard:
        """Do whatever is left of the run."""
        identity = self._identity()
        stored = ranks.on_first(partial(stored_run, self.folder, identity, self.request.overwrite))
        if stored and (self.folder / CARD).exists():
            card = read_card(self.folder)
            if "dice" not in card.scores:
                return self._validate(self._forecast(load_model(self.folder)))
            log.info(f"{self.folder} is finished, and is left as it is.")
            return card
        flops = ranks.on_first(lambda: self.hardware.nominal_flops() * ranks.world_size())
        return self._validate(
            self._train(stored or RunRecord(identity=identity, flops=flops), not stored)
        )

    def _validate_again(self) -> ModelCard:
        model = load_model(self.folder)
        held_out = [*self.roles.validation, *self.roles.test]
        if seen := [c.name for c, f in held_out if f.digest in model.card.provenance.trained_on]:
            raise InputError(
                f"{self.folder} was trained on {', '.join(seen[:5])}, which the splits now hold out. "
                "Restore the splits, or train again with --overwrite."
            )
        return self._validate(Forecast(try_mirroring=True, seconds=0))

    def _first_stage(self) -> Path | None:
        previous = self.planned.plan.configurations[self.request.configuration].previous_stage
        if previous is None:
            return None
        folder = self.request.run_folder(previous) / self.folder.name
        if not (folder / CARD).exists():
            raise InputError(
                f"The cascade needs its first stage in {folder}. Run the same command with the "
                f"configuration {previous} first."
            )
        return folder

    def _identity(self) -> dict[str, Any]:
        request, plan, roles = self.request, self.planned.plan, self.roles
        first_stage = self._first_stage()

        def contents(known: list[Known]) -> dict[str, str]:
            return {case.name: digest([f.digest, f.label_digest]) for case, f in known}

        return {
            "length": str(request.budget),
            "--seed": request.seed,
            "--from": request.start_from,
            "setting": request.settings.defining(),
            "plan": {
                "channels": {str(index): channel for index, channel in enumerate(plan.channels)},
                "labels": plan.labels,
                "transpose": plan.transpose,
                "mirror_axes": plan.mirror_axes,
                "preset": plan.preset,
                request.configuration: plan.configurations[request.configuration],
            },
            "first stage": first_stage and file_digest(first_stage / WEIGHTS),
            "training case": contents(roles.labelled),
            "unlabelled case": contents(roles.unlabelled),
            "validation case": contents(roles.validation),
        }

    def _train(self, record: RunRecord, afresh: bool) -> Forecast:
        request, roles = self.request, self.roles
        task = Task(
            self.planned,
            request.configuration,
            tuple(case.name for case in cases(roles.labelled)),
            len(roles.unlabelled),
            request.budget,
            self.hardware,
            record.flops,
        )
        trainer = request.trainer_type(task, request.settings)
        parent = self._parent()
        card = self._card(trainer, parent)
        torch.manual_seed(request.seed)
        network = build_network(card.network)
        if parent:
            parent.initialise(network, card)
        if afresh:
            ranks.on_first(partial(start_afresh, self.folder, record))
        if first_stage := self._first_stage():
            ranks.on_first(partial(cascade.embed_first_stage, first_stage, self.folder))
        self._announce(trainer, card)
        began = time.monotonic()
        feed = make_feed(trainer, card, roles, self.folder, request.seed)
        caching = time.monotonic() - began
        previous = [load_model(self.folder / PREVIOUS_STAGE)] if card.cascade else []
        ahead = self._forecast(Model(card, [copy.deepcopy(network)], previous))
        learner = Learner(trainer, network, request.seed)
        spent = time.monotonic() - self.started
        length = ranks.on_first(
            lambda: training_length(request.budget, spent, caching, ahead.seconds)
        )
        end = Loop(learner, feed.batches, self.folder, length, feed.workers, feed.held_out).run()
        parameters = sum(p.numel() for p in network.parameters())
        made = replace(card.provenance, steps=end.step, seconds=end.seconds, parameters=parameters)
        may_mirror = ahead.try_mirroring or not roles.validation
        card = with_default_choices(
            replace(card, provenance=made), facts(roles.labelled), may_mirror
        )
        ranks.on_first(partial(self._save, card, learner))
        return ahead

    def _parent(self) -> Parent | None:
        source = self.request.start_from
        if source is None:
            return None
        if source in (self.folder.resolve(), self.folder.parent.resolve()):
            raise InputError(f"--from {source} is this run's own folder. Keep both with --name.")
        return load_parent(source, self.planned.plan.dataset, self.fold, self.roles)

    def _card(self, trainer: Trainer[Any], parent: Parent | None) -> ModelCard:
        request, plan, configuration = self.request, self.planned.plan, trainer.configuration
        used = self.roles.labelled + (self.roles.unlabelled if trainer.teacher_decay() else [])
        seen = {f.digest for f in facts(used)}
        first_stage = self._first_stage()
        for earlier in (parent and parent.card, first_stage and read_card(first_stage)):
            seen |= set(earlier.provenance.trained_on if earlier else ())
        card = ModelCard(
            labels=plan.labels,
            preprocessing=plan.preprocessing(configuration),
            patch=configuration.patch,
            mirror_axes=plan.mirror_axes,
            network=trainer.network(),
            cascade=first_stage is not None,
            provenance=Provenance(
                version=__version__,
                dataset=plan.dataset,
                trainer=request.trainer,
                configuration=request.configuration,
                fold=self.fold,
                seed=request.seed,
                settings=request.settings.defining() | {"length": str(request.budget)},
                reasons={"from": f"Fine-tuned from {parent.source.name}, whose network it keeps."}
                if parent
                else trainer.reasons,
                data_digest=digest([(f.digest, f.label_digest) for f in facts(used)]),
                trained_on=tuple(sorted(seen)),
            ),
            **trainer.tiling(),
        )
        return parent.adapt(card, trainer) if parent else card

    def _announce(self, trainer: Trainer[Any], card: ModelCard) -> None:
        log.info(
            f"{self.request.trainer} {self.request.configuration}, fold {self.fold}, for "
            f"{self.request.budget} on {self.hardware}: {len(self.roles.labelled)} labelled cases, "
            f"patch {'x'.join(map(str, card.patch))}, batch {trainer.configuration.batch}."
        )
        for key, reason in card.provenance.reasons.items():
            log.info(f"  {key}: {reason}")

    def _forecast(self, model: Model) -> Forecast:
        return ranks.on_first(
            lambda: forecast(model, self.roles, self.request.budget, self.hardware)
        )

    def _save(self, card: ModelCard, learner: Learner) -> None:
        plot_curves(self.folder / journal.FILE, self.folder / "curves.png")
        if learner.teacher:
            save_weights(self.folder / TEACHER, learner.teacher.network)
        save_model(self.folder, card, learner.network)

    def _validate(self, ahead: Forecast) -> ModelCard:
        ranks.on_first(self._tidy)
        card = validate(
            self.folder,
            cases(self.roles.validation),
            cases(self.roles.test),
            self.hardware,
            try_mirroring=ahead.try_mirroring,
        )
        log.info(f"Saved {self.folder}, after {card.provenance.steps} steps.")
        return card

    def _tidy(self) -> None:
        (self.folder / checkpoint.FILE).unlink(missing_ok=True)
        shutil.rmtree(self.folder / cascade.FOLDER, ignore_errors=True)
