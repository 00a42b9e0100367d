"""The device and the precision, chosen from the hardware that is found."""

import ctypes
import math
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from autoseg import gpus
from autoseg.errors import InputError, lacks_host_memory
from autoseg.processes import free_memory

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CORE_FLOPS, MPS_FLOPS = 1.3e11, 2e12  # in 16 bits
# Seconds; in a shorter step the device would only wait for Python. CUDA replays recorded steps.
SHORTEST_STEP, SHORTEST_CUDA_STEP = 0.04, 0.006


class Speed(NamedTuple):
    """Nominal, and never timed, so that the choices made from it repeat."""

    flops: float  # roughly what convolutions reach in training
    shortest_step: float = SHORTEST_STEP


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    precision_given: bool = False

    def autocast(self) -> AbstractContextManager[object]:
        full = self.dtype == torch.float32
        return nullcontext() if full else torch.autocast(self.device.type, self.dtype)

    def for_imported_weights(self) -> "Hardware":
        """nnU-Net trains in float16, which on CUDA is as fast as bfloat16 and has 3 more bits."""
        keep = self.precision_given or self.device.type != "cuda"
        return self if keep else replace(self, dtype=torch.float16)

    def free_bytes(self) -> int:
        if self.device.type != "cuda":
            return free_memory()
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

    def free_gpu_gb(self) -> int:
        """Rounded up, as GPUs are sold: 8 GB means a little less. 0 without CUDA."""
        return math.ceil(self.free_bytes() / 2**30) if self.device.type == "cuda" else 0

    def speed(self) -> Speed:
        share = 0.5 if self.dtype == torch.float32 else 1
        if self.device.type == "cuda":
            rated = gpus.rated_flops(torch.cuda.get_device_properties(self.device))
            return Speed(share * rated, SHORTEST_CUDA_STEP)
        cores = min(torch.get_num_threads(), 16)
        return Speed(share * (MPS_FLOPS if self.device.type == "mps" else CORE_FLOPS * cores))

    def synchronize(self) -> None:
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def send(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A small array on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA raises its own type; the host's and Apple's allocators raise a RuntimeError."""
    on_device = isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(
        error
    )
    return on_device or lacks_host_memory(error)


def choose_hardware(device: str | None = None, precision: str | None = None) -> Hardware:
    """`precision` defaults to AUTOSEG_PRECISION, else the fastest that the device has natively."""
    chosen = _best_device() if device is None else _named_device(device)
    if chosen.type == "cuda":
        gpus.check_kernels(chosen)
        torch.cuda.set_device(chosen)
    elif platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()
    given = precision or os.environ.get("AUTOSEG_PRECISION")
    if given and given not in PRECISIONS:
        raise InputError(f"Unknown precision {given!r}. Choose from {', '.join(PRECISIONS)}.")
    return Hardware(chosen, PRECISIONS[given or _fast_precision(chosen)], bool(given))


def _keep_freed_memory() -> None:
    """Or glibc hands each step's tensors back to the system, and the next step faults them in."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 2**25)  # the most that it allows
    libc.mallopt(trim_threshold, 2**29)


def _best_device() -> torch.device:
    if gpus.cuda_is_usable():
        return _named_device("cuda")
    return torch.device("mps" if gpus.mps_is_usable() else "cpu")


def _named_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    count = torch.cuda.device_count() if gpus.cuda_is_usable() else 0
    present = ["cpu", *(f"cuda:{index}" for index in range(count)), *["mps"] * gpus.mps_is_usable()]
    wanted = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name
    if wanted not in present:
        raise InputError(
            f"The device {name!r} is not there, or does not work: torch {torch.__version__} can "
            f"use {', '.join(present)}. Choose one of those with --device, or see docs/gpus.md."
        )
    return torch.device(wanted)


def _fast_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    # Emulated bfloat16 is slower than float32.
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"
