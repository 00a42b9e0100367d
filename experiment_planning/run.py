"""Check a raw data set, plan for it and fill the cache."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autoseg import ranks
from autoseg.datasets.dataset import Dataset, load_dataset
from autoseg.datasets.workspace import Workspace
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.cache import fill_cache, remove_outdated
from autoseg.experiment_planning.checks import dataset_faults, oversized, preset_faults
from autoseg.experiment_planning.fingerprint import (
    Fingerprint,
    declared_channels,
    read_fingerprint,
    survey,
    write_fingerprint,
)
from autoseg.experiment_planning.plan import Plan, dimensions
from autoseg.experiment_planning.plan_file import PLANS, read_plan, settle, write_plan
from autoseg.experiment_planning.planned import Planned, plan_faults
from autoseg.experiment_planning.planner import Options, choose_transpose, make_plan
from autoseg.experiment_planning.presets import find_preset
from autoseg.experiment_planning.replanning import (
    carry_over,
    check_trained_folds,
    choose_options,
    choose_splits,
)
from autoseg.experiment_planning.report import REPORT, write_report
from autoseg.experiment_planning.scans import KEPT_BYTES
from autoseg.experiment_planning.sizing import target_spacing
from autoseg.experiment_planning.splits import SPLITS, split_faults, write_splits
from autoseg.experiment_planning.workers import Workers, held
from autoseg.progress import log
from autoseg.records import digest

MEMORY_GB = (0.1, 1024)


def plan_and_preprocess(
    dataset: str | int | Path,
    *,
    root: Path | str | None = None,
    folds: int | None = None,
    memory_gb: float | None = None,
    preset: str | None = None,
    configurations: Sequence[str] | None = None,
    overwrite: bool = False,
) -> Plan:
    """Write plans.json, splits.json and report.html, and cache `configurations`.

    Those default to 3d, or to 2d for single slices. `folds`, `memory_gb` and `preset` default to
    what an earlier plan was given. `overwrite` forgets that plan, and any edits of it or of the
    splits, and lets the folds change under trained models.
    """
    _check_arguments(folds, memory_gb, preset)
    workspace = Workspace.at(root)
    faults: list[str] = []
    data = load_dataset(workspace.find(dataset), faults)
    folder = workspace.preprocessed(data.name)
    workers = Workers(declared_channels(data), shared=True, room=KEPT_BYTES)
    with held(folder, wait=False), workers:
        earlier = read_plan(folder / PLANS) if (folder / PLANS).exists() and not overwrite else None
        options = choose_options(earlier, folder / PLANS, folds, memory_gb, preset)
        known = ranks.on_first(lambda: read_fingerprint(folder))
        fingerprint = survey(data, known, workers, faults)
        planned = ranks.on_first(
            lambda: _plan(workspace, data, fingerprint, earlier, options, overwrite, faults)
        )
        plan = planned.plan
        names = configurations or [
            "3d" if "3d" in plan.configurations else next(iter(plan.configurations))
        ]
        wanted = dict.fromkeys(plan.preprocessing(plan.configuration(name)) for name in names)
        ranks.on_first(lambda: _tidy_and_report(planned))
        for preprocessing in wanted:
            cases = [*data.train.values(), *data.unlabelled.values()]
            fill_cache(planned, preprocessing, cases, workers)
    _announce(planned)
    return plan


def _check_arguments(folds: int | None, memory_gb: float | None, preset: str | None) -> None:
    if folds is not None and folds < 2:
        raise InputError(
            f"--folds is {folds}, but must be at least 2. To use every case, train the fold `all`."
        )
    if memory_gb is not None and not MEMORY_GB[0] <= memory_gb <= MEMORY_GB[1]:
        raise InputError(f"--memory is {memory_gb:g}. Give {MEMORY_GB[0]} to {MEMORY_GB[1]} GB.")
    if preset is not None:
        find_preset(preset)


def _plan(
    workspace: Workspace,
    dataset: Dataset,
    fingerprint: Fingerprint,
    earlier: Plan | None,
    options: Options,
    overwrite: bool,
    faults: list[str],
) -> Planned:
    """Nothing is written unless all is well, and all that is not is named at once."""
    folder = workspace.preprocessed(dataset.name)
    complete = len(fingerprint.cases) == len(dataset.train) and not faults
    faults = faults + dataset_faults(dataset, fingerprint)
    if fingerprint.cases:
        transpose, (spacing, _) = choose_transpose(fingerprint), target_spacing(fingerprint)
        pairs = list(fingerprint.paired(dataset))
        faults += oversized(pairs, transpose, [spacing[axis] for axis in transpose])
    try:
        splits, source, reason = choose_splits(
            dataset, folder / SPLITS, earlier, options, overwrite
        )
        faults += split_faults(splits, dataset, source, complete)
    except InputError as error:
        faults.append(str(error))
    raise_faults(faults)
    if options.preset:
        raise_faults(list(preset_faults(dataset, fingerprint, options.preset)))
    if not overwrite:
        check_trained_folds(splits, folder / SPLITS, workspace.results(dataset.name))

    fresh = make_plan(dataset, fingerprint, options)
    by_hand = source == folder / SPLITS
    fresh = replace(
        fresh,
        folds=len(splits),
        reasons=fresh.reasons | {"folds": reason},
        asked=tuple(key for key in ("folds", "transpose") if getattr(options, key)),
        splits_digest="" if by_hand else digest(splits),
    )
    stored = carry_over(earlier, fresh, folder / PLANS)
    plan = settle(stored, folder / PLANS)
    raise_faults(list(plan_faults(plan, dataset, fingerprint, folder / PLANS)))
    write_fingerprint(folder, fingerprint)
    if not by_hand:
        write_splits(folder / SPLITS, splits)
    write_plan(folder / PLANS, stored)
    return Planned(workspace, dataset, fingerprint, plan, splits)


def _tidy_and_report(planned: Planned) -> None:
    plan = planned.plan
    remove_outdated(planned, [plan.preprocessing(c) for c in plan.configurations.values()])
    write_report(planned)


def _announce(planned: Planned) -> None:
    plan, dataset = planned.plan, planned.dataset
    log.info(
        f"{dataset.name}: {len(dataset.train)} labelled and {len(dataset.unlabelled)} unlabelled "
        f"cases; {plan.reasons['folds']}."
    )
    for name, configuration in plan.configurations.items():
        log.info(
            f"  {name}: spacing {dimensions(configuration.spacing_mm)} mm, "
            f"patch {dimensions(configuration.patch)}, batch {configuration.batch}"
        )
    log.info(f"The plan and its reasons: {planned.folder / REPORT}")
