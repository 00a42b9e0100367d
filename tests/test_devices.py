"""Choosing a device, with stand-ins for the drivers, and what may be used of the machine."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from autoseg import InputError, gpus, processes
from autoseg.device import SHORTEST_CUDA_STEP, Hardware, Speed, choose_hardware
from autoseg.trainers.budget import Budget
from autoseg.trainers.methods.auto_sizing import step_flops

CUDA = torch.device("cuda:0")


@pytest.fixture
def old_gpu(tmp_path, monkeypatch):
    """The driver's program lists a GPU, and torch finds none."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'Tesla V100-SXM2-16GB, 535.104.05'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpus, "mps_is_usable", lambda: False)
    return program


def test_a_missing_device_is_an_error():
    with pytest.raises(InputError, match="'cuda:99' is not there"):
        choose_hardware("cuda:99")


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize(("build", "cause"), [("13.0", "cannot use it"), (None, "without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_an_error(old_gpu, monkeypatch, device, build, cause):
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(
        InputError, match=rf"V100.* driver 535\.104.*{cause}.*pip install.*--device"
    ):
        choose_hardware(device)


def test_the_cpu_is_taken_if_asked_for_or_if_no_gpu_is_offered(old_gpu, monkeypatch):
    assert choose_hardware("cpu").device.type == "cpu"
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_hardware().device.type == "cpu"
    old_gpu.write_text("#!/bin/sh\necho 'No devices were found'\nexit 6\n")
    assert choose_hardware().device.type == "cpu"


def test_a_gpu_that_torch_has_no_code_for_is_an_error(old_gpu, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(InputError, match=r"no code for the GPU Tesla V100.* 7\.0.*pip install"):
        choose_hardware()


@pytest.mark.parametrize("fault", [None, "wrong", "missing"])
def test_a_device_is_trusted_only_if_its_gradients_are_the_cpus(monkeypatch, fault):
    real, calls = torch.nn.functional.avg_pool3d, []

    def pool(values, size):
        """Called once a network on the CPU, and then once on the device."""
        calls.append(size)
        if fault == "missing" and len(calls) == 4:
            raise NotImplementedError
        if fault == "wrong" and len(calls) == 4:  # the right values, in the wrong places
            values.register_hook(lambda g: g.movedim(1, -1).reshape(g.shape))
        return real(values, size)

    monkeypatch.setattr(torch.nn.functional, "avg_pool3d", pool)
    assert gpus.gradients_match(torch.device("cpu")) == (fault is None)


def test_the_step_suits_the_gpu_and_the_budget():
    names = "major minor multi_processor_count clock_rate memory_clock_rate memory_bus_width"
    models = [
        (6, 1, 15, 1683e3, 4004e3, 256),  # GTX 1070
        (7, 5, 40, 1590e3, 5001e3, 256),  # T4
        (8, 6, 82, 1695e3, 9751e3, 384),  # RTX 3090
        (8, 0, 108, 1410e3, 1215e3, 5120),  # A100
        (9, 0, 132, 1980e3, 2619e3, 5120),  # H100
    ]
    rated = [
        gpus.rated_flops(SimpleNamespace(**dict(zip(names.split(), model, strict=True))))
        for model in models
    ]
    steps = torch.tensor(
        [
            [
                step_flops(SimpleNamespace(speed=speed, budget=Budget(seconds=60 * minutes)))
                for minutes in (2, 10, 76)
            ]
            for speed in (Speed(flops, SHORTEST_CUDA_STEP) for flops in rated)
        ]
    )
    assert (steps.diff(dim=0) > 0).all() and (steps.diff(dim=1) > 0).all()


def test_imported_weights_run_in_float16_on_cuda_unless_a_precision_is_given():
    default, given = Hardware(CUDA, torch.bfloat16), Hardware(CUDA, torch.bfloat16, True)
    host = Hardware(torch.device("cpu"), torch.bfloat16)
    dtypes = [hardware.for_imported_weights().dtype for hardware in (default, given, host)]
    assert dtypes == [torch.float16, torch.bfloat16, torch.bfloat16]


def test_ranks_share_out_the_cores(monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert processes.own_cores() == 4


@pytest.mark.skipif(not psutil.LINUX, reason="these limits are Linux's")
class TestFreeMemory:
    @pytest.mark.parametrize(
        ("line", "folder", "files"),
        [
            ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
            (
                "5:memory:/job/step",
                "memory/job",
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            ),
        ],
    )
    def test_the_limit_of_a_group_above_counts(self, tmp_path, monkeypatch, line, folder, files):
        (tmp_path / folder / "step").mkdir(parents=True)
        (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
        (tmp_path / folder / "step" / files[0]).write_text("max\n")
        texts = {files[0]: "9000\n", files[1]: "5000\n", "memory.stat": f"anon 9\n{files[2]} 300\n"}
        for name, text in texts.items():
            (tmp_path / folder / name).write_text(text)
        monkeypatch.setattr(processes, "OWN_GROUPS", tmp_path / "own")
        monkeypatch.setattr(processes, "GROUPS", tmp_path)
        assert processes.free_memory() == 4300

    def test_ulimit_counts(self):
        code = "from autoseg.processes import free_memory; print(free_memory())"
        words = ["sh", "-c", 'ulimit -v 500000; exec "$0" -c "$1"', sys.executable, code]
        assert 1e8 < int(subprocess.check_output(words, env=os.environ)) < 500_000 * 1024
