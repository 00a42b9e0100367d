"""The parts of a training step, for tests that run them one by one."""

from dataclasses import replace

import numpy as np

from autoseg.datasets.labels import Labels, Structure
from autoseg.experiment_planning.cache import cache_cases
from autoseg.experiment_planning.plan_file import with_baseline
from autoseg.experiment_planning.planned import load_planned
from autoseg.experiment_planning.planner import Options, make_plan
from autoseg.networks.base import NetworkSpec
from autoseg.networks.registry import build_network
from autoseg.trainers.assembly import assemble
from autoseg.trainers.data.batches import Batches
from autoseg.trainers.data.sampling import Sampler
from autoseg.trainers.data.store import Store
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.identity import RunRecord
from autoseg.trainers.registry import find_trainer
from autoseg.trainers.request import make_request
from autoseg.trainers.roles import assign_roles
from tests.training import make_trainer


def learner_and_batches(root, name, hardware, batch=2, coarse=False, **given):
    """With a teacher if the method has one, and the position channel. `coarse` makes a cascade."""
    kind = find_trainer(name)[1]
    given |= {"teacher": True} if name == "Auto" else {}
    given |= {"patch": (1, 32, 32)} if kind.configurations == ("2d",) else {}
    trainer = make_trainer(root, name, hardware, None, kind.configurations[0], batch=batch, **given)
    planned, sizes = trainer.task.planned, trainer.configuration
    cases = list(planned.dataset.train.values())
    cached = cache_cases(planned, planned.plan.preprocessing(sizes), cases)
    np.save(mask := root / "coarse.npy", cached[0].open().label)
    stores = [Store(cached, labelled, [mask] * len(cases) * coarse) for labelled in (True, False)]
    for store in stores:
        store.keep_on(hardware.device)
    wanted = (sizes.patch, sizes.spacing_mm, 0.5, (0, 1, 2), trainer.augmentation(), 2)
    samplers = tuple(Sampler(store, *wanted) for store in stores)
    batches = Batches(samplers, batch, seed=0, coarse_classes=2 * coarse)
    spec = trainer.network()
    network = build_network(
        NetworkSpec(spec.name, spec.arguments | {"in_channels": 2 + 2 * coarse})
    )
    return Learner(trainer, network, seed=0), batches.stream(0, hardware.device, workers=0)


def full_size_run(root, name, classes, hardware, **settings):
    """A default run, as if the scans in `root` were 500 CTs of 300x512x512 planned for 8 GB."""
    planned = load_planned(1, root)
    roles = assign_roles(planned, "0", None)
    labels = Labels(tuple(Structure(f"class {n}", (n,)) for n in range(1, classes + 1)))
    large = {"shape": (300, 512, 512), "spacing_mm": (1.0, 0.8, 0.8)}
    cases = {name: replace(facts, **large) for name, facts in planned.fingerprint.cases.items()}
    cases |= {f"copy {n}": cases["case_00"] for n in range(500 - len(cases))}
    fingerprint = replace(planned.fingerprint, cases=cases)
    plan = make_plan(replace(planned.dataset, labels=labels), fingerprint, Options())
    planned = replace(planned, fingerprint=fingerprint, plan=with_baseline(plan, plan))
    request = make_request(planned, find_trainer(name)[1].configurations[0], name, settings)
    fast_gpu = RunRecord(identity={}, flops=1e14)
    return assemble(request, "0", roles, hardware, fast_gpu, resumed=False)
