"""A small planned workspace, and ways to train in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

import autoseg
from autoseg.device import Speed, choose_hardware
from autoseg.experiment_planning.planned import load_planned
from autoseg.trainers.base import Task
from autoseg.trainers.budget import Budget
from autoseg.trainers.registry import find_trainer
from tests.synthetic import make_dataset

SMALL = {"width": 8, "patch": (8, 16, 16)}
SMALL_FLAGS = ["--set", "width=8", "patch=8,16,16"]


def workspace(root, **options):
    make_dataset(root, **{"shape": (12, 24, 16), **options})
    autoseg.plan_and_preprocess(1, root=root, folds=3)
    return root


def train(root, trainer="Auto", fold=0, configuration="3d", settings=None, **options):
    options = options if "time" in options else {"steps": 6, **options}
    settings = SMALL | (settings or {})
    return autoseg.train(
        1, configuration, trainer, fold, root=root, settings=settings, device="cpu", **options
    )


def make_trainer(root, name, hardware=None, budget=None, configuration="3d", unlabelled=0, **given):
    planned, hardware = load_planned(1, root), hardware or choose_hardware("cpu", "float32")
    budget, cases = budget or Budget(steps=10), planned.splits[0].train
    task = Task(planned, configuration, cases, unlabelled, budget, hardware, Speed(2.6e11))
    kind = find_trainer(name)[1]
    return kind(task, kind.settings_type(**given))


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(f"autoseg_{name}")), *map(str, arguments)]


def start(words, **options):
    return subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def paused_before(step, words, **options):
    """A process of autoseg_train that stands still before `step`, until it gets SIGCONT."""
    launch = [sys.executable, "-m", "tests.signalled", "SIGSTOP", str(step), *map(str, words)]
    process = start(launch, cwd=Path(__file__).parents[1], **options)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), process.stdout.read()
    return process


def log_rows(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def same_weights(first, second):
    a, b = (safetensors.torch.load_file(f / "weights.safetensors") for f in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))
