import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from autoseg.cli.convert import main
from autoseg.datasets.dataset import load_dataset
from autoseg.experiment_planning.converters import run
from autoseg.experiment_planning.converters.run import convert
from tests.dicom_files import rectangle, write_rtstruct, write_series
from tests.downloads import make_mosmed, make_p20, make_p20_unlabelled
from tests.refusal import refused
from tests.synthetic import blob_case, save_nifti

SHAPE = (8, 16, 16)


def voxels(path):
    return np.asarray(nib.load(path).dataobj).T


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_p20_returns_windowed_scans_to_hounsfield_units(tmp_path):
    source = make_p20(tmp_path / "download", shape=SHAPE)
    extra = make_p20_unlabelled(tmp_path / "extra", shape=SHAPE)
    before = contents(source)
    arguments = ["p20", source, "-d", "1", "--unlabelled", extra, "--root", tmp_path]
    assert main(list(map(str, arguments))) == 0
    dataset = load_dataset(tmp_path / "raw/Dataset001_COVID19P20")
    assert (len(dataset.train), len(dataset.unlabelled)) == (8, 2)
    for name, case in dataset.train.items():
        stored = voxels(source / f"COVID-19-CT-Seg_20cases/{name}.nii.gz")
        hu = stored / 255 * 1500 - 1250 if name.startswith("radiopaedia") else stored
        np.testing.assert_allclose(voxels(case.images[0]), hu, atol=1e-3)
        assert (voxels(case.label) == voxels(source / f"Infection_Mask/{name}.nii.gz")).all()
    assert dataset.patients["radiopaedia_10_85902_1"] == dataset.patients["radiopaedia_10_85902_3"]
    assert len({dataset.patients[name] for name in dataset.train}) == 7
    assert sorted(dataset.strata.values()) == ["coronacases"] * 4 + ["radiopaedia"] * 4
    assert contents(source) == before


def test_both_namings_of_p20_give_the_same_files(tmp_path):
    found = []
    for number, long_names in ((1, False), (2, True)):
        make_p20(tmp_path / f"{number}/unpacked", shape=SHAPE, long_names=long_names)
        files = contents(convert("p20", tmp_path / str(number), number, root=tmp_path))
        found.append({path: data for path, data in files.items() if path.suffix == ".gz"})
    assert len(found[0]) == 16
    assert found[0] == found[1]


def test_p20_with_a_file_missing_writes_nothing(tmp_path):
    source = make_p20(tmp_path / "download", 2, SHAPE)
    (source / "Infection_Mask/coronacases_001.nii.gz").unlink()
    (source / "COVID-19-CT-Seg_20cases/coronacases_002.nii.gz").unlink()
    with refused("coronacases_001", "coronacases_002"):
        convert("p20", source, 1, root=tmp_path)
    with refused("masks"):
        convert("mosmed", source, 1, root=tmp_path)
    assert not (tmp_path / "raw").exists()


def test_mosmed_leaves_out_the_healthy(tmp_path):
    source = make_mosmed(tmp_path / "download", 2, 4, shape=SHAPE)
    dataset = load_dataset(convert("mosmed", source, 2, root=tmp_path))
    assert list(dataset.train) == ["study_0255", "study_0256"]
    assert list(dataset.unlabelled) == [f"study_{number}" for number in range(1000, 1004)]


def test_a_stopped_conversion_is_refused_and_carries_on(tmp_path, monkeypatch):
    source = make_mosmed(tmp_path / "download", 3, 1, 0, SHAPE)
    unbroken = contents(convert("mosmed", source, 1, root=tmp_path / "other"))
    write = run.write_volume

    def stop_at_one(volume, path):
        if "0257" in path.name:
            path.with_name(".partial-1.nii.gz").write_bytes(b"half")
            raise KeyboardInterrupt
        write(volume, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run, "write_volume", stop_at_one)
        convert("mosmed", source, 1, root=tmp_path)
    folder = tmp_path / "raw/Dataset001_MosMed"
    with refused(folder, "not written to the end"):
        load_dataset(folder)
    done = folder / "imagesTr/study_0255_0000.nii.gz"
    inode = done.stat().st_ino
    assert contents(convert("mosmed", source, 1, root=tmp_path)) == unbroken
    assert done.stat().st_ino == inode
    assert not list(folder.rglob(".partial*"))


