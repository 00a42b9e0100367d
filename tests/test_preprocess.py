import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage.transform import resize

from autoseg.datasets.dataset import labels_by_value
from autoseg.errors import InputError
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.experiment_planning.preprocess import (
    first_mask_channels,
    preprocess,
    preprocess_labels,
)
from autoseg.volumes.io import read_volume, write_like
from autoseg.volumes.resample import axis_orders, resample_labels
from autoseg.volumes.volume import Volume
from tests.planning import ORIENTATIONS

CT = Channel("CT", "window", -1300, 300, 40, 90, hounsfield=True)


def by_the_book(image, spacing, transpose, target):
    """nnU-Net's steps, for a windowed channel and one z-scored inside the body."""
    image, spacing = image.transpose(0, *np.add(transpose, 1)), np.take(spacing, transpose)
    target = np.array([new or old for old, new in zip(spacing, target, strict=True)])
    body = ndimage.binary_fill_holes(image.any(0))
    (box,) = ndimage.find_objects(body.astype(int))
    (first, second), body = image[:, *box].astype(float), body[box]
    first = (first.clip(CT.low, CT.high) - CT.mean) / CT.std
    second = np.where(body, (second - second[body].mean()) / second[body].std(), 0)
    shape = np.round(first.shape * spacing / target).astype(int)
    thick = next((s.argmax() for s in (spacing, target) if s.max() > 3 * s.min()), None)

    def resized(array):
        if thick is None:
            return resize(array, shape, 3, "edge", anti_aliasing=False)
        plane = np.delete(shape, thick)
        slices = [
            resize(s, plane, 3, "edge", anti_aliasing=False) for s in np.rollaxis(array, thick)
        ]
        return resize(np.stack(slices, thick), shape, 0, "edge", anti_aliasing=False)

    return np.stack([resized(first), resized(second)])


@pytest.mark.parametrize(
    ("spacing", "transpose", "target"),
    [
        ((1, 1, 1), (0, 1, 2), (1, 1, 1)),
        ((1.5, 1, 0.8), (2, 0, 1), (0.9, 1.1, 0.7)),
        ((5, 0.8, 0.8), (0, 1, 2), (3.1, 1, 0.7)),
        ((0.8, 4, 0.9), (0, 1, 2), (1, 1.3, 1)),
        ((1, 1, 1), (1, 0, 2), (4.1, 0.9, 0.9)),
        ((2, 1, 1), (0, 1, 2), (None, 0.8, 1.2)),
        ((5, 1, 1), (0, 1, 2), (None, 0.8, 1.2)),
    ],
)
def test_imported_preprocessing_follows_nnunet(spacing, transpose, target):
    image = np.zeros((2, 45, 24, 21), np.float32)
    image[:, 1:43, 2:, :19] = np.random.default_rng(0).normal(-200, 600, (2, 42, 22, 19))
    image[:, :, :8, :6] = image[:, 20:22, 12:15, 9:12] = 0  # outside the body, and a hole in it
    channels = (CT, Channel("MR", "zscore", masked=True))
    preprocessing = Preprocessing(channels, transpose, target, reorient=False, imported=True)
    volume = Volume(image.copy(), np.diag([*spacing, 1.0]))
    for to_device in (None, torch.from_numpy):
        result, _ = preprocess(volume, preprocessing, to_device)
        assert isinstance(result, torch.Tensor if to_device else np.ndarray)
        np.testing.assert_allclose(
            result, by_the_book(image, spacing, transpose, target), atol=1e-4
        )
    np.testing.assert_array_equal(volume.data, image)


def test_slabs_join_without_a_seam():
    image = np.random.default_rng(0).normal(size=(1, 50, 150, 150)).astype(np.float32)
    preprocessing = Preprocessing((Channel("x", "none"),), (0, 1, 2), (1.1, 1, 1), reorient=False)
    result, _ = preprocess(Volume(image, np.eye(4)), preprocessing)
    expected = ndimage.zoom(image[0, :, :9, :9], (0.9, 1, 1), mode="nearest", grid_mode=True)
    np.testing.assert_allclose(result[0, :, :9, :9], expected, atol=1e-4)


def run(values, channel, **options):
    volume = Volume(np.array(values, np.float32).reshape(1, 1, 1, -1), np.eye(4))
    preprocessing = Preprocessing((channel,), (0, 1, 2), (1, 1, 1), reorient=False, **options)
    return preprocess(volume, preprocessing)[0].ravel()


@pytest.mark.parametrize(
    ("channel", "expected"),
    [
        (Channel("x", "none"), [-1, 3, 7]),
        (Channel("x", "rescale"), [0, 0.5, 1]),
        (Channel("x", "rgb"), [-1 / 255, 3 / 255, 7 / 255]),
        (Channel("x", "zscore"), [-(1.5**0.5), 0, 1.5**0.5]),
        (Channel("x", "window", 0, 5, 1, 2), [-0.5, 1, 2]),
        (Channel("x", "log", 0, 2, 1, 2), [-0.5, (np.log(4) - 1) / 2, 0.5]),
    ],
)
def test_schemes_match_a_hand_calculation(channel, expected):
    np.testing.assert_allclose(run([-1, 3, 7], channel), expected, atol=1e-6)


