"""A planned data set, as training needs it: checked, and with any edits in effect."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autoseg.datasets.cases import Case, some
from autoseg.datasets.dataset import Dataset, load_dataset
from autoseg.datasets.workspace import Workspace
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.channels import channel_names
from autoseg.experiment_planning.checks import dataset_faults, oversized, undeclared_labels
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.experiment_planning.fingerprint import (
    Fingerprint,
    case_groups,
    declared_channels,
    read_fingerprint,
    survey,
    write_fingerprint,
)
from autoseg.experiment_planning.patients import with_patients
from autoseg.experiment_planning.plan import Configuration, Plan
from autoseg.experiment_planning.plan_file import OPTIONS, PLANS, baseline, read_plan, settle
from autoseg.experiment_planning.ranges import Ranges
from autoseg.experiment_planning.sizing import Sizer
from autoseg.experiment_planning.splits import (
    SPLITS,
    Split,
    Splits,
    read_splits,
    shared_patients,
    split_faults,
)
from autoseg.experiment_planning.workers import Workers
from autoseg.files import locked
from autoseg.progress import log
from autoseg.records import plain
from autoseg.volumes.folders import may_state_units


@dataclass(frozen=True)
class Planned:
    workspace: Workspace
    dataset: Dataset
    fingerprint: Fingerprint
    plan: Plan
    splits: Splits

    @property
    def folder(self) -> Path:
        return self.workspace.preprocessed(self.dataset.name)

    def facts(self, case: Case) -> CaseFacts:
        """Of a case of any kind: its files tell it from another of the same name."""
        groups = zip(case_groups(self.dataset), self.fingerprint.groups(), strict=True)
        return next(
            facts[case.name]
            for cases, facts in groups
            if case.name in cases and cases[case.name].images == case.images
        )

    def ranges(self) -> Ranges:
        """Of all folds, as the plan is, so that no fold's model refuses a scan of another."""
        cases = (*self.fingerprint.cases.values(), *self.fingerprint.unlabelled.values())
        return Ranges.of([facts.traits for facts in cases])

    def median_shape(self, spacing_mm: Sequence[float | None]) -> tuple[int, ...]:
        """Of the labelled cases, resampled and transposed."""
        return tuple(map(round, self.fingerprint.median_shape(self.plan.transpose, spacing_mm)))

    def sized(self, configuration: str, *, residual: bool = False) -> Configuration:
        """The patch, batch and levels that nnU-Net's rules give at a configuration's spacing."""
        plan, planned = self.plan, self.plan.configuration(configuration)
        sizer = Sizer.of(self.fingerprint, plan.transpose, plan.labels, plan.memory_gb)
        sized = sizer.size(planned.spacing_mm, residual=residual)
        return replace(sized, batch_dice=planned.batch_dice, previous_stage=planned.previous_stage)

    def within(self, configuration: str, memory_gb: float) -> "Planned":
        """As if planned for a smaller card, unless a preset or an edit fixes the sizes."""
        plan, sizes = self.plan, ("patch", "batch", "strides", "kernels")
        if memory_gb >= plan.memory_gb or any(plan.is_fixed(configuration, key) for key in sizes):
            return self
        smaller = replace(self, plan=replace(plan, memory_gb=memory_gb))
        sized, as_planned = smaller.sized(configuration), plain(plan.as_planned)
        as_planned["configurations"][configuration] |= {k: plain(getattr(sized, k)) for k in sizes}
        configurations = plan.configurations | {configuration: sized}
        changed = replace(smaller.plan, configurations=configurations, as_planned=as_planned)
        return replace(self, plan=changed)

    def unlabelled_for(self, split: Split) -> list[Case]:
        """The unlabelled scans that may train with `split`: none of a patient who is scored."""
        dataset = self.dataset
        scored = [*split.val, *split.test, *map(dataset.test_key, dataset.test)]
        shared = shared_patients(dataset, dataset.unlabelled, scored)
        return [case for name, case in dataset.unlabelled.items() if name not in shared]


