"""The CUDA path, where there is a GPU."""

import gc
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

import autoseg
from autoseg import gpus
from autoseg.device import choose_hardware
from autoseg.trainers.data.batches import Batch
from autoseg.trainers.engine.learner import Learner
from autoseg.trainers.registry import MODULES
from autoseg.volumes.io import read_volume
from tests.steps import full_size_run, learner_and_batches
from tests.training import SMALL, workspace

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return workspace(tmp_path_factory.mktemp("cuda"), shape=(16, 32, 32), unlabelled=6)


@pytest.fixture
def exact():
    """Without cuDNN's rounding to 10 bits."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def weights(learner):
    networks = [learner.network, *([learner.teacher.network] if learner.teacher else [])]
    return torch.cat([p.detach().flatten() for n in networks for p in n.parameters()])


def test_gradients_are_the_cpus(exact):
    assert gpus.gradients_match(torch.device("cuda"))


@pytest.mark.parametrize("name", ["nnUNet", "UNetPlusPlus"])
def test_batches_are_the_cpus(root, name, monkeypatch):
    # The two kinds of device draw different noise, and use the generator differently.
    monkeypatch.setattr("autoseg.trainers.data.batches.vary", lambda image, *_: image)
    host, gpu = (
        next(learner_and_batches(root, name, choose_hardware(device), 16, width=4)[1])
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu.unlabelled.cpu(), host.unlabelled, atol=1e-3, rtol=0)
    assert (gpu.label.cpu() == host.label).float().mean() > 0.999


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", MODULES)
def test_a_step_never_waits_for_the_gpu(root, name, precision):
    hardware = choose_hardware("cuda", precision)
    learner, batches = learner_and_batches(root, name, hardware, coarse=True, width=8)
    for step in range(2):
        learner.step(next(batches), step, 0.9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = learner.step(next(batches), 2, 0.9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@pytest.mark.parametrize("name", MODULES)
def test_a_replayed_step_is_the_step_itself(root, name, exact):
    """Each from the same state, through all stages, with new patches, rates and random numbers."""
    hardware = choose_hardware("cuda", "float32")
    (replayed, batches), (plain, _) = (
        learner_and_batches(root, name, hardware, 4, width=8, cuda_graphs=on)
        for on in (None, False)
    )
    assert replayed.replay and not plain.replay
    for step, done in enumerate([0.02, 0.05, 0.1, 0.26, 0.3, 0.35, 0.5, 0.7, 0.9]):
        for key, part in replayed.parts().items():
            if state := deepcopy(part.state_dict()):
                plain.parts()[key].load_state_dict(state)
        batch, before = next(batches), weights(plain)
        losses = [learner.step(batch, step, done) for learner in (replayed, plain)]
        torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-3)
        assert (weights(replayed) - weights(plain)).norm() < 0.05 * (weights(plain) - before).norm()


@pytest.mark.parametrize("classes", [2, 117])
@pytest.mark.parametrize("name", MODULES)
def test_the_default_step_runs_within_8_gb(root, name, classes):
    """Of which CUDA's own context takes about half a GB."""
    hardware = choose_hardware("cuda")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, 7.4 * 2**30 / torch.cuda.mem_get_info()[1]))
    try:
        parts = full_size_run(root, name, classes, hardware)
        sizes, learner = parts.trainer.configuration, Learner(parts.trainer, parts.network, 0)
        torch.backends.cudnn.benchmark = False  # saves minutes
        image = torch.randn(sizes.batch, parts.trainer.in_channels, *sizes.patch, device="cuda")
        image = image.to(memory_format=torch.channels_last_3d)
        batch = Batch(image, (image[:, 0] > 1).short(), image if learner.teacher else None)
        assert all(learner.step(batch, step, 0.9)["loss"].isfinite() for step in range(3))
        assert np.isfinite(learner.held_out_loss(batch))
        assert learner.step(batch, 3, 0.9)["loss"].isfinite()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    "given",
    [{}, {"precision": "float16"}, {"compile": True}, {"workers": 2}, {"cuda_graphs": False}],
    ids=str,
)
def test_a_gpu_learns_and_predicts_as_the_cpu_does(root, given):
    trained = autoseg.train(
        1, root=root, steps=100, device="cuda", settings=SMALL | given, overwrite=True
    )
    assert trained.dice > 0.85
    model = autoseg.load_model(trained.folder)
    scan = read_volume(root / "raw/Dataset001_Blobs/imagesTr/case_00_0000.nii.gz")
    scan = replace(scan, affine=scan.affine * (0.8, 1.3, 0.9, 1))  # so that it is resampled
    masks = [autoseg.Predictor(model, choose_hardware(d)).segment(scan) for d in ("cuda", "cpu")]
    assert np.mean(masks[0] == masks[1]) > 0.99


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
@pytest.mark.parametrize("name", ["Auto", "UNet"])
def test_a_stopped_run_carries_on_on_any_device(root, name, first, second, monkeypatch):
    def run(device):
        options = {"name": first + second, "settings": SMALL | {"rate": 0.01}, "device": device}
        return autoseg.train(1, "3d", name, root=root, steps=100, **options)

    real = Learner.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "step", lambda *a: real(*a) if a[2] < 60 else 1 / 0)
        run(first)
    assert run(second).dice > 0.8
