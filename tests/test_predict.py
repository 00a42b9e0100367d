import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from autoseg.cli.predict import main
from autoseg.datasets.labels import Labels, Structure
from autoseg.inference.card import Choices
from autoseg.inference.folder import read_card
from autoseg.inference.predictor import Predictor
from autoseg.inference.selection import record_best
from tests.synthetic import blob_case, save_nifti
from tests.toy_models import STORED, copy_stored_model, edit_json, voxels

MODEL, SCAN = STORED / "model", STORED / "model_scan.nii.gz"
SHARED = Path(__file__).parents[2] / "shared/data"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with the scans a and b in in/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOSEG_PRECISION", "float32")
    monkeypatch.delenv("AUTOSEG_ROOT", raising=False)
    Path("in").mkdir()
    shutil.copy(SCAN, "in/a_0000.nii.gz")
    save_nifti(Path("in/b.nii"), blob_case(np.random.default_rng(1))[0][0])
    return tmp_path


@pytest.fixture
def predicted(monkeypatch):
    """The names of the files that reach the network."""
    names, raw_mask = [], Predictor.raw_mask
    monkeypatch.setattr(
        Predictor, "raw_mask", lambda p, v: names.append(v.source.name) or raw_mask(p, v)
    )
    return names


def run(*words, i="in", o="out", m=MODEL):
    return main(["-i", str(i), "-o", str(o), *(["-m", str(m)] if m else []), *words])


def volumes(path="out/volumes.csv"):
    with Path(path).open() as stream:
        return list(csv.DictReader(stream))


def is_stored_mask(mask):
    return (mask == voxels(STORED / "model_mask.nii.gz")).mean() > 0.9999


def test_the_stored_model_predicts_as_it_did_and_volumes_are_counted():
    Path("in/._a_0000.nii.gz").write_bytes(b"junk")
    assert run() == 0
    assert sorted(p.name for p in Path("out").glob("[!.]*")) == ["a.nii.gz", "b.nii", "volumes.csv"]
    assert is_stored_mask(voxels("out/a.nii.gz"))
    row = next(row for row in volumes() if (row["case"], row["label"]) == ("b", "2"))
    assert float(row["volume_ml"]) == pytest.approx((voxels("out/b.nii") == 2).sum() * 0.002)


def test_scans_predicted_side_by_side_get_the_masks_that_they_get_alone():
    for seed in range(2, 9):
        save_nifti(Path(f"in/{seed}.nii"), blob_case(np.random.default_rng(seed))[0][0])
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert run() == 0 and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    for scan in Path("in").glob("*.nii"):
        assert run(i=scan, o="alone") == 0
        assert np.array_equal(voxels(Path("out", scan.name)), voxels(Path("alone", scan.name)))


def test_an_oblique_scaled_scan_gets_its_own_header():
    scan = nib.load(SCAN)
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.2, -0.1, 0.15)) @ scan.affine
    image = nib.Nifti1Image(((scan.get_fdata() + 1024) * 2).astype(np.uint16), affine)
    image.header.set_slope_inter(0.5, -1024)
    image.set_qform(affine, 1)
    image.set_sform(affine, 4)
    nib.save(image, "in/c.nii.gz")
    assert run(i="in/c.nii.gz", o="mask.nii.gz") == 0
    mask, stored = nib.load("mask.nii.gz"), nib.load("in/c.nii.gz")
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(stored, form)(coded=True))
    assert (mask.dataobj.slope, mask.dataobj.inter, mask.get_data_dtype().kind) == (1, 0, "u")
    assert is_stored_mask(voxels("mask.nii.gz"))
    assert len(volumes("mask_volumes.csv")) == 2


@pytest.mark.parametrize(("ending", "written"), [(".nrrd", ".nrrd"), (".mhd", ".mha")])
def test_other_formats_give_the_same_mask(ending, written):
    sitk.WriteImage(sitk.ReadImage(SCAN), f"in/c{ending}")
    assert run(i=f"in/c{ending}") == 0
    assert is_stored_mask(sitk.GetArrayFromImage(sitk.ReadImage(f"out/c{written}")))


def test_probabilities_agree_with_the_mask_and_never_outlive_it():
    assert run("--save_probabilities", "--disable_tta", "-npp", "1", "-device", "cpu") == 0
    probabilities = np.load("out/a.npz")["probabilities"]
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(0), voxels("out/a.nii.gz"))
    assert run("--tta") == 0
    assert not Path("out/a.npz").exists()


def test_only_a_mask_from_the_same_model_options_and_input_is_kept(predicted, folder):
    def redone(*words, **options):
        predicted.clear()
        assert run(*words, **options) == 0
        assert len(volumes()) == 4
        return len(predicted)

    assert redone() == 2
    assert redone(m=shutil.copytree(MODEL, folder / "moved")) == 0
    save_nifti(Path("in/b.nii"), blob_case(np.random.default_rng(2))[0][0])
    assert redone() == 1
    Path("out/a.nii.gz").unlink()
    assert redone() == 1
    assert redone("-step_size", "0.5") == 0
    assert redone("--overwrite") == 2
    weights = bytearray((folder / "moved/weights.safetensors").read_bytes())
    weights[-4] ^= 1
    (folder / "moved/weights.safetensors").write_bytes(weights)
    assert redone(m="moved") == 2
    assert redone("--tta", m="moved") == 2
    assert redone("--tta", "--overlap", "0.25", m="moved") == 2


