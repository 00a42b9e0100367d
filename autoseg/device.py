"""The device and the precision, chosen from the hardware that is found."""

import ctypes
import math
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import psutil
import torch

from autoseg.errors import InputError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FLOPS = {"cpu": 1.3e11, "mps": 2e12, "cuda": 2e13}  # in 16 bits; of one core for the CPU


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[object]:
        full = self.dtype == torch.float32
        return nullcontext() if full else torch.autocast(self.device.type, self.dtype)

    def free_bytes(self) -> int:
        if self.device.type != "cuda":
            return psutil.virtual_memory().available
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

    def free_card_gb(self) -> int:
        """Rounded up, as cards are sold: 8 GB means a little less. 0 if there is no card."""
        return math.ceil(self.free_bytes() / 2**30) if self.device.type == "cuda" else 0

    def nominal_flops(self) -> float:
        """Roughly what convolutions reach in training. Not timed, so that choices repeat."""
        each = FLOPS[self.device.type] * (1 if self.dtype != torch.float32 else 0.5)
        return each * (min(torch.get_num_threads(), 16) if self.device.type == "cpu" else 1)

    def synchronize(self) -> None:
        if self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA raises its own type; the host's and Apple's allocators raise a RuntimeError."""
    said = ("DefaultCPUAllocator", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in said)


def choose_hardware(device: str | None = None, precision: str | None = None) -> Hardware:
    """`precision` defaults to AUTOSEG_PRECISION, else the fastest that the device has natively."""
    chosen = _best_device() if device is None else _named_device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    elif platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()
    precision = precision or os.environ.get("AUTOSEG_PRECISION") or _fast_precision(chosen)
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    return Hardware(chosen, PRECISIONS[precision])


def _keep_freed_memory() -> None:
    """Or glibc hands each step's tensors back to the system, and the next step faults them in."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_threshold, 2**25)  # the most that it allows
    libc.mallopt(trim_threshold, 2**29)


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        return _named_device("cuda")
    return torch.device("mps" if _mps_works() else "cpu")


def _named_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    wanted = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name
    present = ["cpu", *gpus, *(["mps"] if _mps_works() else [])]
    if wanted not in present:
        raise InputError(
            f"The device {name!r} is not there: torch {torch.__version__} finds "
            f"{', '.join(present)}. Choose one of those with --device, or check the driver and "
            "that torch was built for the card."
        )
    return torch.device(wanted)


def _mps_works() -> bool:
    """Apple's backend gained its 3D operators one by one, so try those that training needs."""
    if not torch.backends.mps.is_available():
        return False
    try:
        x = torch.ones(1, 1, 2, 2, 2, device="mps", requires_grad=True)
        y = torch.conv_transpose3d(torch.conv3d(x, x), x)
        (torch.max_pool3d(y, 2) + torch.nn.functional.avg_pool3d(y, 2)).sum().backward()
        grid = torch.zeros(1, 1, 1, 1, 3, device="mps")
        for mode in ("bilinear", "nearest"):
            torch.nn.functional.grid_sample(x.detach(), grid, mode, align_corners=False)
    except (NotImplementedError, RuntimeError):
        return False
    return True


def _fast_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    # Emulated bfloat16 is slower than float32.
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"
