"""Every trainer learns to find a blob in scans that it has not seen, and no threshold could."""

import nibabel as nib
import numpy as np
import pytest

import autoseg
from autoseg.trainers.registry import MODULES
from tests.synthetic import make_dataset, save_nifti
from tests.training import edit_json, train, workspace

SPECKLED = {"shape": (8, 16, 16), "classes": 1, "speckle": 0.2}
GUESSED, LEARNT = 0.45, 0.6  # Dice: more than any threshold gets, and what a network must

ADAM, SGD = {"rate": 0.01}, {"rate": 0.05}  # the papers' rates are for thousands of steps
RUNS = [
    ("Auto", "3d", {"width": 8}),
    ("DM2T", "3d", {"width": 4, "decay": 0.8, "rate": 0.003}),  # so that its teacher keeps up
    ("HybridVestibule", "3d", {"width": 4, **SGD}),
    ("nnUNet", "3d", {"width": 8, "workers": 0, **SGD}),
    ("nnUNet", "2d", {"width": 8, "workers": 0, "residual": True, "batch": 8, **SGD}),
    ("UAMT", "3d", {"width": 8, "passes": 2, "dropout": 0.1, **SGD}),
    ("UNet", "3d", {"width": 8, **ADAM}),
    ("UNet", "2d", {"width": 8, **ADAM}),
    ("UNetPlusPlus", "2d", {"width": 8, **ADAM}),
    ("DLA", "2d", {"width": 4, "batch": 8, **ADAM}),
    ("VNet", "3d", {"width": 8, **ADAM}),
    ("DeepLabV3Plus", "2d", {"width": 4, "batch": 8, **SGD}),
    ("Vestibule2D", "2d", {"width": 8, **SGD}),
    ("DSD", "3d", {"width": 8, **SGD}),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("learning"), unlabelled=2, **SPECKLED)


def voxels(root, pattern):
    """(cases, Z, Y, X), in the order of their names."""
    return np.stack([np.asarray(nib.load(path).dataobj).T for path in sorted(root.glob(pattern))])


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def best_threshold(root, values=(1,)):
    """The Dice of the threshold that knows the answer."""
    image = voxels(root, "raw/*/imagesTr/*")
    wanted = np.isin(voxels(root, "raw/*/labelsTr/*"), values)
    return max(dice(image >= level, wanted) for level in np.unique(image))


def test_no_threshold_finds_the_blob(root):
    assert best_threshold(root) < GUESSED


def test_no_trainer_is_left_out():
    assert {trainer for trainer, _, _ in RUNS} == set(MODULES)


@pytest.mark.parametrize(
    ("trainer", "configuration", "settings"), RUNS, ids=[f"{t}-{c}" for t, c, _ in RUNS]
)
def test_trainer_learns(root, trainer, configuration, settings):
    trained = autoseg.train(
        1, configuration, trainer, 0, root=root, steps=50, device="cpu", settings=settings
    )
    assert trained.dice > LEARNT


def test_nested_regions_are_learnt(tmp_path):
    raw = make_dataset(tmp_path, **SPECKLED | {"shape": (12, 24, 16), "classes": 2})
    labels = {"background": 0, "both": [1, 2], "second": [2]}
    edit_json(raw / "dataset.json", lambda d: d.update(labels=labels, regions_class_order=[1, 2]))
    autoseg.plan_and_preprocess(1, root=tmp_path)
    assert max(best_threshold(tmp_path, region) for region in ([1, 2], [2])) < GUESSED
    assert train(tmp_path, steps=60).dice > LEARNT


def dice_from_a_tenth_of_the_labels(root, rest):
    """Against the whole of the held-out masks, after training with `rest` in the other voxels."""
    raw, rng = make_dataset(root, **SPECKLED), np.random.default_rng(0)
    paths = sorted(raw.glob("labelsTr/*"))
    whole = dict(zip(paths, voxels(raw, "labelsTr/*"), strict=True))
    for path, mask in whole.items():
        save_nifti(path, np.where(rng.random(mask.shape) < 0.1, mask, rest))
    edit_json(raw / "dataset.json", lambda data: data["labels"].update(ignore=2))
    autoseg.plan_and_preprocess(1, root=root, folds=3)
    masks = train(root, steps=50).folder / "validation"
    held_out = np.stack([mask for path, mask in whole.items() if (masks / path.name).exists()])
    return dice(voxels(masks, "*.nii.gz") == 1, held_out == 1)


def test_sparse_labels_are_learnt_though_their_gaps_would_mislead_as_background(tmp_path):
    ignored = dice_from_a_tenth_of_the_labels(tmp_path / "ignored", rest=2)
    assert dice_from_a_tenth_of_the_labels(tmp_path / "background", rest=0) < LEARNT < ignored