@pytest.mark.parametrize("renames", range(6))
def test_a_command_stopped_at_any_rename_carries_on(renames, monkeypatch):
    rename, count = Path.replace, iter(range(99))

    def stopping(path, target):
        if next(count) >= renames:
            raise KeyboardInterrupt
        return rename(path, target)

    assert run("--tta") == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping)
        assert run() == 130
    assert run() == 0
    assert is_stored_mask(voxels("out/a.nii.gz"))
    assert not list(Path("out").rglob(".partial*"))


@pytest.mark.parametrize(
    ("i", "o"),
    [("in", "in"), ("in/b.nii", "in"), ("in/b.nii", "in/b.nii"), ("links", "in"), ("in", "link")],
)
def test_inputs_are_never_overwritten(i, o, capsys):
    Path("link").symlink_to("in")
    Path("links").mkdir()
    Path("links/b.nii").symlink_to("../in/b.nii")
    before = {path: path.read_bytes() for path in Path("in").iterdir()}
    assert run("--overwrite", i=i, o=o) == 1
    assert "in/" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("in").iterdir()} == before


def test_a_mask_corrected_by_hand_is_replaced_only_when_asked(capsys):
    assert run() == 0
    corrected = save_nifti(Path("out/a.nii.gz"), np.ones((20, 36, 34), np.uint8)).read_bytes()
    assert run() == 1
    assert "out/a.nii.gz" in capsys.readouterr().err
    assert Path("out/a.nii.gz").read_bytes() == corrected
    assert run("--overwrite") == 0
    assert is_stored_mask(voxels("out/a.nii.gz"))


def test_another_scans_mask_is_replaced_only_when_asked(capsys):
    for name, seed in (("pt_035", 1), ("pt_036", 2)):
        save_nifti(Path(name, "CT.nii.gz"), blob_case(np.random.default_rng(seed))[0][0])
    for output, mask in (("out", "out/CT.nii.gz"), ("mask.nii.gz", "mask.nii.gz")):
        assert run(i="pt_035/CT.nii.gz", o=output) == 0
        first = Path(mask).read_bytes()
        assert run(i="pt_036/CT.nii.gz", o=output) == 1
        assert "another scan than pt_036/CT.nii.gz" in capsys.readouterr().err
        assert Path(mask).read_bytes() == first
        assert run("--overwrite", i="pt_036/CT.nii.gz", o=output) == 0
    assert run("--tta", i=Path("pt_036").rename("moved")) == 0


def test_a_mask_whose_receipt_names_no_scan_is_known_by_its_grid():
    assert run() == 0
    for receipt in Path("out/.autoseg").glob("*.json"):
        edit_json(receipt, "origin", None)
    assert run("--tta", i="in/a_0000.nii.gz") == 0
    save_nifti(Path("in/b.nii"), voxels("in/b.nii")[1:].copy())
    assert run() == 1


def test_an_output_folder_that_is_renamed_midway_is_an_error(monkeypatch, capsys):
    raw_mask = Predictor.raw_mask

    def renaming(predictor, volume):
        if volume.source.name == "a_0000.nii.gz":
            Path("out").rename("elsewhere")
        return raw_mask(predictor, volume)

    monkeypatch.setattr(Predictor, "raw_mask", renaming)
    assert run() == 1
    said = capsys.readouterr()
    assert "out was moved or deleted" in said.err and "Wrote" not in said.out
    assert not Path("out").exists()


def test_bad_scans_are_named_and_the_good_ones_predicted(capsys):
    Path("in/0cut.nii.gz").write_bytes(SCAN.read_bytes()[:2000])
    save_nifti(Path("in/metres.nii"), voxels(SCAN), spacing=(900, 900, 900))
    save_nifti(Path("in/windowed.nii"), voxels(SCAN).clip(0, 255))
    header = nib.load(SCAN).header
    header.set_data_shape((30000,) * 3)
    header["vox_offset"] = 352
    Path("in/huge.nii").write_bytes(header.binaryblock + bytes(100))
    shutil.copy("in/b.nii", "in/twice.nii")
    shutil.copy(SCAN, "in/twice.nii.gz")
    assert run() == 1
    error = capsys.readouterr().err
    for word in ("0cut.nii.gz", "metres.nii", "windowed.nii", "huge.nii", "twice.nii.gz", "limit"):
        assert word in error
    assert {row["case"] for row in volumes()} == {"a", "b"}
    assert len(list(Path("out").glob("*.nii*"))) == 2


def test_names_stay_text_in_volumes_csv(folder):
    labels = Labels((Structure("=1+1", (1,)), Structure("b", (2,))))
    Path("in/b.nii").rename("in/=2+2.nii")
    assert run(m=copy_stored_model(folder / "model", labels=labels)) == 0
    assert (volumes()[0]["case"], volumes()[0]["name"]) == ("'=2+2", "'=1+1")