def test_a_damaged_case_can_be_removed_and_the_rest_finished(tmp_path):
    source = make_mosmed(tmp_path / "download", 3, 0, 0, SHAPE)
    (source / "studies/CT-1/study_0256.nii.gz").write_bytes(b"")
    with refused("study_0256.nii.gz"):
        convert("mosmed", source, 1, root=tmp_path)
    for path in list(source.rglob("study_025[67]*")):
        path.unlink()
    assert list(load_dataset(convert("mosmed", source, 1, root=tmp_path)).train) == ["study_0255"]


def test_other_data_is_never_overwritten(tmp_path):
    source = make_mosmed(tmp_path / "download", 2, 0, 0, SHAPE)
    folder = convert("mosmed", source, 1, root=tmp_path)
    before = contents(folder)
    assert convert("mosmed", source, 1, root=tmp_path) == folder
    other = shutil.copytree(source, tmp_path / "copy")
    with refused(folder, "already holds"):
        convert("mosmed", other, 1, root=tmp_path)
    with refused(folder, "taken"):
        convert("mosmed", source, 1, root=tmp_path, name="Again")
    assert contents(folder) == before


@pytest.fixture
def source(tmp_path):
    """Cases a to d, of which d has no mask. `second/` has other masks for all of them."""
    for number, name in enumerate("abcd"):
        image, mask = blob_case(np.random.default_rng(number), SHAPE)
        save_nifti(tmp_path / f"data/images/{name}.nii", image[0])
        save_nifti(tmp_path / f"data/second/{name}.nii", mask * 3)
        if name != "d":
            save_nifti(tmp_path / f"data/masks/{name}.nii", mask)
    return tmp_path / "data"


def converted(source, root):
    assert main(["folders", str(source), "-d", "1", "--root", str(root)]) == 0
    return root / "raw/Dataset001_data"


@pytest.mark.parametrize("from_first_version", [False, True])
def test_converting_again_follows_the_source(source, tmp_path, from_first_version):
    folder = converted(source, tmp_path)
    if from_first_version:
        shutil.rmtree(folder / ".converted", ignore_errors=True)
    unchanged = (folder / "imagesTr/a_0000.nii.gz").stat()
    (source / "masks").rename(source / "first")
    (source / "second").rename(source / "masks")
    for part in ("images/b.nii", "masks/b.nii", "masks/c.nii"):
        (source / part).unlink()
    converted(source, tmp_path)
    assert (folder / "imagesTr/a_0000.nii.gz").stat().st_ctime_ns == unchanged.st_ctime_ns
    assert (folder / "replaced").exists() == from_first_version
    shutil.rmtree(folder / "replaced", ignore_errors=True)
    assert contents(folder) == contents(converted(source, tmp_path / "afresh"))
    dataset = load_dataset(folder)
    assert (list(dataset.train), list(dataset.unlabelled)) == (["a", "d"], ["c"])
    assert (voxels(dataset.train["a"].label) == voxels(source / "masks/a.nii")).all()


def test_converting_again_loses_no_edit(source, tmp_path):
    folder = converted(source, tmp_path)
    corrected = np.ones(SHAPE, np.uint8)
    for path in ("labelsTr/a", "labelsTr/b", "labelsTr/own", "imagesTr/own_0000"):
        save_nifti(folder / f"{path}.nii.gz", corrected)
    description = json.loads((folder / "dataset.json").read_text())
    description["labels"] = {"background": 0, "liver": 1, "tumour": 2}
    (folder / "dataset.json").write_text(json.dumps(description))
    for name in "bd":
        shutil.copy(source / "masks/c.nii", source / f"masks/{name}.nii")
    dataset = load_dataset(converted(source, tmp_path))
    assert list(dataset.train) == ["a", "b", "c", "d", "own"]
    assert [structure.name for structure in dataset.labels.structures] == ["liver", "tumour"]
    assert (voxels(dataset.train["a"].label) == corrected).all()
    assert (voxels(dataset.train["b"].label) == voxels(source / "masks/c.nii")).all()
    assert (voxels(folder / "replaced/1/labelsTr/b.nii.gz") == corrected).all()


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("images/c{}.nii", "masks/c{}.nii.gz"),
        ("imagesTr/c{}_0000.nii.gz", "labelsTr/c{}.nii.gz"),
        ("Scans/study_000{}.nii", "Segmentations/study_000{}_seg.nii"),
        ("volumes/volume-{}.nii", "labels/segmentation-{}.nii"),
        ("img/img000{}.nii.gz", "label/label000{}.nii.gz"),
    ],
)
def test_folders_are_paired_by_name(tmp_path, scan, mask):
    cases = [blob_case(np.random.default_rng(number), SHAPE) for number in range(3)]
    for number, (image, labels) in enumerate(cases):
        save_nifti(tmp_path / "my data" / scan.format(number), image[0])
        if number < 2:
            save_nifti(tmp_path / "my data" / mask.format(number), labels * 3)
    dataset = load_dataset(convert("folders", tmp_path / "my data", 7, root=tmp_path))
    assert (dataset.name, dataset.labels.values) == ("Dataset007_mydata", (0, 3, 6))
    assert len(dataset.unlabelled) == 1
    for case, (image, labels) in zip(dataset.train.values(), cases[:2], strict=True):
        assert (voxels(case.images[0]) == image[0]).all()
        assert (voxels(case.label) == labels * 3).all()


