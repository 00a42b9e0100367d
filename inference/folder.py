"""Model folders: writing one, and reading one without trusting it."""

from dataclasses import replace
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from autoseg.errors import InputError
from autoseg.files import atomic
from autoseg.inference import nnunet
from autoseg.inference.card import ModelCard
from autoseg.inference.layout import (
    CARD,
    PREVIOUS_STAGE,
    WEIGHTS,
    Folds,
    choose_folds,
    ordinary,
    read_card,
)
from autoseg.inference.model import Model, merge_alike
from autoseg.inference.weights import restore_network
from autoseg.networks.base import Network
from autoseg.records import write_json

__all__ = ["Model", "load_model", "load_models", "read_card", "save_model"]


def save_weights(path: Path, network: Network) -> None:
    # Cloned, because safetensors refuses tensors that share their memory.
    state = {name: value.cpu().contiguous().clone() for name, value in network.state_dict().items()}
    with atomic(path, durable=True) as partial:
        partial.write_bytes(safetensors.torch.save(state))


def save_model(folder: Path, card: ModelCard, network: Network) -> None:
    """The card is written last, so a folder that has one is complete."""
    (folder / CARD).unlink(missing_ok=True)
    save_weights(folder / WEIGHTS, network)
    write_json(folder / CARD, card)


def load_models(
    folder: str | Path, folds: Folds = None, checkpoint: str | None = None
) -> list[Model]:
    """Read a fold's folder, a run's folder of folds, or either of them from nnU-Net.

    There are several results only if the folds differ in how they prepare a scan.
    `checkpoint` names the file in an nnU-Net fold.
    """
    return _load(Path(folder), folds, checkpoint, first_stage=False)


def load_model(folder: str | Path, folds: Folds = None) -> Model:
    models = load_models(folder, folds)
    if len(models) > 1:
        raise InputError(
            f"The folds in {folder} differ in their window, mirror axes, spacing or patch, so they "
            "are not one model. Name one fold's folder, or in Python use load_models."
        )
    return models[0]


def _load(folder: Path, folds: Folds, checkpoint: str | None, first_stage: bool) -> list[Model]:
    def with_previous(model: Model, source: Path, folds: Folds) -> Model:
        if not model.card.cascade:
            return model
        if first_stage:
            raise InputError(
                f"{source} is a cascade within a cascade. Put the low-resolution model here."
            )
        return replace(model, previous=_load_previous(model, source, folds))

    if nnunet.is_model(folder):
        models = merge_alike(nnunet.load(folder, folds, checkpoint, postprocess=not first_stage))
        return [with_previous(model, folder, folds) for model in models]
    if checkpoint is not None:
        raise InputError(
            f"{folder} is no nnU-Net model, so it has no {checkpoint}. Leave out -chk."
        )
    chosen = choose_folds(folder, folds, CARD)
    return merge_alike([with_previous(_load_fold(fold), fold, None) for fold in chosen])


def _load_fold(folder: Path) -> Model:
    card = read_card(folder)
    path = ordinary(folder / WEIGHTS)
    try:
        state = safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut short or is not a safetensors file ({error}). Get an intact copy."
        ) from None
    return Model(card, [restore_network(card.network, state, path)])


def _load_previous(model: Model, folder: Path, folds: Folds) -> list[Model]:
    source = folder / PREVIOUS_STAGE
    if not source.is_dir() and nnunet.is_model(folder):
        source = nnunet.first_stage(folder, model.card.provenance.configuration)
    if not source.is_dir():
        raise InputError(
            f"{folder} is the second stage of a cascade. Copy the folder of its first stage "
            f"(3d_lowres) to {folder / PREVIOUS_STAGE}."
        )
    return _load(source, folds, None, first_stage=True)