def add_run(trainer, dice_by_fold, dataset="Dataset001_Blobs", **length):
    path = Path("results", dataset, f"{trainer}_3d").absolute()
    for fold, dice in dice_by_fold.items():
        made = replace(read_card(MODEL).provenance, trainer=trainer, fold=str(fold), **length)
        copy_stored_model(path / f"fold_{fold}", provenance=made, scores={"dice": dice})
    return path


def test_the_workspace_gives_its_only_its_best_or_its_recorded_model(capsys):
    def said(*words, code=0):
        assert run(*words, i="in/b.nii", m=None) == code
        return "".join(capsys.readouterr())

    assert "autoseg_train" in said(code=1)
    auto = add_run("Auto", {0: 0.8, 1: 0.99, "all": None})
    assert "Auto_3d (the only model)\nPredicting with 2 networks" in said()
    assert "1 network " in said("-f", "all")
    dm2t = add_run("DM2T", {0: 0.85})  # better on the one fold that both have
    assert "DM2T_3d (the best" in said()
    assert "Auto_3d" in said("-d", "1", "-c", "3d_fullres", "-tr", "autoTrainer")
    assert "DM2T_3d (fold_0)" in said("-tr", "VNet", code=1)
    record_best(auto.parent, [auto, dm2t], Choices(True, ((2,),)))
    recorded = said()
    assert "3 networks" in recorded
    assert ", mirroring, keeping the largest component of label 2" in recorded
    add_run("UNet", {0: 0.9})
    assert "UNet_3d (the best" in said()
    add_run("VNet", {3: 0.9})
    assert "common fold" in said(code=1)
    add_run("Auto", {0: 0.9}, "Dataset002_Other")
    assert "several data sets" in said(code=1)


def test_a_short_trial_does_not_hide_a_long_training(capsys):
    def taken(*words):
        assert run(*words, i="in/b.nii", m=None) == 0
        return capsys.readouterr().out

    add_run("Auto", {0: 0.7}, steps=300, seconds=120, settings={"length": "2m"})
    add_run("Auto", {"all": None}, steps=9000, seconds=7200, settings={"length": "2h"})
    assert "Leaving out fold_0" in taken() and "fold_all trained for longer" in taken()
    assert "Leaving out" not in taken("-f", "0")
    add_run("Auto", {1: 0.9}, steps=9000, seconds=7200, settings={"length": "2h"})
    add_run("Auto", {2: 0.9}, steps=4000, seconds=7200, settings={"length": "2h"})
    assert "fold_1, fold_2 trained for longer" in taken()
    add_run("UNet", {"all": None}, seconds=86400)
    assert "UNet_3d (not validated, but trained far longer" in taken()


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")
def test_a_dicom_series_gives_the_mask_of_its_nifti_twin(folder):
    highdicom = pytest.importorskip("highdicom")
    coarse = replace(read_card(MODEL).preprocessing, spacing_mm=(8.0, 8.0, 8.0))
    model, case = copy_stored_model(folder / "model", preprocessing=coarse), SHARED / "dicom-ct"
    assert run(i=case / "series", m=model) == run(i=case / "image.nii.gz", m=model) == 0
    series, image = (
        nib.as_closest_canonical(nib.load(f"out/{n}.nii.gz")) for n in ("series", "image")
    )
    np.testing.assert_array_equal(series.dataobj, image.dataobj)
    assert run("--dicom-seg", i=case / "series", m=model) == 0
    frames = highdicom.seg.segread("out/series.dcm").pixel_array
    assert np.count_nonzero(frames) == np.count_nonzero(series.dataobj) > 0
    assert len(volumes()) == 4


def test_a_dicom_seg_needs_a_series(capsys):
    assert run("--dicom-seg") == 1
    assert "no DICOM series" in capsys.readouterr().err


RANK_SCRIPT = """
import json, os, pathlib
from autoseg.datasets.cases import Case
from autoseg.device import choose_hardware
from autoseg.inference.predict import predict
from autoseg.inference.predictor import Predictor
from autoseg.inference.validation import validate

seen, raw_mask = [], Predictor.raw_mask
Predictor.raw_mask = lambda p, v: seen.append(v.source.name) or raw_mask(p, v)
masks = predict("in", "out", models="model", device="cpu")
scans = sorted(pathlib.Path("in").iterdir())
cases = [Case(name, (scan,), mask) for scan, (name, mask) in zip(scans, masks.items())]
card = validate(pathlib.Path("model"), cases, [], choose_hardware("cpu"), try_mirroring=False)
print(json.dumps([seen, card.scores["dice"]]))
"""


def test_two_ranks_predict_and_validate_each_case_once(folder):
    shutil.copy(SCAN, "in/c.nii.gz")
    copy_stored_model(folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK_SCRIPT],
            env={**os.environ, **group, "RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    try:
        told = [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert told == [[["a_0000.nii.gz", "c.nii.gz"] * 2, 1.0], [["b.nii"] * 2, 1.0]]
    assert len(volumes()) == len(volumes("model/validation/metrics.csv")) == 6
