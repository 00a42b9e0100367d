import csv
import json
import pkgutil

import numpy as np
import pytest

from autoseg.datasets.dataset import load_dataset
from autoseg.device import choose_hardware
from autoseg.errors import InputError
from autoseg.experiment_planning.planned import load_planned
from autoseg.inference.card import Choices
from autoseg.inference.choosing import with_default_choices
from autoseg.inference.folder import read_card
from autoseg.inference.model import vote
from autoseg.inference.postprocess import postprocess
from autoseg.inference.predict import predict
from autoseg.inference.validation import validate
from autoseg.trainers.cascade import embed_first_stage
from autoseg.trainers.run import Trained
from tests.planning import Project
from tests.refusal import refused
from tests.synthetic import make_dataset, save_nifti
from tests.toy_models import STORED, copy_stored_model, toy_model, voxels
from tests.training import train, workspace

CPU = choose_hardware("cpu")  # in the precision that plain prediction takes
DECOY = np.s_[18:23, 28:34, 1:7]


def dataset_with_decoys(root, **options):
    """Every scan has a small second blob that looks like class 2 but is background."""
    dataset = load_dataset(make_dataset(root, cases=3, **options))
    for case in [*dataset.train.values(), *dataset.test.values()]:
        image = voxels(case.images[0]).copy()
        image[DECOY] = 200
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


def test_validation_scores_what_users_get(tmp_path):
    cases, test = dataset_with_decoys(tmp_path, test=1)
    model = copy_stored_model(tmp_path / "fold_0", choices=Choices(remove_below_ml=((2, 0.8),)))
    card = validate(model, cases, test, CPU, try_mirroring=True)

    assert card == read_card(model)
    assert card.choices.mirror
    assert card.scores["dice"] == pytest.approx(dice(model / "validation", cases))
    assert card.scores["test_dice"] == pytest.approx(dice(model / "test", test))
    for name, path in predict(
        cases[0].images[0].parent, tmp_path / "out", models=model, device="cpu"
    ).items():
        np.testing.assert_array_equal(voxels(path), voxels(model / f"validation/{name}.nii.gz"))
        assert not voxels(path)[DECOY].any()
    with (model / "validation/metrics.csv").open() as stream:
        assert len(list(csv.DictReader(stream))) == 6
    assert not list(model.glob(".*"))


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


def test_no_label_has_a_say_in_its_own_mask(tmp_path):
    """The references hold the decoys or lack them, which would call for opposite choices."""
    cases, _ = dataset_with_decoys(tmp_path)
    first, second = (copy_stored_model(tmp_path / name) for name in ("first", "second"))
    validate(first, cases, [], CPU, try_mirroring=True)
    for case in cases:
        label = voxels(case.label).copy()
        label[DECOY] = 2
        save_nifti(case.label, label)
    card = validate(second, cases, [], CPU, try_mirroring=True)
    for mask in first.glob("validation/*.nii.gz"):
        np.testing.assert_array_equal(voxels(mask), voxels(second / mask.relative_to(first)))
    assert Trained(second, {"0": card}, None, None).describe().count("0.") == 1


def test_choices_that_validation_cases_made_are_named_and_never_used_again(tmp_path):
    cases, _ = dataset_with_decoys(tmp_path)
    tuned = {"choices": Choices(False, ((2,),)), "choices_before_validation": Choices()}
    model = copy_stored_model(tmp_path / "fold_0", **tuned)
    assert "--val" in Trained(model, {"0": read_card(model)}, None, None).describe()
    embed_first_stage(model, tmp_path / "cascade")
    assert read_card(tmp_path / "cascade/previous_stage").choices == Choices()
    assert validate(model, cases, [], CPU, try_mirroring=False).choices == Choices()


def default_model(root, second_lesion):
    """Its ten training cases have cubes from 8 voxels wide, and one has a second lesion."""
    project = Project(root, cases=10, shape=(24, 40, 32))
    for number in range(10):
        label = np.zeros((24, 40, 32), np.uint8)
        label[: 8 + number, :8, :8], label[:8, 10:18, :8] = 2, 1
        label[-1, -1, 32 - second_lesion * (number == 4) :] = 2
        save_nifti(project.label(number), label)
    project.plan()
    training = list(project.load().fingerprint.cases.values())
    card = with_default_choices(read_card(STORED / "model"), training, may_mirror=False)
    return copy_stored_model(root / "model", choices=card.choices)


@pytest.mark.parametrize(("second_lesion", "speck_stays"), [(0, False), (1, False), (20, True)])
def test_postprocessing_spares_what_could_be_real(second_lesion, speck_stays, tmp_path):
    model = default_model(tmp_path, second_lesion)
    scan = np.full((24, 40, 32), -100, np.int16)
    lesion, speck = np.s_[14:21, 28:36, 20:28], np.s_[2:6, 30:35, 3:8]
    scan[2:14, 4:18, 4:20] = scan[lesion] = scan[speck] = 200
    path = save_nifti(tmp_path / "scan.nii.gz", scan)
    raw, mask = (
        voxels(predict(path, tmp_path / f"{on}", models=model, postprocess=on)["scan"]) == 2
        for on in (False, True)
    )
    assert mask[lesion].sum() == raw[lesion].sum() > 300
    assert raw[speck].any() and mask[speck].any() == speck_stays


def test_a_speck_is_measured_in_ml_and_the_only_piece_stays():
    mask = np.array([[[1, 1, 1, 1, 0, 1, 1, 0, 2]]], np.uint8)
    choices = Choices(remove_below_ml=((1, 1.0), (2, 1.0)))
    assert postprocess(mask, choices, voxel_ml=0.4).tolist() == [[[1, 1, 1, 1, 0, 0, 0, 0, 2]]]
    np.testing.assert_array_equal(postprocess(mask, choices, voxel_ml=0.6), mask)


def test_an_ensemble_removes_only_what_every_fold_would():
    limits = [((1, 3.0), (2, 5.0)), ((1, 2.0),), ((1, 4.0), (2, 5.0))]
    folds = [toy_model(abs, choices=Choices(remove_below_ml=each)) for each in limits]
    assert vote(folds).remove_below_ml == ((1, 2.0),)


@pytest.mark.parametrize(
    "stage", ["autoseg.trainers.fold.save_model", "autoseg.inference.validation.evaluate_cases"]
)
def test_a_held_out_file_that_changes_meanwhile_is_not_scored(stage, tmp_path, monkeypatch):
    planned = load_planned(1, workspace(tmp_path))
    changed = planned.dataset.train[planned.splits[0].val[0]]
    original, work = changed.label.read_bytes(), pkgutil.resolve_name(stage)

    def meddling(*arguments, **options):
        save_nifti(changed.label, np.roll(voxels(changed.label), 1, 0))
        return work(*arguments, **options)

    with monkeypatch.context() as patch, refused(changed.name, "changed", "saved"):
        patch.setattr(stage, meddling)
        train(tmp_path, steps=1)
    assert "dice" not in read_card(tmp_path / "results/Dataset001_Blobs/Auto_3d/fold_0").scores
    changed.label.write_bytes(original)
    assert train(tmp_path, steps=1).dice is not None