def test_folders_with_named_channels_and_classes(tmp_path, capsys):
    image, mask = blob_case(np.random.default_rng(0), SHAPE, channels=("CT", "PET"))
    for path, data in (("a/x_0000.mha", image[0]), ("a/x_0001.mha", image[1]), ("b/x.nrrd", mask)):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        sitk.WriteImage(sitk.GetImageFromArray(data), tmp_path / path)
    common = f"folders {tmp_path}/a --masks {tmp_path}/b --root {tmp_path} --channels CT PET"
    assert main(f"{common} -d Dataset001_Two --labels liver=1".split()) == 1
    assert "x.nrrd has the values [2]" in capsys.readouterr().err
    assert main(f"{common} -d 1 --labels liver=1 tumour=2".split()) == 0
    folder = tmp_path / "raw/Dataset001_Two"
    description = json.loads((folder / "dataset.json").read_text())
    assert description["channel_names"] == {"0": "CT", "1": "PET"}
    assert description["labels"] == {"background": 0, "liver": 1, "tumour": 2}
    assert (voxels(folder / "imagesTr/x_0001.nii.gz") == image[1]).all()


def test_pictures_stay_pictures(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8)
    for part, data in (("images", rgb), ("masks", rgb[..., 0] > 99)):
        (tmp_path / part).mkdir()
        Image.fromarray(data).save(tmp_path / part / "a.png")
    case = load_dataset(convert("folders", tmp_path, 1, root=tmp_path)).train["a"]
    assert (np.array(Image.open(case.images[0])) == rgb).all()
    assert (np.array(Image.open(case.label)) == (rgb[..., 0] > 99)).all()


@pytest.fixture
def export(tmp_path):
    hu = np.random.default_rng(0).integers(-1000, 1000, (4, 12, 14))
    organ, tumour = rectangle(1, (1, 10), (2, 12)), rectangle(1, (3, 5), (4, 7))
    for patient, name in (("anna", "GTV"), ("ben", "gtv_1")):
        folder = tmp_path / "export" / patient
        series, _ = write_series(folder / "study/ct", hu, PatientID=patient.upper())
        structures = {name: [tumour], "Liver": [organ], "isocentre": [[(0, 0, 0)]]}
        write_rtstruct(folder / "rs.dcm", series, structures)
    write_series(tmp_path / "export/anna/study/pet", hu, Modality="PT")
    write_series(tmp_path / "export/cleo", hu)
    return tmp_path / "export"


def test_dicom_structures_become_classes_with_the_smaller_on_top(export, tmp_path):
    folder = convert("dicom", export, 1, root=tmp_path, structures=["tumour=GTV,GTV_1", "liver"])
    dataset = load_dataset(folder)
    expected = np.zeros((4, 12, 14))
    expected[1, 1:10, 2:12], expected[1, 3:5, 4:7] = 2, 1
    assert [(voxels(case.label) == expected).all() for case in dataset.train.values()] == [True] * 2
    assert dataset.patients == {"anna": "ANNA", "ben": "BEN"}
    assert (list(dataset.unlabelled), dataset.channel_names) == (["cleo"], ("CT",))


def test_dicom_structures_that_do_not_fit_are_refused(export, tmp_path):
    with refused("spleen", "Liver"):
        convert("dicom", export, 1, root=tmp_path, structures=["spleen"])
    with refused("ben/rs.dcm", "gtv_1"):
        convert("dicom", export, 1, root=tmp_path, structures=["GTV"])
    shutil.copy(export / "anna/rs.dcm", export / "anna/again.dcm")
    shutil.rmtree(export / "ben/study")
    with refused("again.dcm", "ben/rs.dcm", "no series"):
        convert("dicom", export, 1, root=tmp_path)


def test_half_a_character_in_an_edited_description_is_refused(source, tmp_path):
    path = converted(source, tmp_path) / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "\ud800"}))
    (source / "masks/c.nii").unlink()
    with refused(path, "UTF-8"):
        convert("folders", source, 1, root=tmp_path)
