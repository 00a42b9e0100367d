"""A patient's scans stay on one side, whether dataset.json, the names or the voxels show it."""

import json
import shutil

import pytest

from autoseg.cli import plan_and_preprocess, train
from autoseg.inference.folder import read_card
from tests.planning import Project
from tests.training import SMALL_FLAGS, edit_json


def named(root, names, **options):
    project = Project(root, cases=len(names), **{"shape": (8, 16, 16)} | options)
    for number, name in enumerate(names):
        project.image(number).rename(project.raw / f"imagesTr/{name}_0000.nii.gz")
        project.label(number).rename(project.raw / f"labelsTr/{name}.nii.gz")
    return project


def plan(project):
    assert plan_and_preprocess.main(["-d", "1", "--root", str(project.root)]) == 0
    return [set(fold["val"]) for fold in json.loads((project.folder / "splits.json").read_text())]


def run(project, fold, *options):
    words = ["1", "3d", "Auto", fold, "--steps", "1", "--device", "cpu", "--root", project.root]
    return train.main([*map(str, words), *SMALL_FLAGS, *options])


def fold_folder(project, fold):
    return project.root / f"results/{project.raw.name}/Auto_3d/fold_{fold}"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("patient04{}_frame01", "patient04{}_frame11"),
        ("sub-0{}_ses-01", "sub-0{}_ses-02"),
        ("P{}", "P{}_followup"),
        ("site1_pt{}_a", "site1_pt{}_b"),
        ("X{}K_ED", "X{}K_ES"),
        ("GLI-0001{}-000", "GLI-0001{}-001"),
    ],
)
def test_names_show_patients_who_fall_where_one_scan_would(first, second, tmp_path, capsys):
    pairs = {first.format(n): second.format(n) for n in (1, 2, 3, 4, 10, 11)}
    alone = plan(named(tmp_path / "one", list(pairs)))
    assert "By their names" not in capsys.readouterr().out
    both = plan(named(tmp_path / "two", [*pairs, *pairs.values()]))
    assert both == [fold | {pairs[name] for name in fold} for fold in alone]
    assert "By their names, 6 patient(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("form", "sites"),
    [("site{}_{:03}", 6), ("centre_{}_day{}", 6), ("H{}_{:03}", 3), ("CT{}_post_{}", 2)],
)
def test_sites_are_not_patients(form, sites, tmp_path):
    project = named(tmp_path, [form.format(n % sites, n) for n in range(12)])
    project.plan()
    assert project.load().dataset.patients == {}


@pytest.mark.parametrize("key", ["patients", "Patients"])
@pytest.mark.parametrize("value", ["_(.*)", {f"P{n}_{s}": s for n in range(3) for s in "ab"}])
def test_declared_patients_override_the_names(key, value, tmp_path):
    project = named(tmp_path, [f"P{n}_{side}" for n in range(3) for side in "ab"])
    edit_json(project.raw / "dataset.json", lambda data: data.update({key: value}))
    assert sorted(map(sorted, plan(project))) == [[f"P{n}_{s}" for n in range(3)] for s in "ab"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"patient": {"case_00": "a"}}, 'Write "patients"'),
        ({"patient_ids": {"case_00": "a"}}, 'Write "patients"'),
        ({"Stratum": {"case_00": "a"}}, 'Write "strata"'),
        ({"Labels": {"liver": 1}}, '"labels" twice'),
        ({"patients": "("}, "regular expression"),
        ({"patients": "^P[0-9]+"}, "finds nothing in names such as case_00"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(entry, expected, tmp_path):
    project = Project(tmp_path, cases=2)
    edit_json(project.raw / "dataset.json", lambda data: data.update(entry))
    assert expected in project.refusal()


def test_notes_in_dataset_json_are_no_near_misses(tmp_path):
    project = Project(tmp_path, cases=2)
    notes = {"numPatients": 2, "numTest": 0, "training": [], "dataset_info": {}, "patient_age": "9"}
    edit_json(project.raw / "dataset.json", lambda data: data.update(notes))
    project.plan()


def test_copies_are_one_patient_with_all_the_scans_of_both(tmp_path, capsys):
    project = named(tmp_path, [f"P{n}_{side}" for n in range(4) for side in "ab"])
    shutil.copy(*(project.raw / f"imagesTr/{name}_0000.nii.gz" for name in ("P1_b", "P3_a")))
    assert {"P1_a", "P1_b", "P3_a", "P3_b"} in plan(project)
    assert "same image and count as one patient: (P1_b, P3_a)" in capsys.readouterr().out


def test_no_copy_or_sibling_of_a_held_out_scan_is_used(tmp_path, capsys):
    project = named(tmp_path, [f"P{n}" for n in range(5)], unlabelled=4, test=2)
    held_out = next(iter(plan(project)[0]))
    copied, sibling, *others = sorted({f"P{n}" for n in range(5)} - {held_out})
    raw = project.raw
    shutil.copy(raw / f"imagesTr/{copied}_0000.nii.gz", raw / "imagesTs/test_00_0000.nii.gz")
    for path in raw.glob("*Ts/test_01*"):
        path.rename(path.with_name(path.name.replace("test_01", f"{sibling}_followup")))
    shutil.copy(raw / f"imagesTr/{held_out}_0000.nii.gz", raw / "imagesUn/extra_00_0000.nii.gz")
    shutil.copy(raw / "imagesTs/test_00_0000.nii.gz", raw / "imagesUn/extra_01_0000.nii.gz")
    (raw / "imagesUn/extra_02_0000.nii.gz").rename(raw / f"imagesUn/{held_out}_b_0000.nii.gz")
    assert run(project, 0, "teacher=true") == 0
    assert f"same scan or patient: {copied}, {sibling}." in capsys.readouterr().out
    found = project.load().fingerprint
    used = {found.unlabelled["extra_03"].digest, *(found.cases[name].digest for name in others)}
    assert set(read_card(fold_folder(project, 0)).provenance.trained_on) == used


def test_a_test_case_that_only_has_the_same_name_is_another_patient(tmp_path):
    project = named(tmp_path, ["test_00", "test_01"], test=1)
    plan(project)
    assert run(project, "all") == 0
    assert len(read_card(fold_folder(project, "all")).provenance.trained_on) == 2


def test_folds_that_part_a_patient_start_no_run_but_a_begun_one_carries_on(tmp_path, capsys):
    project = named(tmp_path, [f"P{n}_{side}" for n in range(2) for side in "ab"])
    edit_json(project.raw / "dataset.json", lambda data: data.update(patients=".*"))
    plan(project)
    assert run(project, 0) == 0
    edit_json(project.raw / "dataset.json", lambda data: data.pop("patients"))
    edit_json(fold_folder(project, 0) / "model.json", lambda card: card.update(scores={}))
    assert run(project, 0) == 0
    assert "scores are too high" in capsys.readouterr().out
    for fold in (1, "cv"):
        assert run(project, fold) == 1
        assert "share a case or a patient" in capsys.readouterr().err
