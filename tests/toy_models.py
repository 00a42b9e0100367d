"""Models whose right answers are known, for the tests of prediction."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from autoseg.datasets.labels import Labels, Structure
from autoseg.device import choose_hardware
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.inference.card import ModelCard
from autoseg.inference.folder import Model, read_card, save_model
from autoseg.networks.base import Network, NetworkSpec
from autoseg.networks.registry import build_network
from autoseg.records import write_json
from autoseg.volumes.io import write_volume
from autoseg.volumes.volume import REVERSE, Volume

# model/ segments the blobs of tests.synthetic; it made model_mask.nii.gz of model_scan.nii.gz.
STORED = Path(__file__).with_name("stored") / "v1"
CPU = choose_hardware("cpu", "float32")


def copy_stored_model(folder, **changes):
    shutil.copytree(STORED / "model", folder)
    write_json(folder / "model.json", replace(read_card(folder), **changes))
    return folder


def write_unlike_models(folder, outputs, shape):
    """`first` and `second`, with random weights and other spacings, and a `scan.nii` for them."""
    stored = read_card(STORED / "model")
    arguments = {**stored.network.arguments, "out_channels": outputs}
    card = replace(
        stored, labels=classes(*range(1, outputs)), network=NetworkSpec("PlainUNet", arguments)
    )
    torch.manual_seed(0)
    for name, mm in (("first", 3.0), ("second", 4.0)):
        preprocessing = replace(card.preprocessing, spacing_mm=(mm, mm, mm))
        save_model(
            folder / name, replace(card, preprocessing=preprocessing), build_network(card.network)
        )
    write_volume(volume(np.random.default_rng(0).normal(0, 300, shape)), folder / "scan.nii")


def voxels(path):
    """(Z, Y, X), read without autoseg."""
    return np.asarray(nib.load(path).dataobj).T


def classes(*values):
    return Labels(tuple(Structure(f"class {value}", (value,)) for value in values))


def volume(data, spacing=(1, 1, 1)):
    """One channel in the canonical orientation."""
    return Volume(np.asarray(data, np.float32)[None], np.diag([*spacing[::-1], 1.0]) @ REVERSE)


class Function(Network):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def nearest_level(*levels):
    """Each voxel goes to the output whose level is nearest to its first channel."""
    return lambda x: torch.cat([-((x[:, :1] - level) ** 2) for level in levels], 1)


def toy_model(
    *functions, labels=None, spacing=(1, 1, 1), transpose=(0, 1, 2), previous=(), **fields
):
    """A fold for each function of a batch of tiles. Intensities are passed on as they are."""
    labels = labels or classes(1, 2)
    inputs = len(labels.values) if previous else 1
    arguments = {"in_channels": inputs, "out_channels": labels.outputs, "strides": [[2, 2, 2]]}
    card = ModelCard(
        labels=labels,
        preprocessing=Preprocessing((Channel("MR", "none"),), transpose, spacing),
        network=NetworkSpec("Toy", arguments),
        cascade=bool(previous),
        **{"patch": (8, 8, 8), "mirror_axes": (0, 1, 2), **fields},
    )
    return Model(card, [Function(function) for function in functions], previous)


def edit_json(path, dotted_key, value):
    data = place = json.loads(path.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in dotted_key.split("."))
    for key in parents:
        place = place[key]
    place[last] = value
    path.write_text(json.dumps(data))


class Trap:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)
