import csv
import io
import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from autoseg.cli.evaluate import main
from autoseg.datasets.cases import Case
from autoseg.evaluation import curves, overlays, solids
from autoseg.evaluation.evaluate import evaluate, evaluate_cases
from autoseg.evaluation.scores import read_scores
from autoseg.evaluation.tables import markdown_table, read_csv, write_csv
from autoseg.inference.predict import predict
from tests.browser import open_page
from tests.synthetic import make_dataset, save_nifti
from tests.test_metrics import classes
from tests.training import train, workspace

TURNED = np.array([[2, -1], [0, 1], [1, -1]])  # another order of storage, for nibabel


def voxels(path):
    return np.asarray(nib.load(path).dataobj).T


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def folders(tmp_path):
    """References, predictions that are shifted more from case to case, and an output folder."""
    references = make_dataset(tmp_path, cases=3) / "labelsTr"
    for shift, path in enumerate(sorted(references.iterdir()), 1):
        save_nifti(tmp_path / "masks" / path.name, np.roll(voxels(path), shift, 2))
    return references, tmp_path / "masks", tmp_path / "out"


def run(references, masks, output, *more):
    return main(["-r", str(references), "-p", str(masks), "-o", str(output), *more])


def test_the_command_writes_a_row_for_each_case_and_class(folders):
    references, masks, output = folders
    assert run(*folders) == 0
    rows = rows_of(output / "metrics.csv")
    assert ",".join(rows[0]).startswith("case,label,dice,jaccard,nsd,adb,asd,hd,hd95,avd,")
    assert [(row["label"], row["name"]) for row in rows] == [("1", "blob1"), ("2", "blob2")] * 3
    for row in rows:
        a, b = (
            voxels(f / f"{row['case']}.nii.gz") == int(row["label"]) for f in (references, masks)
        )
        assert float(row["dice"]) == pytest.approx(2 * (a & b).sum() / (a.sum() + b.sum()))
        assert float(row["reference_ml"]) == pytest.approx(a.sum() * 0.002)
    summary = json.loads((output / "summary.json").read_text())
    assert summary["mean"]["dice"] == pytest.approx(np.mean([float(row["dice"]) for row in rows]))


def test_another_axis_order_and_clutter_change_nothing(folders):
    expected = evaluate(*folders)
    for path in list(folders[1].iterdir()):
        nib.save(nib.load(path).as_reoriented(TURNED), path.with_suffix(""))
        path.unlink()
    (folders[1] / "._case_00.nii.gz").write_text("from a Mac")
    assert evaluate(*folders).mean == pytest.approx(expected.mean)


def test_a_case_without_the_class_is_counted_but_leaves_the_means(folders):
    expected = evaluate(*folders)
    for folder in folders[:2]:
        save_nifti(folder / "healthy.nii.gz", np.zeros((4, 5, 6), np.uint8))
    found = evaluate(*folders)
    assert found.mean == expected.mean
    assert (found.cases, found.structures[0].cases, found.structures[0].absent) == (4, 3, 1)
    assert rows_of(folders[2] / "metrics.csv")[-1]["dice"] == ""
    assert np.isnan(read_scores(folders[2] / "metrics.csv")[-1].hd95)


def test_without_a_description_the_classes_are_the_values_found(tmp_path):
    reference, prediction = np.zeros((2, 4, 5, 6), np.uint8)
    reference[1, 1], prediction[1, 1], prediction[3, 3] = 4, 4, 9
    files = save_nifti(tmp_path / "a.nii", reference), save_nifti(tmp_path / "b.nii", prediction)
    summary = evaluate(*files, tmp_path / "out")
    assert [(s.label, s.mean["dice"]) for s in summary.structures] == [("4", 1), ("9", 0)]


def test_a_missing_prediction_is_refused_unless_that_is_asked_for(folders, capsys):
    (folders[1] / "case_01.nii.gz").unlink()
    assert run(*folders) == 1
    assert "case_01" in capsys.readouterr().err
    assert not folders[2].exists()
    assert run(*folders, "--only-predicted") == 0
    assert {row["case"] for row in rows_of(folders[2] / "metrics.csv")} == {"case_00", "case_02"}
    assert "for lack of a prediction: case_01" in (folders[2] / "report.html").read_text("utf-8")


def test_all_faulty_masks_are_named_in_one_run(folders, capsys):
    first, second, third = sorted(folders[1].iterdir())
    save_nifti(first, voxels(first) * 7)
    save_nifti(second, voxels(second)[1:])
    third.write_bytes(third.read_bytes()[:100])
    assert run(*folders) == 1
    message = capsys.readouterr().err
    assert all(text in message for text in (str(first), "7, 14", str(second), str(third)))
    assert not folders[2].exists()


