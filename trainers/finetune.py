"""Starting from a trained model, ours or nnU-Net's, with the same classes or others."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

from autoseg.datasets.cases import some
from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Configuration
from autoseg.inference import nnunet
from autoseg.inference.card import ModelCard
from autoseg.inference.folder import load_model
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.registry import sketch_network
from autoseg.trainers.base import Trainer
from autoseg.trainers.roles import Roles


@dataclass(frozen=True)
class Parent:
    source: Path
    card: ModelCard
    network: Network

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
        # A channel in other units needs this data set's normalisation.
        channels = tuple(
            old if old.name.casefold() == planned.name.casefold() else planned
            for old, planned in zip(
                own.preprocessing.channels, card.preprocessing.channels, strict=True
            )
        )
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
                channels=channels,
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


def load_parent(source: Path, dataset: str, fold: str, roles: Roles) -> Parent:
    """Of a run with several folds, this fold's model is taken."""
    if nnunet.is_fold(source):
        model = load_model(source.parent, [source.name.removeprefix("fold_")])
    else:
        model = load_model(source, [fold] if (source / f"fold_{fold}").is_dir() else None)
    if len(model.networks) > 1:
        raise InputError(f"{source} holds several folds. Give --from one fold's folder.")
    made = model.card.provenance
    seen = roles.held_out_among(made.trained_on)
    # nnU-Net records no cases. On one data set, though, its folds are ours.
    if not made.trained_on and made.fold != fold and _title(made.dataset) == _title(dataset):
        seen = [case.name for case, _ in roles.validation]
    if seen:
        raise InputError(
            f"{source} was trained on {len(seen)} held-out cases of fold {fold} "
            f"({some(seen)}), so their scores would be inflated. Start from that run's "
            f"fold_{fold}, or from a model of other scans."
        )
    return Parent(source, model.card, model.networks[0])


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
