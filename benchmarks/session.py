"""A user's commands from raw files to an exported model, as the benchmarks of faults break them.

An unbroken run leaves a copy of the workspace before and after each command. A trial starts from
the first, and must end with the results of the second.
"""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import torch

from autoseg.datasets.phantoms import write_phantom_dataset
from autoseg.files import file_digest
from autoseg.trainers.identity import REPLACEMENT
from autoseg.volumes.io import read_volume

STEPS = 40
RUNS = "results/Dataset001_Session"
FOLD = f"{RUNS}/Auto_3d/fold_0"
CONVERT = "convert folders source/imagesTr --masks source/labelsTr -d 1 --name Session"
TRAIN = f"Auto 0 --steps {STEPS} --device cpu --set width=8 workers=1"
PREDICT = "predict -i source/imagesTs -o masks --device cpu --probabilities"
COMMANDS = {
    "convert": CONVERT,
    "convert again": CONVERT,
    "plan": "plan_and_preprocess -d 1",
    "train": f"train 1 3d {TRAIN} patch=16,16,16",
    "predict": PREDICT,
    "evaluate": "evaluate -r source/labelsTs -p masks -o scores",
    "train --overwrite": f"train 1 3d {TRAIN} patch=8,16,16 --overwrite",
    "train 2d": f"train 1 2d {TRAIN}",
    "compare": "compare 1 --device cpu",
    "predict again": PREDICT,
    "export": f"export -m {FOLD} -o model.onnx",
}
RESULTS = (
    "*.npz", "*.nii.gz", "*.safetensors", "*.csv", "*.onnx", "*.tex",
    "dataset.json", "plans.json", "splits.json", "best.json",
)  # fmt: skip
READERS = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".npz": lambda path: dict(np.load(path)),
    ".gz": read_volume,
    ".pt": lambda path: torch.load(path, weights_only=True),
    ".safetensors": safetensors.numpy.load_file,
    ".onnx": onnx.load,
}


@dataclass(frozen=True)
class Step:
    name: str
    command: str
    before: Path
    after: Path
    seconds: float

    def restore(self, root: Path) -> None:
        """Within `root`, which may be a disk of its own."""
        for path in root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(self.before, root, dirs_exist_ok=True)

    def check_broken(self, root: Path) -> None:
        """Whatever has its final name is whole, each result is old or new, and a model stays."""
        for path in visible(root):
            READERS.get(path.suffix, Path.read_bytes)(path)
        now = {(path.replace(f"/{REPLACEMENT}/", "/"), key) for path, key in results(root).items()}
        strange = now - results(self.before).items() - results(self.after).items()
        assert not strange, f"neither old nor new: {sorted(strange)}"
        if (self.before / FOLD / "model.json").exists():
            assert any((root / FOLD).rglob("model.json")), "the model is lost"

    def check_finished(self, root: Path) -> None:
        unlike = {path for path, _ in results(root).items() ^ results(self.after).items()}
        assert not unlike, f"unlike the unbroken run's: {sorted(unlike)}"


def visible(root: Path, pattern: str = "*") -> list[Path]:
    paths = (path for path in root.rglob(pattern) if path.is_file())
    return [p for p in paths if not any(part[0] == "." for part in p.relative_to(root).parts)]


def results(root: Path) -> dict[str, str]:
    paths = (path for kind in RESULTS for path in visible(root, kind))
    return {path.relative_to(root).as_posix(): file_digest(path) for path in paths}


def record(root: Path, copies: Path, run: Callable[[str], object]) -> list[Step]:
    """Do the unbroken run. `run` takes a command, and runs it in `root`."""
    source, steps = write_phantom_dataset(root / "source", 9, 0, 4, (16, 32, 32), seed=0), []
    for name, command in COMMANDS.items():
        if name == "convert again":
            _revise(source)
        before = shutil.copytree(root, copies / f"before {name}")
        began = time.monotonic()
        run(command)
        seconds = time.monotonic() - began
        steps.append(Step(name, command, before, shutil.copytree(root, copies / name), seconds))
    return steps


def _revise(source: Path) -> None:
    """Withdraw one case, and put two others in place of the first two."""
    for part in ("images", "labels"):
        *cases, withdrawn = sorted((source / f"{part}Tr").iterdir())
        withdrawn.unlink()
        for old, new in zip(cases[:2], sorted((source / f"{part}Ts").iterdir()), strict=False):
            new.replace(old)
