import csv
import json

import numpy as np
import pytest

from autoseg.datasets.dataset import load_dataset
from autoseg.device import choose_hardware
from autoseg.errors import InputError
from autoseg.inference import choosing
from autoseg.inference.card import Choices
from autoseg.inference.folder import read_card
from autoseg.inference.predict import predict
from autoseg.inference.validation import validate
from tests.synthetic import make_dataset, save_nifti
from tests.toy_models import classes, copy_stored_model, voxels

CPU = choose_hardware("cpu")  # in the precision that plain prediction takes


def dataset_with_decoys(root, **options):
    """Every scan has a small second blob that looks like class 2 but is background."""
    dataset = load_dataset(make_dataset(root, cases=3, **options))
    for case in [*dataset.train.values(), *dataset.test.values()]:
        image = voxels(case.images[0]).copy()
        image[18:23, 28:34, 1:7] = 200
        save_nifti(case.images[0], image)
    return list(dataset.train.values()), list(dataset.test.values())


def dice(folder, cases):
    pairs = [(voxels(folder / f"{case.name}.nii.gz"), voxels(case.label)) for case in cases]
    return np.mean(
        [
            2 * ((a == v) & (b == v)).sum() / ((a == v).sum() + (b == v).sum())
            for a, b in pairs
            for v in (1, 2)
        ]
    )


def test_validation_removes_decoys_and_scores_what_users_get(tmp_path):
    cases, test = dataset_with_decoys(tmp_path, test=1)
    model = copy_stored_model(tmp_path / "fold_0")
    card = validate(model, cases, test, CPU, try_mirroring=True)

    assert card == read_card(model)
    assert card.choices.keep_largest
    assert card.scores["dice"] == pytest.approx(dice(model / "validation", cases))
    assert card.scores["test_dice"] == pytest.approx(dice(model / "test", test))
    for name, path in predict(
        cases[0].images[0].parent, tmp_path / "out", models=model, device="cpu"
    ).items():
        np.testing.assert_array_equal(voxels(path), voxels(model / f"validation/{name}.nii.gz"))
        assert not voxels(path)[18:23, 28:34, 1:7].any()
    predict(
        cases[0].images[0].parent,
        tmp_path / "raw_out",
        models=model,
        device="cpu",
        tta=False,
        postprocess=False,
    )
    before = dice(tmp_path / "raw_out", cases)
    assert card.scores["dice_before_choices"] == pytest.approx(before)
    assert card.scores["dice"] > before + 0.01
    with (model / "validation/metrics.csv").open() as stream:
        assert len(list(csv.DictReader(stream))) == 6
    assert not list(model.glob(".*"))

    again = validate(model, cases, [], CPU, try_mirroring=False)
    assert again.scores["dice_before_choices"] == pytest.approx(before)


def test_test_cases_choose_nothing(tmp_path):
    _, test = dataset_with_decoys(tmp_path, test=1)
    model = copy_stored_model(tmp_path / "fold_all")
    card = validate(model, [], test, CPU, try_mirroring=True)
    assert card.choices == Choices()
    assert card.scores == {"dice": None, "test_dice": pytest.approx(dice(model / "test", test))}
    assert not (model / "validation").exists()


def test_a_failed_validation_is_not_marked_finished(tmp_path):
    cases, _ = dataset_with_decoys(tmp_path)
    cases[1].images[0].write_bytes(b"broken")
    model = copy_stored_model(tmp_path / "fold_0")
    with pytest.raises(InputError, match="case_01"):
        validate(model, cases, [], CPU, try_mirroring=False)
    assert "dice" not in json.loads((model / "model.json").read_text())["scores"]


def line(*runs):
    """A one-row mask from (value, length) runs."""
    return np.repeat(*zip(*runs, strict=True)).astype(np.uint8)[None, None]


BODY, GAP = (1, 100), (0, 3)


@pytest.mark.parametrize(
    ("reference", "mask", "prior", "expected"),
    [
        ([BODY, GAP, (0, 1)], [BODY, GAP, (1, 1)], (), ((1,),)),  # a speck, and any gain counts
        ([BODY], [BODY], (), ()),  # no evidence either way
        ([BODY], [BODY], ((1,),), ((1,),)),
        ([BODY, (1, 3), (1, 30)], [BODY, GAP, (1, 30)], ((1,),), ()),  # the mask is split in two
        ([BODY, GAP, (1, 9), GAP, (0, 1)], [BODY, GAP, (0, 9), GAP, (1, 1)], (), ()),  # two lesions
        ([BODY, GAP, (1, 9), GAP, (0, 50)], [BODY, GAP, (0, 9), GAP, (1, 50)], (), ((1,),)),
    ],
)
def test_keeping_the_largest_needs_evidence(reference, mask, prior, expected):
    trial = choosing.try_postprocessing(line(*reference), line(*mask), classes(1), prior)
    assert choosing.choose_largest([trial], classes(1), prior)[0] == expected


def test_all_foreground_is_kept_as_one_only_if_no_class_falls():
    labels = classes(1, 2)
    for between, expected in [((0, 0), ((1, 2),)), (GAP, ((1,),))]:
        reference, mask = (line((v, 60), GAP, BODY, between, (2, 5)) for v in (0, 1))
        trial = choosing.try_postprocessing(reference, mask, labels, ())
        assert choosing.choose_largest([trial], labels, ()) == (expected, 1.0)


@pytest.mark.parametrize(
    ("gain", "seconds", "prior", "expected"),
    [
        (0.001, 0.1, False, True),
        (0.0002, 0.1, False, False),
        (0.0002, 0.1, True, True),
        (-0.001, 0.1, True, False),
        (0.001, 60, True, False),
        (0.02, 600, False, True),
    ],
)
def test_mirroring_must_repay_its_time(gain, seconds, prior, expected):
    assert choosing.is_mirroring_worthwhile(gain, seconds, prior) == expected
