"""Whether autoseg gives nnU-Net's answers: its plans, and the logits and masks of its models.

python -m benchmarks.parity --peer PYTHON --data DIR [--only SECTION ...]

nnU-Net trains each model for a few steps on a few cases. To keep that short on a CPU, the scans
are cut to a box around their labels, and all networks but one are narrowed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from autoseg.datasets.cases import Case
from autoseg.device import choose_hardware
from autoseg.evaluation.tables import markdown_table
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.inference.folder import load_model
from autoseg.inference.predictor import Predictor
from autoseg.inference.runner import Runner
from autoseg.records import plain, read_json, write_json
from autoseg.volumes.io import read_channels, read_labels
from benchmarks.bench import FOLDERS, HIPPOCAMPUS, SARCOMA, Bench, set_up
from benchmarks.harness import machine
from benchmarks.peer import DEFAULT_PLANS

CASES = 5
SAMPLE = 100  # added to a data set's number, for its few cut cases
BOX = (80, 72, 40)  # (X, Y, Z)
NARROW_PATCH = (32, 32, 32)
RESIDUAL_PLANS = "nnUNetResEncUNetMPlans"
LOGIT_TOLERANCE, FLOAT32_AGREEMENT, DEFAULT_AGREEMENT = 1e-3, 0.999, 0.99

Check = tuple[str, str, str, bool]  # what, found, required, whether it holds


@dataclass(frozen=True)
class Recipe:
    dataset: int
    plans: str
    configuration: str
    steps: int
    narrowed: bool = True


RECIPES = {
    "hippocampus-3d": Recipe(HIPPOCAMPUS, DEFAULT_PLANS, "3d_fullres", 60, narrowed=False),
    "hippocampus-2d-residual": Recipe(HIPPOCAMPUS, RESIDUAL_PLANS, "2d", 80),
    "sarcoma-3d-residual": Recipe(SARCOMA, RESIDUAL_PLANS, "3d_fullres", 40),
    "sarcoma-2d": Recipe(SARCOMA, DEFAULT_PLANS, "2d", 80),
}


def check_plans(bench: Bench) -> Iterator[Check]:
    for number, name in FOLDERS.items():
        path = bench.peer.folder("preprocessed", number) / f"{DEFAULT_PLANS}.json"
        if not path.exists():
            bench.peer.plan(number, "--no_pp")
        theirs = read_json(path)["configurations"]["3d_fullres"]
        plan = plan_and_preprocess(bench.raw(number), root=bench.scratch("plans"))
        ours = plan.configurations["3d"]
        for key, wanted in {
            "spacing_mm": theirs["spacing"],
            "patch": theirs["patch_size"],
            "strides": theirs["architecture"]["arch_kwargs"]["strides"],
        }.items():
            found = plain(getattr(ours, key))
            equal = np.shape(found) == np.shape(wanted) and np.allclose(found, wanted, rtol=1e-5)
            yield f"{name}: {key}", str(found), str(wanted), equal


def check_model(bench: Bench, name: str) -> Iterator[Check]:
    recipe, answers = RECIPES[name], bench.work / "parity" / name
    number, cases = SAMPLE + recipe.dataset, _sample(bench, recipe.dataset)
    if not (answers / "tile.npz").exists():
        _edit_plans(bench.peer.folder("preprocessed", number) / f"{recipe.plans}.json", recipe)
        images = bench.peer.folder("raw", number) / "imagesTr"
        bench.peer.script(number, recipe.plans, recipe.configuration, recipe.steps, images, answers)
    model = load_model(bench.peer.model_folder(number, recipe.plans, recipe.configuration))
    exact, default = choose_hardware("cpu", "float32"), choose_hardware()

    stored = np.load(answers / "tile.npz")
    tile = torch.from_numpy(stored["tile"]).reshape(1, -1, *model.card.patch)
    logits = Runner(model, exact)(tile, mirror=False).numpy()
    error = np.abs(logits.ravel() - stored["logits"].ravel()).max()
    yield f"{name}: logits", f"{error:.1e}", f"within {LOGIT_TOLERANCE}", error <= LOGIT_TOLERANCE

    scans = [read_channels(case.images, len(case.images)) for case in cases]
    theirs = [read_labels(answers / f"{case.name}.nii.gz").data[0] for case in cases]
    # Two empty masks would agree and show nothing.
    share = np.mean([(mask > 0).mean() for mask in theirs])
    yield f"{name}: nnU-Net's foreground", f"{share:.2%}", "some", share > 0.002
    for hardware, needed in ((exact, FLOAT32_AGREEMENT), (default, DEFAULT_AGREEMENT)):
        masks = map(Predictor(model, hardware, mirror=False).segment, scans)
        worst = min((a == b).mean() for a, b in zip(masks, theirs, strict=True))
        yield f"{name}: worst mask, {hardware}", f"{worst:.3%}", f"{needed:.1%}", worst >= needed


def _sample(bench: Bench, number: int) -> list[Case]:
    """A few cut cases, which nnU-Net has planned and preprocessed as a data set of their own."""
    dataset, peer = bench.dataset(number), bench.peer
    whole = list(dataset.train.values())[:: len(dataset.train) // CASES][:CASES]
    cases = [_cut(case, bench.work / "parity" / f"cases_{number}") for case in whole]
    peer.add(SAMPLE + number, replace(dataset, train={case.name: case for case in cases}))
    if not (peer.folder("preprocessed", SAMPLE + number) / f"{RESIDUAL_PLANS}.json").exists():
        peer.plan(SAMPLE + number, "-c", "2d", "3d_fullres", "-np", 1, 1)
        peer.run("plan_experiment", "-d", SAMPLE + number, "-pl", "nnUNetPlannerResEncM")
    return cases


def _cut(case: Case, folder: Path) -> Case:
    assert case.label
    paths = [*case.images, case.label]
    *images, label = cut = [folder / f"{case.name}_{index}.nii.gz" for index in range(len(paths))]
    if not label.exists():
        folder.mkdir(parents=True, exist_ok=True)
        centre = np.argwhere(np.asarray(nib.load(case.label).dataobj)).mean(0).astype(int)
        box = tuple(slice(max(0, c - n // 2), c + n // 2) for c, n in zip(centre, BOX, strict=True))
        for source, target in zip(paths, cut, strict=True):
            nib.save(nib.load(source).slicer[box], target)
    return Case(case.name, tuple(images), label)


def _edit_plans(path: Path, recipe: Recipe) -> None:
    plans = read_json(path)
    configuration = plans["configurations"][recipe.configuration]
    configuration["batch_size"] = 8 if recipe.configuration == "2d" else 2
    if recipe.narrowed:
        configuration["patch_size"] = NARROW_PATCH[: len(configuration["patch_size"])]
        arguments: dict[str, Any] = configuration["architecture"]["arch_kwargs"]
        arguments["features_per_stage"] = [8 * 2**stage for stage in range(arguments["n_stages"])]
    write_json(path, plans)


def main() -> None:
    bench, sections = set_up(__doc__, ["plans", *RECIPES])
    checks = [
        check
        for name in sections
        for check in (check_plans(bench) if name == "plans" else check_model(bench, name))
    ]
    rows = [[*cells, "yes" if holds else "NO"] for *cells, holds in checks]
    print(f"{machine()}\n\n{markdown_table(['check', 'found', 'required', 'holds'], rows)}")
    raise SystemExit(not all(holds for *_, holds in checks))


if __name__ == "__main__":
    main()
