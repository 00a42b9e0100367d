"""Faults that show only in the voxels, or in the data set as a whole."""

import nibabel as nib
import numpy as np
import pytest

from autoseg.experiment_planning.converters.run import convert
from autoseg.experiment_planning.run import plan_and_preprocess
from tests.planning import Project, assert_same_arrays
from tests.refusal import refused
from tests.synthetic import make_dataset, save_nifti


def window(project, path):
    with project.voxels(path) as data:
        data[...] = np.interp(data, (-200, 150), (0, 255))


def test_one_run_names_every_fault_and_writes_nothing(tmp_path):
    project = Project(tmp_path, cases=12)
    project.image(0).write_bytes(project.image(0).read_bytes()[:-200])
    packed = project.label(0).read_bytes()
    project.label(0).write_bytes(packed[:-8] + bytes(4) + packed[-4:])  # a wrong checksum
    project.label(1).unlink()
    with project.voxels(project.image(2)) as data:
        data[...] = -77
    with project.voxels(project.label(3)) as data:
        data[3, 3, 3:5] = 7, 9
    window(project, project.image(4))
    for path in (project.image(7), project.label(7)):
        save_nifti(path, np.asarray(nib.load(path).dataobj).T, spacing=(900, 900, 900))

    lines = project.refusal().splitlines()
    for named in [
        (project.image(0), "cannot be read"),
        (project.label(0), "cannot be read"),
        (project.label(1), "missing"),
        (project.image(2), "-77"),
        (project.label(3), "[7, 9]", "[0, 1, 2]"),
        (project.image(4), "0 to 255", "-1024", "case_05"),
        (project.image(7), "5400 x 18000 x 14400", "limit"),
    ]:
        assert any(all(str(word) in line for word in named) for line in lines), named
    assert not project.folder.exists()


def test_a_windowed_unlabelled_scan_is_refused(tmp_path):
    project = Project(tmp_path, cases=2, unlabelled=1)
    window(project, project.raw / "imagesUn/extra_00_0000.nii.gz")
    with refused("The case extra_00", "0 to 255"):
        project.plan()


def test_a_wholly_windowed_set_is_fine_but_not_under_a_window_in_hu(tmp_path):
    project = Project(tmp_path, cases=2)
    for number in range(2):
        window(project, project.image(number))
    assert "from 0 to 255" in project.refusal(preset="p20")
    assert not project.plan().channels[0].hounsfield


def test_one_empty_label_map_is_kept_and_all_empty_ones_are_refused(tmp_path):
    project = Project(tmp_path, cases=2)
    with project.voxels(project.label(0)) as data:
        data[...] = 0
    project.plan()
    assert [len(case.open().locations) for case in project.cached()] == [0, 2]
    with project.voxels(project.label(1)) as data:
        data[...] = 0
    assert f"{project.raw / 'labelsTr'} is all background" in project.refusal()


@pytest.mark.parametrize("value", [4, 70_000])
def test_label_values_with_gaps_give_the_same_arrays(value, tmp_path):
    clean, gaps = Project(tmp_path / "a", cases=2), Project(tmp_path / "b", cases=2)
    with gaps.edit("dataset.json") as description:
        description["labels"]["blob2"] = value
    for number in range(2):
        with gaps.voxels(gaps.label(number), np.int32) as data:
            data[data == 2] = value
    assert clean.plan().channels == gaps.plan().channels
    assert gaps.load().plan.labels.values == (0, 1, value)
    assert_same_arrays(clean, gaps)


def test_an_image_given_as_a_label_map_is_refused(tmp_path):
    project = Project(tmp_path, cases=2)
    save_nifti(project.label(0), np.arange(12 * 20 * 16, dtype=np.int16).reshape(12, 20, 16))
    assert f"{project.label(0)} holds 3839 different values" in project.refusal()


def test_without_dataset_json_a_case_with_fewer_channels_is_refused(tmp_path):
    project = Project(tmp_path, cases=3, channels=("CT", "PET"))
    (project.raw / "dataset.json").unlink()
    (project.raw / "imagesTr/case_01_0001.nii.gz").unlink()
    assert "case_01 has 1 channel" in project.refusal()


def test_a_patient_among_both_training_and_test_cases_is_refused(tmp_path):
    project = Project(tmp_path, cases=2, test=1)
    with project.edit("dataset.json") as description:
        description["patients"] = {"case_01": "Ada", "test_00": "Ada"}
    assert "case_01, test_00" in project.refusal()


def test_values_that_the_cache_cannot_hold_are_refused(tmp_path):
    project = Project(tmp_path, cases=2, channels=("nonorm",))
    for number, factor in enumerate((50, 1000)):
        with project.voxels(project.image(number), np.float32) as data:
            data *= factor
    assert f"{project.image(1)} has values beyond" in project.refusal()
    assert [path.name for path in project.folder.rglob("*.npz")] == ["case_00.npz"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"folds": 0}, "--folds is 0"),
        ({"memory_gb": float("nan")}, "--memory is nan"),
        ({"preset": "p21"}, "p20, mosmed, vestibule"),
        ({"configurations": ["3d_lowres"]}, "Choose from 3d, 2d. Not planned"),
    ],
)
def test_a_wrong_option_is_refused_with_the_choices(options, named, tmp_path):
    project = Project(tmp_path, cases=2)
    assert named in project.refusal(**options)
    assert not project.folder.exists()


def test_a_windowed_scan_is_refused_among_scans_without_air(tmp_path):
    raw = make_dataset(tmp_path, cases=2, shape=(8, 12, 10))
    assert plan_and_preprocess(1, root=tmp_path).channels[0].hounsfield
    scan = raw / "imagesTr/case_01_0000.nii.gz"
    save_nifti(scan, np.arange(960).reshape(8, 12, 10).astype(np.uint8))
    with refused(scan, "0 to 255", "Hounsfield"):
        plan_and_preprocess(1, root=tmp_path)


def test_test_scans_without_label_maps_are_not_read(tmp_path):
    project = Project(tmp_path, cases=2)
    (project.raw / "imagesTs").mkdir()
    (project.raw / "imagesTs/trial_0000.nii.gz").write_bytes(project.image(0).read_bytes())
    (project.raw / "imagesTs/broken_0000.nii.gz").write_bytes(b"")
    project.plan()
    assert project.load().dataset.test == {}


@pytest.mark.parametrize("described", [True, False])
def test_masks_of_0_and_255_give_the_same_plan_and_arrays(described, tmp_path):
    clean, drawn = (Project(tmp_path / name, cases=3, classes=1) for name in "ab")
    for number in range(2):
        with drawn.voxels(drawn.label(number)) as data:
            data *= 255
    for project in () if described else (clean, drawn):
        (project.raw / "dataset.json").unlink()
    assert clean.plan() == drawn.plan()
    assert_same_arrays(clean, drawn)


def test_255_beside_the_declared_value_is_refused(tmp_path):
    project = Project(tmp_path, cases=2, classes=1)
    with project.voxels(project.label(0)) as data:
        data[0, 0, 0] = 255
    assert "label values [255]" in project.refusal()


@pytest.mark.parametrize("options", [{}, {"labels": {"nodule": 1}}])
def test_masks_of_1_and_of_255_convert_to_one_class(options, tmp_path):
    project = Project(tmp_path, cases=2, classes=1)
    with project.voxels(project.label(0)) as data:
        data *= 255
    scans, masks = project.raw / "imagesTr", project.raw / "labelsTr"
    convert("folders", scans, 2, masks=masks, root=tmp_path, **options)
    assert plan_and_preprocess(2, root=tmp_path).labels.values == (0, 1)
