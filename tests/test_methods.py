"""What makes each trainer its method."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import autoseg
from autoseg.datasets.labels import Labels, Structure
from autoseg.errors import InputError
from autoseg.networks.registry import build_network
from autoseg.networks.vestibule import Stage
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.data.intensities import vary
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.methods.uamt import certain
from autoseg.trainers.methods.vestibule_recipe import class_weights
from tests.synthetic import make_dataset
from tests.training import make_trainer, same_weights, train, workspace


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("methods"))


def test_uncertainty_mask_by_hand():
    # Entropies of 0.33, 0.50, 0.61 and 0.69; the threshold rises from 0.521 to 0.693.
    p = torch.tensor([0.1, 0.2, 0.3, 0.5]).view(1, 1, 1, 1, 4)
    classes = torch.cat([p, 1 - p], 1)
    assert certain(classes, 0, regions=False).flatten().tolist() == [True, True, False, False]
    assert certain(classes[..., :3], 1, regions=False).all()
    assert certain(p, 0, regions=True).flatten().tolist() == [True, True, False, False]
    three = torch.tensor([0.7, 0.2, 0.1]).view(1, 3, 1, 1, 1)  # 0.80, against 3/4 ln 3 = 0.82
    assert certain(three, 0, regions=False).item()


def test_uamt_counts_only_the_voxels_that_its_teacher_is_sure_of(root):
    trainer = make_trainer(root, "UAMT")
    guess = torch.tensor([[0.9, 0.05, 0.05], [0.4, 0.3, 0.3]]).T.reshape(1, 3, 1, 1, 2)
    seen = []

    def teacher(image):
        seen.append(image)
        return [guess.log()]

    teacher.network = torch.nn.Dropout3d().eval()
    image = torch.zeros(1, 1, 1, 1, 2)
    batch = Batch(image, torch.zeros(1, 1, 1, 2, dtype=torch.int16), image)
    losses = trainer.step(lambda _: [torch.zeros(2, 3, 1, 1, 2)], teacher, batch, 0.5)
    expected = ((0.9 - 1 / 3) ** 2 + 2 * (0.05 - 1 / 3) ** 2) / 3
    assert losses["consistency"].item() == pytest.approx(expected)
    weighted = (losses["loss"] - losses["supervised"]).item()
    assert weighted == pytest.approx(0.1 * math.exp(-1.25) * expected, rel=1e-3)
    assert len(seen) == 8 and torch.stack(seen).abs().max() <= 0.2001
    assert teacher.network.training


def test_class_weights_by_hand():
    cases = [
        SimpleNamespace(shape=(10, 10, 5), voxels={1: 40, 2: 10}),
        SimpleNamespace(shape=(10, 10, 5), voxels={1: 50}),
    ]
    classes = Labels(tuple(Structure(str(value), (value,)) for value in (1, 2, 3)))
    assert class_weights(cases, classes, 0.5) == pytest.approx([1, 10**0.5, 90**0.5, 10])
    assert class_weights(cases, classes, 0) == [1, 1, 1, 1]
    regions = Labels((Structure("whole", (1, 2)), Structure("core", (2,))), region_order=(1, 2))
    assert class_weights(cases, regions, 0.5) == pytest.approx([3, 99**0.5])


def test_the_vestibule_preset_gives_the_papers_network(tmp_path):
    make_dataset(tmp_path, cases=10, shape=(8, 16, 16))
    autoseg.plan_and_preprocess(1, root=tmp_path, preset="vestibule")
    trainer = make_trainer(tmp_path, "HybridVestibule")
    assert (trainer.configuration.patch, trainer.configuration.batch) == ((8, 224, 224), 2)
    strides = ((1, 1, 1), (2, 2, 2), (2, 2, 2), (1, 2, 2), (1, 2, 2), (1, 2, 2))
    assert trainer.network().arguments["strides"] == strides


@pytest.mark.parametrize(
    ("spacing", "patch", "axis"), [((1, 1, 1), (32, 40, 8), 2), ((3, 1, 1), (8, 40, 20), 0)]
)
def test_the_slab_lies_across_the_thickest_axis_or_else_the_shortest(
    tmp_path, spacing, patch, axis
):
    workspace(tmp_path, cases=3, shape=(30, 38, 18), spacing=spacing)
    trainer = make_trainer(tmp_path, "HybridVestibule")
    assert (trainer.configuration.patch, trainer.slice_axis) == (patch, axis)


@pytest.mark.parametrize(
    ("parts", "stages"), [("A+B", list(Stage)), ("A", [Stage.PLANAR] * 3)], ids=["A+B", "A"]
)
def test_stages_follow_the_share_done(root, parts, stages):
    trainer = make_trainer(root, "HybridVestibule", width=4, parts=parts)
    network = build_network(trainer.network())
    for done, stage in zip([0.24, 0.25, 0.4], stages, strict=True):
        trainer.begin_step(network, done)
        assert network.stage is stage


def test_frozen_a_escapes_momentum_and_decay_too(root):
    trainer = make_trainer(root, "HybridVestibule", width=4)
    learner = Learner(trainer, build_network(trainer.network()), seed=0)
    patch = trainer.configuration.patch
    batch = Batch(torch.randn(2, 1, *patch), torch.randint(3, (2, *patch)))
    learner.step(batch, 0, 0.0)
    before = {key: value.clone() for key, value in learner.network.planar.state_dict().items()}
    learner.step(batch, 1, 0.3)
    assert all(v.equal(before[k]) for k, v in learner.network.planar.state_dict().items())


def test_a_run_stopped_in_every_stage_ends_with_the_same_weights(root, monkeypatch):
    options = {"steps": 8, "settings": {"width": 4, "frozen_until": 0.6}}
    whole = train(root, "HybridVestibule", fold="all", name="whole", **options)
    step, stops = Learner.step, [1, 3, 6]

    def stopping(self, batch, number, done):
        if number in stops:
            stops.remove(number)
            raise KeyboardInterrupt
        return step(self, batch, number, done)

    monkeypatch.setattr(Learner, "step", stopping)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(root, "HybridVestibule", fold="all", **options)
    resumed = train(root, "HybridVestibule", fold="all", **options)
    assert same_weights(whole.folder, resumed.folder)


@pytest.mark.parametrize("settings", [{"parts": "B"}, {"planar_until": 0.9}, {"planar_until": 1}])
def test_impossible_stages_are_refused(root, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        train(root, "HybridVestibule", settings=settings)


def test_nnunet_keeps_its_own_recipe(root):
    trainer = make_trainer(root, "nnUNet", batch=2, patch=(32, 64, 64))
    assert trainer.foreground_share() == 0.5
    assert make_trainer(root, "nnUNet", batch=9).foreground_share() == pytest.approx(1 / 3)
    assert trainer.network().arguments["widths"] == [32, 64, 128, 256, 320]
    assert trainer.head_weights(3) == pytest.approx([4 / 7, 2 / 7, 1 / 7])
    assert trainer.schedule(0.5) == pytest.approx(0.5359, abs=1e-4)


@pytest.mark.parametrize("depth", [1, 6])
def test_nnunets_intensity_changes_leave_the_outside_of_a_masked_channel(root, depth):
    rng, changes = np.random.default_rng(0), make_trainer(root, "nnUNet").augmentation().changes
    image = torch.tensor(rng.normal(size=(200, 2, depth, 12, 10)), dtype=torch.float32)
    image[..., :4] = 0
    changed = vary(image.clone(), changes, rng, masked=[1])
    assert changed.isfinite().all() and changed[:, 0, ..., :4].any()
    assert not changed[:, 1, ..., :4].any()
    # By its chances, 0.9 x 0.85 x 0.85² x 0.8125 x 0.9 x 0.7 = 28% pass every change by.
    assert 40 < torch.isclose(changed, image, atol=1e-4).flatten(1).all(1).sum() < 75
