"""kill -9 at random moments of every command; the results must not change.

python -m benchmarks.kills [--kills 50] [--seed 0]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import psutil

from autoseg.trainers.engine import checkpoint, journal
from benchmarks import children
from benchmarks.session import READERS, STEPS, Step, record, visible

# Children fork from a process that has imported it all, so that no kill is spent on an import.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["benchmarks.session", "autoseg.trainers.run", "autoseg.inference.predict",
     "autoseg.inference.comparison", "autoseg.experiment_planning.run",
     "autoseg.experiment_planning.converters.run", "torch._dynamo", "onnxscript",
     "matplotlib.figure"]
)  # fmt: skip
IN_A_ROW = 2  # kills, so that carrying on is killed too


def _run(root: Path, command: str) -> None:
    os.chdir(root)
    multiprocessing.set_start_method("fork", force=True)
    with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet):
        raise SystemExit(children.run(command))


def run(root: Path, command: str, kill_after: float | None = None) -> bool:
    """Whether the command was killed before it could end."""
    process = CONTEXT.Process(target=_run, args=(root, command))
    process.start()
    process.join(kill_after)
    workers = []
    if process.is_alive():
        with suppress(psutil.NoSuchProcess):
            workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    psutil.wait_procs(workers, timeout=15)
    left = [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]
    assert not left, "a worker is left"
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"it exits with {process.exitcode}"
    return process.exitcode != 0


def check_lost_steps(root: Path) -> None:
    """A tenth of a training at most."""
    for log in visible(root, journal.FILE):
        if not any(log.parent.rglob("model.json")):
            path = log.with_name(checkpoint.FILE)
            saved = READERS[".pt"](path)["position"]["step"] if path.exists() else 0
            assert len(log.read_text().splitlines()) - saved <= STEPS / 10, "too many steps lost"


def trial(step: Step, root: Path, rng: random.Random, killed: Counter[str]) -> None:
    step.restore(root)
    for _ in range(IN_A_ROW):
        if not run(root, step.command, rng.uniform(0, step.seconds)):
            break
        killed[step.name] += 1
        step.check_broken(root)
        check_lost_steps(root)
    else:
        run(root, step.command)
    step.check_finished(root)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="at least so many")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, killed, faults = random.Random(options.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as work:
        root = Path(work, "root")
        root.mkdir()
        run(root, "convert --help")  # starts the fork server, outside any step's time
        steps = itertools.cycle(record(root, Path(work), partial(run, root)))
        while killed.total() < options.kills:
            try:
                trial(step := next(steps), root, rng, killed)
            except AssertionError as fault:
                faults += 1
                print(f"{step.name}: {fault}", flush=True)
    print(f"{killed.total()} kills ({dict(killed)}), {faults} faults.")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
