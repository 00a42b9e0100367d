"""Work on many cases at once. A worker keeps what it has read, and is given those cases again."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from autoseg import ranks
from autoseg.datasets.cases import Case
from autoseg.errors import InputError
from autoseg.experiment_planning.scans import Reader, Scan
from autoseg.files import locked
from autoseg.processes import end_with_parent, free_memory, usable_cores
from autoseg.progress import track

R = TypeVar("R")
WORKER_BYTES = 2 * 2**30
MOST_WORKERS = 16
LARGEST_BATCH = 8  # cases a message; small cases take less time than a round trip


def worker_count() -> int:
    room = min(usable_cores(), free_memory() // WORKER_BYTES)
    return max(1, min(MOST_WORKERS, room // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


class Workers:
    """They start on first use and end with the `with` block.

    Each keeps up to `room` bytes of scans. If `shared`, the ranks share out the cases and all
    get every result, so all must make the same calls.
    """

    def __init__(self, channels: int | None, *, shared: bool, room: int = 0) -> None:
        self.channels, self.shared, self.room = channels, shared, room
        self.running: dict[Any, Any] = {}  # a process or a thread, by our end of its pipe
        self.homes: dict[Case, Connection] = {}

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for pipe, worker in self.running.items():
            pipe.close()
            if not isinstance(worker, threading.Thread):
                worker.terminate()
        for worker in self.running.values():
            worker.join()

    def map(
        self, work: Callable[[Scan], R], cases: Sequence[Case], title: str
    ) -> dict[Case, R | InputError]:
        """What picklable `work` makes of each case, or its refusal, so that all faults show."""
        results: dict[Case, R | InputError] = {}
        if own := ranks.share(cases) if self.shared else cases:
            with threadpool_limits(1, user_api="blas"):
                results.update(track(self._results(work, own), title, len(own)))
        for part in ranks.gather(results) if self.shared and cases else ():
            results.update(part)
        return {case: results[case] for case in cases}

    def _results(self, work: Callable[[Scan], R], cases: Sequence[Case]) -> Iterator[Any]:
        for _ in range(min(worker_count(), len(cases)) - len(self.running)):
            self._start()
        queues: dict[Any, list[Case]] = {pipe: [] for pipe in self.running}
        for case in reversed(cases):
            queues[self.homes.get(case) or min(queues, key=lambda p: len(queues[p]))].append(case)
        size = max(1, min(LARGEST_BATCH, len(cases) // (16 * len(queues))))
        busy: dict[Any, list[Case]] = {}
        while busy or any(queues.values()):
            for pipe in sorted(queues.keys() - busy.keys(), key=lambda p: -len(queues[p])):
                if queue := queues[pipe] or max(queues.values(), key=len):
                    busy[pipe] = [queue.pop() for _ in queue[:size]]
                    with suppress(ConnectionError):  # a dead worker shows below
                        pipe.send((work, busy[pipe]))
            ready: list[Any] = wait(busy)
            for pipe in ready:
                batch = busy.pop(pipe)
                self.homes.update(dict.fromkeys(batch, pipe))
                yield from zip(batch, self._receive(pipe, batch), strict=True)

    def _start(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        arguments = (theirs, Reader(self.channels, self.room))
        # Threads hold each other up on small cases, but a fork is safe only on Linux, and only
        # before torch has started threads of its own.
        if sys.platform == "linux" and "torch" not in sys.modules:
            child = partial(_child, *arguments, parents_ends=[ours, *self.running])
            worker: Any = multiprocessing.get_context("fork").Process(target=child)
            worker.start()
            theirs.close()
        else:
            worker = threading.Thread(target=_serve, args=arguments)
            worker.start()
        self.running[ours] = worker

    def _receive(self, pipe: Connection, batch: Sequence[Case]) -> list[Any]:
        try:
            answer = pipe.recv()
        except (EOFError, ConnectionError):
            raise InputError(
                f"The worker on {', '.join(case.name for case in batch)} was killed, most likely "
                "for lack of memory. Free some, then run the same command again."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _child(pipe: Connection, reader: Reader, parents_ends: Sequence[Connection]) -> None:
    # Or an idle worker would not see its pipe close, and SIGTERM does not always wake it.
    for inherited in parents_ends:
        inherited.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on as SIGTERM
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, to remove a partial file
    end_with_parent()
    _import_nibabel_alone()
    _serve(pipe, reader)


def _import_nibabel_alone() -> None:
    """Where pydicom is installed, nibabel spends most of its import on it, for header extensions
    that autoseg skips. Hiding it is harmless only in a process that runs nobody else's code.
    """
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        importlib.import_module("nibabel")
        del sys.modules["pydicom"]


def _serve(pipe: Connection, reader: Reader) -> None:
    def attempt(work: Callable[[Scan], R], case: Case) -> R | InputError:
        try:
            return work(reader.read(case))
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds whole scans

    with pipe, suppress(EOFError, ConnectionError):
        while True:
            work, cases = pipe.recv()
            try:
                answer: object = [attempt(work, case) for case in cases]
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = error
            pipe.send(answer)


@contextmanager
def held(folder: Path, *, wait: bool) -> Iterator[None]:
    """Lock `folder` for all the ranks of this command together."""
    with locked(folder, wait=wait) if ranks.rank() == 0 else nullcontext():
        ranks.gather(None)
        yield
