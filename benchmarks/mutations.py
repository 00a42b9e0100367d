"""Seeded mutations of headers and JSON files: each must end in a result or a clear refusal.

    python -m benchmarks.mutations [--count 1000] [--first 0]

Each mutation runs a whole command in a forked process, under a cap on time and memory, so this
needs Linux. `--first N --count 1` repeats mutation N and shows the command's output.
"""

import argparse
import gzip
import importlib
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import psutil
import torch

from autoseg.datasets.phantoms import chest_phantom, write_phantom_dataset
from autoseg.evaluation.tables import markdown_table
from autoseg.volumes.io import write_volume
from benchmarks.mutators import Mutator, damage, json_value, nifti_field, text_number
from tests.dicom_files import write_series

SHAPE = (8, 16, 16)
RAW, PLANNED = "raw/Dataset001_Small", "preprocessed/Dataset001_Small"
PLAN = "plan_and_preprocess -d 1 --overwrite"
TRAIN = "train 1 3d Auto 0 --steps 1 --device cpu"
PREDICT = "predict -m model -o masks --device cpu -i "
SOUND = ("result", "refusal")


@dataclass(frozen=True)
class Target:
    file: str
    command: str
    mutator: Mutator


TARGETS = (
    Target(f"{RAW}/imagesTr/phantom_000_0000.nii.gz", PLAN, nifti_field),
    Target(f"{RAW}/labelsTr/phantom_000.nii.gz", PLAN, nifti_field),
    Target("scans/a.nii", PREDICT + "scans/a.nii", nifti_field),
    Target("scans/a.nrrd", PREDICT + "scans/a.nrrd", text_number),
    Target("scans/a.mha", PREDICT + "scans/a.mha", text_number),
    Target("scans/series/slice", PREDICT + "scans/series", damage),
    Target(f"{RAW}/dataset.json", PLAN, json_value),
    Target(f"{PLANNED}/plans.json", TRAIN, json_value),
    Target(f"{PLANNED}/splits.json", TRAIN, json_value),
    Target("model/model.json", PREDICT + "scans/a.nii", json_value),
)


def run(command: str) -> int:
    name, *arguments = command.split()
    return importlib.import_module(f"autoseg.cli.{name}").main(arguments)


def build_workspace() -> None:
    """In the current folder. Running each command once also imports all that the forks need."""
    write_phantom_dataset(Path(RAW), 3, 0, 0, SHAPE, 0)
    scan, _ = chest_phantom(np.random.default_rng(1), SHAPE)
    for ending in (".nii", ".nrrd", ".mha"):
        write_volume(scan, Path(f"scans/a{ending}"))
    _, slices = write_series(Path("scans/series"), scan.data[0])
    slices[0].rename("scans/series/slice")
    with redirect_stdout(sys.stderr):
        failed = run(PLAN) or run(TRAIN)
        next(Path("results").glob("*/*/fold_0")).rename("model")
        if failed or run(PREDICT + "scans/series"):
            raise SystemExit("The commands fail before anything is mutated.")
    for made in ("results", "masks"):
        shutil.rmtree(made)


def mutate(target: Target, seed: int) -> str:
    rng, path = Random(seed), Path(target.file)
    packed = path.suffix == ".gz"
    content = gzip.decompress(path.read_bytes()) if packed else path.read_bytes()
    content, change = (damage if rng.random() < 0.15 else target.mutator)(content, rng)
    path.write_bytes(gzip.compress(content) if packed else content)
    return change


def attempt(command: str, seconds: float, memory_gb: float) -> tuple[str, str]:
    """How the command ended, and what it printed."""
    log = Path("output.txt")

    def capped() -> None:
        os.setsid()  # so that its workers can be ended with it
        limit = psutil.Process().memory_info().vms + int(memory_gb * 2**30)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with log.open("w") as stream:
            for descriptor in (1, 2):
                os.dup2(stream.fileno(), descriptor)
        sys.exit(run(command))

    process = multiprocessing.get_context("fork").Process(target=capped)
    process.start()
    process.join(seconds)
    code = process.exitcode
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    output = log.read_text(errors="replace")
    return judge(code, output), output


def judge(code: int | None, output: str) -> str:
    if code is None:
        return "hang"
    if "Out of memory" in output or "can't allocate memory" in output:
        return "over the memory cap"
    if "Traceback" in output:
        return "traceback"
    if code == 1 and "error: " in output:
        return "refusal"
    return "result" if code == 0 else "crash"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first mutation's seed")
    parser.add_argument("--seconds", type=float, default=60, help="the cap on each one's time")
    parser.add_argument("--memory", type=float, default=4, help="and on its added memory, in GB")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    os.environ["AUTOSEG_ROOT"] = "."
    counts = {target.file: Counter[str]() for target in TARGETS}
    with tempfile.TemporaryDirectory() as scratch:
        clean, work = Path(scratch, "clean"), Path(scratch, "work")
        work.mkdir()
        with chdir(work):
            build_workspace()
        shutil.copytree(work, clean)
        for seed in range(args.first, args.first + args.count):
            target = TARGETS[seed % len(TARGETS)]
            shutil.rmtree(work)
            with chdir(shutil.copytree(clean, work)):
                change = mutate(target, seed)
                outcome, output = attempt(target.command, args.seconds, args.memory)
            counts[target.file][outcome if outcome in SOUND else "fault"] += 1
            if outcome not in SOUND or args.count == 1:
                print(f"{seed}: {target.file}, {change}: {outcome}\n{output[-1500:]}", flush=True)
    columns = (*SOUND, "fault")
    rows = [[file, *(str(count[column]) for column in columns)] for file, count in counts.items()]
    print(markdown_table(["file", *columns], rows))
    return int(any(count["fault"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
