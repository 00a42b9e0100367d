"""Time and memory at ten times the usual size, and with 100 classes. All data is synthetic.

python -m benchmarks.scale [--only SECTION ...]
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from autoseg.datasets.labels import Labels, Structure
from autoseg.datasets.phantoms import chest_phantom, write_phantom_dataset
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.inference.card import ModelCard
from autoseg.inference.folder import save_model
from autoseg.networks.base import NetworkSpec
from autoseg.networks.registry import build_network
from autoseg.volumes.io import write_volume
from autoseg.volumes.volume import REVERSE, Volume
from benchmarks.harness import Measure, Row, Word, add_options, autoseg, data_share, measure, report

CASES, CASE_SHAPE, STEPS = 260, (36, 48, 36), 200
LINEAR = "ratio at most 10"


def many_cases(work: Path) -> Iterator[Row]:
    usual, large = (_three_commands(work, count) for count in (CASES, 10 * CASES))
    targets = {"Planning": LINEAR, "Training": "the same memory", "Predicting": LINEAR}
    folds = [next(work.glob(f"root_{n}/results/*/*/fold_0")) for n in (CASES, 10 * CASES)]
    waits = " and ".join(f"{data_share(fold):.1%}" for fold in folds)
    notes = {"Training": f"{STEPS} steps and validation; waited for data {waits} of the loop"}
    for (stage, target), *pair in zip(targets.items(), usual, large, strict=True):
        yield Row(f"{stage}, {CASES} and {10 * CASES} cases", *pair, target, notes.get(stage, ""))


def long_scan(work: Path) -> Iterator[Row]:
    usual, large = (_predict(work, slices, classes=1) for slices in (140, 1400))
    yield Row("Predicting 512x512x140 and 512x512x1400", usual, large, LINEAR)


def many_classes(work: Path) -> Iterator[Row]:
    found = _predict(work, 600, classes=100)
    yield Row("Predicting 100 classes on 512x512x600", found, None, "under 4 GB")


def _three_commands(work: Path, count: int) -> list[Measure]:
    raw, root = work / f"Dataset001_Phantoms{count}", work / f"root_{count}"
    if not (raw / "dataset.json").exists():
        write_phantom_dataset(raw, count, 0, 0, CASE_SHAPE, 0)
    shutil.rmtree(root, ignore_errors=True)
    cpu: list[Word] = ["--device", "cpu"]
    commands = [
        autoseg("plan_and_preprocess", "-d", raw),
        autoseg("train", raw, "3d", "Auto", 0, "--steps", STEPS, *cpu),
        autoseg("predict", "-i", raw / "imagesTr", "-o", root / "masks", "--no-tta", *cpu),
    ]
    return [measure([*command, "--root", root]) for command in commands]


def _predict(work: Path, slices: int, classes: int) -> Measure:
    scan, model = _scan(work / f"scan_{slices}.nii.gz", slices), _model(work / "model", classes)
    command = autoseg("predict", "-i", scan, "-o", work / "masks", "-m", model, "--overwrite")
    return measure([*command, "--device", "cpu"])


def _scan(path: Path, slices: int) -> Path:
    """A chest phantom of 512x512 pixels in voxels of 0.8 mm."""
    if not path.exists():
        data = chest_phantom(np.random.default_rng(0), (slices // 4, 128, 128))[0].data
        data = data.repeat(4, 1).repeat(4, 2).repeat(4, 3)
        write_volume(Volume(data, np.diag([0.8, 0.8, 0.8, 1]) @ REVERSE), path)
    return path


def _model(folder: Path, classes: int) -> Path:
    """Untrained, at 1.5 mm with a patch of 96³. Speckled masks are the worst case for export."""
    labels = Labels(tuple(Structure(f"class {value}", (value,)) for value in range(1, classes + 1)))
    arguments = {
        "in_channels": 1,
        "out_channels": labels.outputs,
        "kernels": [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 3,
        "widths": [16, 32, 64, 128],
    }
    channel = Channel("CT", "window", low=-1000, high=400, mean=-400, std=50)
    card = ModelCard(
        labels=labels,
        preprocessing=Preprocessing((channel,), (0, 1, 2), (1.5, 1.5, 1.5)),
        patch=(96, 96, 96),
        mirror_axes=(),
        network=NetworkSpec("QuickUNet", arguments),
    )
    torch.manual_seed(0)
    save_model(folder, card, build_network(card.network))
    return folder


SECTIONS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "cases": many_cases,
    "scan": long_scan,
    "classes": many_classes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser, SECTIONS)
    options = parser.parse_args()
    work = options.work.absolute() / "scale"
    report((row for name in options.only for row in SECTIONS[name](work)), "usual", "ten times")


if __name__ == "__main__":
    main()
