"""Model folders that nnU-Net v2 trained, read without nnU-Net and without running their pickles."""

import os
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autoseg.datasets.dataset import labels_from_json
from autoseg.errors import InputError
from autoseg.inference.card import ModelCard
from autoseg.inference.layout import Folds, choose_folds, ordinary
from autoseg.inference.model import Model
from autoseg.inference.nnunet_plans import read_configuration, read_preprocessing
from autoseg.inference.weights import Sketching, restore_network
from autoseg.networks.nnunet_weights import from_nnunet
from autoseg.progress import log
from autoseg.records import parse, read_json
from autoseg.volumes.folders import absolute

FINAL_CHECKPOINT = "checkpoint_final.pth"


def is_model(folder: Path) -> bool:
    """Whether `folder` is nnU-Net's folder of folds, or one of those folds."""
    return any(folder.glob("checkpoint_*.pth")) or any(folder.glob("fold_*/checkpoint_*.pth"))


def is_fold(folder: Path) -> bool:
    """Whether `folder` is one fold, which cannot be read without the folder above it."""
    named = folder.name.startswith("fold_")
    return named and is_model(folder) and not (folder / "plans.json").exists()


def first_stage(cascade: Path, configuration: str) -> Path:
    """Where nnU-Net keeps it: beside the cascade, under the same trainer and plans."""
    folder, source = absolute(cascade), cascade / "plans.json"
    previous = read_configuration(read_json(source), configuration, source)["previous_stage"]
    return folder.parent / f"{folder.name.rpartition('__')[0]}__{previous}"


def load(folder: Path, folds: Folds, checkpoint: str | None, postprocess: bool) -> list[Model]:
    """A model for each fold. A cascade's first stage passes on its mask without `postprocess`."""
    if is_fold(folder):
        raise InputError(
            f"{folder} is one fold of an nnU-Net model, whose plans lie beside it. Name the "
            f"folder above, with -f {folder.name.removeprefix('fold_')}."
        )
    name = Path(checkpoint or FINAL_CHECKPOINT).name
    chosen = choose_folds(folder, folds, name)
    plans, dataset = (read_json(ordinary(folder / f"{n}.json")) for n in ("plans", "dataset"))
    try:
        largest = _postprocessing(folder, chosen) if postprocess else []
        models = [_load_fold(ordinary(f / name), folder, plans, dataset, largest) for f in chosen]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder} is not as nnU-Net v2 writes a model: {type(error).__name__} {error} in its "
            "plans.json, dataset.json or checkpoint. Get an intact copy of the model."
        ) from None
    if (trainer := models[0].card.provenance.trainer) != "nnUNetTrainer":
        # Another activation or kind of norm would not show in the weights.
        log.info(f"Taking {trainer} to build the network of its plans, which its weights fit.")
    return models


def _load_fold(path: Path, folder: Path, plans: Any, dataset: Any, largest: list[Any]) -> Model:
    checkpoint = _read_checkpoint(path)
    name, source = checkpoint["init_args"]["configuration"], folder / "plans.json"
    configuration = read_configuration(plans, name, source)
    preprocessing = read_preprocessing(plans, configuration, dataset, source)
    labels = labels_from_json(dataset, folder / "dataset.json")
    cascade = configuration.get("previous_stage") is not None
    channels = len(preprocessing.channels) + cascade * (len(labels.values) - 1)
    weights = checkpoint["network_weights"]
    try:
        with Sketching(len(weights)):
            spec, state = from_nnunet(
                configuration["architecture"], weights, channels, labels.outputs
            )
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    flat = 3 - len(configuration["patch_size"])  # 1 in 2D, where the slice axis is left out
    mirror_axes = [axis + flat for axis in checkpoint.get("inference_allowed_mirroring_axes") or ()]
    fields = {
        "labels": labels,
        "preprocessing": preprocessing,
        "patch": [1] * flat + configuration["patch_size"],
        "mirror_axes": mirror_axes,
        "network": spec,
        "cascade": cascade,
        "choices": {"mirror": bool(mirror_axes), "keep_largest": largest},
        "provenance": {
            "dataset": plans.get("dataset_name", ""),
            "trainer": checkpoint["trainer_name"],
            "configuration": name,
            "fold": path.parent.name.removeprefix("fold_"),
        },
    }
    return Model(parse(ModelCard, fields, source), [restore_network(spec, state, path)])


def _read_checkpoint(path: Path) -> Any:
    scalar = np.float32(0).__reduce__()[0]
    # nnU-Net's logs hold NumPy scalars, under either of NumPy's module names.
    allowed: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    allowed += [type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8", "?")]
    try:
        with torch.serialization.safe_globals(allowed):
            # Mapped, so that the optimiser's half of the file is never read.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds pickled objects other than weights and numbers, which could run code, "
            "so it was not opened. Get a checkpoint as nnU-Net writes it."
        ) from None
    except (EOFError, OSError, RuntimeError, zipfile.BadZipFile):
        raise InputError(f"{path} is cut short or is no checkpoint. Get an intact copy.") from None


def _postprocessing(folder: Path, folds: Sequence[Path]) -> list[Any]:
    """What nnUNetv2_find_best_configuration chose for these folds, if it was run."""
    numbers = "_".join(fold.name.removeprefix("fold_") for fold in folds)
    path = folder / f"crossval_results_folds_{numbers}" / "postprocessing.json"
    if not os.path.lexists(path):
        return []
    steps = read_json(ordinary(path))
    if set(steps["postprocessing_fns"]) - {"remove_all_but_largest_component_from_segmentation"}:
        raise InputError(f"{path} names a step that autoseg lacks. Remove the file to do without.")
    groups = (step["labels_or_regions"] for step in steps["postprocessing_kwargs"])
    return [np.atleast_1d(group).tolist() for group in groups]
