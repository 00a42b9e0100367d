"""Placement without a card, on the meta device, and the CUDA path where there is one."""

import numpy as np
import pytest
import torch

import autoseg
from autoseg import InputError
from autoseg.device import Hardware, choose_hardware
from autoseg.experiment_planning.cache import cache_cases
from autoseg.networks.registry import build_network
from autoseg.trainers.augmentation import Augmentation
from autoseg.trainers.data.batches import Batches
from autoseg.trainers.data.sampling import Sampler
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.registry import MODULES, find_trainer
from autoseg.volumes.io import read_volume
from tests.synthetic import make_dataset
from tests.training import SMALL, make_trainer, train, workspace

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
META = torch.device("meta")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("devices"), shape=(16, 32, 32), unlabelled=6)


def learner_and_batches(root, name, hardware):
    configuration = find_trainer(name)[1].configurations[0]
    trainer = make_trainer(
        root, name, hardware, configuration=configuration, unlabelled=99, batch=2
    )
    planned, shape = trainer.task.planned, trainer.configuration
    cases = list(planned.dataset.train.values())
    cached = cache_cases(planned, planned.plan.preprocessing(shape), cases)
    everything = Augmentation(0.5, 20, 0.5, (0.8, 1.2), 1, 0.1, 0.1, 0.1)
    samplers = tuple(
        Sampler(cached, shape.patch, shape.spacing_mm, labelled, 0.5, (0, 1, 2), everything)
        for labelled in (True, False)
    )
    samplers[0].keep_on(hardware.device)
    learner = Learner(trainer, build_network(trainer.network()), seed=0)
    return learner, Batches(samplers, 2, seed=0).stream(0, hardware.device, workers=0)


@pytest.mark.parametrize("name", MODULES)
def test_a_step_stays_on_its_device_and_never_reads_from_it(root, name, monkeypatch):
    """A meta tensor has no values, so any wait for the device would raise."""
    learner, batches = learner_and_batches(root, name, Hardware(META, torch.float32))
    host_generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda _: host_generator())
    monkeypatch.setattr(learner.optimiser, "step", lambda: None)  # no fused kernels for meta
    for step, done in enumerate((0.0, 0.9)):
        losses = learner.step(next(batches), step, done)
        assert {value.device for value in losses.values()} == {META}
    assert {p.grad.device for p in learner.network.parameters()} == {META}


def test_a_run_shrinks_to_the_memory_that_is_free(tmp_path, monkeypatch):
    make_dataset(tmp_path, cases=3, shape=(48, 64, 64), spacing=(1, 1, 1))
    patches = {}
    for gb in (0.1, 8):
        plan = autoseg.plan_and_preprocess(1, root=tmp_path, memory_gb=gb)
        patches[gb] = plan.configurations["3d"].patch
    monkeypatch.setattr(Hardware, "free_card_gb", lambda _: 0.1)
    trained = train(tmp_path, "UNet", steps=1, settings={"patch": None, "width": 2})
    assert trained.cards["0"].patch == patches[0.1] != patches[8]


def test_a_missing_device_is_an_error():
    with pytest.raises(InputError, match="'cuda:99' is not there"):
        choose_hardware("cuda:99")


def test_a_first_step_that_the_scaler_skips_leaves_no_momentum(root):
    learner, _ = learner_and_batches(root, "UAMT", Hardware(torch.device("cpu"), torch.half))
    for weight in learner.network.parameters():
        weight.grad = torch.full_like(weight, torch.inf)
    learner.scaler.scale(torch.ones(()))
    torch.use_deterministic_algorithms(True)  # fills uninitialised memory with NaN
    try:
        learner.scaler.step(learner.optimiser)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(state["momentum_buffer"].any() for state in learner.optimiser.state.values())


@pytest.mark.parametrize("on_host", [False, True])
def test_running_out_of_memory_names_the_setting(root, monkeypatch, on_host):
    def exhausted(*_):
        if on_host:
            torch.empty(2**60, dtype=torch.uint8)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Learner, "step", exhausted)
    with pytest.raises(InputError, match="--set batch=N"):
        train(root)


@needs_gpu
@pytest.mark.parametrize("name", MODULES)
def test_a_step_on_a_gpu_never_synchronises(root, name):
    learner, batches = learner_and_batches(root, name, choose_hardware("cuda"))
    learner.step(next(batches), 0, 0.9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = learner.step(next(batches), 1, 0.9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@needs_gpu
@pytest.mark.parametrize("given", [{}, {"precision": "float16"}, {"compile": True}, {"workers": 2}])
def test_a_gpu_learns_and_predicts_as_the_cpu_does(root, given):
    trained = autoseg.train(
        1, root=root, steps=100, device="cuda", settings=SMALL | given, overwrite=True
    )
    assert trained.dice > 0.85
    model = autoseg.load_model(trained.folder)
    scan = read_volume(root / "raw/Dataset001_Blobs/imagesTr/case_00_0000.nii.gz")
    masks = [autoseg.Predictor(model, choose_hardware(d)).segment(scan) for d in ("cuda", "cpu")]
    assert np.mean(masks[0] == masks[1]) > 0.99
