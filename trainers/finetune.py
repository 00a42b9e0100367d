"""Starting from a trained model, ours or nnU-Net's, with the same classes or others."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.datasets.cases import some
from autoseg.errors import InputError
from autoseg.experiment_planning.channels import foreground_intensities
from autoseg.experiment_planning.fingerprint import Fingerprint
from autoseg.experiment_planning.plan import Configuration
from autoseg.experiment_planning.planned import Planned
from autoseg.experiment_planning.ranges import why_unlike
from autoseg.experiment_planning.splits import shared_patients
from autoseg.inference import nnunet
from autoseg.inference.card import ModelCard
from autoseg.inference.folder import load_model
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.registry import sketch_network
from autoseg.trainers.base import Trainer
from autoseg.trainers.roles import Roles, cases

MOST_CLIPPED = 0.02  # of the foreground: twice what a window clips of its own


@dataclass(frozen=True)
class Parent:
    source: Path
    card: ModelCard
    network: Network
    unfit: frozenset[int]  # the channels whose normalisation does not suit the new cases

    def adapt(self, card: ModelCard, trainer: Trainer[Any]) -> ModelCard:
        """`card` with the parent's network, and the input that its weights expect."""
        own = self.card
        if _input(own) != _input(card):
            raise InputError(
                f"{self.source} takes {_input(own)}, but this run has {_input(card)}. Start from a "
                "model with the same channels and kind of configuration."
            )
        if trainer.staged and _kind(own) != _kind(card):
            raise InputError(
                f"{self.source} is a {_kind(own)}, and this run trains only a {_kind(card)}. "
                "Fine-tune it with the settings that made it, or with another trainer."
            )
        if trainer.settings.patch not in (None, own.patch):
            raise InputError(
                f"{self.source} fixes the patch at {own.patch}. Leave out --set patch."
            )
        channels = list(card.preprocessing.channels)
        for index, old in enumerate(own.preprocessing.channels):
            if old.name.casefold() == channels[index].name.casefold() and index not in self.unfit:
                channels[index] = old
        arguments = own.network.arguments | {"out_channels": card.labels.outputs}
        if arguments.get("binary"):
            arguments["binary"] = own.labels.outputs == card.labels.outputs and (
                not card.labels.has_regions
            )
        if "regions" in arguments:
            arguments["regions"] = card.labels.has_regions
        return replace(
            card,
            # Reoriented, because the plan's mirror axes mean nothing on scans as they were stored.
            preprocessing=replace(
                own.preprocessing,
                channels=tuple(channels),
                reorient=True,
                imported=bool(own.preprocessing.imported),  # our reader takes nnU-Net's place
            ),
            patch=own.patch,
            position_axis=own.position_axis,
            tile=own.tile,
            overlap=own.overlap,
            mirror_axes=_mirror_axes(card, own),
            network=NetworkSpec(own.network.name, arguments),
        )

    def configuration(self, trainer: Trainer[Any]) -> Configuration:
        """The trainer's on the parent's grid. A larger patch takes its voxels from the batch."""
        own, patch = trainer.configuration, self.card.patch
        fitting = max(2, own.batch * prod(own.patch) // prod(patch))
        return replace(
            own,
            spacing_mm=self.card.preprocessing.spacing_mm,
            patch=patch,
            batch=trainer.chosen("batch", min(own.batch, fitting)),
        )

    def initialise(self, network: Network, card: ModelCard) -> None:
        """Copy the weights; those that depend on the classes stay new if the classes differ."""
        state = self.network.state_dict()
        if card.labels != self.card.labels:
            wider = card.network.arguments | {"out_channels": card.labels.outputs + 1}
            wider |= {"binary": False} if "binary" in wider else {}
            other = sketch_network(NetworkSpec(card.network.name, wider)).state_dict()
            fresh = network.state_dict()
            state |= {key: value for key, value in fresh.items() if other[key].shape != value.shape}
        network.load_state_dict(state)


def load_parent(
    source: Path, planned: Planned, fold: str, roles: Roles, begun_by_0_1: bool
) -> Parent:
    """Of a run with several folds, this fold's model is taken.

    A run that version 0.1 began carries on as it was: with the parent's windows, whatever patients.
    """
    if nnunet.is_fold(source):
        model = load_model(source.parent, [source.name.removeprefix("fold_")])
    else:
        model = load_model(source, [fold] if (source / f"fold_{fold}").is_dir() else None)
    if len(model.networks) > 1:
        raise InputError(f"{source} holds several folds. Give --from one fold's folder.")
    made = model.card.provenance
    seen = roles.held_out_among(made.trained_on)
    if not (seen or begun_by_0_1):
        seen = _same_patients(made.trained_on, planned, roles)
    # nnU-Net records no cases. On one data set, though, its folds are ours.
    if (
        not made.trained_on
        and made.fold != fold
        and _title(made.dataset) == _title(planned.plan.dataset)
    ):
        seen = [case.name for case, _ in roles.validation]
    if seen:
        raise InputError(
            f"{source} was trained on {len(seen)} held-out cases of fold {fold} "
            f"({some(seen)}) or on their patients, so their scores would be inflated. Start from "
            f"that run's fold_{fold}, or from a model of other patients."
        )
    training = Fingerprint(cases={case.name: facts for case, facts in roles.labelled})
    unfit = frozenset(() if begun_by_0_1 else _unfit_channels(model.card, training))
    return Parent(source, model.card, model.networks[0], unfit)


def _same_patients(trained_on: Collection[str], planned: Planned, roles: Roles) -> list[str]:
    """The held-out cases whose patient has a scan in this data set that the parent learnt from."""
    dataset = planned.dataset
    keys = {case: dataset.test_key(name) for name, case in dataset.test.items()}
    # If the fold itself trains on such a scan, its split leaks and no other parent would help.
    own, digests = set(cases(roles.labelled)), set(trained_on)
    seen = [
        keys.get(case, case.name)
        for case, facts in planned.fingerprint.paired(dataset)
        if facts.digest in digests and case not in own
    ]
    held_out = [keys.get(case, case.name) for case in cases(roles.validation + roles.test)]
    return sorted(shared_patients(dataset, seen, held_out).intersection(held_out))


def _unfit_channels(parent: ModelCard, training: Fingerprint) -> Iterator[int]:
    """Those that the parent knows in other units, or whose window would hide the new labels."""
    channels, scans = parent.preprocessing.channels, [f.traits for f in training.cases.values()]
    if len(channels) != len(scans[0].lowest):
        return  # `adapt` refuses this parent
    foreign = {r.channel for scan in scans for r in why_unlike(scan, parent.known, channels)}
    for index, channel in enumerate(channels):
        values, weights = foreground_intensities(training, index)
        if channel.scheme == "log":
            values = np.log1p(np.maximum(values, 0))
        clipped = weights[(values < channel.low) | (values > channel.high)].sum()
        if index in foreign or (channel.scheme in ("window", "log") and clipped > MOST_CLIPPED):
            yield index


def _input(card: ModelCard) -> str:
    coarse = f" and a coarse mask of {len(card.labels.values)} values" if card.cascade else ""
    return f"{len(card.preprocessing.channels)} channels{coarse} in {2 + (card.patch[0] > 1)}D"


def _kind(card: ModelCard) -> str:
    parts = card.network.arguments.get("parts")
    return f"{card.network.name} of the parts {parts}" if parts else card.network.name


def _title(dataset: str) -> str:
    """Task04_Hippocampus and Dataset004_Hippocampus are one data set."""
    return dataset.partition("_")[2].casefold() or dataset


def _mirror_axes(card: ModelCard, parent: ModelCard) -> tuple[int, ...]:
    canonical = [card.preprocessing.transpose[axis] for axis in card.mirror_axes]
    return tuple(sorted(parent.preprocessing.transpose.index(axis) for axis in canonical))
