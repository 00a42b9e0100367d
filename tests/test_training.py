"""Runs as users start them: what is stored, what is refused, and what never leaks."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

import autoseg
from autoseg import InputError
from autoseg.cli.train import main
from autoseg.experiment_planning.cache import CachedCase
from autoseg.experiment_planning.planned import load_planned
from autoseg.trainers.registry import MODULES, find_trainer
from autoseg.trainers.roles import assign_roles
from tests.synthetic import blob_case, make_dataset
from tests.training import edit_json, log_rows, make_trainer, same_weights, train, workspace

NAME = "Dataset001_Blobs"


@pytest.fixture
def root(tmp_path):
    return workspace(tmp_path)


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def test_three_commands_learn_and_predict_gives_the_validation_mask(tmp_path):
    root = workspace(tmp_path, test=2)
    trained = train(root, steps=80)
    assert trained.dice > 0.85 and trained.cards["0"].scores["test_dice"] > 0.85
    assert (trained.folder / "curves.png").exists() and trained.report.exists()
    assert not (trained.folder / "checkpoint.pt").exists()
    masks = autoseg.predict(root / "raw" / NAME / "imagesTr", root / "out", root=root, device="cpu")
    for case in load_planned(1, root).splits[0].val:
        stored = trained.folder / "validation" / f"{case}.nii.gz"
        assert np.array_equal(voxels(masks[case]), voxels(stored))


@pytest.mark.parametrize("trainer", ["DM2T", "nnUNet"])
def test_weights_follow_from_the_seed_whatever_the_workers(root, trainer):
    first = train(root, trainer, name="a", settings={"workers": 0}).folder
    assert same_weights(first, train(root, trainer, name="b", settings={"workers": 2}).folder)
    assert not same_weights(first, train(root, trainer, name="c", seed=1).folder)


def test_a_finished_run_is_left_alone_and_another_needs_overwrite(root):
    weights = train(root).folder / "weights.safetensors"
    written = weights.stat().st_mtime_ns
    train(root, settings={"workers": 1})
    train(root, validate_again=True, steps=99)
    with pytest.raises(InputError, match=r"setting rate was .*, now 0\.5.*--overwrite"):
        train(root, settings={"rate": 0.5})
    assert weights.stat().st_mtime_ns == written
    assert train(root, steps=7, overwrite=True).cards["0"].provenance.steps == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("3d Nope 0", "Choose from: Auto, DM2T"),
        ("2d dm2ttrainer 0", "With DM2T, choose from: 3d."),
        ("3d_lowres Auto 0", "choose from: 3d, 2d"),
        ("3d DM2T 0 --set nope=1", "no setting nope. Choose from: attention, batch"),
        ("3d DM2T 0 --set rate=-1", '"rate" is -1'),
        ("3d Auto 7", "Choose from: 0, 1, 2, all, cv"),
        ("3d Auto 0 --time 10", "with its unit"),
        ("3d Auto 0 --time 1m --steps 5", "Keep one"),
        ("3d Auto 0 --time 999d", "at most 365d"),
        ("3d Auto 0 --steps 99999999999", "from 1 to 1,000,000,000"),
        ("3d DM2T 0 --set patch=4096,4096,4096", "over the limit"),
        ("3d DM2T 0 --set patch=256,256,256 batch=4096", "GB free"),
        ("3d UNet 0 --set patch=64,64,64 width=4096", "GB free"),
        ("3d UNet 0 --set patch=1,1,1 batch=1", "Raise --set patch and batch"),
        ("3d Auto 0 --labelled 40", "has 4 training cases"),
        ("3d Auto 0 --name ../x", "--name is '../x'"),
        ("3d Auto 0 --device cuda:99", "'cuda:99' is not there"),
        ("3d Auto 0 --val", "no finished model"),
    ],
)
def test_wrong_arguments_are_refused_with_the_choices(root, capsys, arguments, message):
    assert main(["1", *arguments.split(), "--root", str(root)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("labelled", [None, 2])
def test_held_out_scans_and_their_patients_never_reach_training(tmp_path, monkeypatch, labelled):
    raw = make_dataset(tmp_path, shape=(12, 24, 16), unlabelled=7, test=1)
    twins = {f"{kind}_{n:02}": f"p{n}" for kind in ("case", "extra") for n in range(6)}
    edit_json(raw / "dataset.json", lambda data: data.update(patients=twins))
    autoseg.plan_and_preprocess(1, root=tmp_path, folds=3)
    split = load_planned(1, tmp_path).splits[0]
    drawn = {True: set(), False: set()}

    def note(loop):
        for step in range(100):
            for stream, sampler in enumerate(loop.batches.samplers):
                store, picks = sampler.store, loop.batches.places(step, stream).cases
                drawn[store.labelled] |= {store.cases[index].name for index in picks}
        raise KeyboardInterrupt

    monkeypatch.setattr("autoseg.trainers.engine.loop.Loop.run", note)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, "DM2T", labelled=labelled)
    extras = {name.replace("case", "extra") for name in split.train} | {"extra_06"}
    assert drawn[True] <= set(split.train) and len(drawn[True]) == (labelled or 4)
    assert drawn[False] == extras | (set(split.train) - drawn[True])


def test_cv_sums_up_every_case_and_all_skips_validation(root):
    trained = train(root, fold="cv")
    rows = (trained.report.parent / "metrics.csv").read_text().splitlines()
    assert len(trained.cards) == 3 and len(rows) == 1 + 6 * 2
    everything = train(root, fold="all")
    assert everything.dice is None and len(everything.cards["all"].provenance.trained_on) == 6


def test_an_edited_patch_wins_over_the_trainers_own(root):
    plans = root / "preprocessed" / NAME / "plans.json"
    edit_json(plans, lambda plan: plan["configurations"]["3d"].update(patch=[4, 8, 16]))
    assert train(root, settings={"patch": None}).cards["0"].patch == (4, 8, 16)


def test_auto_keeps_edited_levels_and_batch_dice(root):
    edits = {"kernels": [[1, 3, 3], [3, 5, 5]], "strides": [[1, 1, 1], [1, 2, 2]]}

    def edit(plan):
        plan["configurations"]["3d"].update(edits)
        plan["configurations"]["2d"].update(batch_dice=False)

    edit_json(root / "preprocessed" / NAME / "plans.json", edit)
    arguments = train(root, steps=1).cards["0"].network.arguments
    assert {key: arguments[key] for key in edits} == edits
    joint = [make_trainer(root, "Auto", configuration=c).loss.batch_dice for c in ("3d", "2d")]
    assert joint == [True, False]


def test_a_new_configuration_trains_under_its_name(root):
    def add(plan):
        entries = plan["configurations"]
        entries |= {"coarse": entries["3d"] | {"spacing_mm": [2, 2, 2]}, "slices": entries["2d"]}

    edit_json(root / "preprocessed" / NAME / "plans.json", add)
    assert train(root, configuration="coarse", steps=1).cards["0"].preprocessing.spacing_mm == (
        2,
        2,
        2,
    )
    assert train(root, "DLA", 0, "slices", {"batch": 2}, steps=1).folder.parent.name == "DLA_slices"
    with pytest.raises(InputError, match="With DM2T, choose from: 3d, coarse"):
        train(root, "DM2T", configuration="slices")


def test_withheld_labels_shape_nothing(tmp_path):
    """In the second workspace those labels are mirrored, and so lie on the background."""
    first = workspace(tmp_path / "first")
    kept = {case.name for case, _ in assign_roles(load_planned(1, first), "0", 2).labelled}
    for path in make_dataset(tmp_path / "second", shape=(12, 24, 16)).glob("labelsTr/*"):
        if path.name.partition(".")[0] not in kept:
            nib.save(nib.Nifti1Image(voxels(path)[::-1, ::-1].copy(), nib.load(path).affine), path)
    plan = autoseg.plan_and_preprocess(1, root=tmp_path / "second", folds=3)
    a, b = (train(root, labelled=2) for root in (first, tmp_path / "second"))
    assert plan.channels[0].low < -50 < b.cards["0"].preprocessing.channels[0].low
    assert same_weights(a.folder, b.folder)


def test_an_all_background_case_is_trained_on(tmp_path):
    raw = make_dataset(tmp_path, shape=(12, 24, 16))
    empty = nib.load(raw / "labelsTr/case_01.nii.gz")
    nib.save(nib.Nifti1Image(np.zeros(empty.shape, np.uint8), empty.affine), empty.get_filename())
    autoseg.plan_and_preprocess(1, root=tmp_path)
    trained = train(tmp_path, fold="all", steps=20)
    assert len(trained.cards["all"].provenance.trained_on) == 6
    assert np.isfinite([row["loss"] for row in log_rows(trained.folder)]).all()


def test_twin_classes_keep_their_sides(tmp_path):
    raw = make_dataset(tmp_path, shape=(12, 16, 16), classes=1)
    for path in [*raw.glob("imagesTr/*"), *raw.glob("labelsTr/*")]:
        left = voxels(path)
        right = left[::-1] * (2 if "labels" in path.parent.name else 1)
        nib.save(nib.Nifti1Image(np.concatenate([left, right]), nib.load(path).affine), path)
    names = {"background": 0, "kidney_left": 1, "kidney_right": 2}
    edit_json(raw / "dataset.json", lambda data: data.update(labels=names))
    autoseg.plan_and_preprocess(1, root=tmp_path)
    assert train(tmp_path, steps=120, settings={"patch": None}).dice > 0.85


def test_fine_tuning_keeps_the_weights_and_refuses_a_leak(root, tmp_path_factory):
    parent = train(root, steps=80)
    assert train(root, steps=1, name="more", start_from=parent.folder.parent).dice > 0.8
    with pytest.raises(InputError, match="was trained on 2 held-out cases of fold 1"):
        train(root, fold=1, start_from=parent.folder)
    other = workspace(tmp_path_factory.mktemp("other"), classes=3, seed=1)
    child = train(other, steps=1, settings={"rate": 1e-9}, start_from=parent.folder)
    old, new = (autoseg.load_model(t.folder).networks[0] for t in (parent, child))
    assert new(torch.zeros(1, 1, 8, 16, 16)).shape[1] == 4
    torch.testing.assert_close(next(new.parameters()), next(old.parameters()))
    assert len(child.cards["0"].provenance.trained_on) == 8


def plan_a_cascade(root):
    def add_stages(plan):
        full = plan["configurations"]["3d"]
        plan["configurations"]["3d_lowres"] = full | {"spacing_mm": [2, 2, 2]}
        plan["configurations"]["3d_cascade"] = full | {"previous_stage": "3d_lowres"}

    edit_json(root / "preprocessed" / NAME / "plans.json", add_stages)


def test_a_cascade_trains_on_its_own_first_stage_and_stands_alone(root, tmp_path_factory):
    plan_a_cascade(root)
    with pytest.raises(InputError, match="3d_lowres first"):
        train(root, configuration="3d_cascade")
    train(root, configuration="3d_lowres", steps=50)
    trained = train(root, configuration="3d_cascade_fullres", steps=60)
    assert trained.dice > 0.8
    moved = shutil.move(trained.folder, tmp_path_factory.mktemp("moved"))
    shutil.rmtree(root / "results")
    case = load_planned(1, root).splits[0].val[0]
    image = nib.load(root / "raw" / NAME / "imagesTr" / f"{case}_0000.nii.gz")
    mask = autoseg.Predictor(autoseg.load_model(moved)).segment(image)
    assert np.array_equal(mask.dataobj, voxels(Path(moved) / "validation" / f"{case}.nii.gz"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loading_error_names_the_case(root, monkeypatch, workers):
    broken, real = load_planned(1, root).splits[0].train[0], CachedCase.open
    monkeypatch.setattr(CachedCase, "open", lambda c: 1 / 0 if c.name == broken else real(c))
    with pytest.raises(InputError, match=f"case {broken} .*ZeroDivisionError"):
        train(root, steps=50, settings={"workers": workers})


def test_tensorboard_gets_the_logged_losses(root):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = train(root, settings={"tensorboard": True}).folder
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [e.value for e in events] == pytest.approx([row["loss"] for row in log_rows(folder)])


def test_a_first_stage_that_saw_the_held_out_cases_is_refused(root):
    plan_a_cascade(root)
    train(root, configuration="3d_lowres", steps=1)
    edit_json(root / "preprocessed" / NAME / "splits.json", list.reverse)
    with pytest.raises(InputError, match=r"3d_lowres.fold_0 was trained on case_.*now held out"):
        train(root, configuration="3d_cascade")


@pytest.fixture(scope="module")
def sparse_regions(tmp_path_factory):
    root = tmp_path_factory.mktemp("sparse_regions")
    raw = make_dataset(root, cases=3, shape=(8, 16, 16), classes=3, unlabelled=1)
    labels = {"background": 0, "both": [1, 2], "second": [2], "ignore": 3}
    edit_json(raw / "dataset.json", lambda d: d.update(labels=labels, regions_class_order=[1, 2]))
    autoseg.plan_and_preprocess(1, root=root)
    plan_a_cascade(root)
    return root, train(root, configuration="3d_lowres", name="first", steps=1).folder


@pytest.mark.parametrize("trainer", MODULES)
def test_every_trainer_takes_regions_the_ignore_label_and_if_3d_a_cascade(sparse_regions, trainer):
    root, first_stage = sparse_regions
    shutil.copytree(first_stage, root / "results" / NAME / f"{trainer}_3d_lowres" / "fold_0")
    cascade = "3d_cascade" in find_trainer(trainer)[1].configurations
    settings = {"width": 4, "batch": 2, "workers": 0}
    trained = train(root, trainer, 0, "3d_cascade" if cascade else "2d", settings, steps=2)
    channels = trained.cards["0"].network.arguments
    assert (channels["in_channels"], channels["out_channels"]) == (3 if cascade else 1, 2)
    assert set(np.unique(voxels(next(trained.folder.glob("validation/*.nii.gz"))))) <= {0, 1, 2}


def test_pictures_from_planning_to_masks(tmp_path):
    raw, rng = tmp_path / "raw" / NAME, np.random.default_rng(0)
    for number in range(6):
        image, mask = blob_case(rng, (12, 24, 16), classes=1, channels=["MR"])
        for part, data in (("imagesTr", image[0, 5] // 2), ("labelsTr", mask[5])):
            (raw / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(data.astype(np.uint8)).save(raw / part / f"case{number}.png")
    autoseg.plan_and_preprocess(1, root=tmp_path)
    trained = train(tmp_path, configuration="2d", steps=50, settings={"patch": None})
    masks = autoseg.predict(raw / "imagesTr", tmp_path / "out", root=tmp_path, device="cpu")
    assert trained.dice > 0.8 and np.mean(np.asarray(Image.open(masks["case5"])) == mask[5]) > 0.95


@pytest.mark.parametrize("fold", [0, "cv"])
@pytest.mark.parametrize("scans", [1, 2])
def test_one_patient_trains_with_none_held_out(tmp_path, fold, scans):
    for path in list(make_dataset(tmp_path, cases=scans, shape=(12, 24, 16)).glob("*/case_*")):
        path.rename(path.with_name(path.name.replace("case_", "patient001_frame")))
    autoseg.plan_and_preprocess(1, root=tmp_path)
    trained = train(tmp_path, fold=fold, steps=1)
    assert trained.describe() == "Fold 0: no cases were held out."
