"""Every command on a disk that fills up: a clear error, nothing lost, and then the same results.

    python -m benchmarks.full_disk [--rounds 3] [--seed 0]

The disk is a small tmpfs where mounting one is allowed, and a limit on the size of files in any
case. This needs Linux.
"""

import argparse
import itertools
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, chdir
from pathlib import Path

from benchmarks.children import attempt, prepare_to_fork, succeed
from benchmarks.session import FOLD, Step, record, results

SECONDS = 90
PAGE = 4096


def written(step: Step) -> list[int]:
    """The sizes of the files that the unbroken command wrote."""
    before = {(p.relative_to(step.before), p.stat().st_mtime_ns) for p in step.before.rglob("*")}
    files = ((p.relative_to(step.after), p.stat()) for p in step.after.rglob("*") if p.is_file())
    return sorted(s.st_size for p, s in files if s.st_size and (p, s.st_mtime_ns) not in before)


def with_small_files(step: Step, root: Path, rng: random.Random) -> tuple[str, str]:
    return attempt(step.command, SECONDS, file_size=rng.randrange(rng.choice(written(step))))


def with_little_room(step: Step, root: Path, rng: random.Random) -> tuple[str, str]:
    room = rng.randrange(sum(-(-size // PAGE) for size in written(step))) * PAGE
    ballast = root / ".ballast"
    ballast.write_bytes(bytes(shutil.disk_usage(root).free - room))
    try:
        return attempt(step.command, SECONDS)
    finally:
        ballast.unlink()


def trial(step: Step, root: Path, rng: random.Random, fill: Callable[..., tuple[str, str]]) -> str:
    """The outcome is a result where files that the command replaced left it enough room."""
    step.restore(root)
    outcome, output = fill(step, root, rng)
    if outcome != "result":
        assert outcome == "refusal", f"{outcome}\n{output[-2500:]}"
        error = output[output.index("error: ") :]
        assert "space" in error and ".partial" not in error and "A file" not in error, error
        step.check_broken(root)
        now, before, after = results(root), results(step.before), results(step.after)
        lost = before.keys() & after.keys() - now.keys()
        # Once a new model has taken over, the scores of the old one are rightly gone.
        replaced = any(now[p] != before.get(p) for p in now if Path(p).parent == Path(FOLD))
        assert replaced or not lost, f"lost: {sorted(lost)}"
        again, output = attempt(step.command, SECONDS)
        assert again == "result", f"with room, {again}\n{output[-2500:]}"
    step.check_finished(root)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="trials of each command and disk")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, counts, fills = random.Random(options.seed), Counter[str](), [with_small_files]
    prepare_to_fork()
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        root = Path(work, "root")
        root.mkdir()
        if (
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", root]).returncode
            == 0
        ):
            stack.callback(subprocess.run, ["umount", "--lazy", root])
            fills.append(with_little_room)
        stack.enter_context(chdir(root))
        steps = record(root, Path(work), succeed)
        for _, step, fill in itertools.product(range(options.rounds), steps, fills):
            try:
                counts[f"{fill.__name__}: {trial(step, root, rng, fill)}"] += 1
            except AssertionError as fault:
                counts["faults"] += 1
                print(f"{step.name}, {fill.__name__}: {fault}", flush=True)
    print(dict(counts))
    return int(counts["faults"] > 0)


if __name__ == "__main__":
    sys.exit(main())
