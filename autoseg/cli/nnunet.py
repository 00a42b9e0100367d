"""The names in nnU-Net's command lines, and what they stand for here."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from autoseg.datasets.cases import some
from autoseg.datasets.workspace import Workspace, matching_folders
from autoseg.errors import InputError
from autoseg.experiment_planning.plan import configuration_name
from autoseg.inference.layout import Folds, finished_folds
from autoseg.inference.selection import select

DEFAULT_TRAINER, DEFAULT_PLANS = "nnUNetTrainer", "nnUNetPlans"
PLANS = {
    DEFAULT_PLANS: None,
    "nnUNetResEncUNetMPlans": "ResEncM",
    "nnUNetResEncUNetLPlans": "ResEncL",
    "nnUNetResEncUNetXLPlans": "ResEncXL",
}
VARIANT = re.compile(r"nnUNetTrainer(?:_([0-9]+)epochs?)?(?:_?(NoMirroring))?")
CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres", "3d_cascade_fullres")
STEPS_AN_EPOCH = 250


@dataclass(frozen=True)
class Recipe:
    """The options of autoseg_train that a trainer and plans amount to."""

    trainer: str
    name: str | None  # keeps variants apart, as nnU-Net's folder names do
    steps: int | None
    settings: dict[str, bool]

    @classmethod
    def of(cls, trainer: str | None, plans: str | None) -> "Recipe":
        """A trainer that is no variant of nnU-Net's is taken for one of autoseg's, or a plug-in."""
        trainer, plans = trainer or DEFAULT_TRAINER, plans or DEFAULT_PLANS
        if plans not in PLANS:
            raise InputError(
                f"There are no plans {plans}. Choose -p from {', '.join(PLANS)}, or edit the data "
                "set's plans.json."
            )
        epochs = unmirrored = None
        if variant := VARIANT.fullmatch(trainer):
            trainer, (epochs, unmirrored) = "nnUNet", variant.groups()
        name = "_".join(filter(None, [epochs and f"{epochs}epochs", unmirrored, PLANS[plans]]))
        settings = {"residual": True} if PLANS[plans] else {}
        settings |= {"mirror": False} if unmirrored else {}
        steps = int(epochs) * STEPS_AN_EPOCH if epochs else None
        return cls(trainer, name or None, steps, settings)


def find_runs(
    root: str | None,
    dataset: str,
    configurations: Sequence[str],
    trainers: Sequence[str | None],
    plans: Sequence[str | None],
) -> list[Path]:
    """The finished runs that autoseg_train made of these words, which default to nnU-Net's."""
    workspace = Workspace.at(root)
    results = workspace.results(workspace.name_of(dataset))
    recipes = [Recipe.of(*words) for words in product(trainers or [None], plans or [None])]
    names = [
        "_".join(filter(None, [recipe.trainer, configuration_name(configuration), recipe.name]))
        for recipe, configuration in product(recipes, configurations or CONFIGURATIONS)
    ]
    if runs := [results / name for name in names if finished_folds(results / name)]:
        return runs
    raise InputError(f"{results} has no finished run {some(names)}. Correct -c, -tr and -p.")


def find_model(
    root: str | None,
    dataset: str,
    configuration: str,
    trainer: str | None,
    plans: str | None,
    folds: Folds,
) -> Path | None:
    """The run that autoseg_train made of these words, else nnU-Net's own model.

    None leaves the choice among the workspace's runs, which go first, to `predict`.
    """
    workspace = Workspace.at(root)
    with suppress(InputError):
        if plans is None and select(workspace, dataset, configuration, trainer, folds=folds):
            return None
    with suppress(InputError):
        return find_runs(root, dataset, [configuration], [trainer], [plans])[0]
    results = os.environ.get("nnUNet_results")  # noqa: SIM112 (nnU-Net's spelling)
    places = matching_folders(Path(results), dataset) if results else []
    models = sorted(model for place in places for model in place.glob("*__*__*"))
    wanted = f"{trainer or DEFAULT_TRAINER}__{plans or DEFAULT_PLANS}__{configuration}"
    if len(found := [model for model in models if model.name == wanted]) == 1:
        return found[0]
    if plans is None and not models:
        return None
    raise InputError(
        f"Neither {workspace.root} nor nnUNet_results ({results or 'not set'}) has one model "
        f"{wanted} of the data set {dataset}. Correct -d, -c, -tr and -p, or name a folder with -m."
        + "".join(f"\n  {model}" for model in models)
    )
