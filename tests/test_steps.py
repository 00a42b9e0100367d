"""What a training step asks of a GPU, shown without one on torch's meta device."""

import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode

import autoseg
from autoseg import InputError
from autoseg.device import Hardware
from autoseg.networks.registry import build_network
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.engine.memory import PeakBytes
from autoseg.trainers.registry import MODULES
from tests.steps import full_size_run, learner_and_batches
from tests.synthetic import make_dataset
from tests.training import same_weights, train, workspace

META = Hardware(torch.device("meta"), torch.float32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("steps"), shape=(16, 32, 32), unlabelled=6)


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", MODULES)
def test_a_step_never_reads_from_its_device_and_has_as_many_kernels_for_any_batch(
    root, name, monkeypatch
):
    """A meta tensor has no values, so any wait for the device would raise."""
    host_generator, counts = torch.Generator, []
    monkeypatch.setattr(torch, "Generator", lambda _: host_generator())
    for size in (2, 24):
        learner, batches = learner_and_batches(
            root, name, META, size, coarse=True, patch=(16, 32, 32)
        )
        monkeypatch.setattr(learner.optimiser, "step", lambda: None)  # no fused kernels for meta
        with Kernels() as kernels:
            losses = learner.step(next(batches), 0, 0.9)
        counts.append(kernels.count)
        assert {value.device for value in losses.values()} == {META.device}
        assert {p.grad.device for p in learner.network.parameters()} == {META.device}
    assert counts[0] == counts[1]


@pytest.fixture
def large_gpu(monkeypatch):
    monkeypatch.setattr("autoseg.device.free_memory", lambda: 80 * 2**30)
    return replace(META, dtype=torch.bfloat16)


@pytest.mark.parametrize("classes", [2, 117])
@pytest.mark.parametrize("name", MODULES)
def test_the_default_step_fits_the_8_gb_that_it_was_planned_for(root, name, classes, large_gpu):
    """And it is not shrunk for nothing. CUDA itself takes up to a GB."""
    assert 2 * 2**30 < full_size_run(root, name, classes, large_gpu).step_bytes < 7 * 2**30


@pytest.mark.parametrize(("name", "classes"), [("nnUNet", 117), ("UNetPlusPlus", 2)])
def test_the_measure_agrees_with_torchs_tracker(root, name, classes, large_gpu, monkeypatch):
    """That one follows the step under real autocast, and knows nothing of batches or optimisers."""
    parts = full_size_run(root, name, classes, large_gpu)
    trainer, sizes = parts.trainer, parts.trainer.configuration
    trainer.task = replace(trainer.task, hardware=Hardware(torch.device("cpu"), torch.bfloat16))
    for module in ("layers", "norm"):  # take the routes of a GPU
        monkeypatch.setattr(f"autoseg.networks.{module}.eager_cpu", lambda _: False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        network, tracker = build_network(parts.card.network), MemTracker()
        with tracker:
            image = torch.empty(sizes.batch, trainer.in_channels, *sizes.patch)
            with trainer.task.hardware.autocast():
                loss = trainer.supervised_loss(network.forward_scales(image), image[:, 0].short())
            loss.backward()
    peak = max(kinds["Total"] for kinds in tracker.get_tracker_snapshot("peak").values())
    assert 0.7 * parts.step_bytes < peak < parts.step_bytes


def test_a_batch_that_the_user_set_may_take_the_free_memory(root, large_gpu):
    usual, larger = (full_size_run(root, "nnUNet", 2, large_gpu, batch=n) for n in (None, 8))
    assert larger.card.patch == usual.card.patch and larger.step_bytes > 16 * 2**30


def test_peak_bytes_by_hand():
    with PeakBytes() as followed:
        first = torch.empty(1000, device="meta")
        second = first[:500].double()  # a view takes nothing, and the copy 4,000 bytes
        del first
        second.add_(1).float()
    assert followed.peak == 8000


def test_a_run_is_planned_anew_for_a_smaller_gpu(tmp_path, monkeypatch):
    make_dataset(tmp_path, cases=3, shape=(48, 64, 64), spacing=(1, 1, 1))
    patches = {}
    for gb in (0.1, 8):
        plan = autoseg.plan_and_preprocess(1, root=tmp_path, memory_gb=gb)
        patches[gb] = plan.configurations["3d"].patch
    monkeypatch.setattr(Hardware, "free_gpu_gb", lambda _: 0.1)
    trained = train(tmp_path, "UNet", steps=1, settings={"patch": None, "width": 2})
    assert trained.cards["0"].patch == patches[0.1] != patches[8]


def test_a_run_shrinks_to_the_free_memory_and_resumes_at_that_size(root, monkeypatch):
    def run(name):
        return train(root, "UNet", name=name, steps=3, settings={"patch": None, "width": 4})

    real = Learner.step
    with monkeypatch.context() as short:
        short.setattr("autoseg.device.free_memory", lambda: 15e6)
        whole = run("whole")
        short.setattr(Learner, "step", lambda *a: real(*a) if a[2] < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("stopped")
    card = whole.cards["0"]
    assert math.prod(card.patch) < 16 * 32 * 32 and "not fit" in card.provenance.reasons["memory"]
    assert same_weights(run("stopped").folder, whole.folder)


@pytest.mark.parametrize("on_host", [False, True])
def test_running_out_of_memory_names_the_setting(root, monkeypatch, on_host):
    def exhausted(*_):
        if on_host:
            torch.empty(2**60, dtype=torch.uint8)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Learner, "step", exhausted)
    with pytest.raises(InputError, match="--set batch=N"):
        train(root)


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


def test_a_failing_compiler_is_an_error_only_if_it_was_asked_for(root, monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    caplog.set_level("INFO", "autoseg")
    plain = train(root, name="plain", steps=4).folder
    monkeypatch.setattr(torch, "compile", lambda *_, **__: no_compiler)
    with pytest.raises(InputError, match=r"find C compiler.*--set compile=false"):
        train(root, name="asked", settings={"compile": True})
    monkeypatch.setattr("autoseg.trainers.engine.loop.TIMED_STEPS", 2)
    monkeypatch.setattr("autoseg.trainers.engine.loop.Loop._compiling_repays", lambda *_: True)
    assert same_weights(train(root, name="unasked", steps=4).folder, plain)
    assert "Going on without torch.compile" in caplog.text
