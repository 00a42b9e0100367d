from dataclasses import replace
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from autoseg.volumes.io import as_volume
from autoseg.volumes.orientation import Orientation, align
from autoseg.volumes.volume import Volume
from tests.refusal import refused

DATA = np.arange(60, dtype=np.int16).reshape(3, 4, 5)


def canonical(volume):
    return Orientation.of(volume.affine).turn(volume)


def scan(rotation):
    return nib.Nifti1Image(DATA, nib.affines.from_matvec(rotation * (0.7, 1, 3), (5, -9, 2)))


def all_48(image):
    for axes, flips in product(permutations(range(3)), product((1, -1), repeat=3)):
        yield as_volume(image.as_reoriented(np.c_[axes, flips]))


@pytest.mark.parametrize("seed", range(5))
def test_every_stored_order_becomes_nibabels_canonical(seed):
    turn = np.random.default_rng(seed).uniform(-0.4, 0.4, 3)
    image = scan(Rotation.from_rotvec(turn).as_matrix()[:, np.roll(range(3), seed)])
    expected = nib.as_closest_canonical(image)
    for stored in all_48(image):
        turned = canonical(stored)
        np.testing.assert_array_equal(turned.data[0], expected.dataobj.T)
        np.testing.assert_allclose(turned.affine[:, [2, 1, 0, 3]], expected.affine, atol=1e-4)


@pytest.mark.parametrize(
    "angles", [(45, 0, 0), (0, -45, 0), (0, 0, 135), (45, 45, 0), (45, 90, 45)]
)
def test_a_tie_is_broken_alike_whatever_the_order_and_the_rounding(angles):
    rng = np.random.default_rng(0)
    image = scan(Rotation.from_euler("xyz", angles, degrees=True).as_matrix())
    noisy = (replace(v, affine=v.affine + rng.normal(0, 1e-5, (4, 4))) for v in all_48(image))
    assert len({canonical(volume).data.tobytes() for volume in noisy}) == 1


def test_then_undo_and_permute_follow_numpy():
    for volume, transpose in zip(
        all_48(scan(np.eye(3))), [*permutations(range(3))] * 8, strict=True
    ):
        orientation = Orientation.of(volume.affine).then(transpose)
        turned = orientation.apply(volume.data)
        np.testing.assert_array_equal(turned[0], DATA.T.transpose(transpose))
        np.testing.assert_array_equal(orientation.undo(turned), volume.data)
        assert orientation.permute(volume.shape) == turned.shape[1:]
        assert np.shares_memory(turned, volume.data)


def test_a_label_map_in_another_order_is_aligned():
    image = scan(Rotation.from_euler("z", 45, degrees=True).as_matrix())
    like = as_volume(image)
    for stored in all_48(image):
        np.testing.assert_array_equal(align(stored, like).data, like.data)


def test_rounding_on_a_large_grid_is_accepted_and_a_real_difference_is_not():
    affine = np.diag([2.5, 0.7, 0.7, 1])
    like = Volume(np.broadcast_to(0, (1, 400, 512, 512)), affine, "image.nii")

    def moved(change):
        return Volume(like.data, affine @ change, "label.nii")

    rounded = np.eye(4) + 1e-4 * np.pad(np.ones((3, 3)), (0, 1))
    assert align(moved(rounded), like).affine is affine
    for shift in (1, 0.5):
        with refused("image.nii", "label.nii", [0.0, 0.0, 0.0], [0.0, 0.7 * shift, 0.0]):
            align(moved(nib.affines.from_matvec(np.eye(3), (0, shift, 0))), like)
    with refused("0.707"):
        align(moved(np.diag([1, 1.01, 1, 1])), like)
    with refused("image.nii", "label.nii", (512, 512, 399), (512, 512, 400)):
        align(Volume(like.data[:, 1:], affine, "label.nii"), like)
