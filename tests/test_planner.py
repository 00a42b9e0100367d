import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from autoseg.errors import InputError
from autoseg.experiment_planning.facts import CaseFacts
from autoseg.experiment_planning.fingerprint import Fingerprint
from autoseg.experiment_planning.mirroring import swapping_axes
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.experiment_planning.sizing import target_spacing
from autoseg.experiment_planning.topology import fit_topology
from tests.planning import ORIENTATIONS, Project, assert_same_arrays
from tests.synthetic import save_nifti

DATA = Path(__file__).parents[2] / "shared" / "data"
# What nnU-Net 2.8.1 plans: spacing, patch, batch, strides, then patch and batch under ResEnc M.
NNUNET = {
    "Task04_Hippocampus": {
        "3d": ((1, 1, 1), (40, 56, 40), 9, "111 222 222 222", (40, 56, 40), 58),
        "2d": ((1, 1), (1, 56, 40), 366, "111 122 122 122", (1, 56, 40), 1618),
    },
    "Dataset005_SarcomaPETCT": {
        "3d": ((3.27, 1.953124, 1.953124), (64, 96, 96), 2, "111" + " 222" * 4, (64, 96, 96), 9),
        "2d": ((1.953124, 1.953124), (1, 96, 96), 154, "111" + " 122" * 4, (1, 96, 96), 366),
    },
    "Dataset006_ChestCT": {
        "3d": (
            (2.5, 0.7617185, 0.7617185),
            (56, 192, 192),
            2,
            "111 122 222 222 222 122",
            (48, 192, 192),
            2,
        ),
        "2d": ((0.7617185, 0.7617185), (1, 512, 512), 12, "111" + " 122" * 7, (1, 512, 512), 13),
        "3d_lowres": (
            (2.813772, 1.417021, 1.417021),
            (80, 192, 160),
            2,
            "111 222 222 222 222 122",
            (80, 192, 160),
            2,
        ),
    },
}


@pytest.mark.skipif(not DATA.is_dir(), reason="the real scans in ../shared/data are not here")
@pytest.mark.parametrize("name", NNUNET)
def test_real_data_gets_nnunets_plan(name, tmp_path):
    plan = plan_and_preprocess(DATA / name, root=tmp_path)
    planned = load_planned(DATA / name, tmp_path)
    assert plan.transpose == (0, 1, 2)
    assert plan.configurations.keys() - {"3d_cascade"} == NNUNET[name].keys()
    for key, (spacing, *expected) in NNUNET[name].items():
        ours, residual = plan.configurations[key], planned.sized(key, residual=True)
        strides = " ".join("".join(map(str, stride)) for stride in ours.strides)
        assert ours.spacing_mm[-len(spacing) :] == pytest.approx(spacing, rel=2e-6)
        assert [ours.patch, ours.batch, strides, residual.patch, residual.batch] == expected
    if "3d_lowres" in plan.configurations:
        assert plan.configuration("3d_cascade_fullres").previous_stage == "3d_lowres"
        assert [c.batch_dice for c in plan.configurations.values()] == [True, True, False, True]


def test_thick_slices_are_pooled_late_and_get_flat_kernels():
    patch, kernels, strides = fit_topology((5, 1, 1), (15, 60, 60))
    assert patch == (16, 64, 64)
    assert kernels == ((1, 3, 3), (1, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3))
    assert strides == ((1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2))
    assert fit_topology((None, 1, 1), (9, 30, 30), max_levels=2) == (
        (1, 30, 30),
        ((1, 3, 3), (1, 3, 3)),
        ((1, 1, 1), (1, 2, 2)),
    )


def facts(shape=(9, 9, 9), spacing=(1, 1, 1), **labels):
    return CaseFacts(
        stamp="", digest="", shape=shape, cropped_share=1, spacing_mm=spacing, ranges=(), **labels
    )


@pytest.mark.parametrize(("slices", "expected"), [(10, 6), (100, 10)])
def test_few_thick_slices_take_the_tenth_percentile(slices, expected):
    cases = {str(mm): facts((slices, 200, 200), (mm, 1, 1)) for mm in range(5, 16)}
    assert target_spacing(Fingerprint(cases=cases))[0] == (expected, 1, 1)


def placed(rng, places, sizes=None):
    """A case with a class 20 mm wide near each of `places`, which are by label value."""
    return facts(
        voxels={value: (sizes or {}).get(value, 4000) for value in places},
        extent_mm=dict.fromkeys(places, (20, 20, 20)),
        centre_mm={value: tuple(rng.normal(place, 1.5)) for value, place in places.items()},
    )


