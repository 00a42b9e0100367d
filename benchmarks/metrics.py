"""autoseg's metrics beside MONAI's, in memory and as whole processes.

python -m benchmarks.metrics --data DIR [--only SECTION ...]

MONAI computes Dice, Jaccard, NSD, ASD, HD and HD95. autoseg also computes ADB, AVD, precision,
recall, volumes and lesion counts, and as a process it writes its report too.
"""

import argparse
import sys
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

from autoseg.datasets.description import labels_by_value
from autoseg.evaluation.scores import score_case
from autoseg.evaluation.summary import metric_table
from autoseg.volumes.boxes import values_in
from autoseg.volumes.io import read_labels, read_volume, write_like
from benchmarks import harness, monai_script
from benchmarks.harness import Measure, Row

CHEST_CASE = "LIDC_0001"
SHIFT = (1, 2, 3)  # voxels; it stands in for a model's error on the chest CT
AIR_HU = -500
Pair = tuple[Path, Path]


def abdomen(data: Path, work: Path) -> Pair:
    return data / "abdomen-ct/labels.nii.gz", data / "abdomen-ct/labels_other_model.nii.gz"


def nodules(data: Path, work: Path) -> Pair:
    return _with_shifted(data / f"Dataset006_ChestCT/labelsTr/{CHEST_CASE}.nii.gz", work)


def lungs(data: Path, work: Path) -> Pair:
    """A large structure with a rough surface: the air that each slice encloses."""
    scan = read_volume(data / f"Dataset006_ChestCT/imagesTr/{CHEST_CASE}_0000.nii.gz")
    air = [ndimage.binary_fill_holes(body) & ~body for body in scan.data[0] > AIR_HU]
    write_like(np.stack(air), scan, work / "lungs.nii.gz")
    return _with_shifted(work / "lungs.nii.gz", work)


def _with_shifted(reference: Path, work: Path) -> Pair:
    volume = read_labels(reference)
    write_like(np.roll(volume.data[0], SHIFT, (0, 1, 2)), volume, work / "shifted.nii.gz")
    return reference, work / "shifted.nii.gz"


SECTIONS: dict[str, tuple[str, Callable[[Path, Path], Pair]]] = {
    "abdomen": ("41 structures", abdomen),
    "nodules": ("nodules in a full-size CT", nodules),
    "lungs": ("lungs in a full-size CT", lungs),
}


def measure(data: Path, work: Path, sections: Collection[str] = tuple(SECTIONS)) -> Iterator[Row]:
    for name in sections:
        what, make = SECTIONS[name]
        reference, prediction = make(data, work / "metrics")
        yield _in_memory(f"All metrics of {what}, in memory", reference, prediction)
        options = "-r", reference, "-p", prediction, "-o", work / "metrics/scores"
        ours = harness.measure(harness.autoseg("evaluate", *options))
        peer = harness.measure([sys.executable, monai_script.__file__, reference, prediction])
        yield Row(f"All metrics of {what}, as a process", ours, peer, "3x")


def _in_memory(work: str, *files: Path) -> Row:
    volumes = [read_labels(file) for file in files]
    reference, prediction = (volume.data[0] for volume in volumes)
    labels = labels_by_value(values_in(reference) + values_in(prediction))
    spacing = volumes[0].spacing_mm.tolist()
    began = time.perf_counter()
    ours = score_case("case", reference, prediction, volumes[0].affine, labels)
    between = time.perf_counter()
    theirs = monai_script.monai_scores(reference, prediction, spacing, list(labels.values[1:]))
    ended = time.perf_counter()
    # MONAI gives no finite distance for a structure that one mask lacks.
    gaps = np.array([metric_table([ours], key)[0] - found for key, found in theirs.items()])
    note = f"scores agree within {np.abs(gaps[np.isfinite(gaps)]).max():.0e}"
    return Row(work, Measure(between - began), Measure(ended - between), "3x", note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has abdomen-ct and the chest CTs")
    harness.add_options(parser, SECTIONS)
    options = parser.parse_args()
    harness.report(measure(options.data, options.work, options.only), peer="MONAI")


if __name__ == "__main__":
    main()
