import math
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from autoseg.datasets.labels import Labels, Structure
from autoseg.evaluation import distances
from autoseg.evaluation.masks import structure_masks
from autoseg.evaluation.metrics import dice_scores
from autoseg.evaluation.scores import METRICS, score_case
from autoseg.evaluation.summary import mean_dice, summarise
from autoseg.evaluation.volumes import structure_volumes
from autoseg.volumes.label_maps import components

ABDOMEN = Path(__file__).parents[2] / "shared/data/abdomen-ct"


def classes(*values, ignore=None):
    return Labels(tuple(Structure(f"class {v}", (v,)) for v in values), ignore=ignore)


def grid(*spacing):
    return np.diag([*spacing, 1.0])


def score(reference, prediction, affine, tolerance_mm=3):
    maps = (mask.astype(np.uint8) for mask in (reference, prediction))
    return score_case("case", *maps, affine, classes(1), tolerance_mm)[0]


def blobs(rng, shape=(10, 14, 12), share=0.25):
    field = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    return field > np.quantile(field, 1 - share)


def brute_force(reference, prediction, steps, tolerance_mm=3):
    def gaps(first, second):
        return cdist(np.argwhere(first) @ steps.T, np.argwhere(second) @ steps.T)

    between = gaps(*(mask & ~ndimage.binary_erosion(mask) for mask in (reference, prediction)))
    lists, voxels = (between.min(0), between.min(1)), gaps(reference, prediction)
    pooled, both = np.concatenate(lists), (reference & prediction).sum()
    return {
        "dice": 2 * both / (reference.sum() + prediction.sum()),
        "jaccard": both / (reference | prediction).sum(),
        "nsd": np.mean(pooled <= tolerance_mm),
        "adb": np.mean([d.mean() for d in lists]),
        "asd": pooled.mean(),
        "hd": pooled.max(),
        "hd95": max(np.percentile(d, 95) for d in lists),
        "avd": (voxels.min(0).mean() + voxels.min(1).mean()) / 2,
        "precision": both / prediction.sum(),
        "recall": both / reference.sum(),
    }


def metrics_of(found, keys=METRICS):
    return {key: getattr(found, key) for key in keys}


def test_known_values():
    reference, prediction = np.zeros((2, 24, 24, 12), bool)
    reference[4:14, 4:14, 3:8] = prediction[6:16, 4:14, 3:9] = prediction[20:22, 20:22, 9:11] = True
    expected = {
        "dice": 0.722022, "jaccard": 0.564972, "adb": 1.024867, "asd": 1.045313, "hd": 11.754574,
        "hd95": 2.779359, "nsd": 0.987879, "avd": 0.498870, "reference_ml": 0.8,
        "prediction_ml": 0.9728, "lesions_found": 1, "lesions_missed": 0, "lesions_false": 1,
    }  # fmt: skip
    affine = grid(0.8, 0.8, 2.5)
    found = score(reference, prediction, affine)
    assert metrics_of(found, expected) == pytest.approx(expected, abs=1e-6)
    assert score(reference, prediction, affine, 1).nsd == pytest.approx(0.575758, abs=1e-6)


@pytest.mark.parametrize("tilt", [0, 20, 70])
@pytest.mark.parametrize("dense", [False, True])
def test_brute_force_under_rotation_and_shear(tilt, dense, monkeypatch):
    if dense:
        monkeypatch.setattr(distances, "DENSE_QUERIES", 0)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        shear, affine = np.eye(3), np.eye(4)
        shear[1, 0] = math.tan(math.radians(tilt))
        affine[:3, :3] = Rotation.random(rng=rng).as_matrix() @ shear * rng.uniform(0.5, 3, 3)
        reference, prediction = blobs(rng, share=0.5), blobs(rng)
        found = score(reference, prediction, affine)
        assert metrics_of(found) == pytest.approx(
            brute_force(reference, prediction, affine[:3, :3])
        )
        voxel_ml = abs(np.linalg.det(affine)) / 1000
        assert found.reference_ml == pytest.approx(reference.sum() * voxel_ml)


