import json

import pytest

from autoseg.cli.reproduce import main
from autoseg.errors import InputError
from autoseg.experiment_planning.converters.run import convert
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.presets import PRESETS
from autoseg.inference.folder import read_card
from autoseg.records import read_record
from autoseg.trainers.experiments import PAPERS, Experiments
from autoseg.trainers.registry import find_trainer
from autoseg.trainers.reproduce import reproduce
from autoseg.trainers.settings import read_settings
from tests.browser import open_page
from tests.downloads import make_mosmed, make_p20
from tests.synthetic import make_dataset
from tests.test_evaluate import rows_of

TINY = {"patch": "16,32,32", "width": "4", "batch": "2", "workers": "0"}


def test_the_papers_lists_name_real_and_distinct_methods():
    experiments = read_record(Experiments, PAPERS)
    runs, recipes = set(), set()
    for method in experiments.methods.values():
        name, kind = find_trainer(method.trainer)
        assert method.configuration in kind.configurations
        runs.add((name, method.configuration, method.name))
        recipes.add(
            (name, method.configuration, read_settings(kind.settings_type, method.settings, name))
        )
    assert len(runs) == len(recipes) == len(experiments.methods)
    presets = {
        p for table in experiments.tables.values() for p in (table.preset, table.other_preset)
    }
    assert presets == {None, *PRESETS}


def test_a_table_trains_only_what_is_missing(tmp_path):
    make_dataset(tmp_path, cases=4, classes=1, shape=(16, 32, 32))
    words = ["vestibule-ablation", "-d", "1", "--root", str(tmp_path), "--steps", "2", "--set"]
    words += [f"{key}={value}" for key, value in TINY.items()]
    assert main(words) == 0
    results, planned = tmp_path / "results/Dataset001_Blobs", load_planned(1, tmp_path)
    assert planned.plan.preset == "vestibule"
    rows = rows_of(results / "comparison/vestibule-ablation/comparison.csv")[:3]
    assert [(row["table"], row["method"]) for row in rows] == [
        ("Test", f"Hybrid, {parts}") for parts in ("A", "A+B", "A+B+C")
    ]
    assert int(rows[0]["cases"]) == len(planned.splits[0].test)
    assert (
        float(rows[0]["parameters"]) < float(rows[1]["parameters"]) < float(rows[2]["parameters"])
    )

    weights = sorted(results.glob("*/fold_0/weights.safetensors"))
    before = [path.stat().st_mtime_ns for path in weights]
    (weights[1].parent / "model.json").unlink()
    assert main(words) == 0
    kept = [path.stat().st_mtime_ns == time for path, time in zip(weights, before, strict=True)]
    assert kept == [True, False, True]
    assert not (results / "best.json").exists()


def test_generalisation_runs_both_ways_on_the_converted_downloads(tmp_path):
    convert("p20", make_p20(tmp_path / "p20", per_source=1), 1, root=tmp_path)
    convert("mosmed", make_mosmed(tmp_path / "mosmed", 2, 1, 1), 2, root=tmp_path)
    lists = json.loads(PAPERS.read_text("utf-8"))
    lists["tables"]["dm2t-generalisation"]["methods"] = ["DM²T-Net"]
    (tmp_path / "mine.json").write_text(json.dumps(lists))
    options = {
        "root": tmp_path,
        "steps": 1,
        "settings": TINY,
        "experiments": tmp_path / "mine.json",
    }
    comparison = reproduce("dm2t-generalisation", 1, on=2, name="short", **options)

    assert [table.cases[0] for table in comparison.tables] == ["study_0255", "coronacases_001"]
    folds = list(tmp_path.glob("results/*/DM2T_3d_short/fold_*"))
    assert [read_card(fold).provenance.steps for fold in folds] == [1] * 4
    with open_page(comparison.page) as page:
        assert "Teacher and student: DM²T-Net" in page.locator("h2").all_inner_texts()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("table-9", {}, "Choose from: dm2t-p20, "),
        ("dm2t-generalisation", {}, "Name the second with --on"),
        ("dm2t-generalisation", {"on": 1}, "Name two data sets"),
        ("dm2t-p20", {"on": 2}, "Leave out --on"),
        ("dm2t-ablation", {"settings": {"teacher": "false"}}, "teacher is part of"),
        ("dm2t-ablation", {"settings": {"passes": "2"}}, "DM2T has no setting passes"),
        ("dm2t-generalisation", {"on": 1, "settings": {"attention": "0"}}, "no setting attention"),
    ],
)
def test_mistakes_are_refused_before_any_training(tmp_path, table, options, message):
    make_dataset(tmp_path, cases=2, classes=1, shape=(8, 16, 16))
    with pytest.raises(InputError, match=message):
        reproduce(table, 1, root=tmp_path, steps=1, **options)
    assert not (tmp_path / "results").exists()
