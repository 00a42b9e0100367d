"""Which raw files a plan and its cache stand on."""

import shutil

import pytest
import SimpleITK as sitk

from autoseg.datasets.cases import Case
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.experiment_planning.scans import stamp
from autoseg.volumes.io import read_volume
from tests.planning import Project
from tests.refusal import refused
from tests.synthetic import make_dataset

SMALL = {"cases": 2, "shape": (8, 12, 10)}


def test_a_data_set_planned_by_path_is_known_by_number_and_name(tmp_path):
    raw, root = make_dataset(tmp_path / "elsewhere", **SMALL), tmp_path / "work"
    plan_and_preprocess(raw, root=root)
    for spelling in (1, "blobs", raw.name):
        assert load_planned(spelling, root).dataset.folder == raw
    moved = raw.rename(tmp_path / raw.name)
    with refused(raw, "gone"):
        load_planned(1, root)
    plan_and_preprocess(moved, root=root)
    assert load_planned(1, root).dataset.folder == moved


def test_a_copied_workspace_uses_its_own_scans(tmp_path):
    raw = make_dataset(tmp_path / "one/downloads", **SMALL)
    plan_and_preprocess(raw, root=tmp_path / "one")
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert load_planned(1, copy).dataset.folder.is_relative_to(copy)


def test_a_namesake_is_refused_and_a_copy_is_not(tmp_path):
    first, other = (make_dataset(tmp_path / str(seed), seed=seed, **SMALL) for seed in (0, 1))
    plan = plan_and_preprocess(first, root=tmp_path)
    for command in (plan_and_preprocess, load_planned):
        with refused(first, other):
            command(other, root=tmp_path)
    copy = shutil.copytree(first, tmp_path / "scratch" / first.name)
    assert load_planned(copy, tmp_path).plan == plan
    plan_and_preprocess(other, root=tmp_path, overwrite=True)
    assert load_planned(1, tmp_path).dataset.folder == other


def test_a_plain_rerun_keeps_every_planned_cache_and_every_result(tmp_path):
    project = Project(tmp_path, cases=2, unlabelled=1)
    project.plan(configurations=["3d", "2d"], folds=2)
    checkpoint = tmp_path / "results" / project.raw.name / "Auto_3d/fold_0/checkpoint.pt"
    checkpoint.parent.mkdir(parents=True)
    checkpoint.write_text("weights")

    def state():
        costly = {path: path.stat().st_mtime_ns for path in (checkpoint, *tmp_path.rglob("*.npz"))}
        return costly, [(project.folder / n).read_text() for n in ("plans.json", "splits.json")]

    before = state()
    project.plan()
    assert len(before[0]) == 7
    assert state() == before


def test_an_edited_tiff_spacing_outdates_the_case(tmp_path):
    case = Case("a", (tmp_path / "a_0000.tif",))
    sitk.WriteImage(sitk.Image([4, 4, 2], sitk.sitkUInt8), case.images[0])
    stamps = {stamp(case)}
    for spacing in ([2, 1, 1], [2.5, 1, 1]):
        (tmp_path / "a.json").write_text(f'{{"spacing": {spacing}}}')
        stamps.add(stamp(case))
    assert len(stamps) == 3


@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
def test_a_data_file_of_another_name_outdates_the_case(ending, tmp_path):
    header = tmp_path / f"scan{ending}"
    sitk.WriteImage(sitk.Image([4, 4, 2], sitk.sitkUInt8), header)
    case = Case("a", (header.rename(tmp_path / f"a_0000{ending}"),))
    before = stamp(case)
    (tmp_path / "scan.raw").write_bytes(bytes(range(33)))
    assert read_volume(case.images[0]).data.max() == 31
    assert stamp(case) != before