def test_only_classes_that_keep_their_sides_rule_out_an_axis():
    rng = np.random.default_rng(0)

    def swaps(make):
        return swapping_axes([make(number) for number in range(20)])

    twins = {3: (2, 0, -40), 7: (-2, 0, 40)}
    assert swaps(lambda _: placed(rng, twins)) == {2: (3, 7)}
    assert swaps(lambda _: placed(rng, {1: (0, -10, 0), 2: (0, 10, 0)})) == {1: (1, 2)}
    assert swaps(lambda _: placed(rng, twins, sizes={3: 100_000})) == {}
    assert swaps(lambda _: placed(rng, {1: (9, 9, 9), 2: (9, 9, 10)})) == {}
    assert swaps(lambda _: placed(rng, dict(enumerate(rng.normal(0, 40, (2, 3)), 1)))) == {}
    # A heart: one of the two lies within a wall. Twins with a wall each stay twins.
    assert swaps(lambda _: placed(rng, twins | {8: twins[7]})) == {}
    assert swaps(lambda _: placed(rng, twins | {4: twins[3], 8: twins[7]})) == {2: (3, 7)}
    # One side in each scan, and twins among many classes that lie anywhere.
    assert swaps(lambda n: placed(rng, dict([list(twins.items())[n % 2]]))) == {2: (3, 7)}
    others = dict.fromkeys(range(10, 60), (0, 0, 0))
    crowd = swaps(lambda _: placed(rng, twins | others, sizes=dict.fromkeys(others, 50)))
    assert crowd[2] == (3, 7)


def test_mirror_axes_are_the_transposed_ones(tmp_path):
    plan = Project(tmp_path, spacing=(1, 1, 2.5)).plan()  # the classes lie front and back
    assert (plan.transpose, plan.mirror_axes) == ((2, 0, 1), (0, 1))
    assert "blob1 and blob2" in plan.reasons["mirror_axes"]


def test_pictures_get_a_2d_plan_that_keeps_left_and_right_apart(tmp_path):
    raw, rng = tmp_path / "raw/Dataset001_Pictures", np.random.default_rng(0)
    mask = np.zeros((30, 40), np.uint8)
    mask[10:20, 4:12], mask[10:20, 28:36] = 1, 2
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for name in "abc":
        Image.fromarray(rng.integers(1, 255, mask.shape, np.uint8)).save(
            raw / f"imagesTr/{name}.png"
        )
        Image.fromarray(mask).save(raw / f"labelsTr/{name}.png")
    plan = plan_and_preprocess(1, root=tmp_path)
    assert (list(plan.configurations), plan.mirror_axes) == (["2d"], (1,))
    assert plan.configurations["2d"].patch == (1, 32, 40)
    with pytest.raises(InputError, match=r"Choose from 2d.*single slices"):
        plan.configuration("3d_fullres")


def test_all_48_orientations_give_the_same_plan_and_arrays(tmp_path):
    clean, turned = (Project(tmp_path / n, cases=48, shape=(8, 14, 12)) for n in ("a", "b"))
    for number, turn in enumerate(ORIENTATIONS):
        for path in ("image", "label"):
            data = np.asarray(nib.load(getattr(clean, path)(number)).dataobj)
            image = nib.Nifti1Image(data, np.diag([0.8, 1 + number / 99, 2.5, 1]))
            nib.save(image, getattr(clean, path)(number))
            # The label map is stored in yet another order than its image.
            order = turn if path == "image" else ORIENTATIONS[number - 7]
            nib.save(image.as_reoriented(order), getattr(turned, path)(number))
    assert clean.plan() == turned.plan()
    assert_same_arrays(clean, turned)
    digests = [
        [(f.digest, f.label_digest) for f in p.load().fingerprint.cases.values()]
        for p in (clean, turned)
    ]
    assert digests[0] == digests[1]


def test_padding_storage_type_and_spelling_of_ct_change_nothing(tmp_path):
    clean, other = Project(tmp_path / "a"), Project(tmp_path / "b", channels=("ct",))
    for number, dtype in enumerate((np.int16, np.float32, np.float64)):
        with other.voxels(other.image(number), dtype) as data:
            data[0] = -3024
    assert clean.plan() == other.plan()
    assert_same_arrays(clean, other)


def test_without_dataset_json_the_modality_and_the_classes_are_inferred(tmp_path):
    clean, bare = (Project(tmp_path / n, channels=("CT", "T2")) for n in "ab")
    (bare.raw / "dataset.json").unlink()
    expected, plan = clean.plan(), bare.plan()
    assert (plan.channels[0], plan.labels.values) == (expected.channels[0], (0, 1, 2))
    assert "inferred as CT" in plan.reasons["channels.0"]
    assert_same_arrays(clean, bare)


