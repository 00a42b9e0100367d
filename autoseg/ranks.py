"""The processes that torchrun started. Without torchrun there is one, and nothing to share."""

import atexit
import faulthandler
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from autoseg.errors import InputError

T = TypeVar("T")
LEAVING_SECONDS = 20  # after a failure
_failed = threading.Event()


def rank() -> int:
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def share(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of `items`."""
    return items[rank() :: world_size()]


def join() -> None:
    """Enter the process group: gloo carries host tensors, and NCCL those on a GPU."""
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        nccl = torch.cuda.is_available() and dist.is_nccl_available()
        # A rank may wait long while another caches or validates.
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=timedelta(days=1))
        atexit.register(_leave)


@contextmanager
def together() -> Iterator[None]:
    """Around work in which the ranks wait for each other, so that one's failure ends the job."""
    _failed.clear()
    try:
        yield
    except BaseException:
        _failed.set()
        raise


def _leave() -> None:
    """A gloo thread that frees its last tensor while Python shuts down aborts the process."""
    import torch.distributed as dist

    if _failed.is_set():
        # NCCL may wait for ranks that are themselves waiting for this one. This timer needs no
        # interpreter lock; torchrun ends the others once it has ended this process.
        silent = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(LEAVING_SECONDS, exit=True, file=silent)
    time.sleep(0.5)  # hands those threads the interpreter lock, which they need for that
    if dist.is_initialized():
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. Also a barrier."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    join()
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on the first rank alone; all ranks get its result, or its refusal."""
    if world_size() == 1:
        return work()
    outcome: tuple[Any, Exception | None] = (None, None)
    if rank() == 0:
        try:
            outcome = (work(), None)
        except (InputError, OSError) as error:
            outcome = (None, error)
    result, refusal = gather(outcome)[0]
    if refusal:
        raise refusal
    return result
