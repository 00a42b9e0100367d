"""nnU-Net as a black box in an environment of its own, run with its fastest CPU settings."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from autoseg.datasets.cases import Case
from autoseg.datasets.dataset import Dataset
from autoseg.records import write_json
from benchmarks.harness import CORES, Measure, Word, measure

DEFAULT_PLANS = "nnUNetPlans"


def link_images(cases: Iterable[Case], folder: Path) -> Path:
    """A fresh folder of links, named as nnU-Net wants its input."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for case in cases:
        for channel, image in enumerate(case.images):
            (folder / f"{case.name}_{channel:04}.nii.gz").symlink_to(image.resolve())
    return folder


@dataclass(frozen=True)
class Peer:
    """Data sets go by number. What is in `work` stays from one benchmark run to the next."""

    python: Path
    work: Path

    def folder(self, kind: str, number: int) -> Path:
        """`kind` is raw, preprocessed or results."""
        return self.work / kind / f"Dataset{number:03}_Peer"

    def add(self, number: int, dataset: Dataset) -> None:
        """Lay out the training cases of `dataset` as nnU-Net's raw data."""
        assert dataset.labels and dataset.channel_names
        raw = self.folder("raw", number)
        shutil.rmtree(raw, ignore_errors=True)
        link_images(dataset.train.values(), raw / "imagesTr")
        (raw / "labelsTr").mkdir()
        for case in dataset.train.values():
            assert case.label
            (raw / "labelsTr" / f"{case.name}.nii.gz").symlink_to(case.label.resolve())
        description = {
            "channel_names": dict(enumerate(dataset.channel_names)),
            "labels": {"background": 0} | {s.name: s.values[0] for s in dataset.labels.structures},
            "numTraining": len(dataset.train),
            "file_ending": ".nii.gz",
        }
        write_json(raw / "dataset.json", description)

    def plan(self, number: int, *options: Word) -> Measure:
        """Fingerprint, plan and preprocess from nothing; by default only for 3d_fullres."""
        shutil.rmtree(self.folder("preprocessed", number), ignore_errors=True)
        options = options or ("-c", "3d_fullres", "-np", CORES)
        return self.run("plan_and_preprocess", "-d", number, "-npfp", CORES, "--no_pbar", *options)

    def model_folder(self, number: int, plans: str, configuration: str) -> Path:
        return self.folder("results", number) / f"nnUNetTrainer__{plans}__{configuration}"

    def untrained_model(self, number: int) -> Path:
        """The 3d_fullres model as nnU-Net plans it. Its speed does not depend on its weights."""
        model = self.model_folder(number, DEFAULT_PLANS, "3d_fullres")
        if not (model / "fold_all/checkpoint_final.pth").exists():
            if not (self.folder("preprocessed", number) / f"{DEFAULT_PLANS}_3d_fullres").exists():
                self.plan(number)
            self.script(number, DEFAULT_PLANS, "3d_fullres", 0)
        return model

    def predict(self, number: int, images: Path, output: Path) -> Measure:
        """Unmirrored, with no workers, since each would import torch again. Several scans are
        also shared out over a process a core, and the faster way counts.
        """
        self.untrained_model(number)
        words = [
            self.python.with_name("nnUNetv2_predict"), "-i", images, "-o", output, "-d", number,
            "-c", "3d_fullres", "-f", "all", "-device", "cpu", "--disable_tta",
            "--disable_progress_bar", "-npp", 0, "-nps", 0,
        ]  # fmt: skip
        found = []
        for parts in {1, min(CORES, len(list(images.iterdir())))}:
            shutil.rmtree(output, ignore_errors=True)
            each = f'seq 0 {parts - 1} | xargs -P {parts} -n 1 "$@" -num_parts {parts} -part_id'
            threads = dict.fromkeys(("nnUNet_def_n_proc", "OMP_NUM_THREADS"), CORES // parts)
            found.append(measure(["sh", "-c", each, "sh", *words], self.environment() | threads))
        return min(found, key=lambda taken: taken.seconds)

    def step_seconds(self, number: int, warm_up: int, count: int) -> float:
        """Of its own trainer, augmenting in the same process."""
        self.untrained_model(number)
        script = Path(__file__).with_name("peer_steps.py")
        words = [self.python, "-P", script, number, warm_up, count]
        return float(measure(words, self.environment(augmenters=0)).output.split()[-1])

    def run(self, command: str, *arguments: Word) -> Measure:
        program = self.python.with_name(f"nnUNetv2_{command}")
        return measure([program, *arguments], self.environment())

    def script(self, *arguments: Word) -> Measure:
        """Run peer_script.py; -P keeps this folder's modules from hiding the peer's."""
        script = Path(__file__).with_name("peer_script.py")
        return measure([self.python, "-P", script, *arguments], self.environment(augmenters=0))

    def environment(self, augmenters: int = CORES) -> dict[str, Word]:
        kinds = ("raw", "preprocessed", "results")
        return {
            **{f"nnUNet_{kind}": self.work / kind for kind in kinds},
            "nnUNet_def_n_proc": CORES,
            "nnUNet_n_proc_DA": augmenters,
            "nnUNet_compile": "false",
        }
