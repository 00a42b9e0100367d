"""Training and prediction on a GPU with two host cores, on phantoms. Needs no data and no peer.

python -m benchmarks.gpu [--device cuda] [--steps 50]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.profiler import ProfilerActivity, profile

import autoseg
from autoseg.datasets.phantoms import chest_phantom, write_phantom_dataset
from autoseg.evaluation.tables import markdown_table
from autoseg.inference.model import Model
from benchmarks.steps import Contest, Step

PRESETS = {"Auto": None, "DM2T": "p20", "HybridVestibule": "vestibule"}
HOST_CORES = 2


def busy_share(contest: Contest, step: Step, count: int, seconds: float) -> float:
    """The time that some kernel runs, under the profiler, over a step's `seconds` without it."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        contest.seconds(step, 0, count)
    kernels = [
        event.time_range
        for event in profiler.events()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    busy = reached = 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.start):
        busy += max(0.0, kernel.end - max(kernel.start, reached))
        reached = max(reached, kernel.end)
    return busy * 1e-6 / count / seconds


def predict_seconds(contest: Contest, scan: autoseg.Volume) -> float:
    """From voxels in memory to a mask on their grid, unmirrored, once the kernels are chosen."""
    model = Model(contest.parts.card, [contest.parts.network])
    predictor = autoseg.Predictor(model, contest.hardware, mirror=False)
    predictor.segment(scan)
    began = time.perf_counter()
    predictor.segment(scan)
    return time.perf_counter() - began


def measure(contest: Contest, steps: int, scan: autoseg.Volume) -> list[str]:
    cells, warm_up = ["x".join(map(str, contest.parts.card.patch))], 1 + steps // 10
    times = []
    for make in (contest.ours, lambda: contest.plain(autocast=True)):
        step = make()
        times.append(contest.seconds(step, warm_up, steps))
        on_gpu = contest.hardware.device.type == "cuda"
        busy = f", {busy_share(contest, step, warm_up, times[-1]):.0%} busy" if on_gpu else ""
        cells.append(f"{1 / times[-1]:.2f} steps/s{busy}")
        del step  # frees its memory for the next
    ratio, minutes = times[1] / times[0], 5000 * times[0] / 60
    return [
        *cells,
        f"{ratio:.2f}x",
        f"{minutes:.1f} min",
        f"{predict_seconds(contest, scan):.2f} s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--scan", type=int, nargs=3, default=(300, 512, 512), metavar="SIZE")
    parser.add_argument("--patch", help="D,H,W for every trainer, to try this out without a GPU")
    options = parser.parse_args()
    if psutil.LINUX:
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:HOST_CORES])
    torch.set_num_threads(min(HOST_CORES, torch.get_num_threads()))
    scan, _ = chest_phantom(np.random.default_rng(99), tuple(options.scan))
    rows = []
    with tempfile.TemporaryDirectory() as work:
        # At the scan's own spacing, so that prediction is not spared its tiles.
        raw = write_phantom_dataset(Path(work, "Dataset001_Phantoms"), 3, 1, 0, scan.shape, seed=0)
        for trainer, preset in PRESETS.items():
            root = Path(work, trainer)
            autoseg.plan_and_preprocess(raw, root=root, preset=preset)
            contest = Contest.of(raw, root, trainer, options.device, patch=options.patch)
            rows.append([trainer, *measure(contest, options.steps, scan)])
    card = torch.cuda.get_device_name() if contest.hardware.device.type == "cuda" else "no GPU"
    print(f"{card}, torch {torch.__version__}, {contest.hardware}")
    scan_title = f"a {'x'.join(map(str, scan.shape))} scan"
    titles = ["trainer", "patch", "autoseg", "plain autocast", "ratio", "5,000 steps", scan_title]
    print(markdown_table(titles, rows))


if __name__ == "__main__":
    try:
        main()
    except autoseg.InputError as error:
        raise SystemExit(f"error: {error}") from None
