"""Running a command in a forked process under limits, and judging how it ended. Needs Linux."""

import importlib
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import redirect_stdout, suppress
from io import StringIO
from select import select

import psutil
import torch


def run(command: str) -> int:
    """`command` is a command line without its "autoseg_"."""
    name, *arguments = command.split()
    return importlib.import_module(f"autoseg.cli.{name}").main(arguments)


def succeed(command: str) -> None:
    """Quietly, and in this process, which so imports all that its forks need."""
    with redirect_stdout(StringIO()):
        assert run(command) == 0, f"autoseg_{command} fails"


def prepare_to_fork() -> None:
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    os.environ["AUTOSEG_ROOT"] = "."
    importlib.import_module("autoseg.inference.predict")


def attempt(
    command: str, seconds: float, memory: int | None = None, file_size: int | None = None
) -> tuple[str, str]:
    """How the command ended, and what it printed. `memory` is the bytes that it may add."""
    reading, writing = os.pipe()  # a file would be under the limit too

    def limited() -> None:
        os.setsid()  # so that its workers can be ended with it
        for descriptor in (1, 2):
            os.dup2(writing, descriptor)
        if memory is not None:
            limit = psutil.Process().memory_info().vms + memory
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        if file_size is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
        sys.exit(run(command))

    process = multiprocessing.get_context("fork").Process(target=limited)
    process.start()
    os.close(writing)
    deadline, printed = time.monotonic() + seconds, b""
    while select([reading], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (more := os.read(reading, 2**16)):
            break
        printed += more
    os.close(reading)
    process.join(max(0, deadline - time.monotonic()))
    code = process.exitcode
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    output = printed.decode(errors="replace")
    return judge(code, output), output


def judge(code: int | None, output: str) -> str:
    if code is None:
        return "hang"
    if "Traceback" in output:
        return "traceback"
    if code == 1 and "error: " in output:
        return "out of memory" if "Out of memory" in output else "refusal"
    return "result" if code == 0 else "crash"
