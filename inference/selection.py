"""Which of a workspace's models to predict with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from autoseg.datasets.workspace import Workspace
from autoseg.errors import InputError
from autoseg.experiment_planning.plan import configuration_name
from autoseg.files import file_digest
from autoseg.inference.card import Choices
from autoseg.inference.layout import CARD, Folds, finished_folds, read_card
from autoseg.progress import log
from autoseg.records import Record, digest, read_record, write_json

BEST = "best.json"


@dataclass(frozen=True, kw_only=True)
class Best(Record):
    """The model or ensemble that a comparison chose."""

    format_version: Literal[1] = 1
    runs: tuple[str, ...]  # folders beside this file
    choices: Choices | None  # None: the models' own
    compared: str  # a digest of every model that was there


@dataclass(frozen=True)
class Selection:
    runs: Sequence[Path]
    choices: Choices | None
    reason: str


def record_best(results_folder: Path, runs: Sequence[Path | str], choices: Choices | None) -> None:
    """Make `runs`, the folders of folds in one data set's results, the default for prediction."""
    names = tuple(Path(run).name for run in runs)
    best = Best(runs=names, choices=choices, compared=_state(results_folder))
    write_json(results_folder / BEST, best)


def select(
    workspace: Workspace,
    dataset: str | int | Path | None = None,
    configuration: str | None = None,
    trainer: str | None = None,
    name: str | None = None,
    folds: Folds = None,
) -> Selection:
    """The only run that fits, else the one that a comparison recorded, else the best validated."""
    where = workspace.root / "results"
    if dataset is not None:
        where = workspace.results(workspace.name_of(dataset))
    every = sorted(filter(finished_folds, where.glob("*/*" if dataset is None else "*")))
    if not every:
        raise InputError(
            f"There is no finished model in {where}. Train one with autoseg_train, name a model "
            "folder with -m, or name another workspace with --root."
        )
    runs = [run for run in every if _fits(run, configuration, trainer, name, folds)]
    if not runs:
        raise InputError(f"No finished model fits those options. Choose from:{_listing(every)}")
    if len({run.parent for run in runs}) > 1:
        raise InputError(f"There are models of several data sets. Choose with -d:{_listing(runs)}")
    if len(runs) == 1:
        return Selection(runs, None, "the only model" + ("" if runs == every else " that fits"))
    if not any((configuration, trainer, name, folds)) and (recorded := _recorded(runs[0].parent)):
        return recorded
    return _best_validated(runs)


def _fits(
    run: Path,
    configuration: str | None,
    trainer: str | None,
    name: str | None,
    folds: Folds,
) -> bool:
    made = read_card(finished_folds(run)[0]).provenance
    return (
        (configuration is None or configuration_name(configuration) == made.configuration)
        and (trainer is None or trainer_key(trainer) == trainer_key(made.trainer))
        and (name is None or run.name.endswith(f"_{made.configuration}_{name}"))
        and all((run / f"fold_{fold}" / CARD).exists() for fold in folds or ())
    )


def trainer_key(name: str) -> str:
    return name.casefold().removesuffix("trainer")


def _state(results: Path) -> str:
    cards = sorted(results.glob(f"*/fold_*/{CARD}"))
    return digest({path.relative_to(results).as_posix(): file_digest(path) for path in cards})


def _recorded(results: Path) -> Selection | None:
    if not (results / BEST).exists():
        return None
    best = read_record(Best, results / BEST)
    if best.compared != _state(results):
        log.info(f"The models have changed since autoseg_compare wrote {results / BEST}.")
        return None
    runs = [results / Path(name).name for name in best.runs]
    return Selection(runs, best.choices, "as autoseg_compare chose")


def _best_validated(runs: Sequence[Path]) -> Selection:
    """Folds differ in difficulty, so runs are ranked only on the folds that all of them have."""
    scores = {run: found for run in runs if (found := _dice_by_fold(run))}
    shared = set.intersection(*map(set, scores.values())) if scores else set()
    if not shared:
        raise InputError(
            "These models were not validated on a common fold, so none is known to be the best. "
            f"Choose one with -m:{_listing(runs)}"
        )
    means = {run: fmean(dice[fold] for fold in shared) for run, dice in scores.items()}
    best = max(means, key=means.__getitem__)
    on = ", ".join(sorted(shared))
    return Selection([best], None, f"the best of {len(means)} with Dice {means[best]:.4f} on {on}")


def _dice_by_fold(run: Path) -> dict[str, float]:
    scores = {fold.name: read_card(fold).scores.get("dice") for fold in finished_folds(run)}
    return {fold: dice for fold, dice in scores.items() if dice is not None}


def _listing(runs: Sequence[Path]) -> str:
    return "".join(f"\n  {r} ({', '.join(f.name for f in finished_folds(r))})" for r in runs)
