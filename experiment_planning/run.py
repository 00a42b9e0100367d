"""Check a raw data set, plan for it and fill the cache."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from autoseg.experiment_planning.patients import patient_notes, with_patients
from autoseg.experiment_planning.plan import (
    LEAST_MEMORY_GB,
    MOST_MEMORY_GB,
    Plan,
    Preprocessing,
    dimensions,
)
from autoseg.experiment_planning.plan_file import PLANS, read_plan, settle, write_plan
from autoseg.experiment_planning.planned import Planned, check_source, plan_faults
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
from autoseg.experiment_planning.splits import SPLITS, Splits, split_faults, write_splits
from autoseg.experiment_planning.workers import Workers, held
from autoseg.progress import log
from autoseg.records import digest
from autoseg.volumes.folders import visible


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
    with held(folder, wait=False), _removed_if_empty(folder), workers:
        earlier = read_plan(folder / PLANS) if (folder / PLANS).exists() and not overwrite else None
        options = choose_options(earlier, folder / PLANS, folds, memory_gb, preset)
        known = ranks.on_first(lambda: read_fingerprint(folder))
        fingerprint = survey(data, known, workers, faults)
        if not overwrite:
            ranks.on_first(lambda: check_source(workspace, data.folder, known, fingerprint))
        for note in patient_notes(data, fingerprint):
            log.info(note)
        job = _Job(workspace, data, fingerprint, earlier, options, configurations, overwrite)
        planned = ranks.on_first(lambda: job.plan(faults))
        cases = [*data.train.values(), *data.unlabelled.values()]
        for preprocessing in job.wanted(planned.plan):
            fill_cache(planned, preprocessing, cases, workers)
    _announce(planned)
    return planned.plan


def _check_arguments(folds: int | None, memory_gb: float | None, preset: str | None) -> None:
    if folds is not None and folds < 2:
        raise InputError(
            f"--folds is {folds}, but must be at least 2. To use every case, train the fold `all`."
        )
    if memory_gb is not None and not LEAST_MEMORY_GB <= memory_gb <= MOST_MEMORY_GB:
        raise InputError(
            f"--memory is {memory_gb:g}. Give {LEAST_MEMORY_GB} to {MOST_MEMORY_GB} GB."
        )
    if preset is not None:
        find_preset(preset)


@contextmanager
def _removed_if_empty(folder: Path) -> Iterator[None]:
    """A data set that is refused leaves no folder behind."""
    try:
        yield
    except InputError:
        if ranks.rank() == 0 and not visible(folder):
            shutil.rmtree(folder, ignore_errors=True)
        raise


@dataclass(frozen=True)
class _Job:
    workspace: Workspace
    dataset: Dataset
    fingerprint: Fingerprint
    earlier: Plan | None
    options: Options
    configurations: Sequence[str] | None
    overwrite: bool

    @property
    def folder(self) -> Path:
        return self.workspace.preprocessed(self.dataset.name)

    def wanted(self, plan: Plan) -> list[Preprocessing]:
        default = "3d" if "3d" in plan.configurations else next(iter(plan.configurations))
        names = self.configurations or [default]
        # nnU-Net's command lines list 3d_lowres whether or not the scans are large enough for it.
        names = [n for n in names if n != "3d_lowres" or n in plan.configurations] or names
        return [plan.preprocessing(plan.configuration(name)) for name in names]

    def plan(self, faults: list[str]) -> Planned:
        """Decide everything, and write it only once all of it holds."""
        fingerprint, path = self.fingerprint.as_declared(self.dataset), self.folder / PLANS
        dataset = with_patients(self.dataset, fingerprint)
        splits, by_hand, reason = self._checked_splits(dataset, fingerprint, faults)
        if self.options.preset:
            raise_faults(list(preset_faults(dataset, fingerprint, self.options.preset)))
        results = self.workspace.results(dataset.name)
        if not self.overwrite:
            check_trained_folds(splits, self.folder / SPLITS, results)
        fresh = make_plan(dataset, fingerprint, self.options)
        fresh = replace(
            fresh,
            folds=len(splits),
            reasons=fresh.reasons | {"folds": reason},
            splits_digest="" if by_hand else digest(splits),
        )
        stored = carry_over(self.earlier, fresh, path, results)
        plan = settle(stored, path)
        raise_faults(list(plan_faults(plan, dataset, fingerprint, path)))
        self.wanted(plan)

        write_fingerprint(self.folder, self.fingerprint)
        if not by_hand:
            write_splits(self.folder / SPLITS, splits)
        write_plan(path, stored)
        self.workspace.record_source(dataset.folder)
        planned = Planned(self.workspace, dataset, fingerprint, plan, splits)
        remove_outdated(planned, [plan.preprocessing(c) for c in plan.configurations.values()])
        write_report(planned)
        return planned

    def _checked_splits(
        self, dataset: Dataset, fingerprint: Fingerprint, found: list[str]
    ) -> tuple[Splits, bool, str]:
        """The splits, whether they are a user's, and the reason. Else every fault there is.

        `dataset` also has the patients that were not declared.
        """
        path = self.folder / SPLITS
        if not fingerprint.cases:
            raise_faults(found)
        transpose, (spacing, _) = choose_transpose(fingerprint), target_spacing(fingerprint)
        pairs = list(fingerprint.paired(dataset))
        faults = found + dataset_faults(self.dataset, fingerprint)
        faults += oversized(pairs, transpose, [spacing[axis] for axis in transpose])
        try:
            splits, source, reason = choose_splits(
                dataset, path, self.earlier, self.options, self.overwrite
            )
            faults += split_faults(splits, dataset, source, complete=not found)
        except InputError as error:
            faults.append(str(error))
        raise_faults(faults)
        return splits, source == path, reason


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