@pytest.mark.parametrize("option", [("--tolerance", "nan"), ("-i", "."), ("--labels", "no.json")])
def test_bad_options_are_refused(folders, option, capsys):
    assert run(*folders, *option) == 1
    assert option[1] in capsys.readouterr().err


def test_evaluation_imports_neither_torch_nor_matplotlib():
    code = "import sys, autoseg.evaluation.evaluate; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib"} & {*modules}


@pytest.mark.parametrize("module", ["evaluation.volumes", "experiment_planning.run"])
def test_planning_and_volumes_start_without_scipy(module):
    code = f"import sys, autoseg.{module}; print(*sys.modules)"
    assert "scipy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_text_survives_csv_and_is_never_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@a", " =1", "\tx", "'quoted", 'a,"b"\nc', "é"]
    write_csv(tmp_path / "t.csv", [{"text": text, "number": -1.5} for text in texts])
    stored = rows_of(tmp_path / "t.csv")
    assert [row["text"] for row in stored[:7]] == [f"'{text}" for text in texts[:7]]
    assert stored[0]["number"] == "-1.5"
    assert [row["text"] for row in read_csv(tmp_path / "t.csv")] == texts
    assert markdown_table(["a_b"], [["<b>|"]]).splitlines()[::2] == ["| a_b     |", r"| \<b\>\| |"]


def test_the_report_in_a_browser(folders, tmp_path):
    references, masks, output = folders
    names = {"case_00": "=1+1", "case_01": "<img src=x>", "case_02": "plain"}
    cases = [
        Case(
            new, (references.parent / f"imagesTr/{old}_0000.nii.gz",), references / f"{old}.nii.gz"
        )
        for old, new in names.items()
    ]
    predictions = {new: masks / f"{old}.nii.gz" for old, new in names.items()}
    (tmp_path / "log.jsonl").write_text('{"step": 1, "supervised": 0.5}\n')
    log = tmp_path / "log.jsonl"
    evaluate_cases(cases, predictions, output, classes(1, 2), title="<b>x</b>", log_file=log)
    with open_page(output / "report.html") as page:
        assert page.inner_text("h1") == "<b>x</b>"
        assert page.locator("figcaption b").all_inner_texts() == [*names.values()][::-1]
        assert page.locator("img").count() == 4
        for direction in (1, -1):
            page.click("#cases th:text-is('Reference (ml)')")
            shown = [float(t) for t in page.locator("#cases td:nth-child(13)").all_inner_texts()]
            assert shown == sorted(shown)[::direction]
            assert len(set(shown)) > 1


def corner_scene(tmp_path, turned=False):
    """A 40 x 60 x 40 mm scan. The reference is at the patient's right, anterior and superior."""
    reference, prediction = np.zeros((2, 10, 60, 80), np.uint8)
    reference[6:9, 40:55, 50:75] = prediction[6:9, 30:45, 50:75] = 1
    paths = []
    for name, data in (("reference", reference), ("prediction", prediction)):
        paths.append(save_nifti(tmp_path / f"{name}.nii.gz", data, (4, 1, 0.5)))
        if turned:
            nib.save(nib.load(paths[-1]).as_reoriented(TURNED), paths[-1])
    labels = classes(1)
    return overlays.load_scene(Case("c", (), paths[0]), paths[1:], labels.structures[0], labels)


def centre_of(picture, colour):
    """The (down, across) place of "green", "red" or "yellow", as shares of the picture."""
    red, green, blue = np.moveaxis(np.asarray(picture, int), -1, 0)
    lit = {"green": (False, True), "red": (True, False), "yellow": (True, True)}[colour]
    found = (red > blue + 40) == lit[0]
    return np.argwhere(found & ((green > blue + 40) == lit[1])).mean(0) / red.shape


@pytest.mark.parametrize("turned", [False, True])
def test_overlays_are_to_scale_and_radiological_however_the_scan_is_stored(tmp_path, turned):
    scene = corner_scene(tmp_path, turned)
    views = [overlays.choose_view(scene, axis, 120, zoom=False) for axis in range(3)]
    assert [view.pixels for view in views] == [(80, 120), (120, 120), (120, 80)]
    axial, _, sagittal = (
        overlays.draw_view(scene, view, scene.reference, scene.predictions[0]) for view in views
    )
    for colour, from_front_mm in (("green", 10), ("yellow", 17.5), ("red", 25)):
        assert centre_of(axial, colour) == pytest.approx((from_front_mm / 60, 17.5 / 80), abs=0.02)
        assert centre_of(sagittal, colour) == pytest.approx((0.25, from_front_mm / 60), abs=0.02)


