"""--from, on nnU-Net's models and on ours."""

import pytest
import torch

import autoseg
from autoseg import InputError
from tests.test_nnunet_folder import write_model
from tests.toy_models import edit_json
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
