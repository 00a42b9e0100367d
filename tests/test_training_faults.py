"""Stopping a run in every way, and carrying on."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from autoseg import InputError
from autoseg.cli.train import main
from autoseg.trainers.engine.checkpoint import Position, load_checkpoint, save_checkpoint
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.fold import Fold
from autoseg.trainers.optimisers import Muon
from tests.synthetic import blob_case, save_nifti
from tests.toy_models import Trap
from tests.training import (
    SMALL_FLAGS,
    command,
    edit_json,
    log_rows,
    paused_before,
    same_weights,
    train,
    workspace,
)

NAME = "Dataset001_Blobs"
STORED = Path(__file__).parent / "stored" / "v1"


@pytest.fixture
def root(tmp_path):
    return workspace(tmp_path)


def stop_at(monkeypatch, number, act):
    """Call `act(learner)` before step `number`, once."""
    real = Learner.step

    def step(learner, batch, step, done):
        if step + 1 == number:
            monkeypatch.undo()
            act(learner)
        return real(learner, batch, step, done)

    monkeypatch.setattr(Learner, "step", step)


def stopped(root, monkeypatch, trainer="Auto", at=7, **options):
    stop_at(monkeypatch, at, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(root, trainer, steps=12, **options)
    return root / "results" / NAME / f"{trainer}_3d" / "fold_0" / "checkpoint.pt"


@pytest.mark.parametrize(
    ("trainer", "at"), [("Auto", 7), ("DM2T", 7), ("HybridVestibule", 2), ("HybridVestibule", 4)]
)
def test_ctrl_c_loses_nothing(root, monkeypatch, trainer, at):
    checkpoint = stopped(root, monkeypatch, trainer, at)
    assert torch.load(checkpoint)["position"]["step"] == at
    resumed = train(root, trainer, steps=12).folder
    assert same_weights(resumed, train(root, trainer, steps=12, name="unbroken").folder)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_carries_on_and_leaves_no_worker(root, number):
    words = ["1", "3d", "Auto", "0", "--steps", "12", "--root", str(root), "--device", "cpu"]
    words += [*SMALL_FLAGS, "workers=1"]
    folder = root / "results" / NAME / "Auto_3d" / "fold_0"
    process = paused_before(7, words)
    with pytest.raises(InputError, match="Another autoseg command"):
        train(root, steps=12)
    workers = psutil.Process(process.pid).children()
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    output = process.communicate(timeout=120)[0]  # ends only when the workers have gone too
    assert workers and process.returncode and "Traceback" not in output
    assert (folder / "checkpoint.pt").exists() and not (folder / "model.json").exists()
    assert main(words) == 0 and main([*words, "--name", "unbroken"]) == 0
    assert same_weights(folder, root / "results" / NAME / "Auto_3d_unbroken" / "fold_0")
    steps = [row["step"] for row in log_rows(folder)]
    assert steps == sorted(set(steps))


def test_a_killed_loader_worker_is_named(root, monkeypatch):
    before = set(psutil.Process().children())
    stop_at(monkeypatch, 3, lambda _: (set(psutil.Process().children()) - before).pop().kill())
    with pytest.raises(InputError, match=r"(?s)worker died .*cases case_.*(Killed|unexpectedly)"):
        train(root, steps=5000, settings={"workers": 1})


@pytest.mark.skipif(sys.platform != "linux", reason="the worker must be a fork")
def test_full_shared_memory_is_named_and_not_waited_for(root, monkeypatch):
    def full(_):
        raise RuntimeError(os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(InputError, match=r"/dev/shm.*workers=0"):
        train(root, settings={"workers": 1})


def test_nan_names_the_step_and_spares_the_checkpoint(root, monkeypatch):
    stop_at(
        monkeypatch, 8, lambda learner: next(learner.network.parameters()).data.fill_(torch.nan)
    )
    with pytest.raises(InputError, match="at step 8"):
        train(root, steps=12)
    assert same_weights(train(root, steps=12).folder, train(root, steps=12, name="other").folder)


def test_a_full_disk_spares_the_checkpoint(root, monkeypatch, capsys):
    checkpoint = stopped(root, monkeypatch)
    before = checkpoint.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert main(["1", "3d", "Auto", "0", "--steps", "12", "--root", str(root), *SMALL_FLAGS]) == 1
    assert f"{checkpoint}: No space left" in capsys.readouterr().err
    assert checkpoint.read_bytes() == before and not list(checkpoint.parent.glob(".partial*"))


def test_resuming_after_a_change_is_refused_by_name(root, monkeypatch):
    checkpoint = stopped(root, monkeypatch)
    before, plans = checkpoint.read_bytes(), root / "preprocessed" / NAME / "plans.json"
    planned = plans.read_bytes()
    edit_json(plans, lambda plan: plan.update(mirror_axes=[]))
    with pytest.raises(InputError, match="plan mirror_axes was"):
        train(root, steps=12)
    plans.write_bytes(planned)
    labels = root / "raw" / NAME / "labelsTr"
    shutil.copy(labels / "case_00.nii.gz", labels / "case_01.nii.gz")
    with pytest.raises(InputError, match="case case_01 was"):
        train(root, steps=12)
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize("teacher", [False, True])
def test_new_unlabelled_scans_matter_only_to_a_teacher(root, monkeypatch, teacher):
    settings = {"teacher": teacher}
    stopped(root, monkeypatch, "DM2T", at=11, settings=settings)
    image, _ = blob_case(np.random.default_rng(9), (12, 24, 16))
    save_nifti(root / "raw" / NAME / "imagesUn" / "new_0000.nii.gz", image[0])
    with pytest.raises(InputError, match="unlabelled case new") if teacher else nullcontext():
        assert train(root, "DM2T", steps=12, settings=settings).dice is not None


def test_a_stopped_overwrite_of_all_folds_keeps_those_that_it_finished(root, monkeypatch):
    run = train(root, fold="cv", steps=1).folder

    def written():
        return [path.stat().st_mtime_ns for path in sorted(run.glob("*/weights.safetensors"))]

    old, real = written(), Fold.run
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Fold, "run", lambda fold: real(fold) if fold.fold == "0" else 1 / 0)
        train(root, fold="cv", steps=1, overwrite=True)
    first = written()[0]
    train(root, fold="cv", steps=1, overwrite=True)
    assert written()[0] == first and not set(written()) & set(old)
    train(root, steps=1, overwrite=True)
    assert written()[0] != first


@pytest.mark.parametrize("fault", ["extra", "nan"])
def test_overwrite_keeps_the_old_model_until_the_new_one_is_saved(root, monkeypatch, fault):
    folder = train(root).folder
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    words = [
        "1",
        "3d",
        "Auto",
        "0",
        "--steps",
        "12",
        "--root",
        str(root),
        "--overwrite",
        *SMALL_FLAGS,
    ]
    with monkeypatch.context() as patch:
        if fault == "extra":
            patch.setitem(sys.modules, "torch.utils.tensorboard", None)
        else:
            stop_at(patch, 5, lambda it: next(it.network.parameters()).data.fill_(torch.nan))
        assert main([*words, "tensorboard=true"]) == 1
    assert all(path.read_bytes() == content for path, content in before.items())
    assert main([word for word in words if word != "--overwrite"]) == 1
    assert all(path.read_bytes() == content for path, content in before.items())
    assert main(words) == 0 and not (folder / "replacement").exists()
    assert same_weights(folder, train(root, steps=12, name="unbroken").folder)


@pytest.mark.parametrize("moves", [0, 1, 3])
def test_a_kill_while_the_new_model_takes_over_loses_nothing(root, monkeypatch, moves):
    folder, real, moved = train(root, settings={"teacher": True}).folder, Path.replace, []

    def move(path, target):
        if path.parent != target.parent:
            moved.append(1 / (moves - len(moved)))
        return real(path, target)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", move)
        train(root, steps=3, overwrite=True)
    monkeypatch.delattr(Learner, "step")
    assert train(root, steps=3).cards["0"].provenance.steps == 3 == log_rows(folder)[-1]["step"]
    assert not (folder / "teacher.safetensors").exists()


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
def test_sigterm_to_the_whole_group_saves(root):
    words = [1, "3d", "Auto", 0, "--steps", 10**6, "--root", root, *SMALL_FLAGS, "workers=2"]
    folder = root / "results" / NAME / "Auto_3d" / "fold_0"
    process = paused_before(3, words, process_group=0)
    os.killpg(process.pid, signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and (folder / "checkpoint.pt").exists(), output


@pytest.mark.skipif(not psutil.POSIX, reason="needs ulimit")
def test_a_batch_of_many_slices_needs_few_open_files(root):
    words = command("train", 1, "2d", "nnUNet", "all", "--steps", 3, "--root", root, "--set")
    words += ["width=2", "batch=400", "workers=2"]
    assert not subprocess.run(
        ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *words], timeout=300
    ).returncode


def test_a_stopped_validation_is_done_again_on_the_same_weights(root, monkeypatch):
    monkeypatch.setattr("autoseg.inference.validation._report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(root, steps=1)
    monkeypatch.undo()
    monkeypatch.delattr(Learner, "step")
    assert train(root, steps=1).report.exists()


def test_a_log_damaged_by_a_power_cut_loses_only_those_rows(root, monkeypatch):
    log = stopped(root, monkeypatch).with_name("log.jsonl")
    log.write_bytes(log.read_bytes().replace(b'{"step": 3', b"\0\0\xff") + b'{"step": 8, "do')
    steps = [row["step"] for row in log_rows(train(root, steps=12).folder)]
    assert steps == [1, 2, *range(4, 13)]


@pytest.mark.parametrize("fault", ["truncated", "bit", "pickle", "newer"])
def test_a_bad_checkpoint_is_refused_and_runs_nothing(root, monkeypatch, fault):
    checkpoint = stopped(root, monkeypatch)
    data = bytearray(checkpoint.read_bytes())
    if fault == "pickle":
        torch.save({"format_version": 1, "network": Trap(root / "ran")}, checkpoint)
    elif fault == "newer":
        torch.save({"format_version": 2}, checkpoint)
    else:
        data[len(data) // 2] ^= 1
        checkpoint.write_bytes(data if fault == "bit" else data[:1000])
    with pytest.raises(InputError, match=r"checkpoint\.pt (is damaged|has .*Upgrade)"):
        train(root, steps=12)
    assert not (root / "ran").exists()


def test_the_stored_checkpoint_opens(tmp_path):
    network = torch.nn.Conv3d(8, 8, 1)
    parts = {"network": network, "optimiser": Muon(network.parameters(), 1, 0)}
    position = load_checkpoint(STORED, parts)
    assert (position.step, position.done, position.seconds) == (3, 0.25, 1.5)
    assert network.bias.tolist() == list(range(8))
    assert float(parts["optimiser"].state[network.bias]["count"]) == 3
    save_checkpoint(tmp_path, position, parts)
    assert (
        torch.load(tmp_path / "checkpoint.pt").keys() == torch.load(STORED / "checkpoint.pt").keys()
    )


def test_moments_stored_in_another_layout_give_the_same_step(tmp_path):
    def learner(layout):
        torch.manual_seed(0)
        network = torch.nn.Conv3d(3, 4, 2).to(memory_format=layout)
        return {"network": network, "optimiser": torch.optim.Adam(network.parameters(), fused=True)}

    def step(parts):
        parts["optimiser"].zero_grad()
        parts["network"].weight.square().sum().backward()
        parts["optimiser"].step()

    old, new = learner(torch.channels_last_3d), learner(torch.contiguous_format)
    step(old)
    save_checkpoint(tmp_path, Position(), old)
    load_checkpoint(tmp_path, new)
    step(old)
    step(new)
    torch.testing.assert_close(new["network"].weight, old["network"].weight)