def test_the_3d_views_are_from_where_they_say(tmp_path):
    front, back = solids.error_views(corner_scene(tmp_path), 100).values()
    # From the front, the left and above, what is anterior lies lower down and to the left.
    assert (np.sign(centre_of(front[1], "green") - centre_of(front[1], "red")) == (1, -1)).all()
    # From the back, the right and below, it lies lower down and to the right.
    assert (np.sign(centre_of(back[1], "green") - centre_of(back[1], "red")) == (1, 1)).all()


def test_2d_pictures_are_scored_and_shown(tmp_path):
    mask = np.zeros((20, 30), np.uint8)
    mask[5:15, 5:15] = 1
    for folder, data in (("labels", mask), ("masks", np.roll(mask, 5, 1))):
        (tmp_path / folder).mkdir()
        Image.fromarray(data).save(tmp_path / folder / "a.png")
    shutil.copytree(tmp_path / "labels", tmp_path / "images")
    summary = evaluate(tmp_path / "labels", tmp_path / "masks", tmp_path / "out")
    assert (summary.dice, summary.mean["hd"]) == (0.5, 5)
    assert "data:image/jpeg" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize("values", [[0, 0], [1e-9, 2e-9], [-1, float("nan"), 3], [5] * 900])
def test_curves_take_any_losses_and_a_torn_last_line(tmp_path, values):
    rows = [{"step": step, "supervised": v, "rate": 0.1} for step, v in enumerate(values, 1)]
    log = tmp_path / "log.jsonl"
    log.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9')
    assert curves.read_curves(log)["supervised"][:, 1].mean() == pytest.approx(np.nanmean(values))
    assert Image.open(io.BytesIO(curves.draw_curves(log))).size == (960, 300)


@pytest.mark.parametrize("name", ["metrics.csv", "summary.json", "report.html"])
def test_a_file_of_the_users_is_replaced_only_when_asked(name, folders, capsys):
    assert run(*folders) == run(*folders) == 0
    own = folders[2] / name
    own.write_text('{"mine": 1}')
    assert run(*folders) == 1
    assert name in capsys.readouterr().err and own.read_text() == '{"mine": 1}'
    assert run(*folders, "--overwrite") == 0
    assert "mine" not in own.read_text()[:20]


@pytest.mark.parametrize(
    ("references", "masks", "declared"),
    [
        ((255, 255), (1, 1), None),
        ((255, 1), (1, 1), None),
        ((1, 1), (2, 2), None),
        ((255, 1), (1, 255), 1),
        ((255, 255), (1, 1), 255),
    ],
)
def test_two_valued_masks_mean_foreground(references, masks, declared, tmp_path):
    for folder, values, width in (("drawn", references, 6), ("masks", masks, 2)):
        for number, value in enumerate(values):
            mask = np.zeros((4, 5, 9), np.uint8)
            mask[1:3, 1:3, :width] = value
            save_nifti(tmp_path / f"{folder}/case{number}.nii.gz", mask)
    if declared:
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"nodule": declared}}))
    assert run(tmp_path / "drawn", tmp_path / "masks", tmp_path / "out") == 0
    assert [row["dice"] for row in rows_of(tmp_path / "out/metrics.csv")] == ["0.5", "0.5"]


def test_scores_of_training_scans_are_marked_as_such(tmp_path, capsys):
    trained, raw = train(workspace(tmp_path), steps=1), tmp_path / "raw/Dataset001_Blobs"
    held_out = {path.name[:7] for path in trained.folder.glob("validation/*.nii.gz")}
    seen = sorted({f"case_0{number}" for number in range(6)} - held_out)
    predict(raw / "imagesTr", tmp_path / "masks", models=trained.folder)
    assert run(raw / "labelsTr", tmp_path / "masks", tmp_path / "out") == 0
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "trained on 4 of these 6 scans" in text and ", ".join(seen) in text
    mask = tmp_path / "one.nii.gz"
    predict(raw / f"imagesTr/{seen[0]}_0000.nii.gz", mask, models=trained.folder)
    assert run(raw / f"labelsTr/{seen[0]}.nii.gz", mask, tmp_path / "out") == 0
    assert "trained on 1 of these 1 scans" in capsys.readouterr().out