def load_planned(dataset: str | int | Path, root: Path | str | None = None) -> Planned:
    """Each rank may call this by itself. Raw files that have changed are measured again."""
    workspace = Workspace.at(root)
    raw = workspace.find(dataset)
    folder = workspace.preprocessed(raw.name)
    if not ((folder / PLANS).exists() and (folder / SPLITS).exists()):
        raise InputError(
            f"{raw.name} has not been planned: {folder} lacks {PLANS} or {SPLITS}. "
            f"Run autoseg_plan_and_preprocess -d {dataset} first."
        )
    plan = settle(read_plan(folder / PLANS), folder / PLANS)
    splits = read_splits(folder / SPLITS)
    faults: list[str] = []
    data = load_dataset(raw, faults)
    faults += split_faults(splits, data, folder / SPLITS, not faults, patients_found=False)
    stored = read_fingerprint(folder)
    with Workers(declared_channels(data), shared=False) as workers:
        fingerprint = survey(data, stored, workers, faults)
    check_source(workspace, raw, stored, fingerprint)
    _check_voxel_sizes(data, stored, fingerprint)
    if fingerprint != stored:
        # It only saves time, so a read-only folder does without.
        with suppress(OSError), locked(folder, wait=True):
            write_fingerprint(folder, fingerprint)
    fingerprint = fingerprint.as_declared(data)
    raise_faults(faults + dataset_faults(data, fingerprint))
    raise_faults(list(plan_faults(plan, data, fingerprint, folder / PLANS)))
    if unused := data.train.keys() - {n for s in splits for n in (*s.train, *s.val, *s.test)}:
        log.warning(f"No fold in {folder / SPLITS} has {some(unused)}. Plan again to use them.")
    data = with_patients(data, fingerprint)
    return Planned(workspace, data, fingerprint, replace(plan, folds=len(splits)), splits)


def check_source(workspace: Workspace, raw: Path, stored: Fingerprint, found: Fingerprint) -> None:
    """Refuse a second data set of the same name, which would take over the first one's plan,
    cache and results. A copy, as on a node's own disk, is no second one.
    """

    def content(fingerprint: Fingerprint) -> dict[str, tuple[str, str]]:
        return {name: (f.digest, f.label_digest) for name, f in fingerprint.cases.items()}

    source = workspace.source(raw.name)
    if (
        source
        and source.is_dir()
        and not source.samefile(raw)
        and content(stored) != content(found)
    ):
        raise InputError(
            f"{workspace.preprocessed(raw.name)} was planned from {source}, and {raw} holds other "
            "cases under the same name. Rename one folder, use another workspace with --root, or "
            "replace the plan with autoseg_plan_and_preprocess --overwrite."
        )


def _check_voxel_sizes(dataset: Dataset, stored: Fingerprint, found: Fingerprint) -> None:
    """A plan for pixels that counted as 1 mm would shrink scans in microns to nothing."""
    if resized := [
        name
        for name, facts in found.cases.items()
        if name in stored.cases
        and stored.cases[name].spacing_mm != facts.spacing_mm
        and may_state_units(dataset.train[name].images[0])
    ]:
        raise InputError(
            f"The cases {some(resized)} of {dataset.folder} have another voxel size than when they "
            f"were planned. Run autoseg_plan_and_preprocess -d {dataset.name} again."
        )


def plan_faults(
    plan: Plan, dataset: Dataset, fingerprint: Fingerprint, path: Path
) -> Iterator[str]:
    """Where a plan does not suit the data, because either has been edited."""
    again = f"Run autoseg_plan_and_preprocess -d {dataset.name}"
    planned = baseline(plan)
    for key in OPTIONS:
        if (value := getattr(plan, key)) != getattr(planned, key):
            yield f'{path}: "{key}" was set to {value}, which other values follow from. {again}.'
    again += f", with --overwrite if that part of {path.name} was edited."
    names = channel_names(dataset.channel_names, fingerprint)
    if len(plan.channels) != len(names) or tuple(c.name for c in planned.channels) != names:
        yield (
            f'{path}: "channels" has {[channel.name for channel in plan.channels]}, but the data '
            f"set has {list(names)}. {again}"
        )
    pairs = list(fingerprint.paired(dataset))
    declared = dataset.labels
    if declared and (declared != planned.labels or declared.ignore != plan.labels.ignore):
        yield f'The "labels" in {dataset.folder / "dataset.json"} are not those of {path}. {again}'
    else:
        yield from undeclared_labels(pairs, plan.labels, path)
    for name, configuration in plan.configurations.items():
        spacing = configuration.spacing_mm
        for fault in oversized(pairs, plan.transpose, spacing)[:3]:
            yield f'{path}: "configurations.{name}.spacing_mm" is {plain(spacing)}. {fault}'
