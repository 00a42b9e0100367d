import itertools
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from autoseg.datasets.labels import Labels, Structure
from autoseg.device import choose_hardware
from autoseg.errors import InputError
from autoseg.inference import predictor as predictor_module
from autoseg.inference.card import Choices
from autoseg.inference.folder import load_model
from autoseg.inference.model import merge_alike
from autoseg.inference.postprocess import keep_largest
from autoseg.inference.predictor import Predictor
from autoseg.volumes.io import read_volume
from tests.toy_models import CPU, STORED, classes, nearest_level, toy_model, volume, voxels


def levels(count=3, shape=(11, 19, 14), seed=0):
    return np.random.default_rng(seed).integers(0, count, shape)


def constant(*logits):
    return lambda x: torch.cat([torch.full_like(x[:, :1], logit) for logit in logits], 1)


@pytest.mark.parametrize("patch", [(8, 8, 8), (1, 8, 8), (16, 24, 16)])
@pytest.mark.parametrize("transpose", [(0, 1, 2), (2, 0, 1)])
def test_each_voxel_gets_its_label_value_in_its_place(patch, transpose):
    truth = np.pad(levels(), [(2, 0), (0, 3), (1, 1)])
    model = toy_model(
        nearest_level(0, 1, 2), labels=classes(4, 300), patch=patch, transpose=transpose
    )
    mask = Predictor(model, CPU, mirror=True).segment(volume(truth))
    np.testing.assert_array_equal(mask, np.array([0, 4, 300])[truth])


def test_all_48_storage_orders_give_one_mask_in_the_world():
    predictor = Predictor(load_model(STORED / "model"), CPU)
    scan = nib.load(STORED / "model_scan.nii.gz").slicer[:, :24, 4:16]
    expected = np.asarray(predictor.segment(scan).dataobj)
    assert expected.any()
    for axes in itertools.permutations(range(3)):
        for signs in itertools.product((1, -1), repeat=3):
            stored = scan.as_reoriented(np.column_stack([axes, signs]))
            mask = predictor.segment(stored)
            np.testing.assert_allclose(mask.affine, stored.affine, atol=1e-5)
            np.testing.assert_array_equal(nib.as_closest_canonical(mask).dataobj, expected)


def test_a_simpleitk_image_comes_back_as_one():
    scan = sitk.ReadImage(STORED / "model_scan.nii.gz")
    mask = Predictor(load_model(STORED / "model"), CPU).segment(scan)
    assert (mask.GetOrigin(), mask.GetSpacing()) == (scan.GetOrigin(), scan.GetSpacing())
    assert (sitk.GetArrayFromImage(mask) == voxels(STORED / "model_mask.nii.gz")).mean() > 0.9999


def test_shifted_mirror_images_land_where_they_came_from():
    """The network sees each voxel alone, but for a mark on the even rows of its tile."""

    def marking(x):
        mark = (torch.arange(x.shape[3]) % 2 == 0).view(-1, 1)
        return torch.cat([0 * x, x + mark], 1)

    scan = np.random.default_rng(0).normal(size=(8, 8, 8))
    model = toy_model(marking, labels=classes(1), mirror_axes=(2,), shift_mirrored=True)
    found = Predictor(model, CPU, mirror=True).probabilities(volume(scan))[1]
    # Each row is even in one pass of the two. The last is pushed out, and was odd in the first.
    marks = np.full(scan.shape, 0.5)
    marks[:, -1], marks[-1] = 0, (np.arange(8) % 2 == 0)[:, None]
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-scan - marks)), atol=1e-5)


def test_mirroring_averages_logits_over_the_allowed_axes_only():
    def lopsided(x):
        return torch.cat([x.cumsum(2), x.cumsum(3), x.cumsum(4)], 1) / 4

    scan = np.random.default_rng(0).normal(size=(8, 8, 8)).astype(np.float32)
    x = torch.from_numpy(scan)[None, None]
    expected = sum(lopsided(x.flip(d)).flip(d) for d in ([], [2], [4], [2, 4])) / 4
    model = toy_model(lopsided, mirror_axes=(0, 2), choices=Choices(mirror=True))
    found = Predictor(model, CPU).probabilities(volume(scan))
    np.testing.assert_allclose(found, expected[0].softmax(0), atol=1e-6)
    plain = Predictor(model, CPU, mirror=False).probabilities(volume(scan))
    np.testing.assert_allclose(plain, lopsided(x)[0].softmax(0), atol=1e-6)


def test_folds_average_logits_and_unlike_models_probabilities():
    sure, others = (0.0, 20, 0), (0.0, 0, 3)
    scan = volume(np.pad(np.ones((9, 9, 9)), 1))
    alike = [toy_model(constant(*sure)), toy_model(constant(*others), constant(*others))]
    unlike = [
        alike[0],
        toy_model(constant(*others), constant(*others), spacing=(2, 1.5, 1), transpose=(1, 0, 2)),
    ]
    assert Predictor(alike, CPU).segment(scan)[5, 5, 5] == 1
    assert Predictor(unlike, CPU).segment(scan)[5, 5, 5] == 2
    found = Predictor(unlike, CPU).probabilities(scan)
    expected = (torch.tensor(sure).softmax(0) + 2 * torch.tensor(others).softmax(0)) / 3
    np.testing.assert_allclose(found[:, 5, 5, 5], expected, atol=1e-6)
    np.testing.assert_allclose(found[:, 0, 0, 0], [1, 0, 0], atol=1e-6)