@pytest.mark.parametrize("dense", [False, True])
def test_stray_voxels_are_scored_without_the_space_between_them(dense, monkeypatch):
    if dense:
        monkeypatch.setattr(distances, "DENSE_QUERIES", 0)
        monkeypatch.setattr(distances, "DENSE_SHARE", 0)
    reference, prediction = np.zeros((2, 40, 50, 60), bool)
    reference[9:15, 20:26, 9:14] = prediction[10:17, 18:25, 9:16] = True
    prediction[[0, 18, 39, 39], [49, 22, 0, 2], [3, 12, 59, 59]] = True
    (masks,) = structure_masks([reference.view(np.uint8), prediction.view(np.uint8)], classes(1))
    assert masks[0].size < reference.size / 20
    found = score(reference, prediction, grid(2, 0.7, 1.3))
    expected = brute_force(reference, prediction, np.diag([2, 0.7, 1.3]))
    assert metrics_of(found) == pytest.approx(expected) and found.lesions_false == 4


def test_a_poor_mask_of_a_large_structure_takes_few_bytes_a_voxel():
    reference, prediction = np.zeros((2, 250, 200, 200), np.uint8)
    reference[:170] = prediction[80:] = 1
    tracemalloc.start()
    try:
        score_case("a", reference, prediction, np.eye(4), classes(1))
        assert tracemalloc.get_traced_memory()[1] < 16 * reference.size
    finally:
        tracemalloc.stop()


def test_offset_cubes_whose_step_equals_the_tolerance():
    reference, prediction = np.zeros((2, 12, 16, 16), bool)
    reference[2:6, 2:9, 2:9] = prediction[3:7, 4:11, 2:9] = True
    expected = brute_force(reference, prediction, np.diag([3.0, 1, 1]))
    as_in_a_header = grid(np.nextafter(np.float32(3), np.float32(4)), 1, 1)
    assert metrics_of(score(reference, prediction, as_in_a_header)) == pytest.approx(expected)


def test_a_2d_picture_has_outlines_for_surfaces():
    rng = np.random.default_rng(0)
    reference, prediction = blobs(rng, (30, 24)), blobs(rng, (30, 24))
    found = score(reference[None], prediction[None], grid(1, 0.7, 1.3))
    assert metrics_of(found) == pytest.approx(
        brute_force(reference, prediction, np.diag([0.7, 1.3]))
    )


def test_monai_and_simpleitk_agree():
    from benchmarks.monai_script import monai_scores

    rng, spacing = np.random.default_rng(1), [2.5, 0.7, 0.9]
    masks = blobs(rng, (14, 30, 26), 0.1), blobs(rng, (14, 30, 26), 0.1)
    expected = {key: found[0] for key, found in monai_scores(*masks, spacing, [1]).items()}
    images = [sitk.GetImageFromArray(mask.astype(np.uint8)) for mask in masks]
    for image in images:
        image.SetSpacing(spacing[::-1])
    hausdorff = sitk.HausdorffDistanceImageFilter()
    hausdorff.Execute(*images)
    expected["avd"] = hausdorff.GetAverageHausdorffDistance()
    assert metrics_of(score(*masks, grid(*spacing)), expected) == pytest.approx(expected, rel=1e-5)


def test_a_miss_takes_the_worst_values_and_an_absence_none():
    empty, blob = np.zeros((2, 4, 12, 6), bool)
    blob[1:3, 2:5, 2:5] = True
    affine = grid(1, 1, 0.5)  # edges of 4, 12 and 3 mm
    worst = {key: 0 if metric.is_share else 13 for key, metric in METRICS.items()}
    missed, false = score(blob, empty, affine), score(empty, blob, affine)
    assert metrics_of(missed) == metrics_of(false) == pytest.approx(worst)
    assert (missed.lesions_missed, missed.lesions_false, false.lesions_false) == (1, 0, 1)
    absent = score(empty, empty, affine)
    assert np.isnan(list(metrics_of(absent).values())).all()
    summary = summarise([[score(blob, blob, affine)], [missed], [absent]], 3)
    assert (summary.dice, summary.mean["hd"], summary.structures[0].absent) == (0.5, 6.5, 1)


