import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch

from autoseg.cli.compare import main
from autoseg.cli.predict import main as predict_main
from autoseg.datasets.workspace import Workspace
from autoseg.device import choose_hardware
from autoseg.errors import InputError
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.run import plan_and_preprocess
from autoseg.inference.comparison import compare
from autoseg.inference.folder import read_card
from autoseg.inference.predict import predict
from autoseg.inference.selection import select
from autoseg.inference.validation import validate
from autoseg.records import write_json
from tests.browser import open_page
from tests.synthetic import make_dataset, save_nifti
from tests.test_evaluate import rows_of, voxels
from tests.toy_models import CPU, copy_stored_model, edit_json

# Added to the background's logit in each fold. The first two runs err in opposite directions, so
# together they are better than either, but only if each case goes to the same fold of both.
BIASES = {"eager": (-1.5, 2.0), "shy": (1.5, -2.0), "wild": (-4, -4)}
RESULTS = "results/Dataset001_Blobs"
SHAPE = (16, 32, 32)


def validate_fold(root, run, number):
    planned = load_planned(1, root)
    cases = [planned.dataset.train[name] for name in planned.splits[number].val]
    fold, test = root / RESULTS / run / f"fold_{number}", list(planned.dataset.test.values())
    validate(fold, cases, test, choose_hardware("cpu"), try_mirroring=False)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    root = tmp_path_factory.mktemp("compare")
    make_dataset(root, cases=4, test=1, shape=SHAPE)
    plan_and_preprocess(1, root=root, folds=2)
    known = tuple(facts.digest for facts in load_planned(1, root).fingerprint.cases.values())
    for run, biases in BIASES.items():
        for number, bias in enumerate(biases):
            fold = copy_stored_model(root / RESULTS / run / f"fold_{number}", mirror_axes=(2,))
            card = read_card(fold)
            made = replace(card.provenance, parameters=2**19, trained_on=known)
            write_json(fold / "model.json", replace(card, provenance=made))
            state = safetensors.torch.load((fold / "weights.safetensors").read_bytes())
            state["heads.0.bias"][0] += bias
            safetensors.torch.save_file(state, fold / "weights.safetensors")
            validate_fold(root, run, number)
    return root


@pytest.fixture
def root(template, tmp_path):
    return shutil.copytree(template, tmp_path / "copy")


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("autoseg.inference.comparison.draw_figures", lambda *_: [])


def case_dice(labels, masks):
    """For each mask, the mean over both classes."""
    pairs = [
        (voxels(labels / mask.name), voxels(mask)) for mask in sorted(masks, key=lambda m: m.name)
    ]
    dice = [
        [2 * ((a == v) & (b == v)).sum() / ((a == v).sum() + (b == v).sum()) for v in (1, 2)]
        for a, b in pairs
    ]
    return np.mean(dice, axis=1)


def test_tables_figures_and_the_recorded_ensemble(root, capsys):
    results, raw = root / RESULTS, root / "raw/Dataset001_Blobs"
    assert main(["1", "--root", str(root), "--device", "cpu"]) == 0
    rows = {(r["table"], r["method"]): r for r in rows_of(results / "comparison/comparison.csv")}
    for run in BIASES:
        dice = case_dice(raw / "labelsTr", results.glob(f"{run}/*/validation/*.nii.gz"))
        row = rows["Validation", run]
        assert float(row["dice_mean"]) == pytest.approx(dice.mean())
        assert float(row["dice_std"]) == pytest.approx(dice.std(ddof=1))
        assert dice.min() <= float(row["dice_low"]) < dice.mean() < float(row["dice_high"])
        assert float(row["megabytes"]) == 2
        tested = case_dice(raw / "labelsTs", results.glob(f"{run}/*/test/*.nii.gz"))
        assert float(rows["Test", run]["dice_mean"]) == pytest.approx(tested.mean())
    # Four wins of four have p = 2 / 16, and there are three pairs.
    tests = rows_of(results / "comparison/paired_tests.csv")
    test = next(t for t in tests if (t["first"], t["second"]) == ("eager", "wild"))
    assert (test["metric"], float(test["p"]), float(test["p_holm"])) == ("dice", 0.125, 0.375)

    best = json.loads((results / "best.json").read_text())
    assert sorted(best["runs"]) == ["eager", "shy"]
    out_of_fold = []
    for number, split in enumerate(load_planned(1, root).splits):
        folds = [results / run / f"fold_{number}" for run in best["runs"]]
        masks = predict(raw / "imagesTr", root / f"out{number}", models=folds, device="cpu")
        out_of_fold += [masks[name] for name in split.val]
    dice = case_dice(raw / "labelsTr", out_of_fold).mean()
    said = capsys.readouterr().out
    assert said.count("has Dice") == 1 and f"has Dice {dice:.4f}." in said

    with open_page(results / "comparison/comparison.html") as page:
        assert page.locator("img").count() == len(list(results.glob("comparison/*.png"))) == 3
        page.click("th:text-is('Dice')")
        assert page.inner_text("td") == "wild"


