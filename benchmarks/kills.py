"""kill -9 at random moments of planning, training and prediction; the results must not change.

python -m benchmarks.kills [--kills 50] [--seed 0]
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy
import torch

from autoseg.datasets.phantoms import write_phantom_dataset
from autoseg.files import file_digest
from autoseg.trainers.engine.checkpoint import FILE
from autoseg.volumes.io import read_volume

STEPS = 60
RUN = "results/Dataset001_Kills/Auto_3d/fold_0"
RESULTS = ("*.npz", "*.nii.gz", "*.safetensors", "*.csv", "plans.json", "splits.json")
READERS = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".npz": lambda path: dict(np.load(path)),
    ".gz": read_volume,
    ".pt": lambda path: torch.load(path, weights_only=True),
    ".safetensors": safetensors.numpy.load_file,
}
# Children fork from a process that has imported it all, so that no kill is spent on an import.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["autoseg.trainers.run", "autoseg.inference.predict", "autoseg.experiment_planning.run",
     "torch._dynamo", "matplotlib.figure"]
)  # fmt: skip


def commands(raw: Path) -> dict[str, list[str]]:
    training = f"3d Auto 0 --steps {STEPS} --device cpu --set width=8 patch=16,16,16 workers=1"
    return {
        "plan_and_preprocess": ["-d", str(raw)],
        "train": [str(raw), *training.split()],
        "predict": ["-i", str(raw / "imagesTs"), "-o", "masks", "--device", "cpu"],
        "evaluate": ["-r", str(raw / "labelsTs"), "-p", "masks", "-o", "scores"],
    }


def _run(root: Path, command: str, arguments: list[str]) -> None:
    os.chdir(root)
    multiprocessing.set_start_method("fork", force=True)
    with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet):
        raise SystemExit(import_module(f"autoseg.cli.{command}").main(arguments))


def run(root: Path, command: str, arguments: list[str], kill_after: float | None = None) -> bool:
    """Whether the command was killed before it could end."""
    root.mkdir(exist_ok=True)
    process = CONTEXT.Process(target=_run, args=(root, command, arguments))
    process.start()
    process.join(kill_after)
    workers = []
    if process.is_alive():
        try:
            workers = psutil.Process(process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            workers = []
        process.kill()
    psutil.wait_procs(workers, timeout=15)
    assert not [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"{command} failed in {root}"
    return process.exitcode != 0


def visible(root: Path, pattern: str = "*") -> list[Path]:
    paths = (path for path in root.rglob(pattern) if path.is_file())
    return [p for p in paths if not any(part[0] == "." for part in p.relative_to(root).parts)]


def check_after_kill(root: Path) -> None:
    """Whatever has its final name is whole, and a tenth of the training at most is lost."""
    for path in visible(root):
        READERS.get(path.suffix, Path.read_bytes)(path)
    run_folder = root / RUN
    if (run_folder / "log.jsonl").exists() and not (run_folder / "model.json").exists():
        checkpoint = run_folder / FILE
        saved = READERS[".pt"](checkpoint)["position"]["step"] if checkpoint.exists() else 0
        assert len((run_folder / "log.jsonl").read_text().splitlines()) - saved <= STEPS / 10


def results(root: Path) -> dict[Path, str]:
    return {p.relative_to(root): file_digest(p) for kind in RESULTS for p in visible(root, kind)}


def kill_test(work: Path, kills: int, seed: int) -> Counter[str]:
    raw = write_phantom_dataset(work / "Dataset001_Kills", 8, 0, 8, (16, 32, 32), seed=0)
    rng, seconds, killed = random.Random(seed), {}, Counter[str]()
    run(work / "warm", "plan_and_preprocess", ["-d", str(raw)])  # starts the fork server
    for command, arguments in commands(raw).items():
        began = time.monotonic()
        run(work / "unbroken", command, arguments)
        seconds[command] = time.monotonic() - began
    while killed.total() < kills:
        root = Path(tempfile.mkdtemp(dir=work))
        for command, arguments in commands(raw).items():
            for _ in range(4 if command == "train" else 2):
                if killed.total() < kills and run(
                    root, command, arguments, rng.uniform(0, seconds[command])
                ):
                    killed[command] += 1
                    check_after_kill(root)
            run(root, command, arguments)
        ours, unbroken = results(root), results(work / "unbroken")
        assert ours == unbroken, sorted(set(ours.items()) ^ set(unbroken.items()))
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        killed = kill_test(Path(work), options.kills, options.seed)
    print(f"{killed.total()} kills ({dict(killed)}): every result equals the unbroken run's.")


if __name__ == "__main__":
    main()
