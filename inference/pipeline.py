"""Reading the next scans and writing the last masks while the network works on one."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from autoseg import ranks
from autoseg.errors import InputError
from autoseg.processes import usable_cores
from autoseg.progress import track

Item = TypeVar("Item")
Read = TypeVar("Read")
Made = TypeVar("Made")
Result = TypeVar("Result")
MAX_THREADS = 4  # on each side of the network; each holds one scan


class Outcome(NamedTuple, Generic[Result]):
    results: list[Result]
    faults: list[str]


def run_cases(
    items: Sequence[Item],
    read: Callable[[Item], Read],
    work: Callable[[Read], Made],
    write: Callable[[Item, Read, Made], Result],
    title: str,
) -> Outcome[Result]:
    """Take this rank's share of `items` through three stages; return what all ranks got.

    An item that is refused adds a fault, and the others go on.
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

    with ThreadPoolExecutor(threads) as readers, ThreadPoolExecutor(threads) as writers:
        reads = deque(readers.submit(read, item) for item in mine[:threads])
        for position, item in enumerate(track(mine, title, len(mine))):
            following = position + threads
            reads.extend(readers.submit(read, later) for later in mine[following : following + 1])
            try:
                scan = reads.popleft().result()
                writes.append(writers.submit(write, item, scan, work(scan)))
            except InputError as error:
                faults.append(str(error))
            finish_writes(leaving=threads)
        finish_writes(leaving=0)
    shares = ranks.gather((results, faults))
    return Outcome(
        [result for results, _ in shares for result in results],
        list(dict.fromkeys(fault for _, faults in shares for fault in faults)),
    )
