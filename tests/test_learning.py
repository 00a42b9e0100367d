"""Every trainer learns to find a blob in scans that it has not seen."""

import pytest

import autoseg
from autoseg.trainers.registry import MODULES
from tests.training import workspace

ADAM, SGD = {"rate": 0.01}, {"rate": 0.05}  # the papers' rates are for thousands of steps
RUNS = [
    ("Auto", "3d", {"width": 8}),
    ("DM2T", "3d", {"width": 4, "decay": 0.8, "rate": 0.003}),  # so that its teacher keeps up
    ("HybridVestibule", "3d", {"width": 4, **SGD}),
    ("nnUNet", "3d", {"width": 8, "workers": 0, **SGD}),
    ("nnUNet", "2d", {"width": 8, "workers": 0, "residual": True, "batch": 4, **SGD}),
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
    return workspace(
        tmp_path_factory.mktemp("learning"), shape=(8, 16, 16), classes=1, unlabelled=2
    )


def test_no_trainer_is_left_out():
    assert {trainer for trainer, _, _ in RUNS} == set(MODULES)


@pytest.mark.parametrize(
    ("trainer", "configuration", "settings"), RUNS, ids=[f"{t}-{c}" for t, c, _ in RUNS]
)
def test_trainer_learns(root, trainer, configuration, settings):
    trained = autoseg.train(
        1, configuration, trainer, 0, root=root, steps=50, device="cpu", settings=settings
    )
    assert trained.dice > 0.7