def test_padding_under_air_changes_nothing_unless_the_model_is_nnunets():
    np.testing.assert_array_equal(run([-3024, 50], CT), run([-1024, 50], CT))
    assert run([-3024, 50], CT, imported=True)[0] == pytest.approx((-1300 - 40) / 90)


def test_a_spacing_that_resamples_past_the_limit_is_refused(tmp_path):
    volume = Volume(np.ones((1, 9, 9, 9)), np.diag([900, 900, 900, 1.0]), tmp_path / "big.nii")
    with pytest.raises(InputError, match=r"big.nii.*8100 x 8100 x 8100.*2,147,483,648"):
        preprocess(volume, Preprocessing((Channel("x", "none"),), (0, 1, 2), (1, 1, 1)))


@pytest.mark.parametrize("seed", range(24))
def test_a_mask_taken_through_preprocessing_and_back_lands_where_it_began(seed, tmp_path):
    rng = np.random.default_rng(seed)
    mask = np.zeros((20, 22, 24), np.uint8)
    mask[2:10, 3:11, 12:21], mask[11:18, 12:20, 3:11] = 1, 4
    margins = rng.integers(0, 5, (3, 2))
    image, mask = np.pad(1.0 + mask, margins), np.pad(mask, margins)
    spacing, affine = rng.uniform(0.6, 3, 3), np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(rng.uniform(-0.4, 0.4, 3)).as_matrix() * spacing
    affine[:3, 3] = rng.uniform(-99, 99, 3)
    turn = ORIENTATIONS[rng.integers(48)]
    for name, data in (("image", image), ("mask", mask)):
        nib.save(nib.Nifti1Image(data, affine).as_reoriented(turn), tmp_path / f"{name}.nii")
    volume, values = read_volume(tmp_path / "image.nii"), read_volume(tmp_path / "mask.nii").data[0]
    transpose = tuple(rng.permutation(3).tolist())
    target = tuple((spacing[::-1] * rng.uniform(0.4, 0.6, 3))[list(transpose)].tolist())

    result, placement = preprocess(
        volume, Preprocessing((Channel("x", "none"),), transpose, target)
    )
    indices = preprocess_labels(values, labels_by_value([1, 4]), placement)
    orders = axis_orders(placement.spacing_after, placement.spacing_before, 1)
    back = placement.restore(resample_labels(indices, placement.cropped_shape, orders))
    write_like(np.array([0, 1, 4])[back], volume, tmp_path / "back.nii")

    assert np.median(result[0][indices == 2]) == pytest.approx(5, abs=0.1)
    assert (np.array([0, 1, 4])[back] == values).mean() > 0.995
    expected = nib.affines.apply_affine(affine, np.argwhere(mask == 4).mean(0))
    written = nib.load(tmp_path / "back.nii")
    centre = np.argwhere(written.get_fdata() == 4).mean(0)
    np.testing.assert_allclose(
        nib.affines.apply_affine(written.affine, centre), expected, atol=0.15
    )
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(sitk.ReadImage(tmp_path / "back.nii"))
    np.testing.assert_allclose(np.multiply(shapes.GetCentroid(4), (-1, -1, 1)), expected, atol=0.15)


def test_nnunets_cascade_counts_the_first_mask_as_body_and_the_outside_as_a_label():
    rng, shape = np.random.default_rng(0), (13, 17, 19)
    scan, mask = rng.normal(5, 1, (6, 7, 8)).astype(np.float32), rng.integers(0, 3, (6, 7, 8))
    scan[:, :4, :4] = 0
    volume, body = Volume(scan[None], np.eye(4)), (scan != 0) | (mask > 0)
    spacing = tuple(np.divide(scan.shape, shape))
    channels = (Channel("MR", "zscore", masked=True),)
    preprocessing = Preprocessing(channels, (0, 1, 2), spacing, False, "SimpleITKIO")
    image, placement = preprocess(volume, preprocessing, first_mask=mask)
    normalised = body * (scan - scan[body].mean()) / scan[body].std()
    np.testing.assert_allclose(image[0], resize(normalised, shape, 3, "edge"), atol=1e-4)

    parts = [mask == 1, mask == 2, body & (mask == 0), ~body]
    shares = np.stack([resize(part.astype(float), shape, 1, "edge") for part in parts])
    clear = np.diff(np.sort(shares, 0)[-2:], axis=0)[0] > 1e-6
    found = first_mask_channels(mask, volume, labels_by_value([1, 2]), placement)
    assert (found == (shares == shares.max(0))[:2])[:, clear].all()
