"""Prediction under `ulimit -v`: the results of ample memory, or else a clear error.

    python -m benchmarks.memory_limit [--megabytes 0 16 ...]

Each limit is the memory that the command may add to that of its imports. This needs Linux.
"""

import argparse
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from autoseg.evaluation.tables import markdown_table
from benchmarks.children import attempt, prepare_to_fork
from benchmarks.session import results
from tests.toy_models import write_unlike_models

OUTPUTS, SHAPE = 100, (96, 128, 192)  # 944 MB of probabilities
LIMITS = (0, 16, 64, 128, 192, 256, 512)
SECONDS = 300
PREDICT = "predict -i scan.nii -o masks --device cpu --no-tta -m first"
COMMANDS = {"--probabilities": f"{PREDICT} --probabilities", "ensemble": f"{PREDICT} -m second"}


def trial(command: str, megabytes: int | None) -> tuple[str, str, dict[str, str]]:
    shutil.rmtree("masks", ignore_errors=True)
    memory = None if megabytes is None else megabytes * 2**20
    return *attempt(command, SECONDS, memory=memory), results(Path("masks"))


def verdict(command: str, megabytes: int, ample: dict[str, str], must_fit: bool) -> str:
    outcome, output, made = trial(command, megabytes)
    if outcome == "result" and made == ample:
        return "same"
    is_clear = (
        outcome in ("refusal", "out of memory") and "memory" in output.partition("error: ")[2]
    )
    if is_clear and not must_fit:
        return "clear error"
    print(f"{command}, {megabytes} MB: {outcome}\n{output[-1500:]}", flush=True)
    return "fault"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=LIMITS)
    limits, rows = sorted(parser.parse_args().megabytes), []
    prepare_to_fork()
    with tempfile.TemporaryDirectory() as work, chdir(work):
        write_unlike_models(Path(), OUTPUTS, SHAPE)
        for name, command in COMMANDS.items():
            outcome, output, ample = trial(command, None)
            assert outcome == "result", output
            rows.append(row := [name])
            for limit in limits:  # what fits under one limit must fit under any higher
                row.append(verdict(command, limit, ample, must_fit="same" in row))
    print(markdown_table(["added MB", *map(str, limits)], rows))
    return int(any("fault" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
