"""Reading the next scans and writing the last masks while the network works on one."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

import torch

from autoseg import ranks
from autoseg.errors import InputError
from autoseg.processes import usable_cores
from autoseg.progress import track

Item = TypeVar("Item")
Read = TypeVar("Read")
Made = TypeVar("Made")
Result = TypeVar("Result")
MAX_THREADS = 4  # on each side of the network; each holds one scan
MAX_LANES = 4  # more would wait for Python's lock


class Outcome(NamedTuple, Generic[Result]):
    results: list[Result]
    faults: list[str]


def run_cases(
    items: Sequence[Item],
    read: Callable[[Item], Read],
    work: Callable[[Read], Made],
    write: Callable[[Item, Read, Made], Result],
    title: str,
    is_light: Callable[[Read], bool] = lambda _: False,
) -> Outcome[Result]:
    """Take this rank's share of `items` through three stages; return what all ranks got.

    An item that is refused adds a fault, and the others go on. Light ones go side by side, each
    on a few of torch's threads: their operations are too short to keep all of them busy.
    """
    mine = ranks.share(items)
    threads = max(1, min(MAX_THREADS, usable_cores() // 4))
    results: list[Result] = []
    faults: list[str] = []
    writes: deque[Future[Result]] = deque()

    def finish_writes(leaving: int) -> None:
        while len(writes) > leaving:
            try:
                results.append(writes.popleft().result())
            except InputError as error:
                faults.append(str(error))

    def work_and_write(item: Item, scan: Read) -> Result:
        return write(item, scan, work(scan))

    lanes = min(MAX_LANES, torch.get_num_threads(), len(mine))
    with (
        ThreadPoolExecutor(threads) as readers,
        ThreadPoolExecutor(threads) as writers,
        _sharing_threads(lanes) as side_by_side,
    ):
        reads = deque(readers.submit(read, item) for item in mine[:threads])
        for position, item in enumerate(track(mine, title, len(mine))):
            following = position + threads
            reads.extend(readers.submit(read, later) for later in mine[following : following + 1])
            try:
                scan = reads.popleft().result()
                if lanes > 1 and is_light(scan):
                    writes.append(side_by_side.submit(work_and_write, item, scan))
                    finish_writes(leaving=lanes + 1)
                else:
                    writes.append(writers.submit(write, item, scan, work(scan)))
                    finish_writes(leaving=threads)
            except InputError as error:
                faults.append(str(error))
        finish_writes(leaving=0)
    shares = ranks.gather((results, faults))
    return Outcome(
        [result for results, _ in shares for result in results],
        list(dict.fromkeys(fault for _, faults in shares for fault in faults)),
    )


@contextmanager
def _sharing_threads(lanes: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose threads each have an equal share of torch's."""
    lanes, total = max(1, lanes), torch.get_num_threads()

    used = threading.Event()

    def take_share() -> None:
        used.set()
        torch.get_num_threads()  # a thread's first call would undo the setting
        torch.set_num_threads(total // lanes)

    pool = ThreadPoolExecutor(lanes, initializer=take_share)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        if used.is_set():
            torch.set_num_threads(total)  # it is also the default of threads yet to start
