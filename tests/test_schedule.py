"""The learning-rate schedule completes within any length, whatever stalls the run."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autoseg.trainers.budget import Budget
from autoseg.trainers.engine.clock import Clock
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.finishing import training_length
from tests.training import log_rows, train, workspace


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("schedule"))


@pytest.mark.parametrize("length", [{"steps": 30}, {"time": "1s"}])
def test_the_schedule_completes_within_any_length(root, length):
    rows = log_rows(train(root, overwrite=True, **length).folder)
    assert rows[-1]["done"] == 1 and "validation" in rows[-1]
    if "steps" in length:
        assert rows[-1]["step"] == 30 and rows[-1]["rate"] < 0.1 * max(r["rate"] for r in rows)


@pytest.mark.parametrize("stalled_step", [0, 1, 50])
def test_a_stall_of_a_fifth_of_the_budget_leaves_the_schedule_whole(
    root, monkeypatch, stalled_step
):
    """On a clock of the test's own, a step takes a second and the steps have 200 in all."""
    clock, shares = SimpleNamespace(now=0.0), []
    clock.monotonic, real = lambda: clock.now, Learner.step

    def step(learner, batch, number, done):
        shares.append(done)
        clock.now += 1 + 40 * (number == stalled_step)
        if number == 0:
            clock.losses = real(learner, batch, number, done)
        return clock.losses

    monkeypatch.setattr("autoseg.trainers.engine.clock.time", clock)
    monkeypatch.setattr("autoseg.trainers.fold.training_length", lambda *_: Budget(seconds=200))
    monkeypatch.setattr(Learner, "step", step)
    train(root, fold="all", time="200s", overwrite=True)
    assert 199 <= len(shares) <= 201
    assert shares == pytest.approx([n / 200 for n in range(len(shares))], abs=0.006)


@pytest.mark.parametrize(
    ("steps", "counted"),
    [([0.1, 0.1, 0.1, 0.1, 9.6] * 40, 381), ([1, 1, 1, 120] * 5, 20), ([100, 100, 1, 1, 1], 3)],
    ids=["a slow loader", "suspended again and again", "two slow first steps"],
)
def test_only_short_pauses_that_keep_coming_count(monkeypatch, steps, counted):
    times = SimpleNamespace(monotonic=np.cumsum([0, *steps]).flat.__next__)
    monkeypatch.setattr("autoseg.trainers.engine.clock.time", times)
    clock = Clock(torch.device("cpu"), 400)
    assert sum(clock.tick() for _ in steps) == pytest.approx(counted, abs=1)


@pytest.mark.parametrize(
    ("start_up", "validation", "left"), [(4, 5, 90), (20, 5, 84), (500, 5, 84), (4, 500, 75)]
)
def test_a_slow_start_or_validation_runs_outside_the_time(start_up, validation, left):
    assert training_length(Budget(seconds=100), start_up, validation).seconds == left
