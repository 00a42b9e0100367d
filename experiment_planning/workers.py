"""Work on many cases at once. Threads suffice: inflating, hashing and numpy release the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import psutil
from threadpoolctl import threadpool_limits

from autoseg import ranks
from autoseg.errors import InputError
from autoseg.files import locked
from autoseg.progress import track

T = TypeVar("T")
R = TypeVar("R")
WORKER_BYTES = 2 * 2**30
MOST_WORKERS = 16


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    room = min(cores or 1, psutil.virtual_memory().available // WORKER_BYTES)
    return max(1, min(MOST_WORKERS, room // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def run_here(work: Callable[[T], R], items: Sequence[T], title: str) -> list[R | InputError]:
    """The result for each item, or its refusal, so that one run finds every fault."""

    def attempt(item: T) -> R | InputError:
        try:
            return work(item)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds whole scans

    if not items:
        return []
    pool = ThreadPoolExecutor(worker_count())
    with threadpool_limits(1, user_api="blas"):
        try:
            return list(track(pool.map(attempt, items), title, len(items)))
        finally:
            pool.shutdown(cancel_futures=True)


def run_shared(work: Callable[[T], R], items: Sequence[T], title: str) -> list[R | InputError]:
    """`run_here` with the items shared out among the ranks, all of which get every result."""
    parts = ranks.gather(run_here(work, ranks.share(items), title))
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(items))]


@contextmanager
def held(folder: Path, *, wait: bool) -> Iterator[None]:
    """Lock `folder` for all the ranks of this command together."""
    with locked(folder, wait=wait) if ranks.rank() == 0 else nullcontext():
        ranks.gather(None)
        yield
