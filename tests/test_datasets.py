import json
import shutil
import unicodedata

import pytest

from autoseg.datasets.cases import find_images, find_masks
from autoseg.datasets.dataset import labels_by_value, labels_from_json, load_dataset
from autoseg.datasets.labels import Labels, Structure
from autoseg.datasets.workspace import Workspace
from tests.refusal import refused
from tests.synthetic import make_dataset

CASES = ["case_00", "case_01", "case_02"]


@pytest.fixture
def raw(tmp_path):
    return make_dataset(tmp_path, cases=3, shape=(4, 6, 5), unlabelled=1, test=1)


def edit(raw, **changes):
    data = json.loads((raw / "dataset.json").read_text()) | changes
    kept = {key: value for key, value in data.items() if value is not None}
    (raw / "dataset.json").write_text(json.dumps(kept, indent=1))


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def names(images):
    return {case: [path.name for path in paths] for case, paths in images.items()}


def test_litter_changes_nothing(raw):
    clean = load_dataset(raw)
    for part in ("imagesTr", "labelsTr", "imagesUn"):
        touch(raw / part, "._case_00.nii.gz", ".DS_Store", "Thumbs.db", "__MACOSX/x.dcm", "a.txt")
    assert load_dataset(raw) == clean
    assert [list(part) for part in (clean.train, clean.unlabelled, clean.test)] == [
        CASES, ["extra_00"], ["test_00"],
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("files", "channels", "expected"),
    [
        (["a_0000.nii", "b.nii.gz", "study_0255.nii"], 1, {"a": [0], "b": [1], "study_0255": [2]}),
        (["a b.1.NII.GZ", "_é_0000.mha"], 1, {"a b.1": [0], "_é": [1]}),
        (["a_0001.nii", "a_0000.nrrd", "b.nii"], 2, {"a": [1, 0], "b": [2]}),
        (["brain_0001.nii", "brain_0002.nii"], 4, {"brain_0001": [0], "brain_0002": [1]}),
    ],
)
def test_files_are_grouped_into_cases(tmp_path, files, channels, expected):
    found = names(find_images(touch(tmp_path, *files), channels))
    assert found == {case: [files[i] for i in indices] for case, indices in expected.items()}


def test_one_file_brings_its_other_channels(tmp_path):
    touch(tmp_path, "a_0000.nii", "a_0001.nii", "ab_0000.nii")
    assert names(find_images(tmp_path / "a_0001.nii", 2)) == {"a": ["a_0000.nii", "a_0001.nii"]}


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["case1.nii", "case1.nii.gz"], ["case1.nii and", "case1.nii.gz"]),
        (["a.nii", "a_0000.nii"], ["a.nii", "a_0000.nii"]),
        (["Case.nii", "case.nii"], ["Case.nii", "case.nii"]),
        (["a_0000.nii", "a_0002.nii"], ["a_0001.nii is missing"]),
        (["line\nbreak.nii"], ["control character"]),
        (["notes.txt", "sub/a.nii"], ["notes.txt", "sub/", ".nii.gz", "DICOM"]),
    ],
)
def test_unclear_folders_are_refused(tmp_path, files, named):
    with refused(tmp_path, *named):
        find_images(touch(tmp_path, *files), 3)


def test_masks_keep_their_digits(tmp_path):
    assert list(find_masks(touch(tmp_path, "a_0000.nii", "a_0001.nii"))) == ["a_0000", "a_0001"]


