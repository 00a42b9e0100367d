"""Training and prediction on a GPU with two host cores. Needs no peer.

python -m benchmarks.gpu [--cardiac DIR] [--compile]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.profiler import ProfilerActivity, profile

import autoseg
from autoseg.datasets.phantoms import chest_phantom
from autoseg.evaluation.tables import markdown_table
from autoseg.inference.model import Model
from autoseg.volumes.io import write_volume
from benchmarks import cardiac
from benchmarks.steps import Contest, Step

PRESETS = {"Auto": None, "nnUNet": None, "DM2T": "p20", "HybridVestibule": "vestibule"}
HOST_CORES = 2
SCAN, ENLARGED = (300, 512, 512), 4  # a phantom of that size would take a minute to draw
WARM_UP = 4


def phantom(seed: int, shape: tuple[int, ...]) -> list[autoseg.Volume]:
    small = chest_phantom(np.random.default_rng(seed), tuple(n // ENLARGED for n in shape))
    return [
        autoseg.Volume(
            v.data.repeat(ENLARGED, 3).repeat(ENLARGED, 2).repeat(ENLARGED, 1),
            v.affine / (ENLARGED, ENLARGED, ENLARGED, 1),
        )
        for v in small
    ]


def plan_phantoms(work: Path, shape: tuple[int, ...] = SCAN) -> Path:
    """Three full-size scans, planned in a workspace for each preset."""
    raw = work / "Dataset001_Phantoms"
    for seed in range(3) if not raw.exists() else ():
        for folder, volume in zip(("imagesTr", "labelsTr"), phantom(seed, shape), strict=True):
            write_volume(volume, raw / folder / f"phantom{seed}.nii")
    for preset in set(PRESETS.values()):
        autoseg.plan_and_preprocess(raw, root=work / str(preset), preset=preset)
    return raw


def busy_share(contest: Contest, step: Step, seconds: float, count: int = 10) -> float:
    """The time that some kernel runs, under the profiler, over a step's `seconds` without it."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        contest.seconds(step, 0, count)
    kernels = [e.time_range for e in profiler.events() if e.device_type.name == "CUDA"]
    busy = reached = 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start):
        busy += max(0.0, kernel.end - max(kernel.start, reached))
        reached = max(reached, kernel.end)
    return busy * 1e-6 / count / seconds


def predict_seconds(contest: Contest, scan: autoseg.Volume) -> float:
    """From voxels in memory to a mask on their grid, unmirrored, after a first scan."""
    torch.backends.cudnn.benchmark = False  # as in autoseg_predict
    model = Model(contest.parts.card, [contest.parts.network])
    predictor = autoseg.Predictor(model, contest.hardware, mirror=False)
    return contest.seconds(lambda: predictor.segment(scan), 1, 1)


def measure(contest: Contest, steps: int, scan: autoseg.Volume) -> list[str]:
    sizes, step = contest.parts.trainer.configuration, contest.ours()
    ours = contest.seconds(step, WARM_UP, steps)
    busy = busy_share(contest, step, ours) if contest.hardware.device.type == "cuda" else 0
    del step  # frees its memory for the next
    plain = contest.seconds(contest.plain(autocast=True), WARM_UP, steps)
    return [
        f"{sizes.batch} of {'x'.join(map(str, sizes.patch))}",
        f"{1000 * ours:.1f} ms",
        f"{busy:.0%}",
        f"{1000 * plain:.1f} ms",
        f"{plain / ours:.2f}x",
        f"{5000 * ours / 60:.1f} min",
        f"{predict_seconds(contest, scan):.2f} s",
    ]


def train_cardiac(source: Path, work: Path, device: str, length: str) -> None:
    """As a user would, in a process of its own. It prints the Dice on the test patients."""
    raw = cardiac.arrange(source, work)
    autoseg.plan_and_preprocess(raw, root=work)
    words = [raw, "3d", "Auto", "all", "--time", length, "--device", device, "--root", work]
    main = "import sys; from autoseg.cli.train import main; sys.exit(main())"
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", main, *words, "--overwrite"], check=True)
    print(f"The command took {time.monotonic() - began:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--trainers", nargs="*", default=list(PRESETS), choices=PRESETS)
    parser.add_argument("--compile", action="store_true", help="as a long run does by itself")
    parser.add_argument("--cardiac", type=Path, metavar="DIR", help="train on it for --time")
    parser.add_argument("--time", default="2m")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--scan", type=int, nargs=3, default=SCAN, metavar="SIZE")
    parser.add_argument("--patch", help="D,H,W for every trainer, to try this out without a GPU")
    parser.add_argument("--work", type=Path, help="keeps the phantoms for another run")
    options = parser.parse_args()
    if psutil.LINUX:
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:HOST_CORES])
    torch.set_num_threads(min(HOST_CORES, torch.get_num_threads()))
    with tempfile.TemporaryDirectory() as temporary:
        work = options.work or Path(temporary)
        if options.cardiac:
            train_cardiac(options.cardiac, work, options.device, options.time)
        if options.trainers:
            compare_steps(work, options)


def compare_steps(work: Path, options: argparse.Namespace) -> None:
    raw, scan = plan_phantoms(work, tuple(options.scan)), phantom(99, tuple(options.scan))[0]
    settings, rows = {"patch": options.patch, "compile": options.compile}, []
    for trainer in options.trainers:
        contest = Contest.of(raw, work / str(PRESETS[trainer]), trainer, options.device, **settings)
        rows.append([trainer, *measure(contest, options.steps, scan)])
    gpu = torch.cuda.get_device_name() if contest.hardware.device.type == "cuda" else "no GPU"
    print(f"{gpu}, torch {torch.__version__}, {contest.hardware}")
    titles = ["trainer", "patches", "a step", "GPU busy", "plain autocast", "ratio", "5,000 steps"]
    print(markdown_table([*titles, f"a {'x'.join(map(str, scan.shape))} scan"], rows))


if __name__ == "__main__":
    try:
        main()
    except autoseg.InputError as error:
        raise SystemExit(f"error: {error}") from None
