"""Label maps and channels that do not fill their scan's grid, and voxels without a value."""

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from autoseg.cli import plan_and_preprocess
from autoseg.experiment_planning.converters.run import convert
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.experiment_planning.preprocess import preprocess
from autoseg.volumes.io import as_volume, read_channels, read_labels, read_volume
from tests.planning import Project, assert_same_arrays
from tests.refusal import refused

SHAPE = (18, 15, 6)  # (X, Y, Z)
FINE = nib.affines.from_matvec(np.diag([0.5, 0.5, 3]), (10, -20, 30))


def save(path, data, affine):
    nib.save(nib.Nifti1Image(data, affine), path)
    return path


def moved(affine, voxels):
    return affine @ nib.affines.from_matvec(np.eye(3), voxels)


def slope(shape, affine):
    """A linear function of the place in the world, which linear interpolation keeps exactly."""
    places = nib.affines.apply_affine(affine, np.stack(np.indices(shape), axis=-1))
    return (places @ (3, -2, 0.7) + 500).astype(np.float32)


@pytest.fixture
def scan(tmp_path):
    return save(tmp_path / "a_0000.nii", np.ones(SHAPE, np.int16), FINE)


def test_a_label_map_may_cover_a_part_of_its_scan_in_any_axis_order(tmp_path, scan):
    mask = np.zeros(SHAPE, np.uint8)
    mask[3:9, 4:8, 1:4] = np.random.default_rng(0).integers(0, 3, (6, 4, 3))
    part = nib.Nifti1Image(mask, FINE).slicer[3:9, 4:8, 1:4]
    nib.save(part.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "mask.nii")
    labels = read_labels(tmp_path / "mask.nii", read_volume(scan))
    np.testing.assert_array_equal(labels.data[0], mask.T)


@pytest.mark.parametrize(
    ("shape", "shift"), [((6, 4, 3), (3.5, 0, 0)), ((6, 4, 3), (13, 0, 0)), (SHAPE, (1, 0, 0))]
)
def test_a_label_map_between_or_beyond_the_voxels_is_refused(tmp_path, scan, shape, shift):
    path = save(tmp_path / "mask.nii", np.ones(shape, np.uint8), moved(FINE, shift))
    with refused(path, scan, "origin"):
        read_labels(path, read_volume(scan))


def test_pictures_of_different_sizes_are_never_fitted(tmp_path):
    large, small = tmp_path / "a_0000.png", tmp_path / "a_0001.png"
    Image.new("L", (9, 8), 1).save(large)
    Image.new("L", (8, 8), 1).save(small)
    with refused(small, (8, 8, 1)):
        read_labels(small, read_volume(large))
    with refused(small, (8, 8, 1)):
        read_channels([large, small], 2)


def test_a_channel_is_resampled_by_its_place_in_the_world(tmp_path, scan):
    turn = Rotation.from_rotvec([0.1, -0.2, 1.4]).as_matrix()
    coarse = moved(nib.affines.from_matvec(turn * (1.5, -1.7, 4), (14, -16, 37)), (-8, -7, -5))
    second = save(tmp_path / "a_0001.nii", slope((17, 15, 11), coarse), coarse)
    channels = read_channels([scan, second], 2)
    np.testing.assert_allclose(channels.data[1].T, slope(SHAPE, FINE), atol=1e-3)


def test_where_a_channel_does_not_reach_a_ct_is_air_and_any_other_0(tmp_path, scan):
    slab = save(
        tmp_path / "a_0001.nii", np.full((18, 15, 2), -80, np.int16), moved(FINE, (0, 0, 1))
    )
    for name, outside in (("CT", -1024), ("ADC", 0)):
        as_stored = Preprocessing(
            (Channel("T2", "none"), Channel(name, "none")), (0, 1, 2), (3, 0.5, 0.5)
        )
        image, _ = preprocess(read_channels([scan, slab], 2), as_stored)
        assert image[1, :, 7, 7].tolist() == [outside, -80, -80, outside, outside, outside]


def test_channels_that_hardly_overlap_are_refused(tmp_path, scan):
    far = save(tmp_path / "a_0001.nii", np.ones(SHAPE, np.int16), moved(FINE, (0, 0, 5)))
    with refused(scan, far, "17%"):
        read_channels([scan, far], 2)


def test_planning_and_converting_resample_a_channel_and_say_so(tmp_path, capfd):
    project = Project(tmp_path, cases=2, channels=("T2", "ADC"))
    second = project.raw / "imagesTr/case_01_0001.nii.gz"
    fine = nib.load(second)
    coarse = moved(fine.affine @ np.diag([2, 2, 1, 1]), (-0.5, -0.5, 0))
    save(second, slope((10, 12, 12), coarse), coarse)
    assert plan_and_preprocess.main(["-d", "1", "--root", str(tmp_path)]) == 0
    assert f"Resampled {second}" in capfd.readouterr().out
    converted = nib.load(
        convert("folders", project.raw, 2, root=tmp_path) / "imagesTr" / second.name
    )
    np.testing.assert_allclose(converted.dataobj, slope(fine.shape, fine.affine), atol=1e-3)


def with_outside(root, value, name):
    project = Project(root, cases=2, channels=(name,))
    for number in range(2):
        with project.voxels(project.image(number), np.float32) as data:
            data[:2] = data[:, -3:] = value
            data[5, 5, 5] = -80
    return project


@pytest.mark.parametrize(("name", "outside"), [("ct", -1024), ("subtraction", 0)])
def test_nan_is_air_in_a_ct_and_0_in_other_scans(tmp_path, name, outside):
    clean = with_outside(tmp_path / "clean", outside, name)
    masked = with_outside(tmp_path / "masked", np.nan, name)
    assert masked.plan() == clean.plan()
    assert_same_arrays(masked, clean)
    plan = clean.plan()
    preprocessing = plan.preprocessing(plan.configuration("3d"))
    images = (
        preprocess(as_volume(nib.load(p.image(0))), preprocessing)[0] for p in (masked, clean)
    )
    np.testing.assert_array_equal(*images)


def test_conversion_does_not_turn_nan_into_water(tmp_path):
    source = with_outside(tmp_path / "mine", np.nan, "CT")
    folder = convert("folders", source.raw, 1, root=tmp_path)
    converted = nib.load(folder / "imagesTr" / source.image(0).name)
    np.testing.assert_array_equal(converted.dataobj, nib.load(source.image(0)).dataobj)
