"""nnU-Net's command lines, with only the program's name changed."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import autoseg
from tests.synthetic import make_dataset
from tests.test_nnunet_folder import write_model
from tests.toy_models import edit_json, voxels
from tests.training import workspace

SCANS, LABELS = (f"raw/Dataset001_Blobs/{part}Tr" for part in ("images", "labels"))
SHORT = "--steps 2 --set width=4 patch=8,16,16 workers=0 -device cpu"
RESIDUAL = "nnUNetResEncUNetMPlans"


def run(line):
    name, *words = line.split()
    return import_module(f"autoseg.cli.{name}").main(words)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("flags", "folder"),
    [
        ("", "nnUNetTrainer__nnUNetPlans__3d_fullres"),
        (f"-tr Mine -p {RESIDUAL} --not_on_device", f"Mine__{RESIDUAL}__3d_fullres"),
    ],
)
def test_predict_finds_a_model_in_nnunet_results(tmp_path, capsys, flags, folder):
    make_dataset(tmp_path, cases=1, shape=(8, 12, 10))
    model = write_model(tmp_path / "theirs/Dataset007_Theirs" / folder)
    assert run(f"predict -i {SCANS} -o out -d 7 -c 3d_fullres -f 0 -npp 1 {flags}") == 0
    for case, mask in autoseg.predict(SCANS, "expected", models=model).items():
        assert (voxels(f"out/{case}.nii.gz") == voxels(mask)).all()
    assert run(f"predict -i {SCANS} -o out -d 7 -c 2d {flags}") == 1
    assert str(model) in capsys.readouterr().err


def test_training_predicting_and_comparing_take_the_same_names(tmp_path, capsys):
    workspace(tmp_path, cases=3)
    write_model(tmp_path / "theirs/Dataset001_Blobs/nnUNetTrainer__nnUNetPlans__3d_fullres")
    variant = f"-tr nnUNetTrainer_250epochs_NoMirroring -p {RESIDUAL}"
    for flags, name, network, mirrors in [
        ("", "nnUNet_3d", "PlainUNet", True),
        (variant, "nnUNet_3d_250epochs_NoMirroring_ResEncM", "ResidualUNet", False),
    ]:
        assert run(f"train 1 3d_fullres 0 {flags} --npz {SHORT}") == 0
        card = autoseg.load_model(f"results/Dataset001_Blobs/{name}").card
        assert (card.network.name, bool(card.mirror_axes)) == (network, mirrors)
        assert run(f"predict -i {SCANS} -o out -d 1 -c 3d_fullres -f 0 {flags}") == 0
        assert f"Model: {tmp_path}/results/Dataset001_Blobs/{name} " in capsys.readouterr().out
    assert run(f"compare 1 -c 2d 3d_fullres {variant} --disable_ensembling -np 2") == 0
    assert json.loads(Path("results/Dataset001_Blobs/best.json").read_text())["runs"] == [name]


def test_pretrained_weights_may_name_the_checkpoint(tmp_path):
    checkpoint = write_model(workspace(tmp_path, cases=3) / "model") / "fold_0/checkpoint_final.pth"
    line = f"train 1 3d_fullres all -pretrained_weights {checkpoint} --steps 1 --set workers=0"
    assert run(line) == 0
    assert autoseg.load_model("results/Dataset001_Blobs/nnUNet_3d").card.patch == (12, 16, 16)


@pytest.mark.parametrize(
    ("words", "trainer", "steps"),
    [
        ("0 -tr nnUNetTrainer_5epochs", "nnUNet", 1250),
        ("0 -tr nnUNetTrainer_5epochs --time 1m", "nnUNet", None),
        ("Auto --steps 3 0", "Auto", 3),
    ],
)
def test_the_trainer_and_the_length_that_a_line_asks_for(monkeypatch, words, trainer, steps):
    def train(*positional, **options):
        assert (*positional, options["steps"]) == ("1", "2d", trainer, "0", steps)
        raise KeyboardInterrupt

    monkeypatch.setattr("autoseg.trainers.run.train", train)
    assert run(f"train 1 2d {words}") == 130


def test_planning_takes_a_planner_and_clean_keeps_edits(tmp_path):
    make_dataset(tmp_path, cases=3, shape=(8, 12, 10))
    line = "-d 1 -pl nnUNetPlannerResEncL -c 2d 3d_fullres 3d_lowres -np 8 4 8 -npfp 2 --clean"
    assert run(f"plan_and_preprocess {line}") == 0
    edit_json(path := Path("preprocessed/Dataset001_Blobs/plans.json"), "mirror_axes", [1])
    assert run(f"plan_and_preprocess {line}") == 0
    plan = json.loads(path.read_text())
    assert (plan["memory_gb"], plan["mirror_axes"]) == (24, [1])


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        ("", "masks/summary.json"),
        ("-o a/summary.json", "a/summary.json"),
        ("-o b.json --chill", "b.json"),
    ],
)
def test_evaluate_takes_two_folders(tmp_path, capsys, flags, file):
    make_dataset(tmp_path, cases=2, shape=(8, 12, 10))
    shutil.copytree(LABELS, "masks")
    line = f"evaluate {LABELS} masks -djfile {LABELS}/../dataset.json -pfile plans.json -np 2"
    for _ in range(2):
        assert run(f"{line} {flags}") == 0 and "Dice 1.0000" in capsys.readouterr().out
    assert json.loads(Path(file).read_text())
    Path(file).write_text('{"foreground_mean": {}}')
    assert run(f"{line} {flags}") == 1 and "--overwrite" in capsys.readouterr().err
