"""Seeded mutations of headers and JSON files: each must end in a result or a clear refusal.

    python -m benchmarks.mutations [--count 1000] [--first 0]

Each mutation runs a whole command in a forked process, under a cap on time and memory, so this
needs Linux. `--first N --count 1` repeats mutation N and shows the command's output.
"""

import argparse
import gzip
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from autoseg.datasets.phantoms import chest_phantom, write_phantom_dataset
from autoseg.evaluation.tables import markdown_table
from autoseg.volumes.io import write_volume
from benchmarks.children import attempt, prepare_to_fork, succeed
from benchmarks.mutators import (
    Mutator,
    binary_number,
    damage,
    dicom_element,
    json_value,
    nifti_field,
    text_number,
    tiff_tag,
)
from benchmarks.samples import write_contoured_series, write_scans, write_segments

SHAPE = (8, 16, 16)
RAW, PLANNED = "raw/Dataset001_Small", "preprocessed/Dataset001_Small"
CONVERTED, FOLD = "raw/Dataset002_Small", "results/Dataset001_Small/Auto_3d/fold_0"
PLAN = "plan_and_preprocess -d 1 --overwrite"
TRAIN = "train 1 3d Auto 0 --steps 1 --device cpu"
# Forced, so that a scan which a mutation makes unlike the training scans still goes all the way.
PREDICT = "predict -o masks --device cpu --force -i "
EVALUATE = "evaluate -r drawn -p predicted -o scores"
CONVERT = "convert dicom export -d 2 --name Small"
COMPARE = "compare 1 --device cpu"
EXPORT = f"export -m {FOLD} -o model.onnx"
SOUND = ("result", "refusal")


@dataclass(frozen=True)
class Target:
    file: str
    command: str
    mutator: Mutator


def _scan(name: str, mutator: Mutator) -> Target:
    return Target(f"scans/{name}", f"{PREDICT}scans/{Path(name).parts[0]}", mutator)


TARGETS = (
    Target(f"{RAW}/imagesTr/phantom_000_0000.nii.gz", PLAN, nifti_field),
    Target(f"{RAW}/labelsTr/phantom_000.nii.gz", PLAN, nifti_field),
    _scan("a.nii", nifti_field),
    _scan("a.hdr", nifti_field),
    _scan("a.nrrd", text_number),
    _scan("a.mha", text_number),
    _scan("a.gipl", binary_number),
    _scan("a.jpg", binary_number),
    _scan("imagej.tif", tiff_tag),
    _scan("ome.tif", tiff_tag),
    _scan("series/slice", dicom_element),
    _scan("enhanced/frames", dicom_element),
    Target("drawn/a.seg.nrrd", EVALUATE, text_number),
    Target("export/a/contours", CONVERT, dicom_element),
    Target(f"{CONVERTED}/dataset.json", CONVERT, json_value),
    Target(f"{CONVERTED}/.converted/cases/a.json", CONVERT, json_value),
    Target(f"{RAW}/dataset.json", PLAN, json_value),
    Target(f"{PLANNED}/plans.json", f"{TRAIN} --name new", json_value),
    Target(f"{PLANNED}/splits.json", f"{TRAIN} --name new", json_value),
    Target(f"{FOLD}/run.json", f"{TRAIN} --overwrite", json_value),
    Target(f"{FOLD}/model.json", PREDICT + "scans/a.nii", json_value),
    Target(f"{FOLD}/model.json", COMPARE, json_value),
    Target(f"{FOLD}/model.json", EXPORT, json_value),
    Target(f"{FOLD}/validation/metrics.csv", COMPARE, text_number),
)


def build_workspace() -> None:
    """In the current folder. Running each command once also imports all that the forks need."""
    write_phantom_dataset(Path(RAW), 3, 0, 0, SHAPE, 0)
    scan, mask = chest_phantom(np.random.default_rng(1), SHAPE)
    write_scans(Path("scans"), scan)
    write_segments(Path("drawn/a.seg.nrrd"), mask)
    write_volume(mask, Path("predicted/a.nii"))
    write_contoured_series(Path("export/a"), scan)
    succeed(PLAN)
    succeed(f"{TRAIN} --set width=4")
    for command in dict.fromkeys(target.command for target in TARGETS):
        if not command.startswith((PLAN, TRAIN)):
            succeed(command)
            shutil.rmtree("masks", ignore_errors=True)
    shutil.rmtree("scores")
    Path("model.onnx").unlink()
    Path("model.json").unlink()
    write_contoured_series(Path("export/b"), scan)  # so that converting again has work to do


def mutate(target: Target, seed: int) -> str:
    rng, path = Random(seed), Path(target.file)
    packed = path.suffix == ".gz"
    content = gzip.decompress(path.read_bytes()) if packed else path.read_bytes()
    content, change = (damage if rng.random() < 0.15 else target.mutator)(content, rng)
    path.write_bytes(gzip.compress(content) if packed else content)
    return change


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first mutation's seed")
    parser.add_argument("--seconds", type=float, default=60, help="the cap on each one's time")
    parser.add_argument("--memory", type=float, default=4, help="and on its added memory, in GB")
    args = parser.parse_args()
    prepare_to_fork()
    counts = {target: Counter[str]() for target in TARGETS}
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
                outcome, output = attempt(
                    target.command, args.seconds, memory=int(args.memory * 2**30)
                )
            counts[target][outcome if outcome in SOUND else "fault"] += 1
            if outcome not in SOUND or args.count == 1:
                print(f"{seed}: {target.file}, {change}: {outcome}\n{output[-1500:]}", flush=True)
    columns = (*SOUND, "fault")
    rows = [
        [target.file, target.command.split()[0], *(str(count[column]) for column in columns)]
        for target, count in counts.items()
    ]
    print(markdown_table(["file", "command", *columns], rows))
    return int(any(count["fault"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
