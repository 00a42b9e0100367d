"""autoseg beside nnU-Net, and MONAI for the metrics, on this machine's CPU, as whole processes.

python -m benchmarks.speed --peer PYTHON --data DIR [--only SECTION ...]
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from autoseg import plan_and_preprocess
from autoseg.experiment_planning.plan import dimensions
from autoseg.inference.layout import read_card
from benchmarks import accuracy, metrics
from benchmarks.bench import CHEST, FOLDERS, HIPPOCAMPUS, Bench, set_up
from benchmarks.harness import Measure, Row, Word, autoseg, measure, report
from benchmarks.peer import link_images
from benchmarks.steps import Contest

# Auto sizes itself by its time. The chest CTs get the same spacing and width from 30 s to 10 min.
AUTO_TIMES = {HIPPOCAMPUS: "5m", CHEST: "1m"}
NNUNET_STEPS, PAPER_STEPS = (1, 4), (2, 10)  # to warm up, and to time


def planning(bench: Bench) -> Iterator[Row]:
    for number, name in FOLDERS.items():
        root = bench.scratch("planning")
        ours = measure(autoseg("plan_and_preprocess", "-d", bench.raw(number), "--root", root))
        note = f"largest process {ours.largest_gb:.2f} GB"
        yield Row(f"Planning and preprocessing {name}", ours, bench.peer.plan(number), "8x", note)


def nnunet_weights_small(bench: Bench) -> Iterator[Row]:
    yield _with_nnunet_weights(bench, HIPPOCAMPUS, 52, "52 hippocampi")


def nnunet_weights_chest(bench: Bench) -> Iterator[Row]:
    yield _with_nnunet_weights(bench, CHEST, 1, "a chest CT")


def auto_small(bench: Bench) -> Iterator[Row]:
    return _with_auto(bench, HIPPOCAMPUS, 260, "260 hippocampi", "8x in less memory")


def auto_chest(bench: Bench) -> Iterator[Row]:
    return _with_auto(bench, CHEST, 1, "a chest CT", "20x in less memory")


def _with_nnunet_weights(bench: Bench, number: int, count: int, what: str) -> Row:
    model = bench.peer.untrained_model(number)
    return Row(
        f"Predicting {what} with nnU-Net's weights, unmirrored",
        _predict(bench, number, count, "-m", model, "--no-tta"),
        _peer_predict(bench, number, count),
        "2x with bfloat16, else 1.5x",
    )


def _with_auto(bench: Bench, number: int, count: int, what: str, target: str) -> Iterator[Row]:
    runs = accuracy.Runs(bench.data, bench.work)
    runs.timed(number, "Auto", AUTO_TIMES[number])
    model = runs.folder(bench.raw(number), "Auto", AUTO_TIMES[number])
    spacing = dimensions(read_card(model).preprocessing.spacing_mm)
    note = f"Auto at {spacing} mm; nnU-Net unmirrored"
    for way, options in {"unmirrored": ["--no-tta"], "as validation chose": []}.items():
        ours = _predict(bench, number, count, "-m", model, *options)
        peer = _peer_predict(bench, number, count)
        yield Row(f"Predicting {what} with Auto, {way}", ours, peer, target, note)


def _predict(bench: Bench, number: int, count: int, *options: Word) -> Measure:
    images, output = _images(bench, number, count), bench.scratch("masks")
    return measure(autoseg("predict", "-i", images, "-o", output, "--device", "cpu", *options))


@cache  # a chest CT takes nnU-Net many minutes, and two sections need it
def _peer_predict(bench: Bench, number: int, count: int) -> Measure:
    return bench.peer.predict(number, _images(bench, number, count), bench.scratch("peer_masks"))


def _images(bench: Bench, number: int, count: int) -> Path:
    return link_images(list(bench.dataset(number).train.values())[:count], bench.scratch("images"))


def nnunet_step(bench: Bench) -> Iterator[Row]:
    root, raw = bench.work / "steps", bench.raw(HIPPOCAMPUS)
    plan_and_preprocess(raw, root=root)
    contest = Contest.of(raw, root, "nnUNet", "cpu")
    ours = Measure(contest.seconds(contest.ours(), *NNUNET_STEPS))
    peer = Measure(bench.peer.step_seconds(HIPPOCAMPUS, *NNUNET_STEPS))
    what = "A step of nnU-Net's network on Hippocampus, data included"
    yield Row(what, ours, peer, "2x with bfloat16, else 1.3x")


def paper_steps(bench: Bench) -> Iterator[Row]:
    root, raw = bench.work / "steps", bench.raw(HIPPOCAMPUS)
    plan_and_preprocess(raw, root=root)
    for trainer in ("DM2T", "HybridVestibule"):
        contest = Contest.of(raw, root, trainer, "cpu")
        ours, plain = (
            Measure(contest.seconds(step, *PAPER_STEPS))
            for step in (contest.ours(), contest.plain(autocast=False))
        )
        note = "peer: the same network in plain float32 PyTorch"
        yield Row(f"A step of {trainer} on Hippocampus", ours, plain, "2x with bfloat16", note)


def dice(bench: Bench) -> Iterator[Row]:
    for name in ("five-folds", "sarcoma", "unlabelled"):
        yield from accuracy.SECTIONS[name](accuracy.Runs(bench.data, bench.work))


SECTIONS: dict[str, Callable[[Bench], Iterable[Row]]] = {
    "planning": planning,
    "nnunet-weights-small": nnunet_weights_small,
    "nnunet-weights-chest": nnunet_weights_chest,
    "auto-small": auto_small,
    "auto-chest": auto_chest,
    "nnunet-step": nnunet_step,
    "paper-steps": paper_steps,
    "dice": dice,
    "metrics": lambda bench: metrics.measure(bench.data, bench.work),
}


def main() -> None:
    bench, sections = set_up(__doc__, SECTIONS)
    report(row for name in sections for row in SECTIONS[name](bench))


if __name__ == "__main__":
    main()
