"""The same work on many cases, in threads: reading, writing and searching release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from autoseg.errors import InputError, raise_faults
from autoseg.progress import track

T = TypeVar("T")
R = TypeVar("R")


def for_each(items: Sequence[T], work: Callable[[T], R], title: str, threads: int) -> list[R]:
    """A refusal does not stop the others. All of them are raised as one at the end."""
    faults: dict[int, str] = {}
    results: dict[int, R] = {}

    def attempt(index: int) -> None:
        try:
            results[index] = work(items[index])
        except InputError as error:
            faults[index] = str(error)  # without the traceback, which holds whole scans

    pool = ThreadPoolExecutor(threads)
    try:
        list(track(pool.map(attempt, range(len(items))), title, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
    raise_faults([faults[index] for index in sorted(faults)])
    return [results[index] for index in range(len(items))]
