"""Which files a prediction will write, and whether it may."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.errors import InputError, raise_faults
from autoseg.evaluation.volumes import VOLUMES_FILE
from autoseg.inference.receipts import Receipts
from autoseg.volumes.io import ENDINGS, mask_ending, read_labels, read_volume, split_ending
from autoseg.volumes.orientation import align

STATE = ".autoseg"
DICOM_ENDING = ".dcm"


@dataclass(frozen=True)
class Job:
    case: str
    images: tuple[Path, ...]
    mask: Path
    probabilities: Path  # where they go if they are asked for


@dataclass(frozen=True)
class Outputs:
    jobs: Sequence[Job]
    volumes: Path
    receipts: Receipts


def plan_outputs(
    source: Path, images: dict[str, tuple[Path, ...]], output: Path, dicom_seg: bool
) -> Outputs:
    """`output` is a folder, or the mask of a single scan if it has an image's ending."""
    is_file = output.name.lower().endswith((*ENDINGS, DICOM_ENDING)) and not output.is_dir()
    if dicom_seg or (is_file and output.suffix.lower() == DICOM_ENDING):
        raise_faults(
            [
                f"{paths[0]} is no DICOM series, so a DICOM-SEG could not refer to it. Give the "
                "series' folder, or ask for another format."
                for paths in images.values()
                if not paths[0].is_dir()
            ]
        )
    if is_file:
        return _plan_file(source, images, output, dicom_seg)
    if output.exists() and not output.is_dir():
        raise InputError(f"The output {output} is a file. Name a folder for the masks.")
    if output.resolve() == (source if source.is_dir() else source.parent).resolve():
        raise InputError(
            f"The output folder {output} holds the input {next(iter(images.values()))[0]}, so "
            "masks would overwrite scans or pass for them. Choose another folder."
        )
    jobs = [
        Job(
            case,
            paths,
            output / f"{case}{DICOM_ENDING if dicom_seg else mask_ending(paths[0])}",
            output / f"{case}.npz",
        )
        for case, paths in images.items()
    ]
    return Outputs(jobs, output / VOLUMES_FILE, Receipts(output, output / STATE))


def _plan_file(
    source: Path, images: dict[str, tuple[Path, ...]], output: Path, dicom_seg: bool
) -> Outputs:
    if len(images) > 1:
        raise InputError(
            f"{source} holds {len(images)} scans, but {output} is one file. Name a folder."
        )
    is_dicom = output.suffix.lower() == DICOM_ENDING
    if dicom_seg and not is_dicom:
        raise InputError(f"A DICOM-SEG cannot be called {output}. End its name in {DICOM_ENDING}.")
    stem, ending = (output.stem, "") if is_dicom else split_ending(output)
    if ending and ending != mask_ending(output):
        raise InputError(
            f"{output} is in a format that is only read. End its name in {mask_ending(output)}."
        )
    ((case, paths),) = images.items()
    job = Job(case, paths, output, output.with_name(f"{stem}.npz"))
    # Receipts of its own, so that commands for different scans may share a folder.
    receipts = Receipts(output.parent, output.parent / STATE / output.name.replace(".", "_"))
    return Outputs([job], output.with_name(f"{stem}_{VOLUMES_FILE}"), receipts)


def check_outputs(outputs: Outputs, probabilities: bool, overwrite: bool) -> None:
    """Inputs are never replaced; the user's files and other scans' masks only with `overwrite`."""
    inputs = {path.resolve() for job in outputs.jobs for path in job.images}
    targets = [outputs.volumes, *(job.mask for job in outputs.jobs)]
    targets += [job.probabilities for job in outputs.jobs if probabilities]
    existing = [path for path in targets if path.exists()]
    raise_faults(
        [
            f"The output {path} is one of the inputs. Choose another output."
            for path in existing
            if path.resolve() in inputs
        ]
    )
    if overwrite:
        return
    if foreign := [path for path in existing if not outputs.receipts.of(path)]:
        others = f" (and {len(foreign) - 1} more)" if foreign[1:] else ""
        raise InputError(
            f"{foreign[0]}{others} was not written by autoseg_predict, or was changed since. "
            "Choose another output, or add --overwrite to replace it."
        )
    if taken := [job for job in outputs.jobs if _is_of_another_scan(job, outputs.receipts)]:
        others = f" (and {len(taken) - 1} more)" if taken[1:] else ""
        raise InputError(
            f"{taken[0].mask.parent} already has a result called {taken[0].mask.name}{others}, of "
            f"another scan than {taken[0].images[0]}. Choose another output, or add --overwrite "
            "to replace it."
        )


def _is_of_another_scan(job: Job, receipts: Receipts) -> bool:
    """Whether the job's mask or probabilities are there already, but are not of its scan."""
    mask, probabilities = receipts.of(job.mask), receipts.of(job.probabilities)
    if origins := {note.origin for note in (mask, probabilities) if note and note.origin}:
        return not all(origin.is_of(job.images) for origin in origins)
    if mask:  # whose receipt, from version 0.1, does not say: its grid has to tell
        try:
            align(read_labels(job.mask), read_volume(job.images[0]))
        except InputError:
            return True
    return False
