"""From files to masks: what `autoseg_predict` does."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from autoseg import __version__, ranks
from autoseg.datasets.cases import find_images
from autoseg.datasets.workspace import Workspace
from autoseg.device import choose_hardware
from autoseg.errors import InputError, raise_faults
from autoseg.evaluation.tables import write_csv
from autoseg.evaluation.volumes import TRAINED_ON, structure_volumes
from autoseg.experiment_planning.facts import image_digest
from autoseg.files import check_held, locked
from autoseg.inference.card import MAX_OVERLAP, Choices
from autoseg.inference.folder import load_models
from autoseg.inference.layout import Folds
from autoseg.inference.model import Model, identity
from autoseg.inference.outputs import DICOM_ENDING, Job, Outputs, check_outputs, plan_outputs
from autoseg.inference.pipeline import run_cases
from autoseg.inference.predictor import Predictor
from autoseg.inference.probabilities import ProbabilityMaps
from autoseg.inference.receipts import Origin, Receipts
from autoseg.inference.selection import Selection, select
from autoseg.inference.stored_order import check_stored_order
from autoseg.processes import spare_address_space
from autoseg.progress import log
from autoseg.records import digest
from autoseg.volumes.io import read_channels, write_like
from autoseg.volumes.volume import Volume


def predict(
    images: str | Path,
    output: str | Path,
    *,
    models: str | Path | Sequence[str | Path] = (),
    dataset: str | int | Path | None = None,
    configuration: str | None = None,
    trainer: str | None = None,
    name: str | None = None,
    folds: Folds = None,
    root: str | Path | None = None,
    checkpoint: str | None = None,
    tta: bool | None = None,
    overlap: float | None = None,
    postprocess: bool = True,
    probabilities: bool = False,
    dicom_seg: bool = False,
    device: str | None = None,
    overwrite: bool = False,
    force: bool = False,
) -> dict[str, Path]:
    """Segment a scan, a DICOM series or a folder of them, and return each case's mask file.

    `models` are model folders; without them, the workspace's best model among those that fit
    `dataset`, `configuration`, `trainer` and `name` is taken. `tta` and `overlap` default to the
    model's own. Scans that are refused are raised together, once the others have their masks.
    `force` also predicts those that are far from the model's training scans.
    """
    spare_address_space()
    hardware = choose_hardware(device)
    folders = [Path(model) for model in ([models] if isinstance(models, str | Path) else models)]
    filters = (dataset, configuration, trainer, name)
    if folders and any(value is not None for value in filters):
        raise InputError("Name the model either by its folder (-m) or by -d, -c and -tr, not both.")
    selection = (
        Selection(folders, None, "as given")
        if folders
        else select(Workspace.at(root), *filters, folds)
    )
    loaded = [m for run in selection.runs for m in load_models(run, folds, checkpoint)]
    loaded = [_adjusted(model, overlap) for model in loaded]
    recorded = selection.choices
    mirror = recorded.mirror if tta is None and recorded else tta
    postprocessing = recorded if postprocess else Choices()
    predictor = Predictor(loaded, hardware, mirror, postprocessing=postprocessing)
    log.info(f"Model: {' + '.join(map(str, selection.runs))} ({selection.reason})")
    log.info(f"Predicting with {predictor}")

    misnamed: list[str] = []
    found = find_images(Path(images), predictor.channels, misnamed)
    if not found:
        raise_faults(misnamed)
    outputs = plan_outputs(Path(images), found, Path(output), dicom_seg)
    if not force:
        check_stored_order(loaded, found)
    options = mirror, postprocessing, str(predictor)
    made_by = digest([__version__, [identity(model) for model in loaded], options])
    trained_on = frozenset().union(*(model.card.provenance.trained_on for model in loaded))
    stages = _Stages(
        predictor, outputs.receipts, made_by, trained_on, probabilities, overwrite, force
    )
    raise_faults([*misnamed, *_run(outputs, stages)])
    return {job.case: job.mask for job in outputs.jobs}


def _adjusted(model: Model, overlap: float | None) -> Model:
    if overlap is None:
        return model
    if not 0 <= overlap <= MAX_OVERLAP:
        raise InputError(
            f"Tiles cannot overlap by {overlap:g}. Choose an --overlap from 0 to {MAX_OVERLAP}, "
            f"which is a -step_size from 1 to {1 - MAX_OVERLAP:.1f}."
        )
    return replace(model, card=replace(model.card, overlap=overlap))


@dataclass(frozen=True)
class _Scan:
    volume: Volume
    origin: Origin
    source: str  # a digest of the scan and of all that makes its mask
    is_done: bool


_Result = tuple[np.ndarray, ProbabilityMaps | None]  # the raw mask, and these if asked for


@dataclass(frozen=True)
class _Stages:
    """Reading, predicting and writing one case. Each may run in any thread."""

    predictor: Predictor
    receipts: Receipts
    made_by: str
    trained_on: frozenset[str]  # image digests
    probabilities: bool
    overwrite: bool
    force: bool

    def read(self, job: Job) -> _Scan:
        check_held(self.receipts.folder)
        volume, origin = read_channels(job.images, self.predictor.channels), Origin.of(job.images)
        self.predictor.check(volume, self.force)
        source = digest([self.made_by, origin.content])
        wanted = [job.mask, job.probabilities] if self.probabilities else [job.mask]
        is_done = not self.overwrite and all(self.receipts.is_current(p, source) for p in wanted)
        return _Scan(volume, origin, source, is_done)

    def is_light(self, scan: _Scan) -> bool:
        return self.predictor.is_light(scan.volume)

    def work(self, scan: _Scan) -> _Result | None:
        if scan.is_done:
            return None
        if not self.probabilities:
            return self.predictor.raw_mask(scan.volume), None
        probabilities = self.predictor.probability_maps(scan.volume)
        return self.predictor.decide(probabilities), probabilities

    def write(self, job: Job, scan: _Scan, result: _Result | None) -> bool:
        """Whether there was anything to write."""
        if result is None:
            return False
        mask, probabilities = self.predictor.postprocess(result[0], scan.volume), result[1]
        if probabilities is not None:
            self.receipts.write(job.probabilities, scan.source, probabilities.save, scan.origin)
        elif (old := self.receipts.of(job.probabilities)) and old.source != scan.source:
            job.probabilities.unlink()  # they would pass for those of the new mask
        labels = self.predictor.labels
        write_mask = partial(write_like, mask, scan.volume, final=job.mask)
        if job.mask.suffix.lower() == DICOM_ENDING:
            from autoseg.volumes.dicom_seg import write_segmentation

            write_mask = partial(write_segmentation, mask, scan.volume, labels)
        rows = structure_volumes(job.case, mask, scan.volume.affine, labels)
        seen = bool(self.trained_on) and image_digest(scan.volume) in self.trained_on
        rows = [row | {TRAINED_ON: seen} for row in rows]
        self.receipts.write(job.mask, scan.source, write_mask, scan.origin, rows)
        return True


def _run(outputs: Outputs, stages: _Stages) -> list[str]:
    """Returns the faults of the scans that were refused."""
    receipts = outputs.receipts
    with ExitStack() as stack:

        def claim() -> None:
            check_outputs(outputs, stages.probabilities, stages.overwrite)
            stack.enter_context(locked(receipts.folder))

        def write_volumes() -> None:
            # Of every mask in the folder, those of earlier commands included.
            notes = sorted(receipts.intact(), key=lambda note: note.name)
            # A scan may have two masks, in two formats.
            rows = {
                (n.origin and n.origin.content, r["case"], r["name"]): r
                for n in notes
                for r in n.rows
            }
            if rows:
                receipts.write(outputs.volumes, "", partial(write_csv, rows=list(rows.values())))

        ranks.on_first(claim)
        written, faults = run_cases(
            outputs.jobs, stages.read, stages.work, stages.write, "Predicting", stages.is_light
        )
        ranks.on_first(write_volumes)
    kept = f"; {written.count(False)} more were up to date" if not all(written) else ""
    log.info(f"Wrote {sum(written)} of {len(outputs.jobs)} masks to {receipts.output}{kept}.")
    return faults