def test_models_for_other_labels_are_no_ensemble():
    models = [toy_model(constant(0, 0, 0), labels=classes(1, value)) for value in (2, 3)]
    with pytest.raises(InputError, match=r"labels.*\(2,\).*\(3,\)"):
        Predictor(models, CPU)


def test_folds_that_disagree_follow_the_majority():
    ballots = [
        Choices(True, ((1,), (2,))),
        Choices(False, ((1, 2), (1,))),
        Choices(True, ((1, 2),)),
    ]
    folds = [toy_model(constant(0, 0, 0), choices=ballot) for ballot in ballots]
    assert merge_alike(folds)[0].card.choices == Choices(True, ((1, 2), (1,)))
    assert merge_alike(folds[:2])[0].card.choices == Choices(False, ((1,),))


def test_regions_are_painted_in_their_order():
    labels = Labels((Structure("whole", (1, 2)), Structure("core", (2,))), region_order=(1, 2))
    model = toy_model(lambda x: torch.cat([x - 0.5, x - 1.5], 1), labels=labels)
    predictor, truth = Predictor(model, CPU), levels()
    np.testing.assert_array_equal(predictor.segment(volume(truth)), truth)
    np.testing.assert_array_equal(predictor.decide(predictor.probabilities(volume(truth))), truth)


def test_a_cascade_sees_the_earlier_mask_one_hot():
    labels, truth = classes(3, 7), levels()
    first = toy_model(nearest_level(0, 1, 2), labels=labels)
    swap = toy_model(
        lambda x: torch.cat([0 * x[:, :1] + 0.5, x[:, 2:], x[:, 1:2]], 1),
        labels=labels,
        previous=[first],
    )
    mask = Predictor(swap, CPU).segment(volume(truth))
    np.testing.assert_array_equal(mask, np.array([0, 7, 3])[truth])


def test_100_classes_give_the_same_with_almost_no_memory(monkeypatch):
    model = toy_model(
        nearest_level(*range(101)), labels=classes(*range(1, 101)), spacing=(1.5, 1.5, 1.5)
    )
    scan = volume(ndimage.zoom(levels(101, (3, 3, 3)), 7, order=0))
    ample = Predictor(model, CPU).segment(scan)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    predictor = Predictor(model, CPU)
    np.testing.assert_array_equal(predictor.segment(scan), ample)
    np.testing.assert_array_equal(predictor.decide(predictor.probability_maps(scan)), ample)


def test_running_out_of_device_memory_moves_the_sums_to_the_host(monkeypatch):
    """The meta device stands in for a card that holds one tile, but not two."""
    devices, slide = [], predictor_module.slide

    def network(x):
        if len(x) > 1:
            raise torch.OutOfMemoryError
        return nearest_level(0, 1, 2)(x)

    def watched(image, *arguments):
        devices.append(image.device.type)
        return slide(torch.zeros(image.shape) if image.is_meta else image, *arguments)

    truth, predictor = levels(), Predictor(toy_model(network), CPU)
    monkeypatch.setattr(predictor_module, "slide", watched)
    predictor._members[0].device = torch.device("meta")
    np.testing.assert_array_equal(predictor.segment(volume(truth)), truth)
    assert devices == ["meta", "cpu"]


@pytest.mark.parametrize("on_host", [False, True])
def test_a_tile_that_never_fits_is_refused(on_host):
    def network(_):
        if on_host:
            torch.empty(2**60, dtype=torch.uint8)
        raise torch.OutOfMemoryError

    with pytest.raises(InputError, match="--device cpu"):
        Predictor(toy_model(network), CPU).segment(volume(levels()))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_is_an_error(bad):
    scan = levels()
    scan[9, 3, 12] = 9
    model = toy_model(lambda x: torch.cat([x, x, torch.where(x == 9, bad, x)], 1))
    with pytest.raises(InputError, match="not finite"):
        Predictor(model, CPU).segment(volume(scan))


@pytest.mark.parametrize("seed", range(4))
def test_keep_largest_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    mask = (rng.integers(1, 3, (12, 13, 14)) * (rng.random((12, 13, 14)) < 0.1)).astype(np.uint8)
    groups, expected = ((1, 2), (2,)), mask.copy()
    for group in groups:
        numbers, _ = ndimage.label(np.isin(expected, group), np.ones((3, 3, 3)))
        sizes = np.bincount(numbers.ravel())
        expected[(numbers > 0) & (sizes[numbers] < sizes[1:].max())] = 0
    np.testing.assert_array_equal(keep_largest(mask, groups), expected)
    assert not keep_largest(0 * mask, groups).any()


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)
def test_half_precision_agrees_with_float32_and_leaves_the_model_alone(device):
    model = load_model(STORED / "model")
    predictor = Predictor(model, choose_hardware(device, "bfloat16" if device == "cpu" else None))
    mask = predictor.segment(read_volume(STORED / "model_scan.nii.gz"))
    assert (mask == voxels(STORED / "model_mask.nii.gz")).mean() > 0.995
    assert {(p.dtype, p.device.type) for p in model.networks[0].parameters()} == {
        (torch.float32, "cpu")
    }
