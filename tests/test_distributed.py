"""Two CPU processes over gloo on 127.0.0.1, folds side by side, and submitit's local executor."""

import re
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autoseg import InputError, plan_and_preprocess
from autoseg.experiment_planning.planned import load_planned
from autoseg.trainers import spread
from autoseg.trainers.request import make_request
from tests.preempted import Preempted
from tests.rank_gradients import one_step
from tests.training import (
    SMALL,
    SMALL_FLAGS,
    command,
    log_rows,
    same_weights,
    start,
    train,
    workspace,
)

FAILING_RANK = """
import threading, torch.distributed
from autoseg import ranks
ranks.LEAVING_SECONDS = 1
torch.distributed.destroy_process_group = threading.Event().wait  # as NCCL may
with ranks.together():
    ranks.gather(None)
    ranks.gather(1 / ranks.rank())
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    monkeypatch.chdir(Path(__file__).parents[1])
    return workspace(tmp_path)


def torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return start([sys.executable, "-m", "torch.distributed.run", *launch, *map(str, words)])


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("preset", [None, "p20"])
def test_two_ranks_give_the_gradients_of_one_on_the_joint_batch(root, monkeypatch, preset):
    def exact_norm(x, mean, variance, weight, bias, training, *_):
        """torch's float32 kernel rounds enough to move these gradients by 0.3%."""
        numbers = (t.detach().double() for t in (mean, variance))
        return norm(x.double(), *numbers, weight.double(), bias.double(), training).float()

    plan_and_preprocess(1, root=root, preset=preset)
    norm = torch.nn.functional.batch_norm
    monkeypatch.setattr(torch.nn.functional, "batch_norm", exact_norm)
    finish(torchrun("-m", "tests.rank_gradients", root))
    first, second = (torch.load(root / f"rank{rank}.pt") for rank in (0, 1))
    alone = one_step(root)[0]
    assert (first[0] - alone).norm() < 1e-3 * alone.norm()
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


def test_training_resumes_after_one_rank_is_killed(root):
    def launch(name, *program):
        words = [1, "3d", "Auto", 0, "--steps", 12, "--name", name, *SMALL_FLAGS]
        program = program or ("--no-python", *command("train"))
        return torchrun(*program, *words, "--root", root, "--device", "cpu")

    folder = root / "results/Dataset001_Blobs/Auto_3d_killed/fold_0"
    process = launch("killed", "-m", "tests.signalled", "SIGKILL", 7)
    process.communicate(timeout=300)
    assert process.returncode and not (folder / "model.json").exists()
    assert "Resuming at step" in finish(launch("killed"))
    finish(launch("unbroken"))
    assert same_weights(folder, root / "results/Dataset001_Blobs/Auto_3d_unbroken/fold_0")
    assert len(list(folder.glob("validation/*.nii.gz"))) == 2


def test_ranks_share_one_clock_through_the_stages_of_a_method(root):
    words = command("train", 1, "3d", "HybridVestibule", 0, "--time", "20s", *SMALL_FLAGS)
    finish(torchrun("--no-python", *words, "--root", root, "--device", "cpu"))
    assert log_rows(root / "results/Dataset001_Blobs/HybridVestibule_3d/fold_0")[-1]["done"] == 1


def request(root, steps):
    return make_request(load_planned(1, root), "3d", "Auto", SMALL, steps=steps, device="cpu")


def test_folds_spread_over_devices_equal_those_trained_in_turn(root):
    asked = request(root, 6)
    spread.on_devices(asked, ["0", "1", "2"], ["cpu", "cpu"])
    for fold in range(3):
        alone = train(root, fold=fold, name="alone").folder
        assert same_weights(asked.run_folder() / f"fold_{fold}", alone)


def test_a_preempted_job_saves_and_resumes(root, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))  # for the trainer
    asked = replace(request(root, 12), trainer_type=Preempted)
    (job,) = spread.submit(asked, ["0"], {}, cluster="local")
    spread.wait_for([job])
    assert re.findall(r"Resuming at step (\d+)", job.stdout()) == ["4", "8"]
    assert same_weights(asked.run_folder() / "fold_0", train(root, steps=12, name="alone").folder)


def test_a_failed_rank_ends_the_job_even_if_leaving_the_group_blocks(root):
    script = root / "fail.py"
    script.write_text(FAILING_RANK)
    process = torchrun(script)
    output = process.communicate(timeout=300)[0]
    assert process.returncode and "ZeroDivisionError" in output


def test_slurm_without_a_cluster_is_refused(root, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="srun"):
        train(root, slurm={})
