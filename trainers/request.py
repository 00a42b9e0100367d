"""What the user asked to train, checked before any work is done."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoseg.errors import InputError
from autoseg.experiment_planning.plan import configuration_name
from autoseg.experiment_planning.planned import Planned
from autoseg.inference.layout import CARD
from autoseg.trainers.base import Trainer
from autoseg.trainers.budget import Budget, read_budget
from autoseg.trainers.registry import find_trainer
from autoseg.trainers.settings import Settings, read_settings


@dataclass(frozen=True, kw_only=True)
class Request:
    planned: Planned
    configuration: str
    trainer: str
    trainer_type: type[Trainer[Any]]
    settings: Settings
    budget: Budget
    seed: int = 0
    device: str | None = None
    labelled: int | None = None
    start_from: Path | None = None
    name: str | None = None
    validate_again: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w.+=-]*", self.name):
            raise InputError(f"--name is {self.name!r}. Use letters, digits and _ . + = - only.")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"--seed is {self.seed}. Give a number from 0 to 2^63 - 1.")
        if self.validate_again and self.overwrite:
            raise InputError("--val keeps a model and --overwrite replaces it. Give one of them.")

    def run_folder(self, configuration: str | None = None) -> Path:
        parts = (self.trainer, configuration or self.configuration, self.name)
        results = self.planned.workspace.results(self.planned.dataset.name)
        return results / "_".join(part for part in parts if part)

    def first_stage(self, fold: str) -> Path | None:
        """For a cascade, the finished model whose masks it refines."""
        previous = self.planned.plan.configurations[self.configuration].previous_stage
        if previous is None:
            return None
        folder = self.run_folder(previous) / f"fold_{fold}"
        if not (folder / CARD).exists():
            raise InputError(
                f"The cascade needs its first stage in {folder}. Run the same command with the "
                f"configuration {previous} first."
            )
        return folder

    def folds(self, fold: int | str) -> list[str]:
        numbered = [str(number) for number in range(len(self.planned.splits))]
        if str(fold) == "cv":
            return numbered
        if str(fold) not in (*numbered, "all"):
            raise InputError(
                f"There is no fold {fold!r}. Choose from: {', '.join(numbered)}, all, cv."
            )
        return [str(fold)]


def make_request(
    planned: Planned,
    configuration: str,
    trainer: str,
    settings: Mapping[str, Any],
    time: str | float | None = None,
    steps: int | None = None,
    **options: Any,
) -> Request:
    """From the words as the user gave them. `options` are the further fields of the request."""
    configuration = configuration_name(configuration)
    name, kind = find_trainer(trainer)
    choices = [
        key
        for key, entry in planned.plan.configurations.items()
        if {key, entry.kind} & set(kind.configurations)
    ]
    if configuration not in choices:
        known = configuration in planned.plan.configurations
        cause = f"{name} does not train" if known else f"The plan of {planned.plan.dataset} has no"
        raise InputError(
            f"{cause} configuration {configuration!r}. With {name}, choose from: "
            f"{', '.join(choices) or 'none; this data set needs another trainer'}."
        )
    return Request(
        planned=planned,
        configuration=configuration,
        trainer=name,
        trainer_type=kind,
        settings=read_settings(kind.settings_type, settings, name),
        budget=read_budget(time, steps, kind.default_budget),
        **options,
    )
