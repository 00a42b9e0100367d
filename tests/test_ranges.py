"""Scans that are far from a model's or a data set's are refused, and ordinary ones never are."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import autoseg
from autoseg.cli.predict import main
from autoseg.experiment_planning.plan import Channel, Preprocessing
from autoseg.experiment_planning.ranges import Ranges, Traits, main_ranges, why_unlike
from autoseg.volumes.io import read_volume
from tests.planning import Project
from tests.refusal import refused
from tests.synthetic import save_nifti
from tests.toy_models import edit_json, volume, voxels
from tests.training import train

SHARED = Path(__file__).parents[2] / "shared/data"
BQ_PER_SUV = 3500
HU = Channel("CT", "window", -100, 250, 60, 50, hounsfield=True)
NOT_HU = Channel("CT", "window", 60, 220, 140, 30)
PET, MR = Channel("PET", "log", 0, 2.5, 1.8, 0.3), Channel("T1", "zscore")


def scale(project, path, factor):
    with project.voxels(path, np.float32) as data:
        data *= factor


def pet_project(root, cases):
    project = Project(root, cases=cases, channels=("PET",))
    for number in range(cases):
        scale(project, project.image(number), 0.02)
    return project


@pytest.fixture(scope="module")
def pet(tmp_path_factory):
    """A model of three cases in SUV, and a folder with one scan in each unit."""
    project = pet_project(tmp_path_factory.mktemp("pet"), 3)
    project.plan()
    for name, factor in (("suv", 2), ("becquerel", BQ_PER_SUV)):
        save_nifti(project.root / f"new/{name}.nii", voxels(project.image(0)) * factor)
    return train(project.root, steps=1).folder, project.root / "new"


@pytest.mark.parametrize("has_ranges", [True, False])
def test_pet_in_other_units_is_predicted_only_by_force(pet, has_ranges, tmp_path, capsys):
    model, scans, out = shutil.copytree(pet[0], tmp_path / "model"), pet[1], tmp_path / "out"
    if not has_ranges:
        edit_json(model / "model.json", "ranges", None)
    words = ["-i", str(scans), "-o", str(out), "-m", str(model)]
    assert main(words) == 1
    error = capsys.readouterr().err
    spread = np.ptp(np.percentile(voxels(scans / "becquerel.nii"), [1, 99]))
    (found,) = re.findall(r"becquerel.nii .* is (\d+), against [\d.]+ to [\d.]+ ", error)
    assert float(found) == pytest.approx(spread, rel=0.01)
    assert [path.name for path in out.glob("*.nii")] == ["suv.nii"]
    assert main([*words, "--force"]) == 0 and (out / "becquerel.nii").exists()
    assert main(words) == 1


def test_python_refuses_and_forces_too(pet):
    predictor = autoseg.Predictor(autoseg.load_model(pet[0]))
    tiny = volume(voxels(pet[1] / "suv.nii"), (0.2, 0.1, 0.1))
    with refused("0.1 mm over a width of 2 mm", "1 mm over 20 mm", "force=True"):
        predictor.segment(tiny)
    assert predictor.segment(tiny, force=True).shape == tiny.shape


def test_the_ranges_name_no_case_and_must_fit_the_channels(pet, tmp_path):
    model = shutil.copytree(pet[0], tmp_path / "model")
    assert "case" not in str(json.loads((model / "model.json").read_text())["ranges"])
    edit_json(model / "model.json", "ranges.most", {})
    with refused("model.json", '"ranges"'):
        autoseg.load_model(model)


@pytest.mark.parametrize("strays", [[0], [0, 1], [0, 1, 2, 3, 4]])
def test_planning_names_the_smaller_group_of_a_set_in_two_units(strays, tmp_path):
    project = pet_project(tmp_path, 7)
    for number in strays:
        scale(project, project.image(number), BQ_PER_SUV)
    fault = project.refusal()
    named = [number for number in range(7) if str(project.image(number)) in fault]
    assert named == (strays if len(strays) < 4 else [5, 6])


def test_planning_names_a_scan_in_centimetres(tmp_path):
    project = Project(tmp_path, cases=3)
    for path in (project.image(1), project.label(1)):
        save_nifti(path, voxels(path), (0.2, 0.1, 0.1))
    with refused(project.image(1), "is 0.1 mm", "against 1 mm"):
        project.plan()


def test_a_varied_set_stays_whole_and_every_fold_takes_all_of_it(tmp_path):
    project = pet_project(tmp_path, 3)
    for number in range(3):
        scale(project, project.image(number), 20**number)
    project.plan()
    for fold in range(3):
        predictor = autoseg.Predictor(autoseg.load_model(train(tmp_path, fold=fold).folder))
        for number in range(3):
            predictor.segment(nib.load(project.image(number)))


def ct(seed):
    """In HU: soft tissue with fat and bone, in air."""
    hu = np.random.default_rng(seed).normal(60, 12, (20, 30, 30))
    hu[:, :6] -= 1050
    hu[:, 6:9] -= 160
    hu[:, 26:] += 700
    return hu


def windowed(hu):
    return np.interp(hu, (-160, 240), (0, 255))


FORMS = {
    "HU": lambda hu: hu,
    "padded": lambda hu: np.pad(hu, 4, constant_values=-3024),
    "crop with fat": lambda hu: hu[:, 6:26],
    "crop": lambda hu: hu[:, 9:26],
    "windowed": windowed,
    "0 to 1": lambda hu: windowed(hu) / 255,
    "offset": lambda hu: np.maximum(hu + 1000, 0),
    "standardised": lambda hu: (hu - hu.mean()) / hu.std(),
}


def reasons(scan, known, channel, spacing=(3, 1, 1)):
    if not isinstance(known, Ranges):
        known = Ranges.of([Traits.of(volume(each, (3, 1, 1))) for each in known])
    return why_unlike(Traits.of(volume(scan, spacing)), known, [channel])


@pytest.mark.parametrize(
    ("channel", "trained", "passing", "failing"),
    [
        (HU, "HU", ["padded", "crop with fat"], ["windowed", "0 to 1", "offset", "standardised"]),
        (HU, "crop with fat", ["HU", "padded"], ["windowed", "offset"]),
        (NOT_HU, "crop", ["HU", "padded", "crop with fat"], ["0 to 1"]),
        (NOT_HU, "windowed", [], ["HU", "crop with fat", "0 to 1", "offset"]),
        (NOT_HU, "0 to 1", [], ["HU", "windowed"]),
        (NOT_HU, "offset", [], ["HU", "0 to 1"]),
        (NOT_HU, "standardised", [], ["HU", "windowed"]),
        (MR, "windowed", list(FORMS), []),
    ],
)
def test_units_are_told_apart_and_fields_of_view_are_not(channel, trained, passing, failing):
    known, forms = [FORMS[trained](ct(seed)) for seed in range(3)], [trained, *passing, *failing]
    assert [form for form in forms if reasons(FORMS[form](ct(9)), known, channel)] == failing


@pytest.mark.parametrize(
    ("channel", "imported", "passing", "failing"),
    [
        (HU, False, ["HU", "padded"], ["windowed"]),
        (NOT_HU, False, ["windowed"], ["HU", "0 to 1"]),
        (NOT_HU, True, ["HU", "crop", "windowed"], ["0 to 1"]),
        (Channel("CT", "window", 0.2, 0.9, 0.5, 0.1), True, ["0 to 1"], ["HU", "windowed"]),
        (PET, False, [], ["HU"]),
        (replace(MR, scheme="none"), True, list(FORMS), []),
    ],
)
def test_a_model_without_ranges_is_checked_by_its_window(channel, imported, passing, failing):
    known = Ranges.from_windows(Preprocessing((channel,), (0, 1, 2), (1, 1, 1), imported=imported))
    forms = [*passing, *failing]
    assert [form for form in forms if reasons(FORMS[form](ct(9)), known, channel)] == failing


def test_whole_bodies_crops_other_slices_and_blank_channels_pass():
    rng = np.random.default_rng(0)
    crop = rng.lognormal(0, 0.7, (20, 30, 30))
    body = rng.uniform(0, 1e-3, (200, 100, 100))  # mostly air, and a bladder
    body[:, 35:65, 35:65], body[20:24, 48:52, 48:52] = np.tile(crop, (10, 1, 1)), 400
    padded = np.pad(crop, 5, constant_values=-1024)
    for scan, known in ((body, crop), (crop[:2, :9, :9], body), (padded, crop), (crop * 0, crop)):
        assert not reasons(scan, [known], PET)
    for spacing in ((10, 1, 1), (0.5, 0.3, 0.3), (4, 4, 4)):
        assert not reasons(crop, [crop], PET, spacing)
    assert reasons(crop, [crop], PET, (30, 10, 10))
    assert reasons(crop, [crop * BQ_PER_SUV, crop * 0], PET)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real scans in ../shared/data")
@pytest.mark.parametrize(
    ("pattern", "channel"),
    [
        ("Dataset005*/imagesTr/*_0001.*", PET),
        ("Dataset005*/imagesTr/*_0000.*", HU),
        ("Task04*/imagesTr/h*", MR),
    ],
)
def test_no_real_scan_is_far_from_any_other_of_its_set(pattern, channel):
    scans = [Traits.of(read_volume(path)) for path in sorted(SHARED.glob(pattern))[:60]]
    assert main_ranges(scans, scans, [channel]) == Ranges.of(scans)
    for known in (Ranges.of([scan]) for scan in scans):
        assert not any(why_unlike(scan, known, [channel]) for scan in scans)
