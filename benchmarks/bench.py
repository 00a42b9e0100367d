"""What the side-by-side benchmarks share: their options, the three data sets and a work folder."""

import argparse
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from autoseg.datasets.dataset import Dataset, load_dataset
from benchmarks.harness import add_options
from benchmarks.peer import Peer

HIPPOCAMPUS, SARCOMA, CHEST = 4, 5, 6
FOLDERS = {
    HIPPOCAMPUS: "Task04_Hippocampus",
    SARCOMA: "Dataset005_SarcomaPETCT",
    CHEST: "Dataset006_ChestCT",
}


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    peer: Peer

    def raw(self, number: int) -> Path:
        return self.data / FOLDERS[number]

    def dataset(self, number: int) -> Dataset:
        return load_dataset(self.raw(number))

    def scratch(self, name: str) -> Path:
        """A path in the work folder where nothing is."""
        shutil.rmtree(self.work / "scratch" / name, ignore_errors=True)
        return self.work / "scratch" / name


def set_up(description: str | None, sections: Collection[str]) -> tuple[Bench, list[str]]:
    """Parse the command line. Returns the bench and the names of the sections to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has nnU-Net v2")
    parser.add_argument(
        "--data", type=Path, required=True, help=f"holds {', '.join(FOLDERS.values())}"
    )
    add_options(parser, sections)
    options = parser.parse_args()
    work = options.work.absolute()
    bench = Bench(options.data.resolve(), work, Peer(options.peer.absolute(), work / "peer"))
    for number in FOLDERS:
        bench.peer.add(number, bench.dataset(number))
    return bench, options.only
