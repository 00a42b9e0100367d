import json
from collections import Counter
from pathlib import Path

import pytest
from sklearn.model_selection import KFold

from autoseg.datasets.dataset import Dataset
from autoseg.errors import InputError
from autoseg.experiment_planning.presets import PRESETS
from autoseg.experiment_planning.splits import Split, make_splits
from tests.planning import NAME, Project


def split(names, folds=None, preset=None, patients=None, strata=None):
    train = dict.fromkeys(names)
    dataset = Dataset("x", Path("x"), None, None, train, {}, {}, patients or {}, strata or {})
    return make_splits(dataset, folds, PRESETS.get(preset))[0]


@pytest.mark.parametrize(("cases", "folds"), [(5, 5), (23, 5), (260, 5), (11, 3)])
def test_folds_are_nnunets(cases, folds):
    names = sorted(f"case{number}" for number in range(cases))
    expected = KFold(folds, shuffle=True, random_state=12345).split(names)
    assert split(names[::-1], folds) == tuple(
        Split(*(tuple(names[i] for i in side) for side in sides)) for sides in expected
    )


def test_second_scans_leave_each_patient_in_the_same_fold():
    one = {f"scan{number}": f"p{number}" for number in range(12)}
    two = one | {f"again{99 - number}": f"p{number}" for number in range(12)}
    folds = [[{p[name] for name in s.val} for s in split(p, patients=p)] for p in (one, two)]
    assert folds[0] == folds[1]


def test_p20_has_five_scans_of_either_source_in_each_fold():
    strata = {f"{source}{number}": source for source in "cr" for number in range(10)}
    patients = {"r0": "a", "r1": "a", "r2": "b", "r3": "b", "r4": "c", "r5": "c"}
    folds = split(strata, preset="p20", patients=patients, strata=strata)
    assert [Counter(strata[name] for name in fold.val) for fold in folds] == [{"c": 5, "r": 5}] * 2
    assert not {patients.get(n) for n in folds[0].val} & {patients.get(n, n) for n in folds[1].val}


@pytest.mark.parametrize(("cases", "sizes"), [(102, [82, 10, 10]), (3, [1, 1, 1]), (2, [1, 1, 0])])
def test_the_vestibule_split_has_the_papers_proportions(cases, sizes):
    (only,) = split(map(str, range(cases)), preset="vestibule")
    assert [len(only.train), len(only.val), len(only.test)] == sizes
    assert len({*only.train, *only.val, *only.test}) == cases


def test_few_cases_get_fewer_folds_unless_more_are_asked_for(tmp_path):
    project = Project(tmp_path, cases=3)
    assert "5 folds were asked for" in project.refusal(folds=5)
    assert "only 3 case" in project.refusal(folds=5)
    plan = project.plan()
    assert plan.folds == 3
    assert "only 3 cases" in plan.reasons["folds"]
    assert Project(tmp_path / "one", cases=1).plan().folds == 1


@pytest.mark.parametrize("place", ["raw", "theirs"])
def test_nnunets_splits_file_is_honoured(place, tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "theirs"))
    path = tmp_path / place / NAME / "splits_final.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([{"train": ["case_00", "case_02"], "val": ["case_01"]}]))
    assert project.plan().folds == 1
    assert project.load().splits == (Split(("case_00", "case_02"), ("case_01",)),)
    assert str(path) in project.refusal(folds=3)


@pytest.mark.parametrize(
    ("fold", "named"),
    [
        ({"train": ["case_00", "case_02"], "val": ["case_01"]}, "patient: case_00, case_01"),
        ({"train": ["case_02"], "val": ["case_03"], "test": ["case_02"]}, "patient: case_02"),
        ({"train": ["case_02"], "val": ["case_9"]}, "names case_9"),
        ({"train": ["case_02", "case_02"], "val": ["case_03"]}, "case_02 twice"),
        ({"train": [], "val": ["case_03"]}, '"train" is'),
        ({"train": ["case_02"], "valid": ["case_03"]}, '"0.valid"'),
        ({"train": ["case_02"], "val": [3]}, '"0.val.0" is 3'),
        ({"format_version": 2}, "Upgrade autoseg"),
    ],
)
def test_a_faulty_split_is_refused_by_planning_and_by_training(fold, named, tmp_path):
    project = Project(tmp_path, cases=4)
    with project.edit("dataset.json") as description:
        description["patients"] = {"case_00": "Ada", "case_01": "Ada"}
    project.plan()
    with project.edit("splits.json") as splits:
        splits[0] = fold
    assert named in project.refusal()
    with pytest.raises(InputError, match=r"splits\.json") as caught:
        project.load()
    assert named in str(caught.value)


def test_unlabelled_scans_change_no_fold_and_stay_out_of_their_patients(tmp_path):
    supervised, semi = Project(tmp_path / "a"), Project(tmp_path / "b", unlabelled=2)
    assert supervised.plan() == semi.plan()
    assert supervised.load().splits == semi.load().splits
    with semi.edit("dataset.json") as description:
        description["patients"] = {"case_03": "Ada", "extra_01": "Ada"}
    planned = semi.load()
    for fold in planned.splits:
        expected = ["extra_00"] if "case_03" in fold.val else ["extra_00", "extra_01"]
        assert [case.name for case in planned.unlabelled_for(fold)] == expected