@pytest.mark.parametrize("method", ["eager", "shy"])
def test_prediction_mirrors_if_the_comparison_of_one_run_found_that_better(
    method, root, no_figures, capsys
):
    for other in BIASES.keys() - {method}:
        shutil.rmtree(root / RESULTS / other)
    raw, dice = root / "raw/Dataset001_Blobs", {}
    for mirror in (False, True):
        out_of_fold = []
        for number, split in enumerate(load_planned(1, root).splits):
            fold, output = root / RESULTS / method / f"fold_{number}", root / f"{mirror}{number}"
            edit_json(fold / "model.json", "scores.seconds_per_volume", 0.1)
            masks = predict(raw / "imagesTr", output, models=fold, tta=mirror)
            out_of_fold += [masks[name] for name in split.val]
        dice[mirror] = case_dice(raw / "labelsTr", out_of_fold).mean()
    compare(1, root=root)
    assert predict_main(["-i", f"{raw}/imagesTs", "-o", f"{root}/out", "--root", str(root)]) == 0
    said = capsys.readouterr().out
    assert "as autoseg_compare chose" in said
    assert ("no mirroring" in said) == (dice[True] - dice[False] <= 0.0005)


def test_prediction_ranks_runs_on_equal_cases_whatever_their_folds_are_called(root):
    results = root / RESULTS
    for fold in (*results.glob("shy/*"), results / "eager/fold_1", results / "wild/fold_1"):
        shutil.rmtree(fold)
    (results / "wild/fold_0").rename(results / "wild/fold_1")
    assert select(Workspace.at(root)).runs == [results / "eager"]
    (results / "wild/fold_1").rename(results / "wild/fold_0")
    shutil.rmtree(results / "wild/fold_0/validation")
    validate(
        results / "wild/fold_0",
        [*load_planned(1, root).dataset.test.values()],
        [],
        CPU,
        try_mirroring=False,
    )
    with pytest.raises(InputError, match="not validated on a common"):
        select(Workspace.at(root))


def test_only_common_cases_count_and_that_is_said(root, no_figures):
    shutil.rmtree(root / RESULTS / "wild/fold_1")
    comparison = compare(1, root=root, quick=True)
    table = comparison.tables[0]
    assert table.cases == sorted(load_planned(1, root).splits[0].val)
    assert "eager has 4, shy has 4, wild has 2" in str(comparison)
    assert json.loads((root / RESULTS / "best.json").read_text())["runs"] == [
        table.ranked[0].method
    ]
    shutil.rmtree(root / RESULTS / "shy/fold_0")
    with pytest.raises(InputError, match="No held-out case is common"):
        compare(1, root=root)


def test_scores_against_different_labels_are_refused(root):
    name = load_planned(1, root).splits[0].val[0]
    path = root / f"raw/Dataset001_Blobs/labelsTr/{name}.nii.gz"
    save_nifti(path, voxels(path) * (np.arange(SHAPE[2]) % 8 > 0))
    validate_fold(root, "shy", 0)
    with pytest.raises(InputError, match=f"eager and shy .* different label maps of {name}"):
        compare(1, root=root)


def test_an_unknown_method_gets_the_choices(root):
    with pytest.raises(InputError, match="Choose from: eager, shy, wild"):
        compare(1, root=root, methods=["bold"])


def test_scoring_on_another_data_set(root, no_figures):
    other = make_dataset(root, cases=2, shape=SHAPE, seed=5, name="Dataset002_Other")
    plan_and_preprocess(2, root=root)
    table = compare(1, root=root, methods=["shy"], on=2, device="cpu").tables[0]
    masks = predict(other / "imagesTr", root / "out", models=root / RESULTS / "shy", device="cpu")
    expected = case_dice(other / "labelsTr", masks.values()).mean()
    assert table.rows[0].metrics["dice"].mean == pytest.approx(expected)
    assert not (root / RESULTS / "best.json").exists()


@pytest.mark.parametrize(
    ("options", "message"), [({}, "was trained on case_00"), ({"classes": 1}, "has the labels")]
)
def test_another_data_set_needs_the_same_labels_and_other_scans(root, options, message):
    make_dataset(root, cases=2, shape=SHAPE, name="Dataset002_Other", **options)
    plan_and_preprocess(2, root=root)
    with pytest.raises(InputError, match=message):
        compare(1, root=root, on=2)