def test_cases_numbered_from_0000_and_names_from_macos(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é")
    touch(tmp_path / "imagesTr", "s_0000.nii", "s_0001.nii", f"{decomposed}_0000.nii")
    touch(tmp_path / "labelsTr", "s_0000.nii", "s_0001.nii", "é.nii")
    assert list(load_dataset(tmp_path).train) == ["s_0000", "s_0001", "é"]


def test_links_are_followed_and_keep_their_names(raw, tmp_path):
    target = (raw / "imagesTr/case_00_0000.nii.gz").rename(tmp_path / "elsewhere.nii.gz")
    (raw / "imagesTr/case_00.nii.gz").symlink_to(target)
    (tmp_path / "Dataset009_Link").symlink_to(raw)
    dataset = load_dataset(tmp_path / "Dataset009_Link")
    assert (dataset.name, list(dataset.train)) == ("Dataset009_Link", CASES)
    target.unlink()
    with refused("case_00", "elsewhere.nii.gz"):
        load_dataset(raw)


def test_all_faults_are_listed_and_the_sound_cases_kept(raw):
    (raw / "imagesTr/case_00_0000.nii.gz").unlink()
    (raw / "labelsTr/case_01.nii.gz").unlink()
    touch(raw, "imagesUn/case_02.nii")
    with refused(
        "3 faults", "case_00_0000.nii.gz is missing", "case_01.nii.gz is missing", "imagesUn"
    ):
        load_dataset(raw)
    faults = []
    assert list(load_dataset(raw, faults).train) == ["case_02"]
    assert len(faults) == 3


def test_without_a_description_channels_are_counted(tmp_path):
    raw = make_dataset(tmp_path, cases=3, shape=(4, 6, 5), channels=("CT", "PET"))
    described = load_dataset(raw)
    (raw / "dataset.json").unlink()
    bare = load_dataset(raw)
    assert (bare.train, bare.labels, bare.channel_names) == (described.train, None, None)
    assert labels_by_value([4, 0, 1]) == Labels((Structure("1", (1,)), Structure("4", (4,))))


@pytest.mark.parametrize(
    "changes",
    [
        {"labels": {"2": "blob2", "0": "background", "1": "blob1"}},
        {"labels": {"blob2": "2", "blob1": [1]}},
        {"channel_names": None, "modality": {"0": "CT"}, "training": [{"image": ".\\imagesTr\\a"}]},
        {"channel_names": ["CT"], "modality": "computed tomography", "dataset": "A title"},
        {"numTraining": "3", "file_ending": None, "licence": {"any": ["thing"]}},
    ],
)
def test_spellings_of_the_description(raw, changes):
    clean = load_dataset(raw)
    edit(raw, **changes)
    text = (raw / "dataset.json").read_text()
    (raw / "dataset.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_dataset(raw) == clean


def test_the_dataset_key_replaces_the_folders(raw, monkeypatch):
    monkeypatch.setenv("SCANS", str((raw / "imagesTr").rename(raw.parent / "scans")))
    listed = {"x": {"images": ["$SCANS/case_01_0000.nii.gz"], "label": "labelsTr\\case_01.nii.gz"}}
    edit(raw, dataset=listed, numTraining=1, patients={"x": 17})
    dataset = load_dataset(raw)
    assert dataset.train["x"].images == (raw.parent / "scans/case_01_0000.nii.gz",)
    assert (dataset.train["x"].label, dataset.patients) == (
        raw / "labelsTr/case_01.nii.gz",
        {"x": "17"},
    )
    edit(raw, dataset={"../x": listed["x"]})
    with refused("../x", "slash"):
        load_dataset(raw)


def test_regions_keep_their_order_and_ignore_has_no_output():
    entries = {"background": 0, "whole": [3, 1, 2], "core": [2, 3], "enhancing": 3, "ignore": 4}
    labels = labels_from_json({"labels": entries, "regions_class_order": [1, 2, 3]}, "test")
    assert [s.values for s in labels.structures] == [(1, 2, 3), (2, 3), (3,)]
    assert (labels.region_order, labels.ignore, labels.outputs) == ((1, 2, 3), 4, 3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"labels": None}, ['"labels" is missing']),
        ({"labels": {"background": 0}}, ["0 classes"]),
        ({"labels": {"background": 1, "a": 0}}, ["labels.background", "1"]),
        ({"labels": {"a": 1, "b": 1}}, ['"a"', '"b"']),
        ({"labels": {"1": "a", "2": "a"}}, ["1 and 2"]),
        ({"labels": {"a": 1.5}}, ["labels.a", "1.5"]),
        ({"labels": {"a": -1}}, ["labels.a", "-1"]),
        ({"labels": {"a": 1, "ignore": 1}}, ["ignore", "1"]),
        ({"labels": {"a": [1, 2], "b": 2}}, ["regions_class_order"]),
        ({"labels": {f"c{v}": v for v in range(1002)}}, ["1001", "1000"]),
        ({"numTraining": 5}, ["numTraining", "5", "3"]),
        ({"channel_names": {"1": "CT"}}, ["channel_names", "'1'"]),
        ({"modality": {"0": "MRI"}}, ["CT", "MRI"]),
        ({"patients": {"case_0": "anna"}}, ["patients", "case_0"]),
        ({"strata": {"case_00": ["a"]}}, ["strata.case_00"]),
    ],
)
def test_faulty_descriptions_are_refused(raw, changes, named):
    edit(raw, **changes)
    with refused("dataset.json", *named):
        load_dataset(raw)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{\n "labels": {"a": 1}\n "numTraining": 3}', ["line 3", "column 2"]),
        ('{\n // why\n "labels": {"a": 1}}', ["line 2", "column 2"]),
        ('{"labels": {"a": 1, "a": 2}}', ['"a" twice', "1 and 2"]),
        ("[]", ["top level"]),
    ],
)
def test_faulty_json_is_refused(raw, text, named):
    (raw / "dataset.json").write_text(text)
    with refused("dataset.json", *named):
        load_dataset(raw)


def test_a_data_set_is_found_by_number_name_or_path(raw, tmp_path, monkeypatch):
    monkeypatch.chdir(raw)
    workspace = Workspace.at(tmp_path)
    for spelling in (1, "001", "Dataset001", "blobs", raw.name, raw, f"{raw}/", "."):
        assert workspace.find(spelling) == raw
    monkeypatch.setenv("AUTOSEG_ROOT", str(tmp_path))
    monkeypatch.setenv("nnUNet_raw", str(touch(tmp_path / "theirs", "Task04_Old/x")))
    assert Workspace.at(None).find(4) == tmp_path / "theirs/Task04_Old"
    with refused("7", "Dataset001_Blobs", "Task04_Old"):
        workspace.find(7)
    touch(tmp_path, "raw/Task01_Twin/x")
    with refused("Dataset001_Blobs", "Task01_Twin"):
        workspace.find(1)


def test_results_name_a_data_set_whose_scans_are_gone(raw, tmp_path):
    touch(tmp_path, "results/Dataset001_Blobs/x")
    shutil.rmtree(raw)
    assert Workspace.at(tmp_path).name_of(1) == "Dataset001_Blobs"
