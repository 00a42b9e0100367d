import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import psutil
import pytest
import xxhash
from filelock import FileLock
from pydantic_core import to_json

from autoseg.errors import InputError
from autoseg.experiment_planning import scans
from autoseg.experiment_planning.cache import cache_cases
from autoseg.experiment_planning.label_stats import sample_locations
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.preprocess import preprocess
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.volumes.io import read_channels, read_labels
from tests.planning import Project
from tests.training import SMALL_FLAGS, command


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, channels=("CT", "PET"), unlabelled=1, test=1)
    project.plan()
    return project


def inodes(project):
    return {path.name: path.stat().st_ino for path in project.folder.rglob("*.npz")}


def test_an_entry_is_a_plain_npz_of_what_prediction_would_see(project):
    planned, entry = project.load(), pickle.loads(pickle.dumps(project.cached()[0]))
    volume = read_channels(planned.dataset.train["case_00"].images, 2)
    expected, _ = preprocess(volume, planned.plan.preprocessing(planned.plan.configuration("3d")))
    arrays, label = entry.open(), read_labels(project.label(0)).data[0]
    with zipfile.ZipFile(entry.path) as archive, np.load(entry.path) as stored:
        assert archive.testzip() is None
        for image in (arrays.image, stored["image"]):
            np.testing.assert_array_equal(image, expected.astype(np.float16))
        np.testing.assert_array_equal(stored["label"], label)
    np.testing.assert_array_equal(arrays.label, label)
    for index in (1, 2):
        np.testing.assert_array_equal(arrays.locations[index], np.argwhere(label == index))
    assert arrays.image.ctypes.data % 64 == 0


def test_open_entries_hold_no_descriptor_once_dropped(project):
    entries, before = project.cached(), psutil.Process().num_fds()
    assert sum(entry.open().label.any() for entry in entries * 50) == 300
    assert psutil.Process().num_fds() <= before


def test_locations_spread_over_large_classes_and_skip_ignored_voxels():
    label = np.zeros((60, 100, 100), np.uint8)
    label[5:, 10:90, 20:], label[:5] = 1, 2
    locations = sample_locations(label, ignore_index=2)
    assert list(locations) == [0, 1]
    assert 10_000 <= len(locations[1]) < 11_000
    assert set(label[tuple(locations[1].T)]) == {1}
    assert set(label[tuple(locations[0].T)]) == {0, 1}
    np.testing.assert_allclose(locations[1].mean(0), np.argwhere(label == 1).mean(0), atol=1)


def test_an_ignore_label_becomes_the_last_index(tmp_path):
    project = Project(tmp_path, cases=2)
    with project.edit("dataset.json") as description:
        description["labels"]["ignore"] = 3
    with project.voxels(project.label(0)) as data:
        data[:2] = 3
    assert project.plan().channels[0].low > -500  # the ignored air is no foreground
    arrays = project.cached()[0].open()
    assert (arrays.label[..., :2] == 3).all()
    assert len(arrays.locations[0]) == 12 * 20 * 14


def test_only_changed_cases_are_redone(project):
    before, state = inodes(project), project.label(2).stat()
    with project.voxels(project.label(2)) as data:
        data[5, 0, 0] = 1
    os.utime(project.label(2), ns=(state.st_atime_ns, state.st_mtime_ns))
    project.plan()
    assert {name for name, _ in inodes(project).items() - before.items()} == {"case_02.npz"}
    assert project.cached()[2].open().label[0, 0, 5] == 1


def test_copied_touched_or_chmodded_files_are_not_read_again(
    project, monkeypatch, tmp_path_factory
):
    copy = tmp_path_factory.mktemp("elsewhere") / "copy"
    shutil.copytree(project.root, copy, copy_function=shutil.copyfile)
    before = inodes(project)
    project.image(0).touch()
    project.label(1).chmod(0o444)
    monkeypatch.setattr(scans, "read_channels", None)
    project.cached()
    project.plan()
    plan_and_preprocess(1, root=copy)
    assert inodes(project) == before


