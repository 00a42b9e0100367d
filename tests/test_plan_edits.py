import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from autoseg.errors import InputError
from autoseg.experiment_planning.plan_file import edited_parts, read_plan, settle
from autoseg.experiment_planning.splits import Split, read_splits
from tests.planning import NAME, Project
from tests.synthetic import save_nifti

STORED = Path(__file__).parent / "stored" / "v1"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.plan()
    return project


def put(project, key, value):
    with project.edit("plans.json") as part:
        *parents, last = (int(step) if step.isdecimal() else step for step in key.split("."))
        for step in parents:
            part = part[step]
        part[last] = value


def remove_a_case(project):
    project.image(5).unlink()
    project.label(5).unlink()
    with project.edit("dataset.json") as description:
        description["numTraining"] = 5


def test_stored_files_of_format_1_still_open():
    plan = settle(read_plan(STORED / "plans.json"), STORED / "plans.json")
    assert (plan.configurations["3d"].patch, plan.labels.values) == ((12, 20, 16), (0, 1, 2))
    assert edited_parts(plan) == ["mirror_axes"]
    assert read_splits(STORED / "splits.json") == (
        Split(("case_00",), ("case_02",), ("case_01",)),
        Split(("case_01", "case_02"), ("case_00",)),
    )


def test_an_edited_spacing_takes_effect_and_its_old_cache_goes(project):
    old = project.cached()[0].path
    put(project, "configurations.3d.spacing_mm", [4, 0.5, 1])
    assert project.cached()[0].shape == (6, 40, 16)
    plan = project.plan()
    assert plan.configurations["3d"].spacing_mm == (4, 0.5, 1)
    assert [plan.is_fixed("3d", key) for key in ("spacing_mm", "patch", "strides")] == [
        True,
        False,
        False,
    ]
    assert not old.parent.exists()


def test_the_levels_follow_an_edited_patch(project):
    put(project, "configurations.3d.patch", [32, 64, 64])
    assert np.prod(project.load().plan.configurations["3d"].strides, 0).tolist() == [8, 16, 16]
    assert project.plan() == project.load().plan


def test_an_edited_window_takes_effect(project):
    for key, value in {"low": -2000, "high": 0, "mean": 0, "std": 1024}.items():
        put(project, f"channels.0.{key}", value)
    image = project.cached()[0].open().image
    assert (image.min(), image.max()) == (-1, 0)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("configurations.3d.patch", [12, 21, 16], "Set it to [12, 24, 16]"),
        ("configurations.3d.patch", [12, 20], '"configurations.3d.patch.2"'),
        ("configurations.3d.batch", 0, '"configurations.3d.batch" is 0'),
        ("configurations.3d.batch_size", 2, '"configurations.3d.batch_size" (set to 2)'),
        ("configurations.3d.spacing_mm", [1e-3] * 3, 'spacing_mm" is [0.001, 0.001, 0.001]'),
        ("configurations.3d.strides", [[1, 1, 1]], '"configurations.3d.strides" has 1 entries'),
        ("configurations.3d.strides.0", [2, 2, 2], "begin with [1, 1, 1]"),
        ("configurations.3d.kernels.0", [2, 2, 2], "Use odd sizes"),
        ("configurations.3d.previous_stage", "4d", "previous_stage\" is '4d'"),
        ("configurations.2d.patch", [4, 16, 16], "means 2D"),
        ("channels.0.low", 5000, '"low" is 5000'),
        ("channels", [], '"channels" has []'),
        ("transpose", [0, 0, 1], '"transpose" is [0, 0, 1]'),
        ("mirror_axes", [3], '"mirror_axes.0" is 3'),
        ("labels.structures.1.values", [3], "declares only [0, 1, 3]"),
        ("preset", "p21", "\"preset\" is 'p21'"),
        ("as_planned", {}, "not for editing"),
        ("format_version", 2, "Upgrade autoseg"),
    ],
)
def test_a_wrong_edit_is_refused_with_its_key_and_value(project, key, value, named):
    put(project, key, value)
    edited = (project.folder / "plans.json").read_text()
    with pytest.raises(InputError, match=r"plans\.json") as caught:
        project.load()
    assert named in str(caught.value)
    assert named in project.refusal()
    assert (project.folder / "plans.json").read_text() == edited


