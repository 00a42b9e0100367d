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

from autoseg import ranks
from autoseg.device import choose_hardware, is_out_of_memory
from autoseg.errors import InputError
from autoseg.evaluation.curves import plot_curves
from autoseg.files import locked
from autoseg.inference.card import ModelCard
from autoseg.inference.choosing import with_default_choices
from autoseg.inference.folder import Model, load_model, save_model, save_weights
from autoseg.inference.layout import CARD, PREVIOUS_STAGE, TEACHER, read_card
from autoseg.inference.validation import validate
from autoseg.progress import log
from autoseg.trainers.assembly import USE_LESS_MEMORY, Assembly, assemble, make_trainer
from autoseg.trainers.data import cascade
from autoseg.trainers.data.feeding import make_feed
from autoseg.trainers.engine import checkpoint, journal
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.engine.loop import Loop
from autoseg.trainers.finishing import Forecast, forecast, training_length
from autoseg.trainers.identity import (
    REPLACEMENT,
    RunRecord,
    holds_run,
    identify,
    new_record,
    start_afresh,
    stored_run,
    take_over,
)
from autoseg.trainers.request import Request
from autoseg.trainers.roles import assign_roles, cases, check_unchanged, facts


class Fold:
    def __init__(self, request: Request, fold: str, started: float | None = None) -> None:
        """`started` is the time.monotonic() from which --time counts."""
        self.started = time.monotonic() if started is None else started
        self.request, self.fold = request, fold
        self.folder = request.run_folder() / f"fold_{fold}"
        self.hardware = choose_hardware(request.device, request.settings.precision)
        self.roles = assign_roles(request.planned, fold, request.labelled)

    def run(self) -> None:
        try:
            with ranks.together(), ExitStack() as stack:
                ranks.on_first(lambda: stack.enter_context(locked(self.folder)))
                ranks.on_first(partial(take_over, self.folder))
                if self.request.validate_again:
                    self._validate_again()
                else:
                    self._complete()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"Training on {self.hardware.device} ran out of memory. {USE_LESS_MEMORY}"
            ) from None

    def _complete(self) -> None:
        """Do whatever is left of the run."""
        identity, overwrite = identify(self.request, self.fold, self.roles), self.request.overwrite
        folder, stored = ranks.on_first(partial(self._find, identity))
        if not (stored and (folder / CARD).exists()):
            record = stored or new_record(identity, self.hardware)
            parts = assemble(
                self.request, self.fold, self.roles, self.hardware, record, bool(stored)
            )
            if not stored:
                sizes, has_teacher = parts.trainer.configuration, parts.trainer.has_teacher
                record = replace(record, configuration=sizes, has_teacher=has_teacher)
                ranks.on_first(partial(start_afresh, folder, record, overwrite))
            ahead = self._train(parts, folder)
            self._validate(ahead.try_mirroring)
        elif "dice" not in read_card(self.folder).scores:
            self._validate(self._forecast(load_model(self.folder)).try_mirroring)
        else:
            ranks.on_first(self._tidy)
            log.info(f"{self.folder} is finished, and is left as it is.")

    def _find(self, identity: dict[str, Any]) -> tuple[Path, RunRecord | None]:
        """Where this run trains, and its record if it has begun. An old run stays meanwhile."""
        beside, overwrite = self.folder / REPLACEMENT, self.request.overwrite
        if overwrite and (stored := stored_run(beside, identity, self._has_teacher, overwrite)):
            return beside, stored
        if holds_run(beside) and not overwrite:
            log.info(f"{beside} is a stopped run. Its command with --overwrite carries it on.")
        stored = stored_run(self.folder, identity, self._has_teacher, overwrite)
        return beside if holds_run(self.folder) and not stored else self.folder, stored

    def _has_teacher(self, record: RunRecord) -> bool:
        return make_trainer(
            self.request, self.roles, self.hardware, record, resumed=True
        ).has_teacher

    def _validate_again(self) -> None:
        self.roles.check_unseen(load_model(self.folder).card.provenance.trained_on, self.folder)
        self._validate(try_mirroring=False)

    def _train(self, parts: Assembly, folder: Path) -> Forecast:
        request, roles, card = self.request, self.roles, parts.card
        previous = []
        if first_stage := request.first_stage(self.fold):
            ranks.on_first(partial(cascade.embed_first_stage, first_stage, folder))
            previous.append(load_model(folder / PREVIOUS_STAGE))
        self._announce(parts)
        feed = make_feed(parts.trainer, card, roles, folder, request.seed, parts.step_bytes)
        ahead = self._forecast(Model(card, [copy.deepcopy(parts.network)], previous))
        learner = Learner(parts.trainer, parts.network, request.seed)
        spent = time.monotonic() - self.started
        length = ranks.on_first(partial(training_length, request.budget, spent, ahead.seconds))
        end = Loop(learner, feed.batches, folder, length, feed.workers, feed.held_out).run()
        parameters = sum(p.numel() for p in parts.network.parameters())
        made = replace(card.provenance, steps=end.step, seconds=end.seconds, parameters=parameters)
        may_mirror = ahead.try_mirroring or not roles.validation
        card = with_default_choices(
            replace(card, provenance=made), facts(roles.labelled), may_mirror
        )
        ranks.on_first(partial(self._save, folder, card, learner))
        return ahead

    def _announce(self, parts: Assembly) -> None:
        request, patch = self.request, "x".join(map(str, parts.card.patch))
        log.info(
            f"{request.trainer} {request.configuration}, fold {self.fold}, for {request.budget} on "
            f"{self.hardware}: {len(self.roles.labelled)} labelled cases, patch {patch}, batch "
            f"{parts.trainer.configuration.batch}."
        )
        for key, reason in parts.card.provenance.reasons.items():
            log.info(f"  {key}: {reason}")

    def _forecast(self, model: Model) -> Forecast:
        return ranks.on_first(
            partial(forecast, model, self.roles, self.request.budget, self.hardware)
        )

    def _save(self, folder: Path, card: ModelCard, learner: Learner) -> None:
        plot_curves(folder / journal.FILE, folder / "curves.png")
        if learner.teacher:
            save_weights(folder / TEACHER, learner.teacher.network)
        save_model(folder, card, learner.network)
        take_over(self.folder)
        log.info(f"Saved {self.folder}, after {card.provenance.steps} steps.")

    def _validate(self, try_mirroring: bool) -> None:
        torch.backends.cudnn.benchmark = False  # it would tune again for each new size of tile
        held_out = cases(self.roles.validation), cases(self.roles.test)
        ranks.on_first(partial(check_unchanged, self.request.planned, {*held_out[0], *held_out[1]}))
        validate(self.folder, *held_out, self.hardware, try_mirroring=try_mirroring)
        ranks.on_first(self._tidy)

    def _tidy(self) -> None:
        """Until this is done, the run counts as stopped."""
        shutil.rmtree(self.folder / cascade.FOLDER, ignore_errors=True)
        (self.folder / checkpoint.FILE).unlink(missing_ok=True)
