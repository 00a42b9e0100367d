"""Auto's rules, on data unlike that which they were tuned on."""

import math

import numpy as np
import pytest

from autoseg.device import choose_hardware
from autoseg.trainers.budget import Budget
from autoseg.trainers.methods.auto_sizing import choose_patch, choose_spacing, needed_view
from tests.steps import learner_and_batches
from tests.training import make_trainer, train, workspace


@pytest.mark.parametrize("seed", range(20))
def test_spacing_and_patch_respect_the_scan_the_thinnest_class_and_the_budget(seed):
    rng = np.random.default_rng(seed)
    native = (float(rng.uniform(1, 10)), *[float(rng.uniform(0.3, 1))] * 2)
    shape, voxels = (int(rng.integers(8, 300)), 512, 400), 10 ** rng.uniform(4.5, 6.5)
    thickness = 10 ** rng.uniform(0.3, 2, (3, 1)) * rng.uniform(0.8, 1.2, (3, 3))
    spacing = np.array(choose_spacing(native, shape, thickness, voxels))
    assert (spacing >= native).all()
    assert (spacing <= np.maximum(native, thickness.min(0) / 4 + 0.01)).all()
    assert (np.array(choose_spacing(native, shape, thickness, 8 * voxels)) <= spacing).all()
    resampled = np.maximum(np.multiply(shape, native) / spacing, 1).round().astype(int)
    patch = choose_patch(tuple(spacing), resampled.tolist(), voxels)
    assert min(voxels, resampled.prod()) / 3 < math.prod(patch) <= voxels


def test_a_cube_that_cannot_grow_as_a_whole_grows_along_some_axes():
    assert sorted(choose_patch((1, 1, 1), (200, 200, 200), 100_000)) == [40, 48, 48]


def test_a_tiny_target_keeps_its_voxels_and_a_large_one_gets_a_wider_view():
    native, shape = (1.0, 0.7, 0.7), (400, 512, 512)
    assert choose_spacing(native, shape, np.full((1, 3), 2.5), 1e5) == native
    assert min(choose_spacing(native, shape, np.full((1, 3), 60.0), 1e5)) > 4


def test_a_compact_target_keeps_its_voxels_once_the_patch_spans_it():
    """A heart in a short-axis stack, with its thin wall."""
    native, shape = (10.0, 1.56, 1.56), (10, 256, 216)
    thickness = np.array([[30, 22, 22], [25, 12, 12], [45, 38, 38.0]])
    view = needed_view(native, shape, np.array([80, 90, 100]))
    assert view == (10, 129, 129)
    assert choose_spacing(native, view, thickness, 1.2e5) == native


def test_one_thin_class_among_many_does_not_narrow_the_view_of_all():
    native, shape = (0.8, 0.8, 0.8), (500, 512, 512)
    thickness = np.repeat([[4.0], *[[25.0]] * 20], 3, axis=1)
    assert 1.5 < choose_spacing(native, shape, thickness, 1e5)[0] <= 2


def test_thick_slices_are_not_mixed_at_first(tmp_path):
    root = workspace(tmp_path, shape=(8, 64, 64), spacing=(10, 1, 1))
    chosen = make_trainer(root, "Auto").configuration
    assert chosen.spacing_mm[0] == 10 and chosen.kernels[0] == (1, 3, 3)
    assert chosen.strides[1] == (1, 2, 2)


def test_unlabelled_scans_are_used_only_once_the_labels_are_exhausted(tmp_path):
    root = workspace(tmp_path)
    short, long = Budget(steps=5), Budget(steps=5000)
    assert make_trainer(root, "Auto", budget=long, unlabelled=50).has_teacher
    assert not make_trainer(root, "Auto", budget=short, unlabelled=50).has_teacher
    assert not make_trainer(root, "Auto", budget=long, unlabelled=1).has_teacher


def test_it_learns_from_one_label_with_its_teacher(tmp_path):
    trained = train(workspace(tmp_path), steps=100, labelled=1, settings={"teacher": True})
    assert trained.dice > 0.8 and (trained.folder / "teacher.safetensors").exists()


def test_the_teacher_starts_from_the_trained_student(tmp_path):
    learner, batches = learner_and_batches(
        workspace(tmp_path), "Auto", choose_hardware("cpu"), width=4
    )

    def is_the_student():
        pairs = zip(learner.teacher.network.parameters(), learner.network.parameters(), strict=True)
        return all(own.equal(students) for own, students in pairs)

    learner.step(next(batches), 0, 0.09)
    assert is_the_student()
    learner.step(next(batches), 1, 0.1)
    assert not is_the_student()
