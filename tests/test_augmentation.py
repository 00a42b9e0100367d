"""Where patches come from, and what is done to them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from batchgenerators.augmentations import color_augmentations as colour
from batchgenerators.augmentations.noise_augmentations import augment_gaussian_noise
from batchgenerators.augmentations.utils import (
    create_zero_centered_coordinate_mesh,
    interpolate_img,
)
from scipy import ndimage
from torch.nn.functional import interpolate

import autoseg
from autoseg.experiment_planning.cache import cache_cases
from autoseg.experiment_planning.planned import load_planned
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.data import intensities
from autoseg.trainers.data.batches import Batches
from autoseg.trainers.data.cascade import _morph, coarse_channels
from autoseg.trainers.data.sampling import Sampler, draw_matrices
from autoseg.trainers.data.store import Store
from autoseg.trainers.data.warping import warp
from tests.synthetic import blob_case, make_dataset, save_nifti

CPU = torch.device("cpu")
WARPED = Augmentation(1, 30, 1, (0.7, 1.4))
MM = (2, 1, 1)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """Cases of two sizes."""
    root = tmp_path_factory.mktemp("sampling")
    raw = make_dataset(root, cases=3, shape=(12, 24, 16), channels=["MR"])
    image, mask = blob_case(np.random.default_rng(0), (9, 17, 21), channels=["MR"])
    save_nifti(raw / "imagesTr/case_01_0000.nii.gz", image[0])
    save_nifti(raw / "labelsTr/case_01.nii.gz", mask)
    autoseg.plan_and_preprocess(1, root=root)
    planned = load_planned(1, root)
    preprocessing = planned.plan.preprocessing(planned.plan.configurations["3d"])
    return cache_cases(planned, preprocessing, list(planned.dataset.train.values()))


def draw(sampler, count, **options):
    batches = Batches((sampler,), count, seed=0, **options)
    return batches.assemble(batches[0], CPU), batches.places(0, 0)


@pytest.mark.parametrize("spacing", [(1.5, 1, 1), (10, 1, 1)])
def test_warp_matches_batchgenerators(spacing):
    rng, patch, shape = np.random.default_rng(0), (6, 8, 7), (5, 2, 24, 30, 28)
    images, labels = rng.normal(size=shape), rng.integers(4, size=shape)
    matrices, centres = draw_matrices(rng, 5, WARPED, patch, spacing), rng.uniform(11, 13, (5, 3))
    centres[:, 0] = 11.5
    ours = warp(torch.tensor(images), torch.tensor(labels), matrices, centres, patch)
    mesh = create_zero_centered_coordinate_mesh(patch)
    for n, channel in np.ndindex(5, 2):
        points = np.einsum("ij,j...->i...", matrices[n], mesh) + centres[n, :, None, None, None]
        expected = interpolate_img(images[n, channel], points, order=1)
        np.testing.assert_allclose(ours[0][n, channel], expected, atol=1e-4)
        nearest = interpolate_img(labels[n, channel], points, order=0)
        assert (ours[1][n, channel].numpy() == nearest).mean() > 0.995


def test_rotation_is_rigid_in_millimetres_and_spares_thick_slices():
    rng, turning, mm = np.random.default_rng(0), Augmentation(1, 30), np.diag([2.0, 1, 0.8])
    turn = mm @ draw_matrices(rng, 1, turning, (16, 16, 16), (2, 1, 0.8))[0] @ np.linalg.inv(mm)
    np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=1e-11)
    thick = draw_matrices(rng, 9, WARPED, (16, 16, 16), (10, 1, 1))
    assert (np.array([thick[:, 0], thick[:, :, 0]]) == [1, 0, 0]).all()


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("augmentation", [Augmentation(leeway=0.5), WARPED])
@pytest.mark.parametrize("patch", [(8, 16, 8), (16, 32, 24), (1, 16, 20)])
def test_a_batch_is_what_scipy_samples_from_the_whole_cases(cached, patch, augmentation, held):
    store = Store(cached)
    if held:
        store.keep_on(CPU)
    batch, places = draw(Sampler(store, patch, MM, 0.5, (0, 1, 2), augmentation), 12)
    assert set(places.cases) == {0, 1, 2}
    for image, label, case, centre, matrix in zip(batch.image, batch.label, *places, strict=True):
        whole, offset = cached[case].open(), centre - matrix @ ((np.array(patch) - 1) / 2)
        linear, nearest = (
            ndimage.affine_transform(np.float32(a), matrix, offset, patch, None, n, "grid-constant")
            for a, n in ((whole.image[0], 1), (whole.label, 0))
        )
        np.testing.assert_allclose(image[0], linear, atol=1e-3)
        assert (label.numpy() == nearest).mean() > 0.995


@pytest.mark.parametrize("leeway", [0, 0.25])
def test_a_patch_that_just_fits_the_scan_moves_only_with_leeway(cached, leeway):
    shape = np.array(cached[0].shape)
    sampler = Sampler(
        Store(cached[:1]), cached[0].shape, MM, augmentation=Augmentation(leeway=leeway)
    )
    moved = draw(sampler, 60)[1].centres - (shape - 1) / 2
    assert moved.max(0).tolist() == (-moved.min(0)).tolist() == (shape * leeway // 2).tolist()


def test_foreground_share_and_flips(cached):
    plain = Sampler(Store(cached), (2, 4, 4), MM, foreground=0.5)
    batch, other = draw(plain, 60)[0], draw(replace(plain, mirror_axes=(1,)), 60)[0]
    hits = batch.label.flatten(1).any(1)
    assert hits[1::2].all() and not hits[::2].all()
    assert {1, 2} <= set(batch.label[1::2].unique().tolist())
    flipped = (batch.image - other.image).flatten(1).abs().amax(1) > 1e-3
    assert 15 < flipped.sum() < 45
    torch.testing.assert_close(
        batch.image[flipped].flip(3), other.image[flipped], atol=1e-4, rtol=0
    )
    assert torch.equal(batch.label[flipped].flip(2), other.label[flipped])


def test_an_unlabelled_patch_owes_nothing_to_the_labels(cached):
    def unlabelled(cases, foreground):
        hidden = Sampler(Store(cases, labelled=False), (2, 4, 4), MM, foreground)
        batches = Batches((Sampler(Store(cached), (2, 4, 4), MM), hidden), 5, seed=0)
        assert batches[0][1].maps.numel() == 0
        return batches.assemble(batches[0], CPU).unlabelled

    assert unlabelled(cached, 1).equal(unlabelled([replace(c, labelled=False) for c in cached], 0))


def test_a_host_transform_gets_each_finished_patch(cached):
    sampler = Sampler(Store(cached), (8, 16, 8), MM, augmentation=WARPED)
    plain, centred = draw(sampler, 3)[0], draw(sampler, 3, host_transform=lambda x: x - x.mean())[0]
    means = plain.image.mean((1, 2, 3, 4), keepdim=True)
    torch.testing.assert_close(centred.image, plain.image - means)
    assert centred.label.equal(plain.label)


def changed(change, image):
    return change(torch.tensor(image), np.random.default_rng(0)).numpy()


def test_gain_and_noise_are_distributed_as_batchgenerators():
    ones = np.ones((400, 1, 6, 6, 6), np.float32)
    np.random.seed(0)
    gains = [colour.augment_brightness_multiplicative(one.copy(), (0.75, 1.25)) for one in ones]
    noises = [augment_gaussian_noise(one.copy(), (0, 0.1)) for one in ones]
    assert changed(intensities.Linear(1, 0.25), ones).std() == pytest.approx(np.std(gains), rel=0.1)
    assert changed(intensities.Noise(1, 0.1), ones).std() == pytest.approx(np.std(noises), rel=0.1)


@pytest.fixture
def image():
    return np.random.default_rng(1).normal(3, 2, (2, 2, 10, 12, 14)).astype(np.float32)


@pytest.mark.parametrize("strength", [0.7, 1.4])
def test_contrast_and_gamma_match_batchgenerators(image, strength, monkeypatch):
    monkeypatch.setattr(intensities, "_around_one", lambda *_: np.full((2, 2), strength))
    limits = (strength, strength)
    monkeypatch.setattr(np.random, "uniform", lambda *drawn: strength if drawn else 0)
    expected = [colour.augment_contrast(patch.copy(), limits) for patch in image]
    np.testing.assert_allclose(changed(intensities.Contrast(1, limits), image), expected, atol=1e-4)
    for inverted in (False, True):
        expected = [
            colour.augment_gamma(p.copy(), limits, inverted, 1e-7, True, True) for p in image
        ]
        ours = changed(intensities.Gamma(1, limits, inverted), image)
        np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_blur_matches_scipy_and_low_resolution_torch(image):
    blurred = changed(intensities.Blur(1, (0.8, 0.8), axes=(1, 2)), image)
    expected = ndimage.gaussian_filter(image, 0.8, axes=(3, 4), truncate=6)
    np.testing.assert_allclose(blurred[..., 4:-4, 4:-4], expected[..., 4:-4, 4:-4], atol=1e-4)
    coarse = interpolate(torch.tensor(image), (7, 9, 10), mode="nearest-exact")
    expected = interpolate(coarse, image.shape[2:], mode="trilinear")
    np.testing.assert_allclose(
        changed(intensities.LowResolution(1, (0.73, 0.73)), image), expected, atol=1e-4
    )


def test_a_change_reaches_patches_by_its_chance():
    varied = intensities.vary(
        torch.ones(400, 1, 1, 2, 2), [intensities.Linear(0.3, 0.5)], np.random.default_rng(0)
    )
    assert 95 < (varied != 1).flatten(1).all(1).sum() == len(varied.unique()) - 1 < 145


def test_coarse_masks_are_dilated_and_eroded_as_by_scipy():
    masks = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 2, 12, 14, 16)), 1) > 0
    radii, erode = np.array([[0, 1], [2, 1]]), np.array([[True, True], [False, False]])
    ours = _morph(torch.tensor(masks), radii, erode)
    for index in np.ndindex(2, 2):
        by = ndimage.minimum_filter if erode[index] else ndimage.maximum_filter
        assert np.array_equal(ours[index], by(masks[index], 2 * radii[index] + 1))


def test_coarse_masks_are_damaged_only_in_training():
    indices = torch.zeros(80, 12, 12, 12, dtype=torch.int16)
    indices[:, 3:9, 3:9, 3:9] = 2
    assert coarse_channels(indices, 2, None).sum((2, 3, 4)).tolist() == [[0, 216]] * 80
    sizes = coarse_channels(indices, 2, np.random.default_rng(0)).sum((1, 2, 3, 4)).tolist()
    assert min(sizes) < 216 < max(sizes) and sizes.count(216) > 50