def test_each_channel_gets_the_scheme_of_its_name_and_the_foregrounds_statistics(tmp_path):
    names = ("CT", "PET SUV", "CTA", "noNorm", "rescale_to_0_1", "rgb_to_0_1")
    project = Project(tmp_path, channels=names, shape=(24, 40, 32), cases=3)
    channels = project.plan().channels
    assert [c.scheme for c in channels] == ["window", "log", "zscore", "none", "rescale", "rgb"]
    inside = np.concatenate(
        [
            nib.load(project.image(n)).get_fdata()[nib.load(project.label(n)).get_fdata() > 0]
            for n in range(3)
        ]
    )
    ct = channels[0]
    expected = [*np.percentile(inside, [0.5, 99.5]), inside.mean(), inside.std()]
    assert [ct.low, ct.high, ct.mean, ct.std] == pytest.approx(expected, abs=3)
    assert ct.hounsfield


def test_a_foreground_of_one_value_still_gets_a_useful_window(tmp_path):
    project = Project(tmp_path, classes=1)
    for number in range(6):
        with project.voxels(project.image(number)) as data:
            data[nib.load(project.label(number)).get_fdata() > 0] = 300
    project.plan()
    arrays = project.cached()[0].open()
    assert arrays.image[0][arrays.label > 0].min() > arrays.image[0][arrays.label == 0].max() + 1


def test_scans_that_are_mostly_zero_are_standardised_inside_the_body(tmp_path):
    project = Project(tmp_path, channels=("T1",))
    for number in range(6):
        with project.voxels(project.image(number)) as data:
            data[:5], data[:9, :4] = 0, 0
    assert project.plan().channels[0].masked
    image = project.cached()[0].open().image.astype(float)
    assert image.shape == (1, 12, 20, 11)
    assert not image[0, :, :4, :4].any()
    assert image[image != 0].std() == pytest.approx(1, abs=0.01)


def test_facts_match_a_hand_count(tmp_path):
    project = Project(tmp_path)
    mask = np.zeros((12, 20, 16), np.uint8)
    mask[1:3, 2:5, 3:7] = mask[8, 9, 10] = 2
    save_nifti(project.label(0), mask)
    project.plan()
    found = project.load().fingerprint.cases["case_00"]
    assert (found.voxels, found.components, found.extent_mm) == ({2: 25}, {2: 2}, {2: (16, 8, 8)})
    # The 2x3x4 block has 12, 8 and 6 runs along the three axes, and the lone voxel one on each.
    assert found.chord_mm[2] == pytest.approx((2 * 25 / 13, 25 / 9, 25 / 7), abs=1e-3)


@pytest.mark.parametrize(
    ("preset", "patch", "window", "folds"),
    [
        ("p20", (64, 160, 160), (-1000, 400), 2),
        ("mosmed", (32, 160, 160), (-1000, 400), 5),
        ("vestibule", (8, 224, 224), (-1300, 2700), 1),
    ],
)
def test_presets_fix_the_papers_settings(preset, patch, window, folds, tmp_path):
    project = Project(tmp_path, spacing=(8, 1.62, 1.62))  # which no preset resamples
    plan = project.plan(preset=preset)
    full = plan.configurations["3d"]
    assert (full.patch, full.batch, plan.folds, plan.mirror_axes) == (patch, 2, folds, (0, 1, 2))
    assert plan.configurations["2d"].patch == (1, *patch[1:])
    assert preset == "vestibule" or full.strides == ((1, 1, 1), *[(2, 2, 2)] * 4)
    stored = nib.load(project.image(0)).get_fdata().T
    expected = np.interp(stored, window, (0, 1))
    np.testing.assert_allclose(project.cached()[0].open().image[0], expected, atol=1e-3)
    assert project.plan() == plan


def test_less_memory_gives_a_smaller_patch_and_a_cascade(tmp_path):
    project = Project(tmp_path, cases=2, shape=(64, 96, 96), spacing=(1, 1, 1))
    assert list(project.plan().configurations) == ["3d", "2d"]
    plan = project.plan(memory_gb=0.1, configurations=["3d_lowres"])
    coarse = plan.configurations["3d_lowres"]
    assert np.prod(coarse.patch) >= 0.24 * np.prod(project.cached("3d_lowres")[0].shape)
    assert json.loads((project.folder / "plans.json").read_text())["reasons"]["3d_cascade"]
