"""Whether a GPU can be trusted with the work, and how fast it is."""

import copy
import os
import shutil
import subprocess
import warnings
from functools import cache
from typing import Any

import torch

from autoseg.errors import InputError

REMEDY = (
    "Install the build of torch that suits them, most often with: pip install --force-reinstall "
    "torch --index-url https://download.pytorch.org/whl/cu126 (see docs/gpus.md). Or update the "
    "driver, or give --device cpu to do without the GPU."
)
# A training step of a narrow network is held back by the memory on most GPUs, and by arithmetic
# on those without tensor cores. These are the nominal operations that it reaches of each.
FLOPS_PER_BYTE = 13  # measured on an H200
SHARE_OF_PEAK = 0.4
GRADIENT_TOLERANCE = 0.02  # rounding gives a tenth of this, and a faulty operator many times it


def cuda_is_usable() -> bool:
    """False without an NVIDIA GPU. One that torch cannot use is an error, not a slow run."""
    with warnings.catch_warnings(action="ignore"):  # torch's own word on an old driver
        if torch.cuda.is_available():
            return True
    if found := _installed_gpu():
        cause = "cannot use it" if torch.version.cuda else "was built without CUDA"
        raise InputError(
            f"This machine has {found}, but torch {torch.__version__} {cause}. {REMEDY}"
        )
    return False


def _installed_gpu() -> str | None:
    """What the driver says, unless the user has hidden the GPUs."""
    program = shutil.which("nvidia-smi")
    if program is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    name, _, driver = answer.stdout.partition("\n")[0].rpartition(", ")
    return f"the GPU {name} with driver {driver}" if answer.returncode == 0 and name else None


def check_kernels(device: torch.device) -> None:
    """A build of torch holds code for only some generations of GPUs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "no kernel image" not in cause:
            raise InputError(
                f"{device} cannot be used: {cause}. Check with nvidia-smi that it is free, or "
                "choose another with --device."
            ) from None
        major, minor = torch.cuda.get_device_capability(device)
        raise InputError(
            f"torch {torch.__version__} has no code for {_installed_gpu() or device}, of compute "
            f"capability {major}.{minor}. {REMEDY}"
        ) from None


def rated_flops(gpu: Any) -> float:
    """What training reaches in 16 bits, from `torch.cuda.get_device_properties`."""
    # Operations per clock of one multiprocessor, on the weakest GPU of each generation.
    per_clock = {7: 1024, 8: 2048 if gpu.minor == 0 else 512, 9: 4096, 10: 4096}.get(
        gpu.major, 256 if gpu.major < 7 else 512
    )
    peak = gpu.multi_processor_count * gpu.clock_rate * 1e3 * per_clock
    bytes_per_second = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    return min(SHARE_OF_PEAK * peak, FLOPS_PER_BYTE * bytes_per_second)


@cache
def mps_is_usable() -> bool:
    """Apple's backend gained its 3D operators one by one, and some are wrong in channels-last."""
    return torch.backends.mps.is_available() and gradients_match(torch.device("mps"))


def gradients_match(device: torch.device) -> bool:
    """Whether small real networks, in the layout of training, get the CPU's gradients there."""
    from autoseg.networks.mda import MDACNN
    from autoseg.networks.nnunet import ResidualUNet
    from autoseg.networks.quick import QuickUNet

    shape: dict[str, Any] = {
        "in_channels": 2,
        "out_channels": 3,
        "kernels": [(1, 3, 3), (3, 3, 3), (3, 3, 3)],
        "strides": [(1, 1, 1), (1, 2, 2), (2, 2, 2)],
        "widths": [8, 16, 16],
    }
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        networks = [
            QuickUNet(**shape),
            MDACNN(**shape),
            ResidualUNet(**shape, encoder_blocks=[1] * 3, decoder_blocks=[1] * 2),
        ]
        scans, grid = torch.randn(2, 3, 6, 9, 7), torch.rand(2, 8, 16, 24, 3) * 2 - 1

    def gradients(network: Any, where: torch.device) -> torch.Tensor:
        network = copy.deepcopy(network).to(where, memory_format=torch.channels_last_3d)
        image, label = (
            torch.nn.functional.grid_sample(part.to(where), grid.to(where), mode, "zeros", False)
            for part, mode in ((scans[:, :2], "bilinear"), (scans[:, 2:].sigmoid(), "nearest"))
        )
        logits = network(image.contiguous(memory_format=torch.channels_last_3d))
        errors = torch.nn.functional.avg_pool3d(logits.log_softmax(1) * label, 2)
        errors.square().mean().backward()
        return torch.cat(
            [p.grad.flatten() for p in network.parameters() if p.grad is not None]
        ).cpu()

    try:
        with torch.enable_grad():
            pairs = [(gradients(n, torch.device("cpu")), gradients(n, device)) for n in networks]
    except RuntimeError:  # a missing operator
        return False
    return all((own - right).norm() < GRADIENT_TOLERANCE * right.norm() for right, own in pairs)
