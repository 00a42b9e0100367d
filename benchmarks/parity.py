"""Whether autoseg gives nnU-Net's answers: its plans, and the logits and masks of its models.

python -m benchmarks.parity --peer PYTHON --data DIR [--only SECTION ...]

nnU-Net trains each model for a few steps on a few cases. To keep that short on a CPU, the scans
are cut to a box around their labels, and all networks but one are narrowed. The checks of
geometry take random weights, whose ragged masks show the least shift.
"""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from autoseg.datasets.cases import Case
from autoseg.device import Hardware, choose_hardware
from autoseg.evaluation.tables import markdown_table
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.inference.card import Choices
from autoseg.inference.folder import Model, load_model
from autoseg.inference.layout import PREVIOUS_STAGE
from autoseg.inference.predictor import Predictor
from autoseg.inference.runner import Runner
from autoseg.records import plain, read_json, write_json
from autoseg.volumes.io import read_channels, read_labels, write_like
from benchmarks.bench import FOLDERS, HIPPOCAMPUS, SARCOMA, Bench, set_up
from benchmarks.harness import machine
from benchmarks.peer import DEFAULT_PLANS, link_images

CASES = 5
SAMPLE = 100  # added to a data set's number, for its few cut cases
BOX = (80, 72, 40)  # (X, Y, Z)
NARROW_PATCH = (32, 32, 32)
RESIDUAL_PLANS = "nnUNetResEncUNetMPlans"
KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"
LOGIT_TOLERANCE, FLOAT32_AGREEMENT, DEFAULT_AGREEMENT = 1e-3, 0.999, 0.99
RANDOM_AGREEMENT = 0.998  # random logits lie closer, so nnU-Net's float16 sums flip more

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


@dataclass(frozen=True)
class Geometry:
    """Voxel sizes are (Z, Y, X) in mm."""

    model_mm: tuple[float, ...]
    scan_mm: tuple[float, ...]
    tilted: bool = False
    first_stage_mm: tuple[float, ...] | None = None


GEOMETRIES = {
    "tilted": Geometry((2, 1.2, 1.2), (3, 1, 1), tilted=True),
    "thick-along-another-axis": Geometry((4, 1, 1), (1.2, 1.2, 4)),
    "cascade": Geometry((1.1, 0.9, 0.9), (1, 1, 1), first_stage_mm=(1.7, 1.7, 1.7)),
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

    needed = {exact: FLOAT32_AGREEMENT, default: DEFAULT_AGREEMENT}
    yield from _check_masks(name, model, cases, answers, needed)


def check_geometry(bench: Bench, name: str) -> Iterator[Check]:
    geometry, answers = GEOMETRIES[name], bench.work / "parity" / name
    number, peer = SAMPLE + HIPPOCAMPUS, bench.peer
    cases = [
        _respaced(case, geometry, seed, answers / "scans")
        for seed, case in enumerate(_sample(bench, HIPPOCAMPUS))
    ]
    images = link_images(cases, answers / "images")
    exact = choose_hardware("cpu", "float32")
    needed = {exact: RANDOM_AGREEMENT}

    def stage(title: str, spacing: Any, *coarse: Path, **keys: str) -> Path:
        if not (answers / title / "tile.npz").exists():
            plans = read_json(path := peer.folder("preprocessed", number) / f"{DEFAULT_PLANS}.json")
            plans["configurations"][title] = keys | {
                "inherits_from": "3d_fullres",
                "spacing": spacing,
            }
            write_json(path, plans)
            peer.script(number, DEFAULT_PLANS, title, 0, images, answers / title, *coarse)
        return peer.model_folder(number, DEFAULT_PLANS, title)

    if geometry.first_stage_mm is None:
        folder = stage(name, geometry.model_mm)
    else:
        first, raw = stage("coarse", geometry.first_stage_mm), answers / "raw"
        model = load_model(first)
        model = replace(model, card=replace(model.card, choices=Choices()))
        yield from _check_masks(f"{name}, first stage", model, cases, answers / "coarse", needed)
        # Each voxel that rounding flips in a first mask flips a dozen in a random second stage.
        # So nnU-Net's is given our first masks, which were just compared with its own.
        for case in cases:
            scan = read_channels(case.images, 1)
            mask = Predictor(model, exact).raw_mask(scan)
            write_like(mask, scan, raw / f"{case.name}.nii.gz")
        # What nnU-Net chose for the first stage as a model of its own has no part in its cascade.
        steps = {
            "postprocessing_fns": [KEEP_LARGEST],
            "postprocessing_kwargs": [{"labels_or_regions": 1}],
        }
        write_json(first / "crossval_results_folds_all/postprocessing.json", steps)
        folder = stage(name, geometry.model_mm, raw, previous_stage="coarse")
        shutil.copytree(first, folder / PREVIOUS_STAGE, dirs_exist_ok=True)
    yield from _check_masks(name, load_model(folder), cases, answers / name, needed)


def _check_masks(
    name: str, model: Model, cases: list[Case], answers: Path, agreements: dict[Hardware, float]
) -> Iterator[Check]:
    scans = [read_channels(case.images, len(case.images)) for case in cases]
    theirs = [read_labels(answers / f"{case.name}.nii.gz").data[0] for case in cases]
    # Two empty masks would agree and show nothing.
    share = np.mean([(mask > 0).mean() for mask in theirs])
    yield f"{name}: nnU-Net's foreground", f"{share:.2%}", "some", share > 0.002
    for hardware, needed in agreements.items():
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


def _respaced(case: Case, geometry: Geometry, seed: int, folder: Path) -> Case:
    degrees = np.random.default_rng(seed).uniform(-15, 15, 3) * geometry.tilted
    steps = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * geometry.scan_mm[::-1]
    image = nib.Nifti1Image(nib.load(case.images[0]).get_fdata(), nib.affines.from_matvec(steps))
    folder.mkdir(parents=True, exist_ok=True)
    nib.save(image, path := folder / f"{case.name}.nii.gz")
    return replace(case, images=(path,))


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
    checkers = dict.fromkeys(RECIPES, check_model) | dict.fromkeys(GEOMETRIES, check_geometry)
    bench, sections = set_up(__doc__, ["plans", *checkers])
    checks = [
        check
        for name in sections
        for check in (check_plans(bench) if name == "plans" else checkers[name](bench, name))
    ]
    rows = [[*cells, "yes" if holds else "NO"] for *cells, holds in checks]
    print(f"{machine()}\n\n{markdown_table(['check', 'found', 'required', 'holds'], rows)}")
    raise SystemExit(not all(holds for *_, holds in checks))


if __name__ == "__main__":
    main()
