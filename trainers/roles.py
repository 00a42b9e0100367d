"""Which cases a fold learns from and which it holds out. The one place that keeps them apart."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.datasets.cases import Case, some
from autoseg.datasets.description import CORRECT_PATIENTS
from autoseg.errors import InputError, raise_faults
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.experiment_planning.fingerprint import declared_channels, survey
from autoseg.experiment_planning.planned import Planned
from autoseg.experiment_planning.splits import Split, without_test_patients
from autoseg.experiment_planning.workers import Workers

Known = tuple[Case, CaseFacts]


@dataclass(frozen=True)
class Roles:
    labelled: list[Known]
    unlabelled: list[Known]
    validation: list[Known]
    test: list[Known]

    def held_out_among(self, digests: Collection[str]) -> list[str]:
        """The validation and test cases whose images have one of these digests."""
        return [c.name for c, facts in (*self.validation, *self.test) if facts.digest in digests]

    def check_unseen(self, trained_on: Collection[str], model: Path) -> None:
        if seen := self.held_out_among(trained_on):
            raise InputError(
                f"{model} was trained on {some(seen)}, which are now held out. Restore the "
                "splits, or train it again with --overwrite."
            )


def assign_roles(planned: Planned, fold: str, keep_labels: int | None) -> Roles:
    dataset = planned.dataset
    known = {name: (case, planned.facts(case)) for name, case in dataset.train.items()}
    if fold == "all":
        tested = {name for split in planned.splits for name in split.test}
        split = Split(train=tuple(known.keys() - tested), val=(), test=tuple(sorted(tested)))
    else:
        split = planned.splits[int(fold)]
    train = sorted(without_test_patients(dataset, split.train))
    if not train:
        raise InputError(
            f"Every training case of fold {fold} shares its scan or its patient with a case in "
            f"{dataset.folder / 'imagesTs'}. Remove those test cases. {CORRECT_PATIENTS}"
        )
    kept = _keep(train, keep_labels)
    if not any(sum(known[name][1].voxels.values()) for name in kept):
        raise InputError(
            f"None of the {len(kept)} labelled training cases of fold {fold} has any foreground. "
            "Use more cases, or other folds."
        )
    unlabelled = [(case, planned.facts(case)) for case in planned.unlabelled_for(split)]
    test = [(case, planned.facts(case)) for case in dataset.test.values() if case.label]
    return Roles(
        [known[name] for name in kept],
        unlabelled + [known[name] for name in sorted(set(train) - set(kept))],
        [known[name] for name in without_test_patients(dataset, split.val)],
        [known[name] for name in split.test] + test,
    )


def check_unchanged(planned: Planned, held_out: Collection[Case]) -> None:
    """Refuse to score files other than those that were checked before training began."""
    dataset, faults = planned.dataset, list[str]()
    train, test = (
        {name: case for name, case in group.items() if case in held_out}
        for group in (dataset.train, dataset.test)
    )
    part = replace(dataset, train=train, unlabelled={}, test=test)
    with Workers(declared_channels(dataset), shared=False) as workers:
        now = survey(part, planned.fingerprint, workers, faults)
    faults += [
        f"The held-out case {case.name} ({case.images[0]} or {case.label}) changed during "
        "training, so it is not scored. The model is saved. Put the file back and run the same "
        "command, or check and score the new one with --val."
        for case, new in now.paired(part)
        if (new.digest, new.label_digest) != ((old := planned.facts(case)).digest, old.label_digest)
    ]
    raise_faults(faults)


def _keep(train: list[str], count: int | None) -> list[str]:
    """The same cases for every trainer and seed, and a smaller count picks from a larger's."""
    if count is None:
        return train
    if not 1 <= count <= len(train):
        raise InputError(f"--labelled is {count}. This fold has {len(train)} training cases.")
    return sorted(train[i] for i in np.random.default_rng(0).permutation(len(train))[:count])


def cases(known: list[Known]) -> list[Case]:
    return [case for case, _ in known]


def facts(known: list[Known]) -> list[CaseFacts]:
    return [case_facts for _, case_facts in known]