def test_the_cache_and_fingerprint_of_the_first_version_serve_on(project, monkeypatch):
    shutil.rmtree(project.cached()[0].path.parent)
    with monkeypatch.context() as patch:
        patch.setattr(scans, "content", scans.stamp)
        project.plan()
    path, before = project.folder / "fingerprint.json", inodes(project)
    stored = json.loads(path.read_text()) | {"checksum": ""}
    for facts in stored["cases"].values():
        del facts["content"], facts["traits"], facts["largest_component"]
    stored["checksum"] = xxhash.xxh3_64_hexdigest(to_json(stored))
    path.write_bytes(to_json(stored))
    # Only the stored fingerprint tells a copy from another data set of this name.
    copy = shutil.copytree(project.raw, project.root / "node" / project.raw.name)
    assert load_planned(copy, project.root).ranges().least.lowest[0] == -1024
    project.plan()
    assert inodes(project) == before


def test_a_stale_or_damaged_entry_is_never_used(project):
    first, second, *_ = project.cached()
    with project.voxels(project.label(0)) as data:
        data[5, 0, 0] = 2
    second.path.write_bytes(second.path.read_bytes()[:-300])
    fresh = project.cached()
    assert fresh[0].open().label[0, 0, 5] == 2
    assert fresh[1].open().label.any()
    with pytest.raises(InputError, match="changed while in use"):
        first.open()


def test_cases_of_one_name_stay_apart_and_labels_can_be_hidden(project):
    for path in list(project.raw.glob("*Ts/*")):
        path.rename(path.with_name(path.name.replace("test", "case")))
    planned = project.load()
    dataset, plan = planned.dataset, planned.plan
    train, test = dataset.train["case_00"], dataset.test["case_00"]
    cases = [train, test, replace(train, label=None), dataset.unlabelled["extra_00"]]
    arrays = [
        c.open() for c in cache_cases(planned, plan.preprocessing(plan.configuration("3d")), cases)
    ]
    assert [np.array_equal(a.image, arrays[0].image) for a in arrays] == [True, False, True, False]
    assert [a.label is None for a in arrays] == [False, False, True, True]
    assert planned.facts(train) == planned.facts(cases[2]) != planned.facts(test)


def test_old_entries_go_unless_another_command_uses_them(project):
    planned = project.load()
    coarse = replace(planned.plan.configuration("3d"), spacing_mm=(4, 2, 2))
    (other,) = cache_cases(
        planned, planned.plan.preprocessing(coarse), [planned.dataset.train["case_00"]]
    )
    for path in list(project.raw.glob("imagesUn/*")):
        path.unlink()
    with FileLock(other.path.with_name(".used-by-another")):
        project.plan()
    assert other.path.exists()
    assert "extra_00.npz" not in inodes(project)
    project.plan()
    assert not other.path.parent.exists()


def test_a_read_only_cache_trains_if_it_is_complete(project):
    # Root must give up its right to write anywhere.
    user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if user and not shutil.which("setpriv"):
        pytest.skip("needs setpriv, or a user other than root")

    def train(fold):
        words = command("train", 1, "3d", "nnUNet", fold, "--steps", 1, *SMALL_FLAGS)
        return subprocess.run([*user, *words], cwd=project.root, capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", project.folder, project.raw], check=True)
    assert (done := train(0)).returncode == 0, done.stderr
    project.label(0).chmod(0o644)
    with project.voxels(project.label(0)) as data:
        data[5, 0, 0] = 2
    assert "is read-only and lacks case_00" in train(1).stderr


AS_ON_WINDOWS = """
import os, sys, psutil
from autoseg.experiment_planning.cache import cache_cases, remove_outdated
from autoseg.experiment_planning.planned import load_planned

def keep_open_files(event, arguments):
    if event == "os.remove":
        doomed = os.stat(arguments[0], dir_fd=arguments[1] if arguments[1] > 0 else None)
        if any(os.path.samestat(doomed, os.stat(f.fd)) for f in psutil.Process().open_files()):
            raise PermissionError(13, "The file is in use", arguments[0])

sys.addaudithook(keep_open_files)
planned = load_planned(1, sys.argv[1])
wanted = [planned.plan.preprocessing(each) for each in planned.plan.configurations.values()]
for preprocessing in wanted:
    cache_cases(planned, preprocessing, list(planned.dataset.train.values()))
remove_outdated(planned, wanted[:1])
"""


def test_claims_end_cleanly_where_an_open_file_cannot_be_deleted(project):
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, project.root], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    (kept,) = project.folder.glob("cache_*")
    assert not list(kept.glob(".used-by-*"))


def test_a_cache_that_was_deleted_is_built_again_by_the_same_process(project):
    project.cached()
    shutil.rmtree(*project.folder.glob("cache_*"))
    assert all(entry.path.exists() for entry in project.cached())
