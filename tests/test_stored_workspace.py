"""A workspace that version 0.1 made: edited kernels, a teacher and the position channel."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import autoseg
from autoseg.device import choose_hardware
from tests.training import log_rows, train

STORED = Path(__file__).parent / "stored" / "v1" / "workspace"
RUN = {"steps": 100, "settings": {"width": 4, "patch": (8, 8, 8), "teacher": True}}


@pytest.fixture(params=[False, True], ids=["as it is", "planned again"])
def root(request, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    if request.param:
        autoseg.plan_and_preprocess(1, root=tmp_path)
    return tmp_path


def test_its_finished_model_is_kept_and_gives_the_same_mask(root):
    trained = train(root, **RUN)
    assert trained.cards["0"].position_axis is not None
    (stored,) = STORED.glob("results/*/Auto_3d/fold_0/validation/*.nii.gz")
    scan = nib.load(next(root.glob(f"raw/*/imagesTr/{stored.name.partition('.')[0]}_0000*")))
    predictor = autoseg.Predictor(
        autoseg.load_model(trained.folder), choose_hardware("cpu", "float32")
    )
    mask = np.asarray(predictor.segment(scan).dataobj)
    assert set(np.unique(mask)) == {0, 1, 2} and np.array_equal(mask, nib.load(stored).dataobj)


def test_its_stopped_run_carries_on_from_its_weights(root):
    trained = train(root, name="stopped", **RUN)
    assert log_rows(trained.folder)[0]["step"] == 91 and trained.dice > 0.7
