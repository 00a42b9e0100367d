"""Dice on held-out cases for a given time, through the commands.

Finished runs are kept until the training code changes.

python -m benchmarks.accuracy --data DIR [--only SECTION ...]
"""

import argparse
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mean

from autoseg import networks, trainers
from autoseg.datasets.dataset import load_dataset
from autoseg.files import file_digest
from autoseg.inference.layout import read_card
from autoseg.records import digest
from autoseg.trainers.registry import MODULES, find_trainer
from autoseg.volumes.io import read_volume, write_volume
from benchmarks.bench import FOLDERS, HIPPOCAMPUS, SARCOMA
from benchmarks.harness import (
    CORES,
    Measure,
    Row,
    Word,
    add_options,
    autoseg,
    data_share,
    measure,
    report,
)

NNUNET_FOLD_0 = 0.8916  # the official nnU-Net 3D model on Hippocampus
CURVE = {"30s": 0.5, "1m": 1, "2m": 2, "5m": 5, "20m": 20}  # minutes
TABLE_TIME = "90s"
TEACHER_STEPS = 250
THINNING = 3


@dataclass(frozen=True)
class Runs:
    data: Path
    work: Path

    def folder(self, raw: Path, trainer: str, name: str, fold: int = 0) -> Path:
        run = f"{trainer}_{_configuration(trainer)}_{name}_{_conditions()}"
        return self.work / "accuracy/results" / raw.name / run / f"fold_{fold}"

    def train(
        self, raw: int | Path, trainer: str, name: str, *options: Word, fold: int = 0
    ) -> tuple[Row, float]:
        """A row, and its Dice."""
        raw = self.data / FOLDERS[raw] if isinstance(raw, int) else raw
        root, folder = self.work / "accuracy", self.folder(raw, trainer, name, fold)
        configuration = _configuration(trainer)
        if not (root / "preprocessed" / raw.name / "splits.json").exists():
            measure(autoseg("plan_and_preprocess", "-d", raw, "--root", root))
        if not (timing := folder / "timing.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run would be timed in part
            words = raw, configuration, trainer, fold, "--name", f"{name}_{_conditions()}", *options
            taken = measure(autoseg("train", *words, "--device", "cpu", "--root", root))
            timing.write_text(json.dumps([taken.seconds, taken.peak_gb]))
        card = read_card(folder)
        waiting = data_share(folder)
        dice, made = card.scores["dice"] or 0.0, card.provenance
        note = (
            f"Dice {dice:.4f}; {made.steps} steps; "
            f"{made.parameters / 1e6:.1f} M parameters; {waiting:.0%} of the loop on data"
        )
        what = f"{raw.name} fold {fold}, {trainer} {configuration} {' '.join(map(str, options))}"
        return Row(what, Measure(*json.loads(timing.read_text())), note=note), dice

    def timed(self, raw: int | Path, trainer: str, time: str, target: str = "") -> Row:
        return replace(self.train(raw, trainer, time, "--time", time)[0], target=target)


@cache
def _conditions() -> str:
    """The cores and a digest of the training code, so that no kept run is an outdated one."""
    folders = (Path(package.__path__[0]) for package in (trainers, networks))
    sources = [file_digest(path) for folder in folders for path in sorted(folder.rglob("*.py"))]
    return f"{CORES}cores_{digest(sources)[:8]}"


def _configuration(trainer: str) -> str:
    return find_trainer(trainer)[1].configurations[0]


def five_folds(runs: Runs) -> Iterator[Row]:
    folds = [runs.train(HIPPOCAMPUS, "Auto", "5m", "--time", "5m", fold=fold) for fold in range(5)]
    yield from (row for row, _ in folds)
    seconds, dice = sum(row.ours.seconds for row, _ in folds), mean(dice for _, dice in folds)
    yield Row("All five folds", Measure(seconds), target="0.8891", note=f"Dice {dice:.4f}")


def unlabelled(runs: Runs) -> Iterator[Row]:
    options = "--time", "5m", "--labelled", 4
    row, dice = runs.train(HIPPOCAMPUS, "Auto", "four", *options)
    other, alone = runs.train(HIPPOCAMPUS, "Auto", "four_alone", *options, "--set", "teacher=false")
    note = f"{dice - alone:.4f} above the next row; {row.note}"
    yield from (replace(row, target="0.855, and 0.02 above", note=note), other)


def teacher(runs: Runs) -> Iterator[Row]:
    for choice in ("true", "false"):
        options = "--steps", TEACHER_STEPS, "--labelled", 8, "--set", f"teacher={choice}"
        yield runs.train(HIPPOCAMPUS, "DM2T", f"teacher_{choice}", *options)[0]


def thick_slices(runs: Runs) -> Iterator[Row]:
    """The sarcomas with only every third slice, about 10 mm apart."""
    source, raw = runs.data / FOLDERS[SARCOMA], runs.work / "Dataset105_ThickSarcoma"
    if not (raw / "dataset.json").exists():
        for case in load_dataset(source).train.values():
            for path in filter(None, (*case.images, case.label)):
                whole = read_volume(path)
                affine = whole.affine * (THINNING, 1, 1, 1)
                thinned = replace(whole, data=whole.data[:, ::THINNING], affine=affine, header=None)
                write_volume(thinned, raw / path.relative_to(source))
        (raw / "dataset.json").write_bytes((source / "dataset.json").read_bytes())
    yield runs.timed(raw, "Auto", "2m")


def curve(runs: Runs) -> Iterator[Row]:
    from matplotlib.figure import Figure

    points = [runs.train(HIPPOCAMPUS, "Auto", time, "--time", time) for time in CURVE]
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(CURVE.values(), [dice for _, dice in points], "o-", label="autoseg, Auto")
    axes.axhline(NNUNET_FOLD_0, color="grey", ls="--", label="nnU-Net, 250,000 GPU steps")
    axes.set_xticks(list(CURVE.values()), list(CURVE))
    axes.minorticks_off()
    cores = f"{CORES} CPU core{'s' * (CORES > 1)}"
    axes.set(xlabel=f"--time, on {cores}", ylabel="Dice", title="Hippocampus, fold 0")
    axes.legend(loc="lower right")
    figure.savefig(runs.work / "dice_against_time.png", dpi=110)
    yield from (row for row, _ in points)


SECTIONS: dict[str, Callable[[Runs], Iterable[Row]]] = {
    "five-folds": five_folds,
    "sarcoma": lambda runs: [runs.timed(SARCOMA, "Auto", "10m", "0.76")],
    "unlabelled": unlabelled,
    "thick-slices": thick_slices,
    "curve": curve,
    "dm2t": lambda runs: [runs.timed(HIPPOCAMPUS, "DM2T", "15m", "0.82")],
    "hybrid": lambda runs: [runs.timed(HIPPOCAMPUS, "HybridVestibule", "20m", "0.78")],
    "trainers": lambda runs: (runs.timed(HIPPOCAMPUS, name, TABLE_TIME) for name in MODULES),
    "teacher": teacher,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    add_options(parser, SECTIONS)
    options = parser.parse_args()
    runs = Runs(options.data.resolve(), options.work.absolute())
    report(row for name in options.only for row in SECTIONS[name](runs))


if __name__ == "__main__":
    main()