def test_seeded_mutations_end_in_a_result_or_a_refusal(project):
    def places(data):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            if isinstance(data[key], dict | list):
                yield from places(data[key])

    rng, refused = np.random.default_rng(0), 0
    odd = [None, 0, -1, 2, 1e-30, 1e300, 4096, "x", [], {}, [[]], True]
    for name in ["plans.json"] * 40 + ["splits.json", "fingerprint.json"] * 5:
        original = (project.folder / name).read_text()
        with project.edit(name) as data:
            parent, key = (found := list(places(data)))[rng.integers(len(found))]
            parent[key] = odd[rng.integers(len(odd))]
        try:
            assert project.load().median_shape((2, 1, 1)) == (12, 20, 16)
        except InputError:
            refused += 1
        (project.folder / name).write_text(original)
    assert 20 < refused < 50


def test_planning_again_keeps_edits_until_told_otherwise(project):
    fresh = project.load().plan
    put(project, "mirror_axes", [2])
    put(project, "configurations.3d.batch", 7)
    with project.edit("plans.json") as plan:
        plan["configurations"]["mine"] = plan["configurations"]["3d"]
    remove_a_case(project)
    plan = project.plan()
    assert (plan.mirror_axes, plan.configuration("mine").batch) == ((2,), 7)
    assert plan.is_fixed("3d", "batch")
    assert project.plan() == plan
    assert "configurations.3d, configurations.mine, mirror_axes" in project.refusal(preset="p20")
    assert project.plan(overwrite=True).configurations["3d"] == fresh.configurations["3d"]


@pytest.mark.parametrize(("key", "value"), [("folds", 3), ("transpose", (2, 1, 0))])
def test_an_edited_option_is_carried_through_by_planning_again(project, key, value):
    put(project, key, value)
    with pytest.raises(InputError, match=f'"{key}" was set.*autoseg_plan_and_preprocess'):
        project.load()
    for _ in range(2):
        assert getattr(project.plan(), key) == value
    assert len(project.load().splits) == (3 if key == "folds" else 5)
    assert project.cached()[0].shape == ((12, 20, 16) if key == "folds" else (16, 20, 12))


def test_edited_splits_stay_until_told_otherwise(project):
    with project.edit("splits.json") as splits:
        splits[:] = [{"train": ["case_00"], "val": ["case_01"]}]
    for _ in range(2):
        assert project.plan().folds == 1
    assert "--overwrite" in project.refusal(folds=3)
    assert project.load().splits == (Split(("case_00",), ("case_01",)),)
    assert project.plan(folds=3, overwrite=True).folds == 3


@pytest.mark.parametrize("cache_deleted", [False, True])
def test_folds_never_change_under_a_trained_model_unless_told(project, cache_deleted):
    run = project.root / "results" / NAME / "Auto_3d" / "fold_0"
    for name in project.load().splits[0].val:
        save_nifti(run / f"validation/{name}.nii.gz", np.zeros((2, 2, 2), np.uint8))
    project.plan()
    remove_a_case(project)
    if cache_deleted:
        shutil.rmtree(project.folder)
    assert str(run) in project.refusal()
    project.plan(overwrite=True)
    assert "case_05" not in json.dumps(project.load().splits[0].train)


def test_labels_changed_in_dataset_json_need_a_new_plan(project):
    with project.edit("dataset.json") as description:
        description["labels"]["third"] = 3
    with pytest.raises(InputError, match=r'"labels".*autoseg_plan_and_preprocess'):
        project.load()
    assert project.plan().labels.values == (0, 1, 2, 3)


def test_training_before_planning_is_refused(tmp_path):
    with pytest.raises(InputError, match="Run autoseg_plan_and_preprocess -d 1"):
        Project(tmp_path, cases=1).load()
