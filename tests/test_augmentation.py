from dataclasses import replace

import numpy as np
import pytest
import torch
from batchgenerators.augmentations.color_augmentations import augment_brightness_multiplicative
from batchgenerators.augmentations.noise_augmentations import augment_gaussian_noise
from batchgenerators.augmentations.utils import (
    create_zero_centered_coordinate_mesh,
    interpolate_img,
)
from scipy import ndimage

from autoseg.experiment_planning.cache import cache_cases
from autoseg.experiment_planning.planned import load_planned
from autoseg.trainers.augmentation import Augmentation, draw_matrix, vary_intensity, warp
from autoseg.trainers.data.cascade import coarse_channels
from autoseg.trainers.data.sampling import Sampler
from tests.training import workspace

CPU = torch.device("cpu")
WARPED = Augmentation(1, 30, 1, (0.7, 1.4))


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    planned = load_planned(1, workspace(tmp_path_factory.mktemp("sampling"), channels=["MR"]))
    preprocessing = planned.plan.preprocessing(planned.plan.configurations["3d"])
    return cache_cases(planned, preprocessing, list(planned.dataset.train.values()))


@pytest.mark.parametrize("seed", range(5))
def test_warp_matches_batchgenerators(seed):
    rng, patch = np.random.default_rng(seed), (6, 8, 7)
    image, labels = rng.normal(size=(1, 24, 30, 28)), rng.integers(4, size=(1, 24, 30, 28))
    matrix, centre = draw_matrix(rng, WARPED, patch, (1.5, 1, 1)), rng.uniform(11, 13, 3)
    mesh = create_zero_centered_coordinate_mesh(patch)
    points = np.einsum("ij,j...->i...", matrix, mesh) + centre[:, None, None, None]
    ours = warp(torch.tensor(image), torch.tensor(labels), matrix, centre, patch)
    np.testing.assert_allclose(ours[0][0], interpolate_img(image[0], points, order=1), atol=1e-4)
    assert (ours[1][0].numpy() == interpolate_img(labels[0], points, order=0)).mean() > 0.995


def test_rotation_is_rigid_in_millimetres_and_spares_thick_slices():
    rng, turning, mm = np.random.default_rng(0), Augmentation(1, 30), np.diag([2.0, 1, 0.8])
    turn = mm @ draw_matrix(rng, turning, (16, 16, 16), (2, 1, 0.8)) @ np.linalg.inv(mm)
    np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=1e-12)
    thick = draw_matrix(rng, WARPED, (16, 16, 16), (10, 1, 1))
    np.testing.assert_allclose([thick[0], thick[:, 0]], [[1, 0, 0]] * 2, atol=1e-12)


def test_intensity_changes_are_distributed_as_batchgenerators():
    rng, ones = np.random.default_rng(0), np.ones((1, 6, 6, 6), np.float32)
    np.random.seed(0)

    def ours(**strengths):
        changes = Augmentation(intensity_chance=1, **strengths)
        return np.array([vary_intensity(torch.tensor(ones), rng, changes) for _ in range(400)])

    gains = [augment_brightness_multiplicative(ones.copy(), (0.75, 1.25)) for _ in range(400)]
    noises = [augment_gaussian_noise(ones.copy(), (0, 0.1)) for _ in range(400)]
    assert ours(contrast=0.25).std() == pytest.approx(np.std(gains), rel=0.1)
    assert ours(noise=0.1).std() == pytest.approx(np.std(noises), rel=0.1)


@pytest.mark.parametrize("augmentation", [Augmentation(), WARPED])
@pytest.mark.parametrize("patch", [(8, 16, 8), (16, 32, 24), (1, 16, 20)])
def test_a_patch_from_a_cut_is_the_patch_from_the_whole_case(cached, patch, augmentation):
    sampler = Sampler(cached, patch, (2, 1, 1), foreground=0.5, augmentation=augmentation)
    whole = np.array(cached[0].open().image[0], np.float32)
    windows = np.lib.stride_tricks.sliding_window_view
    for serial in range(6):
        cut = sampler.cut(0, np.random.default_rng(serial), serial)
        part = cut.image[0].float().numpy()
        (corner,) = np.argwhere((windows(whole, part.shape) == part).all((3, 4, 5)))
        matrix = np.eye(3) if cut.matrix is None else cut.matrix
        offset = corner + cut.centre - matrix @ ((np.array(patch) - 1) / 2)
        expected = ndimage.affine_transform(whole, matrix, offset, patch, None, 1, "grid-constant")
        np.testing.assert_allclose(sampler.finish(cut, CPU)[0][0], expected, atol=1e-3)


def test_a_patch_that_just_fits_the_scan_moves_only_with_leeway(cached):
    whole = torch.tensor(cached[0].open().image[0]).float()
    padded = torch.nn.functional.pad(whole, [4] * 6)

    def places(leeway):
        sampler = Sampler(cached, whole.shape, (2, 1, 1), augmentation=Augmentation(leeway=leeway))
        for serial in range(60):
            cut = sampler.cut(0, np.random.default_rng(serial), serial)
            found = sampler.finish(cut, CPU)[0][0]
            windows = np.lib.stride_tricks.sliding_window_view(padded.numpy(), whole.shape)
            (corner,) = np.argwhere((windows == found.numpy()).all((3, 4, 5)))
            yield corner - 4

    assert not np.any(list(places(0)))
    moved = np.array(list(places(0.25)))
    assert moved.max(0).tolist() == (-moved.min(0)).tolist() == [n // 8 for n in whole.shape]


def test_foreground_share_and_flips(cached):
    plain = Sampler(cached, (2, 4, 4), (2, 1, 1), foreground=0.5)
    flipped, hits, flips = replace(plain, mirror_axes=(1,)), [], 0
    for serial in range(60):
        (image, labels), (other, other_labels) = (
            s.finish(s.cut(1, np.random.default_rng(serial), serial), CPU) for s in (plain, flipped)
        )
        hits.append(bool(labels.any()))
        if not torch.equal(image, other):
            flips += 1
            assert torch.equal(image.flip(2), other)
            assert torch.equal(labels.flip(2), other_labels)
    assert all(hits[1::2]) and not all(hits[::2])
    assert 15 < flips < 45


def test_resident_cases_give_the_same_patches(cached):
    streamed, resident = (Sampler(cached, (8, 16, 8), (2, 1, 1), augmentation=WARPED) for _ in "ab")
    resident.keep_on(CPU)
    a, b = (s.finish(s.cut(2, np.random.default_rng(0), 0), CPU) for s in (streamed, resident))
    assert torch.equal(a[0], b[0]) and torch.equal(a[1], b[1])


def test_an_unlabelled_patch_owes_nothing_to_the_labels(cached):
    hidden = Sampler(cached, (2, 4, 4), (2, 1, 1), labelled=False, foreground=1)
    absent = replace(hidden, cases=[replace(c, labelled=False) for c in cached], foreground=0)
    for serial in range(5):
        a, b = (s.cut(0, np.random.default_rng(serial), serial) for s in (hidden, absent))
        assert len(a.labels) == 0 and torch.equal(a.image, b.image)


def test_coarse_masks_are_damaged_only_in_training():
    indices = torch.zeros(12, 12, 12, dtype=torch.int16)
    indices[3:9, 3:9, 3:9] = 2
    clean = coarse_channels(indices, 2, None)
    assert clean.sum((1, 2, 3)).tolist() == [0, 216]
    sizes = [coarse_channels(indices, 2, np.random.default_rng(s)).sum() for s in range(40)]
    assert min(sizes) < 216 < max(sizes) and sizes.count(216) > 20
