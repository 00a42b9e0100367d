"""Run by each rank, and alone: one step of DM2T, whose gradients and teacher are then saved."""

import sys
from pathlib import Path

import torch

from autoseg import ranks
from autoseg.experiment_planning.cache import cache_cases
from autoseg.networks.registry import build_network
from autoseg.trainers.data.batches import Batches
from autoseg.trainers.data.sampling import Sampler
from autoseg.trainers.data.store import Store
from autoseg.trainers.engine.learner import Learner
from tests.training import SMALL, make_trainer


def one_step(root):
    trainer = make_trainer(root, "DM2T", noise=0, **SMALL)
    planned, configuration = trainer.task.planned, trainer.configuration
    cases = list(planned.dataset.train.values())
    cached = cache_cases(planned, planned.plan.preprocessing(configuration), cases)
    samplers = tuple(
        Sampler(Store(cached, labelled), configuration.patch, configuration.spacing_mm, 0.5)
        for labelled in (True, False)
    )
    torch.manual_seed(0)
    learner = Learner(trainer, build_network(trainer.network()), seed=0)
    for parameter in learner.teacher.network.parameters():
        parameter.mul_(0.9)  # or the consistency term would have no gradient
    learner.step(next(Batches(samplers, 4, seed=0).stream(0, torch.device("cpu"), 0)), 0, 1.0)
    return [
        torch.cat([p.grad.flatten() for p in learner.network.parameters()]),
        torch.cat([p.flatten() for p in learner.teacher.network.parameters()]),
    ]


if __name__ == "__main__":
    torch.save(one_step(Path(sys.argv[1])), Path(sys.argv[1]) / f"rank{ranks.rank()}.pt")
