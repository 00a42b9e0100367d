import numpy as np
import pytest
import torch
from skimage.transform import resize

from autoseg.volumes.boxes import NOWHERE, bounding_box
from autoseg.volumes.resample import axis_orders, resample, resample_labels


def skimage_resize(array, shape, order):
    return resize(array.astype(float), shape, order, "edge", clip=False, anti_aliasing=False)


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("seed", range(6))
def test_resampling_matches_scikit_image_on_arrays_and_tensors(order, seed):
    rng = np.random.default_rng(seed)
    old, new = rng.integers(1, (9, 90, 90), (2, 3)).tolist()
    array = rng.normal(size=(2, *old)).astype(np.float32)
    expected = [skimage_resize(channel, new, order) for channel in array]
    for given in (array, torch.from_numpy(array)):
        np.testing.assert_allclose(resample(given, new, [order] * 3), expected, atol=3e-5)


def test_a_tensor_stays_on_its_device():
    result = resample(torch.empty(2, 5, 6, 7, device="meta"), (9, 4, 70), (3, 1, 1))
    assert (result.device.type, result.shape) == ("meta", (2, 9, 4, 70))


@pytest.mark.parametrize(
    ("old", "new", "orders"),
    [
        ((3, 1, 1), (1, 1, 1), (3, 3, 3)),
        ((1, 5, 1), (1, 1, 1), (3, 0, 3)),
        ((1, 1, 1), (4, 1, 1), (0, 3, 3)),
        ((4, 4, 1), (5, 1, 1), (3, 3, 3)),
    ],
)
def test_only_a_single_thick_axis_is_not_interpolated(old, new, orders):
    assert axis_orders(old, new, 3) == orders


@pytest.mark.parametrize("seed", range(8))
def test_each_voxel_takes_the_label_with_the_largest_share(seed):
    rng = np.random.default_rng(seed)
    labels = np.pad(rng.integers(0, 5, (4, 5, 6), np.uint8), rng.integers(0, 6, (3, 2)))
    shape = rng.integers(3, 30, 3).tolist()
    shares = np.stack([skimage_resize(labels == value, shape, 1) for value in range(5)])
    result = resample_labels(labels, shape, (1, 1, 1))
    np.testing.assert_allclose(np.take_along_axis(shares, result[None], 0)[0], shares.max(0))


def test_the_nearest_voxel_settles_a_tie():
    labels = np.array([[[2, 1, 1, 2, 0, 3, 3, 0]]], np.uint8)
    assert resample_labels(labels, (1, 1, 4), (1, 1, 1)).tolist() == [[[1, 2, 3, 0]]]


@pytest.mark.parametrize("seed", range(8))
def test_bounding_box_matches_the_extreme_coordinates(seed):
    array = np.random.default_rng(seed).random((2, 5, 6, 7)) < 0.01
    found = np.argwhere(array)[:, 1:]
    assert bounding_box(array) == tuple(map(slice, found.min(0), found.max(0) + 1))
    assert bounding_box(array & False) == NOWHERE
