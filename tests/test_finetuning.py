"""--from, on nnU-Net's models and on ours."""

import json
import shutil

import numpy as np
import pytest
import torch

import autoseg
from autoseg import InputError
from tests.planning import Project
from tests.refusal import refused
from tests.test_nnunet_folder import write_model
from tests.toy_models import edit_json, voxels
from tests.training import train, workspace

THEIR_PATCH = {"patch": None}


@pytest.fixture
def root(tmp_path):
    return workspace(tmp_path)


@pytest.mark.parametrize(("trainer", "part"), [("Auto", "."), ("nnUNet", "fold_0")])
def test_an_nnunet_model_brings_its_weights_and_its_grid(root, trainer, part):
    source = write_model(root / "theirs")
    settings = THEIR_PATCH | {"rate": 1e-9, "workers": 0}
    trained = train(root, trainer, steps=2, settings=settings, start_from=source / part)
    old, new = autoseg.load_model(source), autoseg.load_model(trained.folder)
    assert new.card.patch == (12, 16, 16) and new.card.preprocessing.spacing_mm == (1.5, 1, 1.25)
    before, after = (model.networks[0].state_dict() for model in (old, new))
    changed = [key for key in before if not torch.allclose(before[key], after[key], atol=1e-4)]
    assert changed and all(key.startswith("heads") for key in changed)  # its classes are others


def test_another_fold_of_nnunet_on_this_data_set_is_a_leak(root):
    source = write_model(root / "theirs")
    edit_json(source / "plans.json", "dataset_name", "Dataset301_Blobs")
    with pytest.raises(InputError, match="2 held-out cases of fold 1"):
        train(root, fold=1, settings=THEIR_PATCH, start_from=source)


def test_uamt_takes_a_network_with_several_heads(root):
    parent = train(root, "DM2T", steps=1).folder
    child = train(root, "UAMT", steps=1, settings={"passes": 1}, start_from=parent)
    assert child.cards["0"].network.name == "MDACNN"


def test_stages_need_the_parts_that_they_train(root):
    parent = train(root, "HybridVestibule", steps=1, settings={"parts": "A"}, name="a").folder
    with pytest.raises(InputError, match=r"parts A, .* parts A\+B\+C"):
        train(root, "HybridVestibule", start_from=parent)


def test_a_fine_tuned_run_moves_with_its_workspace(tmp_path):
    root = workspace(tmp_path / "here")
    parent = train(root, steps=1).folder.relative_to(root)
    first = train(root, steps=1, name="more", start_from=root / parent)
    moved = root.rename(tmp_path / "there")
    assert train(moved, steps=1, name="more", start_from=moved / parent).cards == first.cards


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A model of CT in HU whose targets lie at 50 and 200."""
    return train(workspace(tmp_path_factory.mktemp("parent"), seed=5), steps=1).folder


def other_task(root, change):
    project = Project(root)
    for number in range(6):
        with project.voxels(project.image(number)) as data:
            data[...] = change(data)
    project.plan()
    return project


def channel(folder):
    return autoseg.load_model(folder).card.preprocessing.channels[0]


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda hu: hu * 0.7 + 30, True),
        (lambda hu: hu - 700, False),
        (lambda hu: (hu * 0.7 + 30).clip(0, 255), False),
    ],
    ids=["within the window", "below it", "not in HU"],
)
def test_the_window_is_kept_only_if_it_shows_the_new_target(parent, change, kept, tmp_path):
    project = other_task(tmp_path, change)
    window = channel(train(tmp_path, steps=1, start_from=parent).folder)
    target = voxels(project.image(0))[voxels(project.label(0)) > 0]
    assert np.mean((target >= window.low) & (target <= window.high)) > 0.95
    assert (window == channel(parent)) == kept


def test_a_parent_that_saw_another_scan_of_a_held_out_patient_is_a_leak(parent, tmp_path):
    project = Project(tmp_path, shape=(12, 24, 16))
    for path in project.raw.glob("*Tr/*"):
        path.rename(path.with_name(path.name.replace("case_0", "patient")))
    project.plan()
    held_out = project.load().splits[0].val[0]
    seen = next(iter(json.loads((parent / "run.json").read_text())["identity"]["training case"]))
    (scan,) = parent.parents[3].glob(f"raw/*/imagesTr/{seen}_0000.nii.gz")
    (project.raw / "imagesUn").mkdir()
    shutil.copy(scan, project.raw / f"imagesUn/{held_out}_followup_0000.nii.gz")
    with refused(held_out, "their patients"):
        train(tmp_path, steps=1, start_from=parent)
    train(tmp_path, fold=1, steps=1, start_from=parent)
