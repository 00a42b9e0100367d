"""`reproduce`, the function behind autoseg_reproduce: train what a table lacks, then write it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autoseg.datasets.workspace import Workspace
from autoseg.errors import InputError
from autoseg.evaluation.standings_report import Comparison
from autoseg.experiment_planning.plan_file import PLANS
from autoseg.experiment_planning.planned import Planned, load_planned
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.inference.comparison import comparison_folder, held_out, on_other, publish
from autoseg.inference.comparison_runs import Run
from autoseg.inference.comparison_transfer import check_same_labels
from autoseg.progress import log
from autoseg.trainers.experiments import PAPERS, Method, read_experiment
from autoseg.trainers.request import make_request
from autoseg.trainers.run import Trained, train


def reproduce(
    table: str,
    dataset: str | int | Path,
    *,
    on: str | int | Path | None = None,
    root: str | Path | None = None,
    time: str | float | None = None,
    steps: int | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    name: str | None = None,
    overwrite: bool = False,
    experiments: str | Path | None = None,
) -> Comparison:
    """Train every fold of every method in `table`, and compare them. A second call carries on.

    `on` is the second data set of a generalisation table. `experiments` is a file in place of the
    papers' list. The other options go to each method's `train`.
    """
    experiment, methods = read_experiment(table, Path(experiments or PAPERS))
    if (on is not None) != (experiment.scored_on == "other"):
        step = "Name the second with --on" if on is None else "Leave out --on"
        raise InputError(
            f"{table} takes {'two data sets' if on is None else 'one data set'}. {step}."
        )
    methods = {title: _adapted(title, m, settings or {}, name) for title, m in methods.items()}
    notes: list[str] = []
    planned = _prepare(dataset, root, experiment.preset, methods, notes)
    trains = partial(
        train, root=root, time=time, steps=steps, seed=seed, device=device, overwrite=overwrite
    )
    if on is not None:
        other = _prepare(on, root, experiment.other_preset, methods, notes)
        if other.dataset.name == planned.dataset.name:
            raise InputError(f"-d and --on are both {other.dataset.name}. Name two data sets.")
        check_same_labels(planned.dataset.name, planned.plan.labels, other)
        contests = [
            on_other(_train_all(source, methods, trains), source, target, device)
            for source, target in ((planned, other), (other, planned))
        ]
    else:
        runs = _train_all(planned, methods, trains)
        parts = dict.fromkeys([experiment.scored_on, "validation", "test"])
        contests = [contest for part in parts if (contest := held_out(runs, planned, part))]
    if time or steps or settings:
        notes.append("The length or the settings were changed from the methods' own.")
    folder = comparison_folder(planned) / _joined(table, name)
    title = f"{planned.dataset.name}, in the form of {experiment.title}"
    return publish(title, folder, contests, notes, experiment.metrics)


def _adapted(title: str, method: Method, settings: Mapping[str, Any], name: str | None) -> Method:
    if fixed := sorted(method.settings.keys() & settings.keys()):
        raise InputError(
            f"{', '.join(fixed)} is part of what makes the method {title!r}. Leave it out of --set."
        )
    merged = {**method.settings, **settings}
    return replace(method, settings=merged, name=_joined(method.name, name) or None)


def _joined(*parts: str | None) -> str:
    return "_".join(filter(None, parts))


def _prepare(
    dataset: str | int | Path,
    root: str | Path | None,
    preset: str | None,
    methods: Mapping[str, Method],
    notes: list[str],
) -> Planned:
    """An existing plan is kept. Every method is checked now, not after days of training."""
    workspace = Workspace.at(root)
    if not (workspace.preprocessed(workspace.find(dataset).name) / PLANS).exists():
        plan_and_preprocess(dataset, root=root, preset=preset)
    planned = load_planned(dataset, root)
    if preset not in (None, planned.plan.preset):
        notes.append(f"{planned.dataset.name} keeps its own plan, without the preset {preset}.")
        log.info(notes[-1])
    for method in methods.values():
        make_request(planned, **vars(method))
    return planned


def _train_all(
    planned: Planned, methods: Mapping[str, Method], trains: Callable[..., Trained]
) -> list[Run]:
    runs = []
    for number, (title, method) in enumerate(methods.items(), 1):
        log.info(f"{planned.dataset.name}: method {number} of {len(methods)}, {title}")
        trained = trains(planned.dataset.folder, fold="cv", **vars(method))
        runs.append(Run.read(title, trained.folder))
    return runs