def test_means_go_over_cases_and_then_over_structures():
    per_case = np.array([[1, np.nan, np.nan], [0.5, 0.25, np.nan]])
    assert mean_dice(per_case) == (0.75 + 0.25) / 2


def test_lesions_touch_at_corners_and_count_once():
    reference, prediction = np.zeros((2, 3, 4, 20), bool)
    reference[0, 0, 0] = reference[1, 1, 1] = True  # one lesion
    reference[0, 0, [4, 6, 10]] = True
    prediction[0, 0, 4:7] = True  # finds two
    prediction[2, 3, [14, 17]] = True
    found = score(reference, prediction, grid(1, 1, 1))
    assert (found.lesions_found, found.lesions_missed, found.lesions_false) == (2, 2, 2)


@pytest.mark.parametrize("values", [(1, 4, 9), (3, 70_000, 2**31 - 1)])
def test_each_class_scores_as_it_would_alone(values):
    rng = np.random.default_rng(2)
    maps = np.zeros((2, 14, 18, 16), np.int32)
    for label_map in maps:
        for value in values[1:]:
            label_map[2:12, 3:17, 1:13][blobs(rng, share=0.08)] = value
    absent, *present = score_case("case", *maps, grid(2, 1, 0.5), classes(*values))
    assert math.isnan(absent.dice)
    for value, found in zip(values[1:], present, strict=True):
        assert found.label == str(value)
        assert metrics_of(found) == pytest.approx(brute_force(*maps == value, np.diag([2, 1, 0.5])))


def test_regions_join_their_values_and_ignored_voxels_count_for_nothing():
    labels = Labels((Structure("whole", (1, 2)), Structure("core", (2,))), (1, 2), ignore=3)
    reference = np.array([[[0, 1, 1, 2, 2, 3, 3, 0]]])
    prediction = np.array([[[1, 1, 2, 2, 0, 2, 1, 0]]])
    assert dice_scores(reference, prediction, labels) == pytest.approx([6 / 8, 2 / 4])
    assert score_case("case", reference, prediction, np.eye(4), labels)[0].label == "1+2"


def test_one_drawn_slice_has_the_distances_of_its_outline():
    reference, prediction = np.full((5, 30, 30), 9, np.uint8), np.zeros((5, 30, 30), np.uint8)
    reference[2] = 0
    reference[2, 5:20, 5:20] = prediction[1:4, 9:24, 5:22] = 1
    found = score_case("a", reference, prediction, grid(5, 1, 1), classes(1, ignore=9))[0]
    expected = brute_force(reference[2] == 1, prediction[2] == 1, np.eye(2))
    assert metrics_of(found) == pytest.approx(expected)

    reference[2, 3:22, 3:22], reference[2, 12, 8:16] = 9, 1  # a scribble shows no border
    found = score_case("a", reference, prediction, grid(5, 1, 1), classes(1, ignore=9))[0]
    assert found.dice > 0 and math.isnan(found.hd95)


def test_volumes_and_lesion_counts():
    mask = np.zeros((6, 8, 8), np.uint8)
    mask[0, :2, :2] = mask[4:, 5:, 5:] = 4
    rows = structure_volumes("case", mask, grid(5, 2, -1), classes(1, 4))
    assert [(row["label"], row["lesions"]) for row in rows] == [("1", 0), ("4", 2)]
    assert [row["volume_ml"] for row in rows] == pytest.approx([0, 0.22])


@pytest.mark.skipif(not ABDOMEN.exists(), reason="needs ../shared/data/abdomen-ct")
def test_real_structures_agree_with_simpleitk():
    files = [ABDOMEN / name for name in ("labels.nii.gz", "labels_other_model.nii.gz")]
    maps = [np.asanyarray(nibabel.load(file).dataobj).astype(np.uint8) for file in files]
    values = np.intersect1d(*maps)[1:].tolist()
    measures = sitk.LabelOverlapMeasuresImageFilter()
    measures.Execute(*map(sitk.GetImageFromArray, maps))
    expected = [measures.GetDiceCoefficient(value) for value in values]
    assert dice_scores(*maps, classes(*values)) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 3, 1), (3, 1, 1)])
def test_components_of_one_line_of_voxels(shape):
    assert components(np.array([True, False, True]).reshape(shape))[1] == 2
