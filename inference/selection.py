"""Which of a workspace's models to predict with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from autoseg.datasets.workspace import Workspace
from autoseg.errors import InputError
from autoseg.evaluation.scores import METRICS_FILE, read_scores
from autoseg.evaluation.summary import by_case, mean_dice
from autoseg.experiment_planning.plan import configuration_name
from autoseg.files import file_digest
from autoseg.inference.card import Choices
from autoseg.inference.layout import CARD, Folds, default_folds, finished_folds, read_card
from autoseg.progress import log
from autoseg.records import Record, digest, read_record, write_json

BEST = "best.json"
FAR_LONGER = 3  # times the training time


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
    """Of the runs that fit: what a comparison recorded, else the only one, else the best."""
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
    if not folds and (recorded := _recorded(runs[0].parent)) and {*recorded.runs} <= {*runs}:
        return recorded
    if len(runs) == 1:
        return Selection(runs, None, "the only model" + ("" if runs == every else " that fits"))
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
    """Cases differ in difficulty, so runs are ranked only on the cases that all of them have."""
    scores = {run: found for run in runs if (found := _dice_by_case(run))}
    shared = set.intersection(*map(set, scores.values())) if scores else set()
    if not shared:
        raise InputError(
            "These models were not validated on a common fold or case, so none is known to be the "
            f"best. Choose one with -m:{_listing(runs)}"
        )
    means = {run: mean_dice(dice[case] for case in shared) for run, dice in scores.items()}
    best = max(means, key=means.__getitem__)
    # No score speaks for a fold_all, so a short trial of another run would hide it.
    cards = {run: read_card(default_folds(run)[0]) for run in runs}
    unscored = [run for run in runs if cards[run].scores.get("dice") is None]
    longest = max([best, *unscored], key=lambda run: cards[run].provenance.seconds)
    if cards[longest].provenance.seconds > FAR_LONGER * cards[best].provenance.seconds:
        return Selection([longest], None, f"not validated, but trained far longer than {best.name}")
    return Selection([best], None, f"the best of {len(means)}, with Dice {means[best]:.4f}")


def _dice_by_case(run: Path) -> dict[str, np.ndarray]:
    """Of each structure. A fold that was copied without its validation/ counts as one case."""
    found = {}
    for fold in finished_folds(run):
        if (dice := read_card(fold).scores.get("dice")) is None:
            continue
        if (path := fold / "validation" / METRICS_FILE).exists():
            for case, scores in by_case(read_scores(path)).items():
                found[case] = np.array([score.dice for score in scores])
        else:
            found[fold.name] = np.array([dice])
    return found


def _listing(runs: Sequence[Path]) -> str:
    return "".join(f"\n  {r} ({', '.join(f.name for f in finished_folds(r))})" for r in runs)
